//! Running a user's kernel: on this device, or on the CPU in its place.

use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::run::Route;
use super::{Api, Buffer, Device, Fallback};
use crate::backend::{Binding, Dispatch, Program};
use crate::error::{ensure, error};
use crate::kernel::user::{Specialized, on_deep_stack};
use crate::sync::lock;
use crate::{DType, ErrorKind, Result};

/// A storage buffer of a launch, and how many of its bytes are bound: whole words, and at least one.
pub(crate) enum Argument<'a> {
    Read(&'a Buffer, u64),
    Write(&'a mut Buffer, u64),
}

impl Argument<'_> {
    fn parts(&self) -> (&Buffer, u64) {
        match self {
            Self::Read(buffer, bytes) => (buffer, *bytes),
            Self::Write(buffer, bytes) => (buffer, *bytes),
        }
    }
}

/// A kernel that is ready to run, and where.
pub(crate) struct Prepared {
    kernel: Arc<Specialized>,
    program: Program,
    /// Why the program is the CPU's and not this device's, if it is.
    fallback: Option<String>,
}

/// What a device knows of the kernels that are still alive, by their shaders' ids.
#[derive(Default)]
pub(super) struct Kernels(Mutex<FxHashMap<u64, Known>>);

struct Known {
    kernel: Weak<Specialized>,
    /// The program, or the `Unsupported` error that says what the device lacks.
    compiled: Result<Program>,
    has_fallen_back: bool,
}

impl Device {
    /// Compiles a kernel whose longest binding is `longest`, with its name and bytes.
    pub(crate) fn prepare(&self, kernel: Arc<Specialized>, longest: Option<(&str, u64)>) -> Result<Prepared> {
        self.check_alive()?;
        let (name, limit) = (kernel.shader.source.name(), self.core.backend.limits().max_binding_bytes);
        let obstacle = match (self.compiled(&kernel), longest) {
            (Err(error), _) if error.kind() != ErrorKind::Unsupported => return Err(error),
            (Err(error), _) => error,
            (Ok(_), Some((binding, bytes))) if bytes > limit => {
                error!(Unsupported, "{name}: `{binding}` has {bytes} bytes, and {self} binds at most {limit}")
            }
            (Ok(program), _) => return Ok(Prepared { kernel, program, fallback: None }),
        };
        if self.info().api == Api::Cpu {
            return Err(obstacle);
        }
        ensure!(
            self.core.settings.fallback == Fallback::Allow,
            Unsupported,
            "{obstacle}; falling back to the CPU is denied, so change the kernel or allow the fallback"
        );
        let was_logged = (lock(&self.core.kernels.0).get_mut(&kernel.shader.id))
            .is_some_and(|known| std::mem::replace(&mut known.has_fallen_back, true));
        if !was_logged {
            log::warn!("a kernel falls back to the CPU: {obstacle}");
        }
        Ok(Prepared { program: self.stand_in().compiled(&kernel)?, kernel, fallback: Some(obstacle.to_string()) })
    }

    fn compiled(&self, kernel: &Arc<Specialized>) -> Result<Program> {
        let shader = &kernel.shader;
        if let Some(known) = lock(&self.core.kernels.0).get(&shader.id) {
            return known.compiled.clone();
        }
        let compiled = on_deep_stack(shader.source.name(), || self.core.backend.compile(shader));
        if compiled.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unsupported) {
            return compiled;
        }
        let known = Known { kernel: Arc::downgrade(kernel), compiled: compiled.clone(), has_fallen_back: false };
        let mut kernels = lock(&self.core.kernels.0);
        kernels.retain(|_, known| known.kernel.strong_count() > 0);
        if kernels.insert(shader.id, known).is_none() && compiled.is_ok() {
            self.core.counters.compilations.add(1);
        }
        compiled
    }

    /// `params` is the uniform. The grid has 1 to 65,535 workgroups along each axis.
    pub(crate) fn launch(
        &self,
        prepared: &Prepared,
        params: &[u32],
        arguments: &mut [Argument],
        grid: [u32; 3],
    ) -> Result<()> {
        self.core.backend.pace()?;
        // Before the launch: one that checked mode stops has changed some elements.
        for argument in &mut *arguments {
            if let Argument::Write(buffer, _) = argument {
                buffer.forget_content();
            }
        }
        self.traced(prepared.kernel.shader.source.name(), || match &prepared.fallback {
            None => {
                self.dispatch(prepared, params, arguments.iter().map(Argument::parts), grid).map(|()| Route::Shaders)
            }
            Some(reason) => {
                self.launch_on_stand_in(prepared, params, arguments, grid)?;
                Ok(Route::Fallback { reason: reason.clone(), tuned: false })
            }
        })?;
        let checks: Vec<_> = arguments.iter().flat_map(|argument| &argument.parts().0.checks).cloned().collect();
        for argument in arguments {
            if let Argument::Write(buffer, _) = argument {
                buffer.inherit(checks.iter());
                self.limit_checks(buffer)?;
            }
        }
        Ok(())
    }

    fn dispatch<'a>(
        &self,
        Prepared { kernel, program, .. }: &Prepared,
        params: &[u32],
        buffers: impl Iterator<Item = (&'a Buffer, u64)>,
        grid: [u32; 3],
    ) -> Result<()> {
        let bindings: Vec<Binding> =
            buffers.map(|(buffer, bytes)| Binding { memory: &buffer.memory, bytes: 0..bytes }).collect();
        let guess = grid.iter().fold(kernel.group_work, |work, &groups| work.saturating_mul(groups.into()));
        let work = guess.min(self.core.backend.limits().work_budget);
        self.core.backend.launch(&Dispatch { program, params, bindings: &bindings, grid, work })?;
        self.core.counters.launches.add(1);
        Ok(())
    }

    fn launch_on_stand_in(
        &self,
        prepared: &Prepared,
        params: &[u32],
        arguments: &mut [Argument],
        grid: [u32; 3],
    ) -> Result<()> {
        let (name, cpu) = (prepared.kernel.shader.source.name(), self.stand_in());
        let mut copies = Vec::new();
        for (buffer, bytes) in arguments.iter().map(Argument::parts) {
            copies.push((cpu.upload(name, &self.fetch(name, buffer)?, DType::U8)?, bytes));
        }
        cpu.dispatch(prepared, params, copies.iter().map(|(copy, bytes)| (copy, *bytes)), grid)?;
        for (argument, (copy, _)) in arguments.iter_mut().zip(&copies) {
            if let Argument::Write(buffer, _) = argument {
                self.overwrite(buffer, &cpu.fetch(name, copy)?)?;
            }
        }
        self.core.counters.fallbacks.add(1);
        Ok(())
    }
}
