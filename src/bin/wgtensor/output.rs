//! Does all of the command's printing. Results go to stdout, and messages, the log and progress go to stderr.
//!
//! Names come from drivers and files, so control characters are escaped before any text reaches the terminal.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
pub use wgtensor::escape_controls;
use wgtensor::escape_controls_with;

use crate::failure::{Failure, Result};

/// Prints lines of the result.
pub fn print(text: impl Display) -> Result {
    write_result(&escape_lines(&text.to_string()))
}

/// Prints the whole result of a run with `--json`.
pub fn print_json(value: &Value) -> Result {
    // JSON itself escapes only the first 32 control characters.
    let escape = |letter: char| format!("\\u{:04x}", u32::from(letter));
    write_result(&by_line(&format!("{value:#}"), |line| escape_controls_with(line, escape)))
}

/// Writes to stdout. A closed pipe, as after `| head`, is ignored, so the exit code still reflects the work itself.
fn write_result(text: &str) -> Result {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(fault) if fault.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Failed(format!("cannot write the result: {fault}")))
        }
        _ => Ok(()),
    }
}

/// Prints a message that is not part of the result.
pub fn note(text: impl Display) {
    // There is nowhere left to report that stderr has failed.
    let _ = writeln!(io::stderr().lock(), "{}", escape_lines(&text.to_string()));
}

/// A bar of `steps` steps, drawn only if stderr is a terminal and cleared when it is dropped.
///
/// Pass a name through [`escape_controls`] before `set_message`, and print within `suspend`.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Shows the library's warnings, or what `RUST_LOG` asks for.
pub fn start_log() {
    let mut logger = env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("wgtensor=warn"));
    logger.format(|out, record| {
        writeln!(out, "[{} {}] {}", record.level(), record.target(), escape_lines(&record.args().to_string()))
    });
    logger.init();
}

fn escape_lines(text: &str) -> String {
    by_line(text, escape_controls)
}

fn by_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.split('\n').map(change).collect::<Vec<_>>().join("\n")
}
