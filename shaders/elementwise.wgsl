// Evaluates a fused chain of elementwise ops over views of one shape. View 0 is the output, and the inputs follow.
//
// In `each_element` an invocation computes one element, and in `each_word` one 32-bit word of narrow elements. INDEXING
// says how it finds its position in each view. Only STRIDED needs integer divisions for each element.
//
// The prelude gives T, INDEXING, GROUP, PER_WORD, TWO_WALKS (set for more than four views), `evaluate` and the output
// `out`.

// Each view has one stride from its first element to its last.
const FLAT = 0u;
// Each view has one stride within a row, and each row of the grid of workgroups takes one row of elements.
const ROWS = 1u;
// The views have any strides.
const STRIDED = 2u;

struct Params {
    first_group: u32,
    // The number of elements in a row with ROWS, and otherwise in the whole output.
    count: u32,
    // Zeros for `opaque_to_driver_*`, one for each operand of an op, so that two operands never look equal.
    zeros: vec4<u32>,
    strides: array<vec4<u32>, 2>,
    constants: array<vec4<u32>, 8>,
    walks: array<Walk, 2>,
}

// An element's index in views 0 to 3, and in views 4 to 7.
struct Positions {
    low: vec4<u32>,
    high: vec4<u32>,
}

// Returns `x`, by way of a zero that the driver's compiler cannot see. Without this, drivers fold `x - x` to 0 even for
// NaN, and reorder or merge the ops of a chain. The CPU and CUDA do neither, so they drop calls to functions with this
// mark.
// @identity
fn opaque_to_driver_f32(x: f32, zero: u32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ zero);
}

// @identity
fn opaque_to_driver_f64(x: f64, zero: u32) -> f64 {
    return double_from_words(double_to_words(x) ^ vec2(0u, zero));
}

fn position_in(walk: u32, row: u32, column: u32) -> vec4<u32> {
    if INDEXING == STRIDED {
        return locate(walk, column);
    }
    var start = params.walks[walk].origin;
    if INDEXING == ROWS {
        start = locate(walk, params.first_group + row);
    }
    return start + column * params.strides[walk];
}

fn positions(row: u32, column: u32) -> Positions {
    var at = Positions(position_in(0u, row, column), vec4(0u));
    if TWO_WALKS {
        at.high = position_in(1u, row, column);
    }
    return at;
}

fn column_of(id: vec3<u32>) -> u32 {
    return id.x + select(params.first_group * GROUP, 0u, INDEXING == ROWS);
}

@compute @workgroup_size(GROUP)
fn each_element(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = column_of(id);
    if column >= params.count {
        return;
    }
    let at = positions(id.y, column);
    store_out(at.low.x, evaluate(at));
}

// For a dense output of narrow elements: an invocation fills a whole word, and so needs no atomics.
@compute @workgroup_size(GROUP)
fn each_word(@builtin(global_invocation_id) id: vec3<u32>) {
    let first = column_of(id) * PER_WORD;
    if first >= params.count {
        return;
    }
    var word = 0u;
    for (var k = 0u; k < PER_WORD; k++) {
        if first + k < params.count {
            word |= encode_out(evaluate(positions(id.y, first + k))) << (k * (32u / PER_WORD));
        }
    }
    out_data[position_in(0u, id.y, first).x / PER_WORD] = word;
}
