//! Runs a program on one tile of elements after another, with the accumulator in registers.
//!
//! A tile goes through the whole chain before the next is touched, so loads, arithmetic and stores overlap as they
//! do in a native loop, and an instruction's dispatch is shared by eight vectors.

use std::mem::MaybeUninit;

use super::program::{Instruction, Operation, Place};
use crate::DType;
use crate::backend::cpu::tuned::math;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector};
use crate::op::{Chain, Step};

/// Half of AVX2's registers.
const VECTORS: usize = 8;
pub(super) const MAX_TILE: usize = VECTORS * MAX_LANES;

/// The floats of a cache line.
pub(super) const LINE: usize = 16;
/// How many floats ahead a distant run is fetched.
const LEAD: usize = 512;

#[repr(align(64))]
pub(super) struct Floats<const N: usize>(MaybeUninit<[f32; N]>);

impl<const N: usize> Floats<N> {
    pub const UNSET: Self = Self(MaybeUninit::uninit());

    pub fn start(&mut self) -> *mut f32 {
        self.0.as_mut_ptr().cast()
    }
}

/// The place of what goes to a call, or to the output's last elements.
const PASSED: Place = Chain::MAX_STEPS as Place;

/// A tile for each step, and one for [`PASSED`].
pub(super) type Tiles = Floats<{ (Chain::MAX_STEPS + 1) * MAX_TILE }>;

/// Where each step's value is: in a run of memory that moves on with each tile, or in the step's own tile.
pub(super) struct Places {
    tiles: *mut f32,
    runs: [MaybeUninit<*const f32>; Chain::MAX_STEPS],
    /// A bit for each place that is a run.
    moving: u64,
    /// A bit for each run that is not in a near cache. A core looks too few instructions ahead to load it in time.
    pub distant: u64,
    /// Whether results go past the caches, where the output is aligned for that.
    pub streams: bool,
}

impl Places {
    /// With the chain's numbers set.
    #[inline(always)]
    pub fn new<V: Vector>(tiles: &mut Tiles, chain: &Chain) -> Self {
        let runs = [MaybeUninit::uninit(); Chain::MAX_STEPS];
        let mut places = Self { tiles: tiles.start(), runs, moving: 0, distant: 0, streams: false };
        for (place, step) in (0..PASSED).zip(&chain.steps) {
            if let Step::Constant { slot, dtype } = *step {
                let bits = chain.constants[usize::from(slot)] as u32;
                let number = if dtype == DType::Bool { bits as f32 } else { f32::from_bits(bits) };
                // SAFETY: the tiles are borrowed, and have this place.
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

    /// # Safety
    /// The place is a step's, and the tiles are still there.
    #[inline(always)]
    pub unsafe fn set_number<V: Vector>(&mut self, place: Place, number: f32) {
        // SAFETY: each step has a tile.
        unsafe { store([V::splat(number); VECTORS], self.tile(place)) }
    }

    /// The tile that starts `at` elements into the runs.
    #[inline(always)]
    fn address(&self, place: Place, at: usize) -> *const f32 {
        match self.moving.wrapping_shr(place.into()) & 1 {
            0 => self.tile(place),
            // SAFETY: a place's bit is only set once its run is.
            _ => unsafe { self.runs.get_unchecked(usize::from(place)).assume_init().wrapping_add(at) },
        }
    }

    /// Writes `len` results. Afterwards the runs must be set again.
    ///
    /// # Safety
    /// The place of each input is set, and each run has `len` elements. So has `output`, which overlaps
    /// no run unless it is that run.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&mut self, program: &[Instruction], output: *mut f32, len: usize) {
        let tile = VECTORS * V::LANES;
        let (whole, rest) = (len - len % tile, len % tile);
        // SAFETY: the caller's promises cover the whole tiles, and the last one is copied.
        unsafe {
            match *program {
                _ if whole == 0 => {}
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

    /// As [`Self::run`], where `len` is whole tiles.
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
                    // SAFETY: the caller's promises; and a program keeps a value before it uses that place.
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

    #[inline(always)]
    unsafe fn execute<V: Vector>(&self, instruction: &Instruction, values: &mut [V; VECTORS], at: usize) {
        let (zero, one, sign) = (V::splat(0.0), V::splat(1.0), V::splat(-0.0));
        // `each!(|x, y = place| ..)` replaces each vector `x` of the accumulator, given its counterparts in places.
        macro_rules! each {
            (|$x:pat_param $(, $other:ident = $place:ident)*| $body:expr) => {{
                $(let $other = self.address($place, at);)*
                for index in 0..VECTORS {
                    // SAFETY: a place has a whole tile.
                    $(let $other = unsafe { V::load($other.wrapping_add(index.wrapping_mul(V::LANES))) };)*
                    let $x = values[index];
                    values[index] = $body;
                }
            }};
        }
        if let Some(place) = instruction.load {
            each!(|_, loaded = place| loaded);
        }
        match instruction.operation {
            Operation::Nothing => {}
            Operation::Neg => each!(|x| x.xor(sign)),
            Operation::Abs => each!(|x| x.abs()),
            Operation::Relu => each!(|x| math::relu(x)),
            Operation::Sqrt => each!(|x| x.sqrt()),
            Operation::Recip => each!(|x| one / x),
            Operation::Call(function) => {
                // SAFETY: that tile is for this, and its length is a multiple of 16.
                unsafe {
                    store(*values, self.tile(PASSED));
                    function(self.tile(PASSED), self.tile(PASSED), VECTORS * V::LANES);
                }
                each!(|_, result = PASSED| result);
            }
            Operation::Add(place) => each!(|x, y = place| x + y),
            Operation::Sub(place) => each!(|x, y = place| x - y),
            Operation::SubFrom(place) => each!(|x, y = place| y - x),
            Operation::Mul(place) => each!(|x, y = place| x * y),
            Operation::Div(place) => each!(|x, y = place| x / y),
            Operation::DivInto(place) => each!(|x, y = place| y / x),
            Operation::Minimum(place) => each!(|x, y = place| minimum(x, y)),
            Operation::Maximum(place) => each!(|x, y = place| minimum(x.xor(sign), y.xor(sign)).xor(sign)),
            Operation::LeakyRelu(place) => {
                each!(|x, slope = place| V::select(one.with_sign_of(x).less_than(zero), x * slope, x))
            }
            Operation::Compare(place, [below, equal, above, unordered]) => each!(|x, y = place| {
                let unless_below = V::select(x.equals(y), V::splat(equal.into()), V::splat(unordered.into()));
                let unless_below = V::select(y.less_than(x), V::splat(above.into()), unless_below);
                V::select(x.less_than(y), V::splat(below.into()), unless_below)
            }),
            Operation::Select { on_true, on_false } => {
                each!(|x, yes = on_true, no = on_false| V::select(zero.less_than(x), yes, no))
            }
        }
        if let Some(place) = instruction.keep {
            // SAFETY: each step has a tile.
            unsafe { store(*values, self.tile(place)) }
        }
    }
}

/// Asks for the tile that comes [`LEAD`] after this one.
#[inline(always)]
fn prefetch_tile<V: Vector>(tile: *const f32) {
    for line in 0..VECTORS * V::LANES / LINE {
        V::prefetch(tile.wrapping_add(LEAD).wrapping_add(line.wrapping_mul(LINE)).cast());
    }
}

/// The two orders differ only for a NaN, whose bits survive the union, and for two zeros, where -0 wins.
#[inline(always)]
fn minimum<V: Vector>(x: V, y: V) -> V {
    x.at_most(y).or(y.at_most(x))
}

#[inline(always)]
unsafe fn store<V: Vector>(values: [V; VECTORS], to: *mut f32) {
    for (index, value) in values.iter().enumerate() {
        // SAFETY: the caller has room for a tile.
        unsafe { value.store(to.wrapping_add(index.wrapping_mul(V::LANES))) }
    }
}
