//! The process's one wgpu instance, its adapters, and the one driver device of each.
//!
//! These live in a static and are never dropped, because drivers crash when their devices are destroyed from many
//! threads or at exit.

use std::sync::{Arc, LazyLock, Mutex};

use wgpu::Backends;

use super::driver::Driver;
use crate::Result;
use crate::backend::adapter::{Adapter, Api, DeviceKind};
use crate::error::error;
use crate::sync::lock;

/// GL is left out: it is slow to probe, and crashes on worker threads.
const APIS: [(Backends, Api); 3] =
    [(Backends::METAL, Api::Metal), (Backends::VULKAN, Api::Vulkan), (Backends::DX12, Api::Dx12)];

struct AdapterSlot {
    adapter: wgpu::Adapter,
    description: Adapter,
    driver: Mutex<Option<Arc<Driver>>>,
}

static SLOTS: LazyLock<Vec<AdapterSlot>> = LazyLock::new(enumerate);

/// The APIs that wgpu was built with on this platform. This loads no driver.
pub(crate) fn apis() -> impl Iterator<Item = Api> {
    built_in().map(|(_, api)| api)
}

/// Every adapter, in the drivers' order. The first call loads the drivers.
pub(crate) fn adapters() -> Vec<Adapter> {
    SLOTS.iter().map(|slot| slot.description.clone()).collect()
}

/// The adapter's driver device, which is made on first use and again once it is lost.
pub(super) fn driver(adapter: &Adapter) -> Result<Arc<Driver>> {
    let slot =
        SLOTS.get(adapter.slot).ok_or_else(|| error!(DeviceUnavailable, "wgpu does not list {}", adapter.name))?;
    let mut current = lock(&slot.driver);
    if let Some(driver) = current.as_ref().filter(|old| old.check_alive().is_ok()) {
        return Ok(Arc::clone(driver));
    }
    let driver = Arc::new(Driver::open(&slot.adapter)?);
    if let Some(lost) = current.replace(Arc::clone(&driver)) {
        // A trial that failed may be what lost the device, so it is not run again.
        if let Some(failed) = lost.matrices.get().filter(|support| support.is_faulty()) {
            driver.matrices.get_or_init(|| failed.clone());
        }
        lost.abandon();
    }
    Ok(driver)
}

#[cfg(target_os = "linux")]
pub(super) fn open_drivers() -> impl Iterator<Item = Arc<Driver>> {
    // If the app only shares its own device, the adapters were never enumerated, and the exit must not load drivers.
    // A slot that is locked is still opening its driver, on a thread that the exit has stopped.
    LazyLock::get(&SLOTS).into_iter().flatten().filter_map(|slot| slot.driver.try_lock().ok()?.clone())
}

fn built_in() -> impl Iterator<Item = (Backends, Api)> {
    let enabled = wgpu::Instance::enabled_backend_features();
    APIS.into_iter().filter(move |&(backend, _)| enabled.contains(backend))
}

fn enumerate() -> Vec<AdapterSlot> {
    let backends: Backends = built_in().map(|(backend, _)| backend).collect();
    if backends.is_empty() {
        return Vec::new(); // `Instance::new` would panic.
    }
    // Without DEBUG, wgpu installs no callback for the validation layers, which then print in place of logging.
    let mut flags = wgpu::InstanceFlags::empty();
    let validate = std::env::var("WGPU_VALIDATION").is_ok_and(|value| value.trim() == "1");
    flags.set(wgpu::InstanceFlags::VALIDATION | wgpu::InstanceFlags::DEBUG, validate);
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut slots = Vec::new();
    for (backend, api) in built_in() {
        for adapter in pollster::block_on(instance.enumerate_adapters(backend)) {
            let memory = vulkan_memory(&adapter).and_then(|memory| memory.local_bytes);
            let description = Adapter { slot: slots.len(), memory, ..describe(adapter.get_info(), api) };
            slots.push(AdapterSlot { description, adapter, driver: Mutex::new(None) });
        }
    }
    std::mem::forget(instance);
    slots
}

#[cfg(feature = "wgpu-31")]
pub(super) fn api_of(backend: wgpu::Backend) -> Option<Api> {
    APIS.into_iter().find(|(backends, _)| backends.contains(backend.into())).map(|(_, api)| api)
}

/// Converts wgpu's description of an adapter. The caller fills in `slot` and `memory`.
pub(super) fn describe(info: wgpu::AdapterInfo, api: Api) -> Adapter {
    let kind = match info.device_type {
        wgpu::DeviceType::DiscreteGpu => DeviceKind::Discrete,
        wgpu::DeviceType::IntegratedGpu => DeviceKind::Integrated,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => DeviceKind::Virtual,
        wgpu::DeviceType::Cpu => DeviceKind::Software,
    };
    let driver = info.driver.to_lowercase();
    let translators = ["dozen", "moltenvk", "kosmickrisp"];
    Adapter {
        slot: 0,
        api,
        kind,
        name: info.name,
        layered: translators.iter().any(|name| driver.contains(name)),
        driver: info.driver,
        driver_version: info.driver_info,
        model: (info.vendor, info.device),
        address: Some(info.device_pci_bus_id).filter(|address| !address.is_empty()),
        memory: None,
    }
}

/// Says which memory holds the staging buffers for uploads. A virtual machine may map the card's own memory uncached,
/// which makes uploads slow.
pub(super) fn upload_memory(adapter: &Adapter) -> Option<&'static str> {
    let memory = vulkan_memory(&SLOTS.get(adapter.slot)?.adapter)?;
    Some(match memory.maps_local && adapter.kind == DeviceKind::Discrete {
        true => "staged in the card's own memory; `wgtensor bench -f transfer` shows whether that is slow here",
        false => "staged in the host's memory",
    })
}

/// An adapter's memory as Vulkan reports it. We query no other API for this.
struct VulkanMemory {
    /// The size of the largest heap on the device.
    local_bytes: Option<u64>,
    /// Whether the host can map some of the device's own memory, which wgpu then takes for uploads.
    maps_local: bool,
}

#[cfg(any(target_os = "linux", target_os = "windows"))]
fn vulkan_memory(adapter: &wgpu::Adapter) -> Option<VulkanMemory> {
    const DEVICE_LOCAL: u32 = 1;
    // Vulkan's memory property flags DEVICE_LOCAL, HOST_VISIBLE and HOST_COHERENT.
    const MAPPED_LOCAL: u32 = DEVICE_LOCAL | 2 | 4;
    // SAFETY: `as_hal` requires that the adapter is not destroyed, and this only reads its properties. The physical
    // device belongs to that instance, and the borrow of `adapter` keeps both alive.
    let properties = unsafe {
        let vulkan = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = vulkan.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let heaps = properties.memory_heaps_as_slice().iter();
    let local = heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    let mut types = properties.memory_types_as_slice().iter();
    Some(VulkanMemory {
        local_bytes: local.map(|heap| heap.size).max(),
        maps_local: types.any(|it| it.property_flags.as_raw() & MAPPED_LOCAL == MAPPED_LOCAL),
    })
}

#[cfg(not(any(target_os = "linux", target_os = "windows")))]
fn vulkan_memory(_: &wgpu::Adapter) -> Option<VulkanMemory> {
    None
}
