//! Builds a program with `panic = "abort"`, in which no panic can be caught.

use std::any::TypeId;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::{Outcome, fail, is_full_run, repository, scratch};

/// A command that runs the program of `tests/support/aborting_app.rs`.
pub fn app() -> Outcome<Command> {
    static APP: LazyLock<Outcome<PathBuf>> = LazyLock::new(build);
    match &*APP {
        Ok(path) => Ok(Command::new(path)),
        Err(stop) => fail(format!("{stop:?}")),
    }
}

/// A command that runs one scenario of [`fault_injection`](crate::fault_injection) on a device.
///
/// `switch` locates the file that makes the driver fail. It has the name of a variable that holds a path, and optionally a
/// suffix for that path. It is empty for a scenario that needs no failure from the driver.
pub fn scenario(name: &str, selector: &str, switch: &[&str]) -> Outcome<Command> {
    let mut app = app()?;
    app.args(["scenario", name, selector, if is_full_run() { "full" } else { "short" }]).args(switch);
    if name == "reopening" {
        // Its many threads take turns in glibc's arenas, each of which keeps freed memory. That would read as a leak.
        app.env("MALLOC_ARENA_MAX", "1");
    }
    Ok(app)
}

/// Identifies this build of this package, and with it the build of the library: rustc derives a `TypeId` from a hash that
/// cargo makes of the compiler, the profile, the features and the builds of all dependencies.
pub(crate) fn build_id() -> String {
    format!("{:?}", TypeId::of::<Outcome>())
}

/// Links the program against the very libraries that the running test was linked against, which cargo has just brought
/// up to date. Libraries that were built to unwind link into a program that aborts, so they are not rebuilt.
///
/// Cargo does not tell a test which files those are, and its folder also holds stale builds, with other features or
/// from another compiler. So each candidate is linked and asked for its [`build_id`], until one has this process's.
fn build() -> Outcome<PathBuf> {
    let (name, dependencies) =
        (format!("aborting_app{}", env::consts::EXE_SUFFIX), env::current_exe()?.with_file_name(""));
    // The hardware archive has no compiler, and carries the program beside the tests.
    if dependencies.join(&name).exists() {
        return Ok(dependencies.join(name));
    }
    let folder = tempfile::tempdir_in(scratch())?;
    let (draft, app) = (folder.path().join(&name), scratch().join(&name));
    let mut complaints = format!("{dependencies:?} lacks the libraries that this test was linked against\n");
    for library in builds_of_this_package(&dependencies)? {
        let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
            .arg(repository("tests/support/aborting_app.rs"))
            .args(["--edition=2024", "-Cpanic=abort", "-Dwarnings"])
            // One test moves the program beside a folder of this name, to find a library through the run path.
            .args(cfg!(target_os = "linux").then_some("-Clink-arg=-Wl,-rpath,$ORIGIN/bundled"))
            .arg(format!("--extern=test_support={}", library.display()))
            .arg(format!("-Ldependency={}", dependencies.display()))
            .arg("-o")
            .arg(&draft)
            .output()?;
        if output.status.success() && Command::new(&draft).arg("build-id").output()?.stdout == build_id().as_bytes() {
            fs::rename(draft, &app)?;
            return Ok(app);
        }
        complaints += &String::from_utf8_lossy(&output.stderr);
    }
    fail(complaints)
}

/// This package's rlibs in `folder`, the newest first.
fn builds_of_this_package(folder: &Path) -> Outcome<Vec<PathBuf>> {
    let mut found = Vec::new();
    for file in fs::read_dir(folder)? {
        let file = file?;
        let name = file.file_name().to_string_lossy().into_owned();
        if name.starts_with("libtest_support-") && name.ends_with(".rlib") {
            found.push((file.metadata()?.modified()?, file.path()));
        }
    }
    found.sort();
    Ok(found.into_iter().rev().map(|(_, path)| path).collect())
}
