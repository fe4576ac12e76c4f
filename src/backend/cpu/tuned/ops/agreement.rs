//! Tests that the memory-bound kernels give their shaders' answers with every instruction set, at sizes that cross
//! their block boundaries.

use std::sync::LazyLock;

use ndarray::s;

use super::super::testing::noise;
use super::*;
use crate::DType::{self, BF16, F16, F32, F64, I8, I32, I64, U8, U32};
use crate::backend::cpu::{Cpu, Mode};
use crate::op::{Pooling, WindowAxis};
use crate::tests::DTYPES;
use crate::{Device, ErrorKind, PadMode, Resize, Tensor};

/// An instruction set, with a device of one thread and a device of three.
type Tuned = (Isa, [Device; 2]);

/// A device that runs only shaders, and the tuned devices of each instruction set.
static DEVICES: LazyLock<(Device, Vec<Tuned>)> = LazyLock::new(|| {
    let open = |isa, threads, mode| Device::with_backend(Box::new(Cpu::new(threads, mode).with_isa(isa)));
    let pool = Threads::with_count(3).unwrap();
    let tuned = |isa| (isa, [Threads::Caller, pool.clone()].map(|threads| open(isa, threads, Mode::Tuned)));
    (open(Isa::best(), Threads::Caller, Mode::Untuned), Isa::available().map(tuned).collect())
});

/// Asserts that `op` of `x` is the shader's result, within `tolerance` times the larger of that result's size and 1.
#[track_caller]
fn agrees(x: &Tensor, tolerance: f64, op: impl Fn(&Tensor) -> Result<Tensor>) {
    let values = |result: &Tensor| Vec::from_iter(result.to_scalars().unwrap().map(|value| value.to_f64()));
    let expected = op(x).unwrap();
    let (wanted, case) = (values(&expected), format!("{} {:?} to {:?}", x.dtype(), x.shape(), expected.shape()));
    for (isa, devices) in &DEVICES.1 {
        let [alone, shared] = devices.each_ref().map(|device| op(&x.to_device(device).unwrap()).unwrap());
        assert_eq!((alone.shape(), alone.dtype()), (expected.shape(), expected.dtype()));
        for (at, (actual, &wanted)) in values(&alone).into_iter().zip(&wanted).enumerate() {
            let is_close = wanted.is_finite() && (actual - wanted).abs() <= tolerance * wanted.abs().max(1.0);
            let is_right = is_close || actual == wanted || actual.is_nan() && wanted.is_nan();
            assert!(is_right, "{isa:?}, {case}: element {at} is {actual}, not {wanted}");
        }
        assert!(alone.to_bytes().unwrap() == shared.to_bytes().unwrap(), "{isa:?}, {case}: the threads changed it");
        assert_eq!(devices[0].stats().compilations, 0, "{isa:?}, {case}: a shader ran");
    }
}

/// Whole numbers below `limit` in size, so that sums are exact and ties are common. Each of `spikes` replaces three.
fn whole_numbers(shape: &[usize], dtype: DType, limit: f32, spikes: &[f32]) -> Tensor {
    let mut values = Vec::from_iter(noise(shape.iter().product(), 1).into_iter().map(|x| (x * limit).trunc()));
    let len = values.len();
    for (index, &spike) in spikes.iter().cycle().take(3 * spikes.len()).enumerate() {
        values[(index + 1) * 7919 % len] = spike;
    }
    Tensor::from_vec(values, shape, &DEVICES.0).unwrap().cast(dtype).unwrap().eval().unwrap()
}

const SPIKES: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

/// Shapes, each with an axis to work along. The lines are long and short, few and many, contiguous and strided.
#[rustfmt::skip]
const LINES: [(&[usize], isize); 12] = [
    (&[1], 0), (&[37, 100], 1), (&[100, 37], 0), (&[700, 3], 1), (&[9001, 3], 0), (&[3, 1100], 0), (&[2, 9001], 1),
    (&[600, 70], 0), (&[5, 67, 19], 1), (&[300, 2, 2], 1), (&[50, 17], 1), (&[66_000], 0),
];

#[test]
fn copies_keep_every_element_between_any_views() {
    type Copy = fn(&Tensor) -> Result<Tensor>;
    let copies: [Copy; 7] = [
        |x| x.transpose(1, 2)?.contiguous(),
        |x| x.transpose(0, 1)?.contiguous(),
        |x| x.permute([2, 0, 1])?.flip(1)?.contiguous(),
        |x| x.flip(2)?.contiguous(),
        |x| x.slice(s![.., .., ..;2])?.contiguous(),
        |x| Tensor::concat(&[x, &x.narrow(2, 1, 1)?.broadcast_to(x.shape())?], 2),
        |x| x.transpose(1, 2)?.pad(&[(0, 0), (1, 0), (2, 1)], PadMode::Edge),
    ];
    let shapes = [[2, 3, 700], [2, 700, 3], [1, 2, 99], [1, 99, 4], [3, 7, 5], [2, 67, 33], [1, 11, 130], [1, 16, 17]];
    for dtype in [U8, F16, F32, I64] {
        for shape in shapes.into_iter().chain((dtype == F32).then_some([1, 515, 530])) {
            let x = whole_numbers(&shape, dtype, 2000.0, &[]);
            copies.iter().take(if x.len() > 100_000 { 1 } else { 7 }).for_each(|copy| agrees(&x, 0.0, copy));
        }
    }
}

#[test]
fn casts_round_as_the_shaders_do() {
    let ties = (0..2000).map(|step| (1.0 + f64::from(step) / 2048.0) * (1.0 + f64::from(step % 3 - 1) * 1e-12));
    let sizes = noise(1000, 2).into_iter().map(|x| f64::from(x) * 10_f64.powi((x * 1e4) as i32 % 9));
    let special = [f64::NAN, f64::INFINITY, -1e300, 1e-300, 65_519.99, 65_520.0, -0.0, 3.4e38, 2.99e-8];
    let exact = Tensor::from_vec(ties.chain(sizes).chain(special).collect(), [3, 1003], &DEVICES.0).unwrap();
    for (from, to) in DTYPES.into_iter().flat_map(|from| DTYPES.map(|to| (from, to))) {
        if from != to && super::super::block::can_move(from, to) {
            let x = exact.cast(from).unwrap().eval().unwrap();
            agrees(&x, 0.0, |x| x.cast(to));
            agrees(&x, 0.0, |x| Tensor::stack(&[x.transpose(0, 1)?.cast(to)?], 0));
        }
    }
}

#[test]
fn reductions_find_the_same_values_and_positions() {
    for (index, (shape, axis)) in LINES.into_iter().enumerate() {
        for dtype in [F32, [F16, I32, F64, U8, BF16, I64][index % 6]] {
            let plain = whole_numbers(shape, dtype, 100.0, &[]);
            for x in [plain.clone(), whole_numbers(shape, dtype, 2.0, &SPIKES)] {
                agrees(&x, 0.0, |x| x.sum(axis));
                agrees(&x, 0.0, |x| x.min(axis));
                agrees(&x, 0.0, |x| x.max(axis));
                agrees(&x, 0.0, |x| x.argmin(axis));
                agrees(&x, 0.0, |x| x.flip(axis)?.argmax(axis));
                agrees(&x, 0.0, |x| x.any(axis));
                agrees(&x, 0.0, |x| x.all(axis));
                agrees(&x, 0.0, |x| x.cumsum(axis));
                if matches!(dtype, F32 | F64) {
                    agrees(&x, 2e-6, |x| x.var(axis, 1));
                    agrees(&x, 1e-6, |x| x.logsumexp(axis));
                }
            }
            let signs = plain.eq(0).and_then(|is_zero| is_zero.where_cond(1, plain.sign()?)).unwrap();
            agrees(&signs, 0.0, |x| x.prod(axis));
        }
    }
}

#[test]
fn reductions_over_several_axes_meet_every_element_once() {
    for shape in [[3, 40, 5, 33], [70, 2, 300, 3]] {
        let x = whole_numbers(&shape, F32, 100.0, &[]);
        for axes in [&[0, 2][..], &[1, 3], &[0, 2, 3], &[0, 1, 2, 3]] {
            agrees(&x, 0.0, |x| x.sum(axes));
            agrees(&x, 1e-6, |x| x.slice(s![.., ..;-1, 1.., 1..])?.mean(axes));
            agrees(&x, 2e-6, |x| x.permute([0, 3, 1, 2])?.var(axes, 0));
        }
    }
}

/// Asserts that the first result of `op` on a line is within the 16 × 2⁻²³ that sums and softmax promise.
#[track_caller]
fn is_within_tolerance(line: &[f32], expected: f64, op: impl Fn(&Tensor) -> Result<Tensor>) {
    for (isa, [device, _]) in &DEVICES.1 {
        let x = Tensor::from_slice(line, [1, line.len()], device).unwrap();
        let actual = f64::from(op(&x).unwrap().to_vec::<f32>().unwrap()[0]);
        let error = (actual / expected - 1.0).abs() / f64::from(f32::EPSILON);
        assert!(error <= 16.0, "{isa:?}, {} elements: {actual} is {error} × 2⁻²³ from {expected}", line.len());
    }
}

#[test]
fn a_sum_keeps_the_small_terms_after_a_large_one() {
    // At one of these lengths, each round and then each block of 16 rounds comes to half an ulp of the first term.
    for len in [1_usize << 13, 1 << 14, 1 << 15] {
        let mut line = vec![0.5_f32.powi(30); len];
        line[..len / 32].fill(0.5_f32.powi(26));
        line[0] = 1.0;
        is_within_tolerance(&line, line.iter().copied().map(f64::from).sum::<f64>(), |x| x.sum(1));
    }
}

#[test]
fn a_softmax_counts_a_long_tail_of_unlikely_classes() {
    // 64 of these weigh just under half an ulp of the first.
    let unlikely = -20.8_f32;
    for len in [16_000_usize, 32_000, 65_000] {
        let mut line = vec![unlikely; len];
        line[0] = 0.0;
        let total = 1.0 + (len - 1) as f64 * f64::from(unlikely).exp();
        is_within_tolerance(&line, total.recip(), |x| x.softmax(1));
    }
}

#[test]
fn halves_and_strided_lines_are_normalised() {
    for (shape, axis) in &LINES[..11] {
        for (dtype, tolerance) in [(F32, 1e-5), (F16, 1e-3), (BF16, 8e-3)] {
            let x = whole_numbers(shape, dtype, 5.0, &[]);
            agrees(&x, tolerance, |x| x.softmax(*axis));
            agrees(&x, tolerance, |x| x.transpose(0, -1)?.log_softmax(-1 - axis));
            agrees(&x, tolerance, |x| {
                let rows = x.transpose(*axis, -1)?;
                let weight = (1..x.rank()).try_fold(rows.clone(), |rest, _| rest.narrow(0, 0, 1)?.squeeze(0))?;
                rows.layer_norm(&weight, Some(&weight.flip(0)?), 1e-5)
            });
        }
    }
}

/// An image of `[batch, channels, height, width]` as it is, and with its channels last in memory.
const IMAGES: [fn(&Tensor) -> Result<Tensor>; 2] =
    [|x| Ok(x.clone()), |x| x.permute([0, 2, 3, 1])?.contiguous()?.permute([0, 3, 1, 2])];

#[test]
fn pools_fold_the_same_windows_in_both_layouts() {
    let windows = [(3, 2, 1, [1, 1]), (2, 2, 1, [0, 0]), (3, 1, 2, [2, 1]), (5, 3, 1, [2, 2]), (7, 7, 1, [0, 0])];
    let shapes = [([2, 3, 7, 7], F32), ([1, 83, 9, 20], F32), ([1, 2, 130, 135], F32), ([1, 21, 11, 40], F16)];
    for (shape, dtype) in shapes.into_iter().chain([([1, 530, 7, 37], BF16)]) {
        let x = whole_numbers(&shape, dtype, 100.0, &SPIKES);
        for (index, (kernel, stride, dilation, padding)) in windows.into_iter().enumerate() {
            let window_axes = [WindowAxis { kernel, stride, dilation, padding }; 2];
            for pooling in [Pooling::Max, Pooling::Average { count_padding: index % 2 == 0 }] {
                for image in IMAGES {
                    agrees(&x, 0.0, |x| image(x)?.pool("pool", window_axes, pooling, index % 3 == 1));
                }
            }
        }
    }
}

#[test]
fn resizing_weighs_the_same_taps_in_both_layouts() {
    for (shape, size) in [([2, 3, 20, 30], [45, 17]), ([1, 20, 9, 150], [4, 3]), ([1, 1, 40, 700], [41, 1500])] {
        let x = whole_numbers(&shape, F32, 2.0, &[]);
        for filter in [Resize::nearest(), Resize::bilinear(), Resize::bicubic().antialias(true)] {
            IMAGES.into_iter().for_each(|image| agrees(&x, 2e-6, |x| image(x)?.resize(size, filter)));
        }
    }
}

#[test]
fn gathers_pick_the_same_elements() {
    for (index, (shape, axis)) in LINES.into_iter().enumerate() {
        let x = whole_numbers(shape, [F32, U8, F16, I64][index % 4], 2000.0, &[]);
        let indices = |shape: &[usize], x: &Tensor| {
            let size = x.shape()[axis as usize] as f32;
            whole_numbers(shape, [I32, I64, U32][index % 3], size, &[-size]).to_device(x.device())
        };
        agrees(&x, 0.0, |x| x.index_select(axis, &indices(&[3, 25], x)?));
        agrees(&x, 0.0, |x| x.flip(-1)?.index_select(axis, &indices(&[2], x)?));
        agrees(&x, 0.0, |x| x.gather(axis, &indices(shape, x)?));
    }
}

#[test]
fn a_bad_index_that_the_host_has_not_seen_is_still_an_error() {
    let device = Device::with_backend(Box::new(Cpu::new(Threads::Caller, Mode::Tuned)));
    let x = Tensor::zeros([3, 40], F32, &device).unwrap();
    for bad in [3, -4, i64::MIN] {
        let indices = Tensor::from_slice(&[0, bad, 2], [3], &device).unwrap().add(0).unwrap();
        assert_eq!(x.index_select(0, &indices).unwrap_err().kind(), ErrorKind::Index);
    }
}

#[test]
fn sorting_breaks_ties_the_same_way() {
    for (index, (shape, axis)) in LINES[..11].iter().enumerate().filter(|(_, (shape, _))| shape[0] < 9000) {
        let x = whole_numbers(shape, [F32, I8, F16, F64, I64][index % 5], 100.0, &SPIKES);
        let k = shape[*axis as usize].min(5);
        agrees(&x, 0.0, |x| Ok(x.sort(*axis, index % 2 == 0)?.1));
        agrees(&x, 0.0, |x| Ok(x.topk(k, *axis)?.0));
        agrees(&x, 0.0, |x| Ok(x.topk(k, *axis)?.1));
    }
}
