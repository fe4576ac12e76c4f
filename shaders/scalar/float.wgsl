// The scalar float ops, written once for both precisions. A shader links this with exactly one of f32.wgsl and
// f64.wgsl, which give the type `Float`, the tests on its bits and the polynomials, and with i64.wgsl for wide
// integers. A function named `<op>_float` is an op, and the others are helpers.
//
// A driver may assume that there is no NaN, reorder a sum, flush subnormals and split an fma, and its transcendental
// built-ins are inaccurate. So special values are found by their bits, each order of operations that matters is pinned,
// and only + - * and the roundings are left to the driver. Quotients and roots come from division.wgsl, except for a
// few plain `/` whose error is corrected or scaled down.
//
// scripts/coefficients computes the mathematical constants here, the bits of 2/pi among them.

const FLOAT_LN_2: Float = 0.6931471805599453;
const FLOAT_LOG2_E: Float = 1.4426950408889634;
const FLOAT_LOG10_E: Float = 0.4342944819032518;
const FLOAT_QUARTER_PI: Float = 0.7853981633974483;

// A magnitude as fraction * 2^exponent, with the fraction between sqrt(1/2) and sqrt(2).
struct FloatParts {
    fraction: Float,
    exponent: i32,
}

// A magnitude as digits * 2^exponent, with bit FLOAT_FRACTION_BITS the highest one set.
struct FloatDigits {
    digits: vec2<u32>,
    exponent: i32,
}

// An angle as turns * pi/2 + rest, with the rest within about pi/4 of zero.
struct QuarterTurns {
    turns: u32,
    rest: Float,
}

// An optimisation barrier. It returns any x below 1e30 as it is, but a compiler cannot know that, so it does not
// reassociate arithmetic across the call.
fn float_pinned(x: Float) -> Float {
    return min(x, 1e30);
}

// Gives NaN if x is NaN, and otherwise the result. It makes a new NaN instead of returning x, because on AVX-512
// lavapipe with LLVM 15 miscompiles a select between a value and a blend of that value's bits, such as
// `float_with_sign` makes.
fn float_keep_nan(result: Float, x: Float) -> Float {
    return select(result, nan(), is_nan_float(x));
}

fn float_is_zero(x: Float) -> bool {
    return float_magnitude(x) == 0u;
}

// Whether x is finite and not zero.
fn float_is_regular(x: Float) -> bool {
    return float_magnitude(x) - 1u < FLOAT_INFINITE_MAGNITUDE - 1u;
}

fn float_neither_nan(a: Float, b: Float) -> bool {
    return max(float_magnitude(a), float_magnitude(b)) <= FLOAT_INFINITE_MAGNITUDE;
}

fn float_is_whole(x: Float) -> bool {
    return float_same(floor(x), x);
}

// Whether a whole number is odd. Infinity counts as even.
fn float_is_odd(x: Float) -> bool {
    return !float_is_whole(x * 0.5);
}

fn float_digits(x: Float) -> FloatDigits {
    let parts = float_parts(x);
    let exponent = parts.exponent - i32(parts.fraction < 1.0) - FLOAT_FRACTION_BITS;
    return FloatDigits(float_significand(parts.fraction), exponent);
}

fn float_from_wide(value: vec2<u32>) -> Float {
    return Float(value.y) * 4294967296.0 + Float(value.x);
}

// Tests and order

fn is_nan_float(x: Float) -> bool {
    return float_magnitude(x) > FLOAT_INFINITE_MAGNITUDE;
}

fn is_inf_float(x: Float) -> bool {
    return float_magnitude(x) == FLOAT_INFINITE_MAGNITUDE;
}

fn eq_float(a: Float, b: Float) -> bool {
    return float_same(a, b) & (float_magnitude(b) <= FLOAT_INFINITE_MAGNITUDE);
}

fn ne_float(a: Float, b: Float) -> bool {
    return !eq_float(a, b);
}

fn lt_float(a: Float, b: Float) -> bool {
    return float_below(a, b) & float_neither_nan(a, b);
}

fn le_float(a: Float, b: Float) -> bool {
    return !float_below(b, a) & float_neither_nan(a, b);
}

fn gt_float(a: Float, b: Float) -> bool {
    return lt_float(b, a);
}

fn ge_float(a: Float, b: Float) -> bool {
    return le_float(b, a);
}

fn clamp_float(x: Float, low: Float, high: Float) -> Float {
    return minimum_float(maximum_float(x, low), high);
}

fn sign_float(x: Float) -> Float {
    return float_keep_nan(select(float_with_sign(1.0, x), 0.0, float_is_zero(x)), x);
}

// Arithmetic

fn add_float(a: Float, b: Float) -> Float {
    return a + b;
}

fn sub_float(a: Float, b: Float) -> Float {
    return a - b;
}

fn mul_float(a: Float, b: Float) -> Float {
    return a * b;
}

// C's fmod. It is exact, because it is a long division of the significands in integers, 16 bits at a time.
fn rem_float(a: Float, b: Float) -> Float {
    if (float_magnitude(a) >= FLOAT_INFINITE_MAGNITUDE) | is_nan_float(b) | float_is_zero(b) {
        return nan();
    }
    if float_below(abs_float(a), abs_float(b)) {
        return a;
    }
    let dividend = float_digits(a);
    let divisor = float_digits(b);
    let inverse = 1.0 / float_from_wide(divisor.digits);
    var rest = dividend.digits;
    var bits_left = dividend.exponent - divisor.exponent;
    loop {
        let bits = min(bits_left, 16);
        // The estimate is within a half of the quotient, so this digit is right or one short.
        let estimate = float_from_wide(rest) * float_two_to(bits) * inverse;
        let digit = u32(max(estimate - 0.5, 0.0));
        rest = sub_i64(wide_left(rest, u32(bits)), mul_i64(divisor.digits, vec2(digit, 0u)));
        rest = select(sub_i64(rest, divisor.digits), rest, wide_below(rest, divisor.digits));
        bits_left -= bits;
        if bits_left == 0 {
            break;
        }
    }
    let size = float_scale(float_from_wide(rest), divisor.exponent);
    return float_with_sign(select(size, 0.0, (rest.x | rest.y) == 0u), a);
}

// Rounding. Some drivers lose the sign of a zero result.

fn floor_float(x: Float) -> Float {
    return float_with_sign(floor(x), x);
}

fn ceil_float(x: Float) -> Float {
    return float_with_sign(ceil(x), x);
}

// Without AVX-512, lavapipe's `trunc` leaves an f64 past 2^24 as it is.
fn trunc_float(x: Float) -> Float {
    return float_with_sign(floor(abs_float(x)), x);
}

fn round_float(x: Float) -> Float {
    let size = abs_float(x);
    let whole = floor(size);
    let excess = size - whole;
    let up = (excess > 0.5) | ((excess == 0.5) & float_is_odd(whole));
    return float_with_sign(select(whole, whole + 1.0, up), x);
}

// Exponentials: e^x = 2^n * e^r, where n is the whole number nearest to x / ln 2.

fn exp_doublings(x: Float) -> Float {
    return floor(fma(x, FLOAT_LOG2_E, 0.5));
}

// x - n * FLOAT_LN_2_HEAD, which is exact. The caller subtracts n * FLOAT_LN_2_TAIL.
fn exp_rough_rest(x: Float, n: Float) -> Float {
    return float_pinned(fma(n, -FLOAT_LN_2_HEAD, x));
}

fn exp_near_zero(r: Float) -> Float {
    return fma(fma(exp_polynomial(r), r, 1.0), r, 1.0);
}

// e^x * 2^shift for |x| <= FLOAT_EXP_LIMIT.
fn exp_scaled(x: Float, shift: i32) -> Float {
    let n = exp_doublings(x);
    let r = fma(n, -FLOAT_LN_2_TAIL, exp_rough_rest(x, n));
    return float_scale(exp_near_zero(r), float_small_integer(n) + shift);
}

// factor * e^(head + tail) without rounding that sum, for |head| <= FLOAT_EXP_LIMIT, a small tail
// and a modest factor other than zero.
fn exp_of_sum(factor: Float, head: Float, tail: Float) -> Float {
    let n = exp_doublings(head + tail);
    let r = exp_rough_rest(head, n) + float_pinned(fma(n, -FLOAT_LN_2_TAIL, tail));
    return float_scale(factor * exp_near_zero(r), float_small_integer(n));
}

// e^x - 1 for |x| <= 40.
fn expm1_bounded(x: Float) -> Float {
    let n = exp_doublings(x);
    let r = fma(n, -FLOAT_LN_2_TAIL, exp_rough_rest(x, n));
    let growth = fma(r * r, exp_polynomial(r), r);
    let scale = float_two_to(float_small_integer(n));
    return fma(scale, growth, float_pinned(scale - 1.0));
}

// e^-|x|. The result for NaN is unspecified.
fn exp_decay(x: Float) -> Float {
    return exp_scaled(max(-abs(x), -FLOAT_EXP_LIMIT), 0);
}

fn exp_float(x: Float) -> Float {
    return float_keep_nan(exp_scaled(clamp(x, -FLOAT_EXP_LIMIT, FLOAT_EXP_LIMIT), 0), x);
}

fn expm1_float(x: Float) -> Float {
    if is_nan_float(x) | (x > 40.0) {
        return exp_float(x);
    }
    return float_with_sign(expm1_bounded(max(x, -40.0)), x);
}

fn sinh_float(x: Float) -> Float {
    let size = min(abs(x), FLOAT_EXP_LIMIT);
    var result: Float;
    if size > 20.0 {
        result = exp_scaled(size, -1);
    } else {
        let growth = expm1_bounded(size);
        result = 0.5 * (growth + float_ratio(growth, growth + 1.0));
    }
    return float_keep_nan(float_with_sign(result, x), x);
}

fn cosh_float(x: Float) -> Float {
    let rising = exp_scaled(min(abs(x), FLOAT_EXP_LIMIT), -1);
    return float_keep_nan(rising + div_float(0.25, rising), x);
}

fn tanh_float(x: Float) -> Float {
    let fall = expm1_bounded(max(abs(x) * -2.0, -40.0));
    return float_keep_nan(float_with_sign(float_ratio(fall, fall + 2.0), x), x);
}

fn erf_float(x: Float) -> Float {
    let size = min(abs(x), FLOAT_ERF_LIMIT);
    let log_erfc = fma(size, erf_polynomial(size), -size);
    return float_keep_nan(float_with_sign(expm1_bounded(log_erfc), x), x);
}

// Logarithms: ln(1 + f) = 2 atanh(s), where s = f / (2 + f).

// ln(1 + f), for 1 + f between sqrt(1/2) and sqrt(2).
fn log1p_near_zero(f: Float) -> Float {
    let s = f / (f + 2.0);
    let square = s * s;
    return fma(s, fma(square, log_polynomial(square), -f), f);
}

fn log_of_fraction(parts: FloatParts) -> Float {
    return log1p_near_zero(float_pinned(parts.fraction - 1.0));
}

// Gives the result if x is positive and finite, and otherwise the special value that a logarithm has in any base.
fn log_with_edges(result: Float, x: Float) -> Float {
    if !float_is_regular(x) | float_is_negative(x) {
        return select(select(x, nan(), float_is_negative(x)), neg_float(infinity()), float_is_zero(x));
    }
    return result;
}

fn log_float(x: Float) -> Float {
    let parts = float_parts(x);
    return log_with_edges(fma(Float(parts.exponent), FLOAT_LN_2, log_of_fraction(parts)), x);
}

fn log2_float(x: Float) -> Float {
    let parts = float_parts(x);
    return log_with_edges(fma(log_of_fraction(parts), FLOAT_LOG2_E, Float(parts.exponent)), x);
}

fn log10_float(x: Float) -> Float {
    let parts = float_parts(x);
    let n = Float(parts.exponent);
    // log10(2) in two pieces, so that a power of ten gives a whole number.
    let tail = float_pinned(fma(n, 4.605038981195214e-6, log_of_fraction(parts) * FLOAT_LOG10_E));
    return log_with_edges(fma(n, 0.301025390625, tail), x);
}

fn log1p_float(x: Float) -> Float {
    let sum = 1.0 + x;
    let parts = float_parts(sum);
    // Rounding the sum has lost x's low digits, so f = (1 + x) / 2^n - 1 is computed from x again.
    let scale = float_two_to(-min(parts.exponent, 64));
    let rescaled = fma(x, scale, float_pinned(scale - 1.0));
    let f = float_pinned(select(rescaled, parts.fraction - 1.0, parts.exponent > 64));
    let result = fma(Float(parts.exponent), FLOAT_LN_2, log1p_near_zero(f));
    return log_with_edges(float_with_sign(result, x), sum);
}

// Powers

// |x|^y = e^(y ln |x|), for a finite x other than zero.
//
// The exponential multiplies the error of y ln |x| by up to 709, so that product needs about twice the precision. Each
// value is therefore carried as a short head and a tail, where the product of two heads is exact.
// 1. s = f / (2 + f), as a head and a tail.
// 2. ln |x| = n ln 2 + 2 atanh(s), as a head and a tail.
// 3. Multiply by y, and exponentiate the two parts without adding them.
fn pow_by_logarithm(x: Float, y: Float) -> Float {
    let parts = float_parts(x);
    let n = Float(parts.exponent);
    let f = float_pinned(parts.fraction - 1.0);
    let f_head = float_head(f);
    let inverse = 1.0 / (f + 2.0);
    let s = f * inverse;
    let s_head = float_head(s);
    let missed = float_pinned(fma(-s_head, f_head, float_pinned(fma(s_head, -2.0, f))));
    let s_tail = fma(-s_head, float_pinned(f - f_head), missed) * inverse;
    let square = s_head * s_head;
    let series = float_pinned(s_head * square * log_polynomial(square));
    let slope = 2.0 / fma(-s, s_head, 1.0);
    let correction = float_pinned(fma(s_tail, slope, n * FLOAT_LN_2_TAIL));

    let log_head = float_head(fma(n, FLOAT_LN_2_HEAD, fma(s_head, 2.0, series + correction)));
    let excess = float_pinned(fma(s_head, 2.0, float_pinned(fma(n, FLOAT_LN_2_HEAD, -log_head))));
    let log_tail = float_pinned(excess + series) + correction;

    // Past this bound every base but 1 overflows or underflows.
    let power = clamp(y, -1e20, 1e20);
    let power_head = float_head(power);
    let head = power_head * log_head;
    let tail = fma(float_pinned(power - power_head), log_head, power * log_tail);
    let bounded = clamp(head, -FLOAT_EXP_LIMIT, FLOAT_EXP_LIMIT);
    return exp_of_sum(1.0, bounded, select(tail, 0.0, abs(head) > FLOAT_EXP_LIMIT));
}

fn pow_by_squaring(x: Float, y: u32) -> Float {
    var result: Float = select(1.0, x, (y & 1u) != 0u);
    var square = x;
    for (var bits = y >> 1u; bits != 0u; bits >>= 1u) {
        square *= square;
        if (bits & 1u) != 0u {
            result *= square;
        }
    }
    return result;
}

fn pow_float(x: Float, y: Float) -> Float {
    let whole = float_is_whole(y) & !is_nan_float(y);
    if whole & (y >= 0.0) & (y < 64.0) {
        // A few products are faster and no less accurate, and whole numbers stay exact.
        let product = pow_by_squaring(x, u32(y));
        let small = float_below(abs_float(product), float_two_to(FLOAT_FRACTION_BITS + 1));
        if (y <= 4.0) | (small & float_is_whole(x)) {
            return product;
        }
    }
    if !float_neither_nan(x, y) {
        return select(nan(), 1.0, float_same(x, 1.0));
    }
    var size: Float;
    if !float_is_regular(x) {
        size = select(infinity(), 0.0, float_is_zero(x) != float_is_negative(y));
    } else if float_is_negative(x) & !whole {
        size = nan();
    } else if float_same(y, 0.5) {
        size = float_root(x);
    } else {
        size = pow_by_logarithm(x, y);
    }
    return select(size, -size, whole & float_is_odd(y) & float_is_negative(x));
}

// Trigonometry

// The bits of 2/pi in words of 32, after two words of zeros.
fn two_over_pi_word(index: u32) -> u32 {
    switch index {
        case 2u: { return 0xa2f9836eu; }
        case 3u: { return 0x4e441529u; }
        case 4u: { return 0xfc2757d1u; }
        case 5u: { return 0xf534ddc0u; }
        case 6u: { return 0xdb629599u; }
        case 7u: { return 0x3c439041u; }
        case 8u: { return 0xfe5163abu; }
        case 9u: { return 0xdebbc561u; }
        case 10u: { return 0xb7246e3au; }
        case 11u: { return 0x424dd2e0u; }
        case 12u: { return 0x06492eeau; }
        case 13u: { return 0x09d1921cu; }
        case 14u: { return 0xfe1deb1cu; }
        case 15u: { return 0xb129a73eu; }
        case 16u: { return 0xe88235f5u; }
        case 17u: { return 0x2ebb4484u; }
        case 18u: { return 0xe99c7026u; }
        case 19u: { return 0xb45f7e41u; }
        case 20u: { return 0x3991d639u; }
        case 21u: { return 0x835339f4u; }
        case 22u: { return 0x9c845f8bu; }
        case 23u: { return 0xbdf9283bu; }
        case 24u: { return 0x1ff897ffu; }
        case 25u: { return 0xde05980fu; }
        case 26u: { return 0xef2f118bu; }
        case 27u: { return 0x5a0a6d1fu; }
        case 28u: { return 0x6d367ecfu; }
        case 29u: { return 0x27cb09b7u; }
        case 30u: { return 0x4f463f66u; }
        case 31u: { return 0x9e5fea2du; }
        case 32u: { return 0x7527bac7u; }
        case 33u: { return 0xebe5f17bu; }
        case 34u: { return 0x3d0739f7u; }
        case 35u: { return 0x8a5292eau; }
        case 36u: { return 0x6bfb5fb1u; }
        case 37u: { return 0x1f8d5d08u; }
        case 38u: { return 0x56033046u; }
        default: { return 0u; }
    }
}

// Payne and Hanek's reduction of a large angle: its significand times 2/pi, modulo 4, in integers. Only a window of 192
// bits of 2/pi is needed. Earlier bits add whole turns, and the window leaves enough bits after the worst cancellation,
// which is of 62.
fn quarter_turns_of_large(size: Float) -> QuarterTurns {
    let angle = float_digits(size);
    let first_bit = u32(angle.exponent + 62);
    let first_word = first_bit >> 5u;
    var product = vec4(0u);
    var carry = vec2(0u);
    var lower = two_over_pi_word(first_word + 6u);
    for (var word = 6u; word > 0u; word--) {
        let upper = two_over_pi_word(first_word + word - 1u);
        let window = wide_left(vec2(lower, upper), first_bit & 31u).y;
        let low = add_i64(wide_product(angle.digits.x, window), vec2(carry.x, 0u));
        let high = add_i64(wide_product(angle.digits.y, window), vec2(carry.y, 0u));
        carry = add_i64(high, vec2(low.y, 0u));
        product = vec4(low.x, product.xyz);
        lower = upper;
    }
    let turns = (product.x + 0x20000000u) >> 30u;
    let negative = (product.x & 0x20000000u) != 0u;
    let signed = vec4(product.x - (turns << 30u), product.yzw);
    let words = select(signed, ~signed, negative);

    // The fraction's leading 64 bits, times those of pi/4.
    let cancelled = words.x == 0u;
    let leading = select(words.xyz, words.yzw, cancelled);
    let zeros = countLeadingZeros(leading.x);
    let top = wide_left(leading.yx, zeros).y;
    let next = wide_left(leading.zy, zeros).y;
    let crossed = add_i64(vec2(wide_product(top, 0x2168c234u).y, 0u), vec2(wide_product(next, 0xc90fdaa2u).y, 0u));
    let radians = add_i64(wide_product(top, 0xc90fdaa2u), crossed);
    let rest = float_scale(float_from_wide(radians), select(-61, -93, cancelled) - i32(zeros));
    return QuarterTurns(turns, select(rest, -rest, negative));
}

// Reduces |x| to quarter turns and a rest, which is NaN unless x is finite. A small angle subtracts pi/2 in four
// pieces, by Cody and Waite's method.
fn quarter_turns(x: Float) -> QuarterTurns {
    let size = abs_float(x);
    if float_magnitude(x) >= float_magnitude(FLOAT_SMALL_ANGLE) {
        if !float_is_regular(x) {
            return QuarterTurns(0u, nan());
        }
        return quarter_turns_of_large(size);
    }
    let n = floor(fma(size, 0.6366197723675814, 0.5));
    var rest = float_pinned(fma(n, -FLOAT_HALF_PI_PIECES.x, size));
    rest = float_pinned(fma(n, -FLOAT_HALF_PI_PIECES.y, rest));
    rest = float_pinned(fma(n, -FLOAT_HALF_PI_PIECES.z, rest));
    return QuarterTurns(u32(n), fma(n, -FLOAT_HALF_PI_PIECES.w, rest));
}

fn sin_near_zero(r: Float) -> Float {
    let square = r * r;
    return fma(r * square, sin_polynomial(square), r);
}

fn cos_near_zero(r: Float) -> Float {
    let square = r * r;
    return fma(fma(cos_polynomial(square), square, -0.5), square, 1.0);
}

fn sin_of_turns(turns: u32, rest: Float) -> Float {
    let value = select(sin_near_zero(rest), cos_near_zero(rest), (turns & 1u) != 0u);
    return select(value, neg_float(value), (turns & 2u) != 0u);
}

fn sin_float(x: Float) -> Float {
    let angle = quarter_turns(x);
    return sin_of_turns(angle.turns + select(0u, 2u, float_is_negative(x)), angle.rest);
}

fn cos_float(x: Float) -> Float {
    let angle = quarter_turns(x);
    return sin_of_turns(angle.turns + 1u, angle.rest);
}

fn tan_float(x: Float) -> Float {
    let angle = quarter_turns(x);
    let sine = sin_near_zero(angle.rest);
    let cosine = cos_near_zero(angle.rest);
    let odd = (angle.turns & 1u) != 0u;
    let value = div_float(select(sine, cosine, odd), select(cosine, sine, odd));
    return select(value, neg_float(value), odd != float_is_negative(x));
}

// The angle of the point (run, rise), or of (-run, rise) if mirrored. Neither coordinate is negative or huge, and they
// are not both zero. The angle is measured from the nearest axis or diagonal, so that the polynomial's argument is at
// most 1/2.
fn angle_of_point(rise: Float, run: Float, mirrored: bool) -> Float {
    let shallow = rise + rise <= run;
    let steep = run + run <= rise;
    let ratio = div_float(select(select(rise - run, -run, steep), rise, shallow), select(select(rise + run, rise, steep), run, shallow));
    let square = ratio * ratio;
    let offset = fma(ratio * square, atan_polynomial(square), ratio);
    let octant = select(select(1, 2, steep), 0, shallow);
    let eighths = Float(select(octant, 4 - octant, mirrored));
    let rest = float_pinned(fma(eighths, FLOAT_QUARTER_PI_TAIL, select(offset, -offset, mirrored)));
    return fma(eighths, FLOAT_QUARTER_PI, rest);
}

// sqrt(1 - x^2), which does not cancel near 1.
fn unit_circle_height(x: Float) -> Float {
    return float_root(float_pinned(1.0 - x) * float_pinned(1.0 + x));
}

fn asin_float(x: Float) -> Float {
    let angle = angle_of_point(abs(x), unit_circle_height(x), false);
    return select(float_with_sign(angle, x), nan(), float_below(1.0, abs_float(x)));
}

fn acos_float(x: Float) -> Float {
    let angle = angle_of_point(unit_circle_height(x), abs(x), float_is_negative(x));
    return select(angle, nan(), float_below(1.0, abs_float(x)));
}

fn atan_float(x: Float) -> Float {
    // DX12's FXC compiler aborts with an internal error if it knows finite bounds for both coordinates.
    let one = Float(bitcast<f32>(opaque_to_driver_bits(0x3f800000u)));
    return float_keep_nan(float_with_sign(angle_of_point(min(abs(x), 1e20), one, false), x), x);
}

fn atan2_float(y: Float, x: Float) -> Float {
    // Both coordinates are scaled to bring x near 2. Then y is subnormal, and may be flushed, only if the angle is too.
    // Two infinities have the same fraction and exponent, and so give a diagonal.
    let rise = float_parts(y);
    let run = float_parts(x);
    let level = float_is_zero(y) | (is_inf_float(x) & !is_inf_float(y));
    let upright = float_is_zero(x) | (is_inf_float(y) & !is_inf_float(x));
    let shift = select(clamp(rise.exponent - run.exponent, FLOAT_LOWEST_SCALE, 64), 64, upright);
    let height = select(float_scale(rise.fraction, shift + 1), 0.0, level);
    let angle = angle_of_point(height, 2.0 * run.fraction, float_is_negative(x));
    return select(nan(), float_with_sign(angle, y), float_neither_nan(x, y));
}

// Activations. Those that multiply by x get NaN from it, and give NaN for -inf, as PyTorch does.

fn leaky_relu_float(x: Float, slope: Float) -> Float {
    return select(x, x * slope, float_is_negative(x));
}

// 1 / (1 + e^-x). The result for NaN is unspecified.
fn logistic_curve(x: Float) -> Float {
    let decay = exp_decay(x);
    return float_ratio(select(1.0, decay, x < 0.0), decay + 1.0);
}

fn sigmoid_float(x: Float) -> Float {
    return float_keep_nan(logistic_curve(x), x);
}

fn silu_float(x: Float) -> Float {
    return x * logistic_curve(x);
}

fn softplus_float(x: Float) -> Float {
    return relu_float(x) + log1p_float(exp_decay(x));
}

// x times the normal distribution function, which comes from its tail: 1 + erf would cancel.
fn gelu_float(x: Float) -> Float {
    let size = min(abs(x), FLOAT_NORMAL_LIMIT);
    let head = float_head(size);
    let half_head = head * -0.5;
    let correction = float_pinned(size - head) * fma(size, -0.5, half_head);
    let tail = exp_of_sum(normal_tail_ratio(size), head * half_head, correction);
    return x * select(1.0 - tail, tail, x < 0.0);
}

// (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel.
fn gelu_tanh_float(x: Float) -> Float {
    return x * logistic_curve(x * fma(x * x, 0.07135481627260025, 1.5957691216057308));
}
