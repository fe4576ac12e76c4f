//! Builds a program with `panic = "abort"`, in which no panic can be caught.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::support::{Outcome, fail, is_full_run, repository, scratch};

/// The folder under `tests` that this binary is built from.
const SUITE: &str = env!("CARGO_CRATE_NAME");

/// The program of this suite's `aborting_app.rs`.
pub fn app() -> Outcome<Command> {
    static APP: LazyLock<Outcome<PathBuf>> = LazyLock::new(build);
    match &*APP {
        Ok(path) => Ok(Command::new(path)),
        Err(stop) => fail(format!("{stop:?}")),
    }
}

/// That program, to run one of `tests/drills` on a device. The path of a driver's `switch` is a variable, and any ending.
pub fn drill(name: &str, selector: &str, switch: &[&str]) -> Outcome<Command> {
    let mut app = app()?;
    app.args(["drill", name, selector, if is_full_run() { "full" } else { "short" }]).args(switch);
    if name == "reopening" {
        // Its many threads take turns in glibc's arenas, each of which keeps freed memory. That would read as a leak.
        app.env("MALLOC_ARENA_MAX", "1");
    }
    Ok(app)
}

/// Libraries that were built to unwind link into a program that aborts, so nothing is rebuilt.
fn build() -> Outcome<PathBuf> {
    let (name, dependencies) = (format!("aborting_{SUITE}_app"), env::current_exe()?.with_file_name(""));
    // The hardware archive has no compiler, and carries the program beside this one.
    if dependencies.join(&name).exists() {
        return Ok(dependencies.join(name));
    }
    let app = scratch().join(name);
    let mut complaints = format!("no usable build of the library in {dependencies:?}\n");
    // The newest may be another compiler's.
    for library in libraries(&dependencies)? {
        let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
            .arg(repository(&format!("tests/{SUITE}/aborting_app.rs")))
            .args(["--edition=2024", "-Cpanic=abort", "-Dwarnings"])
            // Only a test that moves the program has such a folder.
            .args(cfg!(target_os = "linux").then_some("-Clink-arg=-Wl,-rpath,$ORIGIN/bundled"))
            .arg(format!("--extern=wgtensor={}", library.display()))
            .arg(format!("-Ldependency={}", dependencies.display()))
            .arg("-o")
            .arg(&app)
            .output()?;
        if output.status.success() {
            return Ok(app);
        }
        complaints += &String::from_utf8_lossy(&output.stderr);
    }
    fail(complaints)
}

/// The builds of the library that have this test's features, the newest first.
fn libraries(folder: &Path) -> Outcome<Vec<PathBuf>> {
    let mut found = Vec::new();
    for file in fs::read_dir(folder)? {
        let file = file?;
        let name = file.file_name().to_string_lossy().into_owned();
        let Some(hash) = name.strip_prefix("libwgtensor-").and_then(|rest| rest.strip_suffix(".rlib")) else {
            continue;
        };
        let sources = fs::read_to_string(folder.join(format!("wgtensor-{hash}.d")))?;
        let has = |backend| sources.replace('\\', "/").contains(backend);
        if has("backend/wgpu/") == cfg!(feature = "wgpu") && has("backend/cuda/") == cfg!(feature = "cuda") {
            found.push((file.metadata()?.modified()?, file.path()));
        }
    }
    found.sort();
    Ok(found.into_iter().rev().map(|(_, path)| path).collect())
}
