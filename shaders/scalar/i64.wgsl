// The ops of I64, on (low, high) words, so that they need no device feature. Arithmetic wraps,
// x / 0 is x, and x % 0 is 0. The `wide_` helpers read the two words as one unsigned number.

struct WideDivision {
    quotient: vec2<u32>,
    remainder: vec2<u32>,
}

fn wide_sign_bit(x: vec2<u32>) -> bool {
    return x.y >= 0x80000000u;
}

fn wide_below(a: vec2<u32>, b: vec2<u32>) -> bool {
    return select(a.y < b.y, a.x < b.x, a.y == b.y);
}

fn wide_leading_zeros(x: vec2<u32>) -> u32 {
    return select(countLeadingZeros(x.y), countLeadingZeros(x.x) + 32u, x.y == 0u);
}

// Shifts left by a count below 64. Bits cross between the words in two shifts, because WGSL would wrap a count of 32.
fn wide_left(x: vec2<u32>, count: u32) -> vec2<u32> {
    let bits = count & 31u;
    let low = x.x << bits;
    let high = (x.y << bits) | ((x.x >> 1u) >> (31u - bits));
    return select(vec2(low, high), vec2(0u, low), count >= 32u);
}

fn wide_right(x: vec2<u32>, count: u32) -> vec2<u32> {
    let bits = count & 31u;
    let low = (x.x >> bits) | ((x.y << 1u) << (31u - bits));
    let high = x.y >> bits;
    return select(vec2(low, high), vec2(high, 0u), count >= 32u);
}

fn wide_product(a: u32, b: u32) -> vec2<u32> {
    let a_low = a & 0xffffu;
    let a_high = a >> 16u;
    let b_low = b & 0xffffu;
    let b_high = b >> 16u;
    let first = a_high * b_low + ((a_low * b_low) >> 16u);
    let second = a_low * b_high + (first & 0xffffu);
    return vec2(a * b, a_high * b_high + (first >> 16u) + (second >> 16u));
}

// Unsigned division, where a divisor of 0 counts as 1.
fn wide_divide(a: vec2<u32>, b: vec2<u32>) -> WideDivision {
    let by = vec2(b.x | u32((b.x | b.y) == 0u), b.y);
    if (a.y | by.y) == 0u {
        return WideDivision(vec2(a.x / by.x, 0u), vec2(a.x % by.x, 0u));
    }
    var quotient = vec2(0u);
    var remainder = a;
    for (var place = i32(wide_leading_zeros(by)) - i32(wide_leading_zeros(a)); place >= 0; place--) {
        let multiple = wide_left(by, u32(place));
        let fits = !wide_below(remainder, multiple);
        remainder = select(remainder, sub_i64(remainder, multiple), fits);
        quotient = wide_left(quotient, 1u) | vec2(u32(fits), 0u);
    }
    return WideDivision(quotient, remainder);
}

fn neg_i64(x: vec2<u32>) -> vec2<u32> {
    return sub_i64(vec2(0u), x);
}

fn abs_i64(x: vec2<u32>) -> vec2<u32> {
    return select(x, neg_i64(x), wide_sign_bit(x));
}

fn sign_i64(x: vec2<u32>) -> vec2<u32> {
    return select(vec2(min(x.x | x.y, 1u), 0u), vec2(0xffffffffu), wide_sign_bit(x));
}

fn relu_i64(x: vec2<u32>) -> vec2<u32> {
    return select(x, vec2(0u), wide_sign_bit(x));
}

fn floor_i64(x: vec2<u32>) -> vec2<u32> {
    return x;
}

fn ceil_i64(x: vec2<u32>) -> vec2<u32> {
    return x;
}

fn round_i64(x: vec2<u32>) -> vec2<u32> {
    return x;
}

fn trunc_i64(x: vec2<u32>) -> vec2<u32> {
    return x;
}

fn is_nan_i64(x: vec2<u32>) -> bool {
    return false;
}

fn is_inf_i64(x: vec2<u32>) -> bool {
    return false;
}

fn add_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let low = a.x + b.x;
    return vec2(low, a.y + b.y + u32(low < a.x));
}

fn sub_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn mul_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let low = wide_product(a.x, b.x);
    return vec2(low.x, low.y + a.x * b.y + a.y * b.x);
}

fn div_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let size = wide_divide(abs_i64(a), abs_i64(b)).quotient;
    return select(size, neg_i64(size), wide_sign_bit(a ^ b));
}

fn rem_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let size = wide_divide(abs_i64(a), abs_i64(b)).remainder;
    return select(size, neg_i64(size), wide_sign_bit(a));
}

// A negative power truncates to 0, unless the base is 1 or -1.
fn pow_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let one = vec2(1u, 0u);
    if wide_sign_bit(b) {
        return select(vec2(0u), select(one, a, (b.x & 1u) != 0u), eq_i64(abs_i64(a), one));
    }
    var result = one;
    var square = a;
    for (var bits = b; (bits.x | bits.y) != 0u; bits = wide_right(bits, 1u)) {
        result = mul_i64(result, select(one, square, (bits.x & 1u) != 0u));
        square = mul_i64(square, square);
    }
    return result;
}

fn minimum_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return select(a, b, lt_i64(b, a));
}

fn maximum_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return select(a, b, lt_i64(a, b));
}

fn clamp_i64(x: vec2<u32>, low: vec2<u32>, high: vec2<u32>) -> vec2<u32> {
    return minimum_i64(maximum_i64(x, low), high);
}

fn eq_i64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return all(a == b);
}

fn ne_i64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return any(a != b);
}

fn lt_i64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return select(bitcast<i32>(a.y) < bitcast<i32>(b.y), a.x < b.x, a.y == b.y);
}

fn le_i64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return !lt_i64(b, a);
}

fn gt_i64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return lt_i64(b, a);
}

fn ge_i64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return !lt_i64(a, b);
}

fn not_i64(x: vec2<u32>) -> vec2<u32> {
    return ~x;
}

fn and_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return a & b;
}

fn or_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return a | b;
}

fn xor_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return a ^ b;
}

// A count that is negative or past the width shifts everything out.
fn shl_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return select(vec2(0u), wide_left(a, b.x), (b.y == 0u) & (b.x < 64u));
}

fn shr_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let fill = vec2(bitcast<u32>(bitcast<i32>(a.y) >> 31u));
    return wide_right(a ^ fill, select(63u, min(b.x, 63u), b.y == 0u)) ^ fill;
}
