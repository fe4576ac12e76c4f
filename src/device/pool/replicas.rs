//! A model's copies, and the loan of one of them.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::seats::{Seats, in_rayon};
use crate::{Device, Result};

/// A copy of a model on each device of a [`DevicePool`](super::DevicePool). Clones are cheap, and share the copies.
pub struct Replicas<M>(Arc<Shared<M>>);

struct Shared<M> {
    seats: Seats,
    models: Vec<M>,
}

/// One copy of the model, taken until this is dropped: see [`Replicas::lease`]. It dereferences to the model.
#[must_use = "the device is free again as soon as the lease is dropped"]
pub struct Lease<M> {
    replicas: Replicas<M>,
    pub(super) seat: usize,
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
    /// As with a mutex, a thread that keeps every lease and asks for another waits for ever. Parallel work that is
    /// started under a lease can put rayon's threads in that place. So a rayon thread that has seen no lease move and
    /// no launch for two seconds logs a warning and shares a copy. Other threads never do.
    pub fn lease(&self) -> Result<Lease<M>> {
        self.lease_for(in_rayon(), &[])
    }

    /// A free copy, or `None` if all are busy. It fails only when every device has been lost.
    pub fn try_lease(&self) -> Result<Option<Lease<M>>> {
        Ok(self.0.seats.try_take()?.map(|seat| Lease { replicas: self.clone(), seat }))
    }

    pub(super) fn lease_for(&self, may_share: bool, refused: &[usize]) -> Result<Lease<M>> {
        Ok(Lease { seat: self.0.seats.take(may_share, refused)?, replicas: self.clone() })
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
        self.replicas.0.seats.give_back(self.seat);
    }
}

impl<M> fmt::Debug for Lease<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(self.device()).finish()
    }
}
