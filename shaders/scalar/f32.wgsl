// What float.wgsl needs to know of single precision: its constants, bits and polynomials.
// f64.wgsl defines the same names, and a shader links one of the two.

alias Float = f32;

const FLOAT_FRACTION_BITS: i32 = 23;
const FLOAT_INFINITE_MAGNITUDE: u32 = 0x7f800000u;
// Scaling a number near 1 by this power of two gives zero.
const FLOAT_LOWEST_SCALE: i32 = -160;
// Past these, exp is zero or infinite, erf is 1, and the normal distribution's tail is zero.
const FLOAT_EXP_LIMIT: Float = 110.0;
const FLOAT_ERF_LIMIT: Float = 4.0;
const FLOAT_NORMAL_LIMIT: Float = 14.75;
// ln 2 as a sum, whose head is short enough for its product with any exponent to be exact. These pieces, and those of
// pi below, come from scripts/coefficients.
const FLOAT_LN_2_HEAD: Float = 0.693145751953125;
const FLOAT_LN_2_TAIL: Float = 1.4286068e-6;
// pi/4 minus FLOAT_QUARTER_PI, as this precision rounds it.
const FLOAT_QUARTER_PI_TAIL: Float = -2.1855694e-8;
// pi/2 as a sum. The first three pieces have 12 bits, so their products with a small angle's quarter turns are exact.
const FLOAT_HALF_PI_PIECES = vec4<Float>(1.57080078125, -4.453584551811218e-6, -8.706138032721356e-10, 6.223372e-14);
const FLOAT_SMALL_ANGLE: Float = 6400.0;

fn infinity() -> Float {
    return bitcast<f32>(opaque_to_driver_bits(0x7f800000u));
}

fn nan() -> Float {
    return bitcast<f32>(opaque_to_driver_bits(0x7fc00000u));
}

// A word that grows with |x|. It is 0 only for zero, and above FLOAT_INFINITE_MAGNITUDE only for NaN.
fn float_magnitude(x: Float) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

// Whether the sign bit is set, so -0 counts as negative.
fn float_is_negative(x: Float) -> bool {
    return bitcast<i32>(x) < 0;
}

fn float_with_sign(size: Float, signed: Float) -> Float {
    return bitcast<f32>(float_magnitude(size) | (bitcast<u32>(signed) & 0x80000000u));
}

// An integer in the order of the floats, with both zeros at 0 and NaN beyond the infinities.
fn float_rank(x: Float) -> i32 {
    let size = bitcast<i32>(float_magnitude(x));
    return select(size, -size, float_is_negative(x));
}

fn float_below(a: Float, b: Float) -> bool {
    return float_rank(a) < float_rank(b);
}

// Whether the ranks are equal. Unlike in `eq_float`, a NaN is the same as itself.
fn float_same(a: Float, b: Float) -> bool {
    return (bitcast<u32>(a) == bitcast<u32>(b)) | ((float_magnitude(a) | float_magnitude(b)) == 0u);
}

// x cut to its leading 12 bits, so that the product of two such heads is exact.
fn float_head(x: Float) -> Float {
    return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u);
}

// A whole number below 2^22 in magnitude. Adding 1.5 * 2^23 moves it to the lowest bits, which costs a GPU less than
// WGSL's saturating conversion.
fn float_small_integer(x: Float) -> i32 {
    return bitcast<i32>(x + 12582912.0) - 0x4b400000;
}

// 2^n, for an n whose result is a normal number.
fn float_two_to(n: i32) -> Float {
    return bitcast<f32>((n + 127) << 23u);
}

// x * 2^n, where x * 2^(n / 2) must be a normal number. The first half of n is added to the exponent's bits. The second
// half is a multiplication, which underflows and overflows as it should.
fn float_scale(x: Float, n: i32) -> Float {
    let first = n >> 1u;
    return bitcast<f32>(bitcast<i32>(x) + (first << 23u)) * float_two_to(n - first);
}

// Splits |x|, even if it is subnormal, into a fraction and an exponent. The fraction is in range even for zero,
// infinity and NaN.
fn float_parts(x: Float) -> FloatParts {
    var bits = bitcast<i32>(float_magnitude(x));
    if bits < 0x00800000 {
        bits = bitcast<i32>(f32(bits)) - (149 << 23u);
    }
    let offset = bits - 0x3f3504f3;
    return FloatParts(bitcast<f32>((offset & 0x007fffff) + 0x3f3504f3), offset >> 23u);
}

// The significand of a normal number as a wide integer, with the implicit bit set.
fn float_significand(x: Float) -> vec2<u32> {
    return vec2((bitcast<u32>(x) & 0x007fffffu) | 0x00800000u, 0u);
}

// Converts a signed wide integer that is at most 128 times a significand. Only the low word is read, so the compiler
// drops all the work for the high one.
fn float_from_short(value: vec2<u32>) -> Float {
    return f32(bitcast<i32>(value.x));
}

// The float that is `ulps` places above a positive x.
fn float_stepped(x: Float, ulps: i32) -> Float {
    return bitcast<f32>(bitcast<i32>(x) + ulps);
}

fn neg_float(x: Float) -> Float {
    return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u);
}

fn abs_float(x: Float) -> Float {
    return bitcast<f32>(float_magnitude(x));
}

// As signed integers, -0 to -inf are the lowest of all, below every NaN.
fn relu_float(x: Float) -> Float {
    return bitcast<f32>(select(bitcast<i32>(x), 0, bitcast<i32>(x) <= -0x00800000));
}

// Read as integers, positive floats keep their order and negative ones reverse it. A positive NaN
// is the highest when they are signed, and a negative NaN when they are not.
fn minimum_float(a: Float, b: Float) -> Float {
    let signed = max(bitcast<i32>(a), bitcast<i32>(b));
    let unsigned = bitcast<i32>(max(bitcast<u32>(a), bitcast<u32>(b)));
    let least = select(min(bitcast<i32>(a), bitcast<i32>(b)), unsigned, unsigned < 0);
    return bitcast<f32>(select(least, signed, signed > 0x7f800000));
}

fn maximum_float(a: Float, b: Float) -> Float {
    let signed = max(bitcast<i32>(a), bitcast<i32>(b));
    let unsigned = max(bitcast<u32>(a), bitcast<u32>(b));
    let greatest = select(signed, min(bitcast<i32>(a), bitcast<i32>(b)), signed < 0);
    return bitcast<f32>(select(bitcast<u32>(greatest), unsigned, unsigned > 0xff800000u));
}

// The polynomials are minimax fits, each weighted by its share of the op's relative error. scripts/coefficients
// computes them, and states their errors.

// (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2.
fn exp_polynomial(r: Float) -> Float {
    var p = fma(r, 0.0013869666, 0.008366249);
    p = fma(p, r, 0.041667446);
    p = fma(p, r, 0.16666546);
    return fma(p, r, 0.49999997);
}

// (2 atanh(s) - 2s) / s^3 in z = s^2, for |s| <= 0.1716.
fn log_polynomial(z: Float) -> Float {
    var p = fma(z, 0.24286237, 0.28498486);
    p = fma(p, z, 0.40000975);
    return fma(p, z, 0.6666666);
}

// (sin(r) - r) / r^3 in z = r^2, for |r| <= pi/4.
fn sin_polynomial(z: Float) -> Float {
    var p = fma(z, -1.9518292e-4, 0.008332189);
    return fma(p, z, -0.16666655);
}

// (cos(r) - 1 + r^2 / 2) / r^4 in z = r^2, for |r| <= pi/4.
fn cos_polynomial(z: Float) -> Float {
    var p = fma(z, 2.4432327e-5, -0.001388731);
    return fma(p, z, 0.041666646);
}

// (atan(t) - t) / t^3 in z = t^2, for |t| <= 1/2.
fn atan_polynomial(z: Float) -> Float {
    var p = fma(z, -0.05125161, 0.101558276);
    p = fma(p, z, -0.14174213);
    p = fma(p, z, 0.19994168);
    return fma(p, z, -0.33333233);
}

// ln(erfc(x)) / x + 1 from 0 to FLOAT_ERF_LIMIT.
fn erf_polynomial(x: Float) -> Float {
    var p = fma(x, 9.385943e-6, -1.18847965e-4);
    p = fma(p, x, 6.3733035e-4);
    p = fma(p, x, -0.0016756385);
    p = fma(p, x, 1.6948441e-4);
    p = fma(p, x, 0.019147826);
    p = fma(p, x, -0.102776304);
    p = fma(p, x, -0.63661957);
    return fma(p, x, -0.12837917);
}

// The standard normal's mass above x, over e^(-x^2 / 2), from 0 to FLOAT_NORMAL_LIMIT.
fn normal_tail_ratio(x: Float) -> Float {
    var p = fma(x, 0.0041093645, 0.040585667);
    p = fma(p, x, 0.18309104);
    p = fma(p, x, 0.4380966);
    p = fma(p, x, 0.5);
    var q = fma(x, 0.010300528, 0.10173969);
    q = fma(q, x, 0.46909082);
    q = fma(q, x, 1.2018988);
    q = fma(q, x, 1.6740781);
    q = fma(q, x, 1.0);
    return float_ratio(p, q);
}
