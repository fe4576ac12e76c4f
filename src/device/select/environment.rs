//! The environment variables that steer the choice of a device.

use super::selector::{items, normalize};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::device::row::STORED_TUNING;
use crate::error::error;
use crate::op::tuning::{self, Tuning};

pub(super) const DEVICE: &str = "WGTENSOR_DEVICE";
pub(super) const REQUIRE_GPU: &str = "WGTENSOR_REQUIRE_GPU";
pub(super) const ALLOW_SOFTWARE: &str = "WGTENSOR_ALLOW_SOFTWARE";
pub(super) const VISIBLE_DEVICES: &str = "WGTENSOR_VISIBLE_DEVICES";
pub(super) const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const CUBLAS: &str = "WGTENSOR_CUBLAS";
const CUDA_GRAPHS: &str = "WGTENSOR_CUDA_GRAPHS";
const CPU_ISA: &str = "WGTENSOR_CPU_ISA";
const WORK_BUDGET: &str = "WGTENSOR_WORK_BUDGET";

#[derive(Clone, Debug, Default)]
pub(super) struct Environment {
    pub device: Option<String>,
    pub require_gpu: bool,
    pub allow_software: bool,
    /// From `WGTENSOR_VISIBLE_DEVICES`: the indices of the GPUs to show, in their new order.
    pub visible: Option<Vec<usize>>,
    /// `CUDA_VISIBLE_DEVICES`, unparsed, since NVIDIA's driver decides what it means.
    pub cuda_visible: Option<String>,
    /// Whether CUDA numbers its GPUs by PCI address, and not fastest first.
    pub cuda_in_pci_order: bool,
    pub work_budget: Option<u64>,
    pub without_cublas: bool,
    pub without_graphs: bool,
    /// Changes to a GPU's row of the tuning table.
    pub tuning: String,
    pub without_stored_tuning: bool,
}

impl Environment {
    /// Reads the variables. An invalid value is an error, since a guess could put a job on the wrong device.
    pub fn read() -> Result<Self> {
        let on_or_off = "1 or 0";
        cpu_isa()?;
        Ok(Self {
            device: value(DEVICE).filter(|text| !normalize(text).is_empty()),
            require_gpu: parsed(REQUIRE_GPU, on_or_off, switch)?.unwrap_or(false),
            allow_software: parsed(ALLOW_SOFTWARE, on_or_off, switch)?.unwrap_or(false),
            visible: parsed(VISIBLE_DEVICES, "indices such as 0,2, or to all or none", indices)?.flatten(),
            work_budget: parsed(WORK_BUDGET, "a count of multiply-adds, such as 1e9", count)?.flatten(),
            without_cublas: parsed(CUBLAS, on_or_off, is_turned_off)?.unwrap_or(false),
            without_graphs: parsed(CUDA_GRAPHS, on_or_off, is_turned_off)?.unwrap_or(false),
            tuning: tuning_changes()?,
            without_stored_tuning: parsed(STORED_TUNING, on_or_off, is_turned_off)?.unwrap_or(false),
            ..Self::with_only_cuda_variables()
        })
    }

    /// Reads only CUDA's variables, as if no `WGTENSOR_` variable were set.
    pub fn with_only_cuda_variables() -> Self {
        Self {
            cuda_visible: value(CUDA_VISIBLE_DEVICES),
            cuda_in_pci_order: value("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID"),
            ..Self::default()
        }
    }
}

/// The instruction set that the CPU is to use.
pub(super) fn cpu_isa() -> Result<Isa> {
    let known = |text: &str| [""].into_iter().chain(Isa::NAMES).find(|name| *name == text);
    let Some(name) = parsed(CPU_ISA, "avx512, avx2, neon or portable", known)?.filter(|name| !name.is_empty()) else {
        return Ok(Isa::best());
    };
    Isa::available().find(|isa| isa.name() == name).ok_or_else(|| {
        let available = Vec::from_iter(Isa::available().map(Isa::name)).join(" or ");
        error!(DeviceUnavailable, "{CPU_ISA} is {name:?}, which this CPU does not run; set it to {available}")
    })
}

/// As [`cpu_isa`], for the calls that cannot fail.
pub(super) fn cpu_isa_or_best() -> Isa {
    cpu_isa().unwrap_or_else(|fault| {
        log::warn!("the CPU uses its best instruction set, since {fault}");
        Isa::best()
    })
}

fn value(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn parsed<T>(name: &str, expected: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>> {
    let parse = |text: String| {
        parse(&normalize(&text))
            .ok_or_else(|| error!(InvalidArgument, "{name} is {text:?}, which means nothing; set it to {expected}"))
    };
    value(name).map(parse).transpose()
}

fn tuning_changes() -> Result<String> {
    let Some(text) = value(tuning::VARIABLE) else {
        return Ok(String::new());
    };
    let changes = normalize(&text);
    Tuning::PLAIN
        .with(&changes)
        .map_err(|why| error!(InvalidArgument, "{} is {text:?}, and {why}", tuning::VARIABLE))?;
    Ok(changes)
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "yes" | "y" | "on" => Some(true),
        "0" | "false" | "no" | "n" | "off" | "" => Some(false),
        _ => None,
    }
}

/// An empty value leaves the default, as it does for the switches that are off by default.
fn is_turned_off(text: &str) -> Option<bool> {
    switch(text).map(|on| !on && !text.is_empty())
}

/// An empty list and -1 hide every GPU, as they do in `CUDA_VISIBLE_DEVICES`.
fn indices(text: &str) -> Option<Option<Vec<usize>>> {
    let mut indices = Vec::new();
    match text {
        "all" => return Some(None),
        "none" | "-1" => {}
        _ => {
            for item in items(text) {
                let index = item.parse().ok()?;
                if !indices.contains(&index) {
                    indices.push(index);
                }
            }
        }
    }
    Some(Some(indices))
}

fn count(text: &str) -> Option<Option<u64>> {
    if text.is_empty() {
        return Some(None);
    }
    let count: f64 = text.replace('_', "").parse().ok()?;
    (count >= 1.0 && count.is_finite()).then_some(Some(count as u64))
}
