//! Enumerates the driver's GPUs, and reads the properties of each.

use std::ffi::{CStr, c_int};
use std::sync::LazyLock;

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::*;

use super::Version;
use super::code::Code;
use super::probe::{self, Driver};
use crate::backend::adapter::{Adapter, Api, DeviceKind};
use crate::{Error, Result};

pub(super) struct Gpu {
    pub raw: CUdevice,
    pub adapter: Adapter,
    pub capability: Version,
    pub multiprocessors: u32,
    /// The most shared memory that a block can have, if its kernel opts in.
    pub max_shared_bytes: usize,
    /// Whether the driver ends kernels that run for long, as it does on a GPU with a display.
    pub has_watchdog: bool,
}

/// The GPUs in the driver's order, which follows `CUDA_VISIBLE_DEVICES`. The first call loads the driver.
pub(super) fn gpus() -> Result<&'static [Gpu]> {
    static GPUS: LazyLock<Result<Vec<Gpu>>> = LazyLock::new(enumerate);
    GPUS.as_deref().map_err(Clone::clone)
}

/// Every GPU that CUDA may use, or why the driver cannot tell.
pub(crate) fn adapters() -> Result<Vec<Adapter>> {
    Ok(gpus()?.iter().map(|gpu| gpu.adapter.clone()).collect())
}

/// What to tell a user whose driver works and lists no GPU.
pub(crate) fn why_no_adapter() -> Error {
    probe::driver().map_or_else(|fault| fault, |driver| Code::NO_DEVICE.explain_start(driver.path))
}

fn enumerate() -> Result<Vec<Gpu>> {
    let driver = probe::driver()?;
    let mut count = 0;
    if !driver.is_empty {
        // SAFETY: the driver is initialised, and `count` is a valid place for the result.
        unsafe { (driver.functions.cuDeviceGetCount)(&mut count) }.check_start(driver.path)?;
    }
    (0..count).map(|ordinal| describe(driver, ordinal)).collect()
}

fn describe(driver: &Driver, ordinal: c_int) -> Result<Gpu> {
    let functions = &driver.functions;
    let (mut raw, mut memory, mut name) = (0, 0, [0u8; 256]);
    // SAFETY: `raw` and `memory` are valid places for the results, and `name` is longer than the 255 bytes allowed.
    unsafe {
        (functions.cuDeviceGet)(&mut raw, ordinal).check_start(driver.path)?;
        (functions.cuDeviceTotalMem_v2)(&mut memory, raw).check_start(driver.path)?;
        (functions.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, raw).check_start(driver.path)?;
    }
    let query = |attribute| {
        let mut value = 0;
        // SAFETY: `raw` came from `cuDeviceGet`, and `value` is a valid place for the result.
        unsafe { (functions.cuDeviceGetAttribute)(&mut value, attribute, raw) }
            .check_start(driver.path)
            .map(|()| value as u32)
    };
    let address = format!(
        "{:04x}:{:02x}:{:02x}.0",
        query(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
        query(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
        query(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?
    );
    let integrated = query(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    Ok(Gpu {
        raw,
        adapter: Adapter {
            slot: ordinal as usize,
            api: Api::Cuda,
            kind: if integrated { DeviceKind::Integrated } else { DeviceKind::Discrete },
            name: name.to_string_lossy().into_owned(),
            driver: "NVIDIA CUDA".into(),
            driver_version: driver.version.to_string(),
            layered: false,
            model: (0, 0),
            address: Some(address),
            memory: Some(memory as u64),
        },
        capability: Version(
            query(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            query(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: query(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        max_shared_bytes: query(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        has_watchdog: query(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
    })
}
