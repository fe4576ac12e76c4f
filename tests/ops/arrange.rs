//! Tests the ops that copy elements into a new arrangement: `concat`, `stack`, `repeat`, `pad`, `tril` and `triu`.

use test_support::{Outcome, Suite, Target, tests};
use wgtensor::{DType, ErrorKind, PadMode, Result, Tensor};

use crate::kit::*;

fn shapes_of_rank(ranks: std::ops::RangeInclusive<usize>) -> Vec<Vec<usize>> {
    any_shapes().into_iter().filter(|shape| ranks.contains(&shape.len())).collect()
}

pub fn register(suite: &mut Suite) {
    conform(suite, "concat", shapes_of_rank(1..=8), |case, shape| concat(case, shape));
    conform(suite, "stack", shapes_of_rank(0..=7), |case, shape| stack(case, shape));
    conform(suite, "repeat", any_shapes(), |case, shape| repeat(case, shape));
    conform(suite, "pad", shapes_of_rank(1..=8), |case, shape| pad(case, shape));
    conform(suite, "tril", shapes_of_rank(2..=8), |case, shape| triangle(case, shape, Tensor::tril, isize::le));
    conform(suite, "triu", shapes_of_rank(2..=8), |case, shape| triangle(case, shape, Tensor::triu, isize::ge));
    tests!(suite; arrangements_that_do_not_exist_are_refused);
}

/// The reference for `concat`.
fn joined(parts: &[Array], axis: usize) -> Array {
    let mut shape = parts[0].shape.clone();
    shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
    Array::from_fn(parts[0].dtype, &shape, |index| {
        let (mut index, mut part) = (index.to_vec(), 0);
        while index[axis] >= parts[part].shape[axis] {
            index[axis] -= parts[part].shape[axis];
            part += 1;
        }
        parts[part].at(&index)
    })
}

fn concat(case: &mut Case, shape: &[usize]) -> Outcome {
    let axis = case.note(|rng| rng.below(shape.len()));
    let (mut arrays, mut tensors, mut shape) = (vec![], vec![], shape.to_vec());
    for _ in 0..=case.rng.below(4) {
        let part = case.input(&shape, Values::Any)?;
        arrays.push(part.array);
        tensors.push(part.tensor);
        shape[axis] = case.rng.below(6);
    }
    let axis_arg = case.rng.axis(axis, shape.len());
    case.check(|| Tensor::concat(&tensors, axis_arg), || joined(&arrays, axis))
}

fn stack(case: &mut Case, shape: &[usize]) -> Outcome {
    let axis = case.note(|rng| rng.below(shape.len() + 1));
    let parts = (0..=case.rng.below(3)).map(|_| case.input(shape, Values::Any));
    let parts = parts.collect::<Outcome<Vec<Input>>>()?;
    let layer = [&shape[..axis], &[1], &shape[axis..]].concat();
    let layers: Vec<Array> = parts.iter().map(|part| part.array.clone().reshaped(&layer)).collect();
    let tensors: Vec<&Tensor> = parts.iter().map(|part| &part.tensor).collect();
    let axis_arg = case.rng.axis(axis, layer.len());
    case.check(|| Tensor::stack(&tensors, axis_arg), || joined(&layers, axis))
}

fn repeat(case: &mut Case, shape: &[usize]) -> Outcome {
    let x = case.input(shape, Values::Any)?;
    let given = (shape.len() + case.rng.below(3)).saturating_sub(1).min(8);
    let counts: Vec<usize> = case.note(|rng| (0..given).map(|_| rng.pick(&[1, 1, 1, 2, 2, 2, 2, 3, 0])).collect());
    let rank = given.max(shape.len());
    let widened = |sizes: &[usize]| [&vec![1; rank - sizes.len()], sizes].concat();
    let tile = widened(shape);
    let tiled: Vec<usize> = tile.iter().zip(widened(&counts)).map(|(size, count)| size * count).collect();
    let wrap = |index: &mut Vec<usize>| index.iter_mut().zip(&tile).for_each(|(i, size)| *i %= size);
    case.check(|| x.tensor.repeat(&counts), || x.rearranged(&tiled, wrap))
}

/// The reference's counterpart of `PadMode`.
#[derive(Clone, Copy, Debug)]
pub enum Border {
    Constant(Num),
    Reflect,
    Edge,
}

/// The reference for `pad`.
pub fn padded(x: &Array, widths: &[(usize, usize)], border: Border) -> Array {
    let shape: Vec<usize> = x.shape.iter().zip(widths).map(|(size, (before, after))| before + size + after).collect();
    let mut source = vec![0; x.rank()];
    Array::from_fn(x.dtype, &shape, |index| {
        for axis in 0..x.rank() {
            let (i, last) = (index[axis] as i64 - widths[axis].0 as i64, x.shape[axis] as i64 - 1);
            source[axis] = match border {
                Border::Constant(value) if i < 0 || i > last => return value,
                Border::Reflect if last > 0 => last - (i.rem_euclid(2 * last) - last).abs(),
                _ => i.clamp(0, last),
            } as usize;
        }
        x.at(&source)
    })
}

fn pad(case: &mut Case, shape: &[usize]) -> Outcome {
    let x = case.input(shape, Values::Any)?;
    let constant = Border::Constant(case.rng.pick(&edges(case.dtype)));
    let borders = if x.values.is_empty() { &[constant][..] } else { &[constant, Border::Reflect, Border::Edge] };
    let border = case.note(|rng| rng.pick(borders));
    let limit = if shape.len() > 3 { 2 } else { 5 };
    let widths: Vec<_> = case.note(|rng| shape.iter().map(|_| (rng.below(limit), rng.below(limit))).collect());
    let mode = || match border {
        Border::Constant(value) => PadMode::constant(value),
        Border::Reflect => PadMode::Reflect,
        Border::Edge => PadMode::Edge,
    };
    case.check(|| x.tensor.pad(&widths, mode()), || padded(&x, &widths, border))
}

/// Tests `tril` or `triu`. An element is kept if `keeps(column - row, diagonal)` holds.
fn triangle(
    case: &mut Case,
    shape: &[usize],
    op: fn(&Tensor, isize) -> Result<Tensor>,
    keeps: fn(&isize, &isize) -> bool,
) -> Outcome {
    let x = case.input(shape, Values::Any)?;
    let diagonal = case.note(|rng| rng.pick(&[0, 0, 1, -1, 2, -2, 14, 1 << 30, isize::MAX, isize::MIN]));
    let at = |index: &[usize]| {
        let (row, column) = (index[index.len() - 2] as isize, index[index.len() - 1] as isize);
        if keeps(&(column - row), &diagonal) { x.at(index) } else { Num::Int(0) }
    };
    case.check(|| op(&x.tensor, diagonal), || Array::from_fn(x.dtype, shape, at))
}

fn arrangements_that_do_not_exist_are_refused() -> Outcome {
    use ErrorKind::{DeviceMismatch, InvalidArgument, Shape, Unsupported};
    let device = Target::Cpu.open()?;
    let (x, wider) = (ones(&[2, 3], &device)?, ones(&[2, 4], &device)?);
    refuses(Tensor::concat(&[&x, &wider], 0), Shape, "concat", &["[2, 3]", "[2, 4]"]);
    refuses(Tensor::concat(&[&x, &x], 7), Shape, "concat", &["7"]);
    refuses(Tensor::concat(&[&x, &x.cast(DType::I8)?], 0), ErrorKind::DType, "concat", &["F32", "I8"]);
    refuses(Tensor::concat(&[&x, &ones(&[2, 3], &Target::CpuUntuned.open()?)?], 0), DeviceMismatch, "concat", &[]);
    refuses(Tensor::concat(&[] as &[Tensor], 0), InvalidArgument, "concat", &[]);
    refuses(Tensor::stack(&[&x, &wider], 0), Shape, "stack", &["[2, 3]", "[2, 4]"]);
    refuses(Tensor::stack(&[ones(&[1; 8], &device)?], 0), Shape, "stack", &["8"]);
    refuses(x.repeat([usize::MAX / 2 + 1, 1]), Unsupported, "repeat", &[]);
    refuses(x.repeat([1; 9]), Shape, "repeat", &["8"]);
    refuses(x.pad(&[(1, 1)], PadMode::Edge), Shape, "pad", &["[2, 3]"]);
    refuses(x.pad(&[(usize::MAX, 1), (0, 0)], PadMode::Edge), Unsupported, "pad", &[]);
    refuses(ones(&[0], &device)?.pad(&[(1, 0)], PadMode::Reflect), Shape, "pad", &["0"]);
    refuses(x.cast(DType::U8)?.pad(&[(1, 1); 2], PadMode::constant(-1)), ErrorKind::DType, "pad", &["-1", "U8"]);
    refuses(ones(&[3], &device)?.tril(0), Shape, "tril", &["[3]"]);
    Ok(())
}
