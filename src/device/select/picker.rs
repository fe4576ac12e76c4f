//! Which device a selector means and why, as a pure function of the adapters and of which ones open.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use super::Api;
use super::cuda::CudaState;
use super::environment::{ALLOW_SOFTWARE, REQUIRE_GPU};
use super::selector::Selector;
use super::survey::{Entry, Survey};
use super::verdict::{self, Host};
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

/// Its surveys are lazy: the CPU by name must load no driver, and a GPU that opens through CUDA no driver but CUDA's.
pub(super) struct Picker<C, S, O> {
    /// See [`Survey::of_cuda`].
    pub cuda: LazyCell<Survey, C>,
    pub survey: LazyCell<Survey, S>,
    pub open: O,
    /// What is looked into when an API has no GPU.
    pub host: Host,
    pub require_gpu: bool,
}

impl<T, C: FnOnce() -> Survey, S: FnOnce() -> Survey, O: Fn(Candidate) -> Result<T>> Picker<C, S, O> {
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
            match self.first_working(self.ways(Some(index)), "one of every GPU that works") {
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
            Selector::Auto | Selector::Index(_) if self.ways(None).next().is_none() => {
                self.cpu_instead(self.why_no_gpu())
            }
            Selector::Auto => self
                .first_working(self.ways(None), "the first GPU that works")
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

    /// The ways to reach one GPU or any, best first. The other drivers are loaded only once CUDA's way is passed over.
    fn ways(&self, index: Option<usize>) -> impl Iterator<Item = &Entry> {
        let first = self.cuda.gpus().find(|it| it.info.api == Api::Cuda && it.info.index == index.or(Some(0)));
        let is_further = move |entry: &&Entry| {
            (index.is_none() || entry.info.index == index) && first.is_none_or(|first| first.info.id != entry.info.id)
        };
        let further = std::iter::once_with(|| self.survey.gpus()).flatten().filter(is_further);
        first.into_iter().chain(further)
    }

    fn gpu(&self, index: usize) -> Picked<T> {
        if self.ways(Some(index)).next().is_some() {
            return self.first_working(self.ways(Some(index)), "the one asked for");
        }
        let Some(last) = self.survey.gpus().filter_map(|entry| entry.info.index).max() else {
            return Err(error!(DeviceUnavailable, "{}", self.why_no_gpu()));
        };
        Err(error!(
            DeviceUnavailable,
            "the last GPU is {last}{}; the choices are {}",
            self.hiding(),
            list(self.survey.gpus())
        ))
    }

    fn named(&self, api: Api, is_it: impl Fn(&Entry) -> bool) -> Picked<T> {
        // A build without CUDA need load no driver to say so.
        ensure!(
            api != Api::Cuda || cfg!(feature = "cuda"),
            DeviceUnavailable,
            "{}",
            verdict::not_built(api, &self.host)
        );
        let survey: &Survey = if api == Api::Cuda { &self.cuda } else { &self.survey };
        let own = || survey.entries.iter().filter(|entry| entry.info.api == api);
        let Some(entry) = own().find(|entry| is_it(entry)) else {
            return Err(match own().next() {
                None => error!(DeviceUnavailable, "{}", verdict::why_no_gpu(api, survey, &self.host)),
                Some(_) => error!(DeviceUnavailable, "{api} has only {}{}", list(own()), self.hiding()),
            });
        };
        let info = &entry.info;
        if info.index.is_none() && self.require_gpu {
            return Err(software_is_ruled_out(info));
        }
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
        let mut apis = survey.apis.clone();
        if apis.is_empty() {
            apis.push(Api::Vulkan);
        }
        if matches!(survey.cuda, CudaState::Working) {
            apis.push(Api::Cuda);
        }
        let verdicts = apis.into_iter().map(|api| verdict::why_no_gpu(api, survey, &self.host));
        let findings = verdicts.map(|verdict| format!("{} ({})", verdict.problem, verdict.fix));
        format!("no GPU was found: {}", findings.chain(self.why_no_cuda()).collect::<Vec<_>>().join("; "))
    }

    fn why_no_cuda(&self) -> Option<String> {
        let fault = self.cuda.cuda.fault()?;
        Some(format!("CUDA was passed over ({fault})"))
    }

    fn hiding(&self) -> String {
        let survey = LazyCell::get(&self.survey).unwrap_or_else(|| &self.cuda);
        survey.hiders().map(|(variable, count)| format!(" ({variable} hides {count})")).collect()
    }
}

pub(super) fn software_is_ruled_out(info: &super::DeviceInfo) -> crate::Error {
    error!(
        DeviceUnavailable,
        "{} is a software adapter, which {REQUIRE_GPU} rules out; unset that, or set {ALLOW_SOFTWARE}=1", info.name
    )
}

fn list<'a>(entries: impl Iterator<Item = &'a Entry>) -> String {
    let lines: Vec<String> = entries.map(|entry| entry.info.to_string()).collect();
    lines.join(", ")
}
