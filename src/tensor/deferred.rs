//! Deferred evaluation. A tensor's storage is either a buffer, or a pending chain that fills one when it is first
//! needed.

use std::sync::{Mutex, OnceLock};

use super::Tensor;
use super::pending_chain::PendingChain;
use super::shared::{Reusable, Shared, spare};
use crate::device::{Buffer, Waiting};
use crate::error::error;
use crate::sync::lock;
use crate::{Device, Result};

/// The storage that a tensor shares with its clones and views: a buffer, or a pending chain with a dense result.
pub(super) struct Storage {
    pub device: Device,
    buffer: OnceLock<Shared<Buffer>>,
    /// This is cleared once `buffer` is set, which releases the chain's inputs.
    chain: Mutex<Option<PendingChain>>,
}

impl Reusable for Storage {
    spare!(Storage);
}

impl Reusable for Buffer {
    spare!(Buffer);
}

impl Storage {
    pub fn ready(buffer: Buffer, device: &Device) -> Self {
        Self { device: device.clone(), buffer: OnceLock::from(Shared::new(buffer)), chain: Mutex::new(None) }
    }

    pub fn deferred(chain: PendingChain, device: &Device) -> Self {
        Self { device: device.clone(), buffer: OnceLock::new(), chain: Mutex::new(Some(chain)) }
    }

    /// The buffer. If the chain is still pending, this launches it.
    #[inline]
    pub fn buffer(&self, waiting: Waiting) -> Result<&Shared<Buffer>> {
        self.buffer.get().map_or_else(|| self.evaluate(waiting), Ok)
    }

    /// Launches the pending chain, and publishes its result.
    ///
    /// On a GPU the lock is released during the launch, so two threads may both run the chain, and the first to finish
    /// publishes. On the CPU a chain may overwrite an input, so it must run only once, and other threads wait on the
    /// lock. That cannot deadlock, because a thread that waits for a CPU launch runs no unrelated job meanwhile.
    fn evaluate(&self, waiting: Waiting) -> Result<&Shared<Buffer>> {
        let mut slot = lock(&self.chain);
        if let Some(chain) = slot.as_mut().filter(|_| self.buffer.get().is_none()) {
            if self.device.runs_on_host() {
                let made = match chain.overwrite_an_input(&self.device)? {
                    Some(overwritten) => overwritten,
                    None => Shared::new(chain.evaluate(&self.device, waiting)?),
                };
                self.buffer.get_or_init(|| made);
            } else {
                let chain = chain.clone();
                drop(slot);
                let made = chain.evaluate(&self.device, waiting)?;
                self.buffer.get_or_init(|| Shared::new(made));
                slot = lock(&self.chain);
            }
        }
        *slot = None;
        self.buffer.get().ok_or_else(|| error!(Kernel, "a tensor has neither a buffer nor a pending chain"))
    }

    pub fn pending(&self) -> Option<PendingChain> {
        if self.buffer.get().is_some() { None } else { lock(&self.chain).clone() }
    }

    /// Whether evaluating the chain might fall back to the CPU, which would wait for the device.
    pub fn may_fall_back(&self) -> bool {
        self.pending().is_some_and(|chain| chain.may_fall_back(&self.device))
    }
}

impl Shared<Storage> {
    /// The buffer, if it has been computed, no other tensor or chain holds it, and it was never lent to the app.
    pub fn exclusive(&mut self) -> Option<&mut Buffer> {
        self.get_mut()?.buffer.get_mut()?.exclusive()
    }
}

impl Shared<Buffer> {
    /// The buffer, if no other tensor or chain holds it, and it was never lent to the app.
    pub fn exclusive(&mut self) -> Option<&mut Buffer> {
        self.get_mut().filter(|buffer| !buffer.is_lent())
    }
}

impl Tensor {
    /// Launches this tensor's deferred elementwise ops, and returns the tensor. It does not wait for the device.
    ///
    /// On the CPU, the result reuses the memory of an input with the same dtype and layout, if no tensor holds that
    /// input any more.
    pub fn eval(&self) -> Result<Tensor> {
        self.device().check_alive()?;
        self.storage.buffer(Waiting::Allowed)?;
        Ok(self.clone())
    }
}
