//! A model's copies, and the lease that gives one caller the use of one copy.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::slots::{Method, Request, Slots};
use crate::{Device, Result};

/// A copy of a model on each device of a [`DevicePool`](super::DevicePool). Clones are cheap, and share the copies.
pub struct Replicas<M>(Arc<Shared<M>>);

struct Shared<M> {
    slots: Slots,
    models: Vec<M>,
}

/// One copy of the model, taken until this is dropped: see [`Replicas::lease`]. It dereferences to the model.
#[must_use = "the device is free again as soon as the lease is dropped"]
pub struct Lease<M> {
    replicas: Replicas<M>,
    pub(super) slot: usize,
}

impl<M> Replicas<M> {
    pub(super) fn new(devices: Vec<Device>, models: Vec<M>) -> Self {
        Self(Arc::new(Shared { slots: Slots::new(devices), models }))
    }

    /// The devices that have not been lost.
    pub fn devices(&self) -> Vec<Device> {
        self.0.slots.devices.iter().filter(|device| device.check_alive().is_ok()).cloned().collect()
    }

    /// Waits for a free copy, in turn with other callers. No two leases ever have one copy.
    ///
    /// # Errors
    ///
    /// [`DeviceLost`](crate::ErrorKind::DeviceLost) when every device has been lost, and
    /// [`Deadlock`](crate::ErrorKind::Deadlock) when every copy is held by a thread that is itself waiting for a copy,
    /// as when one thread keeps every lease and asks for another. A rayon job also gets it when its pool runs no long
    /// job. Either comes only after ten seconds in which no lease was freed and nothing was launched.
    ///
    /// Any other holder is waited for without limit. So do not hold a lease while waiting for
    /// other work that needs one.
    pub fn lease(&self) -> Result<Lease<M>> {
        self.lease_in(&self.slots().start_request(Method::Lease), &[])
    }

    /// A free copy, or `None` if all are busy. It fails only when every device has been lost.
    pub fn try_lease(&self) -> Result<Option<Lease<M>>> {
        Ok(self.0.slots.try_take()?.map(|slot| Lease { replicas: self.clone(), slot }))
    }

    pub(super) fn lease_in(&self, request: &Request, refused: &[usize]) -> Result<Lease<M>> {
        Ok(Lease { slot: request.take(refused)?, replicas: self.clone() })
    }

    pub(super) fn slots(&self) -> &Slots {
        &self.0.slots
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
        self.replicas.slots().note_use(self.slot);
        &self.replicas.0.slots.devices[self.slot]
    }
}

impl<M> Deref for Lease<M> {
    type Target = M;

    fn deref(&self) -> &M {
        self.replicas.slots().note_use(self.slot);
        &self.replicas.0.models[self.slot]
    }
}

impl<M> Drop for Lease<M> {
    fn drop(&mut self) {
        self.replicas.0.slots.release(self.slot);
    }
}

impl<M> fmt::Debug for Lease<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(self.device()).finish()
    }
}
