//! Reads protobuf's wire format field by field, from a file or a slice. prost needs a whole message in memory, which
//! would hold a model's weights twice.

use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use crate::error::error;
use crate::io::{file, format};
use crate::{Error, Result};

pub(super) trait Source: Read + Seek {}

impl<T: Read + Seek> Source for T {}

pub(super) struct Wire<'a> {
    reader: BufReader<Box<dyn Source + 'a>>,
    pub position: u64,
    pub len: u64,
}

/// A field whose key and length have been read, so that its value comes next.
pub(super) struct Field {
    pub number: u64,
    pub wire_type: u64,
    /// The position in the file just after the value.
    pub end: u64,
}

/// Two of protobuf's wire types. The others in use are 1, for 8 bytes, and 5, for 4 bytes.
pub(super) const VARINT: u64 = 0;
pub(super) const DELIMITED: u64 = 2;

impl<'a> Wire<'a> {
    pub fn new(source: impl Source + 'a, len: u64) -> Self {
        Self { reader: BufReader::new(Box::new(source)), position: 0, len }
    }

    pub fn open(path: &Path) -> Result<Self> {
        file::open(path).map(|(file, len)| Self::new(file, len))
    }

    pub fn seek(&mut self, position: u64) -> Result<()> {
        self.reader.seek_relative(position.wrapping_sub(self.position) as i64).map_err(unreadable)?;
        self.position = position;
        Ok(())
    }

    pub fn read(&mut self, target: &mut [u8]) -> Result<()> {
        self.require(target.len() as u64)?;
        self.reader.read_exact(target).map_err(unreadable)?;
        self.position += target.len() as u64;
        Ok(())
    }

    /// The first bytes, which tell what kind of file it is.
    pub fn head(&mut self) -> Result<Vec<u8>> {
        let mut head = vec![0; self.len.min(format::HEAD_BYTES) as usize];
        self.seek(0)?;
        self.read(&mut head).map(|()| head)
    }

    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let mut byte = [0];
            self.read(&mut byte)?;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(self.damaged())
    }

    /// The next field of the message that ends at `end`.
    pub fn field(&mut self, end: u64) -> Result<Option<Field>> {
        if self.position == end {
            return Ok(None);
        }
        let key = self.varint()?;
        let (number, wire_type) = (key >> 3, key & 7);
        let len = match wire_type {
            _ if number == 0 => return Err(self.damaged()),
            VARINT => {
                let start = self.position;
                self.varint()?;
                let len = self.position - start;
                self.seek(start).map(|()| len)?
            }
            1 => 8,
            DELIMITED => self.varint()?,
            5 => 4,
            _ => return Err(self.damaged()),
        };
        if end == self.len {
            self.require(len)?;
        }
        match self.position.checked_add(len) {
            Some(field_end) if field_end <= end => Ok(Some(Field { number, wire_type, end: field_end })),
            _ => Err(self.damaged()),
        }
    }

    /// Fails unless `count` more bytes follow.
    pub fn require(&self, count: u64) -> Result<()> {
        file::require(self.len, self.position, count, "its next part")
    }

    pub fn damaged(&self) -> Error {
        error!(Format, "the file is damaged, or not an ONNX model: it is not protobuf near byte {}", self.position)
    }
}

fn unreadable(cause: io::Error) -> Error {
    file::refused("read it", cause)
}
