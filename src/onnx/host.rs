//! The device that shape arithmetic runs on.

use std::sync::LazyLock;

use crate::{Device, Result};

/// A CPU device of this module's own, so that work on a few numbers never shows in a model's device or waits for it.
pub(super) fn host() -> Result<&'static Device> {
    static HOST: LazyLock<Result<Device>> = LazyLock::new(|| Device::builder().threads(1).open("cpu"));
    HOST.as_ref().map_err(Clone::clone)
}
