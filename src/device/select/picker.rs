//! Which device a selector means and why, as a pure function of the adapters and of which ones open.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use super::Api;
use super::cuda::CudaState;
use super::environment::{ALLOW_SOFTWARE, CUDA_VISIBLE_DEVICES, REQUIRE_GPU, VISIBLE_DEVICES};
use super::selector::{GPU_APIS, Selector};
use super::survey::{Entry, Survey};
use crate::Result;
use crate::error::{ensure, error};

pub(super) const CPU_BY_NAME: &str = "the CPU was asked for by name";

/// What the picker may ask to have opened.
pub(super) enum Candidate<'a> {
    Cpu,
    Gpu(&'a Entry),
}

/// Something opened, and why it was the one.
type Picked<T> = Result<(T, String)>;

pub(super) struct Picker<S, O> {
    /// Lazy, since the CPU by name must load no driver.
    pub survey: LazyCell<Survey, S>,
    pub open: O,
    pub require_gpu: bool,
}

impl<T, S: FnOnce() -> Survey, O: Fn(Candidate) -> Result<T>> Picker<S, O> {
    /// The first of `selectors` that opens.
    pub fn first_of(&self, selectors: &[Selector]) -> Picked<T> {
        let mut story = Vec::new();
        for selector in selectors {
            match self.pick(selector) {
                Ok((device, reason)) => {
                    story.push(reason);
                    return Ok((device, story.join("; so ")));
                }
                Err(fault) => {
                    let chapter = format!("{selector} is unavailable: {fault}");
                    log::debug!("{chapter}");
                    story.push(chapter);
                }
            }
        }
        Err(error!(DeviceUnavailable, "{}", story.join("; and ")))
    }

    /// Each GPU that works, once; or else the CPU.
    pub fn every_gpu(&self) -> Result<Vec<(T, String)>> {
        let indices: BTreeSet<usize> = self.survey.gpus().filter_map(|entry| entry.info.index).collect();
        let (mut opened, mut left_out) = (Vec::new(), Vec::new());
        for index in indices {
            let ways = self.survey.gpus().filter(|entry| entry.info.index == Some(index));
            match self.first_working(ways, "one of every GPU that works") {
                Ok(picked) => opened.push(picked),
                Err(fault) => left_out.push(format!("GPU {index} is left out: {fault}")),
            }
        }
        left_out.iter().for_each(|chapter| log::warn!("{chapter}"));
        if opened.is_empty() {
            let cause =
                if left_out.is_empty() { self.why_no_gpu() } else { format!("no GPU works: {}", left_out.join("; ")) };
            return Ok(vec![self.cpu_instead(cause)?]);
        }
        for (_, reason) in &mut opened {
            reason.extend(left_out.iter().map(|chapter| format!("; {chapter}")));
        }
        Ok(opened)
    }

    fn pick(&self, selector: &Selector) -> Picked<T> {
        match selector {
            Selector::Cpu => Ok(((self.open)(Candidate::Cpu)?, CPU_BY_NAME.into())),
            Selector::Auto | Selector::Index(_) if self.survey.gpus().next().is_none() => {
                self.cpu_instead(self.why_no_gpu())
            }
            Selector::Auto => self
                .first_working(self.survey.gpus(), "the first GPU that works")
                .or_else(|fault| self.cpu_instead(format!("no GPU works: {fault}"))),
            Selector::Index(index) | Selector::Gpu(index) => self.gpu(*index),
            Selector::Adapter(api, _) => {
                let name = selector.to_string();
                self.named(*api, |entry| entry.info.selector == name)
            }
            Selector::Id(api, id) => self.named(*api, |entry| entry.info.id == *id),
        }
    }

    fn cpu_instead(&self, cause: String) -> Picked<T> {
        ensure!(
            !self.require_gpu,
            DeviceUnavailable,
            "{cause}; {REQUIRE_GPU} rules the CPU out, so unset it or ask for `cpu` by name"
        );
        Ok(((self.open)(Candidate::Cpu)?, format!("the CPU was chosen, as {cause}")))
    }

    fn gpu(&self, index: usize) -> Picked<T> {
        let Some(last) = self.survey.gpus().filter_map(|entry| entry.info.index).max() else {
            return Err(error!(DeviceUnavailable, "{}", self.why_no_gpu()));
        };
        ensure!(
            index <= last,
            DeviceUnavailable,
            "the last GPU is {last}{}; the choices are {}",
            self.hiding(),
            list(self.survey.gpus())
        );
        let ways = self.survey.gpus().filter(|entry| entry.info.index == Some(index));
        self.first_working(ways, "the one asked for")
    }

    fn named(&self, api: Api, is_it: impl Fn(&Entry) -> bool) -> Picked<T> {
        ensure!(api != Api::Cuda || cfg!(feature = "cuda"), DeviceUnavailable, "{}", not_built(api));
        let survey = &*self.survey;
        if let Some(fault) = survey.cuda.fault().filter(|_| api == Api::Cuda) {
            return Err(error!(DeviceUnavailable, "{fault}"));
        }
        ensure!(api == Api::Cuda || survey.apis.contains(&api), DeviceUnavailable, "{}", not_built(api));
        let own = || survey.entries.iter().filter(|entry| entry.info.api == api);
        let Some(entry) = own().find(|entry| is_it(entry)) else {
            let hiding = self.hiding();
            return Err(match own().next() {
                None => {
                    error!(DeviceUnavailable, "{api} has no adapter{hiding}; check the GPU's driver, or use `auto`")
                }
                Some(_) => error!(DeviceUnavailable, "{api} has only {}{hiding}", list(own())),
            });
        };
        let info = &entry.info;
        ensure!(
            info.index.is_some() || !self.require_gpu,
            DeviceUnavailable,
            "{} is a software adapter, which {REQUIRE_GPU} rules out; unset that, or set {ALLOW_SOFTWARE}=1",
            info.name
        );
        let device = (self.open)(Candidate::Gpu(entry))?;
        Ok((device, format!("{} was asked for by name", info.selector)))
    }

    fn first_working<'a>(&self, entries: impl Iterator<Item = &'a Entry>, role: &str) -> Picked<T> {
        let mut story = Vec::from_iter(self.why_no_cuda());
        for entry in entries {
            let info = &entry.info;
            match (self.open)(Candidate::Gpu(entry)) {
                Ok(device) => {
                    let index = info.index.unwrap_or_default();
                    story.push(format!("GPU {index} ({}, through {}) is {role}{}", info.kind, info.api, self.hiding()));
                    return Ok((device, story.join("; ")));
                }
                Err(fault) => {
                    let chapter = format!("{} ({}) failed: {fault}", info.selector, info.name);
                    log::debug!("{chapter}");
                    story.push(chapter);
                }
            }
        }
        Err(error!(DeviceUnavailable, "{}", story.join("; ")))
    }

    /// Names each API that was tried, with what it had.
    fn why_no_gpu(&self) -> String {
        let survey = &*self.survey;
        let other = if survey.hidden + survey.hidden_by_cuda > 0 { "visible " } else { "" };
        let tried = GPU_APIS.into_iter().filter(|api| survey.apis.contains(api));
        let mut findings: Vec<String> = tried
            .map(|api| match survey.entries.iter().find(|entry| entry.info.api == api) {
                None => format!("{api} has no {other}adapter"),
                Some(Entry { info, .. }) => format!(
                    "{api} has only the software adapter {}, which is slower than the CPU backend \
                     (open `{}` or set {ALLOW_SOFTWARE}=1 to use it)",
                    info.name, info.selector
                ),
            })
            .collect();
        findings.extend(self.why_no_cuda());
        if survey.apis.is_empty() {
            findings.push(not_built(Api::Vulkan));
        }
        if matches!(survey.cuda, CudaState::Working) {
            findings.push("CUDA has no visible adapter".into());
        }
        format!("no GPU was found{}: {}", self.hiding(), findings.join("; "))
    }

    fn why_no_cuda(&self) -> Option<String> {
        let fault = self.survey.cuda.fault()?;
        Some(format!("CUDA was passed over ({fault})"))
    }

    fn hiding(&self) -> String {
        let survey = &*self.survey;
        let counts = [(CUDA_VISIBLE_DEVICES, survey.hidden_by_cuda), (VISIBLE_DEVICES, survey.hidden)];
        let hiding = counts.into_iter().filter(|&(_, count)| count > 0);
        hiding.map(|(variable, count)| format!(" ({variable} hides {count})")).collect()
    }
}

fn not_built(api: Api) -> String {
    match api {
        Api::Cuda => {
            "CUDA was not built in; turn on wgtensor's `cuda` feature, or use `gpu`, which reaches NVIDIA cards through Vulkan or DX12"
                .into()
        }
        _ if cfg!(feature = "wgpu") => format!(
            "{api} is not available on {}; use `gpu` or `auto`",
            std::env::consts::OS
        ),
        _ => "Vulkan, Metal and DX12 were not built in; turn on wgtensor's `wgpu` feature".into(),
    }
}

fn list<'a>(entries: impl Iterator<Item = &'a Entry>) -> String {
    let lines: Vec<String> = entries.map(|entry| entry.info.to_string()).collect();
    lines.join(", ")
}
