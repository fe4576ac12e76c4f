//! What each reduction keeps of the elements that it has seen, and how two such states merge.

use crate::backend::cpu::tuned::lanes::{Lanes, Real, fold_line, fold_rounds, plus};

/// The second half is used only by a fold that [`Fold::IS_PAIR`].
pub(super) type State<L> = [L; 2];

pub(super) trait Fold<L: Lanes> {
    const IS_PAIR: bool;

    /// The state of `len` adjacent elements, in every lane.
    unsafe fn line(from: *const L::Item, len: usize) -> State<L>;
    /// The state of each lane, over a power of two of values.
    fn group<const N: usize>(values: [L; N]) -> State<L>;
    /// `counts` are the elements behind each state.
    fn merge(earlier: State<L>, later: State<L>, counts: [f64; 2]) -> State<L>;

    /// The result, for the first `lanes` lanes.
    #[inline(always)]
    fn finish(state: State<L>, _lanes: usize) -> L {
        state[0]
    }
}

#[inline(always)]
fn tree<L: Lanes, const N: usize>(mut values: [L; N], combine: impl Fn(L, L) -> L) -> L {
    for half in [4, 2, 1] {
        for index in 0..if half < N { half } else { 0 } {
            values[index] = combine(values[index], values[index + half]);
        }
    }
    values[0]
}

/// `map`, which is always inlined.
#[inline(always)]
fn mapped<L: Lanes, const N: usize>(mut values: [L; N], term: impl Fn(L) -> L) -> [L; N] {
    for value in &mut values {
        *value = term(*value);
    }
    values
}

#[inline(always)]
fn itself<L>(value: L) -> L {
    value
}

#[inline(always)]
fn times<L: Lanes>(a: L, b: L) -> L {
    a * b
}

/// The folds that keep one value: the result of no elements, each element's term, and how terms combine.
macro_rules! plain_folds {
    ($($name:ident: $nothing:expr, $term:expr, $combine:expr;)*) => {$(
        pub(super) struct $name;

        impl<L: Lanes> Fold<L> for $name {
            const IS_PAIR: bool = false;

            #[inline(always)]
            unsafe fn line(from: *const L::Item, len: usize) -> State<L> {
                // SAFETY: the caller has the line.
                let [total] = unsafe {
                    fold_line(len, $nothing, $combine, #[inline(always)] |at, count| [$term(L::read(from.add(at), count))])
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
    Sum: -0.0, itself, plus;
    Product: 1.0, itself, times;
    Least: f64::INFINITY, itself, L::lesser;
    Greatest: f64::NEG_INFINITY, itself, L::greater;
    Any: 0.0, L::truth, L::greater;
    All: 1.0, L::truth, times;
}

/// The mean, and the sum of the squared distances from it.
pub(super) struct Spread;

impl Spread {
    /// From the sums of the distances from a first estimate of the mean, and of their squares.
    #[inline(always)]
    fn corrected<L: Real>(estimate: L, [distance, squares]: [L; 2], share: L) -> State<L> {
        let error = distance * share;
        // Squares that overflowed stay infinite.
        [estimate + error, (squares - (error * distance).lesser(L::of(L::GREATEST))).greater(L::of(0.0))]
    }
}

impl<L: Real> Fold<L> for Spread {
    const IS_PAIR: bool = true;

    #[inline(always)]
    unsafe fn line(from: *const L::Item, len: usize) -> State<L> {
        let share = L::of((len as f64).recip());
        // SAFETY: the caller has the line.
        unsafe {
            let estimate = <Sum as Fold<L>>::line(from, len)[0] * share;
            let sums = fold_line(
                len,
                0.0,
                plus,
                #[inline(always)]
                |at, count| {
                    L::fetch_ahead(from.wrapping_add(len).wrapping_add(at));
                    let distance = L::read(from.add(at), count) - estimate;
                    [distance, distance * distance]
                },
            );
            Self::corrected(estimate, sums, share)
        }
    }

    #[inline(always)]
    fn group<const N: usize>(values: [L; N]) -> State<L> {
        let mean = tree(values, plus) * L::of((N as f64).recip());
        let squares = mapped(
            values,
            #[inline(always)]
            |value| (value - mean) * (value - mean),
        );
        [mean, tree(squares, plus)]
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

/// The greatest element, and the sum of the exponentials of the distances from it.
pub(super) struct LogSumExp;

/// At most 0. Holding an infinite `greatest` to a finite number keeps NaN out of the difference.
#[inline(always)]
fn distance_below<L: Real>(value: L, greatest: L) -> L {
    let distance = value - greatest.lesser(L::of(L::GREATEST)).greater(L::of(-L::GREATEST));
    L::of(0.0).if_less(distance, L::of(0.0), distance)
}

impl<L: Real> Fold<L> for LogSumExp {
    const IS_PAIR: bool = true;

    #[inline(always)]
    unsafe fn line(from: *const L::Item, len: usize) -> State<L> {
        // SAFETY: the caller has the line.
        unsafe {
            let [greatest, _] = <Greatest as Fold<L>>::line(from, len);
            let [sum] = fold_rounds(
                len,
                0.0,
                plus,
                #[inline(always)]
                |start, groups, count| {
                    let mut weights = [greatest; 4];
                    for (group, weight) in weights[..groups].iter_mut().enumerate() {
                        let at = from.add(start).add(group * L::COUNT);
                        L::fetch_ahead(at.wrapping_add(len));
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
        [greatest, tree(weights, plus)]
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
