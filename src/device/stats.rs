//! A device's counters, and the public snapshot of them.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Device;

/// A device's counters since it was opened, and its memory now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Shader dispatches and calls of tuned kernels.
    pub launches: u64,
    /// Ops that ran on the CPU because this device could not run them.
    pub fallbacks: u64,
    /// Times that a fused node of an ONNX model ran unfused, in whole or in part. A [`Trace`](crate::Trace) says why.
    pub declined_fusions: u64,
    /// Shader variants prepared for this device.
    pub compilations: u64,
    /// Times that `assign` or a kernel's `update` had to copy a tensor first, because its buffer was shared.
    pub copies_on_write: u64,
    /// Memory that tensors hold, in the sizes that the pool rounds to.
    pub bytes_in_use: u64,
    /// `bytes_in_use` plus the idle memory that is kept for reuse. This is what `memory_limit` bounds.
    pub bytes_reserved: u64,
    /// The most that `bytes_in_use` has been.
    pub peak_bytes: u64,
    /// Bytes copied from the program to the device.
    pub bytes_uploaded: u64,
    /// Bytes of tensors copied from the device to the program.
    pub bytes_downloaded: u64,
}

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub(super) struct Counters {
    pub launches: Counter,
    pub fallbacks: Counter,
    pub declined_fusions: Counter,
    pub compilations: Counter,
    copies_on_write: Counter,
    pub bytes_uploaded: Counter,
    pub bytes_downloaded: Counter,
}

impl Device {
    /// The counters and the memory use, over every thread that uses the device.
    pub fn stats(&self) -> Stats {
        let (counters, usage) = (&self.core.counters, self.core.pool.usage());
        Stats {
            launches: counters.launches.get(),
            fallbacks: counters.fallbacks.get(),
            declined_fusions: counters.declined_fusions.get(),
            compilations: counters.compilations.get(),
            copies_on_write: counters.copies_on_write.get(),
            bytes_in_use: usage.in_use,
            bytes_reserved: usage.in_use + usage.idle,
            peak_bytes: usage.peak,
            bytes_uploaded: counters.bytes_uploaded.get(),
            bytes_downloaded: counters.bytes_downloaded.get(),
        }
    }

    pub(crate) fn count_copy_on_write(&self) {
        self.count(|counters| &counters.copies_on_write, 1);
    }

    /// Adds to one of the counters, unless this handle makes a dry run.
    #[inline]
    pub(super) fn count(&self, counter: impl FnOnce(&Counters) -> &Counter, amount: u64) {
        if self.dry_run().is_none() {
            counter(&self.core.counters).add(amount);
        }
    }
}
