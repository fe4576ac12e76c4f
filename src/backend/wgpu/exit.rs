//! Lets a software adapter finish its work before the process exits.
//!
//! Lavapipe compiles shaders with LLVM on a thread of its own, and crashes if `exit` destroys
//! LLVM's statics meanwhile.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::time::Duration;

/// An exit is held up no longer than this for each adapter.
const PATIENCE: Duration = Duration::from_secs(10);

/// The process that registered the handler. A fork has the handler too, but not the driver's threads.
static OWNER: OnceLock<u32> = OnceLock::new();

// SAFETY: this is the C standard's signature, and a plain function stays valid until the exit.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Call it once a shader has run. Handlers run newest first, and LLVM's come with its first compile.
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
        super::instance::software_drivers().for_each(|driver| driver.drain(PATIENCE));
    }
}
