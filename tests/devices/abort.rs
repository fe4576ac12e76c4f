//! An app built with `panic = "abort"`, in which no panic can be caught.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::machine::Machine;
use crate::support::{Outcome, fail};

pub fn an_aborting_app_survives_having_no_driver() -> Outcome {
    Machine::NO_DRIVER.run_program(app()?.arg("no-driver"))
}

pub fn an_aborting_app_survives_a_lost_device() -> Outcome {
    Machine::SHIM.run_program(app()?.arg("submit"))?;
    Machine::SHIM.run_program(app()?.arg("wait"))
}

fn app() -> Outcome<Command> {
    static APP: LazyLock<Outcome<PathBuf>> = LazyLock::new(build);
    match &*APP {
        Ok(path) => Ok(Command::new(path)),
        Err(stop) => fail(format!("{stop:?}")),
    }
}

/// Libraries that were built to unwind link into a program that aborts, so nothing is rebuilt.
fn build() -> Outcome<PathBuf> {
    let app = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("aborting_app");
    let dependencies = env::current_exe()?.with_file_name("");
    let mut complaints = format!("no usable build of the library in {dependencies:?}\n");
    // The newest may be another compiler's.
    for library in libraries(&dependencies)? {
        let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
            .arg(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/tests/devices/aborting_app.rs"
            ))
            .args(["--edition=2024", "-Cpanic=abort", "-Dwarnings"])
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
        let Some(hash) = name
            .strip_prefix("libwgtensor-")
            .and_then(|rest| rest.strip_suffix(".rlib"))
        else {
            continue;
        };
        let sources = fs::read_to_string(folder.join(format!("wgtensor-{hash}.d")))?;
        if sources.replace('\\', "/").contains("backend/wgpu/") == cfg!(feature = "wgpu") {
            found.push((file.metadata()?.modified()?, file.path()));
        }
    }
    found.sort();
    Ok(found.into_iter().rev().map(|(_, path)| path).collect())
}
