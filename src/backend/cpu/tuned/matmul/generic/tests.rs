//! The F64, integer and 8-bit microkernels on every instruction set, against plain loops.

use std::num::Wrapping;

use super::bytes::{ByteMethod, Dequantization};
use super::*;
use crate::backend::cpu::tuned::matmul::sums::Sums;
use crate::backend::cpu::tuned::matmul::{self, Activation, Epilogue, Operands};
use crate::backend::cpu::tuned::testing::{Order, noise, on_every_engine};

const BATCHES: usize = 2;
/// Sizes m, k and n on each side of the edge of a tile, a panel and a block, and those that GEMV takes.
const SIZES: [[usize; 3]; 12] = [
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
    [70, 2101, 3],
];
const ORDERS: [[Order; 2]; 4] = [
    [Order::Rows, Order::Rows],
    [Order::Columns, Order::Columns],
    [Order::Scattered, Order::Scattered],
    [Order::Rows, Order::Broadcast],
];

/// A random matrix of any element type, in a buffer with gaps.
struct Padded<T> {
    values: Vec<T>,
    origin: isize,
    strides: [isize; 3],
}

impl<T: Copy> Padded<T> {
    fn new([rows, columns]: [usize; 2], order: Order, seed: u64, convert: fn(f32) -> T) -> Self {
        let (height, width) = (rows as isize, columns as isize);
        let (row_stride, column_stride) = match order {
            Order::Rows => (width + 3, 1),
            Order::Columns => (1, height + 1),
            Order::Scattered => (-2 * width - 1, -2),
            Order::Broadcast => (0, 1),
        };
        let reach = (height - 1) * row_stride + (width - 1) * column_stride;
        let values = noise(BATCHES * (reach.unsigned_abs() + 1), seed).into_iter().map(convert).collect();
        Self { values, origin: -reach.min(0), strides: [reach.abs() + 1, row_stride, column_stride] }
    }

    fn get(&self, batch: usize, row: usize, column: usize) -> T {
        let offsets = [batch, row, column].into_iter().zip(self.strides).map(|(at, step)| at as isize * step);
        self.values[(self.origin + offsets.sum::<isize>()) as usize]
    }

    fn matrix(&self, batch: usize, dtype: DType) -> Matrix {
        let start = self.values.as_ptr().wrapping_offset(self.origin + batch as isize * self.strides[0]).cast();
        Matrix { start, dtype, row_stride: self.strides[1], column_stride: self.strides[2] }
    }
}

/// Each element of the results: its batch, row and column.
fn elements(rows: usize, columns: usize) -> impl Iterator<Item = [usize; 3]> {
    (0..BATCHES * rows * columns).map(move |at| [at / columns / rows, at / columns % rows, at % columns])
}

fn check_plain<T: Sums + Default + PartialOrd + bytemuck::Pod + Sync + std::fmt::Debug>(
    dtype: DType,
    convert: fn(f32) -> T,
    agrees: fn(T, T) -> bool,
) {
    for (case, ([rows, k, columns], orders)) in
        SIZES.into_iter().flat_map(|sizes| ORDERS.map(|orders| (sizes, orders))).enumerate()
    {
        let (a, b) = (Padded::new([rows, k], orders[0], 1, convert), Padded::new([k, columns], orders[1], 2, convert));
        let bias = Padded::new([rows, columns], Order::Broadcast, 3, convert);
        let residual = Padded::new([rows, columns], orders[0], 4, convert);
        let (relu, activates_last) = (case % 3 == 0, case % 5 < 2);
        let expected = elements(rows, columns).map(|[batch, row, column]| {
            let terms = (0..k).map(|inner| a.get(batch, row, inner) * b.get(batch, inner, column));
            let (sum, added) = (terms.fold(bias.get(0, row, column), T::add), residual.get(batch, row, column));
            let activate = |x: T| if relu && x < T::default() { T::default() } else { x };
            if activates_last { activate(sum + added) } else { activate(sum) + added }
        });
        let expected: Vec<T> = expected.collect();
        let compute = |engine: Engine| {
            let mut results = vec![convert(0.5); expected.len()];
            let output = Matrix::row_major(results.as_mut_ptr(), dtype, columns);
            let operands = |batch| Operands {
                left: a.matrix(batch, dtype),
                right: b.matrix(batch, dtype),
                epilogue: Epilogue {
                    bias: Some(bias.matrix(0, dtype)),
                    activation: relu.then_some(Activation::Relu),
                    residual: Some(residual.matrix(batch, dtype)),
                    activates_last,
                },
                output: output.at(batch * rows, 0),
            };
            let product = Product { op: "matmul", batches: BATCHES, m: rows, n: columns, k, operands: &operands };
            // SAFETY: the matrices were made with these sizes.
            unsafe { matmul::multiply(engine, &product) }.unwrap();
            bytemuck::cast_slice(&results).to_vec()
        };
        on_every_engine(compute, |isa, words| {
            let results =
                bytemuck::cast_slice::<f32, u8>(words).chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned);
            for (at, (actual, &expected)) in results.zip(&expected).enumerate() {
                let name = (rows, k, columns, orders);
                assert!(agrees(actual, expected), "{isa:?}, {name:?}: element {at} is {actual:?}, not {expected:?}");
            }
        });
    }
}

#[test]
fn f64_products_are_right() {
    check_plain(DType::F64, |x| f64::from(x) / 3.0, |actual, expected| (actual - expected).abs() < 1e-13);
}

#[test]
fn integer_products_wrap() {
    check_plain(DType::I32, |x| Wrapping((x * 2e9) as i32), |actual, expected| actual == expected);
    check_plain(DType::I64, |x| Wrapping((x * 9e18) as i64 | 1), |actual, expected| actual == expected);
}

#[test]
fn byte_products_are_exact_for_each_sign_and_zero_point() {
    // Most are at the ends of both ranges, where a saturating instruction would go wrong.
    let convert =
        |x: f32| if x < -0.6 { (x * 1e4) as i32 as u8 } else { [0, 127, 128, 255][(x.abs() * 3.99) as usize] };
    let cases = SIZES.into_iter().flat_map(|sizes| ORDERS.map(|orders| (sizes, orders)));
    for (case, ([rows, k, columns], orders)) in cases.enumerate() {
        // Coprime with the count of orders, so that each meets every choice.
        let choice = case + case / 4;
        let [is_signed, has_zeros] = [0, 2].map(|bit| [choice >> bit & 1 == 1, choice >> bit & 2 == 2]);
        let values = [Padded::new([rows, k], orders[0], 1, convert), Padded::new([k, columns], orders[1], 2, convert)];
        let zeros = [Padded::new([rows, 1], Order::Rows, 3, convert), Padded::new([1, columns], orders[0], 4, convert)];
        let (scales, is_packed) = (Padded::new([1, columns], orders[0], 5, |x| x), case % 3 == 0);
        let batch_of = |side: usize, batch: usize| if side == 1 && is_packed { 0 } else { batch };
        let factor = |side: usize, batch: usize, row: usize, column: usize| {
            let number = |byte: u8| if is_signed[side] { i32::from(byte as i8) } else { i32::from(byte) };
            let zero = zeros[side].get(batch, row * (1 - side), column * side);
            number(values[side].get(batch_of(side, batch), row, column))
                - if has_zeros[side] { number(zero) } else { 0 }
        };
        let is_scaled = case % 5 < 2;
        let expected = elements(rows, columns).map(|[batch, row, column]| {
            let sum: i32 = (0..k).map(|inner| factor(0, batch, row, inner) * factor(1, batch, inner, column)).sum();
            if is_scaled { (sum as f32 * scales.get(0, 0, column)).to_bits() } else { sum as u32 }
        });
        let expected: Vec<u32> = expected.collect();
        let compute = |engine: Engine, method: ByteMethod| {
            let mut results = vec![7_i32; expected.len()];
            let output =
                Matrix::row_major(results.as_mut_ptr(), if is_scaled { DType::F32 } else { DType::I32 }, columns);
            let dtypes = is_signed.map(|is_signed| if is_signed { DType::I8 } else { DType::U8 });
            let operands = |batch| {
                let [left, right] = [0, 1].map(|side| values[side].matrix(batch_of(side, batch), dtypes[side]));
                Operands { left, right, epilogue: Epilogue::default(), output: output.at(batch * rows, 0) }
            };
            let dequantization = |batch| Dequantization {
                zero_points: [0, 1].map(|side| has_zeros[side].then(|| zeros[side].matrix(batch, dtypes[side]))),
                scales: is_scaled.then(|| scales.matrix(0, DType::F32)),
            };
            let product = Product { op: "matmul", batches: BATCHES, m: rows, n: columns, k, operands: &operands };
            let mut memory = vec![9_u8; method.panels(&product).bytes()];
            let panels = method.panels(&product).at(memory.as_mut_ptr());
            // SAFETY: the matrices and the panels were made with these sizes.
            unsafe {
                ByteMethod::pack(engine, &product, panels).unwrap();
                method.multiply(engine, &product, is_packed.then_some(panels), &dequantization).unwrap();
            }
            bytemuck::cast_slice::<i32, f32>(&results).to_vec()
        };
        on_every_engine(
            |engine| ByteMethod::available(engine.isa).flat_map(|method| compute(engine, method)).collect(),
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
