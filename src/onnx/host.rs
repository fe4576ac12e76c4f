//! The device that shape arithmetic runs on.

use std::sync::LazyLock;

use crate::{Device, Result};

/// What a model may take on the host beyond its device's limit, so that even the smallest limit leaves it room.
const SPARE_BYTES: u64 = 1 << 20;

/// A CPU device of this module's own, so that work on a few numbers never shows in a model's device or waits for it.
pub(super) fn host() -> Result<&'static Device> {
    static HOST: LazyLock<Result<Device>> = LazyLock::new(|| Device::builder().threads(1).open("cpu"));
    HOST.as_ref().map_err(Clone::clone)
}

/// The host of a model on `device`, whose small constants take `constant_bytes` there.
///
/// Shape arithmetic can make a tensor of any size, so under a `memory_limit` the model gets a host with a limit too.
pub(super) fn host_for(device: &Device, constant_bytes: u64) -> Result<Device> {
    let Some(limit) = device.memory_limit() else { return host().cloned() };
    Device::builder().threads(1).memory_limit(limit.saturating_add(SPARE_BYTES + constant_bytes)).open("cpu")
}
