//! Builds the arguments of a tuned kernel, and launches it in pieces that fit the work budget.
//!
//! Every kernel's first parameter is `first_block`, which it adds to `blockIdx.x`, so a grid can be cut at any block.

use std::any::Any;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::BoundOp;
use super::source::Specialisation;
use crate::backend::Backend;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::command::Arguments;
use crate::backend::cuda::kernel::LoadedKernel;
use crate::cache::hash_of;
use crate::layout::{MAX_RANK, Walk};
use crate::{DType, Result};

/// The 32-bit words of a struct in `kernels/`. Such structs have their pointers first, so C puts no padding between
/// fields.
pub(super) type Words = ArrayVec<u32, 48>;

pub(super) fn words(pointers: &[u64], numbers: &[isize]) -> Words {
    let halves = pointers.iter().flat_map(|&address| [address as u32, (address >> 32) as u32]);
    halves.chain(numbers.iter().map(|&number| number as u32)).collect()
}

/// The value of `Type` in `common.cuh`.
pub(super) fn type_code(dtype: Option<DType>) -> isize {
    match dtype {
        None => 0,
        Some(DType::F16) => 2,
        Some(DType::BF16) => 3,
        Some(_) => 1,
    }
}

/// A kernel, and the arguments that have been added so far, in the order of its parameters.
pub(super) struct KernelLaunch {
    kernel: Specialisation,
    /// The first is `first_block`.
    arguments: Arguments,
    /// The grid is cut only at multiples of this many blocks.
    group: usize,
}

impl KernelLaunch {
    pub fn new(kernel: Specialisation) -> Self {
        // These capacities are enough for any kernel, so the vectors never reallocate.
        let arguments = Arguments { values: Vec::with_capacity(80), starts: Vec::with_capacity(16) };
        Self { kernel, arguments, group: 1 }.number(0)
    }

    /// Keeps each run of `group` blocks in one launch.
    pub fn in_groups_of(self, group: usize) -> Self {
        Self { group, ..self }
    }

    pub fn structure(mut self, words: &[u32]) -> Self {
        let Arguments { values, starts } = &mut self.arguments;
        starts.push(values.len());
        let pair = |pair: &[u32]| u64::from(pair[0]) | u64::from(*pair.get(1).unwrap_or(&0)) << 32;
        values.extend(words.chunks(2).map(pair));
        self
    }

    pub fn pointer(self, address: u64) -> Self {
        self.structure(&[address as u32, (address >> 32) as u32])
    }

    pub fn number(self, value: usize) -> Self {
        self.structure(&[value as u32])
    }

    pub fn float(self, value: f32) -> Self {
        self.structure(&[value.to_bits()])
    }

    /// Adds the `Walk` of `common.cuh`.
    pub fn walk(self, walk: &Walk) -> Self {
        let mut words = words(&[], &walk.origin.map(|start| start as isize));
        words.push(walk.axes.len() as u32);
        for axis in 0..MAX_RANK {
            let (size, strides) = walk.axes.get(axis).copied().unwrap_or_default();
            words.push(size as u32);
            words.extend(strides.map(|stride| stride as u32));
        }
        self.structure(&words)
    }

    /// Runs `blocks` thread blocks, which cost `work` in all.
    ///
    /// # Safety
    /// The arguments must match the kernel's parameters. With them, these blocks must access only live allocations of
    /// the op's device.
    pub unsafe fn run(mut self, bound: &BoundOp, blocks: usize, work: u64) -> Result<()> {
        if let Some(dry_run) = bound.workspace.dry_run() {
            let kernel = self.kernel;
            let compile = move |backend: &dyn Backend| {
                (backend as &dyn Any).downcast_ref().map_or(Ok(()), |cuda| load(cuda, &kernel).map(drop))
            };
            dry_run.note_kernel(hash_of(kernel), Box::new(compile));
            dry_run.note_launch(hash_of((kernel, blocks, &self.arguments.values)));
            return Ok(());
        }
        let (cuda, kernel) = (bound.cuda, load(bound.cuda, &self.kernel)?);
        let block_work = (work / blocks.max(1) as u64).max(1);
        let most = (cuda.limits.work_budget / block_work).clamp(1, i32::MAX as u64) as usize;
        let most = (most - most % self.group).max(self.group);
        for first in (0..blocks).step_by(most) {
            self.arguments.values[0] = first as u64;
            let count = most.min(blocks - first);
            let is_last = first + count == blocks;
            let arguments = if is_last { std::mem::take(&mut self.arguments) } else { self.arguments.clone() };
            let (grid, work) = ([count as u32, 1, 1], block_work * count as u64);
            // SAFETY: these blocks are among those for which the caller guarantees the arguments.
            unsafe { cuda.launch_kernel(&kernel, grid, self.kernel.threads as u32, arguments, work)? };
        }
        Ok(())
    }
}

/// The device's copy of a kernel, which is compiled and loaded at its first use.
fn load(cuda: &Cuda, kernel: &Specialisation) -> Result<Arc<LoadedKernel>> {
    cuda.tuned.kernels.get_or_make(kernel, || {
        let name = kernel.file.spec().kernel;
        let loaded = LoadedKernel::new(&cuda.stream, name, name, &kernel.source()?)?;
        loaded.with_shared_memory(kernel.shared_bytes as u32).map(Arc::new)
    })
}
