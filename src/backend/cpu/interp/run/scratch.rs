//! The memory that one machine has to itself: workgroup variables, large private variables, and its own copy of each
//! buffer that is only added to.

use std::sync::atomic::Ordering;

use super::memory::{Sharing, Words};
use crate::backend::cpu::interp::program::{LaneProgram, RegionKind};
use crate::error::error;
use crate::{Error, Result};

/// The longest buffer of which each thread accumulates its own copy. Past this, or past one word for each invocation,
/// clearing and summing the copies may cost more than the threads' contention. The value is an estimate.
const MAX_ACCUMULATOR_WORDS: usize = 1 << 16;

pub(super) struct Scratch {
    /// Each of the program's regions, as this machine reaches it.
    pub regions: Vec<Words>,
    /// The workgroup variables, and then the rest. `regions` points into it.
    words: Vec<u32>,
    workgroup_words: usize,
    /// The regions that are this machine's copy of a buffer, each with that buffer.
    accumulators: Vec<(usize, Words)>,
}

impl Scratch {
    /// `buffers` are the uniform and the storage buffers.
    pub fn new(program: &LaneProgram, buffers: &[Words], grid: [u32; 3]) -> Result<Self, Box<Error>> {
        let invocations =
            grid.iter().fold(program.group_lanes(), |count, &groups| count.saturating_mul(groups as usize));
        // Each region's words in the workgroup part of `words`, and in the other part.
        let sizes = program.regions.iter().enumerate().map(|(index, region)| match region.kind {
            RegionKind::Workgroup { words } => [words, 0],
            RegionKind::Private { rows, row_words } => [0, rows * row_words as usize],
            RegionKind::Accumulator if buffers[index].len() <= MAX_ACCUMULATOR_WORDS.min(invocations) => {
                [0, buffers[index].len()]
            }
            _ => [0, 0],
        });
        let [workgroup_words, other_words] = [0, 1].map(|k| sizes.clone().map(|size| size[k]).sum::<usize>());
        let len = workgroup_words + other_words;
        let mut words: Vec<u32> = bytemuck::try_zeroed_vec(len).map_err(|()| {
            error!(OutOfMemory, "the host has no room for the {} bytes of a kernel's variables", 4 * len)
        })?;
        let (first, mut ends) = (words.as_mut_ptr(), [0, workgroup_words]);
        let (mut regions, mut accumulators) = (Vec::with_capacity(program.regions.len()), Vec::new());
        for (index, size) in sizes.enumerate() {
            let Some(part) = size.iter().position(|&size| size > 0) else {
                regions.push(buffers[index]);
                continue;
            };
            // SAFETY: the sizes sum to the length of `words`, so this region is a nonempty part of it that overlaps no
            // other. `Scratch` keeps the vector, never resizes it, and is used by one thread.
            regions.push(unsafe { Words::new(first.add(ends[part]), size[part], Sharing::Own) });
            ends[part] += size[part];
            accumulators.extend(buffers.get(index).map(|&buffer| (index, buffer)));
        }
        Ok(Self { regions, words, workgroup_words, accumulators })
    }

    pub fn clear_workgroup(&mut self) {
        // On AVX-512, an empty `memset` of a dangling pointer takes a slow fault path, which cost a short chain a sixth
        // of its time.
        if self.workgroup_words > 0 {
            // SAFETY: the vector has at least `workgroup_words` words. Writing through a raw pointer, not a slice,
            // keeps the pointers in `regions` valid.
            unsafe { self.words.as_mut_ptr().write_bytes(0, self.workgroup_words) };
        }
    }

    /// Adds this machine's copies to their buffers. It is called once, when the machine is dropped.
    pub fn flush_accumulators(&self) {
        for &(region, buffer) in &self.accumulators {
            for at in 0..buffer.len() as u32 {
                if let (count @ 1.., Some(total)) =
                    (self.regions[region].read(at, false), buffer.writable_cells().get(at as usize))
                {
                    total.fetch_add(count as u32, Ordering::Relaxed);
                }
            }
        }
    }
}
