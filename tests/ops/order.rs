//! Tests the ops for which the order along an axis matters: `cumsum`, `sort` and `topk`.

use std::cell::RefCell;

use test_support::{Outcome, Suite, Target, is_full_run, tests, tests_on};
use wgtensor::{DType, ErrorKind, Result, Tensor};

use crate::kit::*;
use crate::reduce::{lanes, search_values, sum_dtype, summands};

pub fn register(suite: &mut Suite) {
    conform(suite, "cumsum", lanes(), |case, (shape, axis)| {
        let values = case.note(|rng| summands(rng, 0));
        let x = case.input(shape, values)?;
        let (axis_arg, dtype) = (case.rng.axis(*axis, x.rank()), sum_dtype(x.dtype));
        let running = |lane: &[Num]| {
            let mut sum = Sum::default();
            let add = |&term| {
                sum.add(term);
                sum.want(dtype)
            };
            lane.iter().map(add).collect()
        };
        case.check(|| x.tensor.cumsum(axis_arg), || x.map_lanes(*axis, dtype, shape[*axis], running))
    });
    conform(suite, "sort", sortable_lanes(), |case, size| {
        let descending = case.note(|rng| rng.one_in(2));
        check_order(case, size, descending, size.0[size.1], |x, axis| x.sort(axis, descending))
    });
    conform(suite, "topk", sortable_lanes(), |case, size| {
        let len = size.0[size.1];
        let k = case.note(|rng| rng.pick(&[0, 1, 5, 50, len / 2, len]).min(len));
        check_order(case, size, true, k, |x, axis| x.topk(k, axis))
    });
    tests_on!(suite, Target::ALL; a_long_sort_is_stable);
    tests!(suite; orders_that_do_not_exist_are_refused);
}

/// The sizes for sorting. The longest is left to the full run, because it takes most of a minute in checked mode.
fn sortable_lanes() -> Vec<(Vec<usize>, usize)> {
    let mut lanes = lanes();
    lanes.retain(|(shape, axis)| is_full_run() || shape[*axis] < 10_000);
    lanes
}

/// Checks that `op` gives the first `count` values and indices of a stable sort.
fn check_order(
    case: &mut Case,
    (shape, axis): &(Vec<usize>, usize),
    descending: bool,
    count: usize,
    op: impl Fn(&Tensor, isize) -> Result<(Tensor, Tensor)>,
) -> Outcome {
    let values = case.note(|rng| search_values(rng, 0));
    let x = case.input(shape, values)?;
    let sorted = x.map_lanes(*axis, x.dtype, count, |lane| {
        let mut pairs: Vec<(Num, i64)> = lane.iter().copied().zip(0..).collect();
        pairs.sort_by(|a, b| if descending { b.0.sort_order(a.0) } else { a.0.sort_order(b.0) });
        pairs
    });
    let axis_arg = case.rng.axis(*axis, x.rank());
    // `Case::check` runs its op twice. The check of the indices saves both runs' values, so that the check of the
    // values need not sort again.
    let values = RefCell::new(Vec::new());
    let indices = || {
        let (sorted, indices) = op(&x.tensor, axis_arg)?;
        values.borrow_mut().push(sorted);
        Ok(indices)
    };
    case.check(indices, || sorted.map(DType::U32, |(_, index)| Num::Int(index)))?;
    case.check(
        || Ok(values.borrow_mut().pop().expect("two sorts have run")),
        || sorted.map(x.dtype, |(value, _)| value),
    )
}

fn a_long_sort_is_stable(target: Target) -> Outcome {
    let keys: Vec<i32> = (0..70_001).map(|i| i * 7919 % 1000).collect();
    let mut order: Vec<u32> = (0..70_001).collect();
    order.sort_by_key(|&i| keys[i as usize]);
    let (_, indices) = vector(&keys, &target.open()?)?.sort(0, false)?;
    assert!(indices.to_vec::<u32>()? == order);
    Ok(())
}

fn orders_that_do_not_exist_are_refused() -> Outcome {
    let x = ones(&[2, 3], &Target::Cpu.open()?)?;
    refuses(x.cumsum(7), ErrorKind::Shape, "cumsum", &["7"]);
    refuses(x.sort(-7, false), ErrorKind::Shape, "sort", &["-7"]);
    refuses(x.topk(4, 1), ErrorKind::Shape, "topk", &["4", "3"]);
    Ok(())
}
