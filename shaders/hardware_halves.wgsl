// The conversions of F16 and BF16 by the hardware. They replace the items of the same names in `scalar/cast.wgsl`, on a
// device whose conversions are known to give the same bits. This file has no entry point.
//
// Hardware may change the sign and the payload of a NaN. So each conversion that must be exact builds a NaN from its
// bits.

fn unpack_f16(word: u32) -> vec2<f32> {
    return vec2<f32>(bitcast<vec2<f16>>(word));
}

// CUDA has one instruction for each of these two functions, which its translator puts in place of their bodies.
fn hardware_pack_f16(low: f32, high: f32) -> u32 {
    return bitcast<u32>(vec2<f16>(vec2(low, high)));
}

fn hardware_pack_bf16(low: f32, high: f32) -> u32 {
    return encode_bf16(low) | (encode_bf16(high) << 16u);
}

// A driver must not merge the conversion with the op before it, which would then round once instead of twice.
fn pack_f16(low: f32, high: f32) -> u32 {
    return hardware_pack_f16(unmerged(low), unmerged(high));
}

fn unmerged(x: f32) -> f32 {
    return bitcast<f32>(opaque_to_driver_bits(bitcast<u32>(x)));
}

fn pack_bf16(low: f32, high: f32) -> u32 {
    return hardware_pack_bf16(low, high);
}

// A driver must not cancel the two conversions against each other.
fn nearest_f16(x: f32) -> f32 {
    return unpack_f16(opaque_to_driver_bits(hardware_pack_f16(unmerged(x), 0.0))).x;
}

fn decode_f16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let exact_nan = (size << 13u) | 0x70000000u | ((bits ^ size) << 16u);
    return bitcast<f32>(select(bitcast<u32>(unpack_f16(bits).x), exact_nan, size > 0x7c00u));
}

fn encode_f16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let quiet_nan = ((bits >> 13u) & 0x03ffu) | 0x7e00u | ((bits >> 16u) & 0x8000u);
    return select(hardware_pack_f16(unmerged(x), 0.0), quiet_nan, (bits & 0x7fffffffu) > 0x7f800000u);
}

fn cast_f32_to_f16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let quiet_nan = (bits & 0xffffe000u) | 0x00400000u;
    return bitcast<f32>(select(bitcast<u32>(nearest_f16(x)), quiet_nan, (bits & 0x7fffffffu) > 0x7f800000u));
}
