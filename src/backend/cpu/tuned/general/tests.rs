//! Every kernel, against plain loops.

use super::super::matmul::Epilogue;
use super::super::matrix::Target;
use super::super::testing::{Order, noise, on_every_engine};
use super::bytes::{Method, Output, Side};
use super::plain::Number;
use super::*;

const BATCHES: usize = 2;
/// Rows, depth and columns: each side of a tile, a panel and a block, and the thin cases.
const SIZES: [[usize; 3]; 11] = [
    [1, 1, 1],
    [1, 300, 70],
    [3, 4200, 5],
    [40, 19, 1],
    [5, 7, 3],
    [6, 64, 64],
    [11, 33, 83],
    [9, 2101, 18],
    [270, 5, 9],
    [7, 6, 530],
    [50, 260, 100],
];
const ORDERS: [[Order; 2]; 4] = [
    [Order::Rows, Order::Rows],
    [Order::Columns, Order::Columns],
    [Order::Scattered, Order::Scattered],
    [Order::Rows, Order::Broadcast],
];

/// Random matrices with gaps.
struct Stored<T> {
    values: Vec<T>,
    origin: isize,
    steps: [isize; 3],
}

impl<T: Copy> Stored<T> {
    fn new([rows, columns]: [usize; 2], order: Order, seed: u64, convert: fn(f32) -> T) -> Self {
        let (height, width) = (rows as isize, columns as isize);
        let (row_step, column_step) = match order {
            Order::Rows => (width + 3, 1),
            Order::Columns => (1, height + 1),
            Order::Scattered => (-2 * width - 1, -2),
            Order::Broadcast => (0, 1),
        };
        let reach = (height - 1) * row_step + (width - 1) * column_step;
        let values = noise(BATCHES * (reach.unsigned_abs() + 1), seed).into_iter().map(convert).collect();
        Self { values, origin: -reach.min(0), steps: [reach.abs() + 1, row_step, column_step] }
    }

    fn get(&self, batch: usize, row: usize, column: usize) -> T {
        let offsets = [batch, row, column].into_iter().zip(self.steps).map(|(at, step)| at as isize * step);
        self.values[(self.origin + offsets.sum::<isize>()) as usize]
    }

    fn grid(&self, batch: usize) -> Grid<T> {
        let start = self.values.as_ptr().wrapping_offset(self.origin + batch as isize * self.steps[0]);
        Grid { start, row_step: self.steps[1], column_step: self.steps[2] }
    }
}

fn dense<T>(values: &mut [T], columns: usize) -> Grid<T> {
    Grid { start: values.as_mut_ptr(), row_step: columns as isize, column_step: 1 }
}

/// Each element of the results: its batch, row and column.
fn elements(rows: usize, columns: usize) -> impl Iterator<Item = [usize; 3]> {
    (0..BATCHES * rows * columns).map(move |at| [at / columns / rows, at / columns % rows, at % columns])
}

fn check_plain<T: Number + bytemuck::Pod + Sync + std::fmt::Debug>(convert: fn(f32) -> T, agrees: fn(T, T) -> bool) {
    for (case, ([rows, depth, columns], orders)) in
        SIZES.into_iter().flat_map(|sizes| ORDERS.map(|orders| (sizes, orders))).enumerate()
    {
        let (a, b) =
            (Stored::new([rows, depth], orders[0], 1, convert), Stored::new([depth, columns], orders[1], 2, convert));
        let bias = Stored::new([rows, columns], Order::Broadcast, 3, convert);
        let residual = Stored::new([rows, columns], orders[0], 4, convert);
        let relu = case % 3 == 0;
        let expected = elements(rows, columns).map(|[batch, row, column]| {
            let terms = (0..depth).map(|inner| a.get(batch, row, inner).times(b.get(batch, inner, column)));
            let sum = terms.fold(bias.get(0, row, column), T::plus);
            (if relu && sum < T::default() { T::default() } else { sum }).plus(residual.get(batch, row, column))
        });
        let expected: Vec<T> = expected.collect();
        let compute = |engine: Engine| {
            let mut results = vec![convert(0.5); expected.len()];
            let output = dense(&mut results, columns);
            let operands = |batch| plain::Operands {
                left: a.grid(batch),
                right: b.grid(batch),
                bias: Some(bias.grid(0)),
                relu,
                residual: Some(residual.grid(batch)),
                output: output.at(batch * rows, 0),
            };
            let sizes = Sizes { op: "matmul", batches: BATCHES, rows, columns, depth };
            // SAFETY: the matrices were made with these sizes.
            unsafe { plain::multiply(engine, sizes, &operands) }.unwrap();
            bytemuck::cast_slice(&results).to_vec()
        };
        on_every_engine(compute, |isa, words| {
            let results =
                bytemuck::cast_slice::<f32, u8>(words).chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned);
            for (at, (actual, &expected)) in results.zip(&expected).enumerate() {
                let name = (rows, depth, columns, orders);
                assert!(agrees(actual, expected), "{isa:?}, {name:?}: element {at} is {actual:?}, not {expected:?}");
            }
        });
    }
}

#[test]
fn f64_products_are_right() {
    check_plain(|x| f64::from(x) / 3.0, |actual, expected| (actual - expected).abs() < 1e-13);
}

#[test]
fn integer_products_wrap() {
    check_plain(|x| (x * 2e9) as i32, |actual, expected| actual == expected);
    check_plain(|x| (x * 9e18) as i64 | 1, |actual, expected| actual == expected);
}

#[test]
fn byte_products_are_exact_for_each_sign_and_zero_point() {
    // Most are at the ends of both ranges, where a saturating instruction would go wrong.
    let convert =
        |x: f32| if x < -0.6 { (x * 1e4) as i32 as u8 } else { [0, 127, 128, 255][(x.abs() * 3.99) as usize] };
    let cases = SIZES.into_iter().flat_map(|sizes| ORDERS.map(|orders| (sizes, orders)));
    for (case, ([rows, depth, columns], orders)) in cases.enumerate() {
        // Coprime with the count of orders, so that each meets every choice.
        let choice = case + case / 4;
        let [is_signed, has_zeros] = [0, 2].map(|bit| [choice >> bit & 1 == 1, choice >> bit & 2 == 2]);
        let values =
            [Stored::new([rows, depth], orders[0], 1, convert), Stored::new([depth, columns], orders[1], 2, convert)];
        let zeros = [Stored::new([rows, 1], Order::Rows, 3, convert), Stored::new([1, columns], orders[0], 4, convert)];
        let (scales, is_packed) = (Stored::new([1, columns], orders[0], 5, |x| x), case % 3 == 0);
        let batch_of = |side: usize, batch: usize| if side == 1 && is_packed { 0 } else { batch };
        let factor = |side: usize, batch: usize, row: usize, column: usize| {
            let number = |byte: u8| if is_signed[side] { i32::from(byte as i8) } else { i32::from(byte) };
            let zero = zeros[side].get(batch, row * (1 - side), column * side);
            number(values[side].get(batch_of(side, batch), row, column))
                - if has_zeros[side] { number(zero) } else { 0 }
        };
        let is_scaled = case % 5 < 2;
        let expected = elements(rows, columns).map(|[batch, row, column]| {
            let sum: i32 = (0..depth).map(|inner| factor(0, batch, row, inner) * factor(1, batch, inner, column)).sum();
            if is_scaled { (sum as f32 * scales.get(0, 0, column)).to_bits() } else { sum as u32 }
        });
        let expected: Vec<u32> = expected.collect();
        let compute = |engine: Engine, method: Method| {
            let mut results = vec![7_i32; expected.len()];
            let output = dense(&mut results, columns);
            let operands = |batch| {
                let [left, right] = [0, 1].map(|side| Side {
                    values: values[side].grid(batch_of(side, batch)),
                    zeros: has_zeros[side].then(|| zeros[side].grid(batch)),
                    is_signed: is_signed[side],
                });
                let output = output.at(batch * rows, 0);
                let target = Target::new(output.start.cast_mut().cast(), columns);
                let output = if is_scaled {
                    Output::Scaled(target, scales.grid(0), Epilogue::default())
                } else {
                    Output::Sums(output)
                };
                bytes::Operands { left, right, output }
            };
            let sizes = Sizes { op: "matmul", batches: BATCHES, rows, columns, depth };
            let mut packed = vec![9; method.kernel.packed_bytes(depth, columns)];
            // SAFETY: the matrices were made with these sizes.
            unsafe {
                method.pack(engine, sizes, operands(0).right, packed.as_mut_ptr()).unwrap();
                method.multiply(engine, sizes, is_packed.then_some(Packed(packed.as_ptr())), &operands).unwrap();
            }
            bytemuck::cast_slice::<i32, f32>(&results).to_vec()
        };
        on_every_engine(
            |engine| Method::available(engine.isa).flat_map(|method| compute(engine, method)).collect(),
            |isa, results| {
                for (method, results) in results.chunks(expected.len()).enumerate() {
                    assert!(
                        bytemuck::cast_slice::<f32, u32>(results) == expected,
                        "{isa:?}, method {method}: case {case}"
                    );
                }
            },
        );
    }
}
