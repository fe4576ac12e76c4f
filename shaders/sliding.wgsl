// The geometry of a sliding window, which convolution and pooling share. This file has no entry point.
//
// Vectors are (depth, height, width), and an axis that the op lacks has size 1. The op's `Params` has the field
// `geometry`, and the prelude gives SPATIAL_RANK.

struct WindowGeometry {
    input: vec3<u32>,
    output: vec3<u32>,
    kernel: vec3<u32>,
    stride: vec3<u32>,
    dilation: vec3<u32>,
    padding: vec3<u32>,
    end_padding: vec3<u32>,
    x_strides: vec3<u32>,
    @align(16) x_start: u32,
    x_batch_stride: u32,
    x_channel_stride: u32,
    x_channels: u32,
}

// Turns a row-major position into coordinates within `sizes`. `w` is the quotient that is left: the index along the
// next outer axis.
fn unravel(position: u32, sizes: vec3<u32>) -> vec4<u32> {
    var place = vec4(0u, 0u, position % sizes.z, position / sizes.z);
    if SPATIAL_RANK > 1u {
        place = vec4(0u, place.w % sizes.y, place.z, place.w / sizes.y);
    }
    if SPATIAL_RANK > 2u {
        place = vec4(place.w % sizes.x, place.yz, place.w / sizes.x);
    }
    return place;
}

fn volume(sizes: vec3<u32>) -> u32 {
    return sizes.x * sizes.y * sizes.z;
}

fn plane_start(batch: u32, channel: u32) -> u32 {
    return params.geometry.x_start + batch * params.geometry.x_batch_stride + channel * params.geometry.x_channel_stride;
}

// Here and in `is_inside`, the axes that the op lacks are left out, which saves their registers.
fn offset_in_plane(place: vec3<u32>) -> u32 {
    let offsets = place * params.geometry.x_strides;
    return select(0u, offsets.x, SPATIAL_RANK > 2u) + select(0u, offsets.y, SPATIAL_RANK > 1u) + offsets.z;
}

// Whether coordinates, which are wrapped if they are negative, lie in the input and not in its padding.
fn is_inside(place: vec3<u32>) -> bool {
    let inside = place < params.geometry.input;
    return (inside.x | (SPATIAL_RANK < 3u)) & (inside.y | (SPATIAL_RANK < 2u)) & inside.z;
}
