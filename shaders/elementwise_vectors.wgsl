// The vector variants of `elementwise.wgsl`, with which they are linked. An invocation evaluates a chain at four or
// eight adjacent positions, so that it accesses 16 bytes of the widest operands at once.
//
// It first loads every input's raw bits, so that all loads are in flight together. `evaluate_quickly` converts F16 and
// BF16 in ways that may change which NaN a result is, and nothing else. With REPEATS_FOR_NAN, an invocation that finds
// a NaN among its results therefore computes them again, with `evaluate_exactly`.
//
// The prelude gives what `elementwise.wgsl` needs, REPEATS_FOR_NAN, STORES_HALVES, RANK (of every walk, or 0),
// `Operands`, `load_operands` and those two functions.

// Replaces the division in `locate` with a multiplication, by Granlund and Montgomery's method.
fn outer_position(position: u32, walk: u32, axis: u32) -> u32 {
    return wide_product(2u * position, params.walks[walk].axes[axis].multiplier).y >> params.walks[walk].axes[axis].shift;
}

// With a constant RANK, drivers unroll the loop in `locate`.
fn walk_rank(walk: u32) -> u32 {
    return select(params.walks[walk].rank, RANK, RANK > 0u);
}

// `pack[index]`, without an index that would make the shader need bounds checks.
fn word_of(pack: vec4<u32>, index: u32) -> u32 {
    let pair = select(pack.xy, pack.zw, index >= 2u);
    return select(pair.x, pair.y, (index & 1u) == 1u);
}

fn four_results(operands: Operands, first: u32) -> vec4<T> {
    return vec4(
        evaluate_quickly(operands, first),
        evaluate_quickly(operands, first + 1u),
        evaluate_quickly(operands, first + 2u),
        evaluate_quickly(operands, first + 3u),
    );
}

// True if any element is NaN, and also if there are infinities of both signs.
fn may_have_nan(elements: vec4<f32>) -> bool {
    return (bitcast<u32>((elements.x + elements.y) + (elements.z + elements.w)) & 0x7fffffffu) > 0x7f800000u;
}

// The encoded results for `count` positions, in the last words of a vector. The driver cannot see the loop's count, so
// it does not unroll this seldom used code.
fn exact_words(operands: Operands, count: u32) -> vec4<u32> {
    var words = vec4(0u);
    for (var k = 0u; (k ^ params.zeros.x) < count; k++) {
        let later = vec4(words.yzw, encode_out(evaluate_exactly(operands, k)));
        words = select(later, (words >> vec4(16u)) | (later << vec4(16u)), STORES_HALVES);
    }
    return words;
}

@compute @workgroup_size(GROUP)
fn each_vec4(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = 4u * column_of(id);
    if column >= params.count {
        return;
    }
    let at = positions(0u, column);
    let operands = load_operands(at);
    let results = four_results(operands, 0u);
    if REPEATS_FOR_NAN && may_have_nan(vec4<f32>(results)) {
        store_words_out(at.low.x, exact_words(operands, 4u));
    } else {
        store4_out(at.low.x, results);
    }
}

@compute @workgroup_size(GROUP)
fn each_vec8(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = 8u * column_of(id);
    if column >= params.count {
        return;
    }
    let at = positions(0u, column);
    let operands = load_operands(at);
    let low = four_results(operands, 0u);
    let high = four_results(operands, 4u);
    if REPEATS_FOR_NAN && may_have_nan(vec4<f32>(low) + vec4<f32>(high)) {
        store_words_out(at.low.x, exact_words(operands, 8u));
    } else {
        store8_out(at.low.x, low, high);
    }
}
