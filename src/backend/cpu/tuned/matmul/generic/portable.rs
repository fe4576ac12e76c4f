//! The tile kernels in plain Rust, which the compiler maps to whatever vectors the target has.

use std::num::Wrapping;
use std::ops::{Add, Mul};

use super::tile::tile_kernel;

#[inline(always)]
fn lanewise<T: Copy, const N: usize>(mut values: [T; N], others: [T; N], combine: impl Fn(T, T) -> T) -> [T; N] {
    for lane in 0..N {
        values[lane] = combine(values[lane], others[lane]);
    }
    values
}

#[inline(always)]
fn add<T: Copy + Add<Output = T>, const N: usize>(values: [T; N], others: [T; N]) -> [T; N] {
    lanewise(values, others, Add::add)
}

tile_kernel! {
    F64: 2 vectors of 2 lanes, k_group 1;
    splat(word: f64) -> [f64; 2] = [word; 2];
    widen(cells: [f64; 2]) = cells;
    add_product(sums: [f64; 2], left, right) = add(sums, lanewise(left, right, Mul::mul));
    add = add;
}

tile_kernel! {
    I32: 2 vectors of 4 lanes, k_group 1;
    splat(word: Wrapping<i32>) -> [Wrapping<i32>; 4] = [word; 4];
    widen(cells: [Wrapping<i32>; 4]) = cells;
    add_product(sums: [Wrapping<i32>; 4], left, right) = add(sums, lanewise(left, right, Mul::mul));
    add = add;
}

tile_kernel! {
    I64: 2 vectors of 1 lanes, k_group 1;
    splat(word: Wrapping<i64>) -> [Wrapping<i64>; 1] = [word; 1];
    widen(cells: [Wrapping<i64>; 1]) = cells;
    add_product(sums: [Wrapping<i64>; 1], left, right) = add(sums, lanewise(left, right, Mul::mul));
    add = add;
}

tile_kernel! {
    BYTES: 2 vectors of 4 lanes, k_group 2;
    splat(word: [i16; 2]) -> [[i16; 2]; 4] = [word; 4];
    widen(cells: [[i8; 2]; 4]) = cells.map(|[first, second]| [first.into(), second.into()]);
    add_product(sums: [Wrapping<i32>; 4], left, right) =
        add(sums, std::array::from_fn(|lane| dot(left[lane], right[lane])));
    add = add;
}

#[inline(always)]
fn dot(left: [i16; 2], right: [i16; 2]) -> Wrapping<i32> {
    let product = |at: usize| i32::from(left[at]).wrapping_mul(right[at].into());
    Wrapping(product(0).wrapping_add(product(1)))
}
