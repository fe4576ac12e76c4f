//! A read from the device that has been submitted. A caller may block on it, or poll it as a future.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Wgpu;
use super::driver::{Driver, Submission};
use super::ledger::Receipt;
use super::staging::{Staging, StagingPool};
use crate::Result;
use crate::backend::alarm::Alarm;
use crate::backend::{Readback, expect_room};

/// One staging buffer of a read, and the range of its bytes that the caller asked for.
pub(super) struct Chunk {
    pub staging: Staging,
    pub wanted: Range<usize>,
}

impl Chunk {
    /// The bytes to copy and to map, which wgpu requires to be whole words.
    pub fn copied_bytes(&self) -> u64 {
        self.wanted.end.next_multiple_of(4) as u64
    }
}

/// The idle staging buffers of one device's reads.
pub(super) struct ReadPools {
    pub data: StagingPool,
    pub receipts: StagingPool,
}

/// If it is dropped unfinished, wgpu frees the staging buffers once the device is done with them.
pub(super) struct WgpuReadback {
    driver: Arc<Driver>,
    pools: Arc<ReadPools>,
    chunks: Vec<Chunk>,
    receipt: Receipt,
    submission: Submission,
    spin: Duration,
    alarm: Alarm,
}

impl WgpuReadback {
    /// Starts to map the buffers. `submission` is the one that fills the last chunk and the receipt.
    pub fn start(gpu: &Wgpu, mut chunks: Vec<Chunk>, mut receipt: Receipt, submission: Submission) -> Result<Self> {
        let (driver, pools) = (Arc::clone(&gpu.driver), Arc::clone(&gpu.downloads));
        driver.guard(format_args!("cannot map a buffer to read it"), || {
            for chunk in &mut chunks {
                chunk.staging.map(chunk.copied_bytes());
            }
            receipt.staging.map(receipt.staging.raw.size());
        })?;
        Ok(Self { driver, pools, chunks, receipt, submission, spin: gpu.spin, alarm: Alarm::default() })
    }

    fn is_map_done(&self) -> bool {
        self.receipt.staging.is_map_done() && self.chunks.iter().all(|chunk| chunk.staging.is_map_done())
    }
}

impl Readback for WgpuReadback {
    fn poll_ready(&mut self, context: &mut Context) -> Poll<()> {
        if self.driver.poll().is_err() || self.is_map_done() {
            return Poll::Ready(());
        }
        // wgpu runs mapping callbacks only while a thread polls the device, so the alarm's thread does that. It can
        // ignore an error, because the future finds the same error when it is polled again.
        let (driver, submission) = (Arc::clone(&self.driver), self.submission);
        self.alarm.set(&self.driver.alarms, context.waker(), move || drop(driver.wait(submission)));
        Poll::Pending
    }

    fn finish(self: Box<Self>, target: &mut [u8]) -> Result<()> {
        expect_room(self.chunks.iter().map(|chunk| chunk.wanted.len()).sum(), target)?;
        let started = Instant::now();
        while !self.is_map_done() && started.elapsed() < self.spin {
            self.driver.poll()?;
            std::thread::yield_now();
        }
        while !self.is_map_done() {
            self.driver.wait(self.submission)?;
            if !self.is_map_done() {
                // Another thread's poll took our callbacks, and is about to run them.
                std::thread::yield_now();
            }
        }
        self.receipt.verify(&self.driver, &self.pools.receipts)?;
        self.driver.note_finished(self.submission, Duration::ZERO);
        let mut rest = target;
        for chunk in self.chunks {
            let (part, later) = rest.split_at_mut(chunk.wanted.len());
            chunk.staging.get(&self.driver, chunk.wanted, part)?;
            self.pools.data.give_back(chunk.staging);
            rest = later;
        }
        // A driver that lost the device meanwhile may have signalled work that it never did.
        self.driver.check_alive()
    }
}
