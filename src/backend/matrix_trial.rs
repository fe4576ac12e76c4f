//! Proves a device's cooperative matrices with a trial launch, since drivers list shapes that they then refuse or
//! multiply wrongly. The trial also shows that the sums have all of F32's bits, and that F16 subnormals are kept.

use std::fmt;
use std::sync::{Arc, OnceLock};

use half::f16;

use super::{Backend, run_once};
use crate::kernel::{Shader, Source};
use crate::op::CooperativeMatrices;
use crate::{ErrorKind, Result};

/// How many subgroups multiply in the trial, and how many products each one sums.
const SUBGROUPS: usize = 4;
const ROUNDS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum MatrixSupport {
    /// The driver lists no square matrices with F32 sums, or has no subgroups to run them in.
    Absent,
    /// The driver lists them, and the trial failed for this reason.
    Faulty(String),
    Proven(CooperativeMatrices),
}

impl MatrixSupport {
    /// The outcome in `known`, which the first call fills by running `trial` on the GPU of this name.
    pub fn once<'a>(known: &'a OnceLock<Self>, gpu: &str, trial: impl FnOnce() -> Result<Self>) -> Result<&'a Self> {
        if let Some(known) = known.get() {
            return Ok(known);
        }
        let found = trial()?;
        if found.is_faulty() {
            log::warn!("the cooperative matrices of {gpu} are {found}");
        }
        Ok(known.get_or_init(|| found))
    }

    /// Tries each type of factor that is claimed. One failure rules out all of them.
    pub fn prove(backend: &dyn Backend, claimed: CooperativeMatrices) -> Result<Self> {
        for is_f16 in [(claimed.f16, true), (claimed.f32, false)].into_iter().filter_map(|(has, it)| has.then_some(it))
        {
            match (Trial { claimed, is_f16 }).fault(backend) {
                Ok(None) => {}
                Ok(Some(fault)) => return Ok(Self::Faulty(fault)),
                // The device is still usable, since shaders without cooperative matrices may compile.
                Err(fault) if fault.kind() == ErrorKind::Kernel => {
                    log::debug!("{fault}");
                    return Ok(Self::Faulty("it does not compile".into()));
                }
                Err(fault) => return Err(fault),
            }
        }
        Ok(Self::Proven(claimed))
    }

    pub fn is_faulty(&self) -> bool {
        matches!(self, Self::Faulty(_))
    }

    pub fn proven(&self) -> Option<CooperativeMatrices> {
        if let Self::Proven(matrices) = self { Some(*matrices) } else { None }
    }
}

impl fmt::Display for MatrixSupport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("none"),
            Self::Faulty(why) => write!(f, "listed, but a trial failed ({why}), so slower shaders run without them"),
            Self::Proven(matrices) => matrices.fmt(f),
        }
    }
}

/// One launch of `matrix_trial.wgsl`, with one type of factor.
struct Trial {
    claimed: CooperativeMatrices,
    is_f16: bool,
}

impl Trial {
    fn shader(&self) -> Result<Shader> {
        let CooperativeMatrices { side, subgroup, vec4_arrays, .. } = self.claimed;
        let factor = if self.is_f16 { "f16" } else { "f32" };
        let pack = |scalar: &str| if vec4_arrays { format!("vec4<{scalar}>") } else { scalar.into() };
        let text = format!(
            "const SIDE = {side}u;\nconst SUBGROUPS = {SUBGROUPS}u;\nconst GROUP = SUBGROUPS * {subgroup}u;\n\
             const PACK = {}u;\nalias Factor = {factor};\nalias FactorPack = {};\nalias SumPack = {};\n\
             alias Left = coop_mat{side}x{side}<Factor, A>;\nalias Right = coop_mat{side}x{side}<Factor, B>;\n\
             alias Sums = coop_mat{side}x{side}<f32, C>;\n{}",
            if vec4_arrays { 4 } else { 1 },
            pack(factor),
            pack("f32"),
            include_str!("matrix_trial.wgsl")
        );
        Shader::parse(Source::new("try_matrices", &text).with_needed_directives())
    }

    /// The left and the right factors of all rounds. Every sum of their products is exact in F32, in any order.
    ///
    /// The left ones are whole numbers that F16 sums, or F32 factors cut to TF32, would round. In each fourth row they
    /// are scaled to be subnormal in F16.
    fn factors(&self) -> [Vec<f32>; 2] {
        let side = self.claimed.side as usize;
        let noise = |at: usize, range: u32| ((at as u32 + 1).wrapping_mul(2_654_435_761) >> 8) % range;
        let range = if self.is_f16 { 1 << 10 } else { 1 << 14 };
        let scale = |row: usize| if row % 4 == 3 { f16::MIN_POSITIVE_SUBNORMAL.to_f32() } else { 1.0 };
        let left = (0..ROUNDS * SUBGROUPS * side * side).map(|at| noise(at, range) as f32 * scale(at / side));
        let right = (0..ROUNDS * side * side).map(|at| noise(at, 7) as f32 - 2.0);
        [left.collect(), right.collect()]
    }

    /// Launches the trial, and describes its first wrong result.
    fn fault(&self, backend: &dyn Backend) -> Result<Option<String>> {
        let side = self.claimed.side as usize;
        let [left, right] = self.factors();
        let bytes = |values: &[f32]| match self.is_f16 {
            true => values.iter().flat_map(|&value| f16::from_f32(value).to_ne_bytes()).collect(),
            false => bytemuck::cast_slice(values).to_vec(),
        };
        let mut results = vec![0.0_f32; SUBGROUPS * side * side];
        let inputs: [Vec<u8>; 2] = [bytes(&left), bytes(&right)];
        run_once(backend, Arc::new(self.shader()?), &inputs, bytemuck::cast_slice_mut(&mut results))?;
        Ok(results.iter().enumerate().find_map(|(at, &got)| {
            let (row, column) = (at / side, at % side);
            let term = |(round, k): (usize, usize)| {
                left[(round * SUBGROUPS * side + row) * side + k] * right[(round * side + column) * side + k]
            };
            let want: f32 = (0..ROUNDS * side).map(|step| term((step / side, step % side))).sum();
            (got != want).then(|| format!("a sum was {got:e}, and should be {want:e}"))
        }))
    }
}

/// The trial's shader for each size and type, for the tests that translate and compile it.
#[cfg(all(test, feature = "cuda"))]
pub(super) fn shaders() -> impl Iterator<Item = Arc<Shader>> {
    let trial = |(side, is_f16)| Trial { claimed: CooperativeMatrices::of_halves(side), is_f16 };
    [(16, true), (8, true), (16, false)].map(|types| Arc::new(trial(types).shader().unwrap())).into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::parse_shader;
    use crate::tests::test_device::TestDevice;

    const NVIDIA: CooperativeMatrices = CooperativeMatrices::of_halves(16);
    const APPLE: CooperativeMatrices = CooperativeMatrices { side: 8, f32: true, vec4_arrays: false, ..NVIDIA };

    /// A checked CPU, which stands for a driver that miscompiles `old` as `new`.
    fn miscompiling(old: &'static str, new: &'static str) -> TestDevice {
        TestDevice::checked().on_compile(move |shader| {
            assert!(shader.source.text().contains(old));
            parse_shader(&shader.source.text().replace(old, new))
        })
    }

    #[test]
    fn the_trial_passes_checked_mode() {
        // The interpreter's subgroups are narrower than the last one's widest, as a driver's may be.
        for claimed in [NVIDIA, APPLE, CooperativeMatrices { subgroup: 64, f32: true, ..NVIDIA }] {
            assert_eq!(MatrixSupport::prove(&TestDevice::checked(), claimed).unwrap(), MatrixSupport::Proven(claimed));
        }
    }

    #[test]
    fn the_trial_finds_a_driver_that_multiplies_wrongly_or_refuses() {
        let staging = "left[round * PACKS + at];";
        let flushed = "left[round * PACKS + at] * Factor(left[round * PACKS + at] > 1e-4);";
        for (old, new, why) in [
            ("coopLoad<Right>", "coopLoadT<Right>", "a sum was"),
            ("(a, b, sums)", "(a, b, Sums())", "a sum was"),
            ("= result_tile[at]", "= quantizeToF16(result_tile[at])", "a sum was"),
            (staging, "Factor(quantizeToF16(f32(left[round * PACKS + at])));", "a sum was"),
            (staging, flushed, "a sum was 0e0"),
            ("@workgroup_size(GROUP)", "@workgroup_size(2048)", "it does not compile"),
        ] {
            let found = MatrixSupport::prove(&miscompiling(old, new), APPLE).unwrap();
            assert_eq!(found.proven(), None, "{new}");
            assert!(found.to_string().starts_with(&format!("listed, but a trial failed ({why}")), "{new}: {found}");
        }
    }

    #[test]
    fn checked_mode_reports_a_matrix_that_was_not_all_written() {
        let device = miscompiling("at < AREA;", "at < AREA - 1u;");
        let report = Trial { claimed: NVIDIA, is_f16: true }.fault(&device).unwrap_err().to_string();
        assert!(report.contains("never written") && report.contains("word 255 of `right_tile`"), "{report}");
    }
}
