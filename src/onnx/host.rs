//! The host: a CPU device on which small constants are kept and shape arithmetic runs.

use std::sync::LazyLock;

use crate::{Device, Result};

/// The memory that a model may take on the host beyond its device's `memory_limit`, so that even the smallest limit
/// leaves room for shape arithmetic. It was chosen by reasoning.
const SPARE_BYTES: u64 = 1 << 20;

/// The shared host. It is a device of this module's own, so that work on a few numbers never shows in the statistics or
/// the trace of a model's device, and never waits for that device.
pub(super) fn host() -> Result<&'static Device> {
    static HOST: LazyLock<Result<Device>> = LazyLock::new(|| Device::builder().threads(1).open("cpu"));
    HOST.as_ref().map_err(Clone::clone)
}

/// The host for a model on `device`, whose small constants take `constant_bytes`.
///
/// Shape arithmetic can make a tensor of any size. So if `device` has a `memory_limit`, the model gets a host of its
/// own that has a limit too.
pub(super) fn host_for(device: &Device, constant_bytes: u64) -> Result<Device> {
    let Some(limit) = device.memory_limit() else { return host().cloned() };
    Device::builder().threads(1).memory_limit(limit.saturating_add(SPARE_BYTES + constant_bytes)).open("cpu")
}
