// Colours the window from a tensor's buffer. One triangle covers the window, and each fragment interpolates the four
// nearest cells.

@group(0) @binding(0) var<storage> field: array<f32>;
@group(0) @binding(1) var<uniform> size: vec2<u32>;

struct Corner {
    @builtin(position) position: vec4<f32>,
    @location(0) place: vec2<f32>,
}

@vertex
fn vertex(@builtin(vertex_index) index: u32) -> Corner {
    let place = vec2(f32(index & 1u), f32(index >> 1u)) * 2.0;
    return Corner(vec4(place.x * 2.0 - 1.0, 1.0 - place.y * 2.0, 0.0, 1.0), place);
}

fn at(cell: vec2<u32>) -> f32 {
    let inside = min(cell, size - 1u);
    return field[inside.y * size.x + inside.x];
}

@fragment
fn fragment(corner: Corner) -> @location(0) vec4<f32> {
    let place = corner.place * vec2<f32>(size - 1u);
    let cell = vec2<u32>(place);
    let part = fract(place);
    let upper = mix(at(cell), at(cell + vec2(1u, 0u)), part.x);
    let lower = mix(at(cell + vec2(0u, 1u)), at(cell + 1u), part.x);
    let value = mix(upper, lower, part.y);
    let cool = mix(vec3(0.04, 0.06, 0.14), vec3(0.05, 0.55, 0.62), smoothstep(0.1, 0.6, value));
    return vec4(mix(cool, vec3(1.0, 0.93, 0.7), smoothstep(0.55, 1.0, value)), 1.0);
}
