//! What the tuned kernels run on: an instruction set, a pool of threads, and each thread's scratch memory.
//!
//! A kernel describes its work as a [`Workload`] of equal units, and [`Engine::spread`] shares those among the threads.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::simd::{MAX_LANES, Vector, with_vector};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::error::ensure;

/// The least work that is worth a task of its own, in multiply-adds. It takes about 2 µs, against the 1 µs that a
/// spinning worker needs to join in.
const TASK_COST: usize = 1 << 18;

/// An op that touches more bytes than this writes its results with non-temporal stores, since they would be evicted
/// before their next use anyway. With last-level caches of 32 and 48 MiB, that starts to pay between 16 and 24 MiB.
pub(super) const CACHED_BYTES: usize = 20 << 20;

/// The most floats of scratch memory that a kernel should use, since a thread keeps it. That is 4 MiB.
pub(super) const MAX_SCRATCH: usize = 1 << 20;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "used through pointers")] [f32; MAX_LANES]);

thread_local! {
    /// Each thread keeps its scratch memory from op to op. The kernels' block sizes keep it within [`MAX_SCRATCH`].
    static SCRATCH: Cell<Vec<CacheLine>> = const { Cell::new(Vec::new()) };
}

/// Uninitialised floats on the stack, aligned to a cache line.
#[repr(align(64))]
pub(super) struct Floats<const N: usize>(MaybeUninit<[f32; N]>);

impl<const N: usize> Floats<N> {
    pub const UNSET: Self = Self(MaybeUninit::uninit());

    pub fn start(&mut self) -> *mut f32 {
        self.0.as_mut_ptr().cast()
    }
}

#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Engine<'a> {
    pub isa: Isa,
    pub threads: &'a Threads,
}

/// Work that is divided into units of equal cost, each of which any thread may do.
pub(super) struct Workload {
    /// The op's name, for errors.
    pub op: &'static str,
    pub units: usize,
    /// The cost of a unit, as the number of multiply-adds that take as long.
    pub unit_cost: usize,
    /// The floats of scratch memory that each thread needs.
    pub scratch: usize,
}

/// The units that one thread does, as ranges of their indices.
pub(super) type Units<'a> = &'a mut dyn Iterator<Item = Range<usize>>;

impl Engine<'_> {
    /// The columns of the GEMM microkernel's tile, which is also the width of a packed panel.
    pub fn panel_width(self) -> usize {
        with_vector!(self.isa, V => V::LANES * V::TILE_VECTORS)
    }

    /// How many threads work of this many multiply-adds can keep busy. Small work leaves the pool alone.
    pub fn threads_for(self, cost: usize) -> usize {
        match cost / TASK_COST {
            0 | 1 => 1,
            tasks => tasks.min(self.threads.count()),
        }
    }

    /// Calls `worker` on each thread that takes part, with that thread's units and scratch memory. Every unit goes to
    /// exactly one thread. The scratch is aligned to a cache line, and holds whatever an earlier op left in it.
    pub(super) fn spread(self, load: Workload, worker: &(dyn Fn(Units, *mut f32) + Sync)) -> Result<()> {
        let tasks = load.units.saturating_mul(load.unit_cost) / TASK_COST;
        let grain = load.units.div_ceil(tasks.max(1)).max(1);
        let lines = load.scratch.div_ceil(MAX_LANES);
        let short_of_memory = AtomicBool::new(false);
        self.threads.share(load.units.div_ceil(grain), |tasks| {
            let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
            if scratch.len() < lines {
                scratch = Vec::new();
                if scratch.try_reserve_exact(lines).is_err() {
                    return short_of_memory.store(true, Ordering::Relaxed);
                }
                scratch.resize(lines, CacheLine([0.0; MAX_LANES]));
            }
            let mut units = tasks.map(|task| part(task, grain, load.units));
            worker(&mut units, scratch.as_mut_ptr().cast());
            // This fails only on a thread that is exiting, and the scratch is then freed.
            let _ = SCRATCH.try_with(|kept| kept.set(scratch));
        });
        ensure!(
            !short_of_memory.into_inner(),
            OutOfMemory,
            "the host cannot allocate {} bytes of working memory for {}",
            lines * size_of::<CacheLine>(),
            load.op
        );
        Ok(())
    }
}

/// Chunk number `index` when `0..total` is cut into chunks of `size`. The last chunk may be shorter.
#[inline]
pub(super) fn part(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// Cuts `0..total` into chunks of `size`. The last chunk may be shorter.
#[inline]
pub(super) fn parts(size: usize, total: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total).step_by(size).map(move |start| start..total.min(start + size))
}

/// The chunk size, a multiple of `unit`, that cuts `total` most evenly into chunks of about `most` or less.
pub(super) fn even_size(total: usize, most: usize, unit: usize) -> usize {
    let total = total.max(1);
    total.div_ceil(total.div_ceil(most.max(1))).next_multiple_of(unit)
}
