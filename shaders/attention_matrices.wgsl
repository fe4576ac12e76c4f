// Attention in F16 on cooperative matrices, with F32 sums. `online_softmax.wgsl` has its terms.
//
// Each of SUBGROUPS subgroups keeps ROW_TILES x SIDE rows of the queries and of the results in matrices. A step takes
// KEYS keys, in two phases with a barrier after each:
// 1. The subgroups add the last step's weights times its values, and multiply their queries by the keys.
// 2. One invocation for each row turns the products into weights, which it rounds to F16. All stage the values, and
//    the next keys.
//
// A matrix's elements can be reached only through workgroup memory, so rescaling the results is slow. A row therefore
// keeps its old maximum until a score exceeds that by SLACK, which after the first keys is rare.
//
// The prelude gives those constants; GROUP; HEAD_TILES, STEP_TILES and PASSES, the head size in SIDEs, KEYS in SIDEs and
// the head size in KEYS; FETCHES and ROW_TURNS; SKIPS_HIDDEN; the matrix types `Left`, `Right` and `Sums`; and all that
// `online_softmax.wgsl` needs. The rows of `q`, `k` and `v` are whole vectors of `f16`.

const KEYS = 32u;
const KEY_VECTORS = 8u;
const ROWS = SUBGROUPS * ROW_TILES * SIDE;
const HEAD_VECTORS = PASSES * KEY_VECTORS;
const SIDE_VECTORS = SIDE / 4u;
// The strides of the arrays below. A padding of 16 bytes avoids bank conflicts, and keeps matrices aligned.
const HEAD_STRIDE = HEAD_VECTORS + 2u;
const WEIGHTS_STRIDE = KEY_VECTORS + 2u;
const SUMS_STRIDE = KEY_VECTORS + 1u;

// The weights are multiplied by LIFT, so that fewer are subnormal in F16. The greatest is LIFT * e^SLACK, which F16
// still holds.
const LIFT = 32.0;
const SLACK = 7.0;

alias Results = array<Sums, ROW_TILES * HEAD_TILES>;
// One invocation's share of a step's keys or values, on their way to workgroup memory.
alias Fetched = array<vec4<f16>, FETCHES>;

var<workgroup> staged_keys: array<vec4<f16>, KEYS * HEAD_STRIDE>;
var<workgroup> staged_values: array<vec4<f16>, KEYS * HEAD_STRIDE>;
// The queries also enter through this array, KEYS columns at a time.
var<workgroup> staged_weights: array<vec4<f16>, ROWS * WEIGHTS_STRIDE>;
// The products of a step. The results also pass through this array, KEYS columns at a time.
var<workgroup> staged_sums: array<vec4<f32>, ROWS * SUMS_STRIDE>;
var<workgroup> row_totals: array<RowTotals, ROWS>;
// One more than the first key of the latest step whose results need `adjust_row`. WGSL aligns the arrays of
// `f16` to only 8 bytes, and matrices need 16. So the size of every variable here is a multiple of 16 bytes. Steps
// take these four words in turn, so that a driver cannot drop three of them.
var<workgroup> adjusted_step: array<atomic<u32>, 4>;

fn fetch(job: Job, local: u32, first_key: u32, values: bool) -> Fetched {
    var fetched: Fetched;
    for (var turn = 0u; turn < FETCHES; turn++) { // @unroll
        let key = first_key + (turn * GROUP + local) / HEAD_VECTORS;
        let vector = (turn * GROUP + local) % HEAD_VECTORS;
        if (key < job.end_key) & (4u * vector < select(params.size, params.value_size, values)) {
            if values {
                fetched[turn] = v_data[(job.v_start + key * params.v.strides.w) / 4u + vector];
            } else {
                fetched[turn] = k_data[(job.k_start + key * params.k.strides.w) / 4u + vector];
            }
        }
    }
    return fetched;
}

fn stage(local: u32, fetched: Fetched, values: bool) {
    for (var turn = 0u; turn < FETCHES; turn++) { // @unroll
        let index = turn * GROUP + local;
        let at = index / HEAD_VECTORS * HEAD_STRIDE + index % HEAD_VECTORS;
        if ((turn + 1u) * GROUP <= KEYS * HEAD_VECTORS) | (index < KEYS * HEAD_VECTORS) {
            if values {
                staged_values[at] = fetched[turn];
            } else {
                staged_keys[at] = fetched[turn];
            }
        }
    }
}

fn are_finite(elements: vec4<f32>) -> vec4<bool> {
    return (bitcast<vec4<u32>>(elements) & vec4(0x7f800000u)) != vec4(0x7f800000u);
}

// Replaces each value that is not finite by 0, and tells whether there was one. A hidden key's weight of 0 times such a
// value would be NaN, so `adjust_row` adds it to only the rows that see it.
fn take_out_non_finite(fetched: ptr<function, Fetched>) -> bool {
    var sums = vec4<f32>();
    for (var turn = 0u; turn < FETCHES; turn++) { // @unroll
        sums += vec4<f32>((*fetched)[turn]);
    }
    let found = !all(are_finite(sums));
    if found {
        for (var turn = 0u; turn < FETCHES; turn++) { // @unroll
            (*fetched)[turn] = select(vec4<f16>(), (*fetched)[turn], are_finite(vec4<f32>((*fetched)[turn])));
        }
    }
    return found;
}

// Rescales a row's staged results, which are KEYS columns from `first_column` on. With SKIPS_HIDDEN it also adds the
// values that are not finite, of the keys from `first_key` on whose bits are set in `seen`.
fn adjust_row(job: Job, row: u32, first_column: u32, first_key: u32, rescale: f32, seen: u32) {
    for (var vector = 0u; vector < KEY_VECTORS; vector++) {
        let column = first_column + 4u * vector;
        var results = staged_sums[row * SUMS_STRIDE + vector] * rescale;
        for (var key = 0u; key < select(0u, KEYS, SKIPS_HIDDEN); key++) {
            if ((seen >> key & 1u) != 0u) & (column < params.value_size) {
                let value = vec4<f32>(v_data[(job.v_start + (first_key + key) * params.v.strides.w + column) / 4u]);
                results += select(value, vec4<f32>(), are_finite(value));
            }
        }
        staged_sums[row * SUMS_STRIDE + vector] = results;
    }
}

// Where a subgroup's matrix lies in `staged_weights` or `staged_sums`, given that array's stride.
fn tile_at(subgroup: u32, row_tile: u32, column_tile: u32, stride: u32) -> u32 {
    return (subgroup * ROW_TILES + row_tile) * SIDE * stride + column_tile * SIDE_VECTORS;
}

fn multiply_keys(subgroup: u32, zeros: ptr<function, array<Sums, ROW_TILES>>, queries: ptr<function, array<Left, ROW_TILES * HEAD_TILES>>) {
    for (var keys = 0u; keys < STEP_TILES; keys++) { // @unroll
        var products = *zeros;
        for (var inner = 0u; inner < HEAD_TILES; inner++) { // @unroll
            let right = coopLoad<Right>(&staged_keys[keys * SIDE * HEAD_STRIDE + inner * SIDE_VECTORS], HEAD_STRIDE);
            for (var rows = 0u; rows < ROW_TILES; rows++) { // @unroll
                products[rows] = coopMultiplyAdd((*queries)[rows * HEAD_TILES + inner], right, products[rows]);
            }
        }
        for (var rows = 0u; rows < ROW_TILES; rows++) { // @unroll
            coopStoreT(products[rows], &staged_sums[tile_at(subgroup, rows, keys, SUMS_STRIDE)], SUMS_STRIDE);
        }
    }
}

fn add_values(subgroup: u32, results: ptr<function, Results>) {
    for (var keys = 0u; keys < STEP_TILES; keys++) { // @unroll
        var shares: array<Left, ROW_TILES>;
        for (var rows = 0u; rows < ROW_TILES; rows++) { // @unroll
            shares[rows] = coopLoadT<Left>(&staged_weights[tile_at(subgroup, rows, keys, WEIGHTS_STRIDE)], WEIGHTS_STRIDE);
        }
        for (var columns = 0u; columns < HEAD_TILES; columns++) { // @unroll
            let right = coopLoadT<Right>(&staged_values[keys * SIDE * HEAD_STRIDE + columns * SIDE_VECTORS], HEAD_STRIDE);
            for (var rows = 0u; rows < ROW_TILES; rows++) { // @unroll
                (*results)[rows * HEAD_TILES + columns] = coopMultiplyAdd(shares[rows], right, (*results)[rows * HEAD_TILES + columns]);
            }
        }
    }
}

// Stages KEYS columns of a subgroup's results. `part` is a constant in each call, so the other branches fold away.
fn stage_results(subgroup: u32, part: u32, results: ptr<function, Results>) {
    for (var columns = 0u; columns < HEAD_TILES; columns++) { // @unroll
        if columns / STEP_TILES == part {
            for (var rows = 0u; rows < ROW_TILES; rows++) { // @unroll
                coopStoreT((*results)[rows * HEAD_TILES + columns], &staged_sums[tile_at(subgroup, rows, columns % STEP_TILES, SUMS_STRIDE)], SUMS_STRIDE);
            }
        }
    }
}

// The state of one row's softmax, and what its latest step leaves for `adjust_row`.
struct Softmax {
    row_max: f32,
    sum: f32,
    rescale: f32,
    seen: u32,
}

// Turns a row's staged products with the keys from `first_key` on into its staged weights.
fn softmax_step(row: u32, sight: Sight, first_key: u32, before: Softmax) -> Softmax {
    var scores: array<vec4<f32>, KEY_VECTORS>;
    for (var four = 0u; four < KEY_VECTORS; four++) { // @unroll
        scores[four] = masked(sight, first_key + 4u * four, staged_sums[row * SUMS_STRIDE + four] * (params.scale * params.query_scale));
    }
    if first_key + KEYS > sight.end_key {
        for (var four = 0u; four < KEY_VECTORS; four++) { // @unroll
            scores[four] = cut_off(sight, first_key + 4u * four, scores[four]);
        }
    }
    var peak = peak_of(before.row_max);
    for (var four = 0u; four < KEY_VECTORS; four++) { // @unroll
        peak = with_scores(peak, scores[four]);
    }
    let greatest = maximum_of(peak);
    let row_max = select(before.row_max, greatest, is_nan_float(greatest) | (greatest - before.row_max > SLACK));
    let rescale = select(weight(before.row_max, row_max), 1.0, float_same(before.row_max, row_max));

    // The sum is that of the rounded weights, so that a driver that rounds toward zero does not bias the result.
    var added = vec4<f32>();
    var seen = 0u;
    for (var four = 0u; four < KEY_VECTORS; four++) { // @unroll
        let shares = vec4<f16>(weights(scores[four], row_max) * LIFT);
        staged_weights[row * WEIGHTS_STRIDE + four] = shares;
        added += vec4<f32>(shares);
        for (var key = 0u; key < 4u; key++) { // @unroll
            seen |= select(0u, 1u << (4u * four + key), SKIPS_HIDDEN & !is_hidden(scores[four][key]));
        }
    }
    return Softmax(row_max, before.sum * rescale + sum_of(added), rescale, seen);
}

@compute @workgroup_size(GROUP)
fn attention_matrices(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32, @builtin(subgroup_id) subgroup: u32) {
    let job = job_of(group.x, ROWS, 4u * HEAD_VECTORS);
    // A driver that makes narrower subgroups makes more of them, and the extra ones only help to stage.
    let multiplies = subgroup < SUBGROUPS;

    var fetched_keys = fetch(job, local, job.first_key, false);
    var queries: array<Left, ROW_TILES * HEAD_TILES>;
    for (var part = 0u; part < PASSES; part++) { // @unroll
        stage_queries(job, local, part * KEYS);
        workgroupBarrier();
        if multiplies {
            for (var rows = 0u; rows < ROW_TILES; rows++) { // @unroll
                for (var tile = 0u; tile < STEP_TILES; tile++) { // @unroll
                    queries[rows * HEAD_TILES + part * STEP_TILES + tile] = coopLoadT<Left>(&staged_weights[tile_at(subgroup, rows, tile, WEIGHTS_STRIDE)], WEIGHTS_STRIDE);
                }
            }
        }
        workgroupBarrier();
    }
    stage(local, fetched_keys, false);
    var fetched_values = fetch(job, local, job.first_key, true);
    fetched_keys = fetch(job, local, job.first_key + KEYS, false);
    if local < 4u {
        atomicStore(&adjusted_step[local], 0u);
    }
    workgroupBarrier();

    var results: Results;
    var zeros: array<Sums, ROW_TILES>;
    let sight = sight_of(job.matrix, job.first_row + local);
    var softmax = Softmax(params.lowest, 0.0, 1.0, 0u);
    for (var start = job.first_key; start < job.end_key; start += KEYS) {
        if multiplies {
            multiply_keys(subgroup, &zeros, &queries);
        }
        workgroupBarrier();

        var adjusts = false;
        if SKIPS_HIDDEN {
            adjusts = take_out_non_finite(&fetched_values);
        }
        stage(local, fetched_values, true);
        stage(local, fetched_keys, false);
        if local < ROWS {
            // While a row's weights are all 0, its results need no rescaling.
            let has_results = !float_is_zero(softmax.sum);
            softmax = softmax_step(local, sight, start, softmax);
            adjusts |= has_results & !float_same(softmax.rescale, 1.0);
        }
        if adjusts {
            atomicStore(&adjusted_step[start / KEYS % 4u], start + 1u);
        }
        fetched_values = fetch(job, local, start + KEYS, true);
        fetched_keys = fetch(job, local, start + 2u * KEYS, false);
        workgroupBarrier();

        // All invocations read the same number, so they reach the barriers below together.
        if atomicLoad(&adjusted_step[start / KEYS % 4u]) == start + 1u {
            for (var part = 0u; part < PASSES; part++) { // @unroll
                if multiplies {
                    stage_results(subgroup, part, &results);
                }
                workgroupBarrier();
                if local < ROWS {
                    adjust_row(job, local, part * KEYS, start, softmax.rescale, softmax.seen);
                }
                workgroupBarrier();
                if multiplies {
                    for (var rows = 0u; rows < ROW_TILES; rows++) { // @unroll
                        for (var tile = 0u; tile < STEP_TILES; tile++) { // @unroll
                            results[rows * HEAD_TILES + part * STEP_TILES + tile] = coopLoadT<Sums>(&staged_sums[tile_at(subgroup, rows, tile, SUMS_STRIDE)], SUMS_STRIDE);
                        }
                    }
                }
                workgroupBarrier();
            }
        }
        if multiplies {
            add_values(subgroup, &results);
        }
    }

    if local < ROWS {
        row_totals[local] = totals_of(softmax.row_max, softmax.sum);
    }
    for (var part = 0u; part < PASSES; part++) { // @unroll
        if multiplies {
            stage_results(subgroup, part, &results);
        }
        workgroupBarrier();
        emit_staged(job, local, part * KEYS);
        workgroupBarrier();
    }
}

// Stages KEYS columns of the queries, from `first_column` on.
fn stage_queries(job: Job, local: u32, first_column: u32) {
    for (var turn = 0u; turn < ROW_TURNS; turn++) { // @unroll
        let row = (turn * GROUP + local) / KEY_VECTORS;
        let column = first_column + local % KEY_VECTORS * 4u;
        var elements = vec4<f16>();
        if column < params.size {
            elements = q_data[(row_start(params.q, job.matrix, job.first_row + row) + column) / 4u];
        }
        staged_weights[row * WEIGHTS_STRIDE + local % KEY_VECTORS] = elements;
    }
}

// Emits the staged results, which are KEYS columns from `first_column` on.
fn emit_staged(job: Job, local: u32, first_column: u32) {
    for (var index = local; index < ROWS * KEY_VECTORS; index += GROUP) {
        let row = index / KEY_VECTORS;
        let place = place_of(job.split, job.matrix, job.first_row + row);
        emit(place, row_totals[row], first_column + index % KEY_VECTORS * 4u, staged_sums[row * SUMS_STRIDE + index % KEY_VECTORS]);
    }
}
