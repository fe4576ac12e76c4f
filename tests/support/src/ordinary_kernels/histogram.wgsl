// Counts values into 256 bins: each workgroup in its own memory first, and then into the buffer.

const BINS = 256u;
const PER_THREAD = 16u;

@group(0) @binding(0) var<storage, read> values: array<f32>;
@group(0) @binding(1) var<storage, read_write> bins: array<atomic<u32>, BINS>;

var<workgroup> counts: array<atomic<u32>, BINS>;

@compute @workgroup_size(BINS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    for (var k = 0u; k < PER_THREAD; k++) {
        let i = (group.x * PER_THREAD + k) * BINS + local;
        if (i >= arrayLength(&values)) { break; }
        let bin = u32(clamp(values[i] * f32(BINS), 0.0, f32(BINS - 1u)));
        atomicAdd(&counts[bin], 1u);
    }
    workgroupBarrier();
    let count = atomicLoad(&counts[local]);
    if (count > 0u) {
        atomicAdd(&bins[local], count);
    }
}
