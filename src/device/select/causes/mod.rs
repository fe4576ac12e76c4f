//! Works out why an API has no GPU, and how to fix that. The picker's errors and the diagnosis both use these texts.

mod hardware;
mod host;
#[cfg(test)]
mod tests;
mod vulkan;

use std::fmt;

pub(super) use self::host::Host;
use super::Api;
use super::cuda::CudaState;
use super::enumeration::Enumeration;
use super::environment::{ALLOW_SOFTWARE, CUDA_VISIBLE_DEVICES};
use crate::Error;

/// A problem and its fix, or several of them joined.
#[derive(Clone, Debug)]
pub(super) struct Cause {
    pub problem: String,
    pub fix: String,
}

impl Cause {
    pub fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }

    /// Joins the causes into one, without repeating a fix. Returns `None` if there are none.
    pub fn join(causes: impl IntoIterator<Item = Self>) -> Option<Self> {
        causes.into_iter().reduce(Self::and)
    }

    fn and(self, other: Self) -> Self {
        let fix = if self.fix.contains(&other.fix) { self.fix } else { format!("{}; {}", self.fix, other.fix) };
        Self::new(format!("{}, and {}", self.problem, other.problem), fix)
    }
}

impl From<&Error> for Cause {
    fn from(fault: &Error) -> Self {
        let (problem, fix) = fault.problem_and_fix();
        Self::new(problem, fix.unwrap_or("if that lasts, reboot, or update the GPU's driver"))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.fix)
    }
}

/// Explains why the enumeration has no GPU for `api`.
pub(super) fn why_no_gpu(api: Api, enumeration: &Enumeration, host: &Host) -> Cause {
    let is_built = if api == Api::Cuda {
        !matches!(enumeration.cuda, CudaState::NotBuilt)
    } else {
        enumeration.apis.contains(&api)
    };
    if !is_built {
        return not_built(api, host);
    }
    if let Some(fault) = enumeration.cuda.fault().filter(|_| api == Api::Cuda) {
        let is_hidden =
            matches!(enumeration.cuda, CudaState::Empty(_)) && host.variable(CUDA_VISIBLE_DEVICES).is_some();
        let beneath = if is_hidden { None } else { hardware::fault(api, host) };
        return beneath.into_iter().fold(fault.clone(), Cause::and);
    }
    if enumeration.apis_with_gpus.contains(&api) {
        let explain = |(variable, count)| {
            Cause::new(
                format!("{variable} hides {count} of the GPUs"),
                format!("unset {variable}, or list a GPU in it"),
            )
        };
        if let Some(Cause { problem, fix }) = Cause::join(enumeration.hiding_variables().map(explain)) {
            return Cause::new(format!("{api} has no visible GPU: {problem}"), fix);
        }
    }
    let software = enumeration.entries.iter().map(|entry| &entry.info).find(|info| info.api == api);
    let Cause { problem, fix } = why_no_adapter(api, software.is_some(), host);
    match software {
        None => Cause::new(format!("{api} has no adapter: {problem}"), fix),
        Some(info) => Cause::new(
            format!(
                "{api} has only the software adapter {}, which is slower than the CPU backend: {problem}",
                info.name
            ),
            format!("{fix}; to use the software adapter, open `{}` or set {ALLOW_SOFTWARE}=1", info.selector),
        ),
    }
}

/// For an API that has a GPU, finds the faults that may keep it from listing others.
pub(super) fn why_no_more_gpus(api: Api, host: &Host) -> Vec<Cause> {
    match api {
        Api::Vulkan => vulkan::faults_beside_a_gpu(host).into_iter().chain(hardware::denied(api, host)).collect(),
        _ => Vec::new(),
    }
}

fn why_no_adapter(api: Api, has_software: bool, host: &Host) -> Cause {
    let mut causes = Vec::new();
    if api == Api::Vulkan {
        causes = vulkan::faults(has_software, host);
        causes.extend(hardware::fault(api, host));
    }
    Cause::join(causes).unwrap_or_else(|| match host.os {
        "macos" => Cause::new(
            "macOS shows this process no GPU, as happens in some virtual machines and sandboxes",
            "run it outside them",
        ),
        "windows" => Cause::new(
            format!("no GPU has a driver for {api}"),
            "install the GPU maker's own driver, and see that Device Manager shows the GPU as working",
        ),
        _ => Cause::new(
            "the installed drivers offer no GPU that can be used",
            "update the GPU's driver; VK_LOADER_DEBUG=driver and RUST_LOG=wgpu_hal=debug show what was passed over",
        ),
    })
}

pub(super) fn not_built(api: Api, host: &Host) -> Cause {
    match api {
        Api::Cuda => Cause::new(
            "CUDA was not built in",
            match host.os {
                "macos" => "use Metal, as NVIDIA has no driver for macOS",
                _ => {
                    "turn on wgtensor's `cuda` feature, or use `gpu`, which reaches NVIDIA cards through Vulkan or DX12"
                }
            },
        ),
        _ if cfg!(feature = "wgpu") => {
            Cause::new(format!("{api} is not available on {}", host.os), "use `gpu` or `auto`")
        }
        _ => Cause::new("Vulkan, Metal and DX12 were not built in", "turn on wgtensor's `wgpu` feature"),
    }
}
