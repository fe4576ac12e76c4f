//! From WGSL text to a validated naga module, with its bindings.

mod double_words;
mod dump;
mod library;
mod source;

use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use dump::dump;
pub(crate) use library::{Item, Library};
pub(crate) use source::Source;

use crate::Result;
use crate::error::error;

/// A compute shader with one entry point.
///
/// Everything is in group 0. Binding 0 is the uniform, and storage buffers follow from binding 1 with no gap.
pub(crate) struct Shader {
    /// Unique in the process, for backends to cache by.
    #[cfg_attr(not(feature = "wgpu"), expect(dead_code))]
    pub id: u64,
    pub source: Source,
    pub module: naga::Module,
    pub info: naga::valid::ModuleInfo,
    /// For each storage buffer, in binding order, whether the shader may write it.
    pub writable: Vec<bool>,
    /// The size of the uniform.
    pub uniform_bytes: u32,
}

impl Shader {
    pub fn parse(source: Source) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let refuse = |text: String| error!(Kernel, "{}: the shader is not valid:\n{text}", source.name());
        let module = naga::front::wgsl::parse_str(source.text())
            .map(double_words::with_direct_bitcasts)
            .map_err(|fault| refuse(fault.emit_to_string(source.text())))?;
        let info = naga::valid::Validator::new(naga::valid::ValidationFlags::all(), naga::valid::Capabilities::all())
            .validate(&module)
            .map_err(|fault| refuse(fault.emit_to_string(source.text())))?;
        if module.entry_points.len() != 1 {
            return Err(refuse(format!("it has {} entry points, and needs one", module.entry_points.len())));
        }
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
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), source, module, info, writable, uniform_bytes })
    }

    pub fn entry(&self) -> &naga::EntryPoint {
        &self.module.entry_points[0]
    }
}
