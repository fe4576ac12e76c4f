//! Decides which device a selector means, and words the reason. The caller supplies the adapters and the function that
//! opens one, so tests can run it on mock machines.

use std::collections::BTreeSet;

use super::causes::{self, Host};
use super::cuda::CudaState;
use super::enumeration::{Enumerator, VisibleAdapter};
use super::environment::{ALLOW_SOFTWARE, REQUIRE_GPU};
use super::selector::Selector;
use super::{Api, DeviceInfo};
use crate::Result;
use crate::error::{ensure, error};

pub(super) const CPU_BY_NAME: &str = "the CPU was asked for by name";

/// A device that the picker wants opened.
pub(super) enum Candidate<'a> {
    Cpu,
    Gpu(&'a VisibleAdapter),
}

/// An opened device, and the reason that it was chosen.
type Picked<T> = Result<(T, String)>;

/// Asking for the CPU by name must load no driver, and a GPU that opens through CUDA must load only CUDA's. So the
/// picker asks its enumerator for as little as it can.
pub(super) struct Picker<'a, O> {
    pub adapters: Enumerator<'a>,
    pub open: O,
    /// The machine to examine for the cause when an API has no GPU.
    pub host: Host,
}

impl<T, O: Fn(Candidate) -> Result<T>> Picker<'_, O> {
    /// The first of `selectors` that opens.
    pub fn first_of(&self, selectors: &[Selector]) -> Picked<T> {
        let attempt = |selector| self.pick(selector).map_err(|fault| format!("{selector} is unavailable: {fault}"));
        first_success(Vec::new(), selectors.iter().map(attempt), "; so ", "; and ")
    }

    /// Opens each GPU that works, through its best API, or the CPU if none does.
    pub fn every_gpu(&self) -> Result<Vec<(T, String)>> {
        let indices: BTreeSet<usize> = self.adapters.all().gpus().filter_map(|entry| entry.info.index).collect();
        let (mut opened, mut left_out) = (Vec::new(), Vec::new());
        for index in indices {
            match self.first_working(self.routes(Some(index)), "one of every GPU that works") {
                Ok(picked) => opened.push(picked),
                Err(fault) => left_out.push(format!("GPU {index} is left out: {fault}")),
            }
        }
        left_out.iter().for_each(|failure| log::warn!("{failure}"));
        if opened.is_empty() {
            let cause =
                if left_out.is_empty() { self.why_no_gpu() } else { format!("no GPU works: {}", left_out.join("; ")) };
            return Ok(vec![self.cpu_instead(cause)?]);
        }
        for (_, reason) in &mut opened {
            reason.extend(left_out.iter().map(|failure| format!("; {failure}")));
        }
        Ok(opened)
    }

    fn pick(&self, selector: &Selector) -> Picked<T> {
        match selector {
            Selector::Cpu => Ok(((self.open)(Candidate::Cpu)?, CPU_BY_NAME.into())),
            Selector::Auto | Selector::Index(_) if self.routes(None).next().is_none() => {
                self.cpu_instead(self.why_no_gpu())
            }
            Selector::Auto => self
                .first_working(self.routes(None), "the first GPU that works")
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
            !self.adapters.environment.require_gpu,
            DeviceUnavailable,
            "{cause}; {REQUIRE_GPU} rules the CPU out, so unset it or ask for `cpu` by name"
        );
        Ok(((self.open)(Candidate::Cpu)?, format!("the CPU was chosen, as {cause}")))
    }

    /// The adapters of the GPU with this index, or of any GPU, best first. The iterator is lazy: the other drivers are
    /// loaded only when the caller goes past CUDA's adapter.
    fn routes(&self, index: Option<usize>) -> impl Iterator<Item = &VisibleAdapter> {
        let first =
            self.adapters.cuda().gpus().find(|it| it.info.api == Api::Cuda && it.info.index == index.or(Some(0)));
        let is_further = move |entry: &&VisibleAdapter| {
            (index.is_none() || entry.info.index == index) && first.is_none_or(|first| first.info.id != entry.info.id)
        };
        let further = std::iter::once_with(|| self.adapters.all().gpus()).flatten().filter(is_further);
        first.into_iter().chain(further)
    }

    fn gpu(&self, index: usize) -> Picked<T> {
        if self.routes(Some(index)).next().is_some() {
            return self.first_working(self.routes(Some(index)), "the one asked for");
        }
        let Some(last) = self.adapters.all().gpus().filter_map(|entry| entry.info.index).max() else {
            return Err(error!(DeviceUnavailable, "{}", self.why_no_gpu()));
        };
        Err(error!(
            DeviceUnavailable,
            "the last GPU is {last}{}; the choices are {}",
            self.hiding(),
            list(self.adapters.all().gpus())
        ))
    }

    fn named(&self, api: Api, is_it: impl Fn(&VisibleAdapter) -> bool) -> Picked<T> {
        // A build without CUDA can refuse before any driver is loaded.
        ensure!(
            api != Api::Cuda || cfg!(feature = "cuda"),
            DeviceUnavailable,
            "{}",
            causes::not_built(api, &self.host)
        );
        let enumeration = if api == Api::Cuda { self.adapters.cuda() } else { self.adapters.all() };
        let own = || enumeration.entries.iter().filter(|entry| entry.info.api == api);
        let Some(entry) = own().find(|entry| is_it(entry)) else {
            return Err(match own().next() {
                None => error!(DeviceUnavailable, "{}", causes::why_no_gpu(api, enumeration, &self.host)),
                Some(_) => error!(DeviceUnavailable, "{api} has only {}{}", list(own()), self.hiding()),
            });
        };
        let info = &entry.info;
        if info.index.is_none() && self.adapters.environment.require_gpu {
            return Err(software_is_ruled_out(info));
        }
        let device = (self.open)(Candidate::Gpu(entry))?;
        Ok((device, format!("{} was asked for by name", info.selector)))
    }

    fn first_working<'a>(&self, entries: impl Iterator<Item = &'a VisibleAdapter>, role: &str) -> Picked<T> {
        let attempt = |entry: &VisibleAdapter| {
            let DeviceInfo { index, selector, name, kind, api, .. } = &entry.info;
            let device =
                (self.open)(Candidate::Gpu(entry)).map_err(|fault| format!("{selector} ({name}) failed: {fault}"))?;
            let index = index.unwrap_or_default();
            Ok((device, format!("GPU {index} ({kind}, through {api}) is {role}{}", self.hiding())))
        };
        first_success(Vec::from_iter(self.why_no_cuda()), entries.map(attempt), "; ", "; ")
    }

    /// Explains, for each API that was tried, why it has no GPU.
    fn why_no_gpu(&self) -> String {
        let enumeration = self.adapters.all();
        let mut apis = enumeration.apis.clone();
        if apis.is_empty() {
            apis.push(Api::Vulkan);
        }
        if matches!(enumeration.cuda, CudaState::Working) {
            apis.push(Api::Cuda);
        }
        let causes = apis.into_iter().map(|api| causes::why_no_gpu(api, enumeration, &self.host));
        let findings = causes.map(|cause| format!("{} ({})", cause.problem, cause.fix));
        format!("no GPU was found: {}", findings.chain(self.why_no_cuda()).collect::<Vec<_>>().join("; "))
    }

    fn why_no_cuda(&self) -> Option<String> {
        let fault = self.adapters.cuda().cuda.fault()?;
        Some(format!("CUDA was passed over ({fault})"))
    }

    /// A remark for each variable that hides GPUs, to append to a message.
    fn hiding(&self) -> String {
        let enumeration = self.adapters.all_or_cuda();
        enumeration.hiding_variables().map(|(variable, count)| format!(" ({variable} hides {count})")).collect()
    }
}

/// Makes the attempts until one succeeds. The reason, or else the error, lists `notes` and what each attempt said,
/// joined by the separator for that outcome.
fn first_success<T>(
    mut notes: Vec<String>,
    attempts: impl Iterator<Item = Result<(T, String), String>>,
    success_separator: &str,
    failure_separator: &str,
) -> Picked<T> {
    for attempt in attempts {
        match attempt.inspect_err(|failure| log::debug!("{failure}")) {
            Ok((device, reason)) => return Ok((device, [notes, vec![reason]].concat().join(success_separator))),
            Err(failure) => notes.push(failure),
        }
    }
    Err(error!(DeviceUnavailable, "{}", notes.join(failure_separator)))
}

pub(super) fn software_is_ruled_out(info: &DeviceInfo) -> crate::Error {
    error!(
        DeviceUnavailable,
        "{} is a software adapter, which {REQUIRE_GPU} rules out; unset that, or set {ALLOW_SOFTWARE}=1", info.name
    )
}

fn list<'a>(entries: impl Iterator<Item = &'a VisibleAdapter>) -> String {
    let lines: Vec<String> = entries.map(|entry| entry.info.to_string()).collect();
    lines.join(", ")
}
