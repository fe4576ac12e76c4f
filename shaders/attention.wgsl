// Attention with an online softmax: the score matrix is never stored.
//
// A workgroup takes a tile of queries and BLOCKS tiles of value columns, and streams the keys a tile at a time.
// An invocation holds a 4 x 4 block of the scores, and one of each tile of results; its vectors run along a row.
// Very many keys are cut into parts, each with its own softmax, which `attention_merge` weighs together.
// The prelude gives BLOCKS, CAUSAL, GUARDED, SCALES_QUERIES, SKIPS_HIDDEN, `empty_row`, `record`, the inputs
// `q`, `k` and `v`, the masks `keep` and `added` if any, and the output `out`.

struct Params {
    first_group: u32,
    // Over the batch and the heads.
    matrices: u32,
    // Keys in a part.
    part_len: u32,
    parts: u32,
    // Query `i` sees the keys up to `i + diagonal`, which wraps below zero.
    diagonal: u32,
    mask_row_step: u32,
    mask_column_step: u32,
    // From an element of the first mask to that of `added`.
    added_shift: u32,
    scale: T,
    query_scale: T,
    // The score of a key that `keep` hides.
    fill: T,
    @align(16) q: Lines,
    @align(16) k: Lines,
    // A line is a column of the values.
    @align(16) v: Lines,
    // Over the matrices of `q`, `k`, `v` and the mask.
    walks: array<Walk, 1>,
}

struct Job {
    starts: vec4<u32>,
    query: u32,
    key: u32,
}

const LEFT_INNER = true;
const RIGHT_INNER = true;

fn left_four(job: Job, line: u32, inner: u32) -> vec4<T> {
    let four = four_at(params.q, job.starts.x, job.query + line, inner, true);
    let queries = load4_q(four.at, four.step, four.count);
    if SCALES_QUERIES {
        return queries * params.query_scale;
    }
    return queries;
}

fn right_four(job: Job, line: u32, inner: u32) -> vec4<T> {
    let four = four_at(params.k, job.starts.y, job.key + line, inner, true);
    return load4_k(four.at, four.step, four.count);
}

fn is_hidden(score: T) -> bool {
    return is_inf_float(score) & (score < T());
}

// One past the last key that a query sees.
fn keys_seen(query: u32) -> u32 {
    if !CAUSAL {
        return params.k.count;
    }
    return min(u32(max(i32(query + params.diagonal + 1u), 0)), params.k.count);
}

fn masked(job: Job, query: u32, key: u32, product: T) -> T {
    var score = -infinity();
    if (query < params.q.count) & (key < keys_seen(query)) {
        let at = job.starts.w + query * params.mask_row_step + key * params.mask_column_step;
        score = select(params.fill, product * params.scale, !HAS_KEEP | load_keep(at)) + load_added(at + params.added_shift);
    }
    return score;
}

fn masked_four(job: Job, query: u32, key: u32, products: vec4<T>) -> vec4<T> {
    return vec4(
        masked(job, query, key, products.x),
        masked(job, query, key + 1u, products.y),
        masked(job, query, key + 2u, products.z),
        masked(job, query, key + 3u, products.w),
    );
}

// exp(score - greatest), which is 0 for a hidden score even when all are. If GUARDED, a score of NaN or +inf makes
// every weight of its row 0: it becomes the greatest for good, and what was summed before it fades by a factor of 0.
fn weight(score: T, greatest: T) -> T {
    if GUARDED {
        return select(exp_float(score - greatest), T(), is_hidden(score) | is_nan_float(greatest) | is_inf_float(greatest));
    }
    return select(exp_float(score - greatest), T(), is_hidden(score));
}

fn weights(scores: vec4<T>, greatest: vec4<T>) -> vec4<T> {
    return vec4(weight(scores.x, greatest.x), weight(scores.y, greatest.y), weight(scores.z, greatest.z), weight(scores.w, greatest.w));
}

fn maxima(a: vec4<T>, b: vec4<T>) -> vec4<T> {
    return vec4(maximum_float(a.x, b.x), maximum_float(a.y, b.y), maximum_float(a.z, b.z), maximum_float(a.w, b.w));
}

// A query's `shares` of the `values` of the four keys from `key` on. If SKIPS_HIDDEN, a hidden key's value is left out,
// since its share of 0 times a NaN or an infinity would be NaN.
fn seen_values(job: Job, query: u32, key: u32, shares: vec4<T>, values: Block) -> vec4<T> {
    if !SKIPS_HIDDEN {
        return plus_row_product(vec4<T>(), shares, values);
    }
    let scores = masked_four(job, query, key, vec4<T>());
    return plus_row_product(vec4<T>(), shares, Block(
        select(values[0], vec4<T>(), is_hidden(scores.x)),
        select(values[1], vec4<T>(), is_hidden(scores.y)),
        select(values[2], vec4<T>(), is_hidden(scores.z)),
        select(values[3], vec4<T>(), is_hidden(scores.w)),
    ));
}

// This invocation's block of the staged weights times the staged values, which are those of the keys from `key` on.
fn staged_values(job: Job, local: u32, key: u32) -> Block {
    let sums = slab_product(local, true, false);
    // A value that is not finite shows in every query's sums. Only then is it worth reading the mask again.
    if SKIPS_HIDDEN && !is_finite_sum(sums[0]) {
        return staged_seen_values(job, local, key);
    }
    return sums;
}

// The same without the values of hidden keys. Written inside that branch, this loop's counter would count as depending
// on data, and the whole shader would keep wgpu's bounds checks.
fn staged_seen_values(job: Job, local: u32, key: u32) -> Block {
    let query = job.query + local / SIDE * 4u;
    var sums = Block();
    for (var inner = 0u; inner < DEPTH; inner += 4u) {
        let shares = staged_left(local, inner);
        let values = staged_right(local, inner);
        sums = block_sum(sums, Block(
            seen_values(job, query, key + inner, shares[0], values),
            seen_values(job, query + 1u, key + inner, shares[1], values),
            seen_values(job, query + 2u, key + inner, shares[2], values),
            seen_values(job, query + 3u, key + inner, shares[3], values),
        ));
    }
    return sums;
}

// One value for each of an invocation's four queries, shared with the others that have those queries.
var<workgroup> shared_by_row: array<vec4<T>, GROUP>;

// Adds the tile's `weights` times the values from `column` on.
fn add_values(job: Job, local: u32, column: u32, weights: Block, results: ptr<function, array<Block, BLOCKS>>) {
    for (var start = 0u; start < TILE; start += DEPTH) {
        let inner = local % SIDE * 4u - start;
        if inner < DEPTH {
            let at = inner * SLAB_ROW + local / SIDE;
            left_slab[at] = weights[0];
            left_slab[at + SLAB_ROW] = weights[1];
            left_slab[at + 2u * SLAB_ROW] = weights[2];
            left_slab[at + 3u * SLAB_ROW] = weights[3];
        }
        for (var block = 0u; block < BLOCKS; block++) {
            for (var pass_start = 0u; pass_start < DEPTH * SIDE; pass_start += GROUP) {
                let vector = slab_vector(pass_start + local, false);
                let four = four_at(params.v, job.starts.z, column + block * TILE + vector.line, job.key + start + vector.inner, false);
                right_slab[vector.at] = load4_v(four.at, four.step, four.count);
            }
            workgroupBarrier();
            (*results)[block] = block_sum((*results)[block], staged_values(job, local, job.key + start));
            workgroupBarrier();
        }
    }
}

fn normalized(result: T, sum: T) -> T {
    return select(div_float(result, sum), empty_row(result), eq_float(sum, T()));
}

// The prelude names one of these `empty_row`. It is what a row gives if all of its weights are 0.
fn empty_row_is_zero(result: T) -> T {
    return T();
}

fn empty_row_is_nan(result: T) -> T {
    return nan();
}

fn empty_row_is_its_sum(result: T) -> T {
    return result;
}

fn emit(row: u32, column: u32, result: T, sum: T) {
    if column < params.v.count {
        store_out(row * params.v.count + column, normalized(result, sum));
    }
}

fn emit_four(row: u32, column: u32, results: vec4<T>, sum: T) {
    emit(row, column, results.x, sum);
    emit(row, column + 1u, results.y, sum);
    emit(row, column + 2u, results.z, sum);
    emit(row, column + 3u, results.w, sum);
}

@compute @workgroup_size(GROUP)
fn attention(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let index = params.first_group + group.x;
    let column_groups = (params.v.count + BLOCKS * TILE - 1u) / (BLOCKS * TILE);
    let query_groups = (params.q.count + TILE - 1u) / TILE;
    let column = index % column_groups * BLOCKS * TILE;
    let matrix = index / column_groups / query_groups;
    let part = matrix / params.matrices;
    var job = Job(locate(0u, matrix % params.matrices), index / column_groups % query_groups * TILE, part * params.part_len);
    let end = min(job.key + params.part_len, keys_seen(min(job.query + TILE, params.q.count) - 1u));
    let query = job.query + local / SIDE * 4u;
    let row_start = local - local % SIDE;

    var results: array<Block, BLOCKS>;
    var greatest = vec4(-infinity());
    var sums = vec4<T>();
    for (; job.key < end; job.key += TILE) {
        let products = tile_product(job, local, 0u, params.q.len);
        let key = job.key + local % SIDE * 4u;
        var scores: Block;
        for (var k = 0u; k < 4u; k++) {
            scores[k] = masked_four(job, query + k, key, products[k]);
        }
        let by_key = turned(scores);
        shared_by_row[local] = maxima(maxima(by_key[0], by_key[1]), maxima(by_key[2], by_key[3]));
        workgroupBarrier();
        let before = greatest;
        for (var k = 0u; k < SIDE; k++) {
            greatest = maxima(greatest, shared_by_row[row_start + k]);
        }

        let fade = weights(before, greatest);
        let fresh = Block(weights(by_key[0], greatest), weights(by_key[1], greatest), weights(by_key[2], greatest), weights(by_key[3], greatest));
        sums = sums * fade + ((fresh[0] + fresh[1]) + (fresh[2] + fresh[3]));
        for (var block = 0u; block < BLOCKS; block++) {
            let old = results[block];
            results[block] = Block(old[0] * fade.x, old[1] * fade.y, old[2] * fade.z, old[3] * fade.w);
        }
        add_values(job, local, column, turned(fresh), &results);
    }

    shared_by_row[local] = sums;
    workgroupBarrier();
    var total = vec4<T>();
    for (var k = 0u; k < SIDE; k++) {
        total += shared_by_row[row_start + k];
    }
    for (var k = 0u; k < min(4u, remaining(params.q.count, query)); k++) {
        let row = matrix * params.q.count + query + k;
        for (var block = 0u; block < BLOCKS; block++) {
            emit_four(row, column + block * TILE + local % SIDE * 4u, results[block][k], total[k]);
        }
        if (column == 0u) & (local == row_start) {
            record(row, greatest[k], total[k]);
        }
    }
}

// The prelude names one of these `record`: a part must leave its greatest score and its sum for the merge.
fn record_nothing(row: u32, greatest: T, sum: T) {}

fn record_part(row: u32, greatest: T, sum: T) {
    store_totals(2u * row, greatest);
    store_totals(2u * row + 1u, sum);
}

// An invocation for each element of the result. The prelude gives the inputs `partials` and `totals`.
@compute @workgroup_size(GROUP)
fn attention_merge(@builtin(global_invocation_id) id: vec3<u32>) {
    let rows = params.matrices * params.q.count;
    let position = params.first_group * GROUP + id.x;
    let row = position / params.v.count;
    if row >= rows {
        return;
    }
    var greatest = -infinity();
    for (var part = 0u; part < params.parts; part++) {
        greatest = maximum_float(greatest, load_totals(2u * (part * rows + row)));
    }
    var result = T();
    var sum = T();
    for (var part = 0u; part < params.parts; part++) {
        let at = 2u * (part * rows + row);
        let share = weight(load_totals(at), greatest) * load_totals(at + 1u);
        result += share * load_partials(part * rows * params.v.count + position);
        sum += share;
    }
    store_out(position, normalized(result, sum));
}
