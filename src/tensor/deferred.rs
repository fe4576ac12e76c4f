//! Deferral: a tensor's storage is a buffer, or the recipe that makes one when something needs it.

use std::sync::{Mutex, OnceLock};

use super::Tensor;
use super::recipe::Recipe;
use super::shared::{Reusable, Shared, spare};
use crate::device::{Buffer, Waiting};
use crate::error::error;
use crate::sync::lock;
use crate::{Device, Result};

/// What views share: a buffer, or the recipe for one with no gaps.
pub(super) struct Storage {
    pub device: Device,
    buffer: OnceLock<Shared<Buffer>>,
    /// Taken away once `buffer` is set, which lets go of the inputs.
    recipe: Mutex<Option<Recipe>>,
}

impl Reusable for Storage {
    spare!(Storage);
}

impl Reusable for Buffer {
    spare!(Buffer);
}

impl Storage {
    pub fn ready(buffer: Buffer, device: &Device) -> Self {
        Self { device: device.clone(), buffer: OnceLock::from(Shared::new(buffer)), recipe: Mutex::new(None) }
    }

    pub fn deferred(recipe: Recipe, device: &Device) -> Self {
        Self { device: device.clone(), buffer: OnceLock::new(), recipe: Mutex::new(Some(recipe)) }
    }

    /// The buffer, launching its recipe if nobody has.
    #[inline]
    pub fn buffer(&self, waiting: Waiting) -> Result<&Shared<Buffer>> {
        self.buffer.get().map_or_else(|| self.evaluate(waiting), Ok)
    }

    /// On a GPU, racing threads may both launch a recipe, and the first to end publishes. On the CPU a recipe may
    /// overwrite an input, so the others wait. That cannot deadlock: a launch there runs no foreign job meanwhile.
    fn evaluate(&self, waiting: Waiting) -> Result<&Shared<Buffer>> {
        let mut slot = lock(&self.recipe);
        if let Some(recipe) = slot.as_mut().filter(|_| self.buffer.get().is_none()) {
            if self.device.runs_on_host() {
                let made = match recipe.overwrite_an_input(&self.device)? {
                    Some(overwritten) => overwritten,
                    None => Shared::new(recipe.evaluate(&self.device, waiting)?),
                };
                self.buffer.get_or_init(|| made);
            } else {
                let recipe = recipe.clone();
                drop(slot);
                let made = recipe.evaluate(&self.device, waiting)?;
                self.buffer.get_or_init(|| Shared::new(made));
                slot = lock(&self.recipe);
            }
        }
        *slot = None;
        self.buffer.get().ok_or_else(|| error!(Kernel, "a tensor has neither a buffer nor a recipe"))
    }

    pub fn pending(&self) -> Option<Recipe> {
        if self.buffer.get().is_some() { None } else { lock(&self.recipe).clone() }
    }

    /// Whether making the buffer might fall back to the CPU, which waits for the device.
    pub fn may_fall_back(&self) -> bool {
        self.pending().is_some_and(|recipe| recipe.may_fall_back(&self.device))
    }
}

impl Shared<Storage> {
    /// The buffer, if it exists and nothing else holds it, the app included.
    pub fn exclusive(&mut self) -> Option<&mut Buffer> {
        self.get_mut()?.buffer.get_mut()?.exclusive()
    }
}

impl Shared<Buffer> {
    /// The buffer, if nothing else holds it, the app included.
    pub fn exclusive(&mut self) -> Option<&mut Buffer> {
        self.get_mut().filter(|buffer| !buffer.is_lent())
    }
}

impl Tensor {
    /// Launches the elementwise ops that this tensor still waits for, and returns it. It does not wait for the device.
    ///
    /// On the CPU the result takes the memory of an input of its dtype and layout, if no tensor holds that any more.
    pub fn eval(&self) -> Result<Tensor> {
        self.device().check_alive()?;
        self.storage.buffer(Waiting::Allowed)?;
        Ok(self.clone())
    }
}
