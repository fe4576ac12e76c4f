//! A lane-vectorised interpreter of naga IR: each instruction runs for a workgroup or several, in a SIMD loop.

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
pub(super) use program::Program;
pub(super) use run::{Checker, Sharing, Words, Written};

use super::isa::Isa;
use super::threads::Threads;
use crate::Result;
use run::Machine;

/// Enough lanes to hide an instruction's dispatch, and few enough that a dozen live registers fit a 48 KiB L1 cache.
const MAX_LANES: usize = 1024;
/// As on most GPUs. A ballot is then one word.
const SUBGROUP_LANES: usize = 32;
/// The work that pays for waking another thread, in the unit of `Limits::work_budget`: some tens of microseconds.
const TASK_WORK: u64 = 1 << 22;

impl Program {
    fn group_lanes(&self) -> usize {
        self.workgroup_size.iter().product::<u32>() as usize
    }

    fn groups_in_batch(&self) -> usize {
        if self.merges_groups { MAX_LANES / self.group_lanes() } else { 1 }
    }

    /// Runs the grid. `buffers` are the uniform and the storage buffers, and `work` is the launch's estimated cost.
    pub(super) fn run(&self, isa: Isa, threads: &Threads, buffers: &[Words], grid: [u32; 3], work: u64) -> Result<()> {
        let batches = Batches::new(self, grid);
        let per_task = batches.count.div_ceil((work / TASK_WORK).clamp(1, batches.count as u64) as usize);
        let (failure, refusal, has_run) = (OnceLock::new(), OnceLock::new(), OnceLock::new());
        threads.share(batches.count.div_ceil(per_task), |tasks| match Machine::new(self, isa, buffers, grid, None) {
            Ok(mut machine) => {
                has_run.get_or_init(|| ());
                let mut indices = tasks.flat_map(|task| task * per_task..batches.count.min((task + 1) * per_task));
                if let Err(error) = indices.try_for_each(|index| batches.run(&mut machine, index)) {
                    failure.get_or_init(|| *error);
                }
            }
            Err(error) => drop(refusal.set(*error)),
        });
        // A thread with no memory for a machine leaves every task to the others.
        failure.into_inner().or(refusal.into_inner().filter(|_| has_run.get().is_none())).map_or(Ok(()), Err)
    }

    /// Runs the grid in order on this thread, and fails with every distinct fault that it meets.
    pub(super) fn run_checked(&self, isa: Isa, buffers: &[Words], grid: [u32; 3], checker: Checker) -> Result<()> {
        let batches = Batches::new(self, grid);
        let mut machine = Machine::new(self, isa, buffers, grid, Some(checker)).map_err(|error| *error)?;
        (0..batches.count).try_for_each(|index| batches.run(&mut machine, index)).map_err(|error| *error)?;
        machine.finish()
    }
}

/// A grid, cut along x into the runs of workgroups that share the lanes.
struct Batches {
    grid: [u32; 3],
    groups_in_batch: usize,
    batches_in_row: usize,
    count: usize,
}

impl Batches {
    fn new(program: &Program, grid: [u32; 3]) -> Self {
        let groups_in_batch = program.groups_in_batch();
        let batches_in_row = (grid[0] as usize).div_ceil(groups_in_batch);
        Self { grid, groups_in_batch, batches_in_row, count: batches_in_row * grid[1] as usize * grid[2] as usize }
    }

    fn run(&self, machine: &mut Machine, index: usize) -> Result<(), Box<crate::Error>> {
        let (row, x) = (index / self.batches_in_row, index % self.batches_in_row * self.groups_in_batch);
        let (y, z) = (row % self.grid[1] as usize, row / self.grid[1] as usize);
        machine.run_groups([x, y, z].map(|id| id as u32), self.groups_in_batch.min(self.grid[0] as usize - x))
    }
}
