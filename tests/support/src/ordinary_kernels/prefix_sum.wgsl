// An exclusive prefix sum. `scan_blocks` sweeps up and down a tree in each block of 512, and keeps the block's
// total. Once the totals are scanned in turn, `add_offsets` adds them to their blocks.

const THREADS = 256u;
const BLOCK = 2u * THREADS;

@group(0) @binding(0) var<storage, read_write> data: array<u32>;
@group(0) @binding(1) var<storage, read_write> totals: array<u32>;

var<workgroup> tree: array<u32, BLOCK>;

fn load(i: u32) -> u32 {
    if (i >= arrayLength(&data)) { return 0u; }
    return data[i];
}

fn store(i: u32, value: u32) {
    if (i < arrayLength(&data)) { data[i] = value; }
}

@compute @workgroup_size(THREADS)
fn scan_blocks(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local: vec3u) {
    let t = local.x;
    let first = group.x * BLOCK + 2u * t;
    tree[2u * t] = load(first);
    tree[2u * t + 1u] = load(first + 1u);

    var stride = 1u;
    for (var pairs = THREADS; pairs > 0u; pairs >>= 1u) {
        workgroupBarrier(); // up
        if (t < pairs) {
            tree[stride * (2u * t + 2u) - 1u] += tree[stride * (2u * t + 1u) - 1u];
        }
        stride *= 2u;
    }
    if (t == 0u) {
        totals[group.x] = tree[BLOCK - 1u];
        tree[BLOCK - 1u] = 0u;
    }
    for (var pairs = 1u; pairs < BLOCK; pairs *= 2u) {
        stride >>= 1u;
        workgroupBarrier(); // down
        if (t < pairs) {
            let left = stride * (2u * t + 1u) - 1u;
            let right = left + stride;
            let carried = tree[left];
            tree[left] = tree[right];
            tree[right] += carried;
        }
    }
    workgroupBarrier();
    store(first, tree[2u * t]);
    store(first + 1u, tree[2u * t + 1u]);
}

@compute @workgroup_size(THREADS)
fn add_offsets(@builtin(global_invocation_id) id: vec3u) {
    store(id.x, load(id.x) + totals[id.x / BLOCK]);
}
