//! The F64, integer and 8-bit microkernels on every instruction set, against plain loops.

use std::num::Wrapping;

use super::bytes::{ByteMethod, Dequantization};
use super::*;
use crate::backend::cpu::tuned::matmul::sums::Sums;
use crate::backend::cpu::tuned::matmul::{self, Activation, Epilogue, Operands};
use crate::backend::cpu::tuned::testing::{Order, Padded, noise, on_every_engine, positions};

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

/// Random matrices of any element type, whose gaps are random too.
fn random<T: Copy>([rows, columns]: [usize; 2], order: Order, seed: u64, convert: fn(f32) -> T) -> Padded<T> {
    Padded::new([BATCHES, rows, columns], order, 0, |len| noise(len, seed).into_iter().map(convert).collect())
}

fn check_plain<T: Sums + Default + PartialOrd + bytemuck::Pod + Sync + std::fmt::Debug>(
    dtype: DType,
    convert: fn(f32) -> T,
    agrees: fn(T, T) -> bool,
) {
    let cases = SIZES.into_iter().flat_map(|sizes| ORDERS.map(|orders| (sizes, orders)));
    for (case, ([rows, k, columns], orders)) in cases.enumerate() {
        let (a, b) = (random([rows, k], orders[0], 1, convert), random([k, columns], orders[1], 2, convert));
        let bias = random([rows, columns], Order::Broadcast, 3, convert);
        let residual = random([rows, columns], orders[0], 4, convert);
        let (relu, activates_last) = (case % 3 == 0, case % 5 < 2);
        let expected = positions([BATCHES, rows, columns]).map(|[batch, row, column]| {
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
        let values = [random([rows, k], orders[0], 1, convert), random([k, columns], orders[1], 2, convert)];
        let zeros = [random([rows, 1], Order::Rows, 3, convert), random([1, columns], orders[0], 4, convert)];
        let (scales, is_packed) = (random([1, columns], orders[0], 5, |x| x), case % 3 == 0);
        let batch_of = |side: usize, batch: usize| if side == 1 && is_packed { 0 } else { batch };
        let factor = |side: usize, batch: usize, row: usize, column: usize| {
            let number = |byte: u8| if is_signed[side] { i32::from(byte as i8) } else { i32::from(byte) };
            let zero = zeros[side].get(batch, row * (1 - side), column * side);
            number(values[side].get(batch_of(side, batch), row, column))
                - if has_zeros[side] { number(zero) } else { 0 }
        };
        let is_scaled = case % 5 < 2;
        let expected = positions([BATCHES, rows, columns]).map(|[batch, row, column]| {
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
