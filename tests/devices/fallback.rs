//! Tests the fallback to the CPU for an op that a device cannot run. The example is F64 on a device opened with
//! `portable`.

use test_support::checks::{Logged, assert_computes, assert_fails, assert_mentions};
use test_support::machine::Machine;
use test_support::{Outcome, Target};
use wgtensor::{Api, Device, ErrorKind, Fallback, Tensor};

/// Two terms whose sum would round to 1 in f32, so the sum shows that the op ran in f64.
fn terms(device: &Device) -> wgtensor::Result<Tensor> {
    Tensor::from_slice(&[1.0_f64, 1e-12], [2], device)
}

pub fn a_fallback_is_right_counted_and_traced() -> Outcome {
    let device = Target::VulkanPortable.open()?;
    let x = terms(&device)?;
    let (total, trace) = device.trace(|| x.sum(..))?;
    assert_eq!((total.device(), total.to_scalar::<f64>()?), (&device, 1.0 + 1e-12));
    assert_eq!(device.stats().fallbacks, 1);
    let [event] = &trace.events[..] else { panic!("{trace}") };
    assert_eq!((event.op.as_str(), event.api), ("sum", Api::Cpu));
    assert_mentions(event.fallback.as_deref().unwrap_or_default(), &["F64"]);
    assert!(device.bench(|| x.sum(..))?.fallbacks > 0);
    Ok(())
}

pub fn a_fallback_is_logged_once() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let x = terms(&Device::builder().portable(true).open("vulkan:0")?)?;
        let logged = Logged::from_now_on();
        for _ in 0..3 {
            x.sum(..)?.to_scalar::<f64>()?;
        }
        let messages = logged.take(log::Level::Info);
        assert_eq!(messages.len(), 1, "{messages:?}");
        assert_mentions(&messages[0], &["sum", "F64", "CPU"]);
        Ok(())
    })
}

pub fn a_denied_fallback_fails_the_call_that_needs_it() -> Outcome {
    let device = Target::VulkanPortable.open_with(|builder| builder.fallback(Fallback::Deny))?;
    let x = terms(&device)?;
    assert_fails(x.sum(..), ErrorKind::Unsupported, &["sum", "F64", "denied"]);
    assert_fails(x.exp().and_then(|y| y.eval()), ErrorKind::Unsupported, &["F64"]);
    assert_eq!(x.to_vec::<f64>()?, [1.0, 1e-12]);
    assert_eq!(device.stats().fallbacks, 0);
    assert_computes(&device);
    Ok(())
}

pub fn an_adapter_with_f64_needs_no_fallback() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let device = Device::builder().fallback(Fallback::Deny).open("vulkan:0")?;
        assert_eq!(terms(&device)?.sum(..)?.to_scalar::<f64>()?, 1.0 + 1e-12);
        Ok(())
    })
}
