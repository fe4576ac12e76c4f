//! The control panel of `shim.c`, for use in a process that runs on it.

use std::fs;
use std::path::PathBuf;

/// Driver calls that can be made to fail.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Submit,
    Wait,
    Allocate,
    /// Each buffer, where `Allocate` is only the large blocks that wgpu cuts them from.
    Buffer,
    Create,
    Compile,
    /// Each command buffer, which is left out of a submission that then succeeds.
    Drop,
    /// No failure: the GPU seems to stay busy.
    #[cfg(feature = "wgpu-31")]
    Stall,
}

impl Fault {
    pub fn start(self) {
        fs::write(self.switch(), "").unwrap();
    }

    /// Lets so many calls through first.
    pub fn start_after(self, calls: i64) {
        self.start_for(calls, i64::MAX);
    }

    /// Lets `pass` calls through, and fails the next `fail` alone.
    pub fn start_for(self, pass: i64, fail: i64) {
        fs::write(self.switch(), [pass.to_ne_bytes(), fail.to_ne_bytes()].concat()).unwrap();
    }

    pub fn stop(self) {
        fs::remove_file(self.switch()).unwrap();
    }

    fn switch(self) -> PathBuf {
        panel().join(format!("{self:?}").to_lowercase())
    }
}

/// The driver calls of some stretch of time.
#[derive(Debug)]
pub struct Calls(String);

impl Calls {
    /// Those since the last call of this.
    pub fn take() -> Self {
        let path = panel().join("calls");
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

    pub fn command_buffers_dropped(&self) -> usize {
        self.0.matches('x').count()
    }

    /// How many dispatches each submission had, with the one that ends each compute pass.
    pub fn submissions(&self) -> Vec<usize> {
        let submitted = self.0.split_inclusive('s').filter(|run| run.ends_with('s'));
        submitted.map(|run| run.matches('d').count()).collect()
    }
}

fn panel() -> PathBuf {
    std::env::var_os("SHIM_DIR").expect("this runs on the shim").into()
}
