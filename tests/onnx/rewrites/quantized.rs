//! What goes into an integer product's launch: the scale, the bias, the activation and the residual.

use wgtensor::DType::{self, F32, I8, U8};

use super::Checker;
use super::Launches::{Only, With, Without};
use super::activations::gelu;
use super::net::{Net, Value, product};
use crate::support::{Outcome, Suite, Target, tests_on};

const OP: &str = "quantized_matmul";

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::CPUS; what_follows_an_integer_product_joins_its_launch);
    tests_on!(suite, [Target::Cpu]; what_does_not_fit_an_integer_product_runs_apart);
    tests_on!(suite, [Target::Vulkan]; a_gpu_multiplies_integers_as_floats);
}

fn bytes<'a>(net: &'a Net, shape: &[usize], dtype: DType) -> Value<'a> {
    net.input_of(net.noise(shape) * 64.0 + if dtype == U8 { 128.0 } else { 0.0 }, dtype)
}

/// The sums as floats, for these shapes of the two sides and of their zero points.
fn sums<'a>(net: &'a Net, shapes: &[&[usize]], dtypes: [DType; 2]) -> Value<'a> {
    let inputs: Vec<Value> =
        shapes.iter().zip(dtypes.repeat(2)).map(|(shape, dtype)| bytes(net, shape, dtype)).collect();
    let side = |at: usize| inputs.get(at + 2).map_or(inputs[at].array(), |zero| inputs[at].array() - zero.array());
    inputs[0].node("MatMulInteger", &inputs[1..], product(side(0), side(1)), |node| node).cast(F32)
}

fn scale<'a>(net: &'a Net, shape: &[usize]) -> Value<'a> {
    net.input_of(net.noise(shape) / 8192.0, F32)
}

/// Of `[2, 3, 5]`, as dynamic quantisation writes a linear layer.
fn linear(net: &Net) -> Value<'_> {
    sums(net, &[&[2, 3, 7], &[7, 5], &[], &[5]], [U8, I8]) * scale(net, &[5])
}

fn what_follows_an_integer_product_joins_its_launch(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    let one = Only(&[OP]);
    checker.check(one, linear);
    checker.check(one, |net| net.weight(&[5]) + linear(net));
    checker.check(one, |net| gelu(linear(net) + net.weight(&[5])));
    checker.check(one, |net| linear(net) + net.weight(&[5]) + net.input(&[2, 3, 5]));
    checker.check(one, |net| net.input(&[3, 1]) + linear(net).op("Relu"));
    checker.check(one, |net| scale(net, &[]) * sums(net, &[&[3, 7], &[7, 5]], [I8, U8]));
    checker.check(one, |net| {
        sums(net, &[&[2, 3, 7], &[2, 7, 5], &[2, 3, 1], &[2, 1, 5]], [U8, U8]) * scale(net, &[1])
            + net.input(&[2, 3, 5])
    });
    checker.finish()
}

fn what_does_not_fit_an_integer_product_runs_apart(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    checker.check(Only(&[OP, "add"]), |net| linear(net) + net.input(&[4, 2, 3, 5]));
    checker.check(With(OP), |net| sums(net, &[&[5, 7], &[7, 5]], [I8, I8]) * scale(net, &[5, 1]));
    checker.check(Without(OP), |net| sums(net, &[&[3, 7], &[7, 5], &[3, 7]], [U8, I8]) * scale(net, &[5]));
    checker.finish()
}

fn a_gpu_multiplies_integers_as_floats(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    checker.check(With("matmul"), |net| gelu(linear(net) + net.weight(&[5])));
    checker.finish()
}
