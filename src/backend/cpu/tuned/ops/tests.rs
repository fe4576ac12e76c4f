//! Tests of what the public API cannot reach: every form of epilogue, and the reasons for a tuned path to decline.

use super::super::testing::{TestWorkspace, is_close, noise};
use super::*;
use crate::DType;
use crate::backend::Backend;
use crate::backend::cpu::{Cpu, Mode};
use crate::layout::{Layout, Walk};
use crate::op::{self, Function, Spec};

/// The length of the one buffer that every operand is a view of.
const LEN: usize = 4096;

fn view(shape: &[usize], strides: &[isize], offset: usize) -> Spec {
    let (shape, strides) = (shape.iter().copied().collect(), strides.iter().copied().collect());
    Spec { dtype: DType::F32, layout: Layout { shape, strides, offset } }
}

fn element(values: &[f32], spec: &Spec, position: usize) -> f64 {
    values[Walk::new(&[&spec.layout]).locate(position)[0]].into()
}

fn tuned(op: &Op, values: &[f32]) -> Option<Vec<f32>> {
    let (cpu, bytes) = (Cpu::new(Threads::Caller, Mode::Tuned), 0..4 * LEN as u64);
    let [input, output] = [(); 2].map(|()| cpu.alloc(bytes.end).unwrap());
    cpu.write(&input, bytemuck::cast_slice(values)).unwrap();
    let whole = |memory| Binding { memory, bytes: bytes.clone() };
    let taken = cpu.tuned(op, &vec![whole(&input); op.inputs.len()], &[whole(&output)], &TestWorkspace::default());
    taken.unwrap().then(|| {
        let mut results = vec![0.0_f32; op.outputs[0].layout.len()];
        let readback = cpu.read(&output, 0..op.outputs[0].bytes()).unwrap();
        readback.finish(bytemuck::cast_slice_mut(&mut results)).unwrap();
        results
    })
}

#[test]
fn batches_are_right_whether_or_not_they_merge_into_rows() {
    let values = noise(LEN, 1);
    let element = |spec: &Spec, position| element(&values, spec, position);
    for m in [1, 7] {
        let rows = m as isize;
        let lefts = [[15 * rows, 5 * rows, 5, 1], [-200, 5 * rows, 5, 1], [200, 50, 1, 8]];
        let rights = [[0, 0, 4, 1], [20, 0, 1, 5], [0, -20, 4, 1]];
        let residuals = [[12 * rows, 4 * rows, 4, 1], [0, 0, 4, 1], [100, -4, 0, 1]];
        for choice in 0..27 {
            let a = view(&[2, 3, m, 5], &lefts[choice % 3], 301);
            let b = view(&[2, 3, 5, 4], &rights[choice / 3 % 3], 1002);
            let (bias, residual) = (view(&[4], &[-2], 2000), view(&[2, 3, m, 4], &residuals[choice / 9], 3003));
            let activation = Some(Function::known("relu", DType::F32));
            let epilogue =
                op::Epilogue { bias: Some(&bias), activation, residual: Some(&residual), activates_last: false };
            let op = op::Matmul::op("matmul", &a, &b, epilogue).unwrap();
            for (at, actual) in tuned(&op, &values).unwrap().into_iter().enumerate() {
                let (row, column) = (at / 4, at % 4);
                let terms = (0..5).map(|k| element(&a, row * 5 + k) * element(&b, (row / m * 5 + k) * 4 + column));
                let expected = (terms.sum::<f64>() + element(&bias, column)).max(0.0) + element(&residual, at);
                assert!(is_close(actual, expected, 1e-6), "{op:?}: element {at} is {actual}, not {expected}");
            }
        }
    }
}

#[test]
fn what_no_kernel_handles_is_declined() {
    let square = view(&[8, 8], &[8, 1], 0);
    let product = |a: &Spec, b: &Spec, activation| {
        op::Matmul::op("matmul", a, b, op::Epilogue { activation, ..op::Epilogue::NONE }).unwrap()
    };
    let declined = [
        product(&square, &square, Some(Function::known("sin", DType::F32))),
        product(&view(&[8, 0], &[0, 1], 0), &view(&[0, 8], &[8, 1], 0), None),
        product(&square, &view(&[8, 8], &[8, 1], LEN - 63), None),
        op::Softmax { axis: 0, log: false }.into_op("softmax", &Spec { dtype: DType::F64, ..view(&[8], &[1], 0) }),
    ];
    for op in declined {
        assert!(tuned(&op, &noise(LEN, 1)).is_none(), "{op:?}");
    }
}

#[test]
fn a_grouped_convolution_finds_each_bias_and_residual() {
    let values = noise(LEN, 1);
    let (x, weight) = (view(&[2, 4, 9], &[-40, 1, 4], 100), view(&[6, 2, 3], &[6, 3, 1], 1001));
    let (bias, residual) = (view(&[6], &[-2], 2000), view(&[2, 6, 7], &[42, 7, 1], 3003));
    let geometry = op::WindowAxis { kernel: 3, stride: 1, dilation: 1, padding: [0, 0] };
    let epilogue =
        op::Epilogue { bias: Some(&bias), activation: None, residual: Some(&residual), activates_last: false };
    let op = op::Conv::op("conv1d", [&x, &weight], &[geometry], 2, None, epilogue).unwrap();
    for (at, actual) in tuned(&op, &values).unwrap().into_iter().enumerate() {
        let (image, filter, pixel) = (at / 42, at / 7 % 6, at % 7);
        let terms = (0..6).map(|k| {
            let channel = image * 4 + filter / 3 * 2 + k / 3;
            element(&values, &weight, filter * 6 + k) * element(&values, &x, channel * 9 + pixel + k % 3)
        });
        let expected = terms.sum::<f64>() + element(&values, &bias, filter) + element(&values, &residual, at);
        assert!(is_close(actual, expected, 1e-6), "element {at} is {actual}, not {expected}");
    }
}
