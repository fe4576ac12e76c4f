//! Checks the variants of the memory-bound ops that access vectors: that each is taken, and that in checked mode it
//! gives the CPU's result, with F16 and BF16 converted both ways.

use ndarray::s;

use super::test_device::{Compiled, TestDevice};
use crate::DType::{self, BF16, F16, F32};
use crate::op::tuning::Tuning;
use crate::testing::check_close;
use crate::{Device, Result, Tensor};

struct Subject {
    changes: &'static str,
    hardware: bool,
}

const SUBJECTS: [Subject; 2] = [
    Subject { changes: "rows=subgroups,f16=on,groups=4", hardware: true },
    Subject { changes: "rows=barriers,share=2", hardware: false },
];

impl Subject {
    fn open(&self) -> (Device, Compiled) {
        let tuning = Tuning::PLAIN.with(self.changes).unwrap();
        TestDevice::checked()
            .limits(|limits| (limits.tuning, limits.exact_halves) = (tuning, self.hardware))
            .open_recording()
    }
}

/// Asserts that `work` compiles a shader with all of `marks`, and gives the CPU's result.
#[track_caller]
fn check(marks: &[&str], tolerance: f64, work: impl Fn(&Device) -> Result<Tensor>) {
    let wanted = work(&Device::cpu()).unwrap();
    for subject in SUBJECTS {
        let (device, compiled) = subject.open();
        let outcome = work(&device).and_then(|found| check_close(&found, &wanted, tolerance, tolerance));
        outcome.unwrap_or_else(|error| panic!("{marks:?} with {}: {error}", subject.changes));
        let has_marks = |text: &str| marks.iter().all(|mark| text.contains(mark));
        let is_taken = compiled.lock().unwrap().iter().any(|shader| has_marks(shader.source.text()));
        assert!(is_taken, "no shader has {marks:?} with {}", subject.changes);
    }
}

/// Small multiples of a quarter, which sum exactly in any order.
fn values(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let value = |at: usize| (at.wrapping_mul(2_654_435_761) % 1_000_003 % 23) as f32 / 4.0 - 2.75;
    Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape, &Device::cpu())?
        .cast(dtype)?
        .to_device(device)
}

#[test]
fn chains_take_vectors_with_every_spacing_of_operand() {
    for (dtype, entry) in
        [(F32, "fn each_vec4"), (F16, "fn each_vec8"), (BF16, "fn each_vec8"), (DType::I8, "fn each_vec8")]
    {
        check(&[entry, "fn load_pack_in6"], 0.0, |device| {
            let of = |shape: &[usize]| values(shape, dtype, device);
            let others = [
                of(&[24])?,
                of(&[7, 1, 1])?,
                of(&[7, 25, 25])?.narrow(2, 1, 24)?,
                of(&[24, 25])?.transpose(0, 1)?,
                of(&[7, 25, 24])?.flip(1)?,
                of(&[7, 25, 24])?.flip(2)?,
            ];
            let sum = others.iter().try_fold(of(&[7, 25, 24])?, |sum, other| sum.mul(3)?.add(other))?;
            let mut target = of(&[7, 26, 40])?;
            target.assign(s![.., 1.., 8..32], &sum)?;
            Ok(target)
        });
    }
}

#[test]
fn chains_take_vectors_of_mixed_dtypes_and_keep_nan() {
    let x = |dtype, device: &Device| values(&[520, 8], dtype, device);
    check(&["fn each_vec8", "fn sqrt_float"], 0.0, |device| x(F16, device)?.sqrt()?.mul(0.3));
    check(&["fn each_vec4", "fn sqrt_float"], 0.0, |device| x(F32, device)?.sqrt()?.cast(BF16));
    check(&["fn each_vec4"], 0.0, |device| x(BF16, device)?.cast(F32)?.lt(x(F32, device)?.flip(0)?));
    check(&["fn each_vec8"], 0.0, |device| x(DType::Bool, device)?.where_cond(x(F16, device)?.flip(0)?, 7));
    check(&["fn each_vec8"], 0.0, |device| x(F16, device)?.flip(0)?.contiguous());
}

#[test]
fn transposes_take_blocks_in_registers() {
    for dtype in [F32, F16] {
        check(&["fn transpose_blocks"], 0.0, |device| {
            values(&[2, 152, 32], dtype, device)?.slice(s![.., 8..;-1, 8..])?.transpose(1, 2)?.contiguous()
        });
        check(&["fn transpose_blocks"], 0.0, |device| values(&[16, 136], dtype, device)?.transpose(0, 1)?.contiguous());
    }
}

#[test]
fn softmax_and_norms_keep_a_row_that_fits_and_read_a_longer_one_again() {
    for (dtype, tolerance) in [(F32, 1e-5), (F16, 2e-3), (BF16, 2e-2)] {
        for (rows, len, kept) in [
            (3, 4, "STEPS = 1u"),
            (37, 100, "KEEPS_ROW = true"),
            (2, 3076, "STEPS = 4u"),
            (1, 16_392, "KEEPS_ROW = false"),
        ] {
            let x = |device: &Device| values(&[rows, len + 4], dtype, device)?.narrow(1, 4, len);
            let weight = |device: &Device| values(&[len], dtype, device);
            check(&["fn softmax_vec4", kept], tolerance, |device| x(device)?.softmax(1)?.mul(len as f64));
            check(&["fn normalize_vec4", kept], tolerance, |device| {
                x(device)?.layer_norm(&weight(device)?, Some(&weight(device)?), 0.1)
            });
        }
        // One row has a NaN, one an infinity, one has only minus infinity, and one has that beside numbers.
        let [nan, inf] = [f32::NAN, f32::INFINITY];
        let rows = [1.0, nan, 2.0, 3.0, 1.0, inf, 2.0, 3.0, -inf, -inf, -inf, -inf, -inf, 0.0, -200.0, 1.0];
        let x = |device: &Device| Tensor::from_slice(&rows, [4, 4], device)?.cast(dtype);
        check(&["fn softmax_vec4"], tolerance, |device| x(device)?.softmax(1));
        check(&["fn softmax_vec4"], tolerance, |device| x(device)?.log_softmax(1));
    }
}

#[test]
fn reductions_take_vectors_along_lines_and_across_them() {
    type Reduction = fn(&Tensor, isize) -> Result<Tensor>;
    let reductions: [Reduction; 5] = [
        |x, axis| x.sum(axis),
        |x, axis| x.sub(3)?.max(axis),
        |x, axis| x.add(3)?.min(axis),
        |x, axis| x.sign()?.sub(0.5)?.sign()?.prod(axis),
        |x, axis| x.all(axis),
    ];
    for (reduce, dtype) in reductions.into_iter().zip([F16, BF16, F32, F32, F16]) {
        for (shape, axis) in [([3, 1, 12], 2), ([1, 2, 33_004], 2), ([2, 3, 8], 1), ([1, 302, 68], 1)] {
            let mark = if axis == 1 { "ACROSS = true" } else { "ACROSS = false" };
            check(&["fn reduce_vec4", mark], 0.0, |device| reduce(&values(&shape, dtype, device)?, axis));
        }
    }
    check(&["ACROSS = true", "fn divided"], 1e-6, |device| {
        values(&[300, 72], F32, device)?.flip(0)?.narrow(1, 4, 64)?.mean(0)
    });
}

#[test]
fn a_small_layers_gemv_fills_a_gpu_in_one_launch() -> Result<()> {
    let tuning = Tuning::PLAIN.with("gemv=gemv-subgroups,part=512").unwrap();
    for [inputs, outputs] in [[576, 192], [576, 1536], [1536, 576]] {
        let (device, compiled) = TestDevice::idle().limits(|limits| limits.tuning = tuning).open_recording();
        let (x, weight) =
            (values(&[1, inputs], F32, &device)?, Tensor::zeros([outputs, inputs], BF16, &device)?.eval()?);
        let before = device.stats().launches;
        drop(x.linear(&weight, None)?);
        assert_eq!(device.stats().launches - before, 1);
        let text = compiled.lock().unwrap().last().unwrap().source.text().to_owned();
        assert!(text.contains("fn matmul_gemv") && text.contains("TEAM = 256u"), "{inputs} by {outputs}");
    }
    Ok(())
}
