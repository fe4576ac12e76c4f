//! The trial launch that a GPU must get right before it is used, and the details that the diagnosis reports.

use super::Device;
use crate::backend::{Binding, Dispatch};
use crate::error::ensure;
use crate::layout::Shape;
use crate::op::{Chain, Function, Spec};
use crate::{DType, Result};

impl Device {
    /// Has the backend add two numbers. It bypasses the pool and the counters, so that `stats()` shows only the user's
    /// work.
    pub(super) fn run_trial(&self) -> Result<()> {
        let backend = &self.core.backend;
        let mut chain = Chain::default();
        let terms = [19, 23].map(|term| chain.push_constant(term, DType::U32));
        chain.push_call(Function::known("add", DType::U32), &terms);
        let memory = backend.alloc(256)?;
        for launch in chain.into_op([], Spec::dense(DType::U32, Shape::new())).lower(backend.limits()).launches {
            let program = backend.compile(&launch.variant.shader()?)?;
            let bindings = [Binding { memory: &memory, bytes: 0..16 }];
            backend.launch(&Dispatch {
                program: &program,
                params: &launch.params,
                bindings: &bindings,
                grid: [1; 3],
                work: 1,
            })?;
        }
        let mut sum = [0; 4];
        backend.read(&memory, 0..4)?.finish(&mut sum)?;
        let sum = u32::from_le_bytes(sum);
        ensure!(sum == 42, DeviceUnavailable, "it computes 19 + 23 as {sum}; update its driver");
        Ok(())
    }

    /// The lines of [`ApiDiagnosis::details`](super::ApiDiagnosis::details). No other thread may be using the device.
    pub(super) fn details(&self) -> Vec<(&'static str, String)> {
        let mut details = self.core.backend.details();
        details.push(("clock", self.describe_clock().unwrap_or_else(|fault| format!("fails: {fault}"))));
        details
    }

    /// Times the trial launch to see whether the device's clock works. Metal's timestamps are all zero on some releases
    /// of macOS 26 (wgpu issue 9414).
    fn describe_clock(&self) -> Result<String> {
        let Some(clock) = self.core.backend.clock() else {
            return Ok("none, so a trace waits for each op".into());
        };
        clock.start()?;
        let laps = self.run_trial().and_then(|()| clock.read());
        clock.stop();
        Ok(match laps?.iter().any(|lap| !lap.span.is_empty()) {
            true => "the device times its own launches".into(),
            false => "the device's timestamps stand still, so a trace's durations mean nothing".into(),
        })
    }
}
