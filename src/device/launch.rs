//! Compiles and launches a user's kernel, on this device or, if it exceeds the device's limits, on the fallback CPU.

use std::sync::Arc;

use super::run::Route;
use super::{Buffer, Device};
use crate::backend::{Binding, Dispatch, Executable};
use crate::error::error;
use crate::kernel::user::Specialized;
use crate::{DType, ErrorKind, Result};

/// A storage buffer of a launch, and the number of its bytes to bind, which is a nonzero multiple of 4.
pub(crate) enum Argument<'a> {
    Read(&'a Buffer, u64),
    Write(&'a mut Buffer, u64),
}

impl Argument<'_> {
    fn buffer(&self) -> &Buffer {
        match self {
            Self::Read(buffer, _) => buffer,
            Self::Write(buffer, _) => buffer,
        }
    }

    /// Binds the argument's bytes of `buffer`, which is its own or a copy of that.
    fn binding<'b>(&self, buffer: &'b Buffer) -> Binding<'b> {
        let (Self::Read(_, bytes) | Self::Write(_, bytes)) = self;
        Binding { memory: &buffer.memory, bytes: 0..*bytes }
    }
}

/// A kernel that has been compiled, for this device or for its fallback CPU.
pub(crate) struct Prepared {
    kernel: Arc<Specialized>,
    program: Executable,
    /// Why the kernel falls back to the CPU, if it does.
    fallback: Option<String>,
}

impl Device {
    /// Compiles a kernel, and decides whether it falls back. `longest` is the name and size in bytes of its largest
    /// binding.
    pub(crate) fn prepare(&self, kernel: Arc<Specialized>, longest: Option<(&str, u64)>) -> Result<Prepared> {
        self.check_alive()?;
        let (name, limit) = (kernel.shader.source.name(), self.core.backend.limits().max_binding_bytes);
        let obstacle = match (self.kernel_program(&kernel), longest) {
            (Err(error), _) if error.kind() != ErrorKind::Unsupported => return Err(error),
            (Err(error), _) => error,
            (Ok(_), Some((binding, bytes))) if bytes > limit => {
                error!(Unsupported, "{name}: `{binding}` has {bytes} bytes, and {self} binds at most {limit}")
            }
            (Ok(program), _) => return Ok(Prepared { kernel, program, fallback: None }),
        };
        self.permit_fallback(&obstacle, "change the kernel")?;
        if !self.core.programs.note_fallback(&kernel) {
            log::warn!("a kernel falls back to the CPU: {obstacle}");
        }
        Ok(Prepared {
            program: self.fallback_cpu().kernel_program(&kernel)?,
            kernel,
            fallback: Some(obstacle.to_string()),
        })
    }

    /// Launches a kernel with `params` as its uniform. The grid has 1 to 65,535 workgroups along each axis.
    pub(crate) fn launch(
        &self,
        prepared: &Prepared,
        params: &[u32],
        arguments: &mut [Argument],
        grid: [u32; 3],
    ) -> Result<()> {
        self.core.backend.pace()?;
        // This comes before the launch, because a launch that checked mode fails has still changed some elements.
        for argument in &mut *arguments {
            if let Argument::Write(buffer, _) = argument {
                buffer.forget_content();
            }
        }
        let Prepared { kernel, program, fallback } = prepared;
        let name = kernel.shader.source.name();
        let dispatch = |device: &Device, bindings: Vec<Binding>| {
            let guess = grid.iter().fold(kernel.group_work, |work, &groups| work.saturating_mul(groups.into()));
            let work = guess.min(device.core.backend.limits().work_budget);
            device.dispatch(name, &Dispatch { program, params, bindings: &bindings, grid, work })
        };
        self.traced(name, || {
            let Some(reason) = fallback else {
                dispatch(self, arguments.iter().map(|argument| argument.binding(argument.buffer())).collect())?;
                return Ok(Route::Shaders);
            };
            let copies = arguments.iter().map(|argument| self.copy_to_fallback(name, argument.buffer(), DType::U8));
            let copies = copies.collect::<Result<Vec<_>>>()?;
            let bindings = arguments.iter().zip(&copies).map(|(argument, copy)| argument.binding(copy));
            dispatch(self.fallback_cpu(), bindings.collect())?;
            let written = arguments.iter_mut().zip(&copies).filter_map(|(argument, copy)| match argument {
                Argument::Write(buffer, _) => Some((&mut **buffer, copy)),
                Argument::Read(..) => None,
            });
            self.finish_fallback(name, written)?;
            Ok(Route::Fallback { reason: reason.clone(), tuned: false })
        })?;
        let checks: Vec<_> = arguments.iter().flat_map(|argument| &argument.buffer().checks).cloned().collect();
        for argument in arguments {
            if let Argument::Write(buffer, _) = argument {
                buffer.inherit(checks.iter());
                self.limit_checks(buffer)?;
            }
        }
        Ok(())
    }
}
