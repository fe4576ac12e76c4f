//! Turns WGSL text into a [`Shader`]: a validated naga module with its bindings, which is what backends compile.
//!
//! The library's shaders are linked from items in `shaders/` by a [`Library`], into a [`Source`]. A user's kernel goes
//! through [`user`], which checks it and brings it into the same form.

mod cooperative;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod data_flow;
mod double_words;
mod dump;
#[cfg(feature = "cuda")]
mod identities;
mod ir;
mod library;
mod scalar;
mod source;
mod unroll;
pub(crate) mod user;

use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use cooperative::{ItemIndex, MatrixNeeds, MatrixStart, MatrixType};
pub(crate) use dump::dump;
pub(crate) use ir::leaf_types;
pub(crate) use library::{Item, Library};
pub(crate) use scalar::ScalarType;
pub(crate) use source::Source;

use crate::Result;
use crate::error::error;

/// A compute shader with one entry point.
///
/// Everything is in group 0. Binding 0 is the uniform, and storage buffers follow from binding 1 with no gap.
#[derive(Clone)]
pub(crate) struct Shader {
    /// Unique in the process, so that backends can use it as a cache key.
    pub id: u64,
    pub source: Source,
    pub module: naga::Module,
    pub info: naga::valid::ModuleInfo,
    /// For each storage buffer, in binding order, whether the shader may write it.
    pub writable: Vec<bool>,
    /// For each storage buffer of a user's shader, how many items at the end of its binding are padding past its
    /// tensor.
    pub padding_items: Vec<u32>,
    /// The size of the uniform.
    pub uniform_bytes: u32,
    pub matrices: MatrixNeeds,
    /// Whether a user wrote the shader. Such a shader may rely on zeroed memory, loop for ever or race, and a
    /// function's name says nothing about what it computes.
    pub is_users: bool,
}

impl Shader {
    /// Parses and validates one of the library's shaders.
    pub fn parse(source: Source) -> Result<Self> {
        let module = naga::front::wgsl::parse_str(source.text())
            .map_err(|fault| invalid(&source, fault.emit_to_string(source.text())))?;
        let module = cooperative::with_stores_after_their_arguments(module);
        Self::validate(source, double_words::with_direct_bitcasts(module), false)
    }

    fn validate(source: Source, module: naga::Module, is_users: bool) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let refuse = |text: String| invalid(&source, text);
        let info = naga::valid::Validator::new(naga::valid::ValidationFlags::all(), naga::valid::Capabilities::all())
            .validate(&module)
            .map_err(|fault| refuse(fault.emit_to_string(source.text())))?;
        if module.entry_points.len() != 1 {
            return Err(refuse(format!("it has {} entry points, and needs one", module.entry_points.len())));
        }
        let matrices = MatrixNeeds::of(&module, &info)
            .map_err(|(rule, span)| refuse(format!("{rule}, at {}", source.describe(span))))?;
        let mut storage = Vec::new();
        let mut uniform_bytes = 0;
        for (_, variable) in module.global_variables.iter() {
            match (variable.space, &variable.binding) {
                (naga::AddressSpace::Storage { access }, Some(at)) => {
                    storage.push((at.binding, access.contains(naga::StorageAccess::STORE)));
                }
                (naga::AddressSpace::Uniform, _) => {
                    uniform_bytes = module.types[variable.ty].inner.size(module.to_ctx())
                }
                _ => {}
            }
        }
        storage.sort_unstable();
        let writable = storage.into_iter().map(|(_, writable)| writable).collect();
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            source,
            module,
            info,
            writable,
            padding_items: Vec::new(),
            uniform_bytes,
            matrices,
            is_users,
        })
    }

    pub fn entry(&self) -> &naga::EntryPoint {
        &self.module.entry_points[0]
    }

    /// The number of invocations in one workgroup.
    pub fn invocations(&self) -> u64 {
        self.entry().workgroup_size.iter().map(|&size| u64::from(size)).fold(1, u64::saturating_mul)
    }

    /// The bytes of workgroup memory that the shader uses. As in WebGPU, each variable is rounded up to 16 bytes.
    pub fn workgroup_bytes(&self) -> u64 {
        self.workgroup_variable_bytes().map(|bytes| bytes.next_multiple_of(16)).sum()
    }

    /// The size of each workgroup variable that the shader uses.
    pub fn workgroup_variable_bytes(&self) -> impl Iterator<Item = u64> {
        let (module, uses) = (&self.module, self.info.get_entry_point(0));
        (module.global_variables.iter())
            .filter(|(handle, it)| it.space == naga::AddressSpace::WorkGroup && !uses[*handle].is_empty())
            .map(|(_, it)| u64::from(module.types[it.ty].inner.size(module.to_ctx())))
    }
}

fn invalid(source: &Source, why: String) -> crate::Error {
    error!(Kernel, "{}: the shader is not valid:\n{why}", source.name())
}
