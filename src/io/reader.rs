//! Reads ranges of a file. Each range is checked against the file's length before memory is allocated for it, so a
//! damaged header cannot cause a huge allocation.

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use super::file;
use super::format::{Format, HEAD_BYTES};
use super::subject::Subject;
use crate::{Device, Error, ErrorKind, Result};

/// An open file of known length. In each method, `what` names the bytes for an error message.
pub(super) struct Reader<'a> {
    pub subject: Subject<'a>,
    pub len: u64,
    file: File,
}

impl<'a> Reader<'a> {
    pub fn open(subject: Subject<'a>) -> Result<Self> {
        let (file, len) = file::open(subject.path).map_err(|cause| cause.within(subject))?;
        Ok(Self { subject, len, file })
    }

    /// Fails unless the file has `count` bytes at `offset`.
    pub fn require(&self, offset: u64, count: u64, what: impl Display) -> Result<()> {
        file::require(self.len, offset, count, what).map_err(|cause| cause.within(self.subject))
    }

    /// Reads `count` bytes at `offset`.
    pub fn read(&mut self, offset: u64, count: u64, what: impl Display) -> Result<Vec<u8>> {
        self.require(offset, count, &what)?;
        let bytes = bytemuck::try_zeroed_vec(usize::try_from(count).unwrap_or(usize::MAX)).map_err(|()| {
            self.subject.error(ErrorKind::OutOfMemory, format_args!("no host memory for the {count} bytes of {what}"))
        })?;
        self.fill(offset, bytes, what)
    }

    /// As [`Self::read`], for a tensor's bytes. If the host is out of memory, `device` frees its idle memory first.
    pub fn read_for(&mut self, device: &Device, offset: u64, count: u64, what: &str) -> Result<Vec<u8>> {
        self.require(offset, count, what)?;
        let bytes = device.host_vec(what, usize::try_from(count).unwrap_or(usize::MAX));
        self.fill(offset, bytes.map_err(|cause| cause.within(self.subject))?, what)
    }

    fn fill(&mut self, offset: u64, mut bytes: Vec<u8>, what: impl Display) -> Result<Vec<u8>> {
        match self.file.seek(SeekFrom::Start(offset)).and_then(|_| self.file.read_exact(&mut bytes)) {
            Ok(()) => Ok(bytes),
            Err(source) if source.kind() == std::io::ErrorKind::UnexpectedEof => {
                let problem = format_args!("the file was cut short while {what} was being read");
                Err(self.subject.error(ErrorKind::Io, problem))
            }
            Err(source) => Err(self.subject.refused("read it", source)),
        }
    }

    /// Reads a little-endian unsigned number of `size` bytes at `offset`.
    pub fn read_number(&mut self, offset: u64, size: u64, what: &str) -> Result<u64> {
        let bytes = self.read(offset, size, what)?;
        let shift_in = |number, &byte| number << 8 | u64::from(byte);
        Ok(bytes.iter().rev().fold(0, shift_in))
    }

    /// The error for a file that is not in the `expected` format, which the message calls `name`. If the first bytes
    /// show another known format, the message says which. Otherwise it gives `problem`.
    pub fn not_a(&mut self, name: &str, expected: Format, problem: impl Display) -> Error {
        let head = match self.read(0, self.len.min(HEAD_BYTES), "its first bytes") {
            Ok(head) => head,
            Err(error) => return error,
        };
        let other = Format::of(&head).filter(|&found| found != expected);
        let why = other.map_or_else(|| problem.to_string(), |other| other.advice().to_owned());
        self.subject.malformed(format_args!("not {name}: {why}"))
    }
}
