// What the attention shaders share: their operands, the masks, the online softmax, and the merge of split keys.
//
// A *matrix* is one key head of one batch item. Its *rows* are the queries of all the heads that share that key head,
// with the heads of one query adjacent. So grouped heads read their keys and values once, together.
//
// As in FlashAttention, the scores are never stored. For each step of keys a row computes:
// 1. new_max = max(row_max, the step's scores), and rescale = exp(row_max - new_max);
// 2. sum = sum * rescale + the sum of exp(score - new_max);
// 3. result = result * rescale + exp(score - new_max) times the values.
// The output is result / sum. A score of NaN or +inf leaves the softmax undefined, and makes row_max NaN for good.
// Split-K may divide the keys among workgroups. Each split then has its own softmax, and `attention_merge` combines them.
//
// The prelude gives T; the flags CAUSAL, GUARDED and MASKS_BY_ROW; `decay`, `emit`, `empty_row` and `store_vec4`; the
// inputs `q`, `k` and `v`; the Bool mask `keep` and the float mask `added` if any; and the output `out`.

struct View {
    // Along the batch, the key heads, the heads of a group, and the queries or the keys.
    strides: vec4<u32>,
    start: u32,
    // Along the last axis.
    inner_stride: u32,
}

struct Params {
    first_group: u32,
    matrices: u32,
    key_heads: u32,
    // The query heads for each key head.
    group_heads: u32,
    rows: u32,
    keys: u32,
    size: u32,
    value_size: u32,
    // The number of keys in one split.
    split_len: u32,
    splits: u32,
    // With CAUSAL, query `i` sees the keys up to `i + diagonal`. A negative diagonal is stored wrapped.
    diagonal: u32,
    // What to add to an element's index in the first mask to get its index in `added`.
    added_shift: u32,
    scale: T,
    query_scale: T,
    // The score of a key that `keep` hides.
    fill: T,
    // The lowest finite number, at which a row's maximum starts.
    lowest: T,
    q: View,
    k: View,
    v: View,
    mask: View,
    out: View,
}

// One workgroup's share of the work.
struct Job {
    matrix: u32,
    split: u32,
    first_row: u32,
    first_column: u32,
    first_key: u32,
    // One past the last key of the split that any of the rows sees.
    end_key: u32,
    // Where the matrix starts in `k` and in `v`.
    k_start: u32,
    v_start: u32,
}

// The job of a workgroup that takes `rows` rows and `columns` columns of the result. The last rows go first, because
// under a causal mask they take longest.
fn job_of(group: u32, rows: u32, columns: u32) -> Job {
    let index = params.first_group + group;
    let column_groups = (params.value_size + columns - 1u) / columns;
    let row_groups = (params.rows + rows - 1u) / rows;
    let first_row = (row_groups - 1u - index / column_groups % row_groups) * rows;
    let outer = index / column_groups / row_groups;
    let matrix = outer % params.matrices;
    let split = outer / params.matrices;
    let first_key = split * params.split_len;
    let end_key = min(first_key + params.split_len, keys_seen(first_row + rows - 1u));
    let first_column = index % column_groups * columns;
    return Job(matrix, split, first_row, first_column, first_key, end_key, matrix_start(params.k, matrix), matrix_start(params.v, matrix));
}

fn matrix_start(view: View, matrix: u32) -> u32 {
    return view.start + matrix / params.key_heads * view.strides.x + matrix % params.key_heads * view.strides.y;
}

// Here and in `keys_seen`, a row past the last stands for the last. It is computed like any other, and not stored.
fn row_start(view: View, matrix: u32, row: u32) -> u32 {
    let real = min(row, params.rows - 1u);
    return matrix_start(view, matrix) + real % params.group_heads * view.strides.z + real / params.group_heads * view.strides.w;
}

// One past the last key that a row sees.
fn keys_seen(row: u32) -> u32 {
    if !CAUSAL {
        return params.keys;
    }
    let query = min(row, params.rows - 1u) / params.group_heads;
    return min(u32(max(i32(query + params.diagonal + 1u), 0)), params.keys);
}

// Which keys one row sees.
struct Sight {
    end_key: u32,
    mask_start: u32,
}

// Without MASKS_BY_ROW all rows have the same mask, as with padding, and the compiler can then load it once.
fn sight_of(matrix: u32, row: u32) -> Sight {
    if MASKS_BY_ROW {
        return Sight(keys_seen(row), row_start(params.mask, matrix, row));
    }
    return Sight(keys_seen(row), matrix_start(params.mask, matrix));
}

// The scores of the four keys from `key` on: the scaled products with the Bool mask and the float mask applied.
fn masked(sight: Sight, key: u32, scaled: vec4<T>) -> vec4<T> {
    let stride = params.mask.inner_stride;
    let at = sight.mask_start + key * stride;
    let count = remaining(params.keys, key);
    var scores = scaled;
    if HAS_KEEP {
        scores = select(vec4(params.fill), scores, load4_keep(at, stride, count));
    }
    if HAS_ADDED {
        scores += load4_added(at + params.added_shift, stride, count);
    }
    return scores;
}

// Hides the keys past the last that the row sees.
fn cut_off(sight: Sight, key: u32, scores: vec4<T>) -> vec4<T> {
    return select(vec4(-infinity()), scores, vec4(key) + vec4(0u, 1u, 2u, 3u) < vec4(sight.end_key));
}

fn is_hidden(score: T) -> bool {
    return is_inf_float(score) & float_is_negative(score);
}

// The greatest of some scores, and a sum that is NaN or +inf if one of them is. A driver's `max` may drop a NaN, and
// this costs less than testing the bits of each score.
struct Peak {
    greatest: T,
    probe: T,
}

// So small a share of each score that the finite ones of a step cannot overflow.
const PROBE_SHARE = 0.0078125;

fn peak_of(row_max: T) -> Peak {
    return Peak(row_max, row_max * PROBE_SHARE);
}

fn with_scores(peak: Peak, scores: vec4<T>) -> Peak {
    let greatest = max(max(peak.greatest, max(scores.x, scores.y)), max(scores.z, scores.w));
    return Peak(greatest, peak.probe + scores.x * PROBE_SHARE + scores.y * PROBE_SHARE + scores.z * PROBE_SHARE + scores.w * PROBE_SHARE);
}

fn maximum_of(peak: Peak) -> T {
    return select(peak.greatest, nan(), is_nan_float(peak.probe) | (is_inf_float(peak.probe) & !float_is_negative(peak.probe)));
}

// The prelude's `decay` gives e^x for x <= 0, and exactly 0 for -inf. In F32 it is this one. WGSL lets `exp2` be
// 3 + 2|x| ulp off, which is about what the rounding of the score has already cost.
fn decay_by_exp2(x: T) -> T {
    return exp2(max(x, -FLOAT_EXP_LIMIT) * FLOAT_LOG2_E);
}

// exp(score - row_max). With GUARDED, every weight of a row whose softmax is undefined is 0, and so is the factor that
// rescales its earlier sums. Without it, such a row's weights may be anything, since its result is NaN.
fn weight(score: T, row_max: T) -> T {
    return select(decay(score - row_max), T(), GUARDED & is_nan_float(row_max));
}

fn weights(scores: vec4<T>, row_max: T) -> vec4<T> {
    return vec4(weight(scores.x, row_max), weight(scores.y, row_max), weight(scores.z, row_max), weight(scores.w, row_max));
}

fn sum_of(terms: vec4<T>) -> T {
    return (terms.x + terms.y) + (terms.z + terms.w);
}

// Four columns of a row's result before they are divided by the sum of the weights.
struct Unnormalized {
    results: vec4<T>,
    row_max: T,
    sum: T,
}

// Adds `part` to `total`, whose maximum is already that of all its parts.
fn with_part(total: Unnormalized, part: Unnormalized) -> Unnormalized {
    let share = weight(part.row_max, total.row_max);
    return Unnormalized(total.results + share * part.results, total.row_max, total.sum + share * part.sum);
}

// The prelude's `empty_row` calls one of the next three. It gives the result of a row whose weights are all 0.
fn empty_row_is_zero(results: vec4<T>) -> vec4<T> {
    return vec4<T>();
}

fn empty_row_is_nan(results: vec4<T>) -> vec4<T> {
    return vec4(nan());
}

fn empty_row_is_its_sum(results: vec4<T>) -> vec4<T> {
    return results;
}

// Where a row goes. It is kept apart from `RowTotals`, since an index from a struct that holds data would keep wgpu's
// bounds checks in the whole shader.
struct RowPlace {
    is_real: bool,
    // Where the row starts in `out`, and its number among the rows of all splits.
    start: u32,
    split_row: u32,
}

fn place_of(split: u32, matrix: u32, row: u32) -> RowPlace {
    return RowPlace(row < params.rows, row_start(params.out, matrix, row), split_row(split, matrix, row));
}

struct RowTotals {
    row_max: T,
    sum: T,
    // 1 / sum, or NaN if the softmax is undefined.
    factor: T,
}

fn totals_of(row_max: T, sum: T) -> RowTotals {
    return RowTotals(row_max, sum, select(div_float(1.0, sum), nan(), is_nan_float(row_max)));
}

// The prelude's `emit` calls one of the next two, depending on whether the keys are split.
fn emit_result(place: RowPlace, totals: RowTotals, column: u32, results: vec4<T>) {
    if place.is_real & (column < params.value_size) {
        let is_empty = float_is_zero(totals.sum) & (GUARDED | !is_nan_float(totals.row_max));
        let elements = select(results * totals.factor, empty_row(results), is_empty);
        store_vec4(place.start + column * params.out.inner_stride, params.value_size - column, elements);
    }
}

fn emit_split(place: RowPlace, totals: RowTotals, column: u32, results: vec4<T>) {
    if place.is_real & (column < params.value_size) {
        store4_partials(place.split_row * padded_value_size() + column, results);
        if column == 0u {
            store_totals(2u * place.split_row, totals.row_max);
            store_totals(2u * place.split_row + 1u, totals.sum);
        }
    }
}

// The prelude's `store_vec4` calls one of the next two, depending on whether the rows of `out` are whole vectors.
fn store_vector(at: u32, count: u32, elements: vec4<T>) {
    store4_out(at, elements);
}

fn store_elements(at: u32, count: u32, elements: vec4<T>) {
    for (var k = 0u; k < 4u; k++) { // @unroll
        if k < count {
            store_out(at + k * params.out.inner_stride, elements[k]);
        }
    }
}

fn split_row(split: u32, matrix: u32, row: u32) -> u32 {
    return (split * params.matrices + matrix) * params.rows + row;
}

fn padded_value_size() -> u32 {
    return (params.value_size + 3u) / 4u * 4u;
}

const MERGE_GROUP = 64u;
const MERGE_TEAM = 8u;

var<workgroup> merged: array<Unnormalized, MERGE_GROUP>;

// Combines the splits. A team of invocations takes four columns of a row, and its members take the splits in turn.
// The prelude gives the inputs `partials` and `totals`.
@compute @workgroup_size(MERGE_GROUP)
fn attention_merge(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let teams = MERGE_GROUP / MERGE_TEAM;
    let position = ((params.first_group + group.x) * teams + local % teams) * 4u;
    let column = position % padded_value_size();
    let row = position / padded_value_size() % params.rows;
    let matrix = position / padded_value_size() / params.rows;
    let splits = select(0u, params.splits, matrix < params.matrices);

    var total = Unnormalized(vec4<T>(), params.lowest, T());
    for (var split = local / teams; split < splits; split += MERGE_TEAM) {
        let at = split_row(split, matrix, row);
        let part = Unnormalized(load4_partials(at * padded_value_size() + column, 1u, 4u), load_totals(2u * at), load_totals(2u * at + 1u));
        total = merge_of(total, part);
    }
    merged[local] = total;
    workgroupBarrier();
    if (local < teams) & (matrix < params.matrices) {
        for (var member = 1u; member < MERGE_TEAM; member++) {
            total = merge_of(total, merged[member * teams + local]);
        }
        emit_result(place_of(0u, matrix, row), totals_of(total.row_max, total.sum), column, total.results);
    }
}

fn merge_of(a: Unnormalized, b: Unnormalized) -> Unnormalized {
    return with_part(with_part(Unnormalized(vec4<T>(), maximum_float(a.row_max, b.row_max), T()), a), b);
}
