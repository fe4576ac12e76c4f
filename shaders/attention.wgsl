// Scaled dot-product attention with an online softmax, as in FlashAttention, so the score matrix is never stored.
//
// A workgroup takes one tile of queries and BLOCKS tiles of value columns, and streams the keys a tile at a time. An
// invocation holds a 4 x 4 block of the scores and one block of each tile of results, as four row vectors. For each
// tile of keys it computes:
// 1. new_max = max(row_max, the tile's scores), and rescale = exp(row_max - new_max);
// 2. sum = sum * rescale + the sum of exp(score - new_max);
// 3. result = result * rescale + exp(score - new_max) times the values.
// The output is result / sum. With very many keys, split-K divides them among workgroups. Each split has its own
// softmax, and `attention_merge` combines the splits.
//
// The prelude gives T, SIDE, BLOCKS, CAUSAL, GUARDED, SCALES_QUERIES, SKIPS_HIDDEN, `empty_row`, `record`, the inputs
// `q`, `k` and `v`, the Bool mask `keep` and the float mask `added` if any, and the output `out`.

struct Params {
    first_group: u32,
    // The batch size times the number of heads.
    matrices: u32,
    // The number of keys in one split.
    split_len: u32,
    splits: u32,
    // With CAUSAL, query `i` sees the keys up to `i + diagonal`. A negative diagonal is stored wrapped.
    diagonal: u32,
    mask_row_stride: u32,
    mask_column_stride: u32,
    // What to add to an element's index in the first mask to get its index in `added`.
    added_shift: u32,
    scale: T,
    query_scale: T,
    // The score of a key that `keep` hides.
    fill: T,
    @align(16) q: GemmOperand,
    @align(16) k: GemmOperand,
    // The inner axis of `v` is the keys, so each of its lines is one column of the values.
    @align(16) v: GemmOperand,
    // The views are the matrices of `q`, `k`, `v` and the mask.
    walks: array<Walk, 1>,
}

// Where a tile starts: its matrix in `q`, `k`, `v` and the mask, its first query and its first key.
struct TileOrigin {
    starts: vec4<u32>,
    query: u32,
    key: u32,
}

const LEFT_INNER = true;
const RIGHT_INNER = true;

fn left_vec4(origin: TileOrigin, line: u32, inner: u32) -> vec4<T> {
    let address = vec4_address(params.q, origin.starts.x, origin.query + line, inner, true);
    let queries = load4_q(address.at, address.stride, address.count);
    if SCALES_QUERIES {
        return queries * params.query_scale;
    }
    return queries;
}

fn right_vec4(origin: TileOrigin, line: u32, inner: u32) -> vec4<T> {
    let address = vec4_address(params.k, origin.starts.y, origin.key + line, inner, true);
    return load4_k(address.at, address.stride, address.count);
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

// The score of one key: the scaled product with the masks applied, or -inf if the query cannot see that key.
fn masked(origin: TileOrigin, query: u32, key: u32, product: T) -> T {
    var score = -infinity();
    if (query < params.q.count) & (key < keys_seen(query)) {
        let at = origin.starts.w + query * params.mask_row_stride + key * params.mask_column_stride;
        score = select(params.fill, product * params.scale, !HAS_KEEP | load_keep(at)) + load_added(at + params.added_shift);
    }
    return score;
}

fn masked_vec4(origin: TileOrigin, query: u32, key: u32, products: vec4<T>) -> vec4<T> {
    return vec4(
        masked(origin, query, key, products.x),
        masked(origin, query, key + 1u, products.y),
        masked(origin, query, key + 2u, products.z),
        masked(origin, query, key + 3u, products.w),
    );
}

// exp(score - row_max), which is 0 for a hidden score even when every score is hidden. With GUARDED, a score of NaN or
// +inf makes every weight of its row 0: that score stays the row's maximum, and the earlier sums are rescaled by 0.
fn weight(score: T, row_max: T) -> T {
    if GUARDED {
        return select(exp_float(score - row_max), T(), is_hidden(score) | is_nan_float(row_max) | is_inf_float(row_max));
    }
    return select(exp_float(score - row_max), T(), is_hidden(score));
}

fn weights(scores: vec4<T>, row_max: vec4<T>) -> vec4<T> {
    return vec4(weight(scores.x, row_max.x), weight(scores.y, row_max.y), weight(scores.z, row_max.z), weight(scores.w, row_max.w));
}

fn maxima(a: vec4<T>, b: vec4<T>) -> vec4<T> {
    return vec4(maximum_float(a.x, b.x), maximum_float(a.y, b.y), maximum_float(a.z, b.z), maximum_float(a.w, b.w));
}

// The `values` of the four keys from `key` on, weighted by one query's `shares`. With SKIPS_HIDDEN a hidden key's value
// is left out, because its weight of 0 times a NaN or an infinity would be NaN.
fn seen_values(origin: TileOrigin, query: u32, key: u32, shares: vec4<T>, values: Block) -> vec4<T> {
    if !SKIPS_HIDDEN {
        return plus_row_product(vec4<T>(), shares, values);
    }
    let scores = masked_vec4(origin, query, key, vec4<T>());
    return plus_row_product(vec4<T>(), shares, Block(
        select(values[0], vec4<T>(), is_hidden(scores.x)),
        select(values[1], vec4<T>(), is_hidden(scores.y)),
        select(values[2], vec4<T>(), is_hidden(scores.z)),
        select(values[3], vec4<T>(), is_hidden(scores.w)),
    ));
}

// This invocation's block of the staged weights times the staged values, which are those of the keys from `key` on.
fn staged_values(origin: TileOrigin, local: u32, key: u32) -> Block {
    let sums = slab_product(local, true, false);
    // A value that is not finite spoils every query's sums, so one query tells whether the mask must be read again.
    if SKIPS_HIDDEN && !is_finite_sum(sums[0]) {
        return staged_seen_values(origin, local, key);
    }
    return sums;
}

// As `staged_values`, without the values of hidden keys. This is a separate function because, inside that branch, the
// loop's counter would count as data-dependent, and the whole shader would keep wgpu's bounds checks.
fn staged_seen_values(origin: TileOrigin, local: u32, key: u32) -> Block {
    let query = origin.query + local / SIDE * 4u;
    var sums = Block();
    for (var inner = 0u; inner < DEPTH; inner += 4u) {
        let shares = staged_left(local, inner);
        let values = staged_right(local, inner);
        sums = block_sum(sums, Block(
            seen_values(origin, query, key + inner, shares[0], values),
            seen_values(origin, query + 1u, key + inner, shares[1], values),
            seen_values(origin, query + 2u, key + inner, shares[2], values),
            seen_values(origin, query + 3u, key + inner, shares[3], values),
        ));
    }
    return sums;
}

// Invocations that hold the same four queries exchange their row maxima and row sums through this array.
var<workgroup> shared_by_row: array<vec4<T>, GROUP>;

// Adds to `results` the tile's `weights` times the values, for the columns from `column` on.
fn add_values(origin: TileOrigin, local: u32, column: u32, weights: Block, results: ptr<function, array<Block, BLOCKS>>) {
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
                let address = vec4_address(params.v, origin.starts.z, column + block * TILE + vector.line, origin.key + start + vector.inner, false);
                right_slab[vector.at] = load4_v(address.at, address.stride, address.count);
            }
            workgroupBarrier();
            (*results)[block] = block_sum((*results)[block], staged_values(origin, local, origin.key + start));
            workgroupBarrier();
        }
    }
}

fn normalized(result: T, sum: T) -> T {
    return select(div_float(result, sum), empty_row(result), eq_float(sum, T()));
}

// The prelude's `empty_row` calls one of the next three. It gives the result of a row whose weights are all 0.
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

fn emit_vec4(row: u32, column: u32, results: vec4<T>, sum: T) {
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
    let split = matrix / params.matrices;
    var origin = TileOrigin(locate(0u, matrix % params.matrices), index / column_groups % query_groups * TILE, split * params.split_len);
    let end = min(origin.key + params.split_len, keys_seen(min(origin.query + TILE, params.q.count) - 1u));
    let query = origin.query + local / SIDE * 4u;
    let row_start = local - local % SIDE;

    var results: array<Block, BLOCKS>;
    var row_max = vec4(-infinity());
    var sums = vec4<T>();
    for (; origin.key < end; origin.key += TILE) {
        let products = tile_product(origin, local, 0u, params.q.len);
        let key = origin.key + local % SIDE * 4u;
        var scores: Block;
        for (var k = 0u; k < 4u; k++) {
            scores[k] = masked_vec4(origin, query + k, key, products[k]);
        }
        let by_key = transposed(scores);
        shared_by_row[local] = maxima(maxima(by_key[0], by_key[1]), maxima(by_key[2], by_key[3]));
        workgroupBarrier();
        let before = row_max;
        for (var k = 0u; k < SIDE; k++) {
            row_max = maxima(row_max, shared_by_row[row_start + k]);
        }

        let rescale = weights(before, row_max);
        let new_weights = Block(weights(by_key[0], row_max), weights(by_key[1], row_max), weights(by_key[2], row_max), weights(by_key[3], row_max));
        sums = sums * rescale + ((new_weights[0] + new_weights[1]) + (new_weights[2] + new_weights[3]));
        for (var block = 0u; block < BLOCKS; block++) {
            let old = results[block];
            results[block] = Block(old[0] * rescale.x, old[1] * rescale.y, old[2] * rescale.z, old[3] * rescale.w);
        }
        add_values(origin, local, column, transposed(new_weights), &results);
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
            emit_vec4(row, column + block * TILE + local % SIDE * 4u, results[block][k], total[k]);
        }
        if (column == 0u) & (local == row_start) {
            record(row, row_max[k], total[k]);
        }
    }
}

// The prelude's `record` calls one of the next two. With split-K, each split stores its row maximum and its sum for
// `attention_merge`.
fn record_nothing(row: u32, row_max: T, sum: T) {}

fn record_split(row: u32, row_max: T, sum: T) {
    store_totals(2u * row, row_max);
    store_totals(2u * row + 1u, sum);
}

// Combines the splits, with one invocation for each element of the result. A split's result is weighted by its sum
// times exp(its maximum - the overall maximum). The prelude gives the inputs `partials` and `totals`.
@compute @workgroup_size(GROUP)
fn attention_merge(@builtin(global_invocation_id) id: vec3<u32>) {
    let rows = params.matrices * params.q.count;
    let position = params.first_group * GROUP + id.x;
    let row = position / params.v.count;
    if row >= rows {
        return;
    }
    var row_max = -infinity();
    for (var split = 0u; split < params.splits; split++) {
        row_max = maximum_float(row_max, load_totals(2u * (split * rows + row)));
    }
    var result = T();
    var sum = T();
    for (var split = 0u; split < params.splits; split++) {
        let at = 2u * (split * rows + row);
        let share = weight(load_totals(at), row_max) * load_totals(at + 1u);
        result += share * load_partials(split * rows * params.v.count + position);
        sum += share;
    }
    store_out(position, normalized(result, sum));
}
