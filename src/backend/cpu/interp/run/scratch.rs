//! The memory that one machine has to itself: workgroup variables, large private ones, and its share of each tally.

use std::sync::atomic::Ordering;

use super::memory::{Sharing, Words};
use crate::backend::cpu::interp::program::{Program, RegionKind};
use crate::error::error;
use crate::{Error, Result};

/// Past this, or past a word for each invocation, clearing and adding up a copy for each thread may cost more
/// than the threads' contention.
const MAX_TALLY_WORDS: usize = 1 << 16;

pub(super) struct Scratch {
    /// Each of the program's regions, as this machine reaches it.
    pub regions: Vec<Words>,
    /// The workgroup variables, and then the rest. `regions` points into it.
    words: Vec<u32>,
    workgroup_words: usize,
    /// The regions that stand for a buffer, each with that buffer.
    tallies: Vec<(usize, Words)>,
}

impl Scratch {
    /// `buffers` are the uniform and the storage buffers.
    pub fn new(program: &Program, buffers: &[Words], grid: [u32; 3]) -> Result<Self, Box<Error>> {
        let invocations =
            grid.iter().fold(program.group_lanes(), |count, &groups| count.saturating_mul(groups as usize));
        let sizes = program.regions.iter().enumerate().map(|(index, region)| match region.kind {
            RegionKind::Workgroup { words } => [words, 0],
            RegionKind::Private { rows, row_words } => [0, rows * row_words as usize],
            RegionKind::Tally if buffers[index].len() <= MAX_TALLY_WORDS.min(invocations) => [0, buffers[index].len()],
            _ => [0, 0],
        });
        let [workgroup_words, other_words] = [0, 1].map(|k| sizes.clone().map(|size| size[k]).sum::<usize>());
        let len = workgroup_words + other_words;
        let mut words: Vec<u32> = bytemuck::try_zeroed_vec(len).map_err(|()| {
            error!(OutOfMemory, "the host has no room for the {} bytes of a kernel's variables", 4 * len)
        })?;
        let (first, mut ends) = (words.as_mut_ptr(), [0, workgroup_words]);
        let (mut regions, mut tallies) = (Vec::with_capacity(program.regions.len()), Vec::new());
        for (index, size) in sizes.enumerate() {
            let Some(part) = size.iter().position(|&size| size > 0) else {
                regions.push(buffers[index]);
                continue;
            };
            // SAFETY: the regions lie one after another in `words`, which only this machine reaches.
            regions.push(unsafe { Words::new(first.add(ends[part]), size[part], Sharing::Own) });
            ends[part] += size[part];
            tallies.extend(buffers.get(index).map(|&buffer| (index, buffer)));
        }
        Ok(Self { regions, words, workgroup_words, tallies })
    }

    pub fn clear_workgroup(&mut self) {
        // An empty `memset` of a dangling pointer takes a slow fault path on AVX-512: a sixth of a short chain's time.
        if self.workgroup_words > 0 {
            // SAFETY: this is the vector's own memory, written through a raw pointer so that those in `regions` stay valid.
            unsafe { self.words.as_mut_ptr().write_bytes(0, self.workgroup_words) };
        }
    }

    /// Adds what this machine has counted to the buffers. It is called once, at the end.
    pub fn add_up_tallies(&self) {
        for &(region, buffer) in &self.tallies {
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
