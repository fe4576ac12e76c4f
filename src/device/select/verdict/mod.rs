//! Why an API reaches no GPU, and what to do about it. The picker and the diagnosis both say it in these words.

mod hardware;
mod host;
#[cfg(test)]
mod tests;
mod vulkan;

use std::fmt;

pub(super) use self::host::Host;
use super::Api;
use super::cuda::CudaState;
use super::environment::{ALLOW_SOFTWARE, CUDA_VISIBLE_DEVICES};
use super::survey::Survey;
use crate::Error;

/// One cause, or several joined.
#[derive(Clone, Debug)]
pub(super) struct Verdict {
    pub problem: String,
    pub fix: String,
}

impl Verdict {
    pub fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }

    /// All of them as one, with each fix once.
    pub fn join(verdicts: impl IntoIterator<Item = Self>) -> Option<Self> {
        verdicts.into_iter().reduce(Self::and)
    }

    fn and(self, other: Self) -> Self {
        let fix = if self.fix.contains(&other.fix) { self.fix } else { format!("{}; {}", self.fix, other.fix) };
        Self::new(format!("{}, and {}", self.problem, other.problem), fix)
    }
}

impl From<&Error> for Verdict {
    fn from(fault: &Error) -> Self {
        let (problem, fix) = fault.problem_and_fix();
        Self::new(problem, fix.unwrap_or("if that lasts, reboot, or update the GPU's driver"))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.fix)
    }
}

/// For an API through which the survey shows no GPU.
pub(super) fn why_no_gpu(api: Api, survey: &Survey, host: &Host) -> Verdict {
    let is_built =
        if api == Api::Cuda { !matches!(survey.cuda, CudaState::NotBuilt) } else { survey.apis.contains(&api) };
    if !is_built {
        return not_built(api, host);
    }
    if let Some(fault) = survey.cuda.fault().filter(|_| api == Api::Cuda) {
        let is_hidden = matches!(survey.cuda, CudaState::Empty(_)) && host.variable(CUDA_VISIBLE_DEVICES).is_some();
        let beneath = if is_hidden { None } else { hardware::fault(api, host) };
        return beneath.into_iter().fold(fault.clone(), Verdict::and);
    }
    if survey.reaching.contains(&api) {
        let hider = |(variable, count)| {
            Verdict::new(
                format!("{variable} hides {count} of the GPUs"),
                format!("unset {variable}, or list a GPU in it"),
            )
        };
        if let Some(Verdict { problem, fix }) = Verdict::join(survey.hiders().map(hider)) {
            return Verdict::new(format!("{api} has no visible GPU: {problem}"), fix);
        }
    }
    let software = survey.entries.iter().map(|entry| &entry.info).find(|info| info.api == api);
    let Verdict { problem, fix } = cause(api, software.is_some(), host);
    match software {
        None => Verdict::new(format!("{api} has no adapter: {problem}"), fix),
        Some(info) => Verdict::new(
            format!(
                "{api} has only the software adapter {}, which is slower than the CPU backend: {problem}",
                info.name
            ),
            format!("{fix}; to use the software adapter, open `{}` or set {ALLOW_SOFTWARE}=1", info.selector),
        ),
    }
}

/// For an API that reaches a GPU: what keeps it from reaching others.
pub(super) fn why_no_more_gpus(api: Api, host: &Host) -> Vec<Verdict> {
    match api {
        Api::Vulkan => vulkan::faults_beside_a_gpu(host).into_iter().chain(hardware::denied(api, host)).collect(),
        _ => Vec::new(),
    }
}

fn cause(api: Api, has_software: bool, host: &Host) -> Verdict {
    let mut causes = Vec::new();
    if api == Api::Vulkan {
        causes = vulkan::faults(has_software, host);
        causes.extend(hardware::fault(api, host));
    }
    Verdict::join(causes).unwrap_or_else(|| match host.os {
        "macos" => Verdict::new(
            "macOS shows this process no GPU, as happens in some virtual machines and sandboxes",
            "run it outside them",
        ),
        "windows" => Verdict::new(
            format!("no GPU has a driver for {api}"),
            "install the GPU maker's own driver, and see that Device Manager shows the GPU as working",
        ),
        _ => Verdict::new(
            "the installed drivers offer no GPU that can be used",
            "update the GPU's driver; VK_LOADER_DEBUG=driver and RUST_LOG=wgpu_hal=debug show what was passed over",
        ),
    })
}

pub(super) fn not_built(api: Api, host: &Host) -> Verdict {
    match api {
        Api::Cuda => Verdict::new(
            "CUDA was not built in",
            match host.os {
                "macos" => "use Metal, as NVIDIA has no driver for macOS",
                _ => {
                    "turn on wgtensor's `cuda` feature, or use `gpu`, which reaches NVIDIA cards through Vulkan or DX12"
                }
            },
        ),
        _ if cfg!(feature = "wgpu") => {
            Verdict::new(format!("{api} is not available on {}", host.os), "use `gpu` or `auto`")
        }
        _ => Verdict::new("Vulkan, Metal and DX12 were not built in", "turn on wgtensor's `wgpu` feature"),
    }
}
