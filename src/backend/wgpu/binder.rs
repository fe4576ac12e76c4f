//! Storage buffers, and the bind groups that show them to a pipeline.
//!
//! wgpu reports a bad dispatch at submission and discards its whole batch, other threads' work
//! included. So all that could be wrong with one is found here, before it is recorded.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::driver::Driver;
use super::pipeline::Pipeline;
use crate::Result;
use crate::backend::{Binding, Memory};
use crate::error::ensure;
use crate::sync::lock;

/// Twice the storage buffers that WebGPU promises a shader.
pub(super) const MAX_BINDINGS: usize = 16;
/// Several times the launches of a large model's run. A full cache starts again.
const MAX_CACHED_GROUPS: usize = 4096;

/// An allocation for tensors.
pub(super) struct Storage {
    pub raw: wgpu::Buffer,
    id: u64,
    binder: Arc<Binder>,
}

impl Drop for Storage {
    /// A cached bind group would keep the memory alive.
    fn drop(&mut self) {
        let mut groups = lock(&self.binder.groups);
        groups.retain(|key, _| key.windows.iter().all(|window| window.storage != self.id));
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    pipeline: u64,
    windows: ArrayVec<Window, MAX_BINDINGS>,
}

#[derive(PartialEq, Eq, Hash)]
struct Window {
    storage: u64,
    start: u64,
    end: u64,
}

/// Pooled buffers come round again, so a steady loop finds all its bind groups here.
pub(super) struct Binder {
    uniforms: wgpu::Buffer,
    max_binding_bytes: u64,
    next_id: AtomicU64,
    groups: Mutex<FxHashMap<Key, wgpu::BindGroup>>,
}

impl Binder {
    pub fn new(uniforms: wgpu::Buffer, max_binding_bytes: u64) -> Arc<Self> {
        Arc::new(Self { uniforms, max_binding_bytes, next_id: AtomicU64::new(0), groups: Mutex::default() })
    }

    pub fn adopt(self: &Arc<Self>, raw: wgpu::Buffer) -> Memory {
        Memory::new(Arc::new(Storage {
            raw,
            id: self.next_id.fetch_add(1, Ordering::Relaxed),
            binder: Arc::clone(self),
        }))
    }

    /// The buffer behind `memory`, if it is this device's own and has `end` bytes.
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
        let mut key = Key { pipeline: pipeline.id, windows: ArrayVec::new() };
        for Binding { memory, bytes } in bindings {
            key.windows.push(Window {
                storage: self.storage(memory, bytes.end)?.id,
                start: bytes.start,
                end: bytes.end,
            });
        }
        if let Some(group) = lock(&self.groups).get(&key) {
            return Ok(group.clone());
        }
        self.check(pipeline, &key.windows)?;
        let group = self.create(driver, pipeline, bindings)?;
        let mut groups = lock(&self.groups);
        if groups.len() >= MAX_CACHED_GROUPS {
            groups.clear();
        }
        groups.insert(key, group.clone());
        Ok(group)
    }

    pub fn trim(&self) {
        *lock(&self.groups) = FxHashMap::default();
    }

    /// What wgpu would let through until submission, or for good on a portable device.
    fn check(&self, pipeline: &Pipeline, windows: &[Window]) -> Result<()> {
        let (name, most) = (&pipeline.name, self.max_binding_bytes);
        for ((window, &writable), binding) in windows.iter().zip(&pipeline.writable).zip(1..) {
            let bytes = window.end.saturating_sub(window.start);
            ensure!(
                (1..=most).contains(&bytes),
                Unsupported,
                "{name}: binding {binding} has {bytes} bytes, and this device binds 1 to {most}"
            );
            let sharers = windows.iter().filter(|other| other.storage == window.storage);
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
