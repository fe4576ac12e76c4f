//! The devices, with their options, that tests run on.

use std::fmt;
use std::sync::OnceLock;

use wgtensor::{Api, Device, DeviceBuilder, DeviceKind};

use super::{Outcome, Stop, cuda, skip};

/// A device and its options, on which a test can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Cpu,
    CpuUntuned,
    CpuChecked,
    /// The interpreter, with a GPU's shader variants and arithmetic as loose as WGSL allows.
    CpuLoose,
    /// `vulkan:0`; where the platform has another API, its first adapter.
    Vulkan,
    VulkanPortable,
    /// `cuda:0`, tuned and with cuBLAS; with no NVIDIA GPU, on the mock driver.
    Cuda,
    /// `cuda:0` without cuBLAS, where matrix products run as the library's own kernels.
    CudaNoCublas,
    CudaUntuned,
    /// As [`Target::Cuda`], but even a single op is launched as a graph when it is repeated.
    CudaGraphs,
}

impl Target {
    pub const ALL: [Target; 10] = [
        Target::Cpu,
        Target::CpuUntuned,
        Target::CpuChecked,
        Target::CpuLoose,
        Target::Vulkan,
        Target::VulkanPortable,
        Target::Cuda,
        Target::CudaNoCublas,
        Target::CudaUntuned,
        Target::CudaGraphs,
    ];
    /// The CPU modes that users have, which leaves out [`Target::CpuLoose`].
    pub const CPUS: [Target; 3] = [Target::Cpu, Target::CpuUntuned, Target::CpuChecked];
    pub const VULKANS: [Target; 2] = [Target::Vulkan, Target::VulkanPortable];
    pub const CUDAS: [Target; 4] = [Target::Cuda, Target::CudaNoCublas, Target::CudaUntuned, Target::CudaGraphs];

    pub fn is_cuda(self) -> bool {
        Target::CUDAS.contains(&self)
    }

    pub fn is_cpu(self) -> bool {
        Target::CPUS.contains(&self) || self == Target::CpuLoose
    }

    /// Whether F64 ops may fall back to the CPU. Lavapipe is the only adapter that is sure to have f64.
    pub fn may_lack_f64(self, device: &Device) -> bool {
        let is_lavapipe = (device.info().api, device.info().kind) == (Api::Vulkan, DeviceKind::Software);
        self == Target::VulkanPortable || (self == Target::Vulkan && !is_lavapipe)
    }

    /// Opens a device with stats and a pool of its own, or skips the test if there is none.
    pub fn open(self) -> Outcome<Device> {
        self.open_with(|builder| builder)
    }

    /// As [`Target::open`], with further options.
    pub fn open_with(self, more: impl FnOnce(DeviceBuilder) -> DeviceBuilder) -> Outcome<Device> {
        let selector = self.selector()?;
        Ok(more(self.builder()).open(selector)?)
    }

    /// A builder with this target's options.
    pub fn builder(self) -> DeviceBuilder {
        let builder = Device::builder();
        match self {
            Target::Cpu | Target::Vulkan | Target::Cuda => builder,
            Target::CpuUntuned | Target::CudaUntuned => builder.tuned(false),
            Target::CpuChecked => builder.checked(true),
            Target::CpuLoose => builder.loose_for_tests(true),
            Target::VulkanPortable => builder.portable(true),
            Target::CudaNoCublas => builder.cublas(false),
            Target::CudaGraphs => builder.replay_all_for_tests(true),
        }
    }

    /// The selector that opens this target; skips the test if there is no such adapter.
    pub fn selector(self) -> Outcome<&'static str> {
        if self.is_cpu() {
            return Ok("cpu");
        }
        if self.is_cuda() {
            return cuda::require().map(|()| named_device("cuda").unwrap_or("cuda:0"));
        }
        if !wgtensor::check::HAS_WGPU {
            return Err(Stop::NotBuilt("built without the `wgpu` feature".into()));
        }
        static ADAPTER: OnceLock<Option<String>> = OnceLock::new();
        match ADAPTER.get_or_init(find_adapter) {
            Some(selector) => Ok(selector),
            None => skip("no GPU adapter; on Linux, Mesa's lavapipe will do"),
        }
    }
}

/// The selector in `WGTENSOR_TEST_DEVICE`, if it is of this API. That API's targets then use it, and fail without it.
pub fn named_device(api: &str) -> Option<&'static str> {
    static NAMED: OnceLock<String> = OnceLock::new();
    let named = NAMED.get_or_init(|| std::env::var("WGTENSOR_TEST_DEVICE").unwrap_or_default());
    named.starts_with(api).then_some(named)
}

fn find_adapter() -> Option<String> {
    if let Some(named) = named_device("vulkan") {
        return Some(named.into());
    }
    if cfg!(target_os = "linux") {
        // `devices()` lists a GPU through its best API, which need not be Vulkan.
        let opened = Device::builder().open("vulkan:0").is_ok();
        let listed = || wgtensor::devices().iter().any(|d| d.api == Api::Vulkan);
        // A listed adapter that does not open must fail its tests, not skip them.
        return (opened || listed()).then(|| "vulkan:0".to_owned());
    }
    let adapter = wgtensor::devices().into_iter().find(|d| d.api != Api::Cpu);
    adapter.map(|info| info.selector)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Target::Cpu => "cpu",
            Target::CpuUntuned => "cpu-untuned",
            Target::CpuChecked => "cpu-checked",
            Target::CpuLoose => "cpu-loose",
            Target::Vulkan => "vulkan",
            Target::VulkanPortable => "vulkan-portable",
            Target::Cuda => "cuda",
            Target::CudaNoCublas => "cuda-no-cublas",
            Target::CudaUntuned => "cuda-untuned",
            Target::CudaGraphs => "cuda-graphs",
        })
    }
}
