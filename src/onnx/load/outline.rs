//! Decodes all of a model except its tensors' elements, which stay in the file until each has a buffer to go to.
//!
//! It walks the file's protobuf fields, and copies those that we use into a smaller message, the outline, which prost
//! then decodes. Each tensor in the outline gets two extra fields that say where it is in the file. The walk also
//! counts what it copies, so that a file past the limits is refused before it takes memory.

use prost::Message;
use prost::encoding::encode_varint;

use super::wire::{DELIMITED, Field, NEXT_PART, VARINT};
use super::{limits, proto};
use crate::Result;
use crate::error::error;
use crate::io::reader::Reader;

/// The message types of `onnx.proto` that the walk goes into.
#[derive(Clone, Copy, PartialEq)]
enum MessageKind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    /// A `ValueInfoProto`, and the messages within it down to the dimensions.
    ValueInfo,
    Type,
    TensorType,
    Shape,
}

/// What the walk does with a field.
enum Treatment {
    Enter(MessageKind),
    Keep,
    /// A list of integers, each of which takes eight bytes once it is decoded.
    KeepIntegers,
    Drop,
}

/// `field` is the field's number in `onnx.proto`.
fn treatment(kind: MessageKind, field: u64) -> Treatment {
    use MessageKind::*;
    match (kind, field) {
        (Model, 7) | (Attribute, 6) => Treatment::Enter(Graph),
        (Model, 25) => Treatment::Enter(Function),
        (Function, 7) | (Graph, 1) => Treatment::Enter(Node),
        (Function, 11) | (Node, 5) => Treatment::Enter(Attribute),
        (Graph, 5) | (Attribute, 5) | (SparseTensor, 1 | 2) => Treatment::Enter(Tensor),
        (Graph, 15) | (Attribute, 22) => Treatment::Enter(SparseTensor),
        (Graph, 11..=13) => Treatment::Enter(ValueInfo),
        (ValueInfo, 2) => Treatment::Enter(Type),
        (Type, 1) => Treatment::Enter(TensorType),
        (TensorType, 2) => Treatment::Enter(Shape),
        (Attribute, 8) | (Tensor, 1) | (SparseTensor, 3) => Treatment::KeepIntegers,
        (Model, 1 | 8 | 14)
        | (Function, 1 | 4 | 5 | 9 | 10 | 13)
        | (Node, 1..=4 | 7 | 8)
        | (Attribute, 1..=4 | 7 | 9 | 20 | 21)
        | (Tensor, 2 | 8 | 13 | 14)
        | (ValueInfo | TensorType | Shape, 1) => Treatment::Keep,
        _ => Treatment::Drop,
    }
}

/// `reader` must be at the start of the model.
pub(super) fn read(reader: &mut Reader) -> Result<proto::Model> {
    let mut outline = Outline::default();
    outline.copy_message(reader, MessageKind::Model, reader.len, 0)?;
    proto::Model::decode(&outline.bytes[..])
        .map_err(|cause| error!(Format, "the file is damaged, or not an ONNX model: {cause}").caused_by(cause))
}

#[derive(Default)]
struct Outline {
    bytes: Vec<u8>,
    /// The names, messages and listed integers so far. Each takes memory of its own once it is decoded.
    parts: u64,
    nodes: u64,
    tensors: u64,
}

impl Outline {
    /// Copies the message that ends at the file position `end`. `depth` counts the subgraphs around it.
    fn copy_message(&mut self, reader: &mut Reader, kind: MessageKind, end: u64, depth: usize) -> Result<()> {
        limits::check_nesting(depth)?;
        if kind == MessageKind::Tensor {
            for (number, position) in [(1000, reader.position), (1001, end)] {
                encode_varint(number << 3 | VARINT, &mut self.bytes);
                encode_varint(position, &mut self.bytes);
            }
        }
        let mut attributes = 0;
        while let Some(field) = reader.field(end)? {
            match treatment(kind, field.number) {
                Treatment::Drop => reader.seek(field.end)?,
                Treatment::Keep => {
                    self.copy_field(&field, |outline| outline.copy_bytes(reader, field.end).map(drop))?
                }
                Treatment::KeepIntegers => self.copy_field(&field, |outline| {
                    let last_bytes = outline.copy_bytes(reader, field.end)?.iter().filter(|&&byte| byte < 0x80).count();
                    outline.count_parts(last_bytes as u64)
                })?,
                Treatment::Enter(_) if field.wire_type != DELIMITED => return Err(reader.damaged()),
                Treatment::Enter(inner) => {
                    self.nodes += u64::from(inner == MessageKind::Node);
                    self.tensors += u64::from(inner == MessageKind::Tensor);
                    attributes += u64::from(inner == MessageKind::Attribute);
                    limits::NODES.check(self.nodes)?;
                    limits::TENSORS.check(self.tensors)?;
                    limits::ATTRIBUTES.check(attributes)?;
                    let depth = depth + usize::from(inner == MessageKind::Graph && kind != MessageKind::Model);
                    self.copy_field(&field, |outline| outline.copy_message(reader, inner, field.end, depth))?
                }
            }
        }
        Ok(())
    }

    /// Writes a field's key, its length and its value. The length is known only after `copy_value` has run, so four
    /// bytes are reserved for it, and filled in as a padded varint.
    fn copy_field(&mut self, field: &Field, copy_value: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        encode_varint(field.number << 3 | field.wire_type, &mut self.bytes);
        if field.wire_type != DELIMITED {
            return copy_value(self);
        }
        self.count_parts(1)?;
        self.bytes.extend([0x80, 0x80, 0x80, 0]);
        let start = self.bytes.len();
        copy_value(self)?;
        limits::OUTLINE_BYTES.check(self.bytes.len() as u64)?;
        let len = self.bytes.len() - start;
        for (index, byte) in self.bytes[start - 4..start].iter_mut().enumerate() {
            *byte |= (len >> (7 * index)) as u8 & 0x7f;
        }
        Ok(())
    }

    fn copy_bytes(&mut self, reader: &mut Reader, end: u64) -> Result<&[u8]> {
        let (start, len) = (self.bytes.len(), end - reader.position);
        limits::OUTLINE_BYTES.check(len.saturating_add(start as u64))?;
        self.bytes.resize(start + len as usize, 0);
        reader.fill(&mut self.bytes[start..], NEXT_PART)?;
        Ok(&self.bytes[start..])
    }

    fn count_parts(&mut self, more: u64) -> Result<()> {
        self.parts += more;
        limits::PARTS.check(self.parts)
    }
}
