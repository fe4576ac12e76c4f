//! The machine that runs a chain's program on one tile of elements after another, with the accumulator in registers.
//!
//! A tile goes through the whole chain before the next is touched. So loads, arithmetic and stores overlap as they do
//! in a compiled loop, and the cost of dispatching an instruction is shared by eight vectors.

use std::mem::MaybeUninit;

use super::program::{Instruction, Operation, Place};
use crate::DType;
use crate::backend::cpu::tuned::engine::Floats;
use crate::backend::cpu::tuned::math;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector};
use crate::op::{Chain, Step};

/// The vectors of a tile, and so of the accumulator. They take half of AVX2's registers.
const VECTORS: usize = 8;
pub(super) const MAX_TILE: usize = VECTORS * MAX_LANES;

/// The floats of a cache line.
pub(super) const LINE: usize = 16;
/// The prefetch distance, in floats.
const LEAD: usize = 512;

/// A spare place, for the argument of a call and for the last, partial tile of the output.
const PASSED: Place = Chain::MAX_STEPS as Place;

/// A tile for each step, and one for [`PASSED`].
pub(super) type Tiles = Floats<{ (Chain::MAX_STEPS + 1) * MAX_TILE }>;

/// Where each step's value is in memory. It is either in a *run*, an array that the machine advances through tile by
/// tile, or in the step's own tile, which stays where it is.
pub(super) struct Places {
    tiles: *mut f32,
    runs: [MaybeUninit<*const f32>; Chain::MAX_STEPS],
    /// A bit for each place that is a run.
    moving: u64,
    /// A bit for each run to prefetch. A core's out-of-order window is too short to hide those runs' cache misses.
    pub distant: u64,
    /// Whether results are written with non-temporal stores, where the output is aligned for them.
    pub streams: bool,
}

impl Places {
    /// Makes the places, and fills the tiles of the chain's constants.
    #[inline(always)]
    pub fn new<V: Vector>(tiles: &mut Tiles, chain: &Chain) -> Self {
        let runs = [MaybeUninit::uninit(); Chain::MAX_STEPS];
        let mut places = Self { tiles: tiles.start(), runs, moving: 0, distant: 0, streams: false };
        for (place, step) in (0..PASSED).zip(&chain.steps) {
            if let Step::Constant { slot, dtype } = *step {
                let bits = chain.constants[usize::from(slot)] as u32;
                let number = if dtype == DType::Bool { bits as f32 } else { f32::from_bits(bits) };
                // SAFETY: `tiles` is borrowed for this call, and `place` is below `PASSED`, so it has a tile.
                unsafe { places.set_number::<V>(place, number) };
            }
        }
        places
    }

    #[inline(always)]
    fn tile(&self, place: Place) -> *mut f32 {
        self.tiles.wrapping_add(usize::from(place).wrapping_mul(MAX_TILE))
    }

    #[inline(always)]
    pub fn set_run(&mut self, place: Place, first: *const f32) {
        self.runs[usize::from(place)].write(first);
        self.moving |= 1 << place;
    }

    /// Fills a place's tile with one number.
    ///
    /// # Safety
    /// `place` is at most [`PASSED`], and the tiles that were given to [`Self::new`] are still alive.
    #[inline(always)]
    pub unsafe fn set_number<V: Vector>(&mut self, place: Place, number: f32) {
        // SAFETY: the caller guarantees that `place` has a live tile, and a tile holds `VECTORS` of any vector.
        unsafe { store([V::splat(number); VECTORS], self.tile(place)) }
    }

    /// The address of a place's values for the tile that starts `at` elements into the runs.
    #[inline(always)]
    fn address(&self, place: Place, at: usize) -> *const f32 {
        match self.moving.wrapping_shr(place.into()) & 1 {
            0 => self.tile(place),
            // SAFETY: only `set_run` sets a place's bit, after it has written that entry of `runs` with a checked
            // index.
            _ => unsafe { self.runs.get_unchecked(usize::from(place)).assume_init().wrapping_add(at) },
        }
    }

    /// Writes `len` results. The runs must be set again before the next call.
    ///
    /// # Safety
    /// The tiles are still alive, the place of each input is set, and each run has `len` readable floats. `output` has
    /// `len` writable floats, and overlaps no run unless it is that very run.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&mut self, program: &[Instruction], output: *mut f32, len: usize) {
        let tile = VECTORS * V::LANES;
        let (whole, rest) = (len - len % tile, len % tile);
        // SAFETY: the runs and the output have `whole` elements, a multiple of both a tile and `MAX_LANES`. The `rest`
        // are copied with masked loads and stores, through tiles that have room for a whole one.
        unsafe {
            match *program {
                _ if whole == 0 => {}
                // A chain of one call needs no accumulator, and goes straight from the input to the output.
                [Instruction { load: Some(place), operation: Operation::Call(function), .. }]
                    if self.moving != 0 && self.distant == 0 =>
                {
                    function(self.address(place, 0), output, whole)
                }
                _ => self.run_tiles::<V>(program, output, whole),
            }
            if rest == 0 {
                return;
            }
            while self.moving != 0 {
                let place = self.moving.trailing_zeros() as Place;
                store([V::splat(0.0); VECTORS], self.tile(place));
                each_vector::<V>(
                    rest,
                    #[inline(always)]
                    |at, count| V::load_first(self.address(place, whole + at), count).store(self.tile(place).add(at)),
                );
                self.moving &= self.moving - 1;
            }
            let results = self.tile(PASSED);
            self.run_tiles::<V>(program, results, tile);
            each_vector::<V>(
                rest,
                #[inline(always)]
                |at, count| V::load(results.add(at)).store_first(output.add(whole + at), count),
            );
        }
    }

    /// Runs the program on whole tiles.
    ///
    /// # Safety
    /// The contract of [`Self::run`] holds, and `len` is a multiple of a tile.
    #[inline(always)]
    unsafe fn run_tiles<V: Vector>(&self, program: &[Instruction], output: *mut f32, len: usize) {
        V::enabled(
            #[inline(always)]
            move || {
                let streams = self.streams && output.addr().is_multiple_of(4 * LINE) && output != self.tile(PASSED);
                let mut at = 0;
                while at < len {
                    self.prefetch::<V>(at);
                    if self.distant != 0 && !streams {
                        prefetch_tile::<V>(output.wrapping_add(at));
                    }
                    let mut values = [V::splat(0.0); VECTORS];
                    // SAFETY: the runs and the output have a whole tile at `at`, and a program stores a value before it
                    // reads that place. Non-temporal stores are used only if `output` is aligned to a cache line, and
                    // whoever sets `streams` finishes them.
                    unsafe {
                        for instruction in program {
                            self.execute(instruction, &mut values, at);
                        }
                        let output = output.wrapping_add(at);
                        if streams {
                            for (index, value) in values.iter().enumerate() {
                                value.store_streaming(output.wrapping_add(index.wrapping_mul(V::LANES)));
                            }
                        } else {
                            store(values, output);
                        }
                    }
                    at = at.wrapping_add(VECTORS * V::LANES);
                }
            },
        );
    }

    #[inline(always)]
    fn prefetch<V: Vector>(&self, at: usize) {
        let mut left = self.distant & self.moving;
        while left != 0 {
            prefetch_tile::<V>(self.address(left.trailing_zeros() as Place, at));
            left &= left.wrapping_sub(1);
        }
    }

    /// Applies one instruction to the accumulator, `values`.
    ///
    /// # Safety
    /// The tiles are still alive, each run has a whole tile at `at`, and each place that is read has been written.
    #[inline(always)]
    unsafe fn execute<V: Vector>(&self, instruction: &Instruction, values: &mut [V; VECTORS], at: usize) {
        let (zero, one, sign) = (V::splat(0.0), V::splat(1.0), V::splat(-0.0));
        // `each!(|x, y = place| ..)` replaces each vector `x` of the accumulator. `y` is the matching vector of
        // `place`.
        macro_rules! each {
            (|$x:pat_param $(, $other:ident = $place:ident)*| $body:expr) => {{
                $(let $other = self.address($place, at);)*
                for index in 0..VECTORS {
                    // SAFETY: the caller guarantees a whole initialised tile at each place, and `index` is within it.
                    $(let $other = unsafe { V::load($other.wrapping_add(index.wrapping_mul(V::LANES))) };)*
                    let $x = values[index];
                    values[index] = $body;
                }
            }};
        }
        if let Some(place) = instruction.load {
            each!(|_, loaded = place| loaded);
        }
        let [place, second] = instruction.operands;
        match instruction.operation {
            Operation::Nothing => {}
            Operation::Neg => each!(|x| x.xor(sign)),
            Operation::Abs => each!(|x| x.abs()),
            Operation::Relu => each!(|x| math::relu(x)),
            Operation::Sqrt => each!(|x| x.sqrt()),
            Operation::Recip => each!(|x| one / x),
            Operation::Call(function) => {
                // SAFETY: the `PASSED` tile holds no step's value. Its length is a multiple of `MAX_LANES`, and a
                // `SliceFunction` may map in place.
                unsafe {
                    store(*values, self.tile(PASSED));
                    function(self.tile(PASSED), self.tile(PASSED), VECTORS * V::LANES);
                }
                each!(|_, result = PASSED| result);
            }
            Operation::Add => each!(|x, y = place| x + y),
            Operation::Sub => each!(|x, y = place| x - y),
            Operation::SubFrom => each!(|x, y = place| y - x),
            Operation::Mul => each!(|x, y = place| x * y),
            Operation::Div => each!(|x, y = place| x / y),
            Operation::DivInto => each!(|x, y = place| y / x),
            Operation::Minimum => each!(|x, y = place| minimum(x, y)),
            Operation::Maximum => each!(|x, y = place| minimum(x.xor(sign), y.xor(sign)).xor(sign)),
            Operation::LeakyRelu => {
                each!(|x, slope = place| V::select(one.with_sign_of(x).less_than(zero), x * slope, x))
            }
            Operation::Compare([below, equal, above, unordered]) => each!(|x, y = place| {
                let unless_below = V::select(x.equals(y), V::splat(equal.into()), V::splat(unordered.into()));
                let unless_below = V::select(y.less_than(x), V::splat(above.into()), unless_below);
                V::select(x.less_than(y), V::splat(below.into()), unless_below)
            }),
            Operation::Select => each!(|x, yes = place, no = second| V::select(zero.less_than(x), yes, no)),
        }
        if let Some(place) = instruction.keep {
            // SAFETY: `place` is the index of a step, and `Tiles` has a tile for each.
            unsafe { store(*values, self.tile(place)) }
        }
    }
}

/// Prefetches the tile that lies [`LEAD`] floats past this one.
#[inline(always)]
fn prefetch_tile<V: Vector>(tile: *const f32) {
    for line in 0..VECTORS * V::LANES / LINE {
        V::prefetch(tile.wrapping_add(LEAD).wrapping_add(line.wrapping_mul(LINE)).cast());
    }
}

/// The minimum with the shader's special cases. The two orders of `at_most` differ only for a NaN, which survives the
/// bitwise or, and for zeros of both signs, where the or gives -0.
#[inline(always)]
fn minimum<V: Vector>(x: V, y: V) -> V {
    x.at_most(y).or(y.at_most(x))
}

/// # Safety
/// `to` has room for [`VECTORS`] vectors.
#[inline(always)]
unsafe fn store<V: Vector>(values: [V; VECTORS], to: *mut f32) {
    for (index, value) in values.iter().enumerate() {
        // SAFETY: `index` is below `VECTORS`, and the caller guarantees room for that many vectors.
        unsafe { value.store(to.wrapping_add(index.wrapping_mul(V::LANES))) }
    }
}
