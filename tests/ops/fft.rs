//! Tests the Fourier transforms against their defining sums.

use std::f64::consts::TAU;

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{DType, ErrorKind, Tensor};

use crate::kit::*;

/// Lines and length. The lengths take each radix, mixtures of them, and primes that need Bluestein's algorithm.
const SIZES: [[usize; 2]; 13] = [
    [2, 8],
    [3, 1],
    [0, 4],
    [1, 2],
    [5, 3],
    [2, 7],
    [3, 11],
    [130, 6],
    [2, 26],
    [1, 210],
    [1, 257],
    [2, 400],
    [1, 512],
];

/// These inputs are finite, since the algorithm decides which results a NaN or an infinity turns into which of the two.
pub fn register(suite: &mut Suite) {
    for (op, sign) in [("fft", -1.0), ("ifft", 1.0)] {
        conform(suite, op, SIZES, move |case, &[lines, len]| {
            let x = case.input(&[lines, len, 2], Values::FINITE)?;
            let element = |line: usize, j: usize| [0, 1].map(|part| x.at(&[line, j, part]).float());
            let reference =
                || Array::from_fn(x.dtype, &x.shape, |at| transformed(len, sign, at[1], |j| element(at[0], j))[at[2]]);
            case.check(|| if sign < 0.0 { x.tensor.fft() } else { x.tensor.ifft() }, reference)
        });
    }
    conform(suite, "rfft", SIZES, |case, &[lines, len]| {
        let x = case.input(&[lines, len], Values::FINITE)?;
        let bin = |at: &[usize]| transformed(len, -1.0, at[1], |j| [x.at(&[at[0], j]).float(), 0.0])[at[2]];
        case.check(|| x.tensor.rfft(), || Array::from_fn(x.dtype, &[lines, len / 2 + 1, 2], bin))
    });
    conform(suite, "irfft", SIZES, |case, &[lines, len]| {
        let x = case.input(&[lines, len / 2 + 1, 2], Values::FINITE)?;
        let mirrored = |line: usize, j: usize| {
            let [real, imaginary] = [0, 1].map(|part| x.at(&[line, j.min(len - j), part]).float());
            [real, if 2 * j > len { -imaginary } else { imaginary }]
        };
        let sample = |at: &[usize]| transformed(len, 1.0, at[1], |j| mirrored(at[0], j))[0];
        case.check(|| x.tensor.irfft(len), || Array::from_fn(x.dtype, &[lines, len], sample))
    });
    conform(
        suite,
        "stft",
        [[9, 6, 3], [5, 5, 9], [40, 13, 1], [64, 4, 7], [900, 100, 160]],
        |case, &[samples, len, step]| {
            let (x, window) =
                (case.input(&[2, samples], Values::FINITE)?, case.input(&[len], Values::Between(0.0, 1.0))?);
            let windowed = |at: &[usize], j: usize| x.at(&[at[0], at[1] * step + j]).float() * window.at(&[j]).float();
            let bin = |at: &[usize]| transformed(len, -1.0, at[2], |j| [windowed(at, j), 0.0])[at[3]];
            let shape = [2, (samples - len) / step + 1, len / 2 + 1, 2];
            case.check(|| x.tensor.stft(&window.tensor, step), || Array::from_fn(x.dtype, &shape, bin))
        },
    );
    suite.test_on("fft::a_long_line_keeps_its_accuracy", [Target::Cpu, Target::Vulkan], a_long_line_keeps_its_accuracy);
    tests_on!(suite, Target::ALL; a_value_that_is_not_finite_spoils_its_own_line_alone);
    tests!(suite; lines_that_cannot_be_transformed_are_named);
}

/// Both parts of result `k` of a line's transform. With a positive sign it is the inverse, which divides by `len`.
fn transformed(len: usize, sign: f64, k: usize, element: impl Fn(usize) -> [f64; 2]) -> [Want; 2] {
    let (mut sums, mut magnitude) = ([Sum::default(); 2], 0.0);
    for j in 0..len {
        let ([real, imaginary], (sin, cos)) = (element(j), (sign * TAU * (j * k % len) as f64 / len as f64).sin_cos());
        sums[0].add(Num::Float(real * cos - imaginary * sin));
        sums[1].add(Num::Float(real * sin + imaginary * cos));
        magnitude += real.abs() + imaginary.abs();
    }
    let divisor = if sign > 0.0 { len as f64 } else { 1.0 };
    sums.map(|sum| Want::scaled(sum.total() / divisor, magnitude / divisor))
}

/// The spectrum of one impulse has magnitude 1 everywhere, so it shows the error of every twiddle factor in full. The
/// prime length has positions whose squares pass 32 bits.
fn a_long_line_keeps_its_accuracy(target: Target) -> Outcome {
    let device = target.open()?;
    for len in [100_003, 1 << 17] {
        let position = len - 12_345;
        let impulse = Tensor::arange(0, len, 1, DType::I32, &device)?.eq(position)?.cast(DType::F32)?;
        let bin = |at: &[usize]| {
            let (sin, cos) = (-TAU * (at[0] * position % len) as f64 / len as f64).sin_cos();
            Want::scaled([cos, sin][at[1]], 1.0)
        };
        let expected = Array::from_fn(DType::F32, &[len / 2 + 1, 2], bin);
        assert_within("rfft", &impulse.rfft()?, &expected, Contract::of("rfft").tolerance)?;
    }
    Ok(())
}

fn a_value_that_is_not_finite_spoils_its_own_line_alone(target: Target) -> Outcome {
    let device = target.open()?;
    for (len, spike) in [(12, f32::NAN), (12, f32::INFINITY), (11, f32::NAN), (11, f32::NEG_INFINITY)] {
        let mut values = vec![1.0; 3 * len];
        values[len + 5] = spike;
        let spectra = Tensor::from_vec(values, [3, len], &device)?.rfft()?.to_vec::<f32>()?;
        for (at, bin) in spectra.chunks(2).enumerate() {
            assert_eq!(bin.iter().all(|part| part.is_finite()), at / (len / 2 + 1) != 1, "{spectra:?}");
        }
    }
    Ok(())
}

fn lines_that_cannot_be_transformed_are_named() -> Outcome {
    let device = Target::Cpu.open()?;
    let of = |shape: &[usize]| ones(shape, &device);
    refuses(of(&[4, 3])?.fft(), ErrorKind::Shape, "fft", &["[4, 3]", "rfft"]);
    refuses(of(&[2])?.ifft(), ErrorKind::Shape, "ifft", &["[2]"]);
    refuses(of(&[])?.rfft(), ErrorKind::Shape, "rfft", &["[]"]);
    refuses(of(&[3, 0])?.rfft(), ErrorKind::Shape, "rfft", &["length is 0"]);
    refuses(of(&[3, 2])?.irfft(6), ErrorKind::Shape, "irfft", &["[3, 2]", "[4, 2]"]);
    refuses(of(&[5])?.stft(&of(&[6])?, 1), ErrorKind::Shape, "stft", &["6", "5 samples"]);
    refuses(of(&[5])?.stft(&of(&[1, 2])?, 1), ErrorKind::Shape, "stft", &["[1, 2]"]);
    refuses(of(&[5])?.stft(&of(&[2])?, 0), ErrorKind::InvalidArgument, "stft", &["step"]);
    Ok(())
}
