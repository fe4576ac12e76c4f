//! Runs an op on the CPU when its device cannot: the operands are copied to a CPU device, and the results copied back.

use std::fmt::Display;

use super::run::Route;
use super::{Api, Buffer, Device, Settings};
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
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Obstacle {
    F64,
    Size,
    Bindings,
}

impl Device {
    pub(crate) fn denies_fallback(&self) -> bool {
        self.core.settings.fallback == Fallback::Deny
    }

    /// Whether an op on such data might need a fallback. This is a cheap, conservative check: it may report a fallback
    /// that turns out not to be needed.
    pub(crate) fn may_fall_back(&self, has_f64: bool, buffer_bytes: impl IntoIterator<Item = u64>) -> bool {
        let limits = self.core.backend.limits();
        let is_too_large = |bytes: u64| bytes.next_multiple_of(16) > limits.max_binding_bytes;
        (has_f64 && !limits.f64) || buffer_bytes.into_iter().any(is_too_large)
    }

    pub(super) fn fall_back(
        &self,
        op: &Op,
        inputs: &[&Buffer],
        outputs: &mut [Buffer],
        obstacle: Obstacle,
    ) -> Result<Route> {
        let limit = self.max_binding_bytes();
        let (reason, way_out) = match obstacle {
            Obstacle::F64 => (format!("{self} has no F64 arithmetic"), "cast to F32"),
            Obstacle::Size => (format!("{self} cannot bind more than {limit} bytes of a buffer"), "split the tensor"),
            Obstacle::Bindings => (
                format!("{self} lets a shader bind only {} buffers", self.max_bindings()),
                "ask wgpu for `Limits::default()`",
            ),
        };
        self.permit_fallback(format_args!("{}: {reason}", op.name), way_out)?;
        if lock(&self.core.logged_fallbacks).insert((op.name, obstacle)) {
            log::warn!("{} falls back to the CPU: {reason}", op.name);
        }

        let cpu = self.fallback_cpu();
        let mut copies = Vec::new();
        for (input, spec) in inputs.iter().zip(&op.inputs) {
            copies.push(self.copy_to_fallback(op.name, input, spec.dtype)?);
        }
        let mut results = Vec::new();
        for (output, spec) in outputs.iter().zip(&op.outputs) {
            // An op that writes into a view must keep the rest of the buffer, so the old content is copied too.
            results.push(match spec.bytes() == output.bytes {
                true => cpu.alloc(op.name, output.bytes)?,
                false => self.copy_to_fallback(op.name, output, DType::U8)?,
            });
        }
        let copies: Vec<&Buffer> = copies.iter().collect();
        // The CPU checks indices during the call, so it leaves no pending check for a later read.
        let (route, _) = cpu.with_status(op, &copies, |status| cpu.route(op, &copies, &mut results, status))?;
        self.finish_fallback(op.name, outputs.iter_mut().zip(&results))?;
        Ok(Route::Fallback { reason, tuned: matches!(route, Route::Tuned) })
    }

    /// Fails with `problem` unless the CPU may run what this device cannot.
    pub(super) fn permit_fallback(&self, problem: impl Display, way_out: &str) -> Result<()> {
        ensure!(self.info().api != Api::Cpu, Unsupported, "{problem}; {way_out}");
        ensure!(
            !self.denies_fallback(),
            Unsupported,
            "{problem}, and falling back to the CPU is denied; {way_out}, or allow the fallback"
        );
        Ok(())
    }

    pub(super) fn fallback_cpu(&self) -> &Device {
        self.core
            .fallback_cpu
            .get_or_init(|| Device::new_cpu(Settings { memory_limit: None, ..self.core.settings.clone() }, false))
    }

    pub(super) fn copy_to_fallback(&self, op: &str, buffer: &Buffer, dtype: DType) -> Result<Buffer> {
        self.fallback_cpu().upload(op, &self.fetch(op, buffer, 0..buffer.bytes)?, dtype)
    }

    /// Overwrites each buffer with its result from the fallback CPU, and counts the fallback.
    pub(super) fn finish_fallback<'a>(
        &self,
        op: &str,
        results: impl Iterator<Item = (&'a mut Buffer, &'a Buffer)>,
    ) -> Result<()> {
        // Every result is fetched before any is written, so that running out of host memory changes no buffer.
        let fetch =
            |(buffer, result): (_, &Buffer)| Ok((buffer, self.fallback_cpu().fetch(op, result, 0..result.bytes)?));
        for (buffer, bytes) in results.map(fetch).collect::<Result<Vec<_>>>()? {
            self.overwrite(op, buffer, &bytes)?;
        }
        self.core.counters.fallbacks.add(1);
        Ok(())
    }
}
