//! The arguments of a tuned kernel, and its launch in pieces that fit the work budget.

use std::ffi::c_void;

use arrayvec::ArrayVec;

use super::source::Specialisation;
use crate::backend::cuda::Cuda;
use crate::layout::{MAX_RANK, Walk};
use crate::sync::lock;
use crate::{DType, Result};

/// A struct of the kernels as its words, pointers first, so that C adds no padding between them.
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

pub(super) struct Call {
    kernel: Specialisation,
    /// Each argument starts a new one of these. The first is the number of the launch's first block.
    values: ArrayVec<u64, 64>,
    starts: ArrayVec<usize, 16>,
}

impl Call {
    pub fn new(kernel: Specialisation) -> Self {
        Self { kernel, values: ArrayVec::new(), starts: ArrayVec::new() }.number(0)
    }

    pub fn structure(mut self, words: &[u32]) -> Self {
        self.starts.push(self.values.len());
        let pair = |pair: &[u32]| u64::from(pair[0]) | u64::from(*pair.get(1).unwrap_or(&0)) << 32;
        self.values.extend(words.chunks(2).map(pair));
        self
    }

    pub fn pointer(self, address: u64) -> Self {
        self.structure(&words(&[address], &[]))
    }

    pub fn number(self, value: usize) -> Self {
        self.structure(&[value as u32])
    }

    pub fn float(self, value: f32) -> Self {
        self.structure(&[value.to_bits()])
    }

    pub fn walk(self, walk: &Walk) -> Self {
        let mut words = words(&[], &walk.origin.map(|start| start as isize));
        words.push(walk.axes.len() as u32);
        for axis in 0..MAX_RANK {
            let (size, steps) = walk.axes.get(axis).copied().unwrap_or_default();
            words.push(size as u32);
            words.extend(steps.map(|step| step as u32));
        }
        self.structure(&words)
    }

    /// Runs `blocks` blocks, which cost `work` in all.
    ///
    /// # Safety
    /// The arguments must be those that the kernel declares, and describe memory that this device holds.
    pub unsafe fn launch(mut self, cuda: &Cuda, blocks: usize, work: u64) -> Result<()> {
        let recipe = self.kernel.file.recipe();
        let known = lock(&cuda.tuned.kernels).get(&self.kernel).cloned();
        let kernel = match known {
            Some(kernel) => kernel,
            None => {
                let kernel = cuda.kernel(recipe.kernel, &self.kernel.source()?)?;
                lock(&cuda.tuned.kernels).insert(self.kernel, kernel.clone());
                kernel
            }
        };
        let block_work = (work / blocks.max(1) as u64).max(1);
        let most = (cuda.limits.work_budget / block_work).clamp(1, i32::MAX as u64) as usize;
        for first in (0..blocks).step_by(most) {
            self.values[0] = first as u64;
            let values = self.values.as_mut_ptr();
            let mut arguments: ArrayVec<*mut c_void, 16> =
                self.starts.iter().map(|&start| values.wrapping_add(start).cast()).collect();
            let count = most.min(blocks - first);
            let (grid, work) = ([count as u32, 1, 1], block_work * count as u64);
            // SAFETY: the caller vouches for the arguments.
            unsafe { cuda.launch_kernel(&kernel, grid, recipe.threads, &mut arguments, work)? };
        }
        Ok(())
    }
}
