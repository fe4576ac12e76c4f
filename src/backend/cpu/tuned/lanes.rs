//! [`Lanes`] lets one kernel serve F32, F64 and the integers: it is a SIMD vector of `f32`, or a single number.
//!
//! This file also has the blocked summation that reductions, softmax and the norms share.

use std::num::Wrapping;
use std::ops::{Add, Div, Mul, Sub};

use super::math::{exp_weight, exp_weights};
use super::simd::{Vector, each_vector};

/// The prefetch distance, in elements, of loops that compute as they read. On Zen 4, a layer norm of 4096×768 then
/// takes 1.1 times as long as a copy, against 1.5 times at a distance of 512 and twice as long with no prefetch.
const AHEAD: usize = 1536;

pub(super) type Integer = Wrapping<i64>;

/// One or more numbers that are computed in step. As for [`Vector`], generic code must be `#[inline(always)]`.
pub(super) trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Item: Copy + PartialOrd;
    const COUNT: usize;

    /// Calls `work` with this type's instruction set enabled, as [`Vector::enabled`] does.
    fn compiled<R>(work: impl FnOnce() -> R) -> R;
    /// Sets every lane to the nearest value that it can hold. For integers, an infinity gives the least or the
    /// greatest.
    fn of(value: f64) -> Self;
    /// Loads the first `count` lanes, and sets the others to zero.
    ///
    /// # Safety
    /// `count` is from 1 to [`Self::COUNT`], and `from` has that many readable elements.
    unsafe fn read(from: *const Self::Item, count: usize) -> Self;
    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count` is from 1 to [`Self::COUNT`], and `to` has that many writable elements.
    unsafe fn write(self, to: *mut Self::Item, count: usize);
    /// The first `count` lanes, and `filler` in the others.
    fn padded(self, count: usize, filler: f64) -> Self;
    /// Prefetches the cache line that lies [`AHEAD`] elements past this address, which need not be valid.
    #[inline(always)]
    fn prefetch_ahead(_address: *const Self::Item) {}

    /// The greater of the two, or NaN if either is NaN.
    fn greater(self, other: Self) -> Self;
    /// The lesser of the two, or NaN if either is NaN.
    fn lesser(self, other: Self) -> Self;
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// 0 for a zero, and 1 for anything else.
    fn truth(self) -> Self;

    /// Sets each lane to its own index.
    fn numbers() -> Self;
    /// The first lane.
    fn first(self) -> f64;
    /// Combines the lanes as a tree, into every lane.
    fn folded(self, combine: impl Fn(Self, Self) -> Self) -> Self;
}

/// Floating-point [`Lanes`].
pub(super) trait Real: Lanes {
    const GREATEST: f64;
    /// e^x for `x <= 0`, which is the weight that a softmax gives an element `x` below the greatest.
    fn weight(self) -> Self;
    /// Applies [`Self::weight`] to the first `count` values. `count` is 4 or 1.
    #[inline(always)]
    fn weigh(values: &mut [Self; 4], count: usize) {
        for value in &mut values[..count] {
            *value = value.weight();
        }
    }
    /// The logarithm of the first `count` lanes.
    fn logarithm(self, count: usize) -> Self;
}

/// Reduces a line of `len` elements with `combine`, and leaves the result in every lane.
///
/// `term` gives the `N` terms of one vector, from its start and its number of elements. `identity` is the identity of
/// `combine`, and so the result for an empty line.
#[inline(always)]
pub(super) fn fold_line<L: Lanes, const N: usize>(
    len: usize,
    identity: f64,
    combine: impl Fn(L, L) -> L + Copy,
    mut term: impl FnMut(usize, usize) -> [L; N],
) -> [L; N] {
    fold_rounds(
        len,
        identity,
        combine,
        #[inline(always)]
        |at, groups, count| {
            let mut terms = [[L::of(identity); N]; 4];
            for (group, slot) in terms[..groups].iter_mut().enumerate() {
                *slot = term(at.wrapping_add(group * L::COUNT), count);
            }
            terms
        },
    )
}

/// As [`fold_line`], for `terms` that computes several vectors in step. Its arguments are a start, a number of vectors
/// (4 or 1), and the number of elements in each.
///
/// A serial addition can lose half an ulp, so the sum is blocked to keep its error small:
/// 1. A *round* combines four vectors as a tree.
/// 2. A *block* adds up `side` rounds, and a *section* adds up `side` blocks.
/// 3. The sections, and then the vectors that are left over, are added to the total.
///
/// `side` is 8, or about the cube root of the number of rounds in a long line. With one level fewer, a sum would exceed
/// its tolerance from 512 rounds on.
#[inline(always)]
pub(super) fn fold_rounds<L: Lanes, const N: usize>(
    len: usize,
    identity: f64,
    combine: impl Fn(L, L) -> L + Copy,
    mut terms: impl FnMut(usize, usize, usize) -> [[L; N]; 4],
) -> [L; N] {
    let (round, mut at, mut totals) = (4 * L::COUNT, 0, [L::of(identity); N]);
    let side_bits = (len / round).max(512).ilog2().div_ceil(3);
    let (block, section) = (round << side_bits, round << side_bits << side_bits);
    while len.wrapping_sub(at) >= round {
        let (section_end, mut subtotals) = (len.min(at.wrapping_add(section)), [L::of(identity); N]);
        while section_end.wrapping_sub(at) >= round {
            let (end, mut block_totals) = (len.min(at.wrapping_add(block)), [L::of(identity); N]);
            while end.wrapping_sub(at) >= round {
                let [a, b, c, d] = terms(at, 4, L::COUNT);
                block_totals = pairwise(
                    block_totals,
                    pairwise(pairwise(a, b, combine), pairwise(c, d, combine), combine),
                    combine,
                );
                at = at.wrapping_add(round);
            }
            subtotals = pairwise(subtotals, block_totals, combine);
        }
        totals = pairwise(totals, subtotals, combine);
    }
    each_vector::<L>(
        len.wrapping_sub(at),
        #[inline(always)]
        |offset, count| {
            for (total, term) in totals.iter_mut().zip(terms(at.wrapping_add(offset), 1, count)[0]) {
                *total = combine(*total, term.padded(count, identity));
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
            // SAFETY: the caller guarantees `count` readable elements, and a whole vector is loaded only if `count` is
            // that.
            unsafe { if count == V::LANES { V::load(from) } else { V::load_first(from, count) } }
        }
        unsafe fn write(self, to: *mut f32, count: usize) {
            // SAFETY: each arm writes exactly `count` elements, which the caller guarantees are writable.
            unsafe {
                match count {
                    1 => *to = self.first_lane(),
                    _ if count == V::LANES => self.store(to),
                    _ => self.store_first(to, count),
                }
            }
        }
        fn padded(self, count: usize, filler: f64) -> Self { self.first_or(count, filler as f32) }
        fn prefetch_ahead(address: *const f32) { V::prefetch(address.wrapping_add(AHEAD).cast()) }
        fn greater(self, other: Self) -> Self { other.maximum(self) }
        fn lesser(self, other: Self) -> Self { other.minimum(self) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            V::select(self.less_than(other), then, otherwise)
        }
        fn truth(self) -> Self { self.abs().if_less(V::splat(f32::from_bits(1)), V::splat(0.0), V::splat(1.0)) }
        fn numbers() -> Self { V::lane_numbers() }
        fn first(self) -> f64 { self.first_lane().into() }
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

impl<V: Vector> Real for V {
    const GREATEST: f64 = f32::MAX as f64;

    inlined! {
        fn weight(self) -> Self { exp_weight(self) }
        fn weigh(values: &mut [Self; 4], count: usize) {
            if count == 4 { *values = exp_weights(*values) } else { values[0] = exp_weight(values[0]) }
        }
        fn logarithm(self, count: usize) -> Self {
            let mut lanes = self.to_array();
            lanes.iter_mut().take(count).for_each(|lane| *lane = lane.ln());
            V::from_array(&lanes)
        }
    }
}

/// Implements [`Lanes`] for one number. Scalar loops over 64-bit numbers nearly keep up with memory.
macro_rules! single_lane {
    ($type:ty, $of:expr, $first:expr) => {
        impl Lanes for $type {
            type Item = Self;
            const COUNT: usize = 1;

            inlined! {
                fn compiled<R>(work: impl FnOnce() -> R) -> R { work() }
                fn of(value: f64) -> Self { $of(value) }
                unsafe fn read(from: *const Self, _: usize) -> Self {
                    // SAFETY: `count` is at least 1, so the caller guarantees one readable element.
                    unsafe { from.read() }
                }
                unsafe fn write(self, to: *mut Self, _: usize) {
                    // SAFETY: `count` is at least 1, so the caller guarantees one writable element.
                    unsafe { std::ptr::write(to, self) }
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
single_lane!(Wrapping<i32>, |value| Wrapping(value as i32), |value: Self| f64::from(value.0));
single_lane!(Integer, |value| Wrapping(value as i64), |value: Self| value.0 as f64);

impl Real for f64 {
    const GREATEST: f64 = f64::MAX;

    inlined! {
        fn weight(self) -> Self { self.exp() }
        fn logarithm(self, _: usize) -> Self { self.ln() }
    }
}
