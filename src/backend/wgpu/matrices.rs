//! Proves an adapter's cooperative matrices with a trial launch, since drivers list shapes that they then refuse or
//! multiply wrongly. The trial also shows that the sums have all of F32's bits, and that F16 subnormals are kept.

use std::fmt;
use std::sync::Arc;

use half::f16;
use wgpu::{CooperativeMatrixProperties, CooperativeScalarType};

use super::Wgpu;
use super::subgroups::has_one_width;
use crate::backend::adapter::Api;
use crate::backend::{Backend, run_once};
use crate::kernel::{Shader, Source};
use crate::op::CooperativeMatrices;
use crate::{ErrorKind, Result};

/// How many subgroups multiply in the trial, and how many products each one sums.
const SUBGROUPS: usize = 4;
const ROUNDS: usize = 3;
/// With wider subgroups, [`SUBGROUPS`] of them would not fit in the 256 invocations that every device allows.
const MAX_WIDTH: u32 = 64;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum MatrixSupport {
    /// The driver lists no square matrices with F32 sums, or has no subgroups to run them in.
    Absent,
    /// The driver lists them, and the trial failed for this reason.
    Faulty(String),
    Proven(CooperativeMatrices),
}

impl MatrixSupport {
    /// Runs the trial once for each driver device.
    pub fn of(gpu: &Wgpu, api: Api) -> Result<&Self> {
        let driver = &gpu.driver;
        if let Some(known) = driver.matrices.get() {
            return Ok(known);
        }
        let info = driver.device.adapter_info();
        let width = if has_one_width(api, &info) { 32 } else { info.subgroup_max_size };
        let features = driver.device.features();
        let claimed = claimed(&driver.matrix_shapes(), features, width, api);
        let found = claimed.map_or(Ok(Self::Absent), |claimed| Self::prove(gpu, claimed))?;
        if let Self::Faulty(_) = found {
            log::warn!("the cooperative matrices of {} are {found}", info.name);
        }
        Ok(driver.matrices.get_or_init(|| found))
    }

    /// Tries each type of factor that is claimed. One failure rules out all of them.
    fn prove(backend: &dyn Backend, claimed: CooperativeMatrices) -> Result<Self> {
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

/// The largest square matrices with F32 sums among the `shapes` that a driver lists.
fn claimed(
    shapes: &[CooperativeMatrixProperties],
    features: wgpu::Features,
    subgroup: u32,
    api: Api,
) -> Option<CooperativeMatrices> {
    let usable = features.contains(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX | wgpu::Features::SUBGROUP);
    let lists = |side, factors| {
        shapes.iter().any(|it| {
            [it.m_size, it.n_size, it.k_size] == [side; 3]
                && (it.ab_type, it.cr_type) == (factors, CooperativeScalarType::F32)
        })
    };
    let of_side = |side| CooperativeMatrices {
        side,
        f16: lists(side, CooperativeScalarType::F16) && features.contains(wgpu::Features::SHADER_F16),
        f32: lists(side, CooperativeScalarType::F32),
        subgroup,
        // naga's Metal writer passes the pointer on as it is, to a function that takes only scalars.
        vec4_arrays: api == Api::Vulkan,
    };
    [16, 8].map(of_side).into_iter().find(|it| usable && subgroup <= MAX_WIDTH && (it.f16 || it.f32))
}

/// One launch of `matrices.wgsl`, with one type of factor.
pub(super) struct Trial {
    pub claimed: CooperativeMatrices,
    pub is_f16: bool,
}

impl Trial {
    pub fn shader(&self) -> Result<Shader> {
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
            include_str!("matrices.wgsl")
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
