//! The nodes that fuse into a matmul's or a convolution's launch: a bias, a batch norm, an activation and a residual.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::DType::{F32, I64};
use wgtensor::testing::check_close;
use wgtensor::{Device, Tensor};

use super::Checker;
use super::Launches::{Count, Only, With};
use super::activations::{gelu, gelu_tanh};
use super::net::{Net, Value, array};
use crate::kit::{Load, TWO_DEVICES};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TWO_DEVICES;
        bias_activation_and_residual_join_a_matmul,
        batch_norm_activation_and_residual_join_a_convolution,
    );
    tests!(suite; nodes_that_do_not_fit_an_epilogue_run_separately, a_batch_norm_stays_unless_its_weights_are_its_own_and_fixed, a_cpu_keeps_only_packed_weights_and_gets_them_back_for_another_device);
}

/// A product whose result has the shape `[2, 3, 5]`.
fn matmul(net: &Net) -> Value<'_> {
    net.input(&[2, 3, 4]).matmul(net.weight(&[4, 5]))
}

/// A product whose result has the shape `[6, 5]`.
fn gemm(net: &Net, alpha: f32) -> Value<'_> {
    net.input(&[6, 4]).gemm(net.weight(&[5, 4]), net.weight(&[5]), alpha)
}

/// A convolution whose result has the shape `[2, 3, 3, 3]`, so that a bias along the wrong axis would broadcast too.
fn conv<'a>(net: &'a Net, bias: Option<Value<'a>>) -> Value<'a> {
    net.input(&[2, 2, 3, 3]).conv(net.weight(&[3, 2, 3, 3]), bias)
}

fn statistics(net: &Net) -> [Value<'_>; 4] {
    [net.weight(&[3]), net.weight(&[3]), net.weight(&[3]), net.constant(array(&[0.5, 2.0, 4.0], &[3]), F32)]
}

fn bias_activation_and_residual_join_a_matmul(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    checker.opset = 20;
    let one = Only(&["matmul"]);
    checker.check(one, |net| net.weight(&[5]) + matmul(net));
    checker.check(one, |net| matmul(net) + net.replaced_weight(net.noise(&[1, 5])));
    checker.check(one, |net| matmul(net) + net.weight(&[5]) + net.input(&[2, 3, 5]));
    checker.check(one, |net| net.input(&[3, 1]) + (matmul(net) + net.weight(&[5])).op("Relu"));
    checker.check(one, |net| gelu(matmul(net) + net.weight(&[5])));
    checker.check(one, |net| (matmul(net) + net.weight(&[5])).op("Gelu"));
    checker.check(one, |net| {
        let product = net.input(&[2, 3, 4]).matmul(net.input(&[2, 4, 5]));
        product * product.op("Sigmoid")
    });
    checker.check(one, |net| gelu_tanh(gemm(net, 1.0).reshape(&[2, 3, 5])));
    checker.check(one, |net| net.input(&[2, 3, 5]) + gemm(net, 1.0).reshape(&[2, -1, 5]));
    checker.finish()
}

fn batch_norm_activation_and_residual_join_a_convolution(target: Target) -> Outcome {
    let mut checker = Checker::on(target)?;
    checker.check(Count(1), |net| conv(net, None).batch_norm(statistics(net), 0.1));
    checker.check(Count(1), |net| conv(net, Some(net.weight(&[3]))).batch_norm(statistics(net), 0.1).op("Relu"));
    checker.check(Count(1), |net| (conv(net, None) + net.weight(&[3, 1, 1])).op("Relu") + net.input(&[2, 3, 3, 3]));
    checker.check(Count(1), |net| net.input(&[2, 3, 3, 3]) + conv(net, None).batch_norm(statistics(net), 0.1));
    checker.check(Count(1), |net| (conv(net, Some(net.weight(&[3]))) + net.input(&[2, 3, 3, 3])).op("Relu"));
    // The inner axis is long enough for a GPU to use split-K.
    checker.check(With("conv"), |net| {
        let weight = net.constant(net.noise(&[5, 2000, 3, 3]) / 1000.0, F32);
        (net.input(&[1, 2000, 3, 3]).conv(weight, None) + net.input(&[1, 5, 3, 3])).op("Relu")
    });
    checker.check(Only(&["conv", "conv"]), |net| {
        let shortcut = net.input(&[1, 3, 4, 5]).conv(net.weight(&[17, 3, 3, 3]), None);
        (shortcut.conv(net.weight(&[17, 17, 3, 3]), Some(net.weight(&[17]))) + shortcut).op("Relu")
    });
    checker.finish()
}

fn nodes_that_do_not_fit_an_epilogue_run_separately() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    let then_add = Only(&["matmul", "add"]);
    checker.check(then_add, |net| matmul(net).output() + net.weight(&[5]));
    checker.check(then_add, |net| matmul(net).op("Relu") + net.input(&[4, 1, 1, 5]));
    checker.check(then_add, |net| matmul(net) + net.weight(&[1, 1, 1, 5]));
    checker.check(then_add, |net| gemm(net, 1.0).reshape(&[2, 3, 5]) + net.input(&[3, 5]));
    checker.check(Only(&["matmul", "relu"]), |net| (matmul(net) + net.input(&[2, 3, 5])).op("Relu"));
    checker.check(Count(2), |net| (matmul(net) + net.weight(&[3, 1])).op("Relu"));
    checker.check(Count(2), |net| gemm(net, 2.0).op("Relu"));
    checker.check(Count(2), |net| {
        let product = matmul(net);
        product.op("Relu") + product
    });
    checker.check(Count(2), |net| (conv(net, None) + net.weight(&[3])).op("Relu"));
    checker.check(Count(2), |net| conv(net, None).op("Relu") + net.input(&[3, 1, 1]));
    checker.check(Count(2), |net| {
        let integers = |shape: &[usize]| net.input_of(net.noise(shape).round(), I64);
        integers(&[3, 4]).matmul(integers(&[4, 5])) + integers(&[3, 5])
    });
    checker.check(Count(2), |net| (conv(net, None) + net.input(&[3, 1, 1])).op("Relu"));
    // The residual has as many elements as the product, but another shape, so the two broadcast.
    checker.check(With("add"), |net| gemm(net, 1.0).reshape(&[30, 1]) + net.input(&[1, 30]));
    checker.finish()
}

fn a_batch_norm_stays_unless_its_weights_are_its_own_and_fixed() -> Outcome {
    let mut checker = Checker::on(Target::Cpu)?;
    let apart = With("fused");
    checker.check(apart, |net| conv(net, None).output().batch_norm(statistics(net), 0.1));
    checker.check(apart, |net| {
        let weight = net.replaced_weight(net.noise(&[3, 2, 3, 3]));
        net.input(&[1, 2, 3, 3]).conv(weight, None).batch_norm(statistics(net), 0.1)
    });
    checker.check(apart, |net| {
        let [_, shift, mean, variance] = statistics(net);
        conv(net, None).batch_norm([net.replaced_weight(net.noise(&[3])), shift, mean, variance], 0.1)
    });
    checker.check(apart, |net| {
        let weight = net.weight(&[3, 2, 3, 3]);
        net.input(&[1, 2, 3, 3]).conv(weight, None).output();
        net.input(&[1, 2, 3, 3]).conv(weight, None).batch_norm(statistics(net), 0.1)
    });
    checker.check(apart, |net| {
        let [scale, shift, mean, _] = statistics(net);
        conv(net, None).batch_norm([scale, shift, mean, net.constant(array(&[1.0, 0.0, 1.0], &[3]), F32)], 0.0)
    });
    checker.finish()
}

fn a_cpu_keeps_only_packed_weights_and_gets_them_back_for_another_device() -> Outcome {
    let net = Net::new(F32, 14);
    let image = net.input(&[1, 16, 4, 4]).conv(net.weight(&[80, 16, 3, 3]), None);
    let rows = image.reshape(&[16, 80]).matmul(net.weight(&[80, 96]));
    let result = rows.gemm(net.weight(&[128, 96]), net.weight(&[128]), 1.0).output();
    let weight_bytes = 4 * (80 * 16 * 9 + 80 * 96 + 128 * 96);
    let expected = Tensor::from_ndarray(&result.array(), &Device::cpu())?.cast(F32)?;

    let mut model = net.graph().load(14, &Target::Cpu.open()?)?;
    for next in [Target::Cpu, Target::CpuUntuned, Target::Cpu] {
        let device = model.device().clone();
        for _ in 0..3 {
            let inputs = net.inputs(&device)?;
            let outputs = model.run(&[(&inputs[0].0, &inputs[0].1)])?;
            check_close(&outputs[&result.name()], &expected, 1e-4, 1e-3)?;
        }
        assert!(device.stats().bytes_in_use < weight_bytes * 5 / 4, "{:?}", device.stats());
        device.trim_memory();
        model = model.to_device(&next.open()?)?;
    }
    Ok(())
}
