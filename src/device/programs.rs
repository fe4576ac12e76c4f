//! A device's cache of compiled shaders. It keeps the library's most recently used variants, and each user's kernel for
//! as long as the kernel lives.

use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::Device;
use crate::backend::Executable;
use crate::cache::{Cache, MAX_SHADERS};
use crate::kernel::user::{Specialized, on_deep_stack};
use crate::op::Variant;
use crate::sync::lock;
use crate::{ErrorKind, Result};

pub(super) struct Programs {
    variants: Cache<Variant, Executable>,
    /// Users' kernels, by shader id.
    kernels: Mutex<FxHashMap<u64, CompiledKernel>>,
}

struct CompiledKernel {
    kernel: Weak<Specialized>,
    /// The program, or the `Unsupported` error that says what the device lacks.
    compiled: Result<Executable>,
    has_fallen_back: bool,
}

impl Programs {
    pub fn new() -> Self {
        Self { variants: Cache::new(MAX_SHADERS), kernels: Mutex::default() }
    }

    pub fn clear(&self) {
        self.variants.clear();
        *lock(&self.kernels) = FxHashMap::default();
    }

    /// Records that a kernel falls back to the CPU. Returns whether it already had, so that the caller logs it once.
    pub fn note_fallback(&self, kernel: &Specialized) -> bool {
        let mut kernels = lock(&self.kernels);
        kernels.get_mut(&kernel.shader.id).is_some_and(|known| std::mem::replace(&mut known.has_fallen_back, true))
    }
}

impl Device {
    pub(super) fn program(&self, op: &str, variant: &Variant) -> Result<Executable> {
        let variants = &self.core.programs.variants;
        if let Some(program) = variants.get(variant) {
            return Ok(program);
        }
        let shader = variant.shader()?;
        let program = self.with_room(op, || self.core.backend.compile(&shader))?;
        if variants.insert(variant.clone(), program.clone()).is(&program) {
            self.core.counters.compilations.add(1);
        }
        Ok(program)
    }

    pub(super) fn kernel_program(&self, kernel: &Arc<Specialized>) -> Result<Executable> {
        let (kernels, shader) = (&self.core.programs.kernels, &kernel.shader);
        if let Some(known) = lock(kernels).get(&shader.id) {
            return known.compiled.clone();
        }
        let name = shader.source.name();
        let compiled = self.with_room(name, || on_deep_stack(name, || self.core.backend.compile(shader)));
        if compiled.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unsupported) {
            return compiled;
        }
        let known =
            CompiledKernel { kernel: Arc::downgrade(kernel), compiled: compiled.clone(), has_fallen_back: false };
        let mut kernels = lock(kernels);
        kernels.retain(|_, known| known.kernel.strong_count() > 0);
        if kernels.insert(shader.id, known).is_none() && compiled.is_ok() {
            self.core.counters.compilations.add(1);
        }
        compiled
    }
}
