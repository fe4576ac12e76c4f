//! The CPU interpreter, which runs any WGSL compute shader from naga's IR.
//!
//! It interprets in the style of a GPU. Each invocation is a *lane*, and each instruction runs for a *batch* of up to
//! [`MAX_LANES`] lanes in one SIMD loop, so the cost of dispatching the instruction is shared among them. A batch is
//! one workgroup, or several if the shader cannot tell where one ends. Batches are shared among threads.
//!
//! 1. **Compiling** ([`mod@compile`]) turns the module into a [`LaneProgram`], once. Calls are inlined, each vector,
//!    matrix and struct becomes one register for each scalar, and constants are folded. What is the same for every
//!    workgroup moves into a setup block, which a thread runs once for each launch.
//! 2. **Registers** hold one scalar for each lane, in the cheapest form that fits at run time: uniform, affine in the
//!    lane number, a view of a buffer, or an array of lanes (`run/value.rs`). So `y[i] = x[i] + 1.0` computes `i` once
//!    for the whole batch, and reads `x` in place.
//! 3. **Masks** implement control flow. A branch on which the lanes disagree runs both sides, each with only its own
//!    lanes *active*. `break`, `continue` and `return` deactivate lanes until their scope ends. Arithmetic runs for all
//!    lanes, but stores and assignments respect the mask. Lanes run in lockstep, so a barrier has nothing to wait for.
//! 4. **Running** (`run`) gives each thread a [`Machine`], with its own registers and workgroup memory. An access out
//!    of bounds reads an unspecified value or is dropped, so no shader can reach other memory.
//! 5. **Checked mode** runs the batches in order on one thread, and a [`Checker`] follows every access. It reports the
//!    faults that only a real GPU would expose, such as data races. **Loose mode** ([`loose`]) is its counterpart for
//!    accuracy: float arithmetic is as inexact as WGSL allows.
//!
//! `docs/interpreter.md` describes what users' kernels get, and both modes.

mod compile;
mod functions;
mod half;
mod lane_op;
mod loose;
mod operators;
mod program;
mod run;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;

pub(super) use self::half::{round_to_half, to_half};
pub(super) use compile::compile;
pub(super) use program::LaneProgram;
pub(super) use run::{Checker, Sharing, Words, Written};

use super::isa::Isa;
use super::threads::Threads;
use crate::Result;
use run::Machine;

/// The most lanes in a batch: enough to hide an instruction's dispatch, and few enough that a dozen live registers of 4
/// KiB each fit a 48 KiB L1 cache.
const MAX_LANES: usize = 1024;
/// The size of a subgroup, as on most GPUs. A ballot is then one word.
const SUBGROUP_LANES: usize = 32;
/// A cooperative matrix is spread over a subgroup's lanes in *fragments*, which are registers. Counted by rows, element
/// `fragment * SUBGROUP_LANES + (lane ^ MATRIX_LANE_XOR)` is in that lane of that fragment. A GPU may give any element to
/// any lane, so this order is one that a shader's own accesses are unlikely to share, which would hide a race.
const MATRIX_LANE_XOR: usize = 0b10101;
/// The least work that is worth a task of its own, in the unit of `Limits::work_budget`. It is an estimate of some tens
/// of microseconds, which is what waking another thread costs.
const TASK_WORK: u64 = 1 << 22;

impl LaneProgram {
    /// The number of invocations in one workgroup.
    fn group_lanes(&self) -> usize {
        self.workgroup_size.iter().product::<u32>() as usize
    }

    fn groups_in_batch(&self) -> usize {
        if self.merges_groups { MAX_LANES / self.group_lanes() } else { 1 }
    }

    /// The number of batches when a grid's workgroups are cut along x. The last batch of each row may be shorter.
    fn batches(&self, [x, y, z]: [u32; 3]) -> usize {
        (x as usize).div_ceil(self.groups_in_batch()) * y as usize * z as usize
    }

    /// Runs the grid. `buffers` are the uniform and the storage buffers, and `work` is the launch's estimated cost.
    pub(super) fn run(&self, isa: Isa, threads: &Threads, buffers: &[Words], grid: [u32; 3], work: u64) -> Result<()> {
        let batches = self.batches(grid);
        let per_task = batches.div_ceil((work / TASK_WORK).clamp(1, batches as u64) as usize);
        let (failure, out_of_memory, has_run) = (OnceLock::new(), OnceLock::new(), OnceLock::new());
        threads.share(batches.div_ceil(per_task), |tasks| match Machine::new(self, isa, buffers, grid, None) {
            Ok(mut machine) => {
                has_run.get_or_init(|| ());
                let mut indices = tasks.flat_map(|task| task * per_task..batches.min((task + 1) * per_task));
                if let Err(error) = indices.try_for_each(|index| machine.run_batch(index)) {
                    failure.get_or_init(|| *error);
                }
            }
            Err(error) => drop(out_of_memory.set(*error)),
        });
        // A thread that cannot allocate a machine takes no task. That is an error only if no other thread could either.
        failure.into_inner().or(out_of_memory.into_inner().filter(|_| has_run.get().is_none())).map_or(Ok(()), Err)
    }

    /// Runs the grid in order on this thread, and fails with every distinct fault that it meets.
    pub(super) fn run_checked(&self, isa: Isa, buffers: &[Words], grid: [u32; 3], checker: Checker) -> Result<()> {
        let mut machine = Machine::new(self, isa, buffers, grid, Some(checker)).map_err(|error| *error)?;
        (0..self.batches(grid)).try_for_each(|index| machine.run_batch(index)).map_err(|error| *error)?;
        machine.finish()
    }
}
