//! Builds the mocks of NVIDIA's libraries in `tests/mock_cuda`, whose README describes them.
//!
//! Each function gives a folder that holds one library, for a test to put on the library path of
//! a child process. All of them skip the test where the mock libraries cannot be built.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use super::paths::{build_scratch, checkout};
use super::{Outcome, fail, skip};

/// The folder of the C++ sources, from the repository's root.
const SOURCES: &str = "tests/mock_cuda";

/// The folder of `libcuda.so.1`.
pub fn driver() -> Outcome<PathBuf> {
    library("driver", "cuda", "libcuda.so.1", &[])
}

/// The folder of a `libcuda.so.1` that does not export `symbol`, such as `cuMemAlloc_v2`.
pub fn driver_without(symbol: &str) -> Outcome<PathBuf> {
    let script =
        built(&format!("without-{symbol}.map"), |path| Ok(fs::write(path, format!("{{ local: {symbol}; }};"))?))?;
    let hide = format!("-Wl,--version-script={}", script.display());
    let folder = format!("driver-without-{symbol}");
    library(&folder, "cuda", "libcuda.so.1", &[&hide])
}

/// A folder named `stubs`, whose `libcuda.so` returns error 34 from every call, as the toolkit's does.
pub fn stub_driver() -> Outcome<PathBuf> {
    library("stubs", "cuda", "libcuda.so", &["stub.cpp"])
}

/// The folder of `libnvrtc.so.12` (12.9) or `libnvrtc.so.13` (13.0), and its builtins.
pub fn nvrtc(major: u32) -> Outcome<PathBuf> {
    let (folder, minor) = (format!("nvrtc-{major}"), if major == 12 { 9 } else { 0 });
    let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
    library(&folder, "builtins", &builtins, &[])?;
    library(&folder, "nvrtc", &format!("libnvrtc.so.{major}"), &[])
}

/// As [`nvrtc`], with no builtins.
pub fn nvrtc_without_builtins(major: u32) -> Outcome<PathBuf> {
    let folder = format!("nvrtc-{major}-alone");
    library(&folder, "nvrtc", &format!("libnvrtc.so.{major}"), &[])
}

/// The folder of `libcublasLt.so.12`.
pub fn cublas() -> Outcome<PathBuf> {
    library("cublas", "cublas", "libcublasLt.so.12", &[])
}

/// The program of `client.cpp`, which needs [`driver`], [`nvrtc`] 12 and [`cublas`] to run.
pub fn client() -> Outcome<PathBuf> {
    let libraries =
        [driver()?.join("libcuda.so.1"), nvrtc(12)?.join("libnvrtc.so.12"), cublas()?.join("libcublasLt.so.12")];
    built("client", |path| run(gxx().arg("client.cpp").args(libraries).arg("-o").arg(path)))
}

/// A `WGTENSOR_CACHE_DIR` that only this build of the mock libraries has written to.
pub fn cubin_cache() -> Outcome<PathBuf> {
    Ok(root()?.join("cache"))
}

/// The value of `LD_LIBRARY_PATH` that finds these folders.
pub fn library_path(folders: &[PathBuf]) -> Outcome<OsString> {
    Ok(std::env::join_paths(folders)?)
}

/// Links `source` as `folder/name`, and gives the folder.
fn library(folder: &str, source: &str, name: &str, more: &[&str]) -> Outcome<PathBuf> {
    let object = object(source)?;
    let soname = if source == "cuda" { "libcuda.so.1" } else { name };
    built(&format!("{folder}/{name}"), |path| {
        let mut link = gxx();
        link.args(["-shared", "-pthread", "-Wl,-Bsymbolic,-z,nodelete"]);
        link.arg(format!("-Wl,-soname,{soname}"));
        run(link.arg(object).args(more).args(["-ldl", "-o"]).arg(path))
    })?;
    Ok(root()?.join(folder))
}

fn object(source: &str) -> Outcome<PathBuf> {
    built(&format!("{source}.o"), |path| {
        let objects = build_scratch().join("mock_cuda/objects");
        fs::create_dir_all(&objects)?;
        let mut compile = gxx();
        // Only cuBLAS has loops that gain from vectors.
        compile.arg(if source == "cublas" { "-O3" } else { "-O1" });
        compile.arg(format!("-DMOCK_OBJECTS={objects:?}"));
        for (name, tool) in [("CC1PLUS", "cc1plus"), ("ASSEMBLER", "as")] {
            let found = gxx().arg(format!("-print-prog-name={tool}")).output()?;
            let found = String::from_utf8(found.stdout)?;
            compile.arg(format!("-DMOCK_{name}={:?}", on_path(found.trim())));
        }
        run(compile.args(["-c", &format!("{source}.cpp"), "-o"]).arg(path))
    })
}

/// The tool's full path, since a test may run with no `PATH`.
fn on_path(tool: &str) -> PathBuf {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&folders).map(|folder| folder.join(tool));
    places.find(|place| place.is_file()).unwrap_or(tool.into())
}

/// The file `name`, made by `make` unless some process already has.
fn built(name: &str, make: impl FnOnce(&Path) -> Outcome) -> Outcome<PathBuf> {
    let path = root()?.join(name);
    if path.exists() {
        return Ok(path);
    }
    fs::create_dir_all(path.parent().expect("it is under the root"))?;
    // The lock and the draft are outside the library's folder, so that a search for libraries does not find them.
    let beside = |ending| Ok::<_, super::Stop>(root()?.join(name.replace('/', "-") + ending));
    let lock = File::create(beside(".lock")?)?;
    lock.lock()?;
    if !path.exists() {
        let draft = beside(".draft")?;
        make(&draft)?;
        fs::rename(draft, &path)?;
    }
    Ok(path)
}

/// The folder for the builds of these sources by this compiler.
fn root() -> Outcome<&'static Path> {
    if !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        return Err(super::Stop::NotBuilt("the CUDA mock libraries need x86-64 Linux".into()));
    }
    static ROOT: OnceLock<std::io::Result<PathBuf>> = OnceLock::new();
    let root = ROOT.get_or_init(|| {
        let mut hasher = DefaultHasher::new();
        gxx().arg("--version").output()?.stdout.hash(&mut hasher);
        (build_scratch(), include_str!("mock_cuda.rs")).hash(&mut hasher);
        hash_files(&checkout().join(SOURCES), &mut hasher)?;
        Ok(build_scratch().join(format!("mock_cuda/{:016x}", hasher.finish())))
    });
    match root {
        Ok(root) => Ok(root),
        Err(error) => skip(format!("the CUDA mock libraries need g++: {error}")),
    }
}

fn hash_files(path: &Path, hasher: &mut DefaultHasher) -> std::io::Result<()> {
    if path.is_file() {
        if path.extension().is_some_and(|e| e == "h" || e == "cpp") {
            fs::read(path)?.hash(hasher);
        }
        return Ok(());
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| hash_files(path, hasher))
}

fn gxx() -> Command {
    let mut command = Command::new("g++");
    command.current_dir(checkout().join(SOURCES));
    command.args(["-std=c++17", "-pipe", "-fPIC", "-fvisibility=hidden"]);
    command.args(["-fno-exceptions", "-fno-gnu-unique", "-fno-strict-aliasing"]);
    command
}

fn run(command: &mut Command) -> Outcome {
    let output = command.output()?;
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    fail(format!("{command:?} failed:\n{log}"))
}
