//! Compute pipelines, made once for each shader and driver device.

mod aliases;
#[cfg(test)]
mod hlsl_tests;

use std::borrow::Cow;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, Weak};

use naga::valid::Capabilities;
use rustc_hash::FxHashMap;

use self::aliases::without_aliases;
use super::arguments::with_whole_pointers;
use super::binder::MAX_BINDINGS;
use super::builtins::with_loose_builtins;
use super::checks::Checks;
use super::driver::Driver;
use crate::backend::portable::Allowance;
use crate::error::error;
use crate::kernel::Shader;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

pub(super) struct Pipeline {
    /// The id of its shader.
    pub id: u64,
    pub name: String,
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub writable: Vec<bool>,
    /// The size of its slot in the uniform buffer. Never zero: a binding cannot be empty.
    pub uniform_bytes: u64,
    shader: Weak<Shader>,
}

/// By their shaders' ids. An entry goes once its shader has, so the bounds on shaders bound this too.
#[derive(Default)]
pub(super) struct Pipelines(Mutex<FxHashMap<u64, Arc<Pipeline>>>);

impl Pipelines {
    /// Racing threads may both compile, so that none waits for another's shader.
    pub fn get(&self, driver: &Driver, shader: &Arc<Shader>) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.0).get(&shader.id) {
            return Ok(Arc::clone(pipeline));
        }
        let name = shader.source.name();
        if shader.is_users {
            allowance(driver).check(shader, "this GPU")?;
        }
        let pipeline = driver
            .guard(format_args!("{name}: cannot compile the shader"), || Pipeline::new(&driver.device, shader))
            .map_err(|error| blame(shader, error))?;
        let mut cache = lock(&self.0);
        cache.retain(|_, pipeline| pipeline.shader.strong_count() > 0);
        Ok(Arc::clone(cache.entry(shader.id).or_insert(Arc::new(pipeline))))
    }

    pub fn clear(&self) {
        *lock(&self.0) = FxHashMap::default();
    }
}

/// Adds what wgpu leaves unsaid when a driver's compiler refuses a user's kernel.
fn blame(shader: &Shader, error: Error) -> Error {
    let name = shader.source.name();
    match error.kind() {
        _ if !shader.is_users => error,
        // wgpu takes any failure of a Vulkan driver's compiler for the loss of the device, and keeps no text of it.
        ErrorKind::DeviceLost => {
            error!(Kernel, "{name}: the driver failed to compile the kernel, and {error}").caused_by(error)
        }
        ErrorKind::Kernel if error.to_string().contains("FXC D3DCompile error") => error!(
            Kernel,
            "{error}\nFXC, DX12's older compiler, refuses some valid WGSL; put DXC's `dxcompiler.dll` beside the \
             program, or open the GPU as `vulkan`"
        )
        .caused_by(error),
        _ => error,
    }
}

/// What a user's kernel may ask for. wgpu would refuse only some of what is past it, and as it refuses a bad shader.
fn allowance(driver: &Driver) -> Allowance {
    let (limits, has) = (&driver.limits, driver.device.features());
    let features = [
        (wgpu::Features::SHADER_F64, Capabilities::FLOAT64),
        (wgpu::Features::SHADER_F16, Capabilities::SHADER_FLOAT16),
        (wgpu::Features::SUBGROUP, Capabilities::SUBGROUP),
        (wgpu::Features::SUBGROUP_BARRIER, Capabilities::SUBGROUP_BARRIER),
    ];
    Allowance {
        features: features.into_iter().filter(|&(feature, _)| has.contains(feature)).map(|(_, it)| it).collect(),
        storage_buffers: limits.max_storage_buffers_per_shader_stage.min(MAX_BINDINGS as u32),
        workgroup_bytes: limits.max_compute_workgroup_storage_size,
        invocations: limits.max_compute_invocations_per_workgroup,
        workgroup_size: [
            limits.max_compute_workgroup_size_x,
            limits.max_compute_workgroup_size_y,
            limits.max_compute_workgroup_size_z,
        ],
    }
}

/// The shader's module, rewritten to avoid what naga's writers get wrong.
fn module_for_wgpu(shader: &Shader) -> naga::Module {
    with_loose_builtins(with_whole_pointers(without_aliases(shader.module.clone())))
}

impl Pipeline {
    fn new(device: &wgpu::Device, shader: &Arc<Shader>) -> Self {
        let label = Some(shader.source.name());
        let uniform_bytes = u64::from(shader.uniform_bytes).next_multiple_of(16).max(16);
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &layout_entries(shader, uniform_bytes),
        });
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        });
        let source = wgpu::ShaderSource::Naga(Cow::Owned(module_for_wgpu(shader)));
        let Checks { runtime: checks, zeroes_workgroup_memory } = Checks::of(shader);
        // SAFETY: users' kernels keep every check. Checked mode holds the library's shaders to a bounded number of
        // iterations and to indices within bounds, and those whose indices depend on a tensor's data keep that check.
        let module =
            unsafe { device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks) };
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: Some(&shader.entry().name),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: zeroes_workgroup_memory,
                ..Default::default()
            },
            cache: None,
        });
        Self {
            id: shader.id,
            name: shader.source.name().into(),
            raw,
            layout,
            writable: shader.writable.clone(),
            uniform_bytes,
            shader: Arc::downgrade(shader),
        }
    }
}

/// With each least size stated, a short binding is refused when it is bound, and not at submission,
/// where it would take the whole batch with it.
fn layout_entries(shader: &Shader, uniform_bytes: u64) -> Vec<wgpu::BindGroupLayoutEntry> {
    let entry = |binding, ty, least_bytes| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: ty == wgpu::BufferBindingType::Uniform,
            min_binding_size: NonZeroU64::new(least_bytes),
        },
        count: None,
    };
    let module = &shader.module;
    let storage = module.global_variables.iter().filter_map(|(_, variable)| {
        let naga::AddressSpace::Storage { access } = variable.space else {
            return None;
        };
        let read_only = !access.contains(naga::StorageAccess::STORE);
        Some(entry(
            variable.binding.as_ref()?.binding,
            wgpu::BufferBindingType::Storage { read_only },
            module.types[variable.ty].inner.size(module.to_ctx()).into(),
        ))
    });
    let uniform = entry(0, wgpu::BufferBindingType::Uniform, uniform_bytes);
    std::iter::once(uniform).chain(storage).collect()
}
