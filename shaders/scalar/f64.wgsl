// What float.wgsl needs to know of double precision: its constants, bits and polynomials.
// f32.wgsl defines the same names, and a shader links one of the two. Bits are (low, high) words.

alias Float = f64;

const FLOAT_FRACTION_BITS: i32 = 52;
const FLOAT_INFINITE_MAGNITUDE: u32 = 0x7ff00000u;
// Scaling a number near 1 by this power of two gives zero.
const FLOAT_LOWEST_SCALE: i32 = -1090;
// Past these, exp is zero or infinite, erf is 1, and the normal distribution's tail is zero.
const FLOAT_EXP_LIMIT: Float = 760.0;
const FLOAT_ERF_LIMIT: Float = 6.0;
const FLOAT_NORMAL_LIMIT: Float = 38.875;
// ln 2 as a sum, whose head is short enough for its product with any exponent to be exact. These pieces, and those of
// pi below, come from scripts/coefficients.
const FLOAT_LN_2_HEAD: Float = 0.6931471805601177;
const FLOAT_LN_2_TAIL: Float = -1.7239444525614835e-13;
// pi/4 minus FLOAT_QUARTER_PI, as this precision rounds it.
const FLOAT_QUARTER_PI_TAIL: Float = 3.061616997868383e-17;
// pi/2 as a sum. The first three pieces have 33 bits, so their products with a small angle's quarter turns are exact.
const FLOAT_HALF_PI_PIECES = vec4<Float>(1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32);
const FLOAT_SMALL_ANGLE: Float = 1048576.0;

fn infinity() -> Float {
    return double_from_words(vec2(0u, opaque_to_driver_bits(0x7ff00000u)));
}

fn nan() -> Float {
    return double_from_words(vec2(0u, opaque_to_driver_bits(0x7ff80000u)));
}

// A word that grows with |x|. It is 0 only for zero, and above FLOAT_INFINITE_MAGNITUDE only for NaN.
fn float_magnitude(x: Float) -> u32 {
    let bits = double_to_words(x);
    return (bits.y & 0x7fffffffu) | min(bits.x, 1u);
}

// Whether the sign bit is set, so -0 counts as negative.
fn float_is_negative(x: Float) -> bool {
    return double_to_words(x).y >= 0x80000000u;
}

fn float_with_sign(size: Float, signed: Float) -> Float {
    let bits = double_to_words(size);
    return double_from_words(vec2(bits.x, (bits.y & 0x7fffffffu) | (double_to_words(signed).y & 0x80000000u)));
}

// An integer in the order of the floats, with both zeros at 0 and NaN beyond the infinities.
fn float_rank(x: Float) -> vec2<u32> {
    let size = double_to_words(abs_float(x));
    return select(size, neg_i64(size), float_is_negative(x));
}

fn float_below(a: Float, b: Float) -> bool {
    return lt_i64(float_rank(a), float_rank(b));
}

// Whether the ranks are equal. Unlike in `eq_float`, a NaN is the same as itself.
fn float_same(a: Float, b: Float) -> bool {
    return eq_i64(double_to_words(a), double_to_words(b)) | ((float_magnitude(a) | float_magnitude(b)) == 0u);
}

// x cut to its leading 26 bits, so that the product of two such heads is exact.
fn float_head(x: Float) -> Float {
    let bits = double_to_words(x);
    return double_from_words(vec2(bits.x & 0xf8000000u, bits.y));
}

// A whole number below 2^22 in magnitude.
fn float_small_integer(x: Float) -> i32 {
    return i32(x);
}

// 2^n, for an n whose result is a normal number.
fn float_two_to(n: i32) -> Float {
    return double_from_words(vec2(0u, bitcast<u32>(n + 1023) << 20u));
}

// x * 2^n, where x * 2^(n / 2) must be a normal number. The first half of n is added to the exponent's bits. The second
// half is a multiplication, which underflows and overflows as it should.
fn float_scale(x: Float, n: i32) -> Float {
    let bits = double_to_words(x);
    let first = n >> 1u;
    return double_from_words(vec2(bits.x, bits.y + (bitcast<u32>(first) << 20u))) * float_two_to(n - first);
}

// Splits |x|, even if it is subnormal, into a fraction and an exponent. The fraction is in range even for zero,
// infinity and NaN.
fn float_parts(x: Float) -> FloatParts {
    var bits = double_to_words(abs_float(x));
    if bits.y < 0x00100000u {
        bits = double_to_words(float_from_wide(bits)) - vec2(0u, 1074u << 20u);
    }
    let offset = bits.y - 0x3fe6a09eu;
    let fraction = double_from_words(vec2(bits.x, (offset & 0x000fffffu) + 0x3fe6a09eu));
    return FloatParts(fraction, bitcast<i32>(offset) >> 20u);
}

// The significand of a normal number as a wide integer, with the implicit bit set.
fn float_significand(x: Float) -> vec2<u32> {
    let bits = double_to_words(x);
    return vec2(bits.x, (bits.y & 0x000fffffu) | 0x00100000u);
}

// Converts a signed wide integer that is at most 128 times a significand.
fn float_from_short(value: vec2<u32>) -> Float {
    return cast_i64_to_f64(value);
}

// The float that is `ulps` places above a positive x.
fn float_stepped(x: Float, ulps: i32) -> Float {
    return double_from_words(add_i64(double_to_words(x), cast_i32_to_i64(ulps)));
}

fn neg_float(x: Float) -> Float {
    let bits = double_to_words(x);
    return double_from_words(vec2(bits.x, bits.y ^ 0x80000000u));
}

fn abs_float(x: Float) -> Float {
    let bits = double_to_words(x);
    return double_from_words(vec2(bits.x, bits.y & 0x7fffffffu));
}

fn relu_float(x: Float) -> Float {
    return select(x, 0.0, float_is_negative(x) & !is_nan_float(x));
}

// Of two zeros, -0 is the lesser.
fn minimum_float(a: Float, b: Float) -> Float {
    let first = float_below(a, b) | (float_is_negative(a) & !float_is_negative(b));
    return float_keep_nan(select(b, a, first & !is_nan_float(b)), a);
}

fn maximum_float(a: Float, b: Float) -> Float {
    return neg_float(minimum_float(neg_float(a), neg_float(b)));
}

// The polynomials are minimax fits, each weighted by its share of the op's relative error. scripts/coefficients
// computes them, and states their errors.

// (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2.
fn exp_polynomial(r: Float) -> Float {
    var p = fma(r, 2.089829615051014e-9, 2.5108648604332713e-8);
    p = fma(p, r, 2.755731480394518e-7);
    p = fma(p, r, 2.7557245205622886e-6);
    p = fma(p, r, 2.480158729592978e-5);
    p = fma(p, r, 1.9841269885352556e-4);
    p = fma(p, r, 0.0013888888888886407);
    p = fma(p, r, 0.008333333333321771);
    p = fma(p, r, 0.04166666666666669);
    p = fma(p, r, 0.16666666666666677);
    return fma(p, r, 0.5);
}

// (2 atanh(s) - 2s) / s^3 in z = s^2, for |s| <= 0.1716.
fn log_polynomial(z: Float) -> Float {
    var p = fma(z, 0.13234728950297217, 0.13252154979028655);
    p = fma(p, z, 0.15386988464582665);
    p = fma(p, z, 0.18181778366286766);
    p = fma(p, z, 0.22222222606806674);
    p = fma(p, z, 0.28571428569412305);
    p = fma(p, z, 0.4000000000000492);
    return fma(p, z, 0.6666666666666666);
}

// (sin(r) - r) / r^3 in z = r^2, for |r| <= pi/4.
fn sin_polynomial(z: Float) -> Float {
    var p = fma(z, 1.589543290446741e-10, -2.505073438304174e-8);
    p = fma(p, z, 2.7557313538480776e-6);
    p = fma(p, z, -1.9841269829358468e-4);
    p = fma(p, z, 0.00833333333332184);
    return fma(p, z, -0.1666666666666663);
}

// (cos(r) - 1 + r^2 / 2) / r^4 in z = r^2, for |r| <= pi/4.
fn cos_polynomial(z: Float) -> Float {
    var p = fma(z, -1.1358749043342511e-11, 2.0875705393705226e-9);
    p = fma(p, z, -2.755731421703085e-7);
    p = fma(p, z, 2.4801587289002072e-5);
    p = fma(p, z, -0.0013888888888873342);
    return fma(p, z, 0.041666666666666595);
}

// (atan(t) - t) / t^3 in z = t^2, for |t| <= 1/2.
fn atan_polynomial(z: Float) -> Float {
    var p = fma(z, -0.008369168485230703, 0.02366101415291358);
    p = fma(p, z, -0.037123390825333356);
    p = fma(p, z, 0.045896632478227464);
    p = fma(p, z, -0.05230078707299121);
    p = fma(p, z, 0.05877821125494751);
    p = fma(p, z, -0.06666225623978794);
    p = fma(p, z, 0.07692277688912529);
    p = fma(p, z, -0.09090907707771813);
    p = fma(p, z, 0.11111111070113022);
    p = fma(p, z, -0.14285714284999315);
    p = fma(p, z, 0.19999999999993773);
    return fma(p, z, -0.33333333333333315);
}

// ln(erfc(x)) / x + 1 from 0 to FLOAT_ERF_LIMIT.
fn erf_polynomial(x: Float) -> Float {
    var p = fma(x, -1.1828025281063802e-14, 4.766090810958127e-13);
    p = fma(p, x, -8.74186846794058e-12);
    p = fma(p, x, 9.571899847571689e-11);
    p = fma(p, x, -6.829447701616688e-10);
    p = fma(p, x, 3.1636690495976877e-9);
    p = fma(p, x, -7.827899349055495e-9);
    p = fma(p, x, -8.219795414129424e-9);
    p = fma(p, x, 1.7369739494141663e-7);
    p = fma(p, x, -8.528945370859745e-7);
    p = fma(p, x, 2.428449656734083e-6);
    p = fma(p, x, -3.5629318314480666e-6);
    p = fma(p, x, -2.797660924032023e-6);
    p = fma(p, x, 2.9324976910360992e-5);
    p = fma(p, x, -6.429089755759351e-5);
    p = fma(p, x, -2.5954793399352167e-5);
    p = fma(p, x, 5.90146670508372e-4);
    p = fma(p, x, -0.0016962104948047845);
    p = fma(p, x, 2.0919522438705017e-4);
    p = fma(p, x, 0.019128446963698646);
    p = fma(p, x, -0.1027726033000988);
    p = fma(p, x, -0.6366197723676105);
    return fma(p, x, -0.1283791670955125);
}

// The standard normal's mass above x, over e^(-x^2 / 2), from 0 to FLOAT_NORMAL_LIMIT.
fn normal_tail_ratio(x: Float) -> Float {
    var p = fma(x, 1.378976981864799e-6, 3.7107655401218515e-5);
    p = fma(p, x, 4.888406072151919e-4);
    p = fma(p, x, 0.004078613586070526);
    p = fma(p, x, 0.023572860906813892);
    p = fma(p, x, 0.09753946020690861);
    p = fma(p, x, 0.28898117644764576);
    p = fma(p, x, 0.5935606562831869);
    p = fma(p, x, 0.774543578515735);
    p = fma(p, x, 0.5);
    var q = fma(x, 3.4565826928181783e-6, 9.301509823177764e-5);
    q = fma(q, x, 0.001228798270729339);
    q = fma(q, x, 0.010316583222990927);
    q = fma(q, x, 0.060306828617427706);
    q = fma(q, x, 0.25453269490937724);
    q = fma(q, x, 0.781040916836326);
    q = fma(q, x, 1.7128101016986774);
    q = fma(q, x, 2.5597338108676175);
    q = fma(q, x, 2.346971717834329);
    q = fma(q, x, 1.0);
    return float_ratio(p, q);
}
