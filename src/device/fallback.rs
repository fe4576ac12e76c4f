//! Running one op on the CPU when its device cannot, and saying so.

use super::run::Route;
use super::{Buffer, Device, Settings, host_vec};
use crate::error::ensure;
use crate::op::Op;
use crate::sync::lock;
use crate::{DType, Result};

/// What to do with an op that a device cannot run, such as F64 arithmetic on Metal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// Run it on the CPU. That is counted in [`Device::stats`], shown in [`Device::trace`] and logged once.
    #[default]
    Allow,
    /// Fail with [`ErrorKind::Unsupported`](crate::ErrorKind::Unsupported).
    Deny,
}

/// Why a device cannot run an op.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Obstacle {
    F64,
    Size,
    Bindings,
}

impl Device {
    pub(crate) fn denies_fallback(&self) -> bool {
        self.core.settings.fallback == Fallback::Deny
    }

    /// The most buffers that one launch can have.
    pub(crate) fn max_bindings(&self) -> usize {
        self.core.backend.limits().max_bindings
    }

    /// Whether an op on such data might need a fallback. It is a quick test, and may say so in vain.
    pub(crate) fn may_fall_back(&self, has_f64: bool, buffer_bytes: impl IntoIterator<Item = u64>) -> bool {
        let limits = self.core.backend.limits();
        let is_too_large = |bytes: u64| bytes.next_multiple_of(16) > limits.max_binding_bytes;
        (has_f64 && !limits.f64) || buffer_bytes.into_iter().any(is_too_large)
    }

    /// The most bytes that a shader sees of one buffer.
    pub(crate) fn max_binding_bytes(&self) -> u64 {
        self.core.backend.limits().max_binding_bytes
    }

    pub(super) fn fall_back(
        &self,
        op: &Op,
        inputs: &[&Buffer],
        outputs: &mut [Buffer],
        obstacle: Obstacle,
    ) -> Result<Route> {
        let limit = self.core.backend.limits().max_binding_bytes;
        let (reason, way_out) = match obstacle {
            Obstacle::F64 => (format!("{self} has no F64 arithmetic"), "cast to F32"),
            Obstacle::Size => (format!("{self} cannot bind more than {limit} bytes of a buffer"), "split the tensor"),
            Obstacle::Bindings => (
                format!("{self} lets a shader bind only {} buffers", self.max_bindings()),
                "ask wgpu for `Limits::default()`",
            ),
        };
        ensure!(self.info().api != super::Api::Cpu, Unsupported, "{}: {reason}; {way_out}", op.name);
        ensure!(
            self.core.settings.fallback == Fallback::Allow,
            Unsupported,
            "{}: {reason}, and falling back to the CPU is denied; {way_out}, or allow the fallback",
            op.name
        );
        let mut logged = lock(&self.core.logged_fallbacks);
        let is_news = !logged.contains(&(op.name, obstacle));
        logged.extend(is_news.then_some((op.name, obstacle)));
        drop(logged);
        if is_news {
            log::warn!("{} falls back to the CPU: {reason}", op.name);
        }

        let cpu = self.stand_in();
        let mut copies = Vec::new();
        for (input, spec) in inputs.iter().zip(&op.inputs) {
            copies.push(cpu.upload(op.name, &self.fetch(op.name, input)?, spec.dtype)?);
        }
        let mut results = Vec::new();
        for (output, spec) in outputs.iter().zip(&op.outputs) {
            // An op that writes into a view must keep the rest of the buffer.
            results.push(match spec.bytes() == output.bytes {
                true => cpu.alloc(op.name, output.bytes)?,
                false => cpu.upload(op.name, &self.fetch(op.name, output)?, DType::U8)?,
            });
        }
        let copies: Vec<&Buffer> = copies.iter().collect();
        // The CPU checks its indices at once, so no check is left for a read.
        let (route, _) = cpu.with_status(op, &copies, |status| cpu.route(op, &copies, &mut results, status))?;
        for (output, result) in outputs.iter_mut().zip(&results) {
            self.overwrite(output, &cpu.fetch(op.name, result)?)?;
        }
        self.core.counters.fallbacks.add(1);
        Ok(Route::Fallback { reason, tuned: matches!(route, Route::Tuned) })
    }

    pub(super) fn stand_in(&self) -> &Device {
        self.core
            .stand_in
            .get_or_init(|| Device::new_cpu(Settings { memory_limit: None, ..self.core.settings.clone() }, false))
    }

    pub(super) fn fetch(&self, op: &str, buffer: &Buffer) -> Result<Vec<u8>> {
        let mut bytes = host_vec(op, buffer.bytes as usize)?;
        self.download(buffer, 0..buffer.bytes)?.finish(&mut bytes)?;
        Ok(bytes)
    }
}
