//! Keeps the code that a Vulkan driver compiles for the library's shaders, so that a later process need not compile it
//! again where the driver's own cache is off or has dropped it.
//!
//! Each shader has a pipeline cache and a file of its own. So processes never have to merge their files, nothing is left
//! to save at exit, and a process loads only what it runs.

use crate::backend::code_cache::CodeCache;
use crate::kernel::Shader;

static FILES: CodeCache = CodeCache::new("pipelines-1", "bin");
/// The size of a cache that holds only wgpu's header and Vulkan's. Lavapipe never gives more.
const EMPTY_BYTES: usize = 64 + 32;

/// The pipeline cache for one compilation.
pub(super) struct CachedPipeline {
    pub raw: wgpu::PipelineCache,
    key: String,
    /// The size of the data that the file had.
    loaded_bytes: usize,
}

impl CachedPipeline {
    /// `None` if the device has no pipeline caches, or for a user's kernel, whose text does not show its `override`s.
    pub fn load(device: &wgpu::Device, shader: &Shader) -> Option<Self> {
        if shader.is_users || !device.features().contains(wgpu::Features::PIPELINE_CACHE) {
            return None;
        }
        let wgpu::AdapterInfo { vendor, device: model, driver, driver_info, .. } = device.adapter_info();
        let (version, bits, text) = (env!("CARGO_PKG_VERSION"), usize::BITS, shader.source.text());
        let key = format!("{version}, {bits} bits, {vendor:x}:{model:x}, {driver} {driver_info}\n{text}");
        let data = FILES.read(&key);
        let descriptor = wgpu::PipelineCacheDescriptor { label: None, data: data.as_deref(), fallback: true };
        // SAFETY: the data came from `get_data` on this model of GPU and this driver, since the file has that key and
        // its checksum matched.
        let raw = unsafe { device.create_pipeline_cache(&descriptor) };
        Some(Self { raw, key, loaded_bytes: data.map_or(0, |data| data.len()) })
    }

    /// Writes the file, if the compilation added code to the cache.
    pub fn store(self) {
        if let Some(data) =
            self.raw.get_data().filter(|data| data.len() > EMPTY_BYTES && data.len() != self.loaded_bytes)
        {
            FILES.write(&self.key, &data);
        }
    }
}
