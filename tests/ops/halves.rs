//! Tests that a GPU gives the same bits for F16 and BF16 whether its hardware or our own code converts them, for
//! subnormals, ties, overflow and the payloads of NaN, and with vector accesses and without.

use half::{bf16, f16};
use ndarray::s;
use test_support::{Outcome, Suite, Target, fail, tests_on};
use wgtensor::{DType, Tensor};

use crate::kit::vector;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::Vulkan, Target::VulkanPortable, Target::Cuda]; f16_keeps_its_bits, bf16_keeps_its_bits);
}

fn assert_bits(what: &str, found: impl IntoIterator<Item = u32>, wanted: impl Fn(usize) -> u32) -> Outcome {
    match found.into_iter().enumerate().find(|&(at, found)| found != wanted(at)) {
        Some((at, found)) => fail(format!("{what}: element {at} is {found:#x}, not {:#x}", wanted(at))),
        None => Ok(()),
    }
}

/// `work` of a dense vector, and then the same stored to every other element, which rules out vector accesses.
fn both_ways(x: &Tensor, work: impl Fn(&Tensor) -> wgtensor::Result<Tensor>) -> wgtensor::Result<[Tensor; 2]> {
    let dense = work(x)?.eval()?;
    let mut spread = Tensor::zeros([2 * x.len()], dense.dtype(), x.device())?;
    spread.assign(s![1..;2], &work(x)?)?;
    Ok([dense, spread.slice(s![1..;2])?])
}

macro_rules! keeps_its_bits {
    ($name:ident, $T:ty, $dtype:expr) => {
        fn $name(target: Target) -> Outcome {
            let device = target.open()?;
            let (fraction_bits, quiet) = (<$T>::MANTISSA_DIGITS - 1, 1 << (<$T>::MANTISSA_DIGITS - 2));
            let bits = |x: Tensor| x.to_vec::<$T>().map(|all| all.into_iter().map(|it| u32::from(it.to_bits())));
            // The `half` crate makes a signalling NaN quiet as it widens it.
            let widened = |half: $T| {
                let is_signalling = half.is_nan() && half.to_bits() & quiet == 0;
                half.to_f32().to_bits() & !(u32::from(is_signalling) << 22)
            };
            let halves = Vec::from_iter((0..=u16::MAX).map(<$T>::from_bits));
            let x = vector(&halves, &device)?;
            for wide in both_ways(&x, |x| x.cast(DType::F32))? {
                assert_bits("widened", wide.to_vec::<f32>()?.into_iter().map(f32::to_bits), |at| widened(halves[at]))?;
            }
            for size in both_ways(&x, |x| x.neg()?.abs()?.neg())? {
                let wanted = |at: usize| halves[at].to_bits() | 0x8000 | if halves[at].is_nan() { quiet } else { 0 };
                assert_bits("negated", bits(size)?, |at| wanted(at).into())?;
            }

            // Each tie between two neighbours, and the F32s next to it.
            let tie = |pair: &[$T]| match pair[0].is_normal() || !pair[0].is_finite() {
                true => widened(pair[0]) + (1 << (22 - fraction_bits)),
                false => (pair[0].to_f32().midpoint(pair[1].to_f32())).to_bits(),
            };
            let probes = halves.windows(2).map(tie).flat_map(|tie| [tie - 1, tie, tie + 1]);
            let probes = Vec::from_iter(probes.chain((0..1 << 12).map(|at| at << 20)).map(f32::from_bits));
            let wide = vector(&probes, &device)?;
            for narrow in both_ways(&wide, |x| x.cast($dtype))? {
                assert_bits("narrowed", bits(narrow)?, |at| <$T>::from_f32(probes[at]).to_bits().into())?;
            }
            for rounded in both_ways(&wide, |x| x.cast($dtype)?.cast(DType::F32))? {
                let found = rounded.to_vec::<f32>()?.into_iter().map(f32::to_bits);
                assert_bits("rounded", found, |at| widened(<$T>::from_f32(probes[at])))?;
            }
            Ok(())
        }
    };
}

keeps_its_bits!(f16_keeps_its_bits, f16, DType::F16);
keeps_its_bits!(bf16_keeps_its_bits, bf16, DType::BF16);
