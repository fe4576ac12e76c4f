//! The nodes that fuse into an integer product's launch: a scale, a bias, an activation and a residual.

use test_support::graphs::Graph;
use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::DType::{self, F32, I8, I32, U8};
use wgtensor::Tensor;
use wgtensor::ndarray::s;
use wgtensor::testing::check_close;

use super::Checker;
use super::Launches::{Only, With, Without};
use super::activations::gelu;
use super::net::{Net, Value, array, product};
use crate::kit::Load;

const OP: &str = "quantized_matmul";

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; an_integer_product_and_its_epilogue_are_one_launch);
    tests_on!(suite, [Target::Cpu, Target::Vulkan]; nodes_that_do_not_fit_an_integer_epilogue_run_separately);
    tests_on!(suite, [Target::Cpu]; a_weight_of_bytes_is_packed_on_its_second_use_until_it_is_written);
    tests_on!(suite, [Target::Cpu, Target::Vulkan]; a_requantized_product_rounds_to_even_and_saturates);
}

fn bytes<'a>(net: &'a Net, shape: &[usize], dtype: DType) -> Value<'a> {
    net.input_of(net.noise(shape) * 64.0 + if dtype == U8 { 128.0 } else { 0.0 }, dtype)
}

/// A `MatMulInteger` cast to F32. The shapes are those of its two operands and then of their zero points.
pub fn sums<'a>(net: &'a Net, shapes: &[&[usize]], dtypes: [DType; 2]) -> Value<'a> {
    let inputs: Vec<Value> =
        shapes.iter().zip(dtypes.repeat(2)).map(|(shape, dtype)| bytes(net, shape, dtype)).collect();
    let side = |at: usize| inputs.get(at + 2).map_or(inputs[at].array(), |zero| inputs[at].array() - zero.array());
    inputs[0].node("MatMulInteger", &inputs[1..], product(side(0), side(1)), |node| node).cast(F32)
}

pub fn scale<'a>(net: &'a Net, shape: &[usize]) -> Value<'a> {
    net.input_of(net.noise(shape) / 8192.0, F32)
}

/// A linear layer as dynamic quantisation writes it. Its result has the shape `[2, 3, 5]`.
fn linear(net: &Net) -> Value<'_> {
    sums(net, &[&[2, 3, 7], &[7, 5], &[], &[5]], [U8, I8]) * scale(net, &[5])
}

fn an_integer_product_and_its_epilogue_are_one_launch(target: Target) -> Outcome {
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

fn nodes_that_do_not_fit_an_integer_epilogue_run_separately(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    checker.check(Only(&[OP, "add"]), |net| linear(net) + net.input(&[4, 2, 3, 5]));
    checker.check(With(OP), |net| sums(net, &[&[5, 7], &[7, 5]], [I8, I8]) * scale(net, &[5, 1]));
    checker.check(Without(OP), |net| sums(net, &[&[3, 7], &[7, 5], &[3, 7]], [U8, I8]) * scale(net, &[5]));
    checker.finish()
}

fn a_weight_of_bytes_is_packed_on_its_second_use_until_it_is_written(target: Target) -> Outcome {
    let device = target.open()?;
    let random = |shape: [usize; 2], seed, dtype| Tensor::randn(shape, seed, &device)?.mul(60.0)?.cast(dtype)?.eval();
    let (a, mut b) = (random([7, 130], 1, U8)?, random([130, 100], 2, I8)?);
    let graph = Graph::default().any_input("a", U8).any_input("b", I8).op("MatMulInteger", &["a", "b"], "y");
    let model = graph.output("y", I32).load(13, &device)?;
    let check = |b: &Tensor| {
        let outputs = model.run(&[("a", &a), ("b", b)])?;
        check_close(&outputs["y"], &a.cast(I32)?.matmul(&b.cast(I32)?)?, 0.0, 0.0)
    };

    check(&b)?;
    let unpacked = device.stats().bytes_in_use;
    for _ in 0..2 {
        check(&b)?;
        assert!(device.stats().bytes_in_use >= unpacked + b.len() as u64);
    }
    b.assign(s![..1, ..], &random([1, 100], 3, I8)?)?;
    Ok(check(&b)?)
}

fn a_requantized_product_rounds_to_even_and_saturates(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    for (dtype, least, most) in [(U8, 0.0, 255.0), (I8, -128.0, 127.0)] {
        checker.check(With(OP), |net| {
            let input = |numbers: &[f64], shape: &[usize], dtype| net.input_of(array(numbers, shape), dtype);
            let (a, b) = (input(&[4., 3., 0., 103., 8., 5.], &[3, 2], dtype), input(&[0., 1., -1., 7.], &[2, 2], I8));
            let (a_scale, a_zero) = (input(&[0.5], &[], F32), input(&[3.], &[], dtype));
            let (b_scale, b_zero) = (input(&[2., 16.], &[2], F32), input(&[-1., 2.], &[2], I8));
            let (y_scale, y_zero) = (input(&[2.], &[1], F32), input(&[1.], &[1], dtype));
            // Scaled, the sums are 0.5, -4, -1.5, 2012, 2.5 and 20.
            let y = array(&[1., -3., -1., 2013., 3., 21.], &[3, 2]).mapv(|y| y.clamp(least, most));
            a.node("QLinearMatMul", &[a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero], y, |node| node)
        });
    }
    checker.finish()
}
