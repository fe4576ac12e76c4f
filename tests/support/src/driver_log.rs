//! A logger that turns wgpu's errors and the Vulkan validation layers' messages into failures.
//!
//! The layers, which `WGPU_VALIDATION=1` turns on, report only through `log`.

use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};

use log::{Level, LevelFilter, Log, Metadata, Record};

static FAULTS: Mutex<Vec<(ThreadId, String)>> = Mutex::new(Vec::new());

struct DriverLog;

impl Log for DriverLog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("wgpu")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let message = record.args().to_string();
        if is_fault(record.level(), &message) {
            let mut faults = FAULTS.lock().unwrap_or_else(PoisonError::into_inner);
            faults.push((thread::current().id(), message));
        }
    }

    fn flush(&self) {}
}

fn is_fault(level: Level, message: &str) -> bool {
    if message.contains("VALIDATION requested, but unable to find layer") {
        // Without the layers, their silence would prove nothing.
        return super::in_ci();
    }
    if message.starts_with("Debug utils not enabled") {
        // Without this extension, the layers' messages would never reach the log.
        return std::env::var("WGPU_VALIDATION").is_ok_and(|value| value == "1");
    }
    // GENERAL messages are from the loader, about drivers that this machine has no card for, and an
    // indented record continues the one before it.
    if message.starts_with("GENERAL") || message.starts_with('\t') {
        return false;
    }
    // Debian 12's validator says this of a `continue` in a `switch` that cannot be reached, which one of the random
    // programs has. SPIRV-Tools 2026.4 accepts that module, and spirv-val sees the library's shaders in any case.
    if message.contains("not another case construct, corresponding merge, outer loop merge or outer loop continue") {
        return false;
    }
    let from_layers = message.starts_with("VALIDATION") || message.starts_with("PERFORMANCE");
    level == Level::Error || (from_layers && level == Level::Warn)
}

/// Makes this the process's logger.
pub fn install() {
    log::set_logger(&DriverLog).expect("no other logger is set");
    log::set_max_level(LevelFilter::Debug);
}

/// The faults logged on this thread since the last call.
pub fn take_this_threads() -> Option<String> {
    take(|id| id == thread::current().id())
}

/// Every fault not yet taken.
pub fn take_all() -> Option<String> {
    take(|_| true)
}

fn take(wanted: impl Fn(ThreadId) -> bool) -> Option<String> {
    let mut faults = FAULTS.lock().unwrap_or_else(PoisonError::into_inner);
    let taken = faults.extract_if(.., |(id, _)| wanted(*id));
    let mut messages: Vec<String> = taken.map(|(_, message)| message).collect();
    messages.dedup();
    (!messages.is_empty()).then(|| messages.join("\n"))
}
