//! Stable sorting and the top k. As in the shader, elements become integer keys in the same order.
//!
//! An entry is a key above its position, so entries are distinct and any sort of them is stable.

use std::ops::{BitOr, Shl};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::block::{Grid, move_block, with_bits};
use super::engine::{Engine, Workload, parts};
use super::view::View;
use crate::layout::Walk;
use crate::{DType, Result};

/// The elements whose keys are made, and compared with the worst that can still be kept, together.
const CHUNK: usize = 64;

pub(super) struct Sort<'a> {
    pub op: &'static str,
    pub x: View<'a>,
    pub axis: usize,
    pub descending: bool,
    /// The sign bit and a float's infinity, in the element's highest word.
    pub sign_and_infinity: (u32, u32),
    /// The values and their positions, with one layout. They have as many along the axis as are kept.
    pub outputs: [View<'a>; 2],
}

/// The bits of an element, which are also wide enough for its key.
trait Bits: Copy + Ord + Default {
    type Entry: Copy + Ord + From<Self> + From<u32> + Shl<u32, Output = Self::Entry> + BitOr<Output = Self::Entry>;
    const MAX: Self;
    fn key(self, order: Order) -> Self;
    /// An entry's key and position.
    fn split(entry: Self::Entry) -> (Self, u32);
}

#[derive(Clone, Copy)]
struct Order {
    sign: u64,
    infinity: u64,
    /// All ones to sort descending.
    reversal: u64,
}

macro_rules! bits {
    ($($bits:ty, $entry:ty;)*) => {$(
        impl Bits for $bits {
            type Entry = $entry;
            const MAX: Self = <$bits>::MAX;

            /// Both zeros get one key, and every NaN the greatest.
            #[inline(always)]
            fn key(self, order: Order) -> Self {
                let (sign, infinity) = (order.sign as Self, order.infinity as Self);
                let magnitude = self & !sign;
                let number = if self >= sign { sign.wrapping_sub(magnitude) } else { sign | magnitude };
                let float = if magnitude > infinity { Self::MAX } else { number };
                (if infinity == 0 { self ^ sign } else { float }) ^ order.reversal as Self
            }

            #[inline(always)]
            fn split(entry: $entry) -> (Self, u32) {
                ((entry >> 32) as Self, entry as u32)
            }
        }
    )*};
}
bits!(u8, u64; u16, u64; u32, u64; u64, u128;);

impl Sort<'_> {
    /// `temporary` gives that many bytes until the op ends.
    ///
    /// # Safety
    /// Nothing else uses the outputs or writes the input meanwhile.
    pub unsafe fn compute(&self, engine: Engine, temporary: &dyn Fn(usize) -> Result<*mut u8>) -> Result<()> {
        let (x, output) = (self.x.layout, self.outputs[0].layout);
        let lines = Walk::new(&[&x.without(self.axis), &output.without(self.axis)]);
        let (len, kept) = (x.shape[self.axis], output.shape[self.axis]);
        // When the candidates fill this room, the worse ones are dropped.
        let room = len.min(2 * kept + CHUNK);
        let unit_cost = len.saturating_mul(16).saturating_add(room.saturating_mul(1024));
        let threads = engine.threads_for(unit_cost.saturating_mul(lines.len())).min(lines.len());
        let bytes = (room * self.x.dtype.size().max(4) * 2).next_multiple_of(64);
        let rooms = Grid::dense(temporary(threads * bytes)?, DType::U8, bytes);
        let next = AtomicUsize::new(0);
        let grain = lines.len().div_ceil(8 * threads);
        let load = Workload { op: self.op, units: threads, unit_cost: usize::MAX / threads, scratch: 0 };
        engine.spread(load, &|units, _| {
            for entries in units.flatten().map(|unit| rooms.row::<u8>(unit)) {
                let batches = std::iter::repeat_with(|| next.fetch_add(grain, Ordering::Relaxed));
                let batches = batches.take_while(|&first| first < lines.len());
                for at in batches.flat_map(|first| first..lines.len().min(first + grain)).map(|line| lines.locate(line))
                {
                    // SAFETY: each line is taken once, and each unit has its own room.
                    unsafe {
                        with_bits!(self.x.dtype, T => {
                            self.line::<T>(engine, [at[0], at[1]], std::slice::from_raw_parts_mut(entries.cast(), room))
                        })
                    }
                }
            }
        })
    }

    /// `starts` are the line's in the input and in the outputs.
    unsafe fn line<T: Bits>(&self, engine: Engine, starts: [usize; 2], entries: &mut [T::Entry]) {
        let (len, kept) = (self.x.layout.shape[self.axis], self.outputs[0].layout.shape[self.axis]);
        let x = self.x.grid(starts[0], [self.x.layout.strides[self.axis], 0]);
        let high_word = if size_of::<T>() == 8 { 32 } else { 0 };
        let order = Order {
            sign: u64::from(self.sign_and_infinity.0) << high_word,
            infinity: u64::from(self.sign_and_infinity.1) << high_word,
            reversal: if self.descending { u64::MAX } else { 0 },
        };
        // A later element needs a key below the worst that is kept, since it loses a tie.
        let (mut count, mut worst, mut keys) = (0, None, [T::default(); CHUNK]);
        for chunk in parts(CHUNK, len) {
            if count + chunk.len() > entries.len() {
                worst = Some(T::split(*entries[..count].select_nth_unstable(kept - 1).1).0);
                count = kept;
            }
            // SAFETY: the line has the chunk.
            let best = unsafe { make_keys(engine, x.at(chunk.start, 0), chunk.len(), order, &mut keys) };
            if worst.is_none_or(|worst| best < worst) {
                for (position, &key) in chunk.zip(&keys) {
                    entries[count] = T::Entry::from(key) << 32 | T::Entry::from(position as u32);
                    count += usize::from(worst.is_none_or(|worst| key < worst));
                }
            }
        }
        if count > kept {
            entries[..count].select_nth_unstable(kept - 1);
        }
        entries[..kept].sort_unstable();
        let [values, positions] = self.outputs.map(|view| view.grid(starts[1], [view.layout.strides[self.axis], 0]));
        for (rank, &entry) in entries[..kept].iter().enumerate() {
            let position = T::split(entry).1;
            // SAFETY: the position is in the line, and the outputs have a place for each that is kept.
            unsafe { (*values.row::<T>(rank), *positions.row(rank)) = (*x.row(position as usize), position) };
        }
    }
}

/// Sets the keys of the first `len` elements of a column, and gives the least.
unsafe fn make_keys<T: Bits>(engine: Engine, column: Grid, len: usize, order: Order, keys: &mut [T; CHUNK]) -> T {
    let (keys, mut from) = (keys.as_mut_ptr(), column.row::<T>(0));
    // SAFETY: the caller has the elements, and they fit the keys.
    unsafe {
        if column.steps[0] != 1 {
            move_block(engine.isa, column, Grid::dense(keys, column.dtype, 1), [len, 1]);
            from = keys;
        }
        engine.isa.vectorize(
            #[inline(always)]
            move || {
                let mut least = T::MAX;
                for at in 0..len {
                    let key = (*from.add(at)).key(order);
                    (*keys.add(at), least) = (key, least.min(key));
                }
                least
            },
        )
    }
}
