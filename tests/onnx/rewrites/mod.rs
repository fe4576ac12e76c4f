//! Tests of the rewrites: each applies to its pattern, none applies to a near miss, and the values are right either
//! way.

mod activations;
mod attention;
mod constants;
mod declined;
mod extreme_scores;
mod f16_range;
mod net;
mod no_ops;
mod norms;
mod products;
mod projections;
mod quantized;
mod random;

use net::{Net, Value};
use test_support::{Outcome, Stop, Suite, Target, fail};
use wgtensor::testing::check_close;
use wgtensor::{DType, Device, Fallback, Tensor};

use crate::kit::Load;

pub fn register(suite: &mut Suite) {
    activations::register(suite);
    attention::register(suite);
    constants::register(suite);
    declined::register(suite);
    extreme_scores::register(suite);
    f16_range::register(suite);
    no_ops::register(suite);
    norms::register(suite);
    products::register(suite);
    projections::register(suite);
    quantized::register(suite);
    random::register(suite);
}

/// What a run's trace must show.
#[derive(Clone, Copy, Debug)]
enum Launches {
    /// These ops and no others.
    Only(&'static [&'static str]),
    /// This op, and perhaps others.
    With(&'static str),
    Without(&'static str),
    Count(usize),
    /// One declined fusion, with these words in its reason.
    Declined(&'static str),
}

/// Runs small graphs on one device, checks their values and their launches, and collects the failures.
struct Checker {
    device: Device,
    dtype: DType,
    opset: i64,
    faults: Vec<String>,
}

impl Checker {
    fn on(target: Target) -> Outcome<Self> {
        let device = target.open_with(|builder| builder.fallback(Fallback::Deny))?;
        Ok(Self { device, dtype: DType::F32, opset: 14, faults: Vec::new() })
    }

    /// Checks the graph that `build` makes. The value that it returns becomes the graph's last output.
    #[track_caller]
    fn check(&mut self, launches: Launches, build: impl Fn(&Net) -> Value) {
        let net = Net::new(self.dtype, self.opset);
        build(&net).output();
        if let Err(Stop::Failed(fault)) = self.run(&net, launches) {
            self.faults.push(format!("{}: {fault}", std::panic::Location::caller()));
        }
    }

    fn run(&self, net: &Net, launches: Launches) -> Outcome {
        let model = net.graph().load(self.opset, &self.device)?;
        let inputs = net.inputs(&self.device)?;
        let inputs: Vec<(&str, &Tensor)> = inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let (outputs, trace) = self.device.trace(|| model.run(&inputs))?;

        let tolerance = if self.dtype == DType::F16 { 4e-3 } else { 2e-5 };
        for value in net.outputs() {
            let expected = Tensor::from_ndarray(&value.array(), &Device::cpu())?.cast(value.dtype())?;
            check_close(&outputs[&value.name()], &expected, tolerance, tolerance)?;
        }
        let ops: Vec<&str> = trace.events.iter().map(|event| event.op.as_str()).collect();
        let is_expected = match launches {
            Launches::Only(expected) => ops == expected,
            Launches::With(op) => ops.contains(&op),
            Launches::Without(op) => !ops.contains(&op),
            Launches::Count(count) => ops.len() == count,
            Launches::Declined(words) => matches!(&trace.declined_fusions[..], [one] if one.reason.contains(words)),
        };
        if is_expected {
            Ok(())
        } else {
            fail(format!("launched {ops:?} and declined {:?}, and expected {launches:?}", trace.declined_fusions))
        }
    }

    fn finish(self) -> Outcome {
        if self.faults.is_empty() { Ok(()) } else { fail(self.faults.join("\n")) }
    }
}
