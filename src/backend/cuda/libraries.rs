//! Finding and loading NVIDIA's shared libraries.

use std::env;
use std::error::Error as _;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::error;

pub(super) const FOLDER_VARIABLE: &str = "WGTENSOR_CUDA_DIR";
/// The major versions of CUDA that we can use, newest first.
pub(super) const MAJORS: [u32; 2] = [13, 12];

/// A library that is never unloaded, since NVIDIA's leave threads and exit handlers behind.
pub(super) struct Library {
    raw: ManuallyDrop<libloading::Library>,
    name: PathBuf,
}

impl Library {
    /// `name` is a path, or a bare file name for the system's loader to find.
    pub fn open(name: &Path) -> Result<Self> {
        let raw = load(name).map_err(|fault| {
            let cause = fault.source().map_or(fault.to_string(), |cause| cause.to_string());
            match cause.contains(&*name.to_string_lossy()) {
                true => error!(DeviceUnavailable, "{cause}"),
                false => error!(DeviceUnavailable, "{}: {cause}", name.display()),
            }
        })?;
        Ok(Self { raw: ManuallyDrop::new(raw), name: name.into() })
    }

    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        let found = unsafe { self.raw.get::<F>(symbol) };
        found
            .map(|function| *function)
            .map_err(|_| error!(DeviceUnavailable, "{} lacks the function {symbol}", self.name.display()))
    }

    /// Takes for its name the file that the loader found, if it has this symbol.
    pub fn locate(&mut self, symbol: &str) -> &Path {
        if let Some(path) = self.file_with(symbol) {
            self.name = path;
        }
        &self.name
    }

    #[cfg(unix)]
    fn file_with(&self, symbol: &str) -> Option<PathBuf> {
        use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
        use std::os::unix::ffi::OsStrExt;
        unsafe extern "C" {
            /// `Dl_info` is four pointers, and the first is to the file's name.
            fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> c_int;
        }
        let mut info = [std::ptr::null(); 4];
        // SAFETY: the address is only looked up, and the name lasts as long as the library.
        let name = unsafe {
            let found = dladdr(self.function(symbol).ok()?, &mut info) != 0;
            (found && !info[0].is_null()).then(|| CStr::from_ptr(info[0]))?
        };
        Some(OsStr::from_bytes(name.to_bytes()).into())
    }

    /// Elsewhere the folders that the loader searches are among [`candidates`] already.
    #[cfg(not(unix))]
    fn file_with(&self, _symbol: &str) -> Option<PathBuf> {
        None
    }
}

#[cfg(not(windows))]
fn load(name: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries are made to be loaded at run time.
    unsafe { libloading::Library::new(name) }
}

/// What a library needs is looked for beside it, and never in the current folder.
#[cfg(windows)]
fn load(name: &Path) -> Result<libloading::Library, libloading::Error> {
    use libloading::os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, Library};
    let beside = if name.is_absolute() { LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    // SAFETY: NVIDIA's libraries are made to be loaded at run time.
    unsafe { Library::load_with_flags(name, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside) }.map(Into::into)
}

/// What to try for a library such as `nvrtc` or `cublas` in these major versions, best first.
/// Each is a file that exists, or a bare name for the system's loader.
pub(super) fn candidates_in(stem: &str, majors: &[u32]) -> Vec<PathBuf> {
    let names: Vec<String> = majors.iter().map(|&major| file_name(stem, major)).collect();
    let files = |roots: Vec<PathBuf>| {
        let folders = roots.into_iter().flat_map(|root| library_folders(&root, stem));
        folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))).filter(|file| file.is_file())
    };
    let bare = names.iter().map(PathBuf::from);
    let mut found = Vec::new();
    for file in files(chosen_roots()).chain(bare).chain(files(usual_roots())) {
        if !found.contains(&file) {
            found.push(file);
        }
    }
    found
}

/// As [`candidates_in`], for the versions that the driver can run.
pub(super) fn candidates(stem: &str) -> Vec<PathBuf> {
    let newest = super::probe::driver().map_or(0, |driver| driver.version.0);
    let majors: Vec<u32> = MAJORS.into_iter().filter(|&major| major <= newest).collect();
    candidates_in(stem, &majors)
}

/// Only these names ship outside a developer's toolkit.
pub(super) fn file_name(stem: &str, major: u32) -> String {
    match stem {
        "nvrtc" if cfg!(windows) => format!("nvrtc64_{major}0_0.dll"),
        _ if cfg!(windows) => format!("{stem}64_{major}.dll"),
        _ => format!("lib{stem}.so.{major}"),
    }
}

/// What the user named, and what came with the program.
fn chosen_roots() -> Vec<PathBuf> {
    let program = env::current_exe().ok();
    let beside = program.as_deref().and_then(Path::parent).map(Path::to_owned);
    listed(FOLDER_VARIABLE).into_iter().chain(beside).collect()
}

fn usual_roots() -> Vec<PathBuf> {
    let variables = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"];
    let mut roots: Vec<PathBuf> = variables.into_iter().flat_map(listed).collect();
    if cfg!(windows) {
        roots.extend(listed("PATH"));
        for folder in listed("ProgramFiles") {
            roots.extend(children(&folder.join("NVIDIA GPU Computing Toolkit").join("CUDA"), "v"));
        }
        for folder in listed("APPDATA") {
            let pythons = children(&folder.join("Python"), "Python");
            roots.extend(pythons.iter().map(|python| python.join("site-packages")));
        }
    } else {
        roots.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
        roots.extend(children("/usr/local".as_ref(), "cuda-"));
        roots.extend(listed("HOME").iter().map(|home| home.join(".local")));
        roots.push("/usr/local".into());
    }
    roots
}

/// Where libraries lie under a plain folder, a toolkit, a conda or Python environment, or pip's target.
fn library_folders(root: &Path, stem: &str) -> Vec<PathBuf> {
    let under = |parent: &Path, paths: &[&str]| -> Vec<PathBuf> {
        // Collecting the components gives Windows its own separators, which its loader insists on.
        paths.iter().map(|path| parent.join(path).components().collect()).collect()
    };
    let mut sites = vec![root.to_owned()];
    let (inner, in_wheel): (&[&str], &[&str]) = if cfg!(windows) {
        sites.extend(under(root, &["Lib/site-packages"]));
        (&["bin/x64", "bin", "Library/bin/x64", "Library/bin"], &["bin/x86_64", "bin"])
    } else {
        for python in children(&root.join("lib"), "python3") {
            sites.extend(under(&python, &["site-packages", "dist-packages"]));
        }
        (&["lib64", "lib"], &["lib"])
    };
    let mut folders = vec![root.to_owned()];
    folders.extend(under(root, inner));
    for site in sites {
        for package in ["cu13", &format!("cuda_{stem}"), stem] {
            folders.extend(under(&site.join("nvidia").join(package), in_wheel));
        }
    }
    folders
}

/// The folders in a variable that is written as `PATH` is.
fn listed(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value).filter_map(|folder| std::path::absolute(folder).ok()).collect()
}

/// What in `folder` has a name that starts with `prefix`, the highest version first.
pub(super) fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut versions: Vec<(Vec<u32>, PathBuf)> = entries
        .filter_map(|entry| {
            let name = entry.file_name();
            let parts = name.to_str()?.strip_prefix(prefix)?.split('.');
            Some((parts.filter_map(|part| part.parse().ok()).collect(), entry.path()))
        })
        .collect();
    versions.sort_unstable();
    versions.into_iter().rev().map(|(_, path)| path).collect()
}
