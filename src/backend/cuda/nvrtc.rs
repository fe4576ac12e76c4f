//! Loads NVRTC, NVIDIA's run-time compiler, and chooses an installed copy that suits the GPU and the driver.

#[cfg(test)]
mod real_compiler;

use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::Version;
use super::emit::OPTIONS;
use super::exit::{self, ExitGuard};
use super::libraries::{self, FOLDER_VARIABLE, Library, MAJORS};
use super::memo::Memo;
use crate::error::error;
use crate::{Error, Result};

// Two values of `nvrtcResult`, from nvrtc.h.
const OUT_OF_MEMORY: c_int = 1;
const BUILTINS_FAILED: c_int = 7;
/// A count of architectures past this is taken as garbage from a broken library.
const MAX_ARCHITECTURES: c_int = 1024;
const REINSTALL: &str = "install NVRTC again";

type NvrtcProgram = *mut c_void;
type Texts = *const *const c_char;
type SizeOf = unsafe extern "C" fn(NvrtcProgram, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(NvrtcProgram, *mut u8) -> c_int;

pub(super) struct Nvrtc {
    pub path: PathBuf,
    pub version: Version,
    /// The architectures that it supports, in rising order, such as 75 for sm_75.
    architectures: Vec<c_int>,
    create: unsafe extern "C" fn(*mut NvrtcProgram, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(NvrtcProgram, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut NvrtcProgram) -> c_int,
    log: (SizeOf, Fetch),
    cubin: (SizeOf, Fetch),
}

/// The first NVRTC whose cubins this GPU and driver can run, and the architecture to compile for.
pub(super) fn choose(capability: Version, driver: Version) -> Result<(Arc<Nvrtc>, c_int)> {
    static LOADED: Memo<PathBuf, Arc<Nvrtc>> = Memo::new();
    let mut findings: Vec<Error> = Vec::new();
    let usable = libraries::candidates("nvrtc");
    // Versions that are too new for the driver come last, and are loaded only so that the error can name them.
    let others = libraries::candidates_in("nvrtc", &MAJORS).into_iter().filter(|file| !usable.contains(file));
    for file in usable.iter().cloned().chain(others) {
        let Some(library) = libraries::open(&file) else { continue };
        let suited = LOADED
            .get_or_make(file.as_path(), || Ok(Arc::new(Nvrtc::new(library?)?)))
            .and_then(|nvrtc| Ok((nvrtc.architecture_for(capability, driver)?, nvrtc)));
        match suited {
            Ok((architecture, nvrtc)) => return Ok((nvrtc, architecture)),
            Err(finding) if findings.iter().any(|known| known.to_string() == finding.to_string()) => {}
            Err(finding) => findings.push(finding),
        }
    }
    if findings.is_empty() {
        return Err(error!(DeviceUnavailable, "NVRTC, which compiles the kernels, was not found").with_fix(&format!(
            "`pip install nvidia-cuda-nvrtc-cu12` or install the CUDA toolkit, and set {FOLDER_VARIABLE} to the \
             folder with {} if it is in an unusual place",
            libraries::file_name("nvrtc", 12)
        )));
    }
    let (problems, mut fixes): (Vec<&str>, Vec<&str>) =
        findings.iter().map(Error::problem_and_fix).map(|(problem, fix)| (problem, fix.unwrap_or(REINSTALL))).unzip();
    fixes.dedup();
    Err(error!(DeviceUnavailable, "{}", problems.join(", and ")).with_fix(&fixes.join("; or ")))
}

impl Nvrtc {
    fn new(mut library: Library) -> Result<Self> {
        let _exit_guard = ExitGuard::new()?;
        let path = library.locate("nvrtcVersion").to_owned();
        // SAFETY: each function is given its signature from nvrtc.h. The integers are valid places for results, and
        // `architectures` has the length that NVRTC reported.
        let nvrtc = unsafe {
            type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
            type QueryTwo = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
            let (mut major, mut minor, mut count) = (0, 0, 0);
            let mut status = library.function::<QueryTwo>("nvrtcVersion")?(&mut major, &mut minor);
            status |= library.function::<Query>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = Vec::new();
            if status == 0 && (1..=MAX_ARCHITECTURES).contains(&count) {
                architectures.resize(count as usize, 0);
                status = library.function::<Query>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            }
            if status != 0 || architectures.is_empty() {
                let problem = "cannot say what it compiles for, and may be a link stub";
                return Err(error!(DeviceUnavailable, "{} {problem}", path.display()).with_fix("install NVRTC itself"));
            }
            architectures.sort_unstable();
            Self {
                version: Version(major as u32, minor as u32),
                architectures,
                create: library.function("nvrtcCreateProgram")?,
                compile: library.function("nvrtcCompileProgram")?,
                destroy: library.function("nvrtcDestroyProgram")?,
                log: (library.function("nvrtcGetProgramLogSize")?, library.function("nvrtcGetProgramLog")?),
                cubin: (library.function("nvrtcGetCUBINSize")?, library.function("nvrtcGetCUBIN")?),
                path,
            }
        };
        // NVRTC opens its builtins library by bare name, which succeeds if we have already loaded it. If it is not
        // beside NVRTC, a trial compilation shows whether the loader finds it elsewhere.
        let beside = nvrtc.path.with_file_name(nvrtc.builtins_name());
        if !beside.is_file() || Library::open(&beside).is_err() {
            let trial = "extern \"C\" __global__ void trial() {}\n";
            let newest = nvrtc.architectures.last().copied().unwrap_or_default();
            nvrtc.compile("trial", trial, newest)?;
        }
        log::debug!("loaded {nvrtc}");
        Ok(nvrtc)
    }

    fn builtins_name(&self) -> String {
        let Version(major, minor) = self.version;
        match cfg!(windows) {
            true => format!("nvrtc-builtins64_{major}{minor}.dll"),
            false => format!("libnvrtc-builtins.so.{major}.{minor}"),
        }
    }

    /// The architecture to compile for, or why this NVRTC cannot serve the GPU. A cubin runs on later minor versions of
    /// its architecture, and under any driver of its major CUDA version or later.
    fn architecture_for(&self, capability: Version, driver: Version) -> Result<c_int> {
        if self.version.0 > driver.0 {
            return Err(error!(DeviceUnavailable, "{self} is too new for the driver, which is for CUDA {driver}")
                .with_fix(&format!("update the driver, or install NVRTC {}", driver.0)));
        }
        let own = (capability.0 * 10 + capability.1) as c_int;
        let mut known = self.architectures.iter().copied();
        // A cubin for a Tegra chip does not run on other GPUs, nor the reverse.
        let is_tegra = |architecture| matches!(architecture, 53 | 62 | 72 | 87 | 101 | 110);
        let is_compatible = |known| known < own && known / 10 == own / 10 && !is_tegra(known) && !is_tegra(own);
        if let Some(suited) = known.rfind(|&known| known == own || is_compatible(known)) {
            return Ok(suited);
        }
        let oldest = self.architectures.first().copied().unwrap_or_default();
        let newest = self.architectures.last().copied().unwrap_or_default();
        let (fault, fix) = match own < oldest {
            true if own >= 50 && self.version.0 > 12 => {
                ("old", "install NVRTC 12, as with `pip install nvidia-cuda-nvrtc-cu12`")
            }
            true => ("old", "use it through Vulkan or DX12"),
            false => ("new", "install a newer NVRTC, as with `pip install -U nvidia-cuda-nvrtc`"),
        };
        Err(error!(
            DeviceUnavailable,
            "the GPU (sm_{own}) is too {fault} for {self}, which compiles for sm_{oldest} to sm_{newest}"
        )
        .with_fix(fix))
    }

    /// Runs the compiler with [`OPTIONS`] and `extra`, and returns its status, the cubin and the log.
    fn run(&self, name: &str, source: &str, architecture: c_int, extra: &[&str]) -> Result<(c_int, Vec<u8>, Vec<u8>)> {
        let _exit_guard = ExitGuard::new()?;
        let c_text = |text: &str| CString::new(text).map_err(|_| error!(Kernel, "{name}: the source has a NUL in it"));
        let (file, source) = (c_text(&format!("{name}.cu"))?, c_text(source)?);
        // Only the target sm_90a has `wgmma`. It runs on every GPU that sm_90 does.
        let target = format!("--gpu-architecture=sm_{architecture}{}", if architecture == 90 { "a" } else { "" });
        let options = OPTIONS.iter().chain(extra).copied().chain([target.as_str()]);
        let options: Vec<CString> = options.map(c_text).collect::<Result<_>>()?;
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the source, the name and the options are NUL-terminated and outlive the program, which is used only
        // between its successful creation and its destruction.
        let outcome = unsafe {
            match (self.create)(&mut program, source.as_ptr(), file.as_ptr(), 0, null(), null()) {
                0 => {
                    let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
                    let cubin = if status == 0 { fetch(program, self.cubin) } else { Vec::new() };
                    let log = fetch(program, self.log);
                    (self.destroy)(&mut program);
                    (status, cubin, log)
                }
                status => (status, Vec::new(), Vec::new()),
            }
        };
        exit::register_handler();
        Ok(outcome)
    }

    /// Compiles `source` to a cubin. PTX is never used, since a driver older than NVRTC would refuse it.
    pub fn compile(&self, name: &str, source: &str, architecture: c_int) -> Result<Vec<u8>> {
        let (status, cubin, log) = self.run(name, source, architecture, &[])?;
        match status {
            0 if !cubin.is_empty() => Ok(cubin),
            OUT_OF_MEMORY => Err(error!(OutOfMemory, "the host has no room for {self} to compile {name}")),
            BUILTINS_FAILED => Err(error!(DeviceUnavailable, "{self} cannot load its builtins").with_fix(&format!(
                "put {} in {}, or {REINSTALL}",
                self.builtins_name(),
                self.path.parent().unwrap_or(Path::new("")).display()
            ))),
            _ => Err(error!(
                Kernel,
                "{name}: {self} made no kernel for sm_{architecture} (NVRTC error {status}):\n{}",
                String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])
            )),
        }
    }
}

/// Returns a program's log or cubin, or nothing if NVRTC has none.
///
/// # Safety
/// `program` must be alive, and must come from the same NVRTC as the two functions.
unsafe fn fetch(program: NvrtcProgram, (size_of, fetch): (SizeOf, Fetch)) -> Vec<u8> {
    let mut size = 0;
    // SAFETY: the caller guarantees that the program is alive, and `bytes` has the size that NVRTC reported.
    unsafe {
        if size_of(program, &mut size) != 0 || size == 0 {
            return Vec::new();
        }
        let mut bytes = vec![0; size];
        if fetch(program, bytes.as_mut_ptr()) != 0 {
            bytes.clear();
        }
        bytes
    }
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {} ({})", self.version, self.path.display())
    }
}
