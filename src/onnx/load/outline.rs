//! Reads all of a model but its tensors' elements, which stay in the file until each has a buffer to go to.

use prost::Message;
use prost::encoding::encode_varint;

use super::wire::{DELIMITED, Field, VARINT, Wire};
use super::{limits, proto};
use crate::Result;
use crate::error::error;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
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

enum Treatment {
    Enter(Kind),
    Keep,
    /// A list of integers, each of which takes eight bytes once it is decoded.
    KeepIntegers,
    Drop,
}

fn treatment(kind: Kind, field: u64) -> Treatment {
    use Kind::*;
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
        (Model, 1 | 8)
        | (Function, 1 | 4 | 5 | 9 | 10 | 13)
        | (Node, 1..=4 | 7 | 8)
        | (Attribute, 1..=4 | 7 | 9 | 20 | 21)
        | (Tensor, 2 | 8 | 13 | 14)
        | (ValueInfo | TensorType | Shape, 1) => Treatment::Keep,
        _ => Treatment::Drop,
    }
}

pub(super) fn read(wire: &mut Wire) -> Result<proto::Model> {
    let mut outline = Outline::default();
    wire.seek(0)?;
    outline.copy_message(wire, Kind::Model, wire.len, 0)?;
    proto::Model::decode(&outline.bytes[..])
        .map_err(|cause| error!(Format, "the file is damaged, or not an ONNX model: {cause}").caused_by(cause))
}

#[derive(Default)]
struct Outline {
    bytes: Vec<u8>,
    parts: u64,
    nodes: u64,
    tensors: u64,
}

impl Outline {
    /// `depth` counts the subgraphs around the message.
    fn copy_message(&mut self, wire: &mut Wire, kind: Kind, end: u64, depth: usize) -> Result<()> {
        limits::check_nesting(depth)?;
        if kind == Kind::Tensor {
            for (number, position) in [(1000, wire.position), (1001, end)] {
                encode_varint(number << 3 | VARINT, &mut self.bytes);
                encode_varint(position, &mut self.bytes);
            }
        }
        let mut attributes = 0;
        while let Some(field) = wire.field(end)? {
            match treatment(kind, field.number) {
                Treatment::Drop => wire.seek(field.end)?,
                Treatment::Keep => self.copy_field(&field, |outline| outline.copy_bytes(wire, field.end).map(drop))?,
                Treatment::KeepIntegers => self.copy_field(&field, |outline| {
                    let last_bytes = outline.copy_bytes(wire, field.end)?.iter().filter(|&&byte| byte < 0x80).count();
                    outline.count_parts(last_bytes as u64)
                })?,
                Treatment::Enter(_) if field.wire_type != DELIMITED => return Err(wire.damaged()),
                Treatment::Enter(inner) => {
                    self.nodes += u64::from(inner == Kind::Node);
                    self.tensors += u64::from(inner == Kind::Tensor);
                    attributes += u64::from(inner == Kind::Attribute);
                    limits::NODES.check(self.nodes)?;
                    limits::TENSORS.check(self.tensors)?;
                    limits::ATTRIBUTES.check(attributes)?;
                    let depth = depth + usize::from(inner == Kind::Graph && kind != Kind::Model);
                    self.copy_field(&field, |outline| outline.copy_message(wire, inner, field.end, depth))?
                }
            }
        }
        Ok(())
    }

    /// Writes the field's key and, once `copy_value` has shown what it is, its new length.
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

    fn copy_bytes(&mut self, wire: &mut Wire, end: u64) -> Result<&[u8]> {
        let (start, len) = (self.bytes.len(), end - wire.position);
        limits::OUTLINE_BYTES.check(len.saturating_add(start as u64))?;
        self.bytes.resize(start + len as usize, 0);
        wire.read(&mut self.bytes[start..])?;
        Ok(&self.bytes[start..])
    }

    fn count_parts(&mut self, more: u64) -> Result<()> {
        self.parts += more;
        limits::PARTS.check(self.parts)
    }
}
