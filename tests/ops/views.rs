//! Tests the view ops, which change only a tensor's shape, strides and offset, and `contiguous` and `eval`.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::ndarray::{ArrayD, IxDyn, NewAxis, SliceInfo, SliceInfoElem, s};
use wgtensor::{ErrorKind, INFER, Tensor};

use crate::kit::*;

/// The shapes of `any_shapes` but the scalar, plus matrices around the tile size of a transpose, and one that is large
/// enough for several threads.
fn shapes_with_an_axis() -> Vec<Vec<usize>> {
    let mut shapes = any_shapes();
    shapes.retain(|shape| !shape.is_empty());
    shapes.extend([vec![16, 32], vec![64, 64], vec![2, 31, 17], vec![2, 3, 20, 36], vec![257, 130]]);
    shapes
}

pub fn register(suite: &mut Suite) {
    type View = fn(&mut Case, &Input) -> Outcome;
    let views: [(&str, View); 12] = [
        ("contiguous", |case, x| case.check(|| x.tensor.contiguous(), || x.array.clone())),
        ("eval", |case, x| case.check(|| x.tensor.eval(), || x.array.clone())),
        ("reshape", reshape),
        ("permute", permute),
        ("transpose", transpose),
        ("squeeze", squeeze),
        ("unsqueeze", unsqueeze),
        ("broadcast_to", broadcast_to),
        ("narrow", narrow),
        ("slice", slice),
        ("flip", flip),
        ("split", split),
    ];
    for (op, view) in views {
        conform(suite, op, shapes_with_an_axis(), move |case, shape| {
            let x = case.input(shape, Values::Any)?;
            view(case, &x)
        });
    }
    tests_on!(suite, Target::ALL; views_launch_and_allocate_nothing);
    tests!(suite; views_that_do_not_exist_are_refused);
}

fn reshape(case: &mut Case, x: &Input) -> Outcome {
    // Splits each size into two factors, then merges neighbours at random.
    let mut shape: Vec<usize> = vec![];
    for &size in &x.shape {
        let factor = (2..size).find(|factor| size % factor == 0).unwrap_or(1);
        for part in [factor, size / factor] {
            let must_merge = shape.len() == 8;
            match shape.last_mut() {
                Some(last) if must_merge || case.rng.one_in(2) => *last *= part,
                _ => shape.push(part),
            }
        }
    }
    let mut argument = case.note(|_| shape.clone());
    if !x.values.is_empty() && case.rng.one_in(2) {
        argument[case.rng.below(shape.len())] = INFER;
    }
    case.check(|| x.tensor.reshape(&argument), || x.array.clone().reshaped(&shape))
}

fn permute(case: &mut Case, x: &Input) -> Outcome {
    let order = case.note(|rng| rng.permutation(x.rank()));
    let argument: Vec<isize> = order.iter().map(|&axis| case.rng.axis(axis, x.rank())).collect();
    case.check(|| x.tensor.permute(&argument), || x.permuted(&order))
}

fn transpose(case: &mut Case, x: &Input) -> Outcome {
    let [a, b] = case.note(|rng| [rng.below(x.rank()), x.rank() - 1]);
    let mut order: Vec<usize> = (0..x.rank()).collect();
    order.swap(a, b);
    let [a, b] = [a, b].map(|axis| case.rng.axis(axis, x.rank()));
    case.check(|| x.tensor.transpose(a, b), || x.permuted(&order))
}

fn squeeze(case: &mut Case, x: &Input) -> Outcome {
    let axis = case.note(|rng| rng.below(x.rank()));
    let (argument, mut shape) = (case.rng.axis(axis, x.rank()), x.shape.clone());
    let Some(last) = shape.remove(axis).checked_sub(1) else {
        return case.check_error(x.tensor.squeeze(argument), ErrorKind::Shape, "0");
    };
    case.check(|| x.tensor.narrow(argument, last, 1)?.squeeze(argument), || x.narrowed(axis, last, 1).reshaped(&shape))
}

fn unsqueeze(case: &mut Case, x: &Input) -> Outcome {
    let axis = case.note(|rng| rng.below(x.rank() + 1));
    let (argument, mut shape) = (case.rng.axis(axis, x.rank() + 1), x.shape.clone());
    shape.insert(axis, 1);
    if shape.len() > 8 {
        return case.check_error(x.tensor.unsqueeze(argument), ErrorKind::Shape, "8");
    }
    case.check(|| x.tensor.unsqueeze(argument), || x.array.clone().reshaped(&shape))
}

fn broadcast_to(case: &mut Case, x: &Input) -> Outcome {
    let mut shape: Vec<usize> = x.shape.iter().map(|&size| if size == 1 { 3 } else { size }).collect();
    if shape.len() < 8 {
        shape.insert(0, case.note(|rng| rng.pick(&[0, 1, 2, 2])));
    }
    case.check(|| x.tensor.broadcast_to(&shape), || x.broadcast(&shape))
}

fn narrow(case: &mut Case, x: &Input) -> Outcome {
    let axis = case.note(|rng| rng.below(x.rank()));
    let len = case.note(|rng| rng.below(x.shape[axis] + 1));
    let start = case.note(|rng| rng.below(x.shape[axis] - len + 1));
    let argument = case.rng.axis(axis, x.rank());
    case.check(|| x.tensor.narrow(argument, start, len), || x.narrowed(axis, start, len))
}

/// What `s![]` makes, for a rank that is known only at run time.
pub type Slicing = SliceInfo<Vec<SliceInfoElem>, IxDyn, IxDyn>;

/// Any slicing of `shape`: steps of both signs, bounds from either end, indices and new axes.
pub fn random_slicing(shape: &[usize], rng: &mut Rng) -> Slicing {
    let mut parts = vec![];
    for &size in shape {
        let (start, end) = (rng.below(size / 2 + 1), size - rng.below(size / 2 + 1));
        let mut bound = |i: usize| {
            if i < size { rng.axis(i, size) } else { i as isize }
        };
        let (from, to) = (bound(start), bound(end));
        let step = rng.pick(&[1, 1, 1, -1, 2, -2, 3]);
        parts.push(match rng.below(6) {
            0 if start < size => SliceInfoElem::Index(from),
            1 | 2 => SliceInfoElem::Slice { start: 0, end: None, step },
            _ => SliceInfoElem::Slice { start: from, end: Some(to), step },
        });
    }
    if shape.len() < 6 && rng.one_in(4) {
        parts.insert(rng.below(shape.len() + 1), SliceInfoElem::NewAxis);
    }
    parts.try_into().expect("any slicing has a dynamic rank")
}

/// The offsets in a row-major array of `shape` that `slicing` selects. ndarray serves as the reference.
pub fn sliced_positions(shape: &[usize], slicing: &Slicing) -> Array<usize> {
    let all = ArrayD::from_shape_vec(shape, (0..shape.iter().product()).collect()).expect("a shape");
    let taken = all.slice(slicing);
    Array { dtype: wgtensor::DType::U32, shape: taken.shape().to_vec(), values: taken.iter().copied().collect() }
}

fn slice(case: &mut Case, x: &Input) -> Outcome {
    let slicing = random_slicing(&x.shape, &mut case.rng);
    case.note(|_| slicing.to_vec());
    let reference = || sliced_positions(&x.shape, &slicing).map(x.dtype, |position| x.values[position]);
    case.check(|| x.tensor.slice(slicing.clone()), reference)
}

fn flip(case: &mut Case, x: &Input) -> Outcome {
    let order = case.rng.permutation(x.rank());
    let argument: Vec<isize> = order.iter().map(|&axis| case.rng.axis(axis, x.rank())).collect();
    match case.note(|rng| (rng.below(3), &argument[..])) {
        (0, &[a, b, ..]) => case.check(|| x.tensor.flip([a, b]), || x.flipped(&order[..2])),
        (1, _) => case.check(|| x.tensor.flip(..), || x.flipped(&order)),
        _ => case.check(|| x.tensor.flip(argument[0]), || x.flipped(&order[..1])),
    }
}

fn split(case: &mut Case, x: &Input) -> Outcome {
    let axis = case.note(|rng| rng.below(x.rank()));
    let first = case.note(|rng| rng.below(x.shape[axis] + 1));
    let sizes = [first, 0, x.shape[axis] - first];
    let parts = x.tensor.split(case.rng.axis(axis, x.rank()), &sizes)?;
    assert_eq!(parts.len(), 3);
    for ((part, start), len) in parts.iter().zip([0, first, first]).zip(sizes) {
        case.check(|| Ok(part.clone()), || x.narrowed(axis, start, len))?;
    }
    Ok(())
}

fn views_launch_and_allocate_nothing(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Tensor::from_vec((0..120).collect::<Vec<i32>>(), [4, 5, 6], &device)?;
    device.synchronize()?;
    let before = device.stats();
    let view = x.contiguous()?.reshape([20, 6])?.transpose(0, 1)?.reshape([2, 3, 4, 5])?;
    let view = view.permute([3, 0, 1, 2])?.flip(0)?.narrow(1, 1, 1)?.squeeze(1)?.unsqueeze(0)?;
    let view = view.broadcast_to([2, 5, 3, 4])?.slice(s![.., 1, NewAxis, ..;2, -1])?;
    let view = view.split(0, &[1, 1])?.remove(1).eval()?;
    let after = device.stats();
    assert_eq!(after.launches, before.launches);
    assert!(after.bytes_in_use <= before.bytes_in_use);
    assert_eq!(view.to_vec::<i32>()?, [111, 113]);
    Ok(())
}

fn views_that_do_not_exist_are_refused() -> Outcome {
    use ErrorKind::{Index, InvalidArgument, Shape, Unsupported};
    let x = ones(&[2, 3], &Target::Cpu.open()?)?;
    refuses(x.reshape([4, 2]), Shape, "reshape", &["[2, 3]", "[4, 2]"]);
    refuses(x.reshape([4, INFER]), Shape, "reshape", &["[2, 3]", "4"]);
    refuses(x.reshape([INFER, INFER]), Shape, "reshape", &["INFER"]);
    refuses(x.reshape([0, INFER]), Shape, "reshape", &["[2, 3]"]);
    refuses(x.reshape([1, 1, 1, 1, 1, 1, 1, 2, 3]), Shape, "reshape", &["8"]);
    // The product of these sizes overflows to 6, which is the tensor's length.
    assert!(x.reshape([usize::MAX / 2 + 4, 2]).is_err());
    refuses(x.permute([0, 0]), Shape, "permute", &["[0, 0]"]);
    refuses(x.permute([0]), Shape, "permute", &["[0]"]);
    refuses(x.transpose(0, 7), Shape, "transpose", &["7"]);
    refuses(x.flip(-4), Shape, "flip", &["-4"]);
    refuses(x.unsqueeze(isize::MIN), Shape, "unsqueeze", &[&isize::MIN.to_string()]);
    refuses(x.squeeze(1), Shape, "squeeze", &["3"]);
    refuses(x.broadcast_to([2, 4]), Shape, "broadcast_to", &["[2, 3]", "[2, 4]"]);
    refuses(x.broadcast_to([3]), Shape, "broadcast_to", &["[2, 3]", "[3]"]);
    refuses(x.broadcast_to([1 << 30, 2, 3]), Unsupported, "broadcast_to", &["1073741824"]);
    refuses(x.narrow(1, 2, 5), Index, "narrow", &["2", "3"]);
    refuses(x.narrow(1, usize::MAX, 2), Index, "narrow", &[&usize::MAX.to_string()]);
    refuses(x.split(1, &[1, 1]), Shape, "split", &["[1, 1]", "3"]);
    refuses(x.split(1, &[usize::MAX, 4]), Shape, "split", &["3"]);
    refuses(x.slice(s![.., 7]), Index, "slice", &["7", "3"]);
    refuses(x.slice(s![-5.., ..]), Index, "slice", &["-5", "2"]);
    refuses(x.slice(s![.., .., ..]), Shape, "slice", &["3"]);
    let no_step = [SliceInfoElem::Slice { start: 0, end: None, step: 0 }; 2];
    let no_step = Slicing::try_from(no_step.to_vec())?;
    refuses(x.slice(no_step), InvalidArgument, "slice", &["step"]);
    Ok(())
}
