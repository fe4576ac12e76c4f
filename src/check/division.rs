//! Results that are wrong if a shader trusts a GPU's own division or square root, which are inexact.
//!
//! Each expected value is written out. It is exactly representable, so a correctly rounded operation gives it with no error.

use super::Case;
use super::input::{Input, given};
use crate::DType::{F32, F64};
use crate::{Attention, DType, Pool, Tensor};

/// The cases use the whole numbers from 1 to this as quotients, divisors and roots.
const COUNT: u32 = 48;

pub fn cases() -> Vec<Case> {
    [scalar_cases(F32, f32::MAX.into()), scalar_cases(F64, f64::MAX), weighted_means()].into_iter().flatten().collect()
}

fn each(value: impl Fn(f64) -> f64) -> Vec<f64> {
    (1..=COUNT).map(|k| value(k.into())).collect()
}

fn each_pair(value: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    (1..=COUNT).flat_map(|k| each(|b| value(k.into(), b))).collect()
}

fn scalar_cases(dtype: DType, max: f64) -> Vec<Case> {
    let input = |values: &[f64]| given(values).of(dtype);
    let by_divisors = |dividend: fn(f64, f64) -> f64| [input(&each_pair(dividend)), input(&each_pair(|_, b| b))];
    let huge = [input(&[max, max / 2.0, -max, f64::INFINITY]), input(&[max, max, max / 2.0, -max])];
    let power = |base: f64, k: f64| base.powi(k as i32);
    vec![
        Case::new("div", huge, |x| x[0].div(&x[1]))
            .remark("huge divisors")
            .gives(dtype, [1.0, 0.5, -2.0, f64::NEG_INFINITY]),
        Case::new("div", by_divisors(|k, b| k * b), |x| x[0].div(&x[1])?.floor())
            .remark("floor of whole quotients")
            .gives(dtype, each_pair(|k, _| k)),
        Case::new("div", by_divisors(|k, b| (k + 0.5) * b), |x| x[0].div(&x[1])?.round())
            .remark("quantised at ties")
            .gives(dtype, each_pair(|k, _| k + k % 2.0)),
        Case::new("sqrt", [input(&each(|k| k * k))], |x| x[0].sqrt()).remark("squares").gives(dtype, each(|k| k)),
        Case::new("rsqrt", [input(&each(|k| power(4.0, k)))], |x| x[0].rsqrt())
            .remark("powers of four")
            .gives(dtype, each(|k| power(0.5, k))),
    ]
}

/// The ops that divide by a count, or by a sum of weights.
fn weighted_means() -> Vec<Case> {
    let wholes = || -> [Input; 1] { [given(&each(|k| k))] };
    let gives_wholes = |case: Case| case.remark("of equal values").gives(F32, each(|k| k));
    let rows = |x: &Tensor, len: usize| x.unsqueeze(1)?.broadcast_to([x.len(), len])?.contiguous();
    let first_column = |x: Tensor| x.narrow(1, 0, 1)?.squeeze(1);
    vec![
        gives_wholes(Case::new("mean", wholes(), move |x| rows(&x[0], 41)?.mean(-1))),
        gives_wholes(Case::new("avg_pool2d", wholes(), move |x| {
            rows(&x[0], 49)?.reshape([1, x[0].len(), 7, 7])?.avg_pool2d(Pool::new(7))?.reshape(x[0].shape())
        })),
        gives_wholes(Case::new("attention", wholes(), move |x| {
            let values = rows(&x[0], 64)?.transpose(0, 1)?.reshape([1, 1, 64, x[0].len()])?;
            let zeros = |count| Tensor::zeros([1, 1, count, 8], F32, &x.device);
            zeros(1)?.attention(&zeros(64)?, &values, Attention::default())?.reshape(x[0].shape())
        })),
        Case::new("softmax", wholes(), move |x| first_column(rows(&x[0], 64)?.softmax(-1)?))
            .remark("of equal values")
            .gives(F32, each(|_| 1.0 / 64.0)),
        Case::new("rms_norm", [given(&each(|k| k.exp2()))], move |x| {
            first_column(rows(&x[0], 44)?.rms_norm(&Tensor::ones([44], F32, &x.device)?, 0.0)?)
        })
        .remark("of equal values")
        .gives(F32, each(|_| 1.0)),
        Case::new("sigmoid", [given(&[0.0, 20.0, 100.0])], |x| x[0].sigmoid())
            .remark("saturates")
            .gives(F32, [0.5, 1.0, 1.0]),
    ]
}
