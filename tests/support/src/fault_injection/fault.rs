//! Making the n-th call of some kind fail.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};

use super::heap;

pub const ONCE: i64 = 1;
pub const FROM_THEN_ON: i64 = i64::MAX;

pub enum Fault {
    /// Large allocations by Rust's allocator.
    Host,
    /// The driver's calls that the switch file at this path controls. `tests/mock_cuda/switch.h` describes its format.
    Driver(String),
}

impl Fault {
    /// Runs `work` while `pass` calls succeed and the next `fail` fail. It also returns whether any call was made to fail.
    pub fn during<T>(&self, pass: i64, fail: i64, work: impl FnOnce() -> T) -> (T, bool) {
        match self {
            Self::Host => drop(heap::refuse_after(pass, fail)),
            Self::Driver(switch) => {
                // Write the file under another name first: a thread that found it empty would have every call fail.
                let draft = format!("{switch}.draft");
                fs::write(&draft, [pass.to_ne_bytes(), fail.to_ne_bytes()].concat()).unwrap();
                fs::rename(draft, switch).unwrap();
            }
        }
        let outcome = work();
        let left = match self {
            Self::Host => heap::refuse_after(0, 0),
            Self::Driver(switch) => switch_off(switch).unwrap(),
        };
        (outcome, left < fail)
    }
}

/// Gives the number of failures that were still to come.
fn switch_off(switch: &str) -> std::io::Result<i64> {
    let mut file = File::options().read(true).write(true).open(switch)?;
    file.lock()?;
    let mut counts = [[0; 8]; 2];
    file.read_exact(counts.as_flattened_mut())?;
    // Zero the counts before removing the file, since another thread may already have it open.
    file.rewind()?;
    file.write_all(&[0; 16])?;
    fs::remove_file(switch)?;
    Ok(i64::from_ne_bytes(counts[1]))
}
