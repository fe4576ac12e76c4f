//! Reads protobuf's wire format field by field, from a file or a slice. prost needs a whole message in memory, which
//! would hold a model's weights twice.

use crate::error::error;
use crate::io::reader::Reader;
use crate::{Error, Result};

/// What an error calls the bytes that a truncated model or data file lacks.
pub(super) const NEXT_PART: &str = "its next part";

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

impl Reader<'_> {
    pub(super) fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let mut byte = [0];
            self.fill(&mut byte, NEXT_PART)?;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(self.damaged())
    }

    /// The next field of the message that ends at `end`.
    pub(super) fn field(&mut self, end: u64) -> Result<Option<Field>> {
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
            self.require(len, NEXT_PART)?;
        }
        match self.position.checked_add(len) {
            Some(field_end) if field_end <= end => Ok(Some(Field { number, wire_type, end: field_end })),
            _ => Err(self.damaged()),
        }
    }

    pub(super) fn damaged(&self) -> Error {
        error!(Format, "the file is damaged, or not an ONNX model: it is not protobuf near byte {}", self.position)
    }
}
