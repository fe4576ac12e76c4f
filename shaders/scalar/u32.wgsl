// The ops of U32 and U8. Arithmetic wraps, x / 0 is x, and x % 0 is 0.

fn neg_u32(x: u32) -> u32 {
    return 0u - x;
}

fn abs_u32(x: u32) -> u32 {
    return x;
}

fn sign_u32(x: u32) -> u32 {
    return min(x, 1u);
}

fn relu_u32(x: u32) -> u32 {
    return x;
}

fn floor_u32(x: u32) -> u32 {
    return x;
}

fn ceil_u32(x: u32) -> u32 {
    return x;
}

fn round_u32(x: u32) -> u32 {
    return x;
}

fn trunc_u32(x: u32) -> u32 {
    return x;
}

fn is_nan_u32(x: u32) -> bool {
    return false;
}

fn is_inf_u32(x: u32) -> bool {
    return false;
}

fn add_u32(a: u32, b: u32) -> u32 {
    return a + b;
}

fn sub_u32(a: u32, b: u32) -> u32 {
    return a - b;
}

fn mul_u32(a: u32, b: u32) -> u32 {
    return a * b;
}

fn div_u32(a: u32, b: u32) -> u32 {
    return a / max(b, 1u);
}

fn rem_u32(a: u32, b: u32) -> u32 {
    return a % max(b, 1u);
}

fn pow_u32(a: u32, b: u32) -> u32 {
    var result = 1u;
    var square = a;
    for (var bits = b; bits != 0u; bits >>= 1u) {
        result *= select(1u, square, (bits & 1u) != 0u);
        square *= square;
    }
    return result;
}

fn minimum_u32(a: u32, b: u32) -> u32 {
    return min(a, b);
}

fn maximum_u32(a: u32, b: u32) -> u32 {
    return max(a, b);
}

fn clamp_u32(x: u32, low: u32, high: u32) -> u32 {
    return min(max(x, low), high);
}

fn eq_u32(a: u32, b: u32) -> bool {
    return a == b;
}

fn ne_u32(a: u32, b: u32) -> bool {
    return a != b;
}

fn lt_u32(a: u32, b: u32) -> bool {
    return a < b;
}

fn le_u32(a: u32, b: u32) -> bool {
    return a <= b;
}

fn gt_u32(a: u32, b: u32) -> bool {
    return a > b;
}

fn ge_u32(a: u32, b: u32) -> bool {
    return a >= b;
}

fn not_u32(x: u32) -> u32 {
    return ~x;
}

fn and_u32(a: u32, b: u32) -> u32 {
    return a & b;
}

fn or_u32(a: u32, b: u32) -> u32 {
    return a | b;
}

fn xor_u32(a: u32, b: u32) -> u32 {
    return a ^ b;
}

// A count past the width shifts everything out, where WGSL would wrap the count.
fn shl_u32(a: u32, b: u32) -> u32 {
    return select(0u, a << (b & 31u), b < 32u);
}

fn shr_u32(a: u32, b: u32) -> u32 {
    return select(0u, a >> (b & 31u), b < 32u);
}
