//! The machine's files, variables and libraries, behind one struct so that tests can substitute a mock machine.

use std::ffi::OsString;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::Api;
use crate::Result;

/// The most that is read of a file. It is far more than a driver manifest or `/etc/group` needs.
const MAX_FILE_BYTES: u64 = 1 << 20;

type Variables = Box<dyn Fn(&str) -> Option<OsString>>;

pub(in super::super) struct Host {
    /// The operating system, as named by `std::env::consts::OS`.
    pub os: &'static str,
    /// The folder that holds `dev`, `sys` and the like.
    pub root: PathBuf,
    pub variables: Variables,
    /// Loads a library, checks that it has the symbol if one is given, and returns the path of its file.
    pub load: fn(&Path, Option<&str>) -> Result<PathBuf>,
    /// Whether to make the checks that are too slow for start-up, such as loading each Vulkan driver.
    pub thorough: bool,
}

impl Host {
    /// The real machine. Nothing is read until it is asked for.
    pub fn current() -> Self {
        #[cfg(any(feature = "wgpu", feature = "cuda"))]
        let load = crate::backend::library::probe;
        #[cfg(not(any(feature = "wgpu", feature = "cuda")))]
        let load = |_: &Path, _: Option<&str>| Err(crate::error::error!(Unsupported, "this build loads no library"));
        let variables = Box::new(|name: &str| std::env::var_os(name));
        Self { os: std::env::consts::OS, root: "/".into(), variables, load, thorough: false }
    }

    /// A machine with no file and no variable, on which every library loads.
    #[cfg(test)]
    pub fn empty(os: &'static str, root: &Path) -> Self {
        Self { os, root: root.into(), variables: Box::new(|_| None), load: |name, _| Ok(name.into()), thorough: true }
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        (self.variables)(name).map(|value| value.to_string_lossy().into_owned())
    }

    /// The paths in a variable with the syntax of `PATH`, or `None` if it is unset or lists none.
    pub(super) fn paths_in(&self, name: &str) -> Option<Vec<PathBuf>> {
        let list = (self.variables)(name)?;
        let paths: Vec<PathBuf> = std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect();
        (!paths.is_empty()).then_some(paths)
    }

    /// The file through which wgpu reaches this API.
    pub fn library_of(&self, api: Api) -> Result<PathBuf> {
        let (name, symbol) = match (api, self.os) {
            (Api::Metal, _) => ("/System/Library/Frameworks/Metal.framework/Metal", "MTLCreateSystemDefaultDevice"),
            (Api::Dx12, _) => ("d3d12.dll", "D3D12CreateDevice"),
            (_, "windows") => ("vulkan-1.dll", "vkGetInstanceProcAddr"),
            (_, "android") => ("libvulkan.so", "vkGetInstanceProcAddr"),
            _ => ("libvulkan.so.1", "vkGetInstanceProcAddr"),
        };
        (self.load)(name.as_ref(), Some(symbol))
    }

    pub fn is_container(&self) -> bool {
        let markers = [".dockerenv", "run/.containerenv", "run/systemd/container", ".singularity.d"];
        markers.iter().any(|marker| self.root.join(marker).exists())
            || ["KUBERNETES_SERVICE_HOST", "container"].iter().any(|name| self.variable(name).is_some())
    }
}

/// The sorted paths in a folder. The list is empty if the folder cannot be read.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Reads a regular file as text. Other kinds of file are refused, since reading a pipe would block.
pub(super) fn text(file: &Path) -> std::io::Result<String> {
    if !fs::metadata(file)?.is_file() {
        return Err(std::io::Error::other("it is not a file"));
    }
    std::io::read_to_string(fs::File::open(file)?.take(MAX_FILE_BYTES))
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
