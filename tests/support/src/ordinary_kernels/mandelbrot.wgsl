// For each pixel, the steps that its point takes to escape from the Mandelbrot set.

struct View {
    corner: vec2f,
    pixel: f32,
    side: u32,
}

override most_steps = 256u;

@group(0) @binding(0) var<uniform> view: View;
@group(0) @binding(1) var<storage, read_write> image: array<u32>;

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (any(id.xy >= vec2u(view.side))) { return; }
    let c = view.corner + vec2f(id.xy) * view.pixel;
    var z = vec2f(0.0);
    var steps = 0u;
    while (steps < most_steps && dot(z, z) <= 4.0) {
        z = vec2f(z.x * z.x - z.y * z.y, 2.0 * z.x * z.y) + c;
        steps++;
    }
    image[id.y * view.side + id.x] = steps;
}
