// Evaluates a fused chain at each position of its views. View 0 is the output, and the inputs follow.
//
// FORM says how an invocation finds its position. Only SCATTERED divides for each element.
// The prelude gives FORM, GROUP, PER_WORD, TWO_WALKS, `evaluate` and the output `out`.

// Every view steps evenly from the first element to the last.
const LINE = 0u;
// Every view steps evenly within a row, and each row of the grid takes one.
const ROWS = 1u;
const SCATTERED = 2u;

struct Params {
    first_group: u32,
    // Elements in a row for ROWS, and otherwise in all.
    count: u32,
    // For `opaque_to_driver_*`: one for each operand of an op.
    zeros: vec4<u32>,
    steps: array<vec4<u32>, 2>,
    constants: array<vec4<u32>, 8>,
    walks: array<Walk, 2>,
}

struct Positions {
    low: vec4<u32>,
    high: vec4<u32>,
}

// `x`, given a zero that the driver cannot see. Without this it folds `x - x` to 0, NaN or not, and
// reorders or merges the ops of a chain. The CPU and CUDA do neither, and skip calls that are marked so.
// @identity
fn opaque_to_driver_f32(x: f32, zero: u32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ zero);
}

// @identity
fn opaque_to_driver_f64(x: f64, zero: u32) -> f64 {
    return double_from_words(double_to_words(x) ^ vec2(0u, zero));
}

fn position_in(walk: u32, row: u32, column: u32) -> vec4<u32> {
    if FORM == SCATTERED {
        return locate(walk, column);
    }
    var start = params.walks[walk].origin;
    if FORM == ROWS {
        start = locate(walk, params.first_group + row);
    }
    return start + column * params.steps[walk];
}

fn positions(row: u32, column: u32) -> Positions {
    var at = Positions(position_in(0u, row, column), vec4(0u));
    if TWO_WALKS {
        at.high = position_in(1u, row, column);
    }
    return at;
}

fn column_of(id: vec3<u32>) -> u32 {
    return id.x + select(params.first_group * GROUP, 0u, FORM == ROWS);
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
