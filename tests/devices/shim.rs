//! Controls the Vulkan shim (`shim.c`) from a process that runs on it: it turns faults on and off, and reads the log of
//! calls.

use std::fs;
use std::path::PathBuf;

/// Driver calls that can be made to fail.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Submit,
    Wait,
    Allocate,
    /// `vkCreateBuffer`. `Allocate` fails only `vkAllocateMemory`, for the large blocks from which wgpu suballocates
    /// buffers.
    Buffer,
    Create,
    Compile,
    /// A command buffer is silently left out of its submission, which then succeeds.
    Drop,
    /// No call fails, but submitted work never appears to finish.
    #[cfg(feature = "wgpu-31")]
    Stall,
}

impl Fault {
    pub fn start(self) {
        fs::write(self.switch(), "").unwrap();
    }

    /// Lets `calls` calls succeed, and fails all that follow.
    pub fn start_after(self, calls: i64) {
        self.start_for(calls, i64::MAX);
    }

    /// Lets `pass` calls succeed, fails the next `fail`, and lets the rest succeed.
    pub fn start_for(self, pass: i64, fail: i64) {
        fs::write(self.switch(), [pass.to_ne_bytes(), fail.to_ne_bytes()].concat()).unwrap();
    }

    pub fn stop(self) {
        fs::remove_file(self.switch()).unwrap();
    }

    fn switch(self) -> PathBuf {
        control_folder().join(format!("{self:?}").to_lowercase())
    }
}

/// A part of the shim's log, with one letter per driver call.
#[derive(Debug)]
pub struct Calls(String);

impl Calls {
    /// Returns the calls that were logged since the last `take`, and clears the log.
    pub fn take() -> Self {
        let path = control_folder().join("calls");
        let letters = fs::read_to_string(&path).unwrap_or_default();
        fs::write(path, "").unwrap();
        Self(letters)
    }

    pub fn devices_made(&self) -> usize {
        self.0.matches('c').count()
    }

    pub fn buffers_made(&self) -> usize {
        self.0.matches('b').count()
    }

    pub fn buffers_freed(&self) -> usize {
        self.0.matches('f').count()
    }

    /// How many pipeline caches were made with data, and how many without.
    pub fn pipeline_caches(&self) -> (usize, usize) {
        (self.0.matches('h').count(), self.0.matches('m').count())
    }

    pub fn command_buffers_dropped(&self) -> usize {
        self.0.matches('x').count()
    }

    /// The number of dispatches in each submission, including the extra one with which the library ends each compute
    /// pass.
    pub fn submissions(&self) -> Vec<usize> {
        let submitted = self.0.split_inclusive('s').filter(|run| run.ends_with('s'));
        submitted.map(|run| run.matches('d').count()).collect()
    }
}

fn control_folder() -> PathBuf {
    std::env::var_os("SHIM_DIR").expect("this runs on the shim").into()
}
