//! The pointwise, depthwise and packed paths on every instruction set, against sums in f64.

use super::*;
use crate::DType;
use crate::backend::cpu::tuned::conv::tests::{Window, axis_of};
use crate::backend::cpu::tuned::matmul::{Activation, Epilogue};
use crate::backend::cpu::tuned::matrix::Target;
use crate::backend::cpu::tuned::testing::{Order, TestMatrices, check_on_every_engine};

const GROUPS: usize = 3;

fn check(channels: usize, filters: usize, windows: [Window; 2], order: Order) {
    let [height, width] = windows.map(|window| window[0]);
    let images = TestMatrices::new([GROUPS * channels, height, width], order, DType::F32, 1);
    let [channel_stride, strides @ ..] = images.values.strides;
    let axes @ [y, x] = [0, 1].map(|axis| axis_of(windows[axis], false, strides[axis]));
    let (taps, pixels) = (y.taps * x.taps, y.output * x.output);
    let weights = TestMatrices::new([GROUPS, filters, channels * taps], order, DType::F32, 2);
    let bias = TestMatrices::new([GROUPS, pixels, filters], Order::Broadcast, DType::F32, 3);

    let expected = |at: usize| {
        let (group, filter, pixel) = (at / pixels / filters, at / pixels % filters, at % pixels);
        let term = |k: usize| {
            let row = (pixel / x.output * y.stride + k % taps / x.taps * y.dilation).wrapping_sub(y.padding);
            let column = (pixel % x.output * x.stride + k % x.taps * x.dilation).wrapping_sub(x.padding);
            let is_inside = row < height && column < width;
            is_inside.then(|| weights.get(group, filter, k) * images.get(group * channels + k / taps, row, column))
        };
        ((0..channels * taps).filter_map(term).sum::<f64>() + bias.get(group, 0, filter)).max(0.0)
    };
    let tolerance = 2e-6 * ((channels * taps) as f64).sqrt();
    let expected: Vec<_> = (0..GROUPS * filters * pixels).map(|at| (expected(at), tolerance)).collect();
    let compute = |engine: Engine| {
        let mut values = vec![7.0; expected.len()];
        let output = Target::new(values.as_mut_ptr(), pixels);
        let operands = |group| Operands {
            left: weights.matrix(group),
            right: Matrix { row_stride: channel_stride, ..images.matrix(group * channels) },
            epilogue: Epilogue {
                bias: Some(bias.matrix(group).transposed()),
                activation: Some(Activation::Relu),
                ..Epilogue::default()
            },
            output: output.at(group * filters, 0).matrix(),
        };
        let product =
            Product { op: "conv2d", batches: GROUPS, m: filters, n: pixels, k: channels * taps, operands: &operands };
        // SAFETY: the matrices were made with these sizes.
        unsafe { convolve(engine, &product, axes) }.unwrap();
        values
    };
    check_on_every_engine((channels, filters, windows, order), &expected, compute);
}

const WINDOWS: [Window; 10] = [
    [1, 1, 1, 1, 0, 0],
    [19, 1, 1, 1, 0, 0],
    [9, 1, 2, 1, 0, 0],
    [5, 1, 1, 1, 0, 2],
    [7, 3, 1, 1, 1, 1],
    [70, 3, 2, 1, 1, 1],
    [20, 7, 2, 1, 3, 3],
    [23, 2, 3, 4, 5, 0],
    [2, 9, 1, 1, 8, 3],
    [3, 2, 2, 2, 9, 9],
];

#[test]
fn every_pair_of_windows_is_right() {
    for y in WINDOWS {
        for x in WINDOWS {
            for (channels, filters) in [(1, 2), (2, 7)] {
                check(channels, filters, [y, x], Order::Rows);
            }
        }
    }
}

#[test]
fn every_layout_is_right() {
    for order in [Order::Columns, Order::Scattered, Order::Broadcast] {
        for x in WINDOWS {
            for y in [WINDOWS[0], WINDOWS[4]] {
                check(1, 1, [y, x], order);
                check(3, 5, [y, x], order);
            }
        }
    }
}

#[test]
fn convolutions_of_many_blocks_are_right() {
    check(250, 7, [[9, 3, 1, 1, 1, 1]; 2], Order::Rows);
    check(8, 60, [[30, 3, 1, 1, 1, 1]; 2], Order::Rows);
    check(1, 1, [[150, 3, 1, 1, 1, 1]; 2], Order::Rows);
    check(2, 5, [[200, 19, 1, 1, 9, 9], [1, 1, 1, 1, 0, 0]], Order::Rows);
}
