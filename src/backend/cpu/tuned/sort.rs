//! Stable sorting and top-k, one line for each thread at a time.
//!
//! As in the shader, each element becomes an unsigned integer key that sorts in the same order. An *entry* has the key
//! in its high bits and the element's position in its low 32. No two entries are equal, so an unstable sort of them is
//! a stable sort of the elements.
//!
//! Top-k collects candidates in a buffer of about 2k entries. Whenever that fills, a selection keeps the best k, and
//! the worst of those becomes the threshold for later elements.

use std::ops::{BitOr, Shl};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::block::{move_block, with_bits};
use super::engine::{Engine, Workload, parts};
use super::matrix::Matrix;
use super::view::View;
use crate::layout::Walk;
use crate::{DType, Result};

/// The keys that are made together, and skipped together if none of them beats the threshold.
const CHUNK: usize = 64;

pub(super) struct Sort<'a> {
    pub op: &'static str,
    pub x: View<'a>,
    pub axis: usize,
    pub descending: bool,
    /// The sign bit, and the bits of a float's infinity or else 0, in the element's highest word.
    pub sign_and_infinity: (u32, u32),
    /// The sorted values and their positions, which have one layout. Their size along the axis is the k of top-k.
    pub outputs: [View<'a>; 2],
}

/// The unsigned integer that holds an element's bits, and also its key.
trait SortBits: Copy + Ord + Default {
    type Entry: Copy + Ord + From<Self> + From<u32> + Shl<u32, Output = Self::Entry> + BitOr<Output = Self::Entry>;
    const MAX: Self;
    fn key(self, order: KeyOrder) -> Self;
    /// An entry's key and position.
    fn split(entry: Self::Entry) -> (Self, u32);
}

#[derive(Clone, Copy)]
struct KeyOrder {
    sign: u64,
    infinity: u64,
    /// All ones to sort descending.
    reversal: u64,
}

macro_rules! bits {
    ($($bits:ty, $entry:ty;)*) => {$(
        impl SortBits for $bits {
            type Entry = $entry;
            const MAX: Self = <$bits>::MAX;

            /// Both zeros get one key, and every NaN the greatest.
            #[inline(always)]
            fn key(self, order: KeyOrder) -> Self {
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
    /// `temporary` allocates that many bytes, aligned to a cache line, until the op ends.
    ///
    /// # Safety
    /// The outputs have the input's shape but along the axis. Nothing else uses them or writes the input meanwhile.
    pub unsafe fn compute(&self, engine: Engine, temporary: &dyn Fn(usize) -> Result<*mut u8>) -> Result<()> {
        let (x, output) = (self.x.layout, self.outputs[0].layout);
        let lines = Walk::new(&[&x.without(self.axis), &output.without(self.axis)]);
        let (len, kept) = (x.shape[self.axis], output.shape[self.axis]);
        // The capacity of each thread's buffer of candidates.
        let capacity = len.min(2 * kept + CHUNK);
        let unit_cost = len.saturating_mul(16).saturating_add(capacity.saturating_mul(1024));
        let threads = engine.threads_for(unit_cost.saturating_mul(lines.len())).min(lines.len());
        let bytes = (capacity * self.x.dtype.size().max(4) * 2).next_multiple_of(64);
        let buffers = Matrix::row_major(temporary(threads * bytes)?, DType::U8, bytes);
        let next = AtomicUsize::new(0);
        let grain = lines.len().div_ceil(8 * threads);
        let load = Workload { op: self.op, units: threads, unit_cost: usize::MAX / threads, scratch: 0 };
        engine.spread(load, &|units, _| {
            for entries in units.flatten().map(|unit| buffers.row_mut::<u8>(unit)) {
                let batches = std::iter::repeat_with(|| next.fetch_add(grain, Ordering::Relaxed));
                let batches = batches.take_while(|&first| first < lines.len());
                for at in batches.flat_map(|first| first..lines.len().min(first + grain)).map(|line| lines.locate(line))
                {
                    // SAFETY: the counter hands out each line once. Each unit has its own aligned buffer of `bytes`,
                    // which holds `room` entries, and `T` has the size of the dtype.
                    unsafe {
                        with_bits!(self.x.dtype, T => {
                            self.line::<T>(engine, [at[0], at[1]], std::slice::from_raw_parts_mut(entries.cast(), capacity))
                        })
                    }
                }
            }
        })
    }

    /// Sorts one line. `starts` are the offsets of its first element in the input and in the outputs.
    ///
    /// # Safety
    /// `starts` are those of one line, whose outputs nothing else uses, and `T` has the size of the input's dtype.
    unsafe fn line<T: SortBits>(&self, engine: Engine, starts: [usize; 2], entries: &mut [T::Entry]) {
        let (len, kept) = (self.x.layout.shape[self.axis], self.outputs[0].layout.shape[self.axis]);
        let x = self.x.matrix(starts[0], [self.x.layout.strides[self.axis], 0]);
        let high_word = if size_of::<T>() == 8 { 32 } else { 0 };
        let order = KeyOrder {
            sign: u64::from(self.sign_and_infinity.0) << high_word,
            infinity: u64::from(self.sign_and_infinity.1) << high_word,
            reversal: if self.descending { u64::MAX } else { 0 },
        };
        // `worst` is the threshold. A later element loses a tie, so its key must be strictly below that.
        let (mut count, mut worst, mut keys) = (0, None, [T::default(); CHUNK]);
        for chunk in parts(CHUNK, len) {
            if count + chunk.len() > entries.len() {
                worst = Some(T::split(*entries[..count].select_nth_unstable(kept - 1).1).0);
                count = kept;
            }
            // SAFETY: `chunk` is a range of at most `CHUNK` positions within the line.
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
        let [values, positions] = self.outputs.map(|view| view.matrix(starts[1], [view.layout.strides[self.axis], 0]));
        for (rank, &entry) in entries[..kept].iter().enumerate() {
            let position = T::split(entry).1;
            // SAFETY: every entry holds a position within the line, and `rank` is below the outputs' size along the
            // axis.
            unsafe { (*values.row_mut::<T>(rank), *positions.row_mut(rank)) = (*x.row(position as usize), position) };
        }
    }
}

/// Makes the keys of the first `len` elements of a column, and returns the least.
///
/// # Safety
/// `column` has `len` rows, `len` is at most [`CHUNK`], and `T` has the size of the column's dtype.
unsafe fn make_keys<T: SortBits>(
    engine: Engine,
    column: Matrix,
    len: usize,
    order: KeyOrder,
    keys: &mut [T; CHUNK],
) -> T {
    let (keys, mut from) = (keys.as_mut_ptr(), column.row::<T>(0));
    // SAFETY: `from` has `len` contiguous elements, in place or copied to `keys`, which has room for `CHUNK`.
    unsafe {
        if column.row_stride != 1 {
            move_block(engine.isa, column, Matrix::row_major(keys, column.dtype, 1), [len, 1]);
            from = keys.cast_const();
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
