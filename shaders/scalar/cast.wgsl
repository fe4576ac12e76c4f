// Casts from each compute type to each dtype, and the bit formats of F16 and BF16. A cast gives the
// target's compute type, already rounded or wrapped. Nothing here depends on the float precision.
//
// A float saturates as an integer, with NaN as 0, and an integer wraps. Narrowing a float rounds
// once, to nearest even, in integer arithmetic, since drivers differ in rounding and subnormals.

// bits / 2^count, rounded to nearest even. The count is from 1 to 31, and adding the half must not overflow.
fn shift_to_nearest_even(bits: u32, count: u32) -> u32 {
    return (bits + ((1u << (count - 1u)) - 1u) + ((bits >> count) & 1u)) >> count;
}

fn decode_f16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(bitcast<i32>(size)) * 0x1p-24);
    return bitcast<f32>(select(normal, subnormal, size < 0x0400u) | ((bits ^ size) << 16u));
}

fn encode_f16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    let digits = select(size - 0x38000000u, (size & 0x007fffffu) | 0x00800000u, size < 0x38800000u);
    let count = 126u - clamp(size >> 23u, 95u, 113u);
    let rounded = min(shift_to_nearest_even(digits, count), 0x7c00u);
    let quiet_nan = ((size >> 13u) & 0x03ffu) | 0x7e00u;
    return select(rounded, quiet_nan, size > 0x7f800000u) | ((bits ^ size) >> 16u);
}

fn decode_bf16(bits: u32) -> f32 {
    return bitcast<f32>(bits << 16u);
}

fn encode_bf16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(shift_to_nearest_even(bits, 16u), (bits >> 16u) | 0x0040u, (bits & 0x7fffffffu) > 0x7f800000u);
}

// The quick conversions, of two elements in a word and to the nearest value of a dtype. They keep NaN a NaN, but as
// `hardware_halves.wgsl` has them they may change its sign and payload.
fn unpack_f16(word: u32) -> vec2<f32> {
    return vec2(decode_f16(word & 0xffffu), decode_f16(word >> 16u));
}

fn pack_f16(low: f32, high: f32) -> u32 {
    return encode_f16(low) | (encode_f16(high) << 16u);
}

fn pack_bf16(low: f32, high: f32) -> u32 {
    return encode_bf16(low) | (encode_bf16(high) << 16u);
}

fn nearest_f16(x: f32) -> f32 {
    return cast_f32_to_f16(x);
}

fn nearest_bf16(x: f32) -> f32 {
    return bitcast<f32>(pack_bf16(0.0, x));
}

// Rounds a magnitude to the bits of an f32. Bit 63 of `digits` is set, and stands for 2^exponent. Rounding to odd keeps
// a trace of what was lost, so that a second rounding to F16 or BF16 gives the same result as rounding once.
fn narrow_digits(digits: vec2<u32>, exponent: i32, to_odd: bool) -> u32 {
    let top = (digits.y >> 1u) | u32(((digits.y & 1u) | digits.x) != 0u);
    let count = u32(clamp(-119 - exponent, 7, 31));
    let odd = (top >> count) | u32((top << (32u - count)) != 0u);
    let rounded = select(shift_to_nearest_even(top, count), odd, to_odd);
    // The top digit carries into the exponent's field.
    let bits = (u32(clamp(exponent + 126, 0, 254)) << 23u) + rounded;
    return select(min(bits, 0x7f800000u), 0u, exponent < -150);
}

// Truncates a magnitude in the form that `narrow_digits` takes to an I64 with this sign, and saturates.
fn truncate_digits(digits: vec2<u32>, exponent: i32, negative: bool) -> vec2<u32> {
    let size = select(wide_right(digits, bitcast<u32>(63 - exponent)), vec2(0u), exponent < 0);
    let saturated = select(vec2(0xffffffffu, 0x7fffffffu), vec2(0u, 0x80000000u), negative);
    return select(select(size, neg_i64(size), negative), saturated, exponent >= 63);
}

fn narrow_wide(x: vec2<u32>, to_odd: bool) -> f32 {
    let size = abs_i64(x);
    let zeros = wide_leading_zeros(size);
    let bits = narrow_digits(wide_left(size, zeros), 63 - i32(zeros), to_odd);
    return bitcast<f32>(select(bits, 0u, zeros == 64u) | (x.y & 0x80000000u));
}

// The bits of an f64 as (low, high) words, and back. naga parses no direct bitcast between the two,
// so src/kernel/double_words.rs puts one in place of these bodies, and no device needs u64.
fn double_to_words(x: f64) -> vec2<u32> {
    let bits = bitcast<u64>(x);
    return vec2(u32(bits), u32(bits >> 32u));
}

fn double_from_words(words: vec2<u32>) -> f64 {
    return bitcast<f64>(u64(words.x) | (u64(words.y) << 32u));
}

fn double_is_nan(x: f64) -> bool {
    let bits = double_to_words(x);
    return ((bits.y & 0x7fffffffu) | min(bits.x, 1u)) > 0x7ff00000u;
}

fn double_digits(x: f64) -> vec2<u32> {
    return wide_left(double_to_words(x), 11u) | vec2(0u, 0x80000000u);
}

fn double_exponent(x: f64) -> i32 {
    return i32((double_to_words(x).y >> 20u) & 0x7ffu) - 1023;
}

fn narrow_double(x: f64, to_odd: bool) -> f32 {
    let digits = double_digits(x);
    let quiet_nan = (digits.y >> 8u) | 0x7fc00000u;
    let size = select(narrow_digits(digits, double_exponent(x), to_odd), quiet_nan, double_is_nan(x));
    return bitcast<f32>(size | (double_to_words(x).y & 0x80000000u));
}

fn cast_f32_to_f32(x: f32) -> f32 {
    return x;
}

fn cast_f32_to_f16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    // Rare: a result that is subnormal, infinite or NaN.
    if (size - 0x38800000u >= 0x477ff000u - 0x38800000u) & (size != 0u) {
        return decode_f16(encode_f16(x));
    }
    return bitcast<f32>(shift_to_nearest_even(bits, 13u) << 13u);
}

fn cast_f32_to_bf16(x: f32) -> f32 {
    return decode_bf16(encode_bf16(x));
}

fn cast_f32_to_f64(x: f32) -> f64 {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    // A driver may flush a subnormal as it converts it.
    if size - 1u < 0x007fffffu {
        let value = f64(size) * 0x1p-149;
        return select(value, -value, bits != size);
    }
    return f64(x);
}

fn cast_f32_to_i32(x: f32) -> i32 {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    let saturated = select(bitcast<i32>(0x7fffffffu + (bits >> 31u)), 0, size > 0x7f800000u);
    return select(i32(x), saturated, size >= 0x4f000000u);
}

fn cast_f32_to_u32(x: f32) -> u32 {
    // The bits of every NaN and negative number are above those of infinity.
    let bits = bitcast<u32>(x);
    return select(u32(x), select(0xffffffffu, 0u, bits > 0x7f800000u), bits >= 0x4f800000u);
}

fn cast_f32_to_i64(x: f32) -> vec2<u32> {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    let digits = vec2(0u, (bits << 8u) | 0x80000000u);
    return select(truncate_digits(digits, i32(size >> 23u) - 127, bits != size), vec2(0u), size > 0x7f800000u);
}

fn cast_f32_to_u8(x: f32) -> u32 {
    return min(cast_f32_to_u32(x), 255u);
}

fn cast_f32_to_i8(x: f32) -> i32 {
    return clamp(cast_f32_to_i32(x), -128, 127);
}

fn cast_f32_to_bool(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) != 0u;
}

fn cast_f64_to_f32(x: f64) -> f32 {
    return narrow_double(x, false);
}

fn cast_f64_to_f16(x: f64) -> f32 {
    return cast_f32_to_f16(narrow_double(x, true));
}

fn cast_f64_to_bf16(x: f64) -> f32 {
    return cast_f32_to_bf16(narrow_double(x, true));
}

fn cast_f64_to_f64(x: f64) -> f64 {
    return x;
}

fn cast_f64_to_i32(x: f64) -> i32 {
    return select(i32(clamp(x, -2147483648.0, 2147483647.0)), 0, double_is_nan(x));
}

fn cast_f64_to_u32(x: f64) -> u32 {
    return select(u32(clamp(x, 0.0, 4294967295.0)), 0u, double_is_nan(x));
}

fn cast_f64_to_i64(x: f64) -> vec2<u32> {
    let bits = double_to_words(x);
    return select(truncate_digits(double_digits(x), double_exponent(x), wide_sign_bit(bits)), vec2(0u), double_is_nan(x));
}

fn cast_f64_to_u8(x: f64) -> u32 {
    return min(cast_f64_to_u32(x), 255u);
}

fn cast_f64_to_i8(x: f64) -> i32 {
    return clamp(cast_f64_to_i32(x), -128, 127);
}

fn cast_f64_to_bool(x: f64) -> bool {
    let bits = double_to_words(x);
    return (bits.x | (bits.y << 1u)) != 0u;
}

fn cast_i32_to_f32(x: i32) -> f32 {
    return f32(x);
}

fn cast_i32_to_f16(x: i32) -> f32 {
    return cast_f32_to_f16(f32(x));
}

fn cast_i32_to_bf16(x: i32) -> f32 {
    return cast_i64_to_bf16(cast_i32_to_i64(x));
}

fn cast_i32_to_f64(x: i32) -> f64 {
    return f64(x);
}

fn cast_i32_to_i32(x: i32) -> i32 {
    return x;
}

fn cast_i32_to_u32(x: i32) -> u32 {
    return bitcast<u32>(x);
}

fn cast_i32_to_i64(x: i32) -> vec2<u32> {
    return vec2(bitcast<u32>(x), bitcast<u32>(x >> 31u));
}

fn cast_i32_to_u8(x: i32) -> u32 {
    return bitcast<u32>(x) & 0xffu;
}

fn cast_i32_to_i8(x: i32) -> i32 {
    return bitcast<i32>(bitcast<u32>(x) << 24u) >> 24u;
}

fn cast_i32_to_bool(x: i32) -> bool {
    return x != 0;
}

fn cast_u32_to_f32(x: u32) -> f32 {
    return f32(x);
}

fn cast_u32_to_f16(x: u32) -> f32 {
    return cast_f32_to_f16(f32(x));
}

fn cast_u32_to_bf16(x: u32) -> f32 {
    return cast_i64_to_bf16(cast_u32_to_i64(x));
}

fn cast_u32_to_f64(x: u32) -> f64 {
    return f64(x);
}

fn cast_u32_to_i32(x: u32) -> i32 {
    return bitcast<i32>(x);
}

fn cast_u32_to_u32(x: u32) -> u32 {
    return x;
}

fn cast_u32_to_i64(x: u32) -> vec2<u32> {
    return vec2(x, 0u);
}

fn cast_u32_to_u8(x: u32) -> u32 {
    return x & 0xffu;
}

fn cast_u32_to_i8(x: u32) -> i32 {
    return bitcast<i32>(x << 24u) >> 24u;
}

fn cast_u32_to_bool(x: u32) -> bool {
    return x != 0u;
}

fn cast_i64_to_f32(x: vec2<u32>) -> f32 {
    return narrow_wide(x, false);
}

fn cast_i64_to_f16(x: vec2<u32>) -> f32 {
    return cast_f32_to_f16(narrow_wide(x, true));
}

fn cast_i64_to_bf16(x: vec2<u32>) -> f32 {
    return cast_f32_to_bf16(narrow_wide(x, true));
}

fn cast_i64_to_f64(x: vec2<u32>) -> f64 {
    return fma(f64(bitcast<i32>(x.y)), 4294967296.0, f64(x.x));
}

fn cast_i64_to_i32(x: vec2<u32>) -> i32 {
    return bitcast<i32>(x.x);
}

fn cast_i64_to_u32(x: vec2<u32>) -> u32 {
    return x.x;
}

fn cast_i64_to_i64(x: vec2<u32>) -> vec2<u32> {
    return x;
}

fn cast_i64_to_u8(x: vec2<u32>) -> u32 {
    return x.x & 0xffu;
}

fn cast_i64_to_i8(x: vec2<u32>) -> i32 {
    return bitcast<i32>(x.x << 24u) >> 24u;
}

fn cast_i64_to_bool(x: vec2<u32>) -> bool {
    return (x.x | x.y) != 0u;
}

fn cast_bool_to_f32(x: bool) -> f32 {
    return f32(x);
}

fn cast_bool_to_f16(x: bool) -> f32 {
    return f32(x);
}

fn cast_bool_to_bf16(x: bool) -> f32 {
    return f32(x);
}

fn cast_bool_to_f64(x: bool) -> f64 {
    return f64(u32(x));
}

fn cast_bool_to_i32(x: bool) -> i32 {
    return i32(x);
}

fn cast_bool_to_u32(x: bool) -> u32 {
    return u32(x);
}

fn cast_bool_to_i64(x: bool) -> vec2<u32> {
    return vec2(u32(x), 0u);
}

fn cast_bool_to_u8(x: bool) -> u32 {
    return u32(x);
}

fn cast_bool_to_i8(x: bool) -> i32 {
    return i32(x);
}

fn cast_bool_to_bool(x: bool) -> bool {
    return x;
}
