//! Keeps threads out of the driver, and lets the adapters finish their work, before the process's exit tears it down.
//!
//! NVIDIA's driver crashes if a thread is inside it then. Lavapipe compiles shaders with LLVM on a thread of its own,
//! and crashes if `exit` destroys LLVM's statics meanwhile. Only Linux needs this: Windows ends the other threads first.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// The longest that the exit waits for the calls in progress, and then for each adapter.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

static EXITING: AtomicBool = AtomicBool::new(false);
/// The number of threads that hold a [`DriverCall`].
static CALLERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// How many [`DriverCall`]s this thread holds. The exiting thread counts as holding one, so it is never held up.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// The process's exit waits while one of these is alive. It must be dropped on the thread that made it.
pub(super) struct DriverCall(());

impl DriverCall {
    /// Once the exit has begun, this sleeps, and the process normally ends meanwhile. It does not sleep for ever, since
    /// a later exit handler may be waiting for this thread.
    pub fn new() -> Self {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            CALLERS.fetch_add(1, SeqCst);
            if EXITING.load(SeqCst) {
                CALLERS.fetch_sub(1, SeqCst);
                std::thread::sleep(3 * EXIT_TIMEOUT);
                CALLERS.fetch_add(1, SeqCst);
            }
        }
        Self(())
    }
}

impl Drop for DriverCall {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            CALLERS.fetch_sub(1, SeqCst);
        }
    }
}

/// Registers the exit handler, once. Call this only after a shader has run: LLVM registers its destructors when it
/// first compiles, and handlers run newest first, so ours then runs before them.
#[cfg(target_os = "linux")]
pub(super) fn register_handler() {
    use std::sync::OnceLock;
    use std::time::Instant;

    /// The process that registered the handler. A forked child inherits the handler, but not the driver's threads.
    static OWNER: OnceLock<u32> = OnceLock::new();

    // SAFETY: the declaration matches the C standard's `atexit`. Calling it is safe with any `extern "C" fn()`, since the
    // handler takes no arguments and its code stays loaded until it has run.
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }

    extern "C" fn close() {
        if OWNER.get() != Some(&std::process::id()) {
            return;
        }
        let own_calls = usize::from(DEPTH.replace(DEPTH.get() + 1) > 0);
        EXITING.store(true, SeqCst);
        let start = Instant::now();
        while CALLERS.load(SeqCst) > own_calls && start.elapsed() < EXIT_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
        super::instance::open_drivers().for_each(|driver| driver.drain(EXIT_TIMEOUT));
    }

    OWNER.get_or_init(|| {
        if atexit(close) != 0 {
            log::warn!("no exit handler; call `Device::synchronize` before the process exits");
        }
        std::process::id()
    });
}
