// A 5 by 5 Gaussian blur that repeats the image's edge. A workgroup first loads its tile, with a border.

const TILE = 16;
const RADIUS = 2;
const SPAN = TILE + 2 * RADIUS;
const WEIGHTS = array(0.0625, 0.25, 0.375, 0.25, 0.0625);

@group(0) @binding(0) var<storage, read> image: array<f32>;
@group(0) @binding(1) var<storage, read_write> blurred: array<f32>;
@group(1) @binding(0) var<uniform> size: vec2i;

var<workgroup> tile: array<array<f32, SPAN>, SPAN>;

@compute @workgroup_size(TILE, TILE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let origin = vec2i(group.xy) * TILE;
    let here = vec2i(local.xy);
    for (var y = here.y; y < SPAN; y += TILE) {
        for (var x = here.x; x < SPAN; x += TILE) {
            let source = clamp(origin + vec2i(x, y) - RADIUS, vec2i(0), size - 1);
            tile[y][x] = image[source.y * size.x + source.x];
        }
    }
    workgroupBarrier();

    let pixel = origin + here;
    if (pixel.x >= size.x || pixel.y >= size.y) { return; }
    var sum = 0.0;
    for (var dy = 0; dy <= 2 * RADIUS; dy++) {
        for (var dx = 0; dx <= 2 * RADIUS; dx++) {
            sum += WEIGHTS[dy] * WEIGHTS[dx] * tile[here.y + dy][here.x + dx];
        }
    }
    blurred[pixel.y * size.x + pixel.x] = sum;
}
