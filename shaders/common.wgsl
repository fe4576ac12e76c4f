// The addressing that every op's shader shares: strided views, invocation indices and checked indices. This file has no
// entry point.
//
// Positions count elements. A negative stride is stored wrapped, and u32 arithmetic wraps it back.
//
// The op's shader defines `Params`, with `first_group` and, for `locate`, `walks`. For `checked_index` the prelude
// gives `Index`, `widen_index` and the buffer `status`.

struct Axis {
    size: u32,
    // For dividing by `size` with a multiplication.
    multiplier: u32,
    shift: u32,
    strides: vec4<u32>,
}

// Up to four strided views of one shape. Each view takes one component of `origin` and of the strides.
struct Walk {
    origin: vec4<u32>,
    rank: u32,
    axes: array<Axis, 8>,
}

// The vector variants of chains replace these two parts of `locate`.
fn walk_rank(walk: u32) -> u32 {
    return params.walks[walk].rank;
}

fn outer_position(position: u32, walk: u32, axis: u32) -> u32 {
    return position / params.walks[walk].axes[axis].size;
}

// Where a row-major position lies in each view of `params.walks[walk]`.
fn locate(walk: u32, position: u32) -> vec4<u32> {
    var at = params.walks[walk].origin;
    var rest = position;
    for (var axis = walk_rank(walk) - 1u; axis > 0u; axis--) {
        let size = params.walks[walk].axes[axis].size;
        let outer = outer_position(rest, walk, axis);
        at += (rest - outer * size) * params.walks[walk].axes[axis].strides;
        rest = outer;
    }
    return at + rest * params.walks[walk].axes[0].strides;
}

// An entry point that may have a variant with subgroups takes a `Workgroup` and an `Invocation`. The first holds only
// what all invocations agree on: WGSL lets a barrier depend on a struct only if each of its members is uniform.
struct Workgroup {
    @builtin(workgroup_id) id: vec3<u32>,
}

struct Invocation {
    @builtin(local_invocation_index) local: u32,
}

fn local_index(group: Workgroup, invocation: Invocation) -> u32 {
    return invocation.local;
}

// How many of `size` items lie at or after `start`.
fn remaining(size: u32, start: u32) -> u32 {
    return size - min(start, size);
}

// Returns `bits` in a way that the driver's compiler cannot fold. Metal compiles with fast math, which may replace a
// constant infinity or NaN with any value. Every `Params` has `first_group`, which is below 2^31, so the xor is with 0.
// @identity
fn opaque_to_driver_bits(bits: u32) -> u32 {
    let unseen_zero = bitcast<u32>(min(bitcast<i32>(params.first_group), 0));
    return bits ^ unseen_zero;
}

const BAD_INDEX = 0xffffffffu;

// Turns an index into a position along an axis of `size`, which is not 0. A negative index counts from the end. An
// index out of range gives BAD_INDEX, and its magnitude, capped at 32 bits, is recorded in the status word for its
// sign.
fn checked_index(index: Index, size: u32) -> u32 {
    let wide = widen_index(index);
    let negative = wide.y >> 31u;
    let position = wide.x + negative * size;
    let fits_a_word = (wide.y == 0u) | ((wide.y == 0xffffffffu) & (wide.x > 0x7fffffffu));
    if fits_a_word & (position < size) {
        return position;
    }
    let magnitude = select(wide, neg_i64(wide), negative == 1u);
    atomicMax(&status_data[negative], select(0xffffffffu, magnitude.x, magnitude.y == 0u));
    return BAD_INDEX;
}
