//! Cases that real GPUs or their drivers are known to get wrong. The expected values are written out, so these cases
//! check the CPU too.

use super::Case;
use super::input::given;
use crate::DType::{F16, F32, I32};
use crate::{Device, Result, Tensor};

const NAN: f64 = f64::NAN;

pub fn cases() -> Vec<Case> {
    let large = || [given(&[10000.0, 100000.0, 1e22, f32::MAX.into()])];
    let dividends = given(&[-7.0, 7.0, -1.0, i32::MIN.into()]).of(I32);
    let halves = [1.0009765625, 2048.0, 2052.0, 65504.0, f64::INFINITY, 1.1920928955078125e-7];
    let in_order: Vec<f64> = (4..164).map(|position| f64::from(position / 4)).collect();
    vec![
        Case::new("tanh", [given(&[-100.0, 50.0, 1000.0, NAN])], |x| x[0].tanh())
            .remark("saturates")
            .gives(F32, [-1.0, 1.0, 1.0, NAN]),
        Case::new("gelu_tanh", [given(&[-14.0, 21.0])], |x| x[0].gelu_tanh())
            .remark("saturates")
            .gives(F32, [0.0, 21.0]),
        Case::new("sin", large(), |x| x[0].sin()).remark("large arguments").gives_within(
            F32,
            [-0.305614, 0.035749, -0.734082, -0.521877],
            1e-6,
        ),
        Case::new("cos", large(), |x| x[0].cos()).remark("large arguments").gives_within(
            F32,
            [-0.952155, -0.999361, 0.679061, 0.853021],
            1e-6,
        ),
        Case::new("pow", [given(&[-3.0, -2.0, 0.0, -8.0]), given(&[2.0, 3.0, 0.0, 0.5])], |x| x[0].pow(&x[1]))
            .remark("negative bases")
            .gives(F32, [9.0, -8.0, 1.0, NAN]),
        Case::new("pow", [given(&[-3.0])], |x| x[0].pow(2)).remark("to a number").gives(F32, [9.0]),
        Case::new("rem", [dividends, given(&[3.0, -3.0, 5.0, -1.0]).of(I32)], |x| x[0].rem(&x[1]))
            .remark("has the dividend's sign")
            .gives(I32, [-1.0, 1.0, -1.0, 0.0]),
        Case::new("cast", [given(&[1.0007, 2049.0, 2051.0, 65519.0, 65520.0, 1e-7])], |x| x[0].cast(F16))
            .remark("to F16, rounds to even")
            .gives(F16, halves),
        Case::new("add", [], |x| {
            let parts = forty(&x.device)?;
            parts[1..].iter().try_fold(parts[0].clone(), |total, part| total.add(part))
        })
        .remark("forty tensors in one chain")
        .gives(F32, [820.0; 4]),
        Case::new("concat", [], |x| Tensor::concat(&forty(&x.device)?, 0)).remark("forty tensors").gives(F32, in_order),
    ]
}

/// Forty tensors, which are more buffers than any shader can bind.
fn forty(device: &Device) -> Result<Vec<Tensor>> {
    (1..=40).map(|value| Tensor::full([4], value, F32, device)).collect()
}
