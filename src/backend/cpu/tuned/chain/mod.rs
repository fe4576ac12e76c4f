//! Fused chains of F32, F16, BF16 and Bool, with the bits that their shaders give.
//!
//! Positions are visited in the output's memory order, a block at a time. Long rows of F32 are used where they lie;
//! any other view goes through a buffer that stays in the first cache.

mod machine;
mod program;
mod stream;

use std::ops::Range;

pub(super) use stream::Stream;

use super::engine::{CACHED_BYTES, Engine, part};
use super::simd::{MAX_LANES, Vector, with_vector};
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::op::{Chain, Step};
use machine::{Floats, LINE, MAX_TILE, Places, Tiles};
use program::{Operation, Program};

/// The most positions that go through a buffer at once. A row this long is worth a run of its own.
const BLOCK: usize = 4 * MAX_TILE;
/// Room for a block from any point of a period of up to a block.
const BUFFER: usize = 2 * BLOCK + MAX_LANES;
/// Too few positions for any chain to be worth a second thread.
pub(super) const MAX_SMALL: usize = 1024;
/// The least work worth a task, in elements times simple operations: about 2 µs.
const TASK_COST: usize = 1 << 16;
/// How many simple operations a call is worth.
const CALL_COST: usize = 8;
/// Work on more bytes than this is taken to come from beyond the cores' own caches.
const NEAR_BYTES: usize = 4 << 20;

/// Writes the chain's `len` values to `output`, or declines with `None`. It cannot fail halfway, so an input that it
/// overwrites is never lost.
///
/// # Safety
/// Each stream has `len` elements in memory, and they are the chain's. Nothing else uses the output's, but an input
/// may have the very same.
pub(super) unsafe fn run(engine: Engine, chain: &Chain, inputs: &[Stream], output: &Stream, len: usize) -> Option<()> {
    let mut program = Program::default();
    program.translate(chain, engine.isa)?;
    let job = Job { chain, program: &program, inputs, output, len };
    let operations = program.instructions.iter().map(|instruction| match instruction.operation {
        Operation::Call(_) => CALL_COST,
        _ => 1,
    });
    let cost = operations.sum::<usize>() + 2 * (inputs.len() + 1);
    let needs_buffers = inputs.iter().chain([output]).any(|stream| Supply::of(stream).is_buffered());
    let work = |parts: &mut dyn Iterator<Item = Range<usize>>| {
        // SAFETY: the caller's promises, and no two threads have the same positions.
        let mut work = |buffers| with_vector!(engine.isa, V => unsafe { job.work::<V>(parts, buffers) });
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

/// As [`run`], where each operand is up to [`MAX_SMALL`] adjacent floats. Their streams would cost more than the work.
#[inline]
pub(super) unsafe fn run_small(
    isa: Isa,
    chain: &Chain,
    input: impl Fn(usize) -> *const f32,
    output: *mut f32,
    len: usize,
) -> Option<()> {
    let mut program = Program::default();
    program.translate(chain, isa)?;
    // SAFETY: the caller's promises.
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

/// In a frame of its own, since each page of a frame is touched on entry.
#[inline(never)]
fn with_buffers(work: &mut dyn FnMut(*mut f32)) {
    let mut buffers = Floats::<{ (Chain::MAX_INPUTS + 1) * BUFFER }>::UNSET;
    work(buffers.start());
}

struct Job<'a> {
    chain: &'a Chain,
    program: &'a Program,
    inputs: &'a [Stream],
    output: &'a Stream,
    len: usize,
}

/// How a stream's elements get to their place.
#[derive(Clone, Copy, PartialEq)]
enum Supply {
    /// A row is used where it lies.
    Direct,
    /// A row is one number.
    Number,
    /// They repeat with this period, so the buffer is filled once.
    Periodic(usize),
    Buffered,
}

impl Supply {
    fn is_buffered(self) -> bool {
        matches!(self, Self::Periodic(_) | Self::Buffered)
    }

    #[inline(always)]
    fn of(stream: &Stream) -> Self {
        let has_long_rows = stream.dtype == DType::F32 && (stream.is_one_row() || stream.row > BLOCK / 2);
        match stream.step {
            1 if has_long_rows && stream.is_one_row() => Self::Direct,
            0 if has_long_rows => Self::Number,
            step => match stream.period() {
                Some(period @ ..=BLOCK) => Self::Periodic(period),
                _ if has_long_rows && step == 1 => Self::Direct,
                _ => Self::Buffered,
            },
        }
    }
}

impl Job<'_> {
    /// The bytes that it reads and writes, but for those of inputs that repeat or that it overwrites.
    fn footprint(&self) -> usize {
        let inputs = self.inputs.iter().filter(|input| !input.repeats() && !input.starts_with(self.output));
        inputs.chain([self.output]).map(|stream| stream.dtype.size()).sum::<usize>().saturating_mul(self.len)
    }

    /// `buffers` are the output's and then each input's, if any stream needs one.
    #[inline(always)]
    unsafe fn work<V: Vector>(&self, parts: &mut dyn Iterator<Item = Range<usize>>, buffers: *mut f32) {
        let mut tiles = Tiles::UNSET;
        let mut places = Places::new::<V>(&mut tiles, self.chain);
        let (results, buffer) = (buffers, |input: usize| buffers.wrapping_add((input + 1) * BUFFER));
        let mut loads = arrayvec::ArrayVec::<_, { Chain::MAX_INPUTS }>::new();
        let is_output_direct = Supply::of(self.output) == Supply::Direct;
        let footprint = self.footprint();
        places.streams = footprint > CACHED_BYTES
            && is_output_direct
            && !self.inputs.iter().any(|input| input.starts_with(self.output));
        // SAFETY: the streams have every position, and no block is longer than a buffer that it goes through, or
        // than the rest of a row that it uses directly.
        unsafe {
            for (place, step) in (0..).zip(&self.chain.steps) {
                let Step::Load { input, .. } = *step else { continue };
                let (stream, buffer) = (&self.inputs[usize::from(input)], buffer(input.into()));
                let supply = Supply::of(stream);
                if let Supply::Periodic(period) = supply {
                    stream.read::<V>(0, self.len.min(BLOCK + period), buffer);
                }
                let is_distant = footprint > NEAR_BYTES && supply == Supply::Direct && !stream.repeats();
                places.distant |= u64::from(is_distant) << place;
                loads.push((place, stream, supply, buffer));
            }
            for Range { start: mut at, end } in parts {
                while at < end {
                    let (target, left) = self.output.locate(at);
                    let mut count = (end - at).min(if is_output_direct { left } else { BLOCK });
                    if let (true, short @ 1..) = (places.streams, (target.addr() / 4).wrapping_neg() % LINE) {
                        count = count.min(short);
                    }
                    for &(place, stream, supply, buffer) in &loads {
                        let (first, left) = match supply {
                            Supply::Periodic(period) => (buffer.add(at % period).cast(), BLOCK),
                            Supply::Buffered => (buffer.cast(), BLOCK),
                            _ => stream.locate(at),
                        };
                        match supply {
                            Supply::Number => places.set_number::<V>(place, *first.cast()),
                            _ => places.set_run(place, first.cast()),
                        }
                        count = count.min(left);
                    }
                    for &(_, stream, _, buffer) in loads.iter().filter(|load| load.2 == Supply::Buffered) {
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
