//! Describes an adapter, which is one GPU as one API's driver lists it, and the options with which a device is opened
//! on it.

use std::fmt;

/// NVIDIA's PCI vendor number.
pub(crate) const NVIDIA: u32 = 0x10de;

/// The interface through which a device is driven.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Api {
    /// This library's own CPU backend.
    Cpu,
    /// NVIDIA's CUDA.
    Cuda,
    /// Vulkan, through wgpu.
    Vulkan,
    /// Apple's Metal, through wgpu.
    Metal,
    /// Direct3D 12, through wgpu.
    Dx12,
}

impl Api {
    /// The API's name in selectors and ids.
    pub(crate) fn keyword(self) -> String {
        self.to_string().to_lowercase()
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "CPU",
            Self::Cuda => "CUDA",
            Self::Vulkan => "Vulkan",
            Self::Metal => "Metal",
            Self::Dx12 => "DX12",
        })
    }
}

/// What sort of hardware a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the CPU's memory.
    Integrated,
    /// A GPU seen through a hypervisor, or one whose driver does not say what it is.
    Virtual,
    /// A graphics driver that runs on the CPU, such as lavapipe or WARP.
    Software,
    /// The CPU, with no driver in between.
    Cpu,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One GPU, as one driver lists it.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// The adapter's index in its backend's list, which the backend opens it by.
    pub slot: usize,
    pub api: Api,
    pub kind: DeviceKind,
    pub name: String,
    pub driver: String,
    pub driver_version: String,
    /// Whether the driver is a translation layer over another API, as Dozen (Vulkan on DX12) and MoltenVK are.
    pub layered: bool,
    /// The PCI vendor and device numbers; zero where the API has none.
    pub model: (u32, u32),
    /// The PCI address, as in `0000:01:00.0`.
    pub address: Option<String>,
    pub memory: Option<u64>,
}

/// What the builder and the environment ask of a GPU's backend.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) struct GpuOptions<'a> {
    pub portable: bool,
    pub work_budget: Option<u64>,
    /// The value of `WGTENSOR_TUNING`, which overrides the adapter's row of the tuning table. A portable device ignores
    /// it.
    pub tuning: &'a str,
    /// Only CUDA reads this field and those that follow.
    pub tf32: bool,
    pub bf16: bool,
    pub cublas: bool,
    pub replay: Replay,
}

/// Which work a CUDA device launches as graphs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Replay {
    #[default]
    Repeated,
    Never,
    /// Even a single kernel, from its second launch on. Only the tests want this.
    Eager,
}

/// The processor's brand string from CPUID, or a name made from the architecture where there is none.
pub(crate) fn processor_name() -> String {
    #[cfg(target_arch = "x86_64")]
    {
        #[allow(unused_unsafe)] // Newer compilers call it safe.
        // SAFETY: every x86-64 processor has the CPUID instruction, and it does not fault on an unknown leaf.
        let ask = |leaf| unsafe { std::arch::x86_64::__cpuid(leaf) };
        if ask(0x8000_0000).eax >= 0x8000_0004 {
            let leaves = [0x8000_0002, 0x8000_0003, 0x8000_0004].map(ask);
            let words = leaves.map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
            let text = String::from_utf8_lossy(bytemuck::bytes_of(&words));
            let name = text.trim_matches(['\0', ' ']);
            if !name.is_empty() {
                return name.into();
            }
        }
    }
    format!("{} processor", std::env::consts::ARCH)
}
