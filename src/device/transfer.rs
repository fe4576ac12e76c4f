//! Copies between the program's memory and a device's.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::task::{Context, Poll};

use bytemuck::Pod;

use super::status::Status;
use super::{Api, Buffer, Device};
use crate::backend::{Readback, cpu};
use crate::error::ensure;
use crate::{DType, Result};

/// A blocking read goes in parts of this size, with two in flight at a time, which bounds its staging memory.
const READ_PART_BYTES: usize = 16 << 20;

/// A read that has been started: the bytes, and the index checks that they depend on.
pub(crate) struct Download {
    bytes: Option<Box<dyn Readback>>,
    checks: Vec<(Arc<Status>, Box<dyn Readback>)>,
}

impl Download {
    pub fn poll_ready(&mut self, context: &mut Context) -> Poll<()> {
        let mut readbacks = self.bytes.iter_mut().chain(self.checks.iter_mut().map(|(_, readback)| readback));
        if readbacks.all(|readback| readback.poll_ready(context).is_ready()) { Poll::Ready(()) } else { Poll::Pending }
    }

    pub fn finish(self, target: &mut [u8]) -> Result<()> {
        self.checks.into_iter().try_for_each(|(status, readback)| status.resolve(readback))?;
        self.bytes.map_or(Ok(()), |readback| readback.finish(target))
    }
}

impl Device {
    /// Copies little-endian elements into a new buffer. `data` need not be aligned.
    pub(crate) fn upload(&self, op: &str, data: &[u8], dtype: DType) -> Result<Buffer> {
        self.core.backend.pace()?;
        let mut buffer = self.alloc(op, data.len() as u64)?;
        self.overwrite(op, &mut buffer, data)?;
        buffer.host_range = index_range(data, dtype);
        Ok(buffer)
    }

    /// Makes a buffer, and has `write` set every element. On the CPU it writes in place, so there is no second copy.
    ///
    /// The buffer is allocated first, so one that does not fit fails before the host spends any memory or time on it.
    pub(crate) fn upload_with(
        &self,
        op: &str,
        bytes: u64,
        dtype: DType,
        write: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Buffer> {
        self.core.backend.pace()?;
        let mut buffer = self.alloc(op, bytes)?;
        let mut range = None;
        let write = |data: &mut [u8]| write(data).map(|()| range = index_range(data, dtype));
        if cpu::is_host_memory(&buffer.memory) {
            cpu::write_in_place(&mut buffer.memory, bytes, write)?;
            self.count(|counters| &counters.bytes_uploaded, bytes);
        } else {
            let mut data: Vec<u8> = self.host_vec(op, usize::try_from(bytes).unwrap_or(usize::MAX))?;
            write(&mut data)?;
            self.overwrite(op, &mut buffer, &data)?;
        }
        buffer.host_range = range;
        Ok(buffer)
    }

    pub(super) fn overwrite(&self, op: &str, buffer: &mut Buffer, data: &[u8]) -> Result<()> {
        if !data.is_empty() {
            self.with_room(op, || self.core.backend.write(&buffer.memory, data))?;
        }
        self.count(|counters| &counters.bytes_uploaded, data.len() as u64);
        Ok(())
    }

    /// Starts a read. The caller must keep `buffer` alive until the read has finished or been dropped.
    pub(crate) fn download(&self, op: &str, buffer: &Buffer, bytes: Range<u64>) -> Result<Download> {
        self.check_alive()?;
        ensure!(self.dry_run().is_none(), Unsupported, "{op}: a dry run has no results to read");
        let mut checks = Vec::new();
        for status in &buffer.checks {
            checks.extend(self.read_status(status)?.map(|readback| (status.clone(), readback)));
        }
        let read = || self.core.backend.read(&buffer.memory, bytes.clone());
        let readback = if bytes.is_empty() { None } else { Some(self.with_room(op, read)?) };
        self.count(|counters| &counters.bytes_downloaded, bytes.end - bytes.start);
        Ok(Download { bytes: readback, checks })
    }

    /// Reads these bytes as values of `T`, and waits for them.
    pub(crate) fn fetch<T: Pod>(&self, op: &str, buffer: &Buffer, bytes: Range<u64>) -> Result<Vec<T>> {
        let mut values = self.room_for_read(op, bytes.end - bytes.start)?;
        let target: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        let part_bytes = if self.info().api == Api::Cpu { usize::MAX } else { READ_PART_BYTES };
        // `first` may be empty: a read of nothing still resolves the buffer's index checks.
        let (first, rest) = target.split_at_mut(part_bytes.min(target.len()));
        let mut end = bytes.start;
        let mut start = |part: &[u8]| {
            end += part.len() as u64;
            self.download(op, buffer, end - part.len() as u64..end)
        };
        let mut pending = (start(first)?, first);
        for part in rest.chunks_mut(part_bytes) {
            let (download, earlier) = std::mem::replace(&mut pending, (start(part)?, part));
            download.finish(earlier)?;
        }
        pending.0.finish(pending.1)?;
        Ok(values)
    }

    /// Allocates the host vector for a read of `bytes`.
    pub(crate) fn room_for_read<T: Pod>(&self, op: &str, bytes: u64) -> Result<Vec<T>> {
        self.host_vec(op, usize::try_from(bytes / size_of::<T>() as u64).unwrap_or(usize::MAX))
    }
}

/// The least and greatest element, if the dtype can be an index. With it, most ops need no index check on the device.
fn index_range(data: &[u8], dtype: DType) -> Option<RangeInclusive<i64>> {
    match dtype {
        DType::I32 => range_of(data, |bytes| i32::from_le_bytes(bytes).into()),
        DType::U32 => range_of(data, |bytes| u32::from_le_bytes(bytes).into()),
        DType::I64 => range_of(data, i64::from_le_bytes),
        _ => None,
    }
}

fn range_of<const SIZE: usize>(data: &[u8], decode: impl Fn([u8; SIZE]) -> i64) -> Option<RangeInclusive<i64>> {
    let values = data.as_chunks::<SIZE>().0.iter().map(|&bytes| decode(bytes));
    let (least, greatest) =
        values.fold((i64::MAX, i64::MIN), |(least, greatest), value| (least.min(value), greatest.max(value)));
    (least <= greatest).then_some(least..=greatest)
}
