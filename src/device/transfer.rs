//! Copies between the program's memory and a device's.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::task::{Context, Poll};

use super::status::Status;
use super::{Buffer, Device};
use crate::backend::Readback;
use crate::error::error;
use crate::{DType, Result};

/// Zeros, or an error in place of the abort that `vec!` gives when the host is out of memory.
pub(crate) fn host_vec<T: bytemuck::Zeroable>(op: &str, len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        error!(
            OutOfMemory,
            "{op}: the host has no room for {len} elements of {} bytes; work on the tensor in parts",
            size_of::<T>()
        )
    })
}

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
        self.checks.into_iter().try_for_each(|(status, readback)| status.judge(readback))?;
        self.bytes.map_or(Ok(()), |readback| readback.finish(target))
    }
}

impl Device {
    /// A buffer of these little-endian elements, which need not be aligned.
    pub(crate) fn upload(&self, op: &str, data: &[u8], dtype: DType) -> Result<Buffer> {
        self.core.backend.pace()?;
        let mut buffer = self.alloc(op, data.len() as u64)?;
        self.overwrite(&mut buffer, data)?;
        buffer.host_range = index_range(data, dtype);
        Ok(buffer)
    }

    /// A buffer of a CPU device whose elements `write` sets in place, all of them, so that they are never held twice.
    #[cfg(feature = "onnx")]
    pub(crate) fn upload_in_place(
        &self,
        op: &str,
        bytes: u64,
        dtype: DType,
        write: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Buffer> {
        let mut buffer = self.alloc(op, bytes)?;
        crate::backend::cpu::write_in_place(&mut buffer.memory, bytes, |data| {
            write(data).map(|()| buffer.host_range = index_range(data, dtype))
        })?;
        self.core.counters.bytes_uploaded.add(bytes);
        Ok(buffer)
    }

    pub(super) fn overwrite(&self, buffer: &mut Buffer, data: &[u8]) -> Result<()> {
        if !data.is_empty() {
            self.core.backend.write(&buffer.memory, data)?;
        }
        self.core.counters.bytes_uploaded.add(data.len() as u64);
        Ok(())
    }

    /// Starts a read. The caller keeps `buffer` until it has finished or been dropped.
    pub(crate) fn download(&self, buffer: &Buffer, bytes: Range<u64>) -> Result<Download> {
        self.check_alive()?;
        let mut checks = Vec::new();
        for status in &buffer.checks {
            checks.extend(self.read_status(status)?.map(|readback| (status.clone(), readback)));
        }
        self.core.counters.bytes_downloaded.add(bytes.end - bytes.start);
        let bytes = if bytes.is_empty() { None } else { Some(self.core.backend.read(&buffer.memory, bytes)?) };
        Ok(Download { bytes, checks })
    }
}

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
