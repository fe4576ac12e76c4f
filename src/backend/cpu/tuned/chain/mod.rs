//! Evaluates fused elementwise chains of F32, F16, BF16 and Bool, with the same bits as their shaders.
//!
//! `program` translates a chain for the accumulator machine in `machine`, and this file feeds that machine. Elements
//! are visited in the output's memory order, a block at a time. Long rows of F32 are used in place, and any other view
//! is converted through a buffer that stays in L1.

mod machine;
mod program;
mod stream;

use std::ops::Range;

pub(super) use program::Operation;
pub(super) use stream::Stream;

use super::engine::{CACHED_BYTES, Engine, Floats, part};
use super::simd::{MAX_LANES, Vector, with_vector};
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::op::{Chain, Step};
use machine::{LINE, MAX_TILE, Places, Tiles};
use program::ChainProgram;

/// The most elements that go through a buffer at once. Rows of over half this length are used in place.
const BLOCK: usize = 4 * MAX_TILE;
/// The floats of a buffer. It holds a block that starts anywhere in a period of up to a block, and one spare vector.
const BUFFER: usize = 2 * BLOCK + MAX_LANES;
/// Up to this many elements, no chain is worth a second thread.
pub(super) const MAX_SMALL: usize = 1024;
/// The least work that is worth a task of its own, in elements times simple operations. It takes about 2 µs.
const TASK_COST: usize = 1 << 16;
/// The cost of an [`Operation::Call`], in simple operations. It is a rough estimate.
const CALL_COST: usize = 8;
/// A chain that touches more bytes than this is taken to miss the cores' private caches, so its inputs are prefetched.
const NEAR_BYTES: usize = 4 << 20;

/// Writes the chain's `len` values to `output`, or declines with `None`. It never stops halfway, so an input that it
/// overwrites is never lost.
///
/// # Safety
/// `inputs` are the chain's, in order, and each stream has `len` valid elements. Nothing else uses the output's
/// elements or writes the inputs' meanwhile. An input may share memory with the output only if it is the same view.
pub(super) unsafe fn run(engine: Engine, chain: &Chain, inputs: &[Stream], output: &Stream, len: usize) -> Option<()> {
    let mut program = ChainProgram::default();
    program.translate(chain, engine.isa)?;
    let evaluation = Evaluation { chain, program: &program, inputs, output, len };
    let operations = program.instructions.iter().map(|instruction| match instruction.operation {
        Operation::Call(_) => CALL_COST,
        _ => 1,
    });
    let cost = operations.sum::<usize>() + 2 * (inputs.len() + 1);
    let needs_buffers = inputs.iter().chain([output]).any(|stream| Access::of(stream).is_buffered());
    let work = |ranges: &mut dyn Iterator<Item = Range<usize>>| {
        // SAFETY: the caller guarantees the streams, the threads get disjoint ranges within `0..len`, and `buffers` is
        // null only if no stream needs one.
        let mut work = |buffers| with_vector!(engine.isa, V => unsafe { evaluation.work::<V>(ranges, buffers) });
        if needs_buffers { with_buffers(&mut work) } else { work(std::ptr::null_mut()) }
    };
    match len.saturating_mul(cost) / TASK_COST {
        0 | 1 => work(&mut std::iter::once(0..len)),
        tasks => {
            let size = len.div_ceil(tasks).next_multiple_of(BLOCK);
            engine.threads.share(len.div_ceil(size), |tasks| work(&mut tasks.map(|task| part(task, size, len))));
        }
    }
    Some(())
}

/// As [`run`], for operands of up to [`MAX_SMALL`] contiguous floats, where making streams would cost more than the
/// work. `input` gives the start of each input.
///
/// # Safety
/// Each input has `len` readable floats, and `output` has `len` writable ones that nothing else uses. An input overlaps
/// the output only if it starts at the same address.
#[inline]
pub(super) unsafe fn run_small(
    isa: Isa,
    chain: &Chain,
    input: impl Fn(usize) -> *const f32,
    output: *mut f32,
    len: usize,
) -> Option<()> {
    let mut program = ChainProgram::default();
    program.translate(chain, isa)?;
    // SAFETY: the loop gives each input's place a run of `len` floats, `tiles` outlives `places`, and the caller
    // guarantees the output.
    with_vector!(isa, V => unsafe {
        let mut tiles = Tiles::UNSET;
        let mut places = Places::new::<V>(&mut tiles, chain);
        for (place, step) in (0..).zip(&chain.steps) {
            if let Step::Load { input: position, .. } = *step {
                places.set_run(place, input(position.into()));
            }
        }
        places.run::<V>(&program.instructions, output, len);
    });
    Some(())
}

/// Calls `work` with a buffer for the output and for each input. They have a stack frame of their own, because every
/// page of a frame is probed on entry, which a chain without buffers should not pay for.
#[inline(never)]
fn with_buffers(work: &mut dyn FnMut(*mut f32)) {
    let mut buffers = Floats::<{ (Chain::MAX_INPUTS + 1) * BUFFER }>::UNSET;
    work(buffers.start());
}

/// One evaluation of a chain, which its threads share.
struct Evaluation<'a> {
    chain: &'a Chain,
    program: &'a ChainProgram,
    inputs: &'a [Stream],
    output: &'a Stream,
    len: usize,
}

/// How the machine reaches a stream's elements.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// Each row is contiguous F32, and is used in place.
    Direct,
    /// Each row is one broadcast number.
    Number,
    /// The elements repeat with this period, so the buffer is filled only once.
    Periodic(usize),
    /// Each block is converted through the buffer.
    Buffered,
}

impl Access {
    fn is_buffered(self) -> bool {
        matches!(self, Self::Periodic(_) | Self::Buffered)
    }

    #[inline(always)]
    fn of(stream: &Stream) -> Self {
        let has_long_rows = stream.dtype == DType::F32 && (stream.is_one_row() || stream.row > BLOCK / 2);
        match stream.stride {
            1 if has_long_rows && stream.is_one_row() => Self::Direct,
            0 if has_long_rows => Self::Number,
            stride => match stream.period() {
                Some(period @ ..=BLOCK) => Self::Periodic(period),
                _ if has_long_rows && stride == 1 => Self::Direct,
                _ => Self::Buffered,
            },
        }
    }
}

impl Evaluation<'_> {
    /// The bytes that the chain reads and writes, not counting inputs that are broadcast or overwritten.
    fn footprint(&self) -> usize {
        let inputs = self.inputs.iter().filter(|input| !input.repeats() && !input.starts_with(self.output));
        inputs.chain([self.output]).map(|stream| stream.dtype.size()).sum::<usize>().saturating_mul(self.len)
    }

    /// Computes the elements in `ranges` on this thread.
    ///
    /// # Safety
    /// The streams meet the contract of [`run`], and no other thread has these ranges. If any stream is buffered,
    /// `buffers` has [`BUFFER`] floats for the output and then for each input.
    #[inline(always)]
    unsafe fn work<V: Vector>(&self, ranges: &mut dyn Iterator<Item = Range<usize>>, buffers: *mut f32) {
        let mut tiles = Tiles::UNSET;
        let mut places = Places::new::<V>(&mut tiles, self.chain);
        let (results, buffer) = (buffers, |input: usize| buffers.wrapping_add((input + 1) * BUFFER));
        let mut loads = arrayvec::ArrayVec::<_, { Chain::MAX_INPUTS }>::new();
        let is_output_direct = Access::of(self.output) == Access::Direct;
        let footprint = self.footprint();
        places.streams = footprint > CACHED_BYTES
            && is_output_direct
            && !self.inputs.iter().any(|input| input.starts_with(self.output));
        // SAFETY: the ranges are within the streams. `count` is cut to a block if the output or an input is buffered,
        // and to the rest of each row that is used in place. A periodic buffer holds a block past any point of its
        // period.
        unsafe {
            for (place, step) in (0..).zip(&self.chain.steps) {
                let Step::Load { input, .. } = *step else { continue };
                let (stream, buffer) = (&self.inputs[usize::from(input)], buffer(input.into()));
                let access = Access::of(stream);
                if let Access::Periodic(period) = access {
                    stream.read::<V>(0, self.len.min(BLOCK + period), buffer);
                }
                let is_distant = footprint > NEAR_BYTES && access == Access::Direct && !stream.repeats();
                places.distant |= u64::from(is_distant) << place;
                loads.push((place, stream, access, buffer));
            }
            for Range { start: mut at, end } in ranges {
                while at < end {
                    let (target, left) = self.output.locate(at);
                    let mut count = (end - at).min(if is_output_direct { left } else { BLOCK });
                    // Non-temporal stores need an aligned output, so a short block goes first to reach a cache line.
                    if let (true, short @ 1..) = (places.streams, (target.addr() / 4).wrapping_neg() % LINE) {
                        count = count.min(short);
                    }
                    for &(place, stream, access, buffer) in &loads {
                        let (first, left) = match access {
                            Access::Periodic(period) => (buffer.add(at % period).cast(), BLOCK),
                            Access::Buffered => (buffer.cast(), BLOCK),
                            _ => stream.locate(at),
                        };
                        match access {
                            Access::Number => places.set_number::<V>(place, *first.cast()),
                            _ => places.set_run(place, first.cast()),
                        }
                        count = count.min(left);
                    }
                    for &(_, stream, _, buffer) in loads.iter().filter(|load| load.2 == Access::Buffered) {
                        stream.read::<V>(at, count, buffer);
                    }
                    let target = if is_output_direct { target.cast() } else { results };
                    places.run::<V>(&self.program.instructions, target, count);
                    if !is_output_direct {
                        self.output.write::<V>(at, count, results);
                    }
                    at += count;
                }
            }
        }
        if places.streams {
            V::finish_streaming();
        }
    }
}
