//! How a test ends: it passes, fails, or is skipped for a stated reason.

/// A test's result. `?` turns any error into a failure; a panic is a failure too.
pub type Outcome<T = ()> = Result<T, Stop>;

/// Why a test did not pass.
#[derive(Debug)]
pub enum Stop {
    Failed(String),
    /// Something that the test needs is absent from this machine, which CI does not accept.
    Skipped(String),
    /// The test does not apply to this build or platform, so even CI accepts that it is ignored.
    NotBuilt(String),
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Self {
        Stop::Failed(error.to_string())
    }
}

/// Ends a test as ignored, with the reason; with `CI=true`, as failed.
pub fn skip<T>(reason: impl Into<String>) -> Outcome<T> {
    Err(Stop::Skipped(reason.into()))
}

/// Ends a test as failed.
pub fn fail<T>(message: impl Into<String>) -> Outcome<T> {
    Err(Stop::Failed(message.into()))
}

/// Whether `CI=true`, where a skip is a failure.
pub fn in_ci() -> bool {
    is_on("CI")
}

/// Whether `WGTENSOR_TEST_FULL=1` asks for the slow cases too.
pub fn is_full_run() -> bool {
    is_on("WGTENSOR_TEST_FULL")
}

fn is_on(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
}
