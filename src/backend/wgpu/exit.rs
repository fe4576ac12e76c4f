//! Lets a software adapter finish its work before the process exits.
//!
//! Lavapipe compiles shaders with LLVM on a thread of its own, and crashes if `exit` destroys
//! LLVM's statics meanwhile.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::time::Duration;

/// The longest that the exit waits for each adapter.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The process that registered the handler. A forked child inherits the handler, but not the driver's threads.
static OWNER: OnceLock<u32> = OnceLock::new();

// SAFETY: the declaration matches the C standard's `atexit`. Calling it is safe with any `extern "C" fn()`, since the
// handler takes no arguments and its code stays loaded until it has run.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Registers the exit handler, once. Call this only after a shader has run: LLVM registers its destructors when it
/// first compiles, and handlers run newest first, so ours then runs before them.
pub(super) fn drain_before_exit() {
    OWNER.get_or_init(|| {
        if atexit(drain) != 0 {
            log::warn!("no exit handler; call `Device::synchronize` before the process exits");
        }
        std::process::id()
    });
}

extern "C" fn drain() {
    if OWNER.get() == Some(&std::process::id()) {
        super::instance::software_drivers().for_each(|driver| driver.drain(EXIT_TIMEOUT));
    }
}
