//! The report of `wgtensor doctor`: which devices this process can use, and why it cannot use the others.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::causes::{self, Cause, Host};
use super::enumeration::{Enumeration, Enumerator};
use super::environment::{Environment, cpu_isa_or_best};
use super::escape_controls::escape_controls;
use super::opener::Opener;
use super::{Api, DeviceInfo};
use crate::Device;
use crate::backend::cpu::threads::Threads;
use crate::device::row::stored_row_file;

/// The variables of other software that affect which devices are found. Each is named in full, because a prefix such as
/// `NVIDIA_` would put API keys in bug reports.
const VARIABLES: &str = "CONDA_PREFIX CUDA_DEVICE_ORDER CUDA_HOME CUDA_PATH CUDA_ROOT CUDA_VISIBLE_DEVICES DRI_PRIME \
    LD_LIBRARY_PATH LD_PRELOAD MESA_VK_DEVICE_SELECT MESA_VK_DEVICE_SELECT_FORCE_DEFAULT_DEVICE \
    NVIDIA_DRIVER_CAPABILITIES NVIDIA_VISIBLE_DEVICES RAYON_NUM_THREADS VIRTUAL_ENV VK_ADD_DRIVER_FILES VK_DRIVER_FILES \
    VK_ICD_FILENAMES VK_INSTANCE_LAYERS VK_LOADER_DRIVERS_DISABLE VK_LOADER_DRIVERS_SELECT VK_LOADER_LAYERS_ENABLE \
    WGPU_VALIDATION XDG_CONFIG_DIRS XDG_CONFIG_HOME XDG_DATA_DIRS XDG_DATA_HOME NODEVICE_SELECT \
    __NV_PRIME_RENDER_OFFLOAD __VK_LAYER_NV_optimus";

const FEATURES: [(&str, bool); 5] = [
    ("wgpu", cfg!(feature = "wgpu")),
    ("cuda", cfg!(feature = "cuda")),
    ("onnx", cfg!(feature = "onnx")),
    ("cli", cfg!(feature = "cli")),
    ("wgpu-31", cfg!(feature = "wgpu-31")),
];

/// What [`diagnose`] found. It displays as the report of `wgtensor doctor`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diagnosis {
    /// This library's version.
    pub version: &'static str,
    /// The Cargo features that it was built with.
    pub features: Vec<&'static str>,
    /// The operating system and the architecture, and whether this is a container.
    pub platform: String,
    /// The SIMD instruction set that the CPU backend uses.
    pub instruction_set: String,
    /// How many threads the CPU backend uses by default.
    pub threads: usize,
    /// The environment variables that matter and are set, with their values.
    pub variables: Vec<(String, String)>,
    /// The GPU APIs of this operating system, built in or not.
    pub apis: Vec<ApiDiagnosis>,
    /// Every device that can be opened here, best first and the CPU last.
    pub devices: Vec<DeviceInfo>,
    /// What [`Device::auto`] gives, unless it fails.
    pub selected: Option<DeviceInfo>,
    /// Why it gives that, or why it fails.
    pub reason: String,
}

/// The state of one API, in a [`Diagnosis`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ApiDiagnosis {
    /// Which API it is.
    pub api: Api,
    /// Whether a GPU opens through it and gets a small launch right. A software adapter counts only if it is allowed to.
    pub usable: bool,
    /// Why it is not usable; or, if it is, what keeps it from another GPU.
    pub problem: Option<String>,
    /// What to do about the problem.
    pub fix: Option<String>,
    /// The file that was loaded: CUDA's driver, or Vulkan's loader.
    pub library: Option<PathBuf>,
    /// What decides the speed of the GPU that opened, as labelled lines: its `subgroups`, `uploads`, `clock` and `tuning`,
    /// and for CUDA the files of `NVRTC` and `cuBLAS`.
    pub details: Vec<(&'static str, String)>,
}

/// Finds out which devices this process can use, and why it cannot use the others. It never fails.
///
/// It loads every driver and opens a GPU through each API, so it is for a bug report, not for start-up.
///
/// It starts rayon's global pool, as a CPU op does, so an app that configures that pool must do so first.
///
/// ```
/// let diagnosis = wgtensor::diagnose();
/// eprintln!("{diagnosis}");
/// assert!(diagnosis.apis.iter().all(|api| api.usable || api.fix.is_some()));
/// ```
pub fn diagnose() -> Diagnosis {
    // If one of our variables is invalid, `reason` names it, and the rest of the report ignores all of our variables.
    let environment = Environment::read().unwrap_or_else(|_| Environment::with_only_cuda_variables());
    let enumerator = Enumerator::new(&environment);
    let (enumeration, host) = (enumerator.all(), Host { thorough: true, ..Host::current() });
    let apis: &[Api] = match host.os {
        "windows" => &[Api::Cuda, Api::Vulkan, Api::Dx12],
        "macos" | "ios" => &[Api::Cuda, Api::Metal],
        _ => &[Api::Cuda, Api::Vulkan],
    };
    let (selected, reason) = match Device::auto() {
        Ok(device) => (Some(device.info().clone()), device.reason().to_owned()),
        Err(fault) => (None, fault.to_string()),
    };
    let within = if host.is_container() { ", in a container" } else { "" };
    Diagnosis {
        version: env!("CARGO_PKG_VERSION"),
        features: FEATURES.into_iter().filter_map(|(name, is_on)| is_on.then_some(name)).collect(),
        platform: format!("{} {}{within}", host.os, std::env::consts::ARCH),
        instruction_set: cpu_isa_or_best().name().into(),
        threads: Threads::Current.count(),
        variables: variables(),
        apis: apis.iter().map(|&api| examine(api, enumeration, &environment, &host)).collect(),
        devices: enumeration.devices(),
        selected,
        reason,
    }
}

fn examine(api: Api, enumeration: &Enumeration, environment: &Environment, host: &Host) -> ApiDiagnosis {
    let (mut faults, mut details, mut usable) = (Vec::new(), Vec::new(), false);
    let mut rows = BTreeMap::new();
    // Stop at the first GPU that works, since a CUDA context takes hundreds of megabytes on each card.
    for entry in enumeration.gpus().filter(|entry| entry.info.api == api) {
        let fault = match Opener::open_for_diagnosis(entry, environment) {
            Err(fault) => fault,
            Ok(device) => {
                faults.extend(causes::why_no_more_gpus(api, host));
                (details, usable) = (device.details(), true);
                rows.insert(entry.info.name.clone(), device.load_row());
                break;
            }
        };
        let Cause { problem, fix } = Cause::from(&fault);
        faults.push(Cause::new(format!("{} ({}) does not open: {problem}", entry.info.selector, entry.info.name), fix));
    }
    // Another model of adapter is opened only if it has a stored row, to see whether it takes that.
    for entry in enumeration.entries.iter().filter(|entry| entry.info.api == api) {
        if !rows.contains_key(&entry.info.name)
            && stored_row_file(&entry.info).is_some()
            && let Ok(device) = Opener::open_for_diagnosis(entry, environment)
        {
            rows.insert(entry.info.name.clone(), device.load_row());
        }
    }
    if !rows.is_empty() {
        details.push(("tuning", Vec::from_iter(rows.into_values()).join(". ")));
    }
    let cause = Cause::join(faults).or_else(|| (!usable).then(|| causes::why_no_gpu(api, enumeration, host)));
    let (problem, fix) = cause.map(|cause| (cause.problem, cause.fix)).unzip();
    let library = match api {
        #[cfg(feature = "cuda")]
        Api::Cuda => crate::backend::cuda::driver_file().map(PathBuf::from),
        _ if enumeration.apis.contains(&api) => host.library_of(api).ok(),
        _ => None,
    };
    ApiDiagnosis { api, usable, problem, fix, library, details }
}

fn variables() -> Vec<(String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let mut variables: Vec<_> = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    // Letter case is ignored, so that a variable that was set in the wrong case shows in the report.
    variables.retain(|(name, _)| {
        name.to_ascii_uppercase().starts_with("WGTENSOR_")
            || VARIABLES.split(' ').any(|known| known.eq_ignore_ascii_case(name))
    });
    variables.sort();
    variables
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let features = if self.features.is_empty() { "none".into() } else { self.features.join(", ") };
        writeln!(f, "wgtensor {} on {}", self.version, self.platform)?;
        field(f, "features", &features)?;
        write!(f, "\nCPU: usable\n")?;
        field(f, "SIMD", &self.instruction_set)?;
        field(f, "threads", &self.threads.to_string())?;
        self.devices_of(Api::Cpu, f)?;
        for api in &self.apis {
            write!(f, "\n{}: {}\n", api.api, if api.usable { "usable" } else { "not usable" })?;
            let library = api.library.as_ref().map(|file| file.display().to_string());
            for (label, text) in [("problem", &api.problem), ("fix", &api.fix), ("library", &library)] {
                text.iter().try_for_each(|text| field(f, label, text))?;
            }
            api.details.iter().try_for_each(|(label, text)| field(f, label, text))?;
            self.devices_of(api.api, f)?;
        }
        write!(
            f,
            "\nEnvironment{}\n",
            if self.variables.is_empty() { ": no variable that matters is set" } else { "" }
        )?;
        for (name, value) in &self.variables {
            writeln!(f, "  {}={value:?}", name.escape_debug())?;
        }
        let selected = self.selected.as_ref().map_or("none".into(), DeviceInfo::to_string);
        write!(f, "\nSelected: {}\n  {:<10}{}", escape_controls(&selected), "reason", escape_controls(&self.reason))
    }
}

impl Diagnosis {
    fn devices_of(&self, api: Api, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.devices.iter().filter(|info| info.api == api).try_for_each(|info| match api {
            Api::Cpu => field(f, "device", &info.to_string()),
            _ => field(f, "device", &format!("{info}, with the driver {}", info.driver)),
        })
    }
}

fn field(f: &mut fmt::Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    writeln!(f, "  {label:<10}{}", escape_controls(text))
}
