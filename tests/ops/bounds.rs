//! Tests the tolerances that grow with the number of terms, on worst-case data whose rounding errors add up.
//!
//! The other tests draw terms of mixed sign, whose errors mostly cancel, and allow only the constant part of each
//! tolerance.

use test_support::{Outcome, Suite, Target, is_full_run, tests, tests_on};
use wgtensor::{Attention, Conv, DType, Device, Pool, Resize, Result, Tensor};

use crate::kit::*;
use crate::{attention, conv, matmul, norm, reduce};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        products_keep_their_bound,
        convolutions_keep_their_bound,
        attention_keeps_its_bound,
        sums_along_an_axis_keep_their_bounds,
    );
    tests!(suite; a_tolerance_grows_with_the_number_of_terms);
}

/// The number of different sequences that [`worst_case_rows`] makes.
const KINDS: usize = 5;

/// A `[KINDS, len]` array whose rows are hard to sum: equal terms, positive terms, 1 followed by tiny terms, the same
/// ending in -1, and terms of many magnitudes.
fn worst_case_rows(dtype: DType, len: usize) -> Array {
    let mut rng = Rng::seeded("hostile rows");
    // This is just under half an ulp of 1, so adding it to 1 changes nothing.
    let lost = 0.49 * if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    Array::from_fn(dtype, &[KINDS, len], |index| {
        let term = match (index[0], index[1]) {
            (0, _) => 0.1,
            (1, _) => rng.between(0.5, 1.0),
            (2 | 3, 0) => 1.0,
            (3, at) if at == len - 1 => -1.0,
            (2 | 3, _) => lost,
            _ => rng.pick(&[-1.0, 1.0]) * rng.between(-20.0, 10.0).exp2(),
        };
        dtype.fit(Num::Float(term))
    })
}

fn filled(dtype: DType, shape: &[usize], value: f64) -> Array {
    Array::from_fn(dtype, shape, |_| dtype.fit(Num::Float(value)))
}

fn mapped(x: &Array, change: fn(f64) -> f64) -> Array {
    x.map(x.dtype, |value| x.dtype.fit(Num::Float(change(value.float()))))
}

/// Asserts that `result` is within the documented tolerance of `op` for a sum of this many terms.
fn assert_within_bound(op: &str, terms: usize, result: Result<Tensor>, expected: &Expected) -> Outcome {
    assert_within(
        &format!("{op} of {terms} {:?} terms", expected.dtype),
        &result?,
        expected,
        Contract::of(op).bound(terms),
    )
}

fn a_tolerance_grows_with_the_number_of_terms() -> Outcome {
    let bounds = |op: &str| [0, 100, 10_000].map(|terms| Contract::of(op).bound(terms));
    assert_eq!(bounds("matmul"), [8.0, 108.0, 10_008.0]);
    assert_eq!(bounds("sum"), [16.0, 116.0, 528.0]);
    assert_eq!(bounds("exp"), [4.0; 3]);
    assert_eq!(bounds("add"), [0.0; 3]);
    Ok(())
}

/// The sizes reach the kernels for few rows and for tiles, and the longest sum that cuBLAS is given.
fn products_keep_their_bound(target: Target) -> Outcome {
    let device = target.open()?;
    let mut sizes = vec![(DType::F32, [40, 2048, 36]), (DType::F32, [5, 16_384, 1]), (DType::F64, [5, 2048, 5])];
    if is_full_run() {
        sizes.extend([(DType::F32, [40, 65_536, 36]), (DType::F32, [5, 33, 5]), (DType::BF16, [40, 20_000, 36])]);
    }
    for (dtype, [rows, inner, columns]) in sizes {
        let a = worst_case_rows(dtype, inner).rearranged(&[rows, inner], |index| index[0] %= KINDS);
        let b = filled(dtype, &[inner, columns], 1.0);
        let expected = matmul::product(&a, &b).map(dtype, |sum| sum.want(dtype));
        let (a, b, weight) = (a.upload(&device)?, b.upload(&device)?, b.permuted(&[1, 0]).upload(&device)?);
        assert_within_bound("matmul", inner, a.matmul(&b), &expected)?;
        assert_within_bound("einsum", inner, Tensor::einsum("ik,kj->ij", &[&a, &b]), &expected)?;
        assert_within_bound("linear", inner, a.linear(&weight, None), &expected)?;
    }
    Ok(())
}

/// Each image has one kind of terms along its channels.
fn convolutions_keep_their_bound(target: Target) -> Outcome {
    let (device, channels) = (target.open()?, 128);
    let x =
        worst_case_rows(DType::F32, channels).reshaped(&[KINDS, channels, 1, 1]).broadcast(&[KINDS, channels, 8, 8]);
    for (op, filters, transposed) in [("conv2d", 16, false), ("conv2d", 2, false), ("conv_transpose2d", 16, true)] {
        let sizes = if transposed { [channels, filters, 3, 3] } else { [filters, channels, 3, 3] };
        let weight = filled(DType::F32, &sizes, 1.0);
        let expected = conv::reference(&x, &weight, None, conv::SAME, transposed);
        let convolve = if transposed { Tensor::conv_transpose2d } else { Tensor::conv2d };
        let result = convolve(&x.upload(&device)?, &weight.upload(&device)?, None, Conv::default().padding(1));
        assert_within_bound(op, 9 * channels, result, &expected)?;
    }
    Ok(())
}

/// Each head has one of the worst-case rows as its values. Equal scores make the weighted sum of values the hard one,
/// and scores that are the row's logarithms make the softmax's denominator hard too.
fn attention_keeps_its_bound(target: Target) -> Outcome {
    let (device, keys) = (target.open()?, 2048);
    let rows = worst_case_rows(DType::F32, keys);
    let v = rows.clone().reshaped(&[1, KINDS, keys, 1]);
    let hard = mapped(&v, |term| term.abs().ln());
    for (queries, k) in [(1, &hard), (20, &hard), (20, &filled(DType::F32, &v.shape, 0.0))] {
        let q = filled(DType::F32, &[1, KINDS, queries, 1], 1.0);
        let result = q.upload(&device)?.attention(&k.upload(&device)?, &v.upload(&device)?, Attention::default());
        assert_within_bound("attention", keys + 1, result, &attention::reference([&q, k, &v], None, false, None))?;
    }
    Ok(())
}

fn sums_along_an_axis_keep_their_bounds(target: Target) -> Outcome {
    let device = target.open()?;
    if !is_full_run() {
        return check_row_sums(&device, &worst_case_rows(DType::F32, 4096), false);
    }
    for (dtype, len) in
        [DType::F32, DType::F64].into_iter().flat_map(|dtype| [128, 4096, 65_536].map(|len| (dtype, len)))
    {
        let rows = worst_case_rows(dtype, len).rearranged(&[4 * KINDS, len], |index| index[0] %= KINDS);
        [false, true].into_iter().try_for_each(|is_column_major| check_row_sums(&device, &rows, is_column_major))?;
    }
    Ok(())
}

/// Checks every op that sums along a row. A column-major input reaches different kernels.
fn check_row_sums(device: &Device, rows: &Array, is_column_major: bool) -> Outcome {
    let (dtype, count, len) = (rows.dtype, rows.shape[0], rows.shape[1]);
    let place = |x: &Array| match is_column_major {
        true => x.permuted(&[1, 0]).upload(device)?.transpose(0, 1),
        false => x.upload(device),
    };
    let each =
        |x: &Array, lane: &dyn Fn(&[Num]) -> Want| x.map_lanes(1, dtype, 1, |row| vec![lane(row)]).reshaped(&[count]);
    let x = place(rows)?;
    let (sums, means) = (each(rows, &|row| reduce::sum(row, dtype)), each(rows, &|row| reduce::mean(row, dtype)));
    assert_within_bound("sum", len, x.sum(1), &sums)?;
    assert_within_bound("cumsum", len, x.cumsum(1)?.narrow(1, len - 1, 1)?.squeeze(1), &sums)?;
    let (zeros, indices) =
        (Tensor::zeros([count, 1], dtype, device)?, Tensor::zeros([count, len], DType::I32, device)?);
    assert_within_bound("scatter_add", len + 1, zeros.scatter_add(1, &indices, &x)?.squeeze(1), &sums)?;
    assert_within_bound("mean", len, x.mean(1), &means)?;
    let image = x.unsqueeze(1)?.unsqueeze(0)?;
    assert_within_bound("avg_pool2d", len, image.avg_pool2d(Pool::new([1, len]))?.reshape([count]), &means)?;
    // The filter's weights sum to 1, so shrinking the row of equal values to one pixel must give their mean.
    let shrunk = image.narrow(1, 0, 1)?.resize([1, 1], Resize::bilinear().antialias(true))?;
    assert_within_bound("resize", len, shrunk.reshape([1]), &means.narrowed(0, 0, 1))?;
    assert_within_bound("var", len, x.var(1, 0), &each(rows, &|row| reduce::variance(row, 0)))?;

    let (one, eps) = (Tensor::ones([len], dtype, device)?, 1e-12);
    let standardised = norm::standardised(rows, eps);
    assert_within_bound("layer_norm", len, x.layer_norm(&one, None, eps), &standardised)?;
    let (weight, bias) = (one.narrow(0, 0, 1)?, Tensor::zeros([1], dtype, device)?);
    assert_within_bound(
        "group_norm",
        len,
        x.unsqueeze(1)?.group_norm(1, &weight, &bias, eps)?.squeeze(1),
        &standardised,
    )?;
    let roots = mapped(rows, |term| term.abs().sqrt());
    assert_within_bound("rms_norm", len, place(&roots)?.rms_norm(&one, eps), &norm::over_rms(&roots, eps))?;

    let logits = mapped(rows, |term| term.abs().ln());
    let x = place(&logits)?;
    assert_within_bound("softmax", len, x.softmax(1), &norm::over_exponentials(&logits, 1, norm::share))?;
    assert_within_bound("log_softmax", len, x.log_softmax(1), &norm::over_exponentials(&logits, 1, norm::log_share))?;
    assert_within_bound("logsumexp", len, x.logsumexp(1), &each(&logits, &|row| reduce::logsumexp(row, dtype)))
}
