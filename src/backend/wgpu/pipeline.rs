//! Compiles shaders to wgpu compute pipelines, and caches them for each driver device.

mod aliases;
mod cache;
#[cfg(test)]
mod hlsl_tests;
mod matrix_bounds;

use std::borrow::Cow;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, Weak};

use naga::valid::Capabilities;
use rustc_hash::FxHashMap;

use self::aliases::without_aliases;
use self::cache::CachedPipeline;
use self::matrix_bounds::with_checked_matrices;
use super::arguments::with_whole_pointers;
use super::binder::MAX_BINDINGS;
use super::builtins::with_unpacked_builtins;
use super::checks::Checks;
use super::driver::Driver;
use super::speed::MeasuredBudget;
use crate::backend::portable::ShaderLimits;
use crate::error::error;
use crate::kernel::Shader;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

pub(super) struct Pipeline {
    /// The id of the shader that it was compiled from.
    pub id: u64,
    pub name: String,
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub writable: Vec<bool>,
    /// The size of the uniform binding. It is never zero, since a binding cannot be empty.
    pub uniform_bytes: u64,
    /// Absent for a user's kernel, whose work is only a guess: one launch says nothing about how long the next takes.
    pub budget: Option<Arc<MeasuredBudget>>,
    shader: Weak<Shader>,
}

/// The pipelines, by shader id. An entry is removed after its shader is dropped, so the shader caches bound this one
/// too.
#[derive(Default)]
pub(super) struct Pipelines(Mutex<FxHashMap<u64, Arc<Pipeline>>>);

impl Pipelines {
    /// Compiles outside the lock, so that no thread waits for another's shader. Two threads may compile the same one.
    pub fn get(&self, driver: &Driver, shader: &Arc<Shader>) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.0).get(&shader.id) {
            return Ok(Arc::clone(pipeline));
        }
        let name = shader.source.name();
        if shader.is_users {
            shader_limits(driver).check(shader, "this GPU")?;
            super::matrices::expect_translatable(shader, driver.device.adapter_info().backend)?;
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

/// Adds the likely cause and the way out to the error for a user's kernel that a driver's compiler refused.
fn blame(shader: &Shader, error: Error) -> Error {
    let name = shader.source.name();
    match error.kind() {
        _ if !shader.is_users => error,
        // wgpu reports any failure of a Vulkan driver's compiler as a lost device, and drops the compiler's message.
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

/// The device's limits for a user's kernel. They are checked here because wgpu enforces only some of them, and reports
/// those as an invalid shader, which would not let the kernel fall back.
fn shader_limits(driver: &Driver) -> ShaderLimits {
    let (limits, has) = (&driver.limits, driver.device.features());
    let features = [
        (wgpu::Features::SHADER_F64, Capabilities::FLOAT64),
        (wgpu::Features::SHADER_F16, Capabilities::SHADER_FLOAT16),
        (wgpu::Features::SUBGROUP, Capabilities::SUBGROUP),
        (wgpu::Features::SUBGROUP_BARRIER, Capabilities::SUBGROUP_BARRIER),
    ];
    ShaderLimits {
        features: features.into_iter().filter(|&(feature, _)| has.contains(feature)).map(|(_, it)| it).collect(),
        matrices: driver.matrices.get().and_then(|support| support.proven()),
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
    with_unpacked_builtins(with_whole_pointers(without_aliases(with_checked_matrices(shader))))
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
        // SAFETY: a shader without a check must not need it. Users' kernels keep every check. The library's shaders are
        // tested in checked mode, which fails on an unbounded loop or an access out of bounds, and those that index by
        // a tensor's data keep their bounds checks.
        let module =
            unsafe { device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks) };
        let cached = CachedPipeline::load(device, shader);
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: Some(&shader.entry().name),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: zeroes_workgroup_memory,
                ..Default::default()
            },
            cache: cached.as_ref().map(|cached| &cached.raw),
        });
        cached.into_iter().for_each(CachedPipeline::store);
        Self {
            id: shader.id,
            name: shader.source.name().into(),
            raw,
            layout,
            writable: shader.writable.clone(),
            uniform_bytes,
            budget: (!shader.is_users).then(Arc::default),
            shader: Arc::downgrade(shader),
        }
    }
}

/// The bind group's layout. It states each binding's minimum size, so that wgpu refuses a short binding when the group
/// is made. Otherwise wgpu would refuse it at submission, and discard the whole batch.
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
