//! The patterns that the rewrites match, each in a random spelling, and often with operands that the fused op declines.

use std::f64::consts::SQRT_2;

use wgtensor::DType::{Bool, F16, F32, I8, U8};

use super::generator::Generator;
use crate::rewrites::activations::SLOPE;
use crate::rewrites::attention::LOWEST;
use crate::rewrites::net::{Array, Value};
use crate::rewrites::quantized::{scale, sums};

type Pattern = for<'a> fn(&Generator<'a>) -> Value<'a>;

pub const PATTERNS: [(&str, Pattern); 9] = [
    ("activation", activation),
    ("attention", attention),
    ("attention", attention),
    ("constants", constants),
    ("convolution", convolution),
    ("integer product", integer_product),
    ("norm", norm),
    ("product", product),
    ("repeats", repeats),
];

/// The square of this overflows F32, but a sum of a few small multiples of it does not.
const HUGE: f64 = 1e31;

fn constants<'a>(g: &Generator<'a>) -> Value<'a> {
    let x = g.operand(&g.shape, HUGE);
    g.perhaps_in_branch(|| {
        let [a, b, c] = [0; 3].map(|_| g.weight(&[g.width()]));
        g.disturb(x * g.disturb(a - b)) + c
    })
}

fn repeats<'a>(g: &Generator<'a>) -> Value<'a> {
    let x = g.operand(&g.shape, HUGE);
    g.perhaps_in_branch(|| g.rearranged(x) + g.rearranged(x) * g.rearranged(g.weight(&[g.width()])))
}

fn activation<'a>(g: &Generator<'a>) -> Value<'a> {
    let x = g.operand(&g.shape, HUGE);
    g.perhaps_in_branch(|| activate(g, x))
}

fn activate<'a>(g: &Generator<'a>, x: Value<'a>) -> Value<'a> {
    let d = |x| g.disturb(x);
    let curve = match g.below(4) {
        0 => return x.op("Relu"),
        1 => return d(x) * d(x.op("Sigmoid")),
        2 => d(x / SQRT_2).op("Erf"),
        _ => d(d(x + d(d(x.pow(3.0)) * 0.044715)) * SLOPE).op("Tanh"),
    };
    let gate = d(d(curve) + 1.0);
    if g.one_in(2) { d(x * 0.5) * gate } else { d(gate * x) * 0.5 }
}

fn norm<'a>(g: &Generator<'a>) -> Value<'a> {
    let (given, d, rank) = (g.operand(&g.shape, HUGE), |x| g.disturb(x), g.shape.len() as i64);
    let axes = g.pick(&[&[-1][..], &[-1], &[rank - 1], &[-2, -1], &[0]]).to_vec();
    g.perhaps_in_branch(|| {
        let inner = g.pick(&[F32, given.dtype()]);
        let mut x = d(given.cast(inner));
        if g.one_in(2) {
            x = d(x - d(x.mean(&axes)));
        }
        let square = if g.one_in(2) { x.pow(2.0) } else { x * x };
        let spread = d(d(d(square).mean(&axes)) + 0.25);
        let normal = match g.below(4) {
            0 => x / d(spread.op("Sqrt")),
            1 => x * d(1.0 / d(spread.op("Sqrt"))),
            2 => d(d(spread.op("Sqrt")).op("Reciprocal")) * x,
            _ => x * d(spread.pow(-0.5)),
        };
        let mut y = d(normal).cast(given.dtype());
        if !g.one_in(4) {
            y = d(y) * g.weight(&addend_shape(g, &g.shape));
        }
        if g.one_in(2) { d(y) + g.weight(&addend_shape(g, &g.shape)) } else { y }
    })
}

/// A shape that broadcasts with `shape`. Mostly it is that of a bias along the last axis.
fn addend_shape(g: &Generator, shape: &[usize]) -> Vec<usize> {
    let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    match g.below(9) {
        0 => vec![rows, 1],
        1 => vec![1; shape.len() + 1],
        2 => [&[2], shape].concat(),
        3 => vec![1, columns],
        4 if columns == 1 => vec![3],
        _ => vec![columns],
    }
}

/// Some of a bias, an activation and a residual, in either order of the last two.
fn epilogue<'a>(g: &Generator<'a>, mut y: Value<'a>, bias_shape: &[usize]) -> Value<'a> {
    let add = |y: Value<'a>, other: Value<'a>| if g.one_in(2) { g.disturb(y) + other } else { other + g.disturb(y) };
    if g.one_in(2) {
        y = add(y, g.weight(bias_shape));
    }
    let activates_last = g.one_in(3);
    if !activates_last && g.one_in(2) {
        y = activate(g, g.disturb(y));
    }
    if g.one_in(2) {
        let shape = y.array().shape().to_vec();
        // The residual is never huge, since it could then cancel a huge product.
        let residual = g.given(g.noise(&if g.one_in(3) { addend_shape(g, &shape) } else { shape }), y.dtype());
        y = add(y, residual);
    }
    if activates_last { activate(g, g.disturb(y)) } else { y }
}

fn product<'a>(g: &Generator<'a>) -> Value<'a> {
    let (x, columns) = (g.operand(&g.shape, HUGE), g.pick(&[g.width(), g.width(), 1, 5]));
    let shape = [&g.shape[..g.shape.len() - 1], &[columns]].concat();
    let y = if g.one_in(2) {
        x.matmul(g.weight(&[g.width(), columns]))
    } else {
        let (rows, alpha) = (x.reshape(&[-1, g.width() as i64]), g.pick(&[1.0, 1.0, 0.5]));
        let bias_shape = g.pick(&[vec![columns], vec![1], vec![rows.array().shape()[0], columns]]);
        let y = g.disturb(rows.gemm(g.weight(&[columns, g.width()]), g.weight(&bias_shape), alpha));
        y.reshape(&shape.iter().map(|&size| size as i64).collect::<Vec<_>>())
    };
    epilogue(g, y, &addend_shape(g, &shape))
}

fn convolution<'a>(g: &Generator<'a>) -> Value<'a> {
    let (channels, filters) = (1 + g.below(2), g.pick(&[1, 3]));
    let taps = g.net.constant(g.noise(&[filters, channels, 3, 3]) / 4.0, g.net.dtype);
    let bias = g.one_in(2).then(|| g.weight(&[filters]));
    let mut y = g.operand(&[1 + g.below(2), channels, 3, 3], HUGE).conv(g.disturb(taps), bias);
    if g.one_in(2) {
        let variance = g.net.constant(g.noise(&[filters]).mapv(f64::abs) + 1.0, g.net.dtype);
        let [scale, shift, mean] = [0; 3].map(|_| g.weight(&[filters]));
        y = g.disturb(y).batch_norm([scale, shift, mean, variance], 0.1);
    }
    epilogue(g, y, &g.pick(&[vec![filters, 1, 1], vec![1, filters, 1, 1], vec![3]]))
}

fn integer_product<'a>(g: &Generator<'a>) -> Value<'a> {
    if g.net.dtype == F16 {
        return product(g);
    }
    let (inner, rows) = (g.width(), g.shape[g.shape.len() - 2]);
    let zeros = [g.pick(&[vec![], vec![rows, 1], g.shape.clone()]), g.pick(&[vec![], vec![5], vec![inner, 5]])];
    let shapes = [&g.shape[..], &[inner, 5], &zeros[0], &zeros[1]];
    let sums = g.disturb(sums(g.net, &shapes[..2 + g.below(3)], [g.pick(&[U8, I8]), g.pick(&[U8, I8])]));
    let shape = sums.array().shape().to_vec();
    epilogue(g, sums * scale(g.net, &addend_shape(g, &shape)), &addend_shape(g, &shape))
}

fn attention<'a>(g: &Generator<'a>) -> Value<'a> {
    let (d, rank, keys) = (|x| g.disturb(x), g.shape.len(), g.pick(&[1, 2, 3, 5, 5, 20, 200]));
    let batch = |is_broadcast: bool| g.shape[..rank - 2].iter().map(move |&size| if is_broadcast { 1 } else { size });
    let shares_keys = g.one_in(5);
    let k_shape: Vec<usize> = batch(shares_keys).chain([g.width(), keys]).collect();
    let v_shape: Vec<usize> = batch(shares_keys ^ g.one_in(12)).chain([keys, g.width()]).collect();
    let scaled = |x: Value<'a>| match g.below(5) {
        0 => d(x * 0.3),
        1 => d(x / 4.0),
        _ => x,
    };
    let (q, k, v) = (g.operand(&g.shape, 3e38), g.operand(&k_shape, 3e38), g.operand(&v_shape, 3e38));
    let mut scores = scaled(d(scaled(q).matmul(scaled(k))));
    for _ in 0..g.pick(&[0, 1, 1, 1, 2, 2, 3]) {
        scores = d(masked(g, scores));
    }
    let wide = g.pick(&[F32, g.net.dtype]);
    let mut weights = d(d(scores.cast(wide)).softmax(g.pick(&[-1, -1, -1, -1, -1, -2])));
    if g.one_in(2) {
        weights = d(weights.op("IsNaN").select(weights.number(0.0), weights));
    }
    d(weights.cast(g.net.dtype)).matmul(v)
}

fn masked<'a>(g: &Generator<'a>, scores: Value<'a>) -> Value<'a> {
    let whole = scores.array().shape().to_vec();
    let shape = match g.below(12) {
        0 => [&[2], &whole[..]].concat(),
        1 => vec![whole[whole.len() - 2], 1],
        other => whole[whole.len() - (other % 3 + 1).min(whole.len())..].to_vec(),
    };
    let hidden_in_four = g.pick(&[1, 2, 3, 4]);
    let is_hidden = Array::from_shape_simple_fn(shape, || f64::from(g.below(4) < hidden_in_four));
    // F16 masks use only -inf. Without rewrites, adding a large finite number in F16 loses the score, which fused
    // attention keeps.
    let lows = [f64::NEG_INFINITY, LOWEST, -1e9];
    let low = g.pick(&lows[..if scores.dtype() == F32 { 3 } else { 1 }]);
    let fill = g.pick(&[low, low, low, low, 0.0, -3.0, f64::NAN, f64::INFINITY]);
    match g.below(3) {
        0 => g.given(is_hidden, Bool).select(scores.number(fill), scores),
        1 => g.given(1.0 - is_hidden, Bool).select(scores, scores.number(fill)),
        _ => {
            let added = is_hidden.mapv(|is_hidden| if is_hidden == 1.0 { fill } else { 0.0 });
            scores + g.disturb(g.given(&added + g.noise(added.shape()) * g.pick(&[0.0, 1.0]), scores.dtype()))
        }
    }
}
