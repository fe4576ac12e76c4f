//! Tests the reductions, `argmax` and `argmin`. A "lane" is the run of elements that is reduced to one result.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{Axes, DType, ErrorKind, Result, Tensor};

use crate::kit::*;

#[rustfmt::skip]
const REDUCTIONS: &[Reduction] = &[
    Reduction { name: "sum", op: |x, axes| x.sum(axes), dtype: sum_dtype, values: summands, lane: sum },
    Reduction { name: "mean", op: |x, axes| x.mean(axes), dtype: same, values: summands, lane: mean },
    Reduction { name: "prod", op: |x, axes| x.prod(axes), dtype: sum_dtype, values: factors, lane: product },
    Reduction { name: "min", op: |x, axes| x.min(axes), dtype: same, values: search_values, lane: |lane, _| extreme(lane, Num::minimum) },
    Reduction { name: "max", op: |x, axes| x.max(axes), dtype: same, values: search_values, lane: |lane, _| extreme(lane, Num::maximum) },
    Reduction {
        name: "any", op: |x, axes| x.any(axes), dtype: |_| DType::Bool, values: |_, _| Values::Mostly(false),
        lane: |lane, _| Num::from(lane.iter().any(|x| x.is_true())).into(),
    },
    Reduction {
        name: "all", op: |x, axes| x.all(axes), dtype: |_| DType::Bool, values: |_, _| Values::Mostly(true),
        lane: |lane, _| Num::from(lane.iter().all(|x| x.is_true())).into(),
    },
    Reduction { name: "logsumexp", op: |x, axes| x.logsumexp(axes), dtype: same, values: |rng, _| logits(rng), lane: logsumexp },
];

struct Reduction {
    name: &'static str,
    op: fn(&Tensor, Axes) -> Result<Tensor>,
    /// The result's dtype, given the input's.
    dtype: fn(DType) -> DType,
    /// Picks the distribution of the input, given the length of a lane.
    values: fn(&mut Rng, usize) -> Values,
    /// The reference for one lane.
    lane: fn(&[Num], DType) -> Want,
}

fn same(dtype: DType) -> DType {
    dtype
}

pub fn sum_dtype(dtype: DType) -> DType {
    if matches!(dtype, DType::Bool | DType::U8 | DType::I8) { DType::I64 } else { dtype }
}

/// Picks a distribution for sums. With terms of one sign the partial sums, and so their rounding errors, keep growing.
pub fn summands(rng: &mut Rng, _: usize) -> Values {
    rng.pick(&[Values::SPIKED, Values::Spiked(0.0, 1.0)])
}

/// A distribution whose product of `count` values stays within a factor of e^8 of 1.
fn factors(_: &mut Rng, count: usize) -> Values {
    Values::Factors((8.0 / count as f64).min(0.5))
}

/// Picks a distribution for a minimum, a maximum or a sort. Large values of one sign expose a wrong initial value.
pub fn search_values(rng: &mut Rng, _: usize) -> Values {
    rng.pick(&[Values::SPIKED, Values::Spiked(-6e4, -5e4), Values::Spiked(5e4, 6e4), Values::Ties, Values::Any])
}

/// Picks a distribution of logits, some of which overflow or underflow `exp` unless the maximum is subtracted first.
pub fn logits(rng: &mut Rng) -> Values {
    rng.pick(&[Values::Spiked(-9.0, 9.0), Values::Spiked(990.0, 1000.0), Values::Spiked(-1000.0, -900.0)])
}

pub fn sum(lane: &[Num], dtype: DType) -> Want {
    let mut sum = Sum::default();
    lane.iter().for_each(|&term| sum.add(term));
    sum.want(dtype)
}

pub fn mean(lane: &[Num], _: DType) -> Want {
    let (sum, count) = (Sum::of(lane.iter().map(|x| x.float())), lane.len() as f64);
    Want::scaled(sum.total() / count, sum.magnitude / count)
}

fn product(lane: &[Num], dtype: DType) -> Want {
    if !dtype.holds_floats() {
        return Num::Int(lane.iter().fold(1, |product: i64, x| product.wrapping_mul(x.int()))).into();
    }
    let product: f64 = lane.iter().map(|x| x.float()).product();
    Want::scaled(product, product.abs() * lane.len() as f64)
}

fn extreme(lane: &[Num], choose: fn(Num, Num) -> Num) -> Want {
    Want::either_zero(lane.iter().copied().reduce(choose).expect("a lane with elements"))
}

pub fn logsumexp(lane: &[Num], _: DType) -> Want {
    let top = lane.iter().copied().fold(Num::Float(f64::NEG_INFINITY), Num::maximum).float();
    if !top.is_finite() {
        return Num::Float(top).into();
    }
    let log = Sum::of(lane.iter().map(|x| (x.float() - top).exp())).total().ln();
    Want::scaled(top + log, top.abs() + log + 1.0)
}

pub fn variance(lane: &[Num], correction: usize) -> Want {
    let mean = mean(lane, DType::F64).value.float();
    let squares = Sum::of(lane.iter().map(|x| (x.float() - mean).powi(2)));
    let variance = squares.total() / lane.len().saturating_sub(correction) as f64;
    // The last term allows for the square of the mean's rounding error, which is the whole result when the lane is
    // constant.
    Want::scaled(variance, variance + mean.abs() * variance.sqrt() + 1e-5 * mean * mean)
}

/// Shapes, each with an axis to work along: the first, the last or a middle one, short and long.
pub fn lanes() -> Vec<(Vec<usize>, usize)> {
    let mut sizes = vec![
        (vec![5, 7, 3], 1),
        (vec![1], 0),
        (vec![4, 1], 1),
        (vec![0, 3], 0),
        (vec![0, 3], 1),
        (vec![1025, 2], 1),
        (vec![2, 1025], 0),
        (vec![65, 68], 0),
        (vec![67, 384], 1),
        (vec![1025, 5], 0),
        (vec![2, 4100, 3], 1),
        (vec![2, 1, 3, 2, 2, 1, 2, 3], 4),
        (vec![70_001], 0),
    ];
    sizes.extend(TILE_EDGES.map(|n| (vec![3, n], 1)));
    sizes
}

/// A shape and the axes to reduce.
type Size = (Vec<usize>, Vec<usize>);

fn sizes() -> Vec<Size> {
    let mut sizes: Vec<Size> = lanes().into_iter().map(|(shape, axis)| (shape, vec![axis])).collect();
    sizes.extend([
        (vec![], vec![]),
        (vec![5, 6, 7], vec![0, 2]),
        (vec![3, 4, 9, 8], vec![2, 3]),
        (vec![3, 4, 5, 6], vec![0, 2]),
        (vec![33, 3, 47], vec![0, 1, 2]),
    ]);
    sizes
}

impl Reduction {
    fn check(&self, case: &mut Case, size: &Size) -> Outcome {
        let count = size.1.iter().map(|&axis| size.0[axis]).product();
        let values = case.note(|rng| (self.values)(rng, count));
        let x = case.input(&size.0, values)?;
        if count == 0 && matches!(self.name, "min" | "max") {
            return case.check_error((self.op)(&x.tensor, (..).into()), ErrorKind::Shape, "0");
        }
        let dtype = (self.dtype)(x.dtype);
        check_reduction(case, &x, &size.1, dtype, &self.op, &|lane| (self.lane)(lane, dtype))
    }
}

/// Checks `op` over `axes`, with or without keeping them, against `lane` applied to each group of reduced elements.
fn check_reduction(
    case: &mut Case,
    x: &Input,
    axes: &[usize],
    dtype: DType,
    op: &dyn Fn(&Tensor, Axes) -> Result<Tensor>,
    lane: &dyn Fn(&[Num]) -> Want,
) -> Outcome {
    let keep = case.rng.one_in(2);
    let axis_arg: Vec<isize> = axes.iter().map(|&axis| case.rng.axis(axis, x.rank())).collect();
    let axis_arg = || {
        let axes: Axes = match axis_arg[..] {
            [a] => a.into(),
            [a, b] => [b, a].into(),
            _ => (..).into(),
        };
        if keep { Axes::keep(axes) } else { axes }
    };
    let reference = || {
        let kept: Vec<usize> = (0..x.rank()).filter(|axis| !axes.contains(axis)).collect();
        let count = |axes: &[usize]| axes.iter().map(|&axis| x.shape[axis]).product();
        let rows = x.permuted(&[&kept, axes].concat()).reshaped(&[count(&kept), count(axes)]);
        let size = |axis| {
            if kept.contains(&axis) { Some(x.shape[axis]) } else { keep.then_some(1) }
        };
        let shape: Vec<usize> = (0..x.rank()).filter_map(size).collect();
        rows.map_lanes(1, dtype, 1, |row| vec![lane(row)]).reshaped(&shape)
    };
    case.check(|| op(&x.tensor, axis_arg()), reference)
}

pub fn register(suite: &mut Suite) {
    for reduction in REDUCTIONS {
        conform(suite, reduction.name, sizes(), |case, size| reduction.check(case, size));
    }
    conform(suite, "var", sizes(), |case, (shape, axes)| {
        let values = case.note(|rng| rng.pick(&[Values::SPIKED, Values::Between(999.0, 1001.0)]));
        let correction = case.note(|rng| rng.below(2));
        let x = case.input(shape, values)?;
        let op = |x: &Tensor, axes| x.var(axes, correction);
        check_reduction(case, &x, axes, x.dtype, &op, &|lane| variance(lane, correction))
    });
    conform(suite, "argmax", lanes(), |case, size| search(case, size, Tensor::argmax, Num::maximum));
    conform(suite, "argmin", lanes(), |case, size| search(case, size, Tensor::argmin, Num::minimum));
    tests_on!(suite, Target::ALL; a_long_sum_is_pairwise, logsumexp_of_infinities_is_infinite);
    tests!(suite; axes_that_do_not_exist_are_named);
}

/// Checks `argmax` or `argmin`, which must give the first index of the value that `choose` prefers.
fn search(
    case: &mut Case,
    (shape, axis): &(Vec<usize>, usize),
    op: fn(&Tensor, isize) -> Result<Tensor>,
    choose: fn(Num, Num) -> Num,
) -> Outcome {
    let values = case.note(|rng| search_values(rng, 0));
    let x = case.input(shape, values)?;
    let (axis_arg, mut shape) = (case.rng.axis(*axis, x.rank()), shape.clone());
    if shape.remove(*axis) == 0 {
        return case.check_error(op(&x.tensor, axis_arg), ErrorKind::Shape, "0");
    }
    let first_best = |lane: &[Num]| {
        let best = extreme(lane, choose).value;
        let place = lane.iter().position(|x| x.sort_order(best).is_eq());
        vec![Num::Int(place.expect("the best is in the lane") as i64)]
    };
    case.check(|| op(&x.tensor, axis_arg), || x.map_lanes(*axis, DType::U32, 1, first_best).reshaped(&shape))
}

fn a_long_sum_is_pairwise(target: Target) -> Outcome {
    // A sequential f32 sum of these terms would be about 1% too large.
    let (count, term) = (1 << 20, 0.1_f32);
    let total = f64::from(term) * count as f64;
    let bound = Contract::of("sum").tolerance * f64::from(f32::EPSILON) * total;
    let x = Tensor::full([2 * count], term, DType::F32, &target.open()?)?;
    assert_values(&x.reshape([2, count])?.sum(1)?, &[total; 2], bound)?;
    assert_values(&x.reshape([count, 2])?.sum(0)?, &[total; 2], bound)
}

fn logsumexp_of_infinities_is_infinite(target: Target) -> Outcome {
    let inf = f32::INFINITY;
    let x = Tensor::from_slice(&[-inf, -inf, inf, inf, -inf, inf, -inf, 2.0], [4, 2], &target.open()?)?;
    assert_values(&x.logsumexp(1)?, &[-inf, inf, inf, 2.0].map(f64::from), 0.0)
}

fn axes_that_do_not_exist_are_named() -> Outcome {
    let x = ones(&[2, 3], &Target::Cpu.open()?)?;
    for reduction in REDUCTIONS {
        refuses((reduction.op)(&x, 7.into()), ErrorKind::Shape, reduction.name, &["7"]);
        refuses((reduction.op)(&x, [1, -1].into()), ErrorKind::Shape, reduction.name, &["1"]);
    }
    refuses(x.var(-5, 0), ErrorKind::Shape, "var", &["-5"]);
    refuses(x.argmax(7), ErrorKind::Shape, "argmax", &["7"]);
    Ok(())
}
