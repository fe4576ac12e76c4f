//! What lets one kernel serve F32, F64 and the integers: a vector of floats, or a single 64-bit number.

use std::num::Wrapping;
use std::ops::{Add, Div, Mul, Sub};

use super::math::{exp_weight, exp_weights};
use super::simd::{MAX_LANES, Vector};

/// How far ahead, in elements, a loop that computes asks for what it will read and write. On Zen 4 a layer norm of
/// 4096×768 then takes 1.1 times as long as a copy, against 1.5 times at 512 elements and twice with no asking.
const AHEAD: usize = 1536;

pub(super) type Integer = Wrapping<i64>;

/// As for [`Vector`], code that is generic over it must be `#[inline(always)]`.
pub(super) trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Item: Copy + PartialOrd;
    const COUNT: usize;

    /// As [`Vector::enabled`].
    fn compiled<R>(work: impl FnOnce() -> R) -> R;
    /// The nearest value in every lane. An infinity is the least or the greatest integer.
    fn of(value: f64) -> Self;
    /// Loads from 1 to [`Self::COUNT`] elements, with zeros after them.
    unsafe fn read(from: *const Self::Item, count: usize) -> Self;
    unsafe fn write(self, to: *mut Self::Item, count: usize);
    /// The first `count` lanes, and `filler` in the others.
    fn padded(self, count: usize, filler: f64) -> Self;
    /// Asks for the cache line that comes a while after this element. Any address will do.
    #[inline(always)]
    fn fetch_ahead(_address: *const Self::Item) {}

    /// NaN passes through.
    fn greater(self, other: Self) -> Self;
    /// NaN passes through.
    fn lesser(self, other: Self) -> Self;
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// 0 for a zero, and 1 for anything else.
    fn truth(self) -> Self;

    /// Each lane's number.
    fn numbers() -> Self;
    /// The first lane.
    fn first(self) -> f64;
    /// Combines the lanes as a tree, into every lane.
    fn folded(self, combine: impl Fn(Self, Self) -> Self) -> Self;
}

pub(super) trait Real: Lanes {
    const GREATEST: f64;
    /// e^x for `x <= 0`.
    fn weight(self) -> Self;
    /// Replaces the first `count` values, which are 4 or 1, by their weights.
    #[inline(always)]
    fn weigh(values: &mut [Self; 4], count: usize) {
        for value in &mut values[..count] {
            *value = value.weight();
        }
    }
    /// The logarithm of the first `count` lanes.
    fn logarithm(self, count: usize) -> Self;
}

/// As [`super::simd::each_vector`].
#[inline(always)]
pub(super) fn each_group<L: Lanes>(len: usize, mut step: impl FnMut(usize, usize)) {
    for index in 0..len / L::COUNT {
        step(index.wrapping_mul(L::COUNT), L::COUNT);
    }
    if !len.is_multiple_of(L::COUNT) {
        step(len - len % L::COUNT, len % L::COUNT);
    }
}

/// Folds the `term` of each group of lanes, given its start and length, into every lane. No term gives `nothing`.
#[inline(always)]
pub(super) fn fold_line<L: Lanes, const N: usize>(
    len: usize,
    nothing: f64,
    combine: impl Fn(L, L) -> L + Copy,
    mut term: impl FnMut(usize, usize) -> [L; N],
) -> [L; N] {
    fold_rounds(
        len,
        nothing,
        combine,
        #[inline(always)]
        |at, groups, count| {
            let mut terms = [[L::of(nothing); N]; 4];
            for (group, slot) in terms[..groups].iter_mut().enumerate() {
                *slot = term(at.wrapping_add(group * L::COUNT), count);
            }
            terms
        },
    )
}

/// As [`fold_line`], for `terms` that work on several groups in step. They are given a start, and either 4 groups or 1
/// with the length of each.
///
/// Rounds of four are folded in blocks, and blocks in sections, each of 8 or of about the cube root of a long line's
/// rounds. Each serial addition can lose half an ulp, so two levels would pass a sum's tolerance from 512 rounds on.
#[inline(always)]
pub(super) fn fold_rounds<L: Lanes, const N: usize>(
    len: usize,
    nothing: f64,
    combine: impl Fn(L, L) -> L + Copy,
    mut terms: impl FnMut(usize, usize, usize) -> [[L; N]; 4],
) -> [L; N] {
    let (round, mut at, mut totals) = (4 * L::COUNT, 0, [L::of(nothing); N]);
    let side_bits = (len / round).max(512).ilog2().div_ceil(3);
    let (block, section) = (round << side_bits, round << side_bits << side_bits);
    while len.wrapping_sub(at) >= round {
        let (section_end, mut subtotals) = (len.min(at.wrapping_add(section)), [L::of(nothing); N]);
        while section_end.wrapping_sub(at) >= round {
            let (end, mut parts) = (len.min(at.wrapping_add(block)), [L::of(nothing); N]);
            while end.wrapping_sub(at) >= round {
                let [a, b, c, d] = terms(at, 4, L::COUNT);
                parts = pairwise(parts, pairwise(pairwise(a, b, combine), pairwise(c, d, combine), combine), combine);
                at = at.wrapping_add(round);
            }
            subtotals = pairwise(subtotals, parts, combine);
        }
        totals = pairwise(totals, subtotals, combine);
    }
    each_group::<L>(
        len.wrapping_sub(at),
        #[inline(always)]
        |offset, count| {
            for (total, term) in totals.iter_mut().zip(terms(at.wrapping_add(offset), 1, count)[0]) {
                *total = combine(*total, term.padded(count, nothing));
            }
        },
    );
    for total in &mut totals {
        *total = total.folded(combine);
    }
    totals
}

#[inline(always)]
fn pairwise<L: Lanes, const N: usize>(mut a: [L; N], b: [L; N], combine: impl Fn(L, L) -> L) -> [L; N] {
    for index in 0..N {
        a[index] = combine(a[index], b[index]);
    }
    a
}

/// `a + b`, as a function that is always inlined.
#[inline(always)]
pub(super) fn plus<L: Lanes>(a: L, b: L) -> L {
    a + b
}

macro_rules! inlined {
    ($($function:item)*) => {$(#[inline(always)] $function)*};
}

impl<V: Vector> Lanes for V {
    type Item = f32;
    const COUNT: usize = V::LANES;

    inlined! {
        fn compiled<R>(work: impl FnOnce() -> R) -> R { V::enabled(work) }
        fn of(value: f64) -> Self { V::splat(value as f32) }
        unsafe fn read(from: *const f32, count: usize) -> Self {
            // SAFETY: the contracts are the same.
            unsafe { if count == V::LANES { V::load(from) } else { V::load_first(from, count) } }
        }
        unsafe fn write(self, to: *mut f32, count: usize) {
            // SAFETY: the contracts are the same.
            unsafe {
                match count {
                    1 => *to = first_lane(self),
                    _ if count == V::LANES => self.store(to),
                    _ => self.store_first(to, count),
                }
            }
        }
        fn padded(self, count: usize, filler: f64) -> Self { self.first_or(count, filler as f32) }
        fn fetch_ahead(address: *const f32) { V::prefetch(address.wrapping_add(AHEAD).cast()) }
        fn greater(self, other: Self) -> Self { other.maximum(self) }
        fn lesser(self, other: Self) -> Self { other.minimum(self) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            V::select(self.less_than(other), then, otherwise)
        }
        fn truth(self) -> Self { self.abs().if_less(V::splat(f32::from_bits(1)), V::splat(0.0), V::splat(1.0)) }
        fn numbers() -> Self { V::lane_numbers() }
        fn first(self) -> f64 { first_lane(self).into() }
        fn folded(mut self, combine: impl Fn(Self, Self) -> Self) -> Self {
            for distance in [8, 4, 2, 1] {
                if distance < V::LANES {
                    self = combine(self, self.exchange(distance));
                }
            }
            self
        }
    }
}

#[inline(always)]
pub(super) fn first_lane<V: Vector>(vector: V) -> f32 {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: no vector has more lanes.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    lanes[0]
}

impl<V: Vector> Real for V {
    const GREATEST: f64 = f32::MAX as f64;

    inlined! {
        fn weight(self) -> Self { exp_weight(self) }
        fn weigh(values: &mut [Self; 4], count: usize) {
            if count == 4 { *values = exp_weights(*values) } else { values[0] = exp_weight(values[0]) }
        }
        fn logarithm(self, count: usize) -> Self {
            let mut lanes = [0.0; MAX_LANES];
            // SAFETY: no vector has more lanes.
            unsafe {
                self.store(lanes.as_mut_ptr());
                lanes.iter_mut().take(count).for_each(|lane| *lane = lane.ln());
                V::load(lanes.as_ptr())
            }
        }
    }
}

/// One lane of 64 bits at a time nearly keeps up with memory.
macro_rules! single_lane {
    ($type:ty, $of:expr, $first:expr) => {
        impl Lanes for $type {
            type Item = Self;
            const COUNT: usize = 1;

            inlined! {
                fn compiled<R>(work: impl FnOnce() -> R) -> R { work() }
                fn of(value: f64) -> Self { $of(value) }
                unsafe fn read(from: *const Self, _: usize) -> Self {
                    // SAFETY: the caller has the element.
                    unsafe { *from }
                }
                unsafe fn write(self, to: *mut Self, _: usize) {
                    // SAFETY: the caller has room for the element.
                    unsafe { *to = self }
                }
                fn padded(self, _: usize, _: f64) -> Self { self }
                fn greater(self, other: Self) -> Self {
                    if other.first().is_nan() { other } else { self.if_less(other, other, self) }
                }
                fn lesser(self, other: Self) -> Self {
                    if other.first().is_nan() { other } else { other.if_less(self, other, self) }
                }
                fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
                    if self < other { then } else { otherwise }
                }
                fn truth(self) -> Self { if self == Self::of(0.0) { Self::of(0.0) } else { Self::of(1.0) } }
                fn numbers() -> Self { Self::of(0.0) }
                fn first(self) -> f64 { $first(self) }
                fn folded(self, _: impl Fn(Self, Self) -> Self) -> Self { self }
            }
        }
    };
}
single_lane!(f64, std::convert::identity, std::convert::identity);
single_lane!(Integer, |value| Wrapping(value as i64), |value: Self| value.0 as f64);

impl Real for f64 {
    const GREATEST: f64 = f64::MAX;

    inlined! {
        fn weight(self) -> Self { self.exp() }
        fn logarithm(self, _: usize) -> Self { self.ln() }
    }
}
