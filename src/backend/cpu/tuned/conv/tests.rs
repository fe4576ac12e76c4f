//! The direct, depthwise and Winograd paths on every instruction set, against sums in f64.

use super::*;
use crate::DType;
use crate::backend::cpu::tuned::matmul::Activation;
use crate::backend::cpu::tuned::testing::{self, check_on_every_engine, nan_temporaries, noise};
use crate::layout::Layout;

/// An axis's size, taps, stride, dilation, and padding before and after.
pub(super) type Window = [usize; 6];

pub(super) const FLAT: Window = [1, 1, 1, 1, 0, 0];
const WINDOWS: [Window; 11] = [
    FLAT,
    [19, 1, 1, 1, 0, 0],
    [9, 1, 2, 1, 0, 0],
    [7, 3, 1, 1, 1, 1],
    [24, 3, 2, 1, 1, 1],
    [10, 7, 2, 1, 3, 3],
    [13, 2, 3, 4, 5, 0],
    [2, 9, 1, 1, 8, 3],
    [6, 4, 4, 2, 0, 1],
    [25, 3, 2, 2, 2, 2],
    [14, 3, 1, 2, 2, 2],
];

pub(super) fn axis_of(window: Window, transposed: bool, input_stride: isize) -> Axis {
    let [input, taps, stride, dilation, padding, after] = window;
    let reach = (taps - 1) * dilation + 1;
    let output = match transposed {
        true => ((input - 1) * stride + reach + after).saturating_sub(padding).max(1),
        false => (input + padding + after - reach) / stride + 1,
    };
    Axis { input, output, taps, stride, dilation, padding, input_stride }
}

pub(super) fn same(size: usize) -> Window {
    [size, 3, 1, 1, 1, 1]
}

#[derive(Clone, Copy, Debug)]
enum TestEpilogue {
    None,
    /// A bias, a residual and then ReLU, which kernels do in registers.
    Relu,
    /// A bias, GELU and then a residual, which they do not.
    Gelu,
}

pub(super) struct Case {
    pub geometry: Geometry,
    epilogue: TestEpilogue,
    /// It is channels-first if `is_planar`, and otherwise channels-last.
    pub input: Vec<f32>,
    is_planar: bool,
    /// `[groups × filters, channels, taps..]`.
    pub weight: Vec<f32>,
    bias: Vec<f32>,
    residual: Vec<f32>,
}

impl Case {
    pub fn new(
        [groups, channels, filters]: [usize; 3],
        windows: [Window; 3],
        transposed: bool,
        variety: usize,
    ) -> Self {
        let (images, is_planar) = (2, variety.is_multiple_of(2));
        let mut input_stride = if is_planar { 1 } else { groups * channels };
        let mut axes = [Axis::SINGLE; 3];
        for (axis, window) in axes.iter_mut().zip(windows).rev() {
            *axis = axis_of(window, transposed, input_stride as isize);
            input_stride *= axis.input;
        }
        let geometry = Geometry { images, groups, channels, filters, axes, transposed };
        let volume = |size: fn(&Axis) -> usize| axes.iter().map(size).product::<usize>();
        Self {
            geometry,
            epilogue: [TestEpilogue::None, TestEpilogue::Relu, TestEpilogue::Gelu][variety % 3],
            input: noise(images * groups * channels * volume(|axis| axis.input), 1),
            is_planar,
            weight: noise(groups * filters * channels * volume(|axis| axis.taps), 2),
            bias: noise(groups * filters, 3),
            residual: noise(images * geometry.pixels() * groups * filters, 4),
        }
    }

    fn input_matrix(&self) -> Matrix {
        let Geometry { images, groups, channels, .. } = self.geometry;
        let image_len = self.input.len() / images;
        let column_stride = if self.is_planar { image_len / groups / channels } else { 1 } as isize;
        Matrix { row_stride: image_len as isize, column_stride, ..rows_of(&self.input, 0) }
    }

    /// The result at one element, and the sum of its terms' magnitudes.
    fn expected(&self, at: usize) -> (f64, f64) {
        let Geometry { groups, channels, filters, axes: axes @ [_, y, x], transposed, .. } = self.geometry;
        let (pixel, filter) = (at / (groups * filters), at % (groups * filters));
        let (image, pixel) = (pixel / self.geometry.pixels(), pixel % self.geometry.pixels());
        let place = [pixel / x.output / y.output, pixel / x.output % y.output, pixel % x.output];
        let (input, taps) = (self.input_matrix(), self.weight.len() / (groups * filters * channels));
        let (mut sum, mut magnitude) = (0.0, 0.0);
        for tap in 0..taps {
            let reach = [tap / x.taps / y.taps, tap / x.taps % y.taps, tap % x.taps];
            let offset = |at: usize| {
                let axis = axes[at];
                let source = match transposed {
                    false => (place[at] * axis.stride + reach[at] * axis.dilation).checked_sub(axis.padding)?,
                    true => {
                        let spread = (place[at] + axis.padding).checked_sub(reach[at] * axis.dilation)?;
                        spread.is_multiple_of(axis.stride).then_some(spread / axis.stride)?
                    }
                };
                (source < axis.input).then_some(source * axis.input_stride as usize)
            };
            // The padding of a plain convolution is zeros that are multiplied. A transposed one has no such terms.
            let offset = (0..3).map(offset).sum::<Option<usize>>();
            if transposed && offset.is_none() {
                continue;
            }
            for channel in 0..channels {
                let plane = (filter / filters * channels + channel) * input.column_stride as usize;
                let value = offset.map_or(0.0, |offset| self.input[image * input.row_stride as usize + plane + offset]);
                let term = f64::from(value) * f64::from(self.weight[(filter * channels + channel) * taps + tap]);
                (sum, magnitude) = (sum + term, magnitude + term.abs());
            }
        }
        let (biased, residual) = (sum + f64::from(self.bias[filter]), f64::from(self.residual[at]));
        match self.epilogue {
            TestEpilogue::None => (sum, magnitude),
            TestEpilogue::Relu => (if biased + residual < 0.0 { 0.0 } else { biased + residual }, magnitude + 2.0),
            TestEpilogue::Gelu => (testing::gelu(biased) + residual, magnitude + 2.0),
        }
    }

    fn compute(&self, engine: Engine) -> Vec<f32> {
        let geometry @ Geometry { groups, channels, filters, .. } = self.geometry;
        let (outputs, taps) = (groups * filters, self.weight.len() / (groups * filters * channels));
        let weight_groups = if geometry.is_depthwise() { 1 } else { groups };
        let dense = Layout::dense([weight_groups, outputs / weight_groups, channels, taps].into_iter().collect());
        let view = dense.select([0, 2, 3, 1]);
        let temporaries = &nan_temporaries();
        let weights = Panels::of(&view, engine, DType::F32).with_spare(spare_len(&view));
        let weights = weights.at(temporaries(weights.bytes()).unwrap());
        let (bias, residual) = (Some(rows_of(&self.bias, 0)), Some(rows_of(&self.residual, outputs)));
        let epilogue = match self.epilogue {
            TestEpilogue::None => Epilogue::default(),
            TestEpilogue::Relu => Epilogue { bias, residual, activation: Some(Activation::Relu), activates_last: true },
            TestEpilogue::Gelu => {
                Epilogue { bias, residual, activation: Some(Activation::Gelu), activates_last: false }
            }
        };
        let mut values = vec![7.0; self.residual.len() + 16];
        let (input, output) = (self.input_matrix(), Target::new(values.as_mut_ptr(), outputs));
        // SAFETY: everything was made with these sizes.
        unsafe {
            weights.pack(engine, "conv", (self.weight.as_ptr().cast(), DType::F32), &view).unwrap();
            Convolution { op: "conv", geometry, input, weights, epilogue, output, temporaries }
                .compute(engine)
                .unwrap();
        }
        assert_eq!(values.split_off(self.residual.len()), [7.0; 16]);
        values
    }

    /// Checks the results to the tolerance that the docs give every convolution of ordinary data.
    fn check(&self) {
        self.check_within(8.0, "");
    }

    /// `tolerance` is in units of 2⁻²³ times the sum of the terms' magnitudes.
    pub fn check_within(&self, tolerance: f64, label: &str) {
        let within = |(value, magnitude): (f64, f64)| (value, tolerance * f64::from(f32::EPSILON) * magnitude);
        let expected: Vec<_> = (0..self.residual.len()).map(|at| within(self.expected(at))).collect();
        check_on_every_engine((label, self.geometry, self.epilogue), &expected, |engine| self.compute(engine));
    }
}

fn rows_of(values: &[f32], row_stride: usize) -> Matrix {
    Matrix::row_major(values.as_ptr(), DType::F32, row_stride)
}

#[test]
fn every_pair_of_windows_is_right_plain_depthwise_and_transposed() {
    for (variety, (y, x)) in WINDOWS.into_iter().flat_map(|y| WINDOWS.map(|x| (y, x))).enumerate() {
        Case::new([1, 3, 17], [FLAT, y, x], false, variety).check();
        Case::new([19, 1, 1], [FLAT, y, x], false, variety / 2).check();
        Case::new([2, 1 + variety % 2, 3], [FLAT, y, x], true, variety / 2).check();
    }
}

#[test]
fn three_axes_groups_and_many_blocks_are_right() {
    for variety in 0..6 {
        Case::new([3, 17, 5], [WINDOWS[2], WINDOWS[3], WINDOWS[8]], false, variety).check();
        Case::new([1, 2, 20], [WINDOWS[8], same(2), same(3)], true, variety).check();
        Case::new([1, 600, 70], [FLAT, [3, 2, 1, 1, 0, 0], [5, 2, 2, 1, 1, 0]], false, variety).check();
        Case::new([1, 1, 16], [FLAT, [9, 70, 1, 1, 35, 30], [3, 2, 1, 1, 0, 0]], false, variety).check();
        Case::new([1, 18, 130], [FLAT, FLAT, [600, 1, 1, 1, 0, 0]], false, variety).check();
        Case::new([150, 1, 1], [FLAT, same(2), same(130)], false, variety).check();
    }
}

#[test]
fn winograd_tiles_are_right_at_every_edge() {
    let windows =
        [[same(8), same(12)], [same(7), same(7)], [[13, 3, 1, 1, 0, 0], [9, 3, 1, 1, 2, 3]], [same(30), same(17)]];
    for (variety, [y, x]) in windows.into_iter().cycle().take(6).enumerate() {
        let [channels, filters] = [[32, 64], [140, 70], [45, 37], [29, 33], [64, 130], [270, 64]][variety];
        let case = Case::new([1, channels, filters], [FLAT, y, x], false, variety);
        assert!(winograd::suits(&case.geometry), "{:?}", case.geometry);
        case.check();
    }
}

#[test]
fn winograd_spreads_no_outlier_infinity_or_nan_beyond_its_windows_and_keeps_zeros() {
    let plain = || Case::new([1, 32, 48], [FLAT, same(16), same(12)], false, 3);
    assert!(winograd::suits(&plain().geometry));
    for (at, value) in [1e12, f32::MAX / 8.0, f32::INFINITY, f32::NAN].into_iter().enumerate() {
        let mut case = plain();
        case.input[(5 * 12 + 4 + at) * 32 + 7] = value;
        case.input[((16 + 15) * 12 + 9) * 32] = value;
        case.check();
    }
    let mut case = plain();
    case.input[..6 * 12 * 32].fill(0.0);
    case.input[25 * 12 * 32..].iter_mut().for_each(|value| *value *= 1000.0);
    case.check();
    for tap in [0, 4] {
        let mut case = plain();
        case.weight[5 * 9 + tap] = f32::INFINITY;
        case.check();
    }
}

#[test]
fn an_infinite_weight_meets_the_padding_only_in_a_plain_convolution() {
    for (variety, (y, x)) in WINDOWS.into_iter().zip(WINDOWS.into_iter().cycle().skip(3)).enumerate() {
        for (sizes, z, transposed) in
            [([1, 3, 17], FLAT, false), ([19, 1, 1], FLAT, false), ([2, 2, 3], FLAT, true), ([1, 1, 2], same(3), true)]
        {
            // GELU is left out, as its reference is not defined at an infinity.
            let mut case = Case::new(sizes, [z, y, x], transposed, [0, 1, 3, 4][variety % 4]);
            let last = case.weight.len() - 1;
            (case.weight[0], case.weight[last]) = (f32::INFINITY, f32::NEG_INFINITY);
            case.check();
        }
    }
}
