//! The inner loops of loads and stores at addresses that differ among the lanes.
//!
//! They take everything as arguments, because the compiler would reload a closure's captures after each store.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::mask::Mask;
use crate::backend::cpu::interp::lane_op::CHUNK;

/// Loads a word for every lane, active or not. Addresses past `last` read that word instead.
///
/// # Safety
/// `first` must point to `last + 1` aligned words, and no other thread may be writing a word that any lane addresses.
#[inline(always)]
pub(super) unsafe fn gather(words: &mut [u32], addresses: &[u32], offset: u32, first: *const u32, last: u32) {
    for (words, addresses) in words.as_chunks_mut::<CHUNK>().0.iter_mut().zip(addresses.as_chunks::<CHUNK>().0) {
        let (start, mut gaps) = (addresses[0].wrapping_add(offset), 0);
        for (lane, &at) in addresses.iter().enumerate() {
            gaps |= at.wrapping_sub(lane as u32) ^ addresses[0];
        }
        // A chunk of adjacent addresses, such as a row of a tile, is one vector load.
        if gaps == 0 && u64::from(start) + CHUNK as u64 <= u64::from(last) + 1 {
            // SAFETY: the test above puts the chunk's last word at or before `last`, and the lanes address all of it.
            *words = unsafe { first.add(start as usize).cast::<[u32; CHUNK]>().read() };
            continue;
        }
        for (word, at) in words.iter_mut().zip(addresses) {
            // SAFETY: the position is clamped to `last`, so it is one of the words that the caller vouches for.
            *word = unsafe { first.add(at.wrapping_add(offset).min(last) as usize).read() };
        }
    }
}

/// Loads a word for each active lane, with relaxed atomics. An address out of bounds gives zero.
#[inline(always)]
pub(super) fn gather_each(words: &mut [u32], addresses: &[u32], offset: u32, cells: &[AtomicU32], mask: &Mask) {
    mask.for_each(
        #[inline(always)]
        |lane| words[lane] = cells.get(addresses[lane].wrapping_add(offset) as usize).map_or(0, |it| it.load(Relaxed)),
    );
}

/// Stores a word for each active lane, with relaxed atomics. A store out of bounds is dropped.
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
