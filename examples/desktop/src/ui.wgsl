// Draws egui's triangles, whose positions are already in clip space.

@group(0) @binding(0) var image: texture_2d<f32>;
@group(0) @binding(1) var smoothly: sampler;

struct Corner {
    @builtin(position) position: vec4<f32>,
    @location(0) uv: vec2<f32>,
    @location(1) colour: vec4<f32>,
}

@vertex
fn vertex(@location(0) position: vec2<f32>, @location(1) uv: vec2<f32>, @location(2) colour: vec4<f32>) -> Corner {
    return Corner(vec4(position, 0.0, 1.0), uv, colour);
}

@fragment
fn fragment(corner: Corner) -> @location(0) vec4<f32> {
    return corner.colour * textureSample(image, smoothly, corner.uv);
}
