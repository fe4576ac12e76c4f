//! How much memory loading a file takes, as Linux counts it in a process that does nothing else.
//!
//! A test begins with `if let Some(outcome) = footprint::serve(load) { return outcome; }`, and then calls [`of`] with
//! its own name, which runs it again in that process.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::{Outcome, fail};

/// In the child, the file to load.
const FILE: &str = "WGTENSOR_TEST_FOOTPRINT_OF";

pub struct Footprint {
    /// How far the peak resident size exceeded the resident size before the load.
    pub bytes: usize,
    /// The result, as `Debug` shows it.
    pub result: String,
}

impl Footprint {
    /// Asserts that the file was refused with these words, in at most `mebibytes`.
    #[track_caller]
    pub fn assert_refused(&self, words: &[&str], mebibytes: usize) {
        let Self { bytes, result } = self;
        let is_right = result.starts_with("Err(") && words.iter().all(|word| result.contains(word));
        assert!(is_right && result.len() < 1000, "expected a short error with {words:?}, and got {result:.1000}");
        assert!(*bytes <= mebibytes << 20, "it took {} MiB to give {result}", bytes >> 20);
    }
}

/// Runs the test of this name in a child process, where [`serve`] loads `path`.
pub fn of(test: &str, path: &Path) -> Outcome<Footprint> {
    let child = Command::new(env::current_exe()?).args(["--exact", test]).env(FILE, path).output()?;
    let report = String::from_utf8_lossy(&child.stderr);
    match report.split_once(' ').filter(|_| child.status.success()) {
        Some((bytes, result)) => Ok(Footprint { bytes: bytes.parse()?, result: result.trim_end().to_owned() }),
        None => fail(format!("{}: {report}", child.status)),
    }
}

/// In the child, loads the file and reports on it.
pub fn serve(load: impl FnOnce(&Path) -> wgtensor::Result<()>) -> Option<Outcome> {
    let path = env::var_os(FILE)?;
    Some(status_bytes("VmRSS:").and_then(|before| {
        let result = load(path.as_ref());
        eprintln!("{} {result:?}", status_bytes("VmHWM:")?.saturating_sub(before));
        Ok(())
    }))
}

fn status_bytes(key: &str) -> Outcome<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB"));
    Ok(kilobytes.unwrap_or_default().parse::<usize>()? * 1024)
}
