//! A model's copies, and the loan of one of them.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::seats::{Asker, Seats};
use crate::{Device, Result};

/// A copy of a model on each device of a [`DevicePool`](super::DevicePool). Clones are cheap, and share the copies.
pub struct Replicas<M>(Arc<Shared<M>>);

struct Shared<M> {
    seats: Seats,
    models: Vec<M>,
}

/// One copy of the model, which nobody else gets until this is dropped. It dereferences to the model.
#[must_use = "the device is free again as soon as the lease is dropped"]
pub struct Lease<M> {
    replicas: Replicas<M>,
    pub(super) seat: usize,
    asker: Asker,
}

impl<M> Replicas<M> {
    pub(super) fn new(devices: Vec<Device>, models: Vec<M>) -> Self {
        Self(Arc::new(Shared { seats: Seats::new(devices), models }))
    }

    /// The devices that have not been lost.
    pub fn devices(&self) -> Vec<Device> {
        self.0.seats.devices.iter().filter(|device| device.check_alive().is_ok()).cloned().collect()
    }

    /// Waits for a free copy, in turn with other callers. It fails only when every device has been lost.
    ///
    /// As with a mutex, a thread that keeps every lease and asks for another waits for ever. Rayon can put its threads
    /// in that place by stealing work. So a rayon thread shares a lease that it already holds, and another rayon
    /// thread's once nothing has happened on any of the devices for a second.
    pub fn lease(&self) -> Result<Lease<M>> {
        self.lease_for(Asker::this_thread(), &[])
    }

    /// A free copy, or `None` if all are busy. It fails only when every device has been lost.
    pub fn try_lease(&self) -> Result<Option<Lease<M>>> {
        let asker = Asker::this_thread();
        Ok(self.0.seats.try_take(asker)?.map(|seat| Lease { replicas: self.clone(), seat, asker }))
    }

    pub(super) fn lease_for(&self, asker: Asker, refused: &[usize]) -> Result<Lease<M>> {
        Ok(Lease { seat: self.0.seats.take(asker, refused)?, replicas: self.clone(), asker })
    }
}

impl<M> Clone for Replicas<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> fmt::Debug for Replicas<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replicas").field(&self.devices()).finish()
    }
}

impl<M> Lease<M> {
    /// The device that this copy is on.
    pub fn device(&self) -> &Device {
        &self.replicas.0.seats.devices[self.seat]
    }
}

impl<M> Deref for Lease<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.replicas.0.models[self.seat]
    }
}

impl<M> Drop for Lease<M> {
    fn drop(&mut self) {
        self.replicas.0.seats.give_back(self.seat, self.asker);
    }
}

impl<M> fmt::Debug for Lease<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(self.device()).finish()
    }
}
