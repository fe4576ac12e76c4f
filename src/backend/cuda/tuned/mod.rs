//! CUDA's tuned paths: cuBLAS, and the hand-written kernels in `kernels/`.
//!
//! Each path returns `false` for an op that it does not handle, which then runs its translated shader. Choices that
//! affect only speed come from CUDA's row of the tuning table, and temporary memory from the op's [`Workspace`].

pub(super) mod attention;
mod conv;
mod cublas;
mod cublas_gemm;
mod cublas_handle;
mod launch;
mod lines;
mod matmul;
mod matmul_tiles;
mod product;
mod rows;
pub(super) mod source;
#[cfg(test)]
mod tests;
pub(super) mod tile_shapes;
#[cfg(test)]
pub(super) mod tile_tests;
mod tiles;
pub(super) mod trial;

use std::sync::Arc;

use arrayvec::ArrayVec;

pub(super) use self::cublas_gemm::GemmCall;
use self::cublas_handle::LazyCublas;
use self::source::Specialisation;
use super::Cuda;
use super::kernel::LoadedKernel;
use super::memo::Memo;
use crate::Result;
use crate::backend::{Binding, Memory, Workspace};
use crate::op::tuning::CudaTuning;
use crate::op::{Kind, Op};

/// The most F32 values that an op's partial results may take, which is 32 MiB. Chosen by reasoning, and not measured.
const MAX_SCRATCH_FLOATS: usize = 8 << 20;

/// What one device's tuned paths keep between ops.
pub(super) struct TunedState {
    /// The kernels that have been loaded.
    pub kernels: Memo<Specialisation, Arc<LoadedKernel>>,
    pub cublas: LazyCublas,
    arrivals: tiles::Arrivals,
}

impl TunedState {
    pub fn new(uses_cublas: bool) -> Self {
        Self { kernels: Memo::new(), cublas: LazyCublas::new(uses_cublas), arrivals: tiles::Arrivals::default() }
    }
}

/// An op with its buffers, as a tuned path sees it.
///
/// The device has checked that each view in `op` lies within its buffer, and [`run`] that the output is dense.
struct BoundOp<'a> {
    cuda: &'a Cuda,
    tuning: &'a CudaTuning,
    workspace: &'a dyn Workspace,
    op: &'a Op,
    inputs: &'a [Binding<'a>],
    output: &'a Binding<'a>,
    input_addresses: ArrayVec<u64, { Op::MAX_INPUTS }>,
    output_address: u64,
}

/// Temporary F32 memory, which the workspace holds until the op ends.
struct Scratch {
    memory: Memory,
    bytes: u64,
    address: u64,
}

impl Scratch {
    fn binding(&self) -> Binding<'_> {
        Binding { memory: &self.memory, bytes: 0..self.bytes }
    }
}

impl BoundOp<'_> {
    /// The device address of an optional input's buffer, or a null pointer.
    fn address(&self, input: Option<usize>) -> u64 {
        input.map_or(0, |input| self.input_addresses[input])
    }

    /// Room for `floats` values. It is `None` if that is too many, or if the device or its `memory_limit` has no room.
    fn scratch(&self, floats: usize) -> Result<Option<Scratch>> {
        if floats > MAX_SCRATCH_FLOATS {
            return Ok(None);
        }
        let bytes = (4 * floats as u64).next_multiple_of(16);
        let memory = match self.workspace.temporary(bytes) {
            Err(fault) if fault.is_out_of_memory() => return Ok(None),
            memory => memory?,
        };
        let address = address(self.cuda, self.workspace, &Binding { memory: &memory, bytes: 0..bytes })?;
        Ok(Some(Scratch { memory, bytes, address }))
    }
}

/// The device address of a binding. A dry run has the same one for all, so that its launches' hashes do not depend on
/// which buffers it got.
fn address(cuda: &Cuda, workspace: &dyn Workspace, binding: &Binding) -> Result<u64> {
    if workspace.dry_run().is_some() { Ok(1 << 32) } else { cuda.address(binding) }
}

/// Computes `op`, or declines with `false`.
pub(super) fn run(
    cuda: &Cuda,
    op: &Op,
    inputs: &[Binding],
    output: &Binding,
    workspace: &dyn Workspace,
) -> Result<bool> {
    let bind = || -> Result<BoundOp> {
        let input_addresses = inputs.iter().map(|input| address(cuda, workspace, input)).collect::<Result<_>>()?;
        let tuning = workspace.tuning().cuda.as_ref().unwrap_or(&CudaTuning::DEFAULT);
        let output_address = address(cuda, workspace, output)?;
        Ok(BoundOp { cuda, tuning, workspace, op, inputs, output, input_addresses, output_address })
    };
    let is_dense = |spec: &crate::op::Spec| spec.layout.offset == 0 && spec.layout.is_contiguous();
    if op.inputs.iter().any(|spec| spec.layout.is_empty()) {
        return Ok(false);
    }
    match &op.kind {
        Kind::Conv(family) => conv::run(&bind()?, family),
        Kind::Attention(family) => attention::run(&bind()?, family),
        _ if !op.outputs.iter().all(is_dense) => Ok(false),
        Kind::Matmul(family) => matmul::run(&bind()?, family),
        Kind::Reduce(family) => rows::reduce(&bind()?, family),
        Kind::Softmax(family) => rows::softmax(&bind()?, family),
        Kind::Norm(family) => rows::norm(&bind()?, family),
        _ => Ok(false),
    }
}
