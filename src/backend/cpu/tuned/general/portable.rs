//! The kernels in plain Rust, which the compiler maps to whatever vectors the target has.

use super::kernel::kernel;
use super::plain::Number;

#[inline(always)]
fn lanewise<T: Copy, const N: usize>(mut values: [T; N], others: [T; N], combine: impl Fn(T, T) -> T) -> [T; N] {
    for lane in 0..N {
        values[lane] = combine(values[lane], others[lane]);
    }
    values
}

#[inline(always)]
fn add<T: Number, const N: usize>(values: [T; N], others: [T; N]) -> [T; N] {
    lanewise(values, others, T::plus)
}

kernel! {
    F64: 2 vectors of 2 lanes, 1 deep;
    splat(word: f64) -> [f64; 2] = [word; 2];
    widen(cells: [f64; 2]) = cells;
    add_product(sums: [f64; 2], left, right) = add(sums, lanewise(left, right, Number::times));
    add = add;
}

kernel! {
    I32: 2 vectors of 4 lanes, 1 deep;
    splat(word: i32) -> [i32; 4] = [word; 4];
    widen(cells: [i32; 4]) = cells;
    add_product(sums: [i32; 4], left, right) = add(sums, lanewise(left, right, Number::times));
    add = add;
}

kernel! {
    I64: 2 vectors of 1 lanes, 1 deep;
    splat(word: i64) -> [i64; 1] = [word; 1];
    widen(cells: [i64; 1]) = cells;
    add_product(sums: [i64; 1], left, right) = add(sums, lanewise(left, right, Number::times));
    add = add;
}

kernel! {
    BYTES: 2 vectors of 4 lanes, 2 deep;
    splat(word: [i16; 2]) -> [[i16; 2]; 4] = [word; 4];
    widen(cells: [[i8; 2]; 4]) = cells.map(|[first, second]| [first.into(), second.into()]);
    add_product(sums: [i32; 4], left, right) = add(sums, std::array::from_fn(|lane| dot(left[lane], right[lane])));
    add = add;
}

#[inline(always)]
fn dot(left: [i16; 2], right: [i16; 2]) -> i32 {
    let product = |at: usize| i32::from(left[at]).wrapping_mul(right[at].into());
    product(0).wrapping_add(product(1))
}
