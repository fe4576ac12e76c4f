//! Tests that reach inside the crate, and what they share.

mod attention;
mod binding_ranges;
pub(crate) mod candidates;
mod chains;
mod checked;
mod loose;
mod overwriting;
mod private_ops;
pub(crate) mod test_device;
mod tiles;
mod translation;
pub(crate) mod variants;
mod vectors;
mod windows;

use std::io::Write;
use std::process::Command;
use std::sync::Arc;

use crate::DType::{self, BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U32};
use crate::kernel::{Shader, Source};

pub(crate) const DTYPES: [DType; 10] = [F32, F16, BF16, F64, I32, U32, I64, U8, I8, Bool];

/// Parses a test's own shader, which is named `sample`.
pub(crate) fn parse_shader(text: &str) -> Arc<Shader> {
    Arc::new(Shader::parse(Source::new("sample", text)).unwrap())
}

/// Runs the current test again through `command`, which starts this binary, and asserts that it passes there. An error
/// means that the process did not start.
#[allow(dead_code, reason = "each caller needs a feature or a platform")]
pub(crate) fn rerun(command: &mut Command) -> std::io::Result<()> {
    let output = command.args(["--exact", std::thread::current().name().unwrap_or_default()]).output()?;
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && printed.contains(" 1 passed"), "{}:{printed}", output.status);
    Ok(())
}

/// Whether to run what is too slow for every change.
pub(crate) fn is_full_run() -> bool {
    std::env::var("WGTENSOR_TEST_FULL").as_deref() == Ok("1")
}

/// Says that the current test is skipped. In CI, where everything is installed, that fails.
pub(crate) fn skip(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "cannot be skipped with CI=true: {reason}");
    let thread = std::thread::current();
    // Writing to stderr directly bypasses the test harness's capture, which would hide the message.
    writeln!(std::io::stderr(), "{} was skipped: {reason}", thread.name().unwrap_or_default()).unwrap();
}
