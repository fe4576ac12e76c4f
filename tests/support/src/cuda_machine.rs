//! Machines that have the mocks of NVIDIA's libraries, and ways for a child to make them fail and to read their log.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::child::is_child;
use crate::machine::Machine;
use crate::{Outcome, Stop, mock_cuda, scratch};

/// One mock GPU with NVRTC 12, and no other driver.
pub fn cuda() -> Outcome<Machine> {
    with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?])
}

/// No Vulkan driver, and the libraries in these folders.
pub fn with_libraries(folders: &[PathBuf]) -> Outcome<Machine> {
    equip(Machine::NO_DRIVER, folders)
}

/// Puts these folders on the loader's path, and unsets the variables through which a real CUDA could be found.
pub fn equip(machine: Machine, folders: &[PathBuf]) -> Outcome<Machine> {
    let fixed_places = ["/proc/driver/nvidia", "/usr/local/cuda", "/opt/cuda"];
    if let Some(place) = fixed_places.iter().find(|place| Path::new(place).exists()) {
        return Err(Stop::NotBuilt(format!("the CUDA in {place} cannot be hidden")));
    }
    let hidden = [
        "CUDA_VISIBLE_DEVICES",
        "CUDA_DEVICE_ORDER",
        "CUDA_HOME",
        "CUDA_PATH",
        "CUDA_ROOT",
        "CONDA_PREFIX",
        "VIRTUAL_ENV",
        "XDG_CACHE_HOME",
    ];
    Ok(hidden
        .into_iter()
        .fold(machine, Machine::without)
        .with("HOME", "{scratch}")
        .with("PATH", "/usr/bin:/bin")
        .with("LD_LIBRARY_PATH", mock_cuda::library_path(folders)?)
        .with("WGTENSOR_CACHE_DIR", mock_cuda::cubin_cache()?)
        .with("MOCK_LOG", "{scratch}/log"))
}

/// An empty folder that lasts through one test's children.
pub fn folder(name: &str) -> Outcome<PathBuf> {
    let folder = scratch().join("cuda").join(name);
    if !is_child() {
        drop(fs::remove_dir_all(&folder));
        fs::create_dir_all(&folder)?;
    }
    Ok(folder)
}

/// The files of a folder, in order.
pub fn files(folder: &Path) -> Outcome<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|file| Ok(file?.path()));
    let mut paths = paths.collect::<Outcome<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

impl Machine {
    /// These failures, in `MOCK_FAIL`'s form, happen only within [`failing`].
    pub fn failing_on_demand(self, failures: &str) -> Self {
        self.with("MOCK_FAIL", failures).with("MOCK_FAIL_WHILE", "{scratch}/failing")
    }
}

/// Runs `work` with the failures of [`Machine::failing_on_demand`] turned on.
pub fn failing<T>(work: impl FnOnce() -> T) -> T {
    let switch = env::var_os("MOCK_FAIL_WHILE").expect("this machine fails on demand");
    fs::write(&switch, "").unwrap();
    let result = work();
    fs::remove_file(switch).unwrap();
    result
}

/// One of the labelled lines that the diagnosis has for CUDA.
pub fn detail(label: &str) -> String {
    let details = wgtensor::diagnose().apis.remove(0).details;
    details.into_iter().find(|(known, _)| *known == label).expect("CUDA is usable, and has that line").1
}

/// The mock libraries' log of calls, with one line for each.
#[derive(Debug)]
pub struct Calls(pub Vec<String>);

impl Calls {
    /// Takes the calls that were logged since the last `take`.
    pub fn take() -> Self {
        let path = env::var_os("MOCK_LOG").expect("this runs on the mock driver");
        let text = fs::read_to_string(&path).unwrap_or_default();
        fs::write(path, "").unwrap();
        Self(text.lines().map(str::to_owned).collect())
    }

    /// The details of each use of `call`.
    pub fn of(&self, call: &str) -> Vec<&str> {
        let lines = self.0.iter().filter_map(|line| line.split_once(' '));
        lines.filter(|&(name, _)| name == call).map(|(_, details)| details).collect()
    }

    pub fn count(&self, call: &str) -> usize {
        self.of(call).len()
    }

    /// The sum of the sizes that `call` was given.
    pub fn bytes(&self, call: &str) -> u64 {
        let sizes = self.of(call).into_iter().filter_map(|details| details.split_once("bytes="));
        sizes.map(|(_, size)| size.parse::<u64>().unwrap()).sum()
    }
}
