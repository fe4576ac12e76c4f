// The ops of I32 and I8. Arithmetic wraps, x / 0 is x, and x % 0 is 0.

fn neg_i32(x: i32) -> i32 {
    return bitcast<i32>(0u - bitcast<u32>(x));
}

fn abs_i32(x: i32) -> i32 {
    return max(x, neg_i32(x));
}

fn sign_i32(x: i32) -> i32 {
    return clamp(x, -1, 1);
}

fn relu_i32(x: i32) -> i32 {
    return max(x, 0);
}

fn floor_i32(x: i32) -> i32 {
    return x;
}

fn ceil_i32(x: i32) -> i32 {
    return x;
}

fn round_i32(x: i32) -> i32 {
    return x;
}

fn trunc_i32(x: i32) -> i32 {
    return x;
}

fn is_nan_i32(x: i32) -> bool {
    return false;
}

fn is_inf_i32(x: i32) -> bool {
    return false;
}

fn add_i32(a: i32, b: i32) -> i32 {
    return a + b;
}

fn sub_i32(a: i32, b: i32) -> i32 {
    return a - b;
}

fn mul_i32(a: i32, b: i32) -> i32 {
    return a * b;
}

// Divides the magnitudes, since drivers disagree about negative operands.
fn div_i32(a: i32, b: i32) -> i32 {
    let size = bitcast<i32>(div_u32(bitcast<u32>(abs_i32(a)), bitcast<u32>(abs_i32(b))));
    return select(size, neg_i32(size), (a ^ b) < 0);
}

fn rem_i32(a: i32, b: i32) -> i32 {
    let size = bitcast<i32>(rem_u32(bitcast<u32>(abs_i32(a)), bitcast<u32>(abs_i32(b))));
    return select(size, neg_i32(size), a < 0);
}

// A negative power truncates to 0, unless the base is 1 or -1.
fn pow_i32(a: i32, b: i32) -> i32 {
    if b < 0 {
        return select(0, select(1, a, (b & 1) != 0), abs_i32(a) == 1);
    }
    return bitcast<i32>(pow_u32(bitcast<u32>(a), bitcast<u32>(b)));
}

fn minimum_i32(a: i32, b: i32) -> i32 {
    return min(a, b);
}

fn maximum_i32(a: i32, b: i32) -> i32 {
    return max(a, b);
}

fn clamp_i32(x: i32, low: i32, high: i32) -> i32 {
    return min(max(x, low), high);
}

fn eq_i32(a: i32, b: i32) -> bool {
    return a == b;
}

fn ne_i32(a: i32, b: i32) -> bool {
    return a != b;
}

fn lt_i32(a: i32, b: i32) -> bool {
    return a < b;
}

fn le_i32(a: i32, b: i32) -> bool {
    return a <= b;
}

fn gt_i32(a: i32, b: i32) -> bool {
    return a > b;
}

fn ge_i32(a: i32, b: i32) -> bool {
    return a >= b;
}

fn not_i32(x: i32) -> i32 {
    return ~x;
}

fn and_i32(a: i32, b: i32) -> i32 {
    return a & b;
}

fn or_i32(a: i32, b: i32) -> i32 {
    return a | b;
}

fn xor_i32(a: i32, b: i32) -> i32 {
    return a ^ b;
}

// A count that is negative or past the width shifts everything out.
fn shl_i32(a: i32, b: i32) -> i32 {
    return bitcast<i32>(shl_u32(bitcast<u32>(a), bitcast<u32>(b)));
}

fn shr_i32(a: i32, b: i32) -> i32 {
    return a >> min(bitcast<u32>(b), 31u);
}
