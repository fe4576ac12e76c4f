//! What each reduction keeps of the elements that it has seen, and how two such states merge.

use std::convert::identity;

use crate::backend::cpu::tuned::lanes::{Lanes, Real, fold_line, fold_rounds};

/// A reduction's state. The second value is used only if [`Fold::IS_PAIR`].
pub(super) type State<L> = [L; 2];

pub(super) trait Fold<L: Lanes> {
    const IS_PAIR: bool;

    /// The state of `len` contiguous elements, in every lane.
    ///
    /// # Safety
    /// `from` has `len` readable elements.
    unsafe fn line(from: *const L::Item, len: usize) -> State<L>;
    /// The state of `N` values, for each lane on its own. `N` is a power of two, up to 8.
    fn group<const N: usize>(values: [L; N]) -> State<L>;
    /// Merges two states. `counts` are the numbers of elements that they cover.
    fn merge(earlier: State<L>, later: State<L>, counts: [f64; 2]) -> State<L>;

    /// The result of a state. Only the first `lanes` lanes need be right.
    #[inline(always)]
    fn finish(state: State<L>, _lanes: usize) -> L {
        state[0]
    }
}

/// Combines up to 8 values pairwise.
#[inline(always)]
fn tree<L: Lanes, const N: usize>(mut values: [L; N], combine: impl Fn(L, L) -> L) -> L {
    for half in [4, 2, 1] {
        for index in 0..if half < N { half } else { 0 } {
            values[index] = combine(values[index], values[index + half]);
        }
    }
    values[0]
}

/// As `array::map`, but always inlined, so that it is compiled with the caller's instruction set.
#[inline(always)]
fn mapped<L: Lanes, const N: usize>(mut values: [L; N], term: impl Fn(L) -> L) -> [L; N] {
    for value in &mut values {
        *value = term(*value);
    }
    values
}

/// Defines folds whose state is one value, each from its identity, an element's term, and how two terms combine.
macro_rules! plain_folds {
    ($($name:ident: $empty:expr, $term:expr, $combine:expr;)*) => {$(
        pub(super) struct $name;

        impl<L: Lanes> Fold<L> for $name {
            const IS_PAIR: bool = false;

            #[inline(always)]
            unsafe fn line(from: *const L::Item, len: usize) -> State<L> {
                // SAFETY: `fold_line` keeps `at + count` within the `len` elements that the caller guarantees.
                let [total] = unsafe {
                    fold_line(len, $empty, $combine, #[inline(always)] |at, count| [$term(L::read(from.add(at), count))])
                };
                [total; 2]
            }

            #[inline(always)]
            fn group<const N: usize>(values: [L; N]) -> State<L> {
                [tree(mapped(values, $term), $combine); 2]
            }

            #[inline(always)]
            fn merge(earlier: State<L>, later: State<L>, _: [f64; 2]) -> State<L> {
                [$combine(earlier[0], later[0]); 2]
            }
        }
    )*};
}

plain_folds! {
    Sum: -0.0, identity, L::add;
    Product: 1.0, identity, L::mul;
    Minimum: f64::INFINITY, identity, L::lesser;
    Maximum: f64::NEG_INFINITY, identity, L::greater;
    Any: 0.0, L::truth, L::greater;
    All: 1.0, L::truth, L::mul;
}

/// The fold of a variance. Its state is the mean, and the sum of the squared distances from it.
pub(super) struct Variance;

impl Variance {
    /// The state, from a first estimate of the mean and the sums of the distances from it and of their squares. `share`
    /// is 1 over the number of elements. This is the corrected two-pass algorithm.
    #[inline(always)]
    fn corrected<L: Real>(estimate: L, [distance, squares]: [L; 2], share: L) -> State<L> {
        let error = distance * share;
        // Clamping the correction keeps a sum of squares that overflowed infinite, where it would become NaN.
        [estimate + error, (squares - (error * distance).lesser(L::of(L::GREATEST))).greater(L::of(0.0))]
    }
}

impl<L: Real> Fold<L> for Variance {
    const IS_PAIR: bool = true;

    #[inline(always)]
    unsafe fn line(from: *const L::Item, len: usize) -> State<L> {
        let share = L::of((len as f64).recip());
        // SAFETY: both passes read only the `len` elements that the caller guarantees. The next line is only
        // prefetched.
        unsafe {
            let estimate = <Sum as Fold<L>>::line(from, len)[0] * share;
            let sums = fold_line(
                len,
                0.0,
                L::add,
                #[inline(always)]
                |at, count| {
                    L::prefetch_ahead(from.wrapping_add(len).wrapping_add(at));
                    let distance = L::read(from.add(at), count) - estimate;
                    [distance, distance * distance]
                },
            );
            Self::corrected(estimate, sums, share)
        }
    }

    #[inline(always)]
    fn group<const N: usize>(values: [L; N]) -> State<L> {
        let mean = tree(values, L::add) * L::of((N as f64).recip());
        let squares = mapped(
            values,
            #[inline(always)]
            |value| (value - mean) * (value - mean),
        );
        [mean, tree(squares, L::add)]
    }

    /// Chan, Golub and LeVeque's update.
    #[inline(always)]
    fn merge(earlier: State<L>, later: State<L>, counts: [f64; 2]) -> State<L> {
        let (gap, share) = (later[0] - earlier[0], counts[1] / (counts[0] + counts[1]));
        [earlier[0] + gap * L::of(share), earlier[1] + (later[1] + gap * gap * L::of(share * counts[0]))]
    }

    #[inline(always)]
    fn finish(state: State<L>, _: usize) -> L {
        state[1]
    }
}

/// The fold of `logsumexp`. Its state is the greatest element, and the sum of `e^(x - greatest)`.
pub(super) struct LogSumExp;

/// `value - greatest`, and at most 0. An infinite `greatest` is clamped to a finite number, since inf - inf is NaN.
#[inline(always)]
fn distance_below<L: Real>(value: L, greatest: L) -> L {
    let distance = value - greatest.lesser(L::of(L::GREATEST)).greater(L::of(-L::GREATEST));
    L::of(0.0).if_less(distance, L::of(0.0), distance)
}

impl<L: Real> Fold<L> for LogSumExp {
    const IS_PAIR: bool = true;

    #[inline(always)]
    unsafe fn line(from: *const L::Item, len: usize) -> State<L> {
        // SAFETY: `fold_rounds` keeps each of the `groups` vectors within the `len` elements that the caller
        // guarantees.
        unsafe {
            let [greatest, _] = <Maximum as Fold<L>>::line(from, len);
            let [sum] = fold_rounds(
                len,
                0.0,
                L::add,
                #[inline(always)]
                |start, groups, count| {
                    let mut weights = [greatest; 4];
                    for (group, weight) in weights[..groups].iter_mut().enumerate() {
                        let at = from.add(start).add(group * L::COUNT);
                        L::prefetch_ahead(at.wrapping_add(len));
                        *weight = distance_below(L::read(at, count), greatest);
                    }
                    L::weigh(&mut weights, groups);
                    weights.map(
                        #[inline(always)]
                        |weight| [weight],
                    )
                },
            );
            [greatest, sum]
        }
    }

    #[inline(always)]
    fn group<const N: usize>(values: [L; N]) -> State<L> {
        let greatest = tree(values, L::greater);
        let weights = mapped(
            values,
            #[inline(always)]
            |value| distance_below(value, greatest).weight(),
        );
        [greatest, tree(weights, L::add)]
    }

    #[inline(always)]
    fn merge(earlier: State<L>, later: State<L>, _: [f64; 2]) -> State<L> {
        let greatest = earlier[0].greater(later[0]);
        let weights = [distance_below(earlier[0], greatest).weight(), distance_below(later[0], greatest).weight()];
        [greatest, earlier[1] * weights[0] + later[1] * weights[1]]
    }

    #[inline(always)]
    fn finish([greatest, sum]: State<L>, lanes: usize) -> L {
        greatest + sum.logarithm(lanes)
    }
}
