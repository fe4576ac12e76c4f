//! Tests `matmul` and `linear` against a naive reference with compensated sums.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::ndarray::s;
use wgtensor::{DType, ErrorKind, Tensor};

use crate::kit::*;

/// Sizes as `[m, k, n]`: on both sides of each tile size, empty, and thin enough for the GEMV kernels.
#[rustfmt::skip]
const PRODUCTS: [[usize; 3]; 26] = [
    [5, 7, 3], [1, 1, 1], [0, 3, 2], [2, 0, 3], [2, 3, 0],
    [4, 4, 4], [3, 17, 15], [16, 16, 16], [17, 15, 33], [31, 33, 17], [32, 32, 32], [33, 31, 65],
    [63, 65, 31], [64, 64, 64], [65, 63, 129], [128, 12, 132], [257, 5, 63], [6, 257, 255], [13, 1025, 9],
    [1, 64, 256], [1, 255, 257], [1, 4097, 5], [2, 256, 68], [1023, 33, 1], [1025, 1, 17], [7, 4096, 8],
];

fn matmul_sizes() -> Vec<[Vec<usize>; 2]> {
    let mut sizes = Vec::from(PRODUCTS.map(|[m, k, n]| [vec![m, k], vec![k, n]]));
    sizes.extend([
        [vec![9], vec![9]],
        [vec![9], vec![2, 9, 5]],
        [vec![2, 5, 9], vec![9]],
        [vec![3, 17, 20], vec![3, 20, 33]],
        [vec![3, 17, 20], vec![20, 12]],
        [vec![17, 20], vec![3, 20, 12]],
        [vec![2, 1, 5, 6], vec![3, 6, 7]],
        [vec![4, 1, 40], vec![4, 40, 36]],
        [vec![0, 5, 6], vec![6, 7]],
        [vec![300, 2, 3], vec![300, 3, 2]],
        [vec![2, 1, 2, 1, 2, 1, 3, 4], vec![1, 2, 1, 2, 1, 2, 4, 3]],
    ]);
    sizes
}

/// The input's shape, and the number of outputs.
fn linear_sizes() -> Vec<(Vec<usize>, usize)> {
    let mut sizes = Vec::from(PRODUCTS.map(|[m, k, n]| (vec![m, k], n)));
    sizes.extend([(vec![9], 5), (vec![2, 7, 24], 40), (vec![2, 3, 1, 8], 3)]);
    sizes
}

pub fn register(suite: &mut Suite) {
    conform(suite, "matmul", matmul_sizes(), |case, [a, b]| {
        let (a, b) = (case.input(a, Values::SPIKED)?, case.input(b, Values::SPIKED)?);
        case.check(|| a.tensor.matmul(&b.tensor), || product(&a, &b).map(a.dtype, |sum| sum.want(a.dtype)))
    });
    conform(suite, "linear", linear_sizes(), |case, (shape, outputs)| linear(case, shape, *outputs, case.dtype));
    let halves = &[DType::F16, DType::BF16];
    conform_in(suite, "linear", "takes_half_weights_for_f32", halves, linear_sizes(), |case, (shape, outputs)| {
        linear(case, shape, *outputs, DType::F32)
    });
    tests_on!(suite, Target::ALL;
        a_weight_used_often_and_then_written_gives_the_new_product,
        an_empty_inner_axis_gives_zeros_in_f64_too,
    );
    tests!(suite; factors_that_do_not_fit_are_named);
}

/// The reference for `matmul`, with NumPy's rules for vectors and batches. It returns sums, so that a bias can still be
/// added.
pub fn product(a: &Array, b: &Array) -> Array<Sum> {
    let rows = if a.rank() == 1 { a.clone().reshaped(&[1, a.shape[0]]) } else { a.clone() };
    let columns = if b.rank() == 1 { b.clone().reshaped(&[b.shape[0], 1]) } else { b.clone() };
    let (a_batch, &[m, k]) = rows.shape.split_last_chunk().expect("a matrix");
    let (b_batch, &[_, n]) = columns.shape.split_last_chunk().expect("a matrix");
    let batch = common_shape(&[a_batch, b_batch]);
    let mut values = vec![];
    for_each_index(&batch, &mut |index| {
        let corner = [index, &[0, 0]].concat();
        let a = &rows.values[rows.position(&corner)..];
        let b = &columns.values[columns.position(&corner)..];
        for_each_index(&[m, n], &mut |at| {
            let mut sum = Sum::default();
            (0..k).for_each(|i| sum.add_product(a[at[0] * k + i], b[i * n + at[1]]));
            values.push(sum);
        });
    });
    let kept = [(a.rank() > 1).then_some(m), (b.rank() > 1).then_some(n)];
    Array { dtype: a.dtype, shape: batch.into_iter().chain(kept.into_iter().flatten()).collect(), values }
}

/// Checks `linear` with a weight of the case's dtype, and an input of `dtype`.
fn linear(case: &mut Case, shape: &[usize], outputs: usize, dtype: DType) -> Outcome {
    let weight = case.input(&[outputs, shape[shape.len() - 1]], Values::SPIKED)?;
    let x = case.input_of(dtype, shape, Values::SPIKED)?;
    let bias_dtype = case.rng.pick(&[dtype, case.dtype]);
    let bias = case.sometimes(|case| case.input_of(bias_dtype, &[outputs], Values::FINITE))?;
    let reference = || {
        let sums = product(&x, &weight.permuted(&[1, 0]));
        Array::from_fn(dtype, &sums.shape, |index| {
            let mut sum = sums.at(index);
            bias.iter().for_each(|bias| sum.add(bias.at(index)));
            sum.want(dtype)
        })
    };
    case.check(|| x.tensor.linear(&weight.tensor, bias.as_ref().map(|bias| &bias.tensor)), reference)
}

fn a_weight_used_often_and_then_written_gives_the_new_product(target: Target) -> Outcome {
    let device = target.open()?;
    let (x, mut weight) = (ones(&[64, 128], &device)?, ones(&[128, 128], &device)?);
    weight.assign(s![0, ..], &Tensor::full([128], 2, DType::F32, &device)?)?;
    let corner = |y: Tensor| y.slice(s![-1, ..2]);
    // The CPU caches a packed copy of a weight from its second use. Another view of the weight must not get that copy,
    // and a write must invalidate it.
    for _ in 0..3 {
        assert_values(&corner(x.linear(&weight, None)?)?, &[256.0, 128.0], 0.0)?;
    }
    assert_values(&corner(x.matmul(&weight)?)?, &[129.0, 129.0], 0.0)?;
    assert_values(&corner(x.linear(&weight.narrow(0, 1, 127)?, None)?)?, &[128.0, 128.0], 0.0)?;
    weight.assign(s![1, ..], &Tensor::full([128], 3, DType::F32, &device)?)?;
    assert_values(&corner(x.linear(&weight, None)?)?, &[256.0, 384.0], 0.0)
}

fn factors_that_do_not_fit_are_named() -> Outcome {
    use ErrorKind::{DeviceMismatch, Shape, Unsupported};
    let device = Target::Cpu.open()?;
    let of = |shape: &[usize]| ones(shape, &device);
    let x = of(&[2, 3])?;
    refuses(x.matmul(&of(&[4, 5])?), Shape, "matmul", &["[2, 3]", "[4, 5]"]);
    refuses(x.matmul(&of(&[])?), Shape, "matmul", &["[]"]);
    refuses(of(&[4, 2, 3])?.matmul(&of(&[5, 3, 2])?), Shape, "matmul", &["[4, 2, 3]", "[5, 3, 2]"]);
    refuses(x.matmul(&of(&[3, 2])?.cast(DType::F64)?), ErrorKind::DType, "matmul", &["F32", "F64"]);
    refuses(x.matmul(&ones(&[3, 2], &Target::CpuUntuned.open()?)?), DeviceMismatch, "matmul", &[]);
    refuses(of(&[1 << 16, 1])?.matmul(&of(&[1, 1 << 16])?), Unsupported, "matmul", &["65536"]);
    refuses(x.linear(&of(&[3, 5])?, None), Shape, "linear", &["[2, 3]", "[3, 5]"]);
    refuses(x.linear(&of(&[5, 3])?, Some(&of(&[4])?)), Shape, "linear", &["[4]", "5"]);
    refuses(x.cast(DType::F16)?.linear(&of(&[5, 3])?, None), ErrorKind::DType, "linear", &["F16", "F32"]);
    Ok(())
}

/// Sizes that are multiples of 4 select vec4 loads, and a vec4 of F64 is larger than the buffer of an empty tensor.
fn an_empty_inner_axis_gives_zeros_in_f64_too(target: Target) -> Outcome {
    let device = target.open()?;
    let empty = |shape: &[usize]| Tensor::zeros(shape, DType::F64, &device);
    assert_values(&empty(&[8, 0])?.matmul(&empty(&[0, 8])?)?, &[0.0; 64], 0.0)?;
    assert_values(&empty(&[1, 0])?.matmul(&empty(&[0])?)?, &[0.0], 0.0)
}
