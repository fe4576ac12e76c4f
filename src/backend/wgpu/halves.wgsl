// Compares the hardware's conversions of F16 with the library's own, and stores 16 bits at a time. There is an
// invocation for each F16. It stores that F16's bits if all agrees, and otherwise their complement.
//
// The functions with plain names come from `hardware_halves.wgsl`, and those with `software_` from `scalar/cast.wgsl`.

struct Params {
    first_group: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read_write> stored: array<f16>;

// Whether two F16s have the same bits, or are both NaN.
fn are_alike(a: u32, b: u32) -> bool {
    return (a == b) | (min(a & 0x7fffu, b & 0x7fffu) > 0x7c00u);
}

@compute @workgroup_size(256)
fn try_halves(@builtin(global_invocation_id) id: vec3<u32>) {
    let half = id.x;
    let wide = bitcast<u32>(software_decode_f16(half));
    var agrees = bitcast<u32>(decode_f16(half)) == wide;
    agrees &= are_alike(software_encode_f16(unpack_f16(half << 16u).y), half);

    // The tie with the next F16, and the F32s on either side of it. Past the largest F16, the tie is 65,520.
    let next = bitcast<u32>(software_decode_f16(half + 1u));
    var tie = wide + 0x1000u;
    if (half & 0x7fffu) < 0x0400u {
        tie = bitcast<u32>(0.5 * (bitcast<f32>(wide) + bitcast<f32>(next)));
    }
    // The last two probes are the F16 itself, and an F32 of any magnitude.
    var probes = array(tie - 1u, tie, tie + 1u, wide, half * 0x10001u);
    for (var k = 0u; k < 5u; k++) {
        let probe = bitcast<f32>(probes[k]);
        let expected = software_encode_f16(probe);
        agrees &= encode_f16(probe) == expected;
        agrees &= are_alike(pack_f16(0.0, probe) >> 16u, expected);
        agrees &= bitcast<u32>(cast_f32_to_f16(probe)) == bitcast<u32>(software_decode_f16(expected));
    }
    stored[half] = bitcast<vec2<f16>>(select(~half, half, agrees)).x;
}
