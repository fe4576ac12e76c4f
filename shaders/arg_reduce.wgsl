// argmax and argmin: the items that `reduce_pass.wgsl` needs to find a position. That file divides the work.
//
// A pass stores only the winning positions, and the next pass loads their values from `x` again.
//
// The prelude gives T, the input `x`, `widen` from its type to T, the previous pass's `winners` if any, `beats` (`<` or
// `>`), `is_nan` and the output `out`.

struct Partial {
    value: T,
    position: u32,
}

fn fetch(line_start: vec4<u32>, candidate: u32) -> Partial {
    var position = candidate;
    if HAS_WINNERS {
        position = load_winners(line_start.y + candidate);
    }
    return Partial(widen(load_x(line_start.x + locate(1u, position).x)), position);
}

// NaN beats every number. `combine` gives a tie to the earlier position.
fn wins(a: T, b: T) -> bool {
    return beats(a, b) | (is_nan(a) & !is_nan(b));
}

fn combine(a: Partial, b: Partial, mode: u32) -> Partial {
    let take_b = wins(b.value, a.value) | (!wins(a.value, b.value) & (b.position < a.position));
    return Partial(select(a.value, b.value, take_b), select(a.position, b.position, take_b));
}

fn emit(at: u32, best: Partial) {
    store_out(at, best.position);
}
