//! The inner loops of loads and stores at addresses that differ among the lanes.
//!
//! They take all that they need as arguments. What a closure borrows is read again after each store.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::mask::Mask;
use crate::backend::cpu::interp::lane_op::CHUNK;

/// # Safety
/// `first` points to more than `last` words, and nothing writes those that the lanes reach.
#[inline(always)]
pub(super) unsafe fn gather(words: &mut [u32], addresses: &[u32], offset: u32, first: *const u32, last: u32) {
    for (words, addresses) in words.as_chunks_mut::<CHUNK>().0.iter_mut().zip(addresses.as_chunks::<CHUNK>().0) {
        let (start, mut gaps) = (addresses[0].wrapping_add(offset), 0);
        for (lane, &at) in addresses.iter().enumerate() {
            gaps |= at.wrapping_sub(lane as u32) ^ addresses[0];
        }
        // A row of a tile: the whole batch is not adjacent, but this chunk is.
        if gaps == 0 && u64::from(start) + CHUNK as u64 <= u64::from(last) + 1 {
            // SAFETY: the chunk is inside.
            *words = unsafe { first.add(start as usize).cast::<[u32; CHUNK]>().read() };
            continue;
        }
        for (word, at) in words.iter_mut().zip(addresses) {
            // SAFETY: the position is clamped to the region.
            *word = unsafe { first.add(at.wrapping_add(offset).min(last) as usize).read() };
        }
    }
}

/// Only the lanes that are on, and atomically.
#[inline(always)]
pub(super) fn gather_each(words: &mut [u32], addresses: &[u32], offset: u32, cells: &[AtomicU32], mask: &Mask) {
    mask.for_each(
        #[inline(always)]
        |lane| words[lane] = cells.get(addresses[lane].wrapping_add(offset) as usize).map_or(0, |it| it.load(Relaxed)),
    );
}

#[inline(always)]
pub(super) fn scatter(words: &[u32], addresses: &[u32], offset: u32, cells: &[AtomicU32], mask: &Mask) {
    mask.for_each(
        #[inline(always)]
        |lane| {
            if let Some(cell) = cells.get(addresses[lane].wrapping_add(offset) as usize) {
                cell.store(words[lane], Relaxed);
            }
        },
    );
}
