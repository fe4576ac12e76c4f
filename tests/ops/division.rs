//! Tests that `div`, `recip` and `sqrt` are correctly rounded on every target, although a GPU's own instructions need
//! not be.

use test_support::{Outcome, Suite, Target, fail, is_full_run, tests_on};
use wgtensor::{Element, Tensor};

use crate::kit::{Rng, vector};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; f32_rounds_correctly, f64_rounds_correctly);
    tests_on!(suite, [Target::Cuda]; sigmoid_divides_correctly);
}

/// The bits of a random normal float. Many of the fractions start or end with a run of zeros or ones, which puts
/// results close to a power of two, an exactly representable value or a rounding tie.
fn normal_bits(rng: &mut Rng, fraction_bits: u32, exponent_bits: u32) -> u64 {
    let ones = (1 << fraction_bits) - 1;
    let (random, shift) = (rng.bits() & ones, rng.below(fraction_bits as usize + 1));
    let fraction = rng.pick(&[random, random >> shift, random << shift & ones]) ^ rng.pick(&[0, ones]);
    let exponent = 1 + rng.below((1 << exponent_bits) - 2) as u64;
    (rng.bits() & 1) << (exponent_bits + fraction_bits) | exponent << fraction_bits | fraction
}

/// Asserts that each element equals the host's result, unless that is at most `least` in magnitude and so may be
/// flushed to zero. `wanted` gives the host's result and the operands at a position.
fn assert_exact<T: Element + Into<f64>>(
    op: &str,
    result: Tensor,
    least: T,
    wanted: impl Fn(usize) -> (T, [T; 2]),
) -> Outcome {
    for (position, found) in result.to_vec::<T>()?.into_iter().enumerate() {
        let (exact, operands) = wanted(position);
        let (found, exact): (f64, f64) = (found.into(), exact.into());
        if exact.abs() > least.into() && found != exact {
            return fail(format!("{op} of {:?} is {found:e}, not {exact:e}", operands.map(Into::<f64>::into)));
        }
    }
    Ok(())
}

macro_rules! rounds_correctly {
    ($name:ident, $T:ty, $exponent_bits:expr) => {
        fn $name(target: Target) -> Outcome {
            let (device, mut rng) = (target.open()?, Rng::seeded("division"));
            let len = if is_full_run() { 1 << 21 } else { 1 << 16 };
            let mut draw = |_| <$T>::from_bits(normal_bits(&mut rng, <$T>::MANTISSA_DIGITS - 1, $exponent_bits) as _);
            let (a, b): (Vec<$T>, Vec<$T>) = ((0..len).map(&mut draw).collect(), (0..len).map(&mut draw).collect());
            let (x, y, least) = (vector(&a, &device)?, vector(&b, &device)?, <$T>::MIN_POSITIVE);
            assert_exact("div", x.div(&y)?, least, |at| (a[at] / b[at], [a[at], b[at]]))?;
            assert_exact("recip", y.recip()?, least, |at| (b[at].recip(), [1.0, b[at]]))?;
            assert_exact("sqrt", x.abs()?.sqrt()?, least, |at| (a[at].abs().sqrt(), [a[at].abs(); 2]))
        }
    };
}

rounds_correctly!(f32_rounds_correctly, f32, 8);
rounds_correctly!(f64_rounds_correctly, f64, 11);

/// On CUDA the activations divide by a shorter sequence than `div` does, which must give the same quotients.
fn sigmoid_divides_correctly(target: Target) -> Outcome {
    let mut rng = Rng::seeded("activations");
    let mut values = Vec::from_iter((0..1 << 13).map(|_| f32::from_bits(rng.bits() as u32)));
    values.extend((0..1 << 14).map(|_| (rng.bits() as i32) as f32 / 2e7 / rng.pick(&[1.0, 8.0, 64.0])));
    values.retain(|value| !value.is_nan());
    let x = vector(&values, &target.open()?)?;
    let decay = x.abs()?.neg()?.exp()?.to_vec::<f32>()?;
    let operands = |at: usize| [if values[at] < 0.0 { decay[at] } else { 1.0 }, decay[at] + 1.0];
    assert_exact("sigmoid", x.sigmoid()?, 0.0, |at| (operands(at)[0] / operands(at)[1], operands(at)))
}
