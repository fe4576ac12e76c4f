//! Keeps threads out of NVIDIA's libraries while the process's exit tears them down.
//!
//! Each call into them holds an [`ExitGuard`]. An `atexit` handler refuses new guards, and waits for the existing ones.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::Result;
use crate::error::ensure;

/// The longest that exit waits for calls in progress. Windows does not wait, since it has killed their threads by then.
const TIMEOUT: Duration = Duration::from_secs(if cfg!(windows) { 0 } else { 2 });

static EXITING: AtomicBool = AtomicBool::new(false);
static CALLERS: AtomicUsize = AtomicUsize::new(0);

/// The process's exit waits while one of these is alive.
pub(super) struct ExitGuard(());

impl ExitGuard {
    pub fn new() -> Result<Self> {
        CALLERS.fetch_add(1, SeqCst);
        let guard = Self(());
        ensure!(!EXITING.load(SeqCst), DeviceLost, "CUDA cannot be used while the process exits");
        Ok(guard)
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        CALLERS.fetch_sub(1, SeqCst);
    }
}

/// Registers our exit handler. Handlers run newest first and ours must precede NVIDIA's, so call this again whenever a
/// library may have registered one.
pub(super) fn register_handler() {
    // SAFETY: this is `atexit`'s signature in the C standard, and it may be called with any function of that type.
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn close() {
        if EXITING.swap(true, SeqCst) {
            return;
        }
        let start = Instant::now();
        while CALLERS.load(SeqCst) > 0 && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    atexit(close);
}
