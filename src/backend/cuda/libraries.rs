//! Lists the places where NVRTC and cuBLAS may be installed, in the order that `docs/cuda.md` gives.

use std::env;
use std::path::{Path, PathBuf};

pub(super) use crate::backend::library::Library;

pub(super) const FOLDER_VARIABLE: &str = "WGTENSOR_CUDA_DIR";
/// The major versions of CUDA that we can use, newest first.
pub(super) const MAJORS: [u32; 2] = [13, 12];

/// The files to try for a library such as `nvrtc` or `cublasLt` in these major versions, best first. Each is a path that
/// exists, or a bare name for the system's loader to resolve.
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

/// Opens a candidate. A bare name may well not be installed, so its failure is only logged, and gives `None`.
pub(super) fn open(file: &Path) -> Option<crate::Result<Library>> {
    Some(Library::open(file).inspect_err(|fault| log::debug!("{fault}"))).filter(|it| it.is_ok() || file.is_absolute())
}

/// The library's file name with its major version. Names without a version come only with a developer's toolkit.
pub(super) fn file_name(stem: &str, major: u32) -> String {
    match stem {
        "nvrtc" if cfg!(windows) => format!("nvrtc64_{major}0_0.dll"),
        _ if cfg!(windows) => format!("{stem}64_{major}.dll"),
        _ => format!("lib{stem}.so.{major}"),
    }
}

/// The folders that the user named, and the program's own folder.
fn chosen_roots() -> Vec<PathBuf> {
    let program = env::current_exe().ok();
    let beside = program.as_deref().and_then(Path::parent).map(Path::to_owned);
    listed(FOLDER_VARIABLE).into_iter().chain(beside).collect()
}

/// The places where toolkits, conda and pip usually install.
fn usual_roots() -> Vec<PathBuf> {
    let variables = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"];
    let mut roots: Vec<PathBuf> = variables.into_iter().flat_map(listed).collect();
    roots.extend(pythons_on_path());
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

/// The Python environments that are on `PATH`. A container image often puts one there, and sets no other variable.
fn pythons_on_path() -> impl Iterator<Item = PathBuf> {
    let names: &[&str] = if cfg!(windows) { &["python.exe"] } else { &["python3", "python"] };
    let folders = listed("PATH").into_iter().filter(|folder| names.iter().any(|name| folder.join(name).is_file()));
    // The path is not canonicalised, since a virtual environment's `python` is a link that leads out of it.
    folders.filter_map(|folder| folder.parent().map(Path::to_owned))
}

/// The folders that may hold the library, if `root` is a plain folder, a toolkit, a conda or Python environment, or the
/// target of `pip install --target`.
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
    // cuBLAS's wheel holds cuBLASLt too.
    let wheel = stem.trim_end_matches("Lt");
    for site in sites {
        for package in ["cu13", &format!("cuda_{wheel}"), wheel] {
            folders.extend(under(&site.join("nvidia").join(package), in_wheel));
        }
    }
    folders
}

/// The folders in an environment variable that has the syntax of `PATH`.
fn listed(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value).filter_map(|folder| std::path::absolute(folder).ok()).collect()
}

/// The entries of `folder` whose names are `prefix` and then a version, the highest version first.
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
