//! Reads a file, or a model in memory, for the loaders of every format. Each range is checked against the file's length
//! before memory is allocated for it, so a damaged header cannot cause a huge allocation.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use super::file::{expect_regular, refused};
use super::format::{Format, HEAD_BYTES};
use crate::error::{ensure, error};
use crate::{Error, Result};

pub(crate) trait Source: Read + Seek {}

impl<T: Read + Seek> Source for T {}

/// A source of known length. Each read continues from `position`, and its `what` names the bytes for an error message.
pub(crate) struct Reader<'a> {
    source: BufReader<Box<dyn Source + 'a>>,
    pub position: u64,
    pub len: u64,
}

impl<'a> Reader<'a> {
    pub fn new(source: impl Source + 'a, len: u64) -> Self {
        Self { source: BufReader::new(Box::new(source)), position: 0, len }
    }

    /// Opens a regular file.
    pub fn open(path: &Path) -> Result<Self> {
        let unopened = refused("open it");
        // The file's type is checked before it is opened, because opening a pipe blocks until it has a writer.
        expect_regular(&fs::metadata(path).map_err(unopened)?)?;
        let file = File::open(path).map_err(unopened)?;
        let len = file.metadata().map_err(unopened)?.len();
        Ok(Self::new(file, len))
    }

    pub fn seek(&mut self, position: u64) -> Result<()> {
        self.source.seek_relative(position.wrapping_sub(self.position) as i64).map_err(refused("read it"))?;
        self.position = position;
        Ok(())
    }

    /// Fails unless `count` more bytes follow.
    pub fn require(&self, count: u64, what: &str) -> Result<()> {
        let (len, end) = (self.len, u128::from(self.position) + u128::from(count));
        ensure!(
            end <= u128::from(len),
            Format,
            "the file is truncated: it has {len} bytes, and needs {end} to hold {what}; download or copy it again"
        );
        Ok(())
    }

    pub fn fill(&mut self, target: &mut [u8], what: &str) -> Result<()> {
        self.require(target.len() as u64, what)?;
        self.source.read_exact(target).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => error!(Io, "the file was cut short while {what} was being read"),
            _ => refused("read it")(cause),
        })?;
        self.position += target.len() as u64;
        Ok(())
    }

    pub fn read(&mut self, count: u64, what: &str) -> Result<Vec<u8>> {
        self.require(count, what)?;
        let mut bytes = bytemuck::try_zeroed_vec(usize::try_from(count).unwrap_or(usize::MAX))
            .map_err(|()| error!(OutOfMemory, "no host memory for the {count} bytes of {what}"))?;
        self.fill(&mut bytes, what).map(|()| bytes)
    }

    /// Reads a little-endian unsigned number of `size` bytes, which is at most 8.
    pub fn read_number(&mut self, size: usize, what: &str) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..size], what).map(|()| u64::from_le_bytes(bytes))
    }

    /// The format that the first bytes show, if they show one. This leaves the reader at the start.
    pub fn format(&mut self) -> Result<Option<Format>> {
        self.seek(0)?;
        let head = self.read(self.len.min(HEAD_BYTES), "its first bytes")?;
        self.seek(0).map(|()| Format::of(&head))
    }

    /// The error for a file that is not in the `expected` format, which the message calls `name`. If the first bytes
    /// show another known format, the message says which. Otherwise it gives `problem`.
    pub fn not_a(&mut self, name: &str, expected: Format, problem: &str) -> Error {
        match self.format() {
            Ok(Some(other)) if other != expected => error!(Format, "not {name}: {}", other.advice()),
            Ok(_) => error!(Format, "not {name}: {problem}"),
            Err(error) => error,
        }
    }
}
