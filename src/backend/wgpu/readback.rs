//! Bytes on their way to the host, for a caller that blocks or one that polls a future.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::driver::{Driver, Submission};
use super::ledger::Receipt;
use super::staging::{Staging, StagingPool};
use crate::Result;
use crate::backend::Readback;
use crate::backend::alarm::Alarm;
use crate::error::ensure;

/// A staging buffer that is being mapped, and the part of it that was asked for.
pub(super) struct Piece {
    pub staging: Staging,
    pub wanted: Range<usize>,
}

impl Piece {
    /// Copies and mappings are of whole words.
    pub fn copied_bytes(&self) -> u64 {
        self.wanted.end.next_multiple_of(4) as u64
    }
}

/// The idle staging buffers of one device's reads.
pub(super) struct Pools {
    pub data: StagingPool,
    pub receipts: StagingPool,
}

/// Dropping it frees the staging buffers once the device is done with them.
pub(super) struct Download {
    driver: Arc<Driver>,
    pools: Arc<Pools>,
    pieces: Vec<Piece>,
    receipt: Receipt,
    submission: Submission,
    alarm: Alarm,
}

impl Download {
    /// `submission` is the one that fills the last of the pieces, and the receipt.
    pub fn start(
        driver: Arc<Driver>,
        pools: Arc<Pools>,
        mut pieces: Vec<Piece>,
        mut receipt: Receipt,
        submission: Submission,
    ) -> Result<Self> {
        driver.guard(format_args!("cannot map a buffer to read it"), || {
            for piece in &mut pieces {
                piece.staging.map(piece.copied_bytes());
            }
            receipt.staging.map(receipt.staging.raw.size());
        })?;
        Ok(Self { driver, pools, pieces, receipt, submission, alarm: Alarm::default() })
    }

    fn is_settled(&self) -> bool {
        self.receipt.staging.is_settled() && self.pieces.iter().all(|piece| piece.staging.is_settled())
    }
}

impl Readback for Download {
    fn poll_ready(&mut self, context: &mut Context) -> Poll<()> {
        if self.driver.poll().is_err() || self.is_settled() {
            return Poll::Ready(());
        }
        // wgpu calls back only while someone polls it. The future meets any error itself, when it is polled again.
        let (driver, submission) = (Arc::clone(&self.driver), self.submission);
        self.alarm.set(&self.driver.alarms, context.waker(), move || drop(driver.wait(submission)));
        Poll::Pending
    }

    fn finish(self: Box<Self>, target: &mut [u8]) -> Result<()> {
        let length: usize = self.pieces.iter().map(|piece| piece.wanted.len()).sum();
        ensure!(
            length == target.len(),
            InvalidArgument,
            "a read of {length} bytes was given room for {}",
            target.len()
        );
        while !self.is_settled() {
            self.driver.wait(self.submission)?;
            if !self.is_settled() {
                // Another thread's poll took our callbacks, and is about to run them.
                std::thread::yield_now();
            }
        }
        self.receipt.verify(&self.driver, &self.pools.receipts)?;
        let mut rest = target;
        for piece in self.pieces {
            let (part, later) = rest.split_at_mut(piece.wanted.len());
            piece.staging.get(&self.driver, piece.wanted, part)?;
            self.pools.data.give_back(piece.staging);
            rest = later;
        }
        // A driver that gave up may have signalled work that it never did.
        self.driver.check_alive()
    }
}
