//! Runs a program on one tile of elements after another, with the accumulator in registers.
//!
//! A tile goes through the whole chain before the next is touched, so loads, arithmetic and stores overlap as they
//! do in a native loop, and an instruction's dispatch is shared by eight vectors.

use std::mem::MaybeUninit;

use super::program::{Instruction, Operation, Place, Truth};
use crate::backend::cpu::tuned::math;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector};
use crate::op::Chain;

/// Half of AVX2's registers.
const VECTORS: usize = 8;
pub(super) const MAX_TILE: usize = VECTORS * MAX_LANES;

#[repr(align(64))]
pub(super) struct Floats<const N: usize>(MaybeUninit<[f32; N]>);

impl<const N: usize> Floats<N> {
    pub const UNSET: Self = Self(MaybeUninit::uninit());

    pub fn start(&mut self) -> *mut f32 {
        self.0.as_mut_ptr().cast()
    }
}

/// A tile for each step, and one to pass to calls.
pub(super) type Tiles = Floats<{ (Chain::MAX_STEPS + 1) * MAX_TILE }>;

/// Where each step's value is: in a run of memory that moves on with each tile, or in the step's own tile.
pub(super) struct Places {
    tiles: *mut f32,
    runs: [MaybeUninit<*const f32>; Chain::MAX_STEPS],
    /// A bit for each place that is a run.
    moving: u64,
}

impl Places {
    #[inline(always)]
    pub fn new(tiles: &mut Tiles) -> Self {
        Self { tiles: tiles.start(), runs: [MaybeUninit::uninit(); Chain::MAX_STEPS], moving: 0 }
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
    /// The place of each input and number is set, and each run has `len` elements. So has `output`, which overlaps
    /// no run unless it is that run.
    #[inline(always)]
    pub unsafe fn run<V: Vector>(&mut self, program: &[Instruction], output: *mut f32, len: usize) {
        let tile = VECTORS * V::LANES;
        let (whole, rest) = (len - len % tile, len % tile);
        // SAFETY: the caller's promises cover the whole tiles, and the last one is copied.
        unsafe {
            match *program {
                _ if whole == 0 => {}
                [Instruction { load: Some(place), operation: Operation::Call(function), .. }] if self.moving != 0 => {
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
            let results = self.tile(Chain::MAX_STEPS as Place);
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
                let mut at = 0;
                while at < len {
                    let mut values = [V::splat(0.0); VECTORS];
                    // SAFETY: the caller's promises; and a program keeps a value before it uses that place.
                    unsafe {
                        for instruction in program {
                            self.execute(instruction, &mut values, at);
                        }
                        store(values, output.wrapping_add(at));
                    }
                    at = at.wrapping_add(VECTORS * V::LANES);
                }
            },
        );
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
                let passed = Chain::MAX_STEPS as Place;
                // SAFETY: that tile is for this, and its length is a multiple of 16.
                unsafe {
                    store(*values, self.tile(passed));
                    function(self.tile(passed), self.tile(passed), VECTORS * V::LANES);
                }
                each!(|_, result = passed| result);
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
            Operation::Compare(place, Truth([below, equal, above, unordered])) => each!(|x, y = place| {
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
