//! Comparing tensors in tests.

use crate::error::{ensure, error};
use crate::layout::index_of;
use crate::scalar::Number;
use crate::{Result, Scalar, Tensor};

/// Fails unless each element is within `atol + rtol * |expected|` of the expected one.
///
/// The tensors may be on any two devices, and must have one shape and one dtype. NaN matches NaN, and an infinity
/// only itself. The [`Mismatch`](crate::ErrorKind::Mismatch) error names the worst element.
///
/// ```
/// use wgtensor::{Device, Tensor, testing::check_close};
///
/// let on = |device| Tensor::randn([64, 64], 7, &device)?.softmax(-1);
/// check_close(&on(Device::auto()?)?, &on(Device::cpu())?, 1e-4, 1e-7)?;
/// # Ok::<(), wgtensor::Error>(())
/// ```
pub fn check_close(actual: &Tensor, expected: &Tensor, rtol: f64, atol: f64) -> Result<()> {
    let op = "check_close";
    ensure!(
        rtol >= 0.0 && atol >= 0.0,
        InvalidArgument,
        "{op}: rtol and atol must be 0 or more, not {rtol} and {atol}"
    );
    ensure!(
        actual.shape() == expected.shape(),
        Shape,
        "{op}: the shape is {:?}, and {:?} was expected",
        actual.shape(),
        expected.shape()
    );
    ensure!(
        actual.dtype() == expected.dtype(),
        DType,
        "{op}: the dtype is {}, and {} was expected",
        actual.dtype(),
        expected.dtype()
    );
    let mut failures = 0;
    let mut worst: Option<(f64, usize, Scalar, Scalar)> = None;
    for (position, (found, wanted)) in actual.to_scalars()?.zip(expected.to_scalars()?).enumerate() {
        let Some(excess) = excess(found, wanted, rtol, atol) else {
            continue;
        };
        failures += 1;
        if worst.is_none_or(|(greatest, ..)| excess > greatest) {
            worst = Some((excess, position, found, wanted));
        }
    }
    let Some((_, position, found, wanted)) = worst else {
        return Ok(());
    };
    let index = index_of(position, actual.shape());
    Err(error!(
        Mismatch,
        "{op}: {failures} of {} elements are not within rtol {rtol:e} and atol {atol:e}; the worst is {index:?}: {found} on {}, and {wanted} was expected",
        actual.len(),
        actual.device().info().selector
    ))
}

/// By how much an element is outside its tolerance, if it is.
fn excess(found: Scalar, wanted: Scalar, rtol: f64, atol: f64) -> Option<f64> {
    let (a, b) = (found.to_f64(), wanted.to_f64());
    let distance = match (found.0, wanted.0) {
        _ if found == wanted || a.is_nan() && b.is_nan() => return None,
        (Number::Integer(a), Number::Integer(b)) => a.abs_diff(b) as f64,
        _ if a.is_finite() && b.is_finite() => (a - b).abs(),
        _ => return Some(f64::INFINITY),
    };
    Some(distance - (atol + rtol * b.abs())).filter(|&excess| excess > 0.0)
}
