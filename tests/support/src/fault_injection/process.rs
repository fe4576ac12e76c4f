//! This process's threads, file descriptors and resident memory, from Linux's `/proc`.

use std::fs;
use std::time::{Duration, Instant};

/// The name of the thread that each adapter starts when a future first has to wait.
const WAITER: &str = "wgtensor-wait\n";

fn threads() -> impl Iterator<Item = String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok())
}

pub fn waiting_threads() -> usize {
    threads().filter(|name| name == WAITER).count()
}

pub fn other_threads() -> usize {
    threads().filter(|name| name != WAITER).count()
}

/// The number of worker threads of the devices that have their own thread pool.
pub fn computing_threads() -> usize {
    let number = |name: &str| name.strip_prefix("wgtensor-")?.trim().parse::<usize>().ok();
    threads().filter_map(|name| number(&name)).count()
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// Waits until a condition holds, which another thread is about to bring about. It panics after a minute.
#[track_caller]
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
