// One stage of a bitonic sort of 512 keys or a higher power of two. `global_step` compares keys that lie a block or
// more apart, and `local_steps` does all the shorter distances in workgroup memory.

struct Step {
    // The length of the runs that this stage sorts, up and down in turn.
    run: u32,
    distance: u32,
}

const THREADS = 256u;
const BLOCK = 2u * THREADS;

@group(0) @binding(0) var<storage, read_write> keys: array<u32>;
@group(0) @binding(1) var<uniform> params: Step;

var<workgroup> block: array<u32, BLOCK>;

fn pair(thread: u32, distance: u32) -> vec2u {
    let low = 2u * thread - (thread & (distance - 1u));
    return vec2u(low, low + distance);
}

@compute @workgroup_size(THREADS)
fn global_step(@builtin(global_invocation_id) id: vec3u) {
    let at = pair(id.x, params.distance);
    let a = keys[at.x];
    let b = keys[at.y];
    if ((a > b) == ((at.x & params.run) == 0u)) {
        keys[at.x] = b;
        keys[at.y] = a;
    }
}

@compute @workgroup_size(THREADS)
fn local_steps(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) t: u32) {
    let base = group.x * BLOCK;
    block[t] = keys[base + t];
    block[t + THREADS] = keys[base + t + THREADS];
    var distance = params.distance;
    while (distance > 0u) {
        workgroupBarrier(); // step
        let at = pair(t, distance);
        let a = block[at.x];
        let b = block[at.y];
        if ((a > b) == (((base + at.x) & params.run) == 0u)) {
            block[at.x] = b;
            block[at.y] = a;
        }
        distance /= 2u;
    }
    workgroupBarrier();
    keys[base + t] = block[t];
    keys[base + t + THREADS] = block[t + THREADS];
}
