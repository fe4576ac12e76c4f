//! Tests that reach inside the crate, and what they share.

mod binding_ranges;
pub(crate) mod candidates;
mod chains;
mod checked;
mod loose;
mod overwriting;
mod private_ops;
pub(crate) mod test_device;
mod translation;
pub(crate) mod variants;

use std::io::Write;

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
