// One time step of the Gray-Scott model, on a grid whose edges wrap around. Each invocation updates one cell from its
// four neighbours. Each buffer holds two planes, one for each chemical.

@group(0) @binding(0) var<uniform> size: vec2<u32>;
@group(0) @binding(1) var<storage> before: array<f32>;
@group(0) @binding(2) var<storage, read_write> after: array<f32>;

const DIFFUSION = vec2(0.2, 0.1);

fn at(x: u32, y: u32) -> vec2<f32> {
    return vec2(before[y * size.x + x], before[(size.y + y) * size.x + x]);
}

@compute @workgroup_size(32, 4)
fn step(@builtin(global_invocation_id) id: vec3<u32>) {
    if any(id.xy >= size) {
        return;
    }
    let last = select(id.xy - 1u, size - 1u, id.xy == vec2(0u));
    let next = select(id.xy + 1u, vec2(0u), id.xy + 1u == size);
    let here = at(id.x, id.y);
    let laplacian = at(last.x, id.y) + at(next.x, id.y) + at(id.x, last.y) + at(id.x, next.y) - 4.0 * here;

    // The kill rate rises across the grid, so the pattern goes from holes on the left, through mazes, to spots on the
    // right.
    let feed = 0.036;
    let kill = mix(0.057, 0.065, f32(id.x) / f32(size.x));
    let reaction = here.x * here.y * here.y;
    let result = here + DIFFUSION * laplacian + vec2(feed * (1.0 - here.x) - reaction, reaction - (feed + kill) * here.y);
    after[id.y * size.x + id.x] = result.x;
    after[(size.y + id.y) * size.x + id.x] = result.y;
}
