//! Random graphs must give the same outputs with the rewrites as without them.
//!
//! `WGTENSOR_TEST_SEEDS=100..5000` picks the graphs.

mod generator;
mod patterns;

use std::collections::BTreeSet;

use test_support::random::{Random, seeds};
use test_support::{Outcome, Stop, Suite, Target, fail, tests_on};
use wgtensor::onnx::Model;
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, Tensor};

use super::net::Net;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::Cpu, Target::CpuUntuned, Target::Vulkan]; rewritten_graphs_agree_with_the_graphs_as_written);
}

const DECLINED: &str = "a declined fusion";
/// The ops that the rewritten graphs must launch between them, if there are at least [`ENOUGH_GRAPHS`].
const REACHED: [&str; 9] =
    ["attention", "conv", "gelu", "gelu_tanh", "layer_norm", "quantized_matmul", "rms_norm", "silu", DECLINED];
const ENOUGH_GRAPHS: u64 = 300;

fn rewritten_graphs_agree_with_the_graphs_as_written(target: Target) -> Outcome {
    let device = target.open()?;
    // The other targets run fewer graphs, since they must compile a shader for each new chain of elementwise ops.
    let seeds = match target {
        Target::Cpu => seeds(600, 20_000)?,
        Target::CpuUntuned => seeds(40, 1000)?,
        _ => seeds(4, 100)?,
    };
    let (mut faults, mut reached) = (Vec::new(), BTreeSet::new());
    for seed in seeds.clone() {
        let mut random = Random::new(seed);
        let net = Net::new(random.pick(&[DType::F32, DType::F32, DType::F16]), random.pick(&[14, 18]));
        let patterns = generator::fill(&net, random);
        if let Err(Stop::Failed(fault)) = compare(&net, &device, &mut reached) {
            faults.push(format!("seed {seed}, {} {patterns:?}: {fault}", net.dtype));
        }
    }
    if !faults.is_empty() {
        return fail(format!(
            "{} graphs differ, and the first are:\n{}",
            faults.len(),
            faults[..faults.len().min(20)].join("\n")
        ));
    }
    if target == Target::Cpu && seeds.end - seeds.start >= ENOUGH_GRAPHS {
        assert!(REACHED.iter().all(|&op| reached.contains(op)), "the graphs reached only {reached:?}");
    }
    Ok(())
}

/// Adds the ops of the rewritten model's run to `reached`.
fn compare(net: &Net, device: &Device, reached: &mut BTreeSet<String>) -> Outcome {
    let (file, inputs) = (net.graph().model(net.opset).0, net.inputs(device)?);
    let inputs: Vec<(&str, &Tensor)> = inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let expected = Model::from_bytes_without_rewrites(&file, device)?.run(&inputs)?;
    let rewritten = Model::from_bytes(&file, device)?;
    let (found, trace) = device.trace(|| rewritten.run(&inputs))?;
    reached.extend(trace.events.into_iter().map(|event| event.op));
    reached.extend(trace.declined_fusions.first().map(|_| DECLINED.to_owned()));

    // As written, an F16 graph rounds after every node.
    let tolerance = if net.dtype == DType::F16 { 3e-2 } else { 5e-5 };
    for (name, expected) in &expected {
        check_close(&found[name], expected, tolerance, tolerance).or_else(|error| fail(format!("{name}: {error}")))?;
    }
    Ok(())
}
