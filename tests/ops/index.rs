//! Tests `index_select`, `gather`, `scatter` and `scatter_add`, and how an out-of-range index is reported.

use std::sync::Barrier;

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{DType, Device, ErrorKind, Result, Tensor};

use crate::kit::*;

const INDEX_DTYPES: [DType; 3] = [DType::I32, DType::U32, DType::I64];

/// The shape of the indexed tensor, the axis, and the shape of the indices.
type Size = (Vec<usize>, usize, Vec<usize>);

fn select_sizes() -> Vec<Size> {
    let mut sizes = vec![
        (vec![5, 7, 3], 1, vec![9]),
        (vec![1], 0, vec![1]),
        (vec![4, 3], 0, vec![0]),
        (vec![4, 0], 0, vec![3]),
        (vec![0, 3], 0, vec![0]),
        (vec![4, 3], 1, vec![]),
        (vec![50, 12], 0, vec![3, 7]),
        (vec![3, 40], 1, vec![2, 1, 5]),
        (vec![2, 1, 3, 2, 2, 1, 2, 3], 2, vec![4]),
    ];
    let row_or_count = |n| {
        if n % 3 == 0 { (vec![300], 0, vec![n]) } else { (vec![4, n], 0, vec![3]) }
    };
    sizes.extend(TILE_EDGES.map(row_or_count));
    sizes
}

fn gather_sizes() -> Vec<Size> {
    let mut sizes = vec![
        (vec![5, 7, 3], 1, vec![5, 9, 3]),
        (vec![1], 0, vec![1]),
        (vec![4, 3], 0, vec![0, 3]),
        (vec![4, 0], 0, vec![3, 0]),
        (vec![5, 6, 7], 2, vec![3, 4, 9]),
        (vec![5, 6], 0, vec![2, 1]),
        (vec![2], 0, vec![5000]),
        (vec![5000], 0, vec![70]),
        (vec![2, 1, 3, 2, 2, 1, 2, 3], 2, vec![2, 1, 4, 2, 2, 1, 2, 3]),
    ];
    let along_or_across = |n| {
        if n % 3 == 0 { (vec![2, 90], 1, vec![2, n]) } else { (vec![3, n], 0, vec![2, n]) }
    };
    sizes.extend(TILE_EDGES.map(along_or_across));
    sizes
}

pub fn register(suite: &mut Suite) {
    conform(suite, "index_select", select_sizes(), index_select);
    conform(suite, "gather", gather_sizes(), gather);
    conform(suite, "scatter", gather_sizes(), scatter);
    conform(suite, "scatter_add", gather_sizes(), scatter_add);
    tests_on!(suite, Target::ALL;
        an_index_out_of_range_fails_the_reads_that_depend_on_it,
        one_threads_bad_index_never_fails_anothers_read,
    );
    tests!(suite; indices_that_do_not_fit_are_named);
}

/// Makes the indexed tensor, its indices, and the axis argument, which may be negative.
fn inputs(case: &mut Case, (shape, axis, indices): &Size, values: Values) -> Outcome<(Input, Input, isize)> {
    let x = case.input(shape, values)?;
    let dtype = case.rng.pick(&INDEX_DTYPES);
    let indices = case.input_of(dtype, indices, Values::Indices(shape[*axis]))?;
    Ok((x, indices, case.rng.axis(*axis, shape.len())))
}

fn resolve(index: Num, size: usize) -> usize {
    index.int().rem_euclid(size as i64) as usize
}

fn index_select(case: &mut Case, size: &Size) -> Outcome {
    let (x, indices, axis_arg) = inputs(case, size, Values::Any)?;
    let (axis, rank) = (size.1, indices.rank());
    let shape = [&x.shape[..axis], &indices.shape, &x.shape[axis + 1..]].concat();
    let redirect = |index: &mut Vec<usize>| {
        let chosen = resolve(indices.at(&index[axis..axis + rank]), x.shape[axis]);
        index.splice(axis..axis + rank, [chosen]);
    };
    case.check(|| x.tensor.index_select(axis_arg, &indices.tensor), || x.rearranged(&shape, redirect))
}

fn gather(case: &mut Case, size: &Size) -> Outcome {
    let (x, indices, axis_arg) = inputs(case, size, Values::Any)?;
    let redirect = |index: &mut Vec<usize>| index[size.1] = resolve(indices.at(index), x.shape[size.1]);
    case.check(|| x.tensor.gather(axis_arg, &indices.tensor), || x.rearranged(&indices.shape, redirect))
}

/// Makes the source of a scatter, which may be larger than the indices.
fn source(case: &mut Case, indices: &Array, values: Values) -> Outcome<Input> {
    let mut shape = indices.shape.clone();
    shape[case.rng.below(indices.rank())] += case.rng.below(2);
    case.input(&shape, values)
}

/// Calls `write` with the offset in `x` and the value of each element that a scatter writes, in order.
fn for_each_write(x: &Array, axis: usize, indices: &Array, source: &Array, mut write: impl FnMut(usize, Num)) {
    for_each_index(&indices.shape, &mut |index| {
        let mut place = index.to_vec();
        place[axis] = resolve(indices.at(index), x.shape[axis]);
        write(x.position(&place), source.at(index));
    });
}

fn scatter(case: &mut Case, size: &Size) -> Outcome {
    let (x, indices, axis_arg) = inputs(case, size, Values::Any)?;
    let source = source(case, &indices, Values::Any)?;
    let mut expected = x.array.clone();
    for_each_write(&x, size.1, &indices, &source, |place, value| expected.values[place] = value);
    case.check(|| x.tensor.scatter(axis_arg, &indices.tensor, &source.tensor), || expected.clone())?;
    case.check(|| Ok(x.tensor.clone()), || x.array.clone())
}

fn scatter_add(case: &mut Case, size: &Size) -> Outcome {
    let (x, indices, axis_arg) = inputs(case, size, Values::SPIKED)?;
    let source = source(case, &indices, Values::SPIKED)?;
    let mut sums = x.map(x.dtype, |_| Sum::default());
    sums.values.iter_mut().zip(&x.values).for_each(|(sum, &start)| sum.add(start));
    for_each_write(&x, size.1, &indices, &source, |place, value| sums.values[place].add(value));
    case.check(
        || x.tensor.scatter_add(axis_arg, &indices.tensor, &source.tensor),
        || sums.map(x.dtype, |sum| sum.want(x.dtype)),
    )
}

/// Computes these indices on the device, so that the host cannot check their range and the kernel has to.
fn computed(indices: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
    vector(indices, device)?.neg()?.eval()?.neg()?.cast(dtype)?.eval()
}

fn an_index_out_of_range_fails_the_reads_that_depend_on_it(target: Target) -> Outcome {
    type Indexed = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let ops: [(&str, Indexed); 4] = [
        ("index_select", |x, indices| x.index_select(0, indices)),
        ("gather", |x, indices| x.gather(0, indices)),
        ("scatter", |x, indices| x.scatter(0, indices, x)),
        ("scatter_add", |x, indices| x.scatter_add(0, indices, x)),
    ];
    let bad = [
        (DType::I32, 3),
        (DType::I32, -4),
        (DType::I32, i32::MIN.into()),
        (DType::U32, u32::MAX.into()),
        (DType::I64, 1 << 32),
        (DType::I64, -(1 << 32) - 1),
        (DType::I64, i64::MIN),
    ];
    let device = target.open()?;
    let x = vector(&[5.0_f32, 6.0, 7.0], &device)?;
    for (name, op) in ops {
        for (dtype, index) in bad {
            let from_host = Array { dtype, shape: vec![2], values: vec![Num::Int(1), Num::Int(index)] };
            refuses(op(&x, &from_host.upload(&device)?), ErrorKind::Index, name, &[&index.to_string(), "3"]);

            let result = op(&x, &computed(&[1, index], dtype, &device)?);
            assert_values(&x.add(1)?, &[6.0, 7.0, 8.0], 0.0)?;
            let Ok(result) = result else {
                refuses(result, ErrorKind::Index, name, &["3"]);
                continue;
            };
            let derived = result.flip(0).and_then(|y| y.exp()?.sum(0)?.to_vec::<f32>());
            refuses(derived, ErrorKind::Index, name, &["3"]);
            refuses(result.to_vec::<f32>(), ErrorKind::Index, name, &["3"]);
        }
    }
    let nothing = ones(&[0], &device)?.index_select(0, &computed(&[0], DType::I32, &device)?);
    refuses(nothing.and_then(|y| y.to_vec::<f32>()), ErrorKind::Index, "index_select", &["0"]);
    Ok(())
}

fn one_threads_bad_index_never_fails_anothers_read(target: Target) -> Outcome {
    let device = target.open()?;
    let (table, start) = (vector(&[5_i32, 6, 7], &device)?, Barrier::new(2));
    let look_up = |index| {
        start.wait();
        let once = |_| table.index_select(0, &computed(&[index], DType::I32, &device)?)?.to_vec::<i32>();
        (0..200).map(once).map(|read| read.map_err(|error| error.kind())).collect::<Vec<_>>()
    };
    let (good, bad) = std::thread::scope(|scope| {
        let bad = scope.spawn(|| look_up(3));
        (look_up(2), bad.join().expect("the other thread ends"))
    });
    assert_eq!(good, vec![Ok(vec![7]); 200]);
    assert_eq!(bad, vec![Err(ErrorKind::Index); 200]);
    Ok(())
}

fn indices_that_do_not_fit_are_named() -> Outcome {
    use ErrorKind::{DeviceMismatch, Shape};
    let device = Target::Cpu.open()?;
    let x = ones(&[2, 3], &device)?;
    let indices = |shape: &[usize]| Tensor::zeros(shape, DType::I32, &device);
    refuses(
        x.index_select(0, &Tensor::full([1], u32::MAX, DType::U32, &device)?),
        ErrorKind::Index,
        "index_select",
        &["4294967295"],
    );
    refuses(x.index_select(0, &ones(&[1], &device)?), ErrorKind::DType, "index_select", &["F32"]);
    refuses(x.index_select(7, &indices(&[1])?), Shape, "index_select", &["7"]);
    refuses(x.index_select(0, &indices(&[1; 8])?), Shape, "index_select", &["8"]);
    let elsewhere = vector(&[0_u32], &Target::CpuUntuned.open()?)?;
    refuses(x.index_select(0, &elsewhere), DeviceMismatch, "index_select", &[]);
    refuses(x.gather(0, &indices(&[4])?), Shape, "gather", &["[2, 3]", "[4]"]);
    refuses(x.gather(0, &indices(&[2, 4])?), Shape, "gather", &["[2, 3]", "[2, 4]"]);
    refuses(x.scatter(0, &indices(&[5, 3])?, &x), Shape, "scatter", &["[5, 3]", "[2, 3]"]);
    let integers = indices(&[2, 3])?;
    refuses(x.scatter_add(0, &integers, &integers), ErrorKind::DType, "scatter_add", &["F32", "I32"]);
    Ok(())
}
