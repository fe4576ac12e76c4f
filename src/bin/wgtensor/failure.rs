//! How a subcommand fails, and the exit code that says so.

use std::process::ExitCode;

use crate::output;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// The work was tried, and failed: exit code 1.
    Failed(String),
    /// The arguments are invalid: exit code 2.
    Misuse(String),
}

impl Failure {
    /// For a file that could not be read or written; `action` is a verb, such as `write`.
    pub fn of_file(action: &str, path: &std::path::Path, error: impl std::fmt::Display) -> Self {
        Self::Failed(format!("cannot {action} {}: {error}", path.display()))
    }

    pub fn report(self) -> ExitCode {
        let (code, message) = match self {
            Self::Failed(message) => (1, message),
            Self::Misuse(message) => (2, message),
        };
        output::note(format_args!("error: {message}"));
        ExitCode::from(code)
    }
}

impl From<wgtensor::Error> for Failure {
    fn from(error: wgtensor::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
