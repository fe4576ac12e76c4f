//! Keeps threads out of NVIDIA's libraries while the process's exit tears them down.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::Result;
use crate::error::ensure;

/// The longest that exit waits for calls under way. Windows has killed their threads by then.
const PATIENCE: Duration = Duration::from_secs(if cfg!(windows) { 0 } else { 2 });

static EXITING: AtomicBool = AtomicBool::new(false);
static CALLERS: AtomicUsize = AtomicUsize::new(0);

/// Exit waits while one of these lives.
pub(super) struct Pass(());

impl Pass {
    pub fn new() -> Result<Self> {
        CALLERS.fetch_add(1, SeqCst);
        let pass = Self(());
        ensure!(!EXITING.load(SeqCst), DeviceLost, "CUDA cannot be used while the process exits");
        Ok(pass)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        CALLERS.fetch_sub(1, SeqCst);
    }
}

/// Exit handlers run newest first, so call this whenever a library may have added one of its own.
pub(super) fn go_first() {
    // SAFETY: this is the C standard's signature, and the handler touches only statics that are never dropped.
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn close() {
        if EXITING.swap(true, SeqCst) {
            return;
        }
        let start = Instant::now();
        while CALLERS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    atexit(close);
}
