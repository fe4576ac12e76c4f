//! Fused chains of F32, F16, BF16 and Bool, with the bits that their shaders give.
//!
//! Positions are visited in the output's memory order, a block at a time. Long rows of F32 are used where they lie;
//! any other view goes through a buffer that stays in the first cache.

mod machine;
mod program;
mod stream;
mod unary;

use std::ops::Range;

pub(super) use stream::Stream;

use super::engine::{Engine, part};
use super::simd::{MAX_LANES, Vector, with_vector};
use crate::DType;
use crate::op::{Chain, Step};
use machine::{Floats, MAX_TILE, Places, Tiles};
use program::{Operation, Program};

/// The most positions that go through a buffer at once. A row this long is worth a run of its own.
const BLOCK: usize = 4 * MAX_TILE;
/// Room for a block from any point of a period of up to a block.
const BUFFER: usize = 2 * BLOCK + MAX_LANES;
/// The least work worth a task, in elements times simple operations: about 2 µs.
const TASK_COST: usize = 1 << 16;
/// How many simple operations a call is worth.
const CALL_COST: usize = 8;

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
    let work = |parts: &mut dyn Iterator<Item = Range<usize>>| {
        // SAFETY: the caller's promises, and no two threads have the same positions.
        with_vector!(engine.isa, V => unsafe { job.work::<V>(parts) });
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
    #[inline(always)]
    unsafe fn work<V: Vector>(&self, parts: &mut dyn Iterator<Item = Range<usize>>) {
        let (mut tiles, mut buffers) = (Tiles::UNSET, Floats::<{ (Chain::MAX_INPUTS + 1) * BUFFER }>::UNSET);
        let (mut places, buffers) = (Places::new(&mut tiles), buffers.start());
        let (results, buffer) = (buffers, |input: usize| buffers.wrapping_add((input + 1) * BUFFER));
        let mut loads = arrayvec::ArrayVec::<_, { Chain::MAX_INPUTS }>::new();
        let is_output_direct = Supply::of(self.output) == Supply::Direct;
        // SAFETY: the streams have every position, and no block is longer than a buffer that it goes through, or
        // than the rest of a row that it uses directly.
        unsafe {
            for (place, step) in (0..).zip(&self.chain.steps) {
                match *step {
                    Step::Load { input, .. } => {
                        let (stream, buffer) = (&self.inputs[usize::from(input)], buffer(input.into()));
                        let supply = Supply::of(stream);
                        if let Supply::Periodic(period) = supply {
                            stream.read::<V>(0, self.len.min(BLOCK + period), buffer);
                        }
                        loads.push((place, stream, supply, buffer));
                    }
                    Step::Constant { slot, dtype } => {
                        let bits = self.chain.constants[usize::from(slot)] as u32;
                        let number = if dtype == DType::Bool { bits as f32 } else { f32::from_bits(bits) };
                        places.set_number::<V>(place, number);
                    }
                    _ => {}
                }
            }
            for Range { start: mut at, end } in parts {
                while at < end {
                    let (target, left) = self.output.locate(at);
                    let mut count = (end - at).min(if is_output_direct { left } else { BLOCK });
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
    }
}
