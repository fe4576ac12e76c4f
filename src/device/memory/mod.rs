//! Allocates memory on a device and on the host. Device buffers come from a pool. When memory runs out, the device
//! frees what it has cached and tries once more, before it returns `OutOfMemory`.

mod buffer;
mod pool;

pub(crate) use self::buffer::Buffer;
pub(super) use self::pool::Pool;
use self::pool::{Claim, GRAIN, size_class};
use super::Device;
use crate::error::error;
use crate::{Error, Result};

impl Device {
    /// Allocates a buffer, which may hold anything. `op` names the caller in an error.
    pub(crate) fn alloc(&self, op: &str, bytes: u64) -> Result<Buffer> {
        self.with_room(op, || self.try_alloc(bytes))
    }

    pub(crate) fn memory_limit(&self) -> Option<u64> {
        self.core.settings.memory_limit
    }

    /// Allocates `len` zeros on the host. It returns an error when memory runs out, where `vec!` would abort.
    pub(crate) fn host_vec<T: bytemuck::Zeroable>(&self, op: &str, len: usize) -> Result<Vec<T>> {
        self.with_room(op, || {
            bytemuck::try_zeroed_vec(len).map_err(|()| {
                let bytes = len as u128 * size_of::<T>() as u128;
                error!(OutOfMemory, "the host cannot allocate {bytes} bytes").with_fix("work on the tensor in parts")
            })
        })
    }

    /// Calls `attempt`, and if that runs out of memory, frees all cached memory and calls it once more.
    ///
    /// Every call that may allocate is wrapped in this exactly once, so that an `OutOfMemory` message names the op and
    /// the memory in use exactly once.
    #[inline]
    pub(super) fn with_room<T>(&self, op: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(error) if error.is_out_of_memory() => self.trim_and_retry(op, &mut attempt),
            outcome => outcome,
        }
    }

    #[cold]
    fn trim_and_retry<T>(&self, op: &str, attempt: &mut dyn FnMut() -> Result<T>) -> Result<T> {
        self.trim_memory();
        attempt().map_err(|error| if error.is_out_of_memory() { self.out_of_memory(op, error) } else { error })
    }

    fn out_of_memory(&self, op: &str, cause: Error) -> Error {
        let ((problem, fix), in_use) = (cause.problem_and_fix(), self.core.pool.usage().in_use);
        error!(OutOfMemory, "{op}: {problem}, with {in_use} bytes in use on {self}")
            .with_fix(fix.unwrap_or("drop some tensors, or use a smaller batch"))
            .caused_by(cause)
    }

    /// Allocates a buffer for a packed weight, or gives `None` if memory is short. Packing only saves time, so this
    /// does not trim and retry. The buffer is long-lived, so it is not rounded up to one of the pool's size classes.
    pub(super) fn alloc_if_room(&self, bytes: u64) -> Result<Option<Buffer>> {
        let capacity = bytes.next_multiple_of(GRAIN);
        if capacity > self.core.backend.limits().max_buffer_bytes || !self.core.pool.has_room_for(capacity) {
            return Ok(None);
        }
        // Loading a model often leaves as much idle memory as it has weights, in sizes that no packed weight has.
        self.core.pool.make_way_for(capacity);
        match self.take(bytes, capacity) {
            Err(error) if error.is_out_of_memory() => Ok(None),
            other => other.map(Some),
        }
    }

    /// One attempt at [`Self::alloc`]. It tries the pool's size class, and then the exact size if that does not fit.
    #[inline]
    pub(super) fn try_alloc(&self, bytes: u64) -> Result<Buffer> {
        self.check_alive()?;
        let (exact, largest) = (bytes.max(1).next_multiple_of(GRAIN), self.core.backend.limits().max_buffer_bytes);
        if exact > largest {
            let problem = error!(OutOfMemory, "cannot allocate {bytes} bytes where the largest buffer has {largest}");
            return Err(problem.with_fix("split the tensor"));
        }
        let class = size_class(exact).min(largest);
        match self.take(bytes, class) {
            Err(error) if error.is_out_of_memory() && exact < class => self.take(bytes, exact),
            outcome => outcome,
        }
    }

    /// A buffer of `bytes` in an allocation of `capacity`, which comes from the pool, or else from the backend.
    #[inline]
    fn take(&self, bytes: u64, capacity: u64) -> Result<Buffer> {
        let (backend, pool) = (&self.core.backend, &self.core.pool);
        let memory = match pool.claim(capacity) {
            Some(Claim::Reused(memory)) => memory,
            Some(Claim::Room) => {
                let allocated = backend.alloc(capacity);
                pool.settle(capacity, allocated.is_ok());
                allocated.map_err(|error| match error.is_out_of_memory() {
                    true => error!(OutOfMemory, "cannot allocate {bytes} bytes").caused_by(error),
                    false => error,
                })?
            }
            None => {
                let limit = pool.limit;
                let problem = error!(OutOfMemory, "cannot allocate {bytes} bytes within the memory_limit of {limit}");
                return Err(problem.with_fix("drop some tensors, or raise the limit"));
            }
        };
        let buffer = Buffer::new(memory, bytes, capacity, Some(pool.clone()));
        backend.auditor().map_or(Ok(()), |auditor| auditor.forget(&buffer.memory))?;
        if self.is_for(super::Purpose::Check) {
            self.poison(&buffer)?;
        }
        Ok(buffer)
    }
}
