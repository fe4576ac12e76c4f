//! Device memory for the partial results of an op that takes several launches.

use std::sync::{Mutex, MutexGuard};

use crate::Result;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::memory::Allocation;
use crate::sync::lock;

/// The most F32 values that it holds: 32 MiB, which is outside the pool and its limit.
pub(super) const SCRATCH_FLOATS: usize = 8 << 20;
/// It grows by powers of two from this, so that it is seldom replaced.
const LEAST_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Scratch(Mutex<Option<(Allocation, u64)>>);

/// Keeps other threads' launches from coming between those that write the memory and those that read it.
pub(super) struct Loan<'a> {
    pub address: u64,
    _held: MutexGuard<'a, Option<(Allocation, u64)>>,
}

impl Scratch {
    /// Room for `floats` values, or `None` if that is too many or the device is full.
    pub fn borrow(&self, cuda: &Cuda, floats: usize) -> Result<Option<Loan<'_>>> {
        if floats > SCRATCH_FLOATS {
            return Ok(None);
        }
        let bytes = (4 * floats as u64).next_power_of_two().max(LEAST_BYTES);
        let mut held = lock(&self.0);
        let kept = match held.take().filter(|&(_, size)| size >= bytes) {
            Some(kept) => kept,
            None => match Allocation::new(&cuda.stream, bytes) {
                Ok(allocation) => (allocation, bytes),
                Err(fault) if fault.is_out_of_memory() => return Ok(None),
                Err(fault) => return Err(fault),
            },
        };
        let address = held.insert(kept).0.address(&cuda.stream, &(0..bytes))?;
        Ok(Some(Loan { address, _held: held }))
    }

    pub fn free(&self) {
        *lock(&self.0) = None;
    }
}
