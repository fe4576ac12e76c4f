// argmax and argmin, for `reduce_pass.wgsl`. A pass stores only positions; the next looks their values up again.
// The prelude gives the input `x`, the last pass's `winners` if any, `beats`, `is_nan` and the output `out`.

struct Partial {
    value: T,
    position: u32,
}

fn fetch(line_start: vec4<u32>, candidate: u32) -> Partial {
    var position = candidate;
    if HAS_WINNERS {
        position = load_winners(line_start.y + candidate);
    }
    return Partial(load_x(line_start.x + locate(1u, position).x), position);
}

fn wins(a: T, b: T) -> bool {
    return beats(a, b) | (is_nan(a) & !is_nan(b));
}

fn combine(a: Partial, b: Partial, how: u32) -> Partial {
    let take_b = wins(b.value, a.value) | (!wins(a.value, b.value) & (b.position < a.position));
    return Partial(select(a.value, b.value, take_b), select(a.position, b.position, take_b));
}

fn emit(at: u32, best: Partial) {
    store_out(at, best.position);
}
