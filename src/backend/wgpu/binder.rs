//! Tensors' storage buffers, and a cache of the bind groups that attach them to pipelines.
//!
//! wgpu reports a bad dispatch only at submission, and then discards the whole batch, with other threads' work in it.
//! So a dispatch's bindings are fully checked here, before it is recorded.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;

use super::driver::Driver;
use super::exit::DriverCall;
use super::group_cache::{BoundRange, GroupCache, GroupKey};
use super::pipeline::Pipeline;
use crate::Result;
use crate::backend::{Binding, Memory};
use crate::error::ensure;
use crate::sync::lock;

/// Twice the storage buffers that WebGPU promises a shader.
pub(super) const MAX_BINDINGS: usize = 16;
/// Chosen by reasoning, as several times the launches in one run of a large model.
const MAX_CACHED_GROUPS: usize = 16_384;

/// The buffer behind a [`Memory`] of this backend.
pub(super) struct Storage {
    pub raw: wgpu::Buffer,
    id: u64,
    binder: Arc<Binder>,
    /// This is set when the storage is dropped. As the last field, it lasts while the buffer is freed.
    dropping: Option<DriverCall>,
}

impl Drop for Storage {
    /// Evicts the cached bind groups that use this buffer, which would otherwise keep its memory alive.
    fn drop(&mut self) {
        self.dropping = Some(DriverCall::new());
        lock(&self.binder.groups).evict_users_of(self.id);
    }
}

/// Makes and caches bind groups. The device's pool reuses buffers, so a steady loop finds all its groups in the cache.
pub(super) struct Binder {
    uniforms: wgpu::Buffer,
    max_binding_bytes: u64,
    next_id: AtomicU64,
    groups: Mutex<GroupCache<wgpu::BindGroup>>,
}

impl Binder {
    pub fn new(uniforms: wgpu::Buffer, max_binding_bytes: u64) -> Arc<Self> {
        let groups = Mutex::new(GroupCache::new(MAX_CACHED_GROUPS));
        Arc::new(Self { uniforms, max_binding_bytes, next_id: AtomicU64::new(0), groups })
    }

    /// Wraps a buffer as memory that this binder can bind.
    pub fn adopt(self: &Arc<Self>, raw: wgpu::Buffer) -> Memory {
        Memory::new(Arc::new(Storage {
            raw,
            id: self.next_id.fetch_add(1, Ordering::Relaxed),
            binder: Arc::clone(self),
            dropping: None,
        }))
    }

    /// The buffer behind `memory`. It fails unless that belongs to this backend and has at least `end` bytes.
    pub fn storage<'a>(&self, memory: &'a Memory, end: u64) -> Result<&'a Storage> {
        let storage: &Storage = memory.get()?;
        ensure!(std::ptr::eq(&*storage.binder, self), DeviceMismatch, "a buffer reached another device's backend");
        let size = storage.raw.size();
        ensure!(end <= size, InvalidArgument, "byte {end} is past the end of a buffer of {size}");
        Ok(storage)
    }

    pub fn bind(&self, driver: &Driver, pipeline: &Pipeline, bindings: &[Binding]) -> Result<wgpu::BindGroup> {
        let (name, count) = (&pipeline.name, pipeline.writable.len());
        ensure!(
            bindings.len() == count && count <= MAX_BINDINGS,
            Kernel,
            "{name}: {} buffers were given to a shader that has {count}; the most is {MAX_BINDINGS}",
            bindings.len()
        );
        let mut key = GroupKey { pipeline: pipeline.id, ranges: ArrayVec::new() };
        for Binding { memory, bytes } in bindings {
            key.ranges.push(BoundRange { storage: self.storage(memory, bytes.end)?.id, bytes: bytes.clone() });
        }
        if let Some(group) = lock(&self.groups).get(&key) {
            return Ok(group.clone());
        }
        self.check(pipeline, &key.ranges)?;
        let group = self.create(driver, pipeline, bindings)?;
        lock(&self.groups).insert(key, group.clone());
        Ok(group)
    }

    pub fn trim(&self) {
        *lock(&self.groups) = GroupCache::new(MAX_CACHED_GROUPS);
    }

    /// Checks the rules that wgpu enforces only at submission, and a portable device's binding limit, which it never
    /// sees.
    fn check(&self, pipeline: &Pipeline, ranges: &[BoundRange]) -> Result<()> {
        let (name, most) = (&pipeline.name, self.max_binding_bytes);
        for ((range, &writable), binding) in ranges.iter().zip(&pipeline.writable).zip(1..) {
            let bytes = range.bytes.end.saturating_sub(range.bytes.start);
            ensure!(
                (1..=most).contains(&bytes),
                Unsupported,
                "{name}: binding {binding} has {bytes} bytes, and this device binds 1 to {most}"
            );
            let sharers = ranges.iter().filter(|other| other.storage == range.storage);
            ensure!(
                !writable || sharers.count() == 1,
                Kernel,
                "{name}: the buffer written through binding {binding} is bound twice"
            );
        }
        Ok(())
    }

    fn create(&self, driver: &Driver, pipeline: &Pipeline, bindings: &[Binding]) -> Result<wgpu::BindGroup> {
        let entry = |binding, buffer, offset, bytes| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer,
                offset,
                size: NonZeroU64::new(bytes),
            }),
        };
        let mut entries = vec![entry(0, &self.uniforms, 0, pipeline.uniform_bytes)];
        for (Binding { memory, bytes }, binding) in bindings.iter().zip(1..) {
            let buffer = &memory.get::<Storage>()?.raw;
            entries.push(entry(binding, buffer, bytes.start, bytes.end - bytes.start));
        }
        let name = &pipeline.name;
        driver.guard(format_args!("{name}: cannot bind its buffers"), || {
            driver.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries: &entries,
            })
        })
    }
}
