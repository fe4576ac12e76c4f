// Reductions that give a value, such as sum and max: the items that `reduce_pass.wgsl` needs. That file divides the
// work.
//
// The prelude gives T, the input `x`, `widen` from its type to T, `fold`, `finish` (which calls `unchanged` or
// `divided`) and the output `out`.

alias Partial = T;

// What `widen` calls for a Bool result. The prelude then gives the type `Element` of `x`, and `is_true`.
fn truth(x: Element) -> T {
    return T(is_true(x));
}

fn fetch(line_start: vec4<u32>, position: u32) -> T {
    return widen(load_x(line_start.x + locate(1u, position).x));
}

fn combine(a: T, b: T, mode: u32) -> T {
    return fold(a, b);
}

fn emit(at: u32, total: T) {
    store_out(at, finish(total));
}

fn unchanged(total: T) -> T {
    return total;
}

fn divided(total: T) -> T {
    return div_float(total, T(params.divisor));
}
