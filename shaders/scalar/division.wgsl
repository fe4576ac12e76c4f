// Division and square root that do not depend on the driver's accuracy, for both precisions.
//
// WGSL allows a quotient to be 2.5 ulp off, and a root more. GPUs multiply by a reciprocal, which is flushed to zero
// for a divisor above 2^126. The usual repair takes a residual with `fma`, but WGSL also allows an `fma` that rounds
// twice. So the residuals here are taken in integers, where they are exact.
//
// Each function that is marked `@identity` takes the driver's own result first. The CPU and CUDA round that correctly,
// so they skip the call.

// Clamps x to [1, 2).
fn float_within_binade(x: Float) -> Float {
    return clamp(x, 1.0, 2.0 - float_two_to(-FLOAT_FRACTION_BITS));
}

// a / b, rounded to nearest unless that is subnormal.
// @identity
fn rounded_quotient(rough: Float, a: Float, b: Float) -> Float {
    if !float_is_regular(b) {
        return rough;
    }
    if !float_is_regular(a) {
        return a * float_with_sign(1.0, b);
    }
    // 1. Set the exponents aside, so that the quotient of the digits is in [1, 2), and estimate it.
    let top = float_digits(a);
    let bottom = float_digits(b);
    let doubled = wide_below(top.digits, bottom.digits);
    let dividend = wide_left(top.digits, u32(doubled));
    let inverse = 1.0 / float_from_short(bottom.digits);
    let guess = float_within_binade(float_from_short(dividend) * inverse);
    // 2. The residual is a few times the divisor at most, so it is right although both of its terms wrap.
    let residual = sub_i64(wide_left(dividend, u32(FLOAT_FRACTION_BITS)), mul_i64(float_significand(guess), bottom.digits));
    let ulps = i32(floor(float_from_short(residual) * inverse));
    // 3. Round up if more than half of the divisor is left. There are no ties. If `ulps` is off by one, the quotient
    // is next to a whole number of ulp, and this still picks that number.
    let rest = sub_i64(residual, mul_i64(cast_i32_to_i64(ulps), bottom.digits));
    let up = float_from_short(sub_i64(add_i64(rest, rest), bottom.digits)) > 0.0;
    // 4. Put the exponents back.
    let exponent = clamp(top.exponent - bottom.exponent - i32(doubled), FLOAT_LOWEST_SCALE, -FLOAT_LOWEST_SCALE);
    let size = float_scale(float_stepped(guess, ulps + i32(up)), exponent);
    return select(size, neg_float(size), float_is_negative(a) != float_is_negative(b));
}

// sqrt(x), rounded to nearest, by the same four steps.
// @identity
fn rounded_root(rough: Float, x: Float) -> Float {
    if !float_is_regular(x) | float_is_negative(x) {
        return rough;
    }
    let parts = float_digits(x);
    let exponent = parts.exponent + FLOAT_FRACTION_BITS;
    let radicand = wide_left(parts.digits, u32(exponent & 1));
    let guess = float_within_binade(sqrt(float_from_short(radicand) * float_two_to(-FLOAT_FRACTION_BITS)));
    let digits = float_significand(guess);
    let square = wide_left(radicand, u32(FLOAT_FRACTION_BITS));
    let residual = sub_i64(square, mul_i64(digits, digits));
    let ulps = i32(floor(0.5 * float_from_short(residual) / float_from_short(digits)));
    // For whole numbers, square > (lower + 1/2)^2 is the same as square > lower^2 + lower.
    let lower = add_i64(digits, cast_i32_to_i64(ulps));
    let up = float_from_short(sub_i64(sub_i64(square, mul_i64(lower, lower)), lower)) > 0.0;
    return float_scale(float_stepped(guess, ulps + i32(up)), exponent >> 1u);
}

// a / b by one step of Newton's method.
// @identity
fn refined_quotient(rough: Float, a: Float, b: Float) -> Float {
    let inverse = 1.0 / b;
    let guess = float_pinned(a * inverse);
    return fma(fma(-guess, b, a), inverse, guess);
}

// a / b to about 1 ulp, for a from -1e30 to 1e30 and b from 1 to 1e30. It takes a GPU a tenth of the instructions of
// `div_float`, which matters in the activations.
fn float_ratio(a: Float, b: Float) -> Float {
    return refined_quotient(a / b, a, b);
}

// As `sqrt_float`, except that the result for a negative x is unspecified.
fn float_root(x: Float) -> Float {
    return rounded_root(sqrt(x), x);
}

fn div_float(a: Float, b: Float) -> Float {
    return rounded_quotient(a / b, a, b);
}

fn recip_float(x: Float) -> Float {
    return div_float(1.0, x);
}

fn sqrt_float(x: Float) -> Float {
    if !float_is_regular(x) | float_is_negative(x) {
        return select(x, nan(), float_is_negative(x) & !float_is_zero(x));
    }
    return float_root(x);
}

fn rsqrt_float(x: Float) -> Float {
    return recip_float(sqrt_float(x));
}
