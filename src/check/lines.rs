//! Ops that work along an axis: reductions, scans, sorts, softmax, norms and Fourier transforms.
//!
//! The shapes reach each size and arrangement of the team of invocations that shares a row, and both single-pass and
//! multi-pass plans.

use super::Case;
use super::input::Layout::{Offset, Reversed, Strided, Transposed};
use super::input::{Input, random};
use super::scales::{self, EPS};
use crate::DType::{BF16, Bool, F16, F64, I32, I64, U8};
use crate::{Axes, Rope};

pub fn cases() -> Vec<Case> {
    [reductions(), order(), softmax(), norms(), transforms()].into_iter().flatten().collect()
}

fn reductions() -> Vec<Case> {
    let sums = [
        random([257, 5]),
        random([17, 33]).laid(Reversed),
        random([3, 257]),
        random([2, 1025]).laid(Offset),
        random([33, 300]).laid(Transposed),
        random([70_001]),
        random([3, 0]),
        random([3, 257]).of(F16),
        random([3, 257]).of(F64),
        random([3, 257]).of(I32),
        random([3, 257]).of(U8),
    ];
    let mut cases = Vec::from(sums.map(|input| Case::new("sum", [input], |x| x[0].sum(-1)).scale(scales::terms)));
    cases.extend([
        Case::new("sum", [random([5, 7, 9])], |x| x[0].sum(Axes::keep([0, 2]))).remark("two axes").scale(scales::terms),
        Case::new("mean", [random([3, 257])], |x| x[0].mean(-1)).scale(scales::terms),
        Case::new("mean", [random([3, 4097]).of(BF16).within(0.0, 9.0)], |x| x[0].mean(-1)).scale(scales::terms),
        Case::new("prod", [random([5, 65]).within(0.5, 1.6)], |x| x[0].prod(-1)).scale(scales::prod),
        Case::new("min", [random([65, 15]).edges()], |x| x[0].min(-1)),
        Case::new("max", [random([3, 257]).within(-9e4, -5e4).edges()], |x| x[0].max(-1)),
        Case::new("max", [random([3, 257]).of(I64)], |x| x[0].max(-1)),
        Case::new("any", [random([257, 3]).of(Bool)], |x| x[0].any(-1)),
        Case::new("all", [random([65, 33]).of(Bool).within(0.0, 50.0)], |x| x[0].all(-1)),
        Case::new("argmin", [random([65, 15]).edges()], |x| x[0].argmin(-1)),
        Case::new("argmax", [random([3, 257]).edges()], |x| x[0].argmax(-1)),
        Case::new("argmax", [random([70_001]).of(U8)], |x| x[0].argmax(0)).remark("ties"),
        Case::new("var", [random([3, 257]).within(999.0, 1001.0)], |x| x[0].var(-1, 1)).scale(scales::var),
        Case::new("logsumexp", [random([3, 257]).within(90.0, 100.0)], |x| x[0].logsumexp(-1)).scale(scales::logsumexp),
    ]);
    cases
}

fn order() -> Vec<Case> {
    let scans = [random([3, 257]), random([20_001]), random([33, 65]).of(I32).laid(Transposed)];
    let mut cases =
        Vec::from(scans.map(|input| Case::new("cumsum", [input], |x| x[0].cumsum(-1)).scale(scales::terms)));
    cases.extend([
        Case::new("sort", [random([3, 257]).edges()], |x| Ok(x[0].sort(-1, false)?.0)).remark("values"),
        Case::new("sort", [random([2, 1025]).edges()], |x| Ok(x[0].sort(-1, true)?.1)).remark("descending positions"),
        Case::new("sort", [random([5, 33]).of(I64)], |x| Ok(x[0].sort(-1, false)?.0)).remark("values"),
        Case::new("topk", [random([2, 4097])], |x| Ok(x[0].topk(40, -1)?.1)).remark("positions"),
    ]);
    cases
}

fn softmax() -> Vec<Case> {
    let logits = |shape: [usize; 2]| random(shape).within(90.0, 110.0);
    let inputs = [logits([17, 33]), logits([2, 4097]), logits([33, 65]).laid(Transposed), logits([3, 257]).of(F16)];
    let softmax = |input: Input| Case::new("softmax", [input], |x| x[0].softmax(-1)).scale(scales::softmax);
    let log_softmax = Case::new("log_softmax", [logits([3, 257])], |x| x[0].log_softmax(-1)).scale(scales::one);
    inputs.map(softmax).into_iter().chain([log_softmax]).collect()
}

fn norms() -> Vec<Case> {
    let layer_norm = |x: Input, size: usize| {
        let parameter = random([size]).of(x.dtype);
        Case::new("layer_norm", [x, parameter.clone(), parameter], |x| x[0].layer_norm(&x[1], Some(&x[2]), EPS))
            .scale(scales::layer_norm)
    };
    let rms_norm = |x: Input, size: usize| {
        let weight = random([size]).of(x.dtype);
        Case::new("rms_norm", [x, weight], |x| x[0].rms_norm(&x[1], EPS))
    };
    let rope = |name, pairing| {
        let table = random([17, 16]).within(-1.0, 1.0);
        Case::new("rope", [random([2, 17, 32]), table.clone(), table], move |x| x[0].rope(&x[1], &x[2], pairing))
            .remark(name)
            .scale(scales::rope)
    };
    let (channels, variance) = (|| random([6]), random([6]).within(0.1, 2.0));
    vec![
        layer_norm(random([5, 384]).within(99.0, 101.0), 384),
        layer_norm(random([17, 33]).laid(Strided), 33),
        layer_norm(random([2, 1025]).of(BF16), 1025),
        rms_norm(random([2, 4097]), 4097),
        rms_norm(random([3, 257]).of(F16).within(-800.0, 800.0), 257),
        Case::new("batch_norm", [random([2, 6, 33]), channels(), variance, channels(), channels()], |x| {
            x[0].batch_norm(&x[1], &x[2], &x[3], &x[4], EPS)
        })
        .scale(scales::batch_norm),
        Case::new("group_norm", [random([2, 6, 33]), channels(), channels()], |x| {
            x[0].group_norm(3, &x[1], &x[2], EPS)
        })
        .scale(|_, x, _| scales::group_norm(x, 3)),
        rope("halves", Rope::Halves),
        rope("interleaved", Rope::Interleaved),
    ]
}

fn transforms() -> Vec<Case> {
    vec![
        Case::new("fft", [random([3, 840, 2])], |x| x[0].fft()).scale(|_, x, _| x[0].abs()?.sum(Axes::keep([1, 2]))),
        Case::new("ifft", [random([3, 67, 2]).laid(Strided)], |x| x[0].ifft())
            .scale(|_, x, _| x[0].abs()?.sum(Axes::keep([1, 2]))?.div(67)),
        Case::new("rfft", [random([257]).of(F64)], |x| x[0].rfft()).scale(|_, x, _| x[0].abs()?.sum(..)),
        Case::new("irfft", [random([33, 2]).of(F16)], |x| x[0].irfft(64)).scale(|_, x, _| x[0].abs()?.sum(..)?.div(32)),
        Case::new("stft", [random([300]), random([100])], |x| x[0].stft(&x[1], 40))
            .scale(|_, x, _| x[0].abs()?.stft(&x[1].abs()?, 40)?.narrow(1, 0, 1)?.narrow(2, 0, 1)),
    ]
}
