// The geometry that convolution and pooling share, in `params.slides`. Vectors are (depth, height, width),
// and an axis that the op lacks has size 1. The prelude gives SPATIAL_RANK.

struct Slides {
    input: vec3<u32>,
    output: vec3<u32>,
    kernel: vec3<u32>,
    stride: vec3<u32>,
    dilation: vec3<u32>,
    padding: vec3<u32>,
    end_padding: vec3<u32>,
    x_steps: vec3<u32>,
    @align(16) x_start: u32,
    x_batch_step: u32,
    x_channel_step: u32,
    x_channels: u32,
}

// A row-major position as coordinates within `sizes`, and in `w` how many such blocks came before.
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
    return params.slides.x_start + batch * params.slides.x_batch_step + channel * params.slides.x_channel_step;
}

fn offset_in_plane(place: vec3<u32>) -> u32 {
    let offsets = place * params.slides.x_steps;
    return offsets.x + offsets.y + offsets.z;
}
