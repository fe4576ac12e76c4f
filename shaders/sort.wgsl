// A stable merge sort of each line along an axis. For top-k, every pass keeps only the first `kept` entries of a run.
//
// In `sort_blocks`, a workgroup sorts BLOCK entries in workgroup memory with a bitonic network. Each pass of
// `sort_merge` then merges pairs of sorted runs: an invocation takes one entry, and finds its place by a binary search
// of the other run. Elements are never decoded. Their bits become integer keys that sort in the same order, and the
// position breaks ties.
//
// The prelude gives `Key`, `key_of`, `key_less`, `key_equal`, `emit`, the input `x` as bits, and the buffers of the
// pass.

struct Params {
    first_group: u32,
    lines: u32,
    len: u32,
    kept: u32,
    // The elements that one run of this pass's result covers, and the runs in a line.
    span: u32,
    runs: u32,
    x_stride: u32,
    out_stride: u32,
    // The mask of the element's sign bit, or 0 if it is unsigned, and the bits of infinity, or 0 if it is no float. For
    // a 64-bit element both refer to the high word.
    sign: u32,
    infinite: u32,
    // All ones to sort descending.
    reversal: u32,
    // The views are the lines of `x` and of the outputs.
    walks: array<Walk, 1>,
}

const GROUP = 256u;
const BLOCK = 2u * GROUP;
// The position of a block's padding, which sorts after everything.
const PADDING = 0xffffffffu;

struct Entry {
    key: Key,
    position: u32,
}

// The key of an element of up to 32 bits. -0 and +0 get the same key, and every NaN gets the greatest.
fn narrow_key(bits: u32) -> u32 {
    var key = bits ^ params.sign;
    if params.infinite != 0u {
        let magnitude = bits & (params.sign - 1u);
        key = select(params.sign + magnitude, params.sign - magnitude, bits >= params.sign);
        key = select(key, 0xffffffffu, magnitude > params.infinite);
    }
    return key ^ params.reversal;
}

fn wide_key(bits: vec2<u32>) -> vec2<u32> {
    var key = bits;
    if params.infinite != 0u {
        let magnitude = vec2(bits.x, bits.y & (params.sign - 1u));
        key = select(magnitude, neg_i64(magnitude), bits.y >= params.sign);
        key = select(key, vec2(0xffffffffu, 0x7fffffffu), gt_i64(magnitude, vec2(0u, params.infinite)));
    }
    return key ^ vec2(params.reversal);
}

fn precedes(a: Entry, b: Entry) -> bool {
    let by_position = key_equal(a.key, b.key) | (max(a.position, b.position) == PADDING);
    return select(key_less(a.key, b.key), a.position < b.position, by_position);
}

// The prelude's `emit` calls `emit_result` in the last pass, and `emit_run` before it.
fn emit_run(line: u32, run: u32, rank: u32, entry: Entry) {
    let at = (line * params.runs + run) * min(params.span, params.kept) + rank;
    store_keys(at, entry.key);
    store_positions(at, entry.position);
}

fn emit_result(line: u32, run: u32, rank: u32, entry: Entry) {
    let starts = locate(0u, line);
    let at = starts.y + rank * params.out_stride;
    store_values(at, load_x(starts.x + entry.position * params.x_stride));
    store_positions(at, entry.position);
}

var<workgroup> entries: array<Entry, BLOCK>;

// Where a slot of the workgroup's entries belongs: (line, run, rank in the run). Short lines share a workgroup.
fn slot_place(group: u32, slot: u32) -> vec3<u32> {
    let run = group * (BLOCK / params.span) + slot / params.span;
    return vec3(run / params.runs, run % params.runs, slot % params.span);
}

@compute @workgroup_size(GROUP)
fn sort_blocks(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let group = params.first_group + id.x;
    for (var first = 0u; first < BLOCK; first += GROUP) {
        let place = slot_place(group, first + local);
        let position = place.y * params.span + place.z;
        var entry = Entry(Key(), PADDING);
        if (place.x < params.lines) & (position < params.len) {
            entry = Entry(key_of(load_x(locate(0u, place.x).x + position * params.x_stride)), position);
        }
        entries[first + local] = entry;
    }
    workgroupBarrier();

    // Each stage first compares mirrored slots, so every comparison sorts the same way.
    for (var size = 2u; size <= params.span; size <<= 1u) {
        for (var reach = size / 2u; reach > 0u; reach >>= 1u) {
            let low = 2u * local - (local & (reach - 1u));
            let high = low ^ select(reach, size - 1u, reach == size / 2u);
            let a = entries[low];
            let b = entries[high];
            if precedes(b, a) {
                entries[low] = b;
                entries[high] = a;
            }
            workgroupBarrier();
        }
    }

    for (var first = 0u; first < BLOCK; first += GROUP) {
        let place = slot_place(group, first + local);
        let entry = entries[first + local];
        if (entry.position != PADDING) & (place.z < params.kept) {
            emit(place.x, place.y, place.z, entry);
        }
    }
}

fn earlier_entry(at: u32) -> Entry {
    return Entry(load_earlier_keys(at), load_earlier_positions(at));
}

@compute @workgroup_size(GROUP)
fn sort_merge(@builtin(global_invocation_id) id: vec3<u32>) {
    // The runs that this pass reads.
    let span = params.span / 2u;
    let runs = (params.len + span - 1u) / span;
    let room = min(span, params.kept);

    let at = params.first_group * GROUP + id.x;
    let line = at / room / runs;
    let run = at / room % runs;
    let rank = at % room;
    if (line >= params.lines) | (rank >= params.len - run * span) {
        return;
    }
    let entry = earlier_entry(at);
    let other = run ^ 1u;
    let other_start = (line * runs + other) * room;
    var low = 0u;
    var high = min(room, remaining(params.len, other * span));
    while low < high {
        let middle = (low + high) / 2u;
        let is_before = precedes(earlier_entry(other_start + middle), entry);
        low = select(low, middle + 1u, is_before);
        high = select(middle, high, is_before);
    }
    if rank + low < params.kept {
        emit(line, run / 2u, rank + low, entry);
    }
}
