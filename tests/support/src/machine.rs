//! Simulated machines: the Vulkan drivers and environment variables that a child process sees.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::suite::STORED_TUNING;
use crate::{Outcome, Stop, fail, repository, scratch, skip};

#[derive(Clone, Debug)]
pub struct Machine {
    drivers: Drivers,
    variables: Vec<(&'static str, Option<String>)>,
}

#[derive(Clone, Copy, Debug)]
enum Drivers {
    /// Whatever is installed here.
    Own,
    /// That many Vulkan adapters, all lavapipe, and no others.
    Lavapipes(usize),
    /// Lavapipe alone, behind `tests/devices/shim.c`, which can make its calls fail.
    Shim,
    /// Lavapipe posing as an NVIDIA card on each of these PCI buses.
    Nvidia(&'static [u8]),
}

impl Machine {
    pub const THIS: Self = Self::new(Drivers::Own);
    pub const NO_DRIVER: Self = Self::new(Drivers::Lavapipes(0));
    pub const LAVAPIPE: Self = Self::new(Drivers::Lavapipes(1));
    pub const TWO_LAVAPIPES: Self = Self::new(Drivers::Lavapipes(2));
    pub const SHIM: Self = Self::new(Drivers::Shim);

    pub const fn with_nvidia_cards_on(buses: &'static [u8]) -> Self {
        Self::new(Drivers::Nvidia(buses))
    }

    const fn new(drivers: Drivers) -> Self {
        Self { drivers, variables: Vec::new() }
    }

    /// `{scratch}` in the value stands for a folder of the child's own.
    pub fn with(mut self, variable: &'static str, value: impl AsRef<OsStr>) -> Self {
        let value = value.as_ref().to_string_lossy().into_owned();
        self.variables.push((variable, Some(value)));
        self
    }

    pub fn without(mut self, variable: &'static str) -> Self {
        self.variables.push((variable, None));
        self
    }

    /// Sets a command up to run on this machine. The returned folder holds the drivers' manifests, and must outlive the run.
    pub fn prepare(&self, command: &mut Command) -> Outcome<TempDir> {
        let scratch = tempfile::tempdir_in(scratch())?;
        for (name, _) in env::vars_os() {
            // These two say where this machine keeps its own CUDA libraries and kernels.
            let is_own =
                matches!(self.drivers, Drivers::Own) && (name == "WGTENSOR_CUDA_DIR" || name == "WGTENSOR_CACHE_DIR");
            if name.to_string_lossy().starts_with("WGTENSOR_") && !is_own {
                command.env_remove(name);
            }
        }
        command.env_remove("WGPU_VALIDATION").env("NODEVICE_SELECT", "1").env(STORED_TUNING, "0");
        if !matches!(self.drivers, Drivers::Own) {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
        for (variable, value) in &self.variables {
            match value {
                Some(value) => command.env(variable, value.replace("{scratch}", &scratch.path().to_string_lossy())),
                None => command.env_remove(variable),
            };
        }
        let libraries = match self.drivers {
            Drivers::Own => return Ok(scratch),
            _ if !cfg!(target_os = "linux") => {
                return Err(Stop::NotBuilt("only on Linux can every driver be hidden".into()));
            }
            Drivers::Lavapipes(count) => (0..count).map(|_| lavapipe()).collect::<Outcome<_>>()?,
            Drivers::Shim => vec![build_shim(scratch.path(), 0)?],
            Drivers::Nvidia(buses) => {
                buses.iter().map(|&bus| build_shim(scratch.path(), bus)).collect::<Outcome<_>>()?
            }
        };
        let mut manifests = Vec::new();
        for (number, library) in libraries.iter().enumerate() {
            let driver = json!({"library_path": library, "api_version": "1.3.0"});
            let manifest = json!({"file_format_version": "1.0.0", "ICD": driver});
            manifests.push(scratch.path().join(format!("{number}.json")));
            fs::write(&manifests[number], manifest.to_string())?;
        }
        if manifests.is_empty() {
            manifests.push(scratch.path().join("absent.json"));
        }
        let list = env::join_paths(manifests)?;
        // Older loaders know only the second name.
        command.env("VK_DRIVER_FILES", &list).env("VK_ICD_FILENAMES", &list);
        command.env("SHIM_DIR", scratch.path());
        Ok(scratch)
    }
}

/// Lavapipe's library, as the loader would find it.
fn lavapipe() -> Outcome<PathBuf> {
    if !wgtensor::check::HAS_WGPU {
        return Err(Stop::NotBuilt("built without the `wgpu` feature".into()));
    }
    let named = env::var_os("VK_DRIVER_FILES").or_else(|| env::var_os("VK_ICD_FILENAMES"));
    let manifests: Vec<PathBuf> = match named {
        Some(list) => env::split_paths(&list).collect(),
        None => {
            let files = fs::read_dir("/usr/share/vulkan/icd.d").into_iter().flatten();
            files.flatten().map(|file| file.path()).collect()
        }
    };
    let library = |manifest: &PathBuf| {
        let name = manifest.file_name()?.to_str()?;
        let ours = ["lvp_icd.json".into(), format!("lvp_icd.{}.json", env::consts::ARCH)];
        ours.iter().find(|it| *it == name)?;
        let content: Value = serde_json::from_slice(&fs::read(manifest).ok()?).ok()?;
        let path = content["ICD"]["library_path"].as_str()?;
        Some(if path.contains('/') { manifest.parent()?.join(path) } else { path.into() })
    };
    match manifests.iter().find_map(library) {
        Some(library) => Ok(library),
        None => skip("lavapipe is not installed"),
    }
}

fn build_shim(folder: &Path, nvidia_bus: u8) -> Outcome<PathBuf> {
    let shim = folder.join(format!("shim-{nvidia_bus}.so"));
    let compiled = Command::new("cc")
        .arg(format!("-DREAL_DRIVER={:?}", lavapipe()?))
        .arg(format!("-DNVIDIA_BUS={nvidia_bus}"))
        .arg(repository("tests/devices/shim.c"))
        .args(["-shared", "-fPIC", "-Wall", "-Werror", "-ldl", "-o"])
        .arg(&shim)
        .output();
    match compiled {
        Err(cause) => skip(format!("no C compiler for the driver shim: {cause}")),
        Ok(output) if output.status.success() => Ok(shim),
        Ok(output) => fail(String::from_utf8_lossy(&output.stderr)),
    }
}
