//! Writes small ONNX models, with an encoder of its own and the field numbers of `onnx.proto`.
//!
//! ```ignore
//! let model = Graph::default()
//!     .input("x", DType::F32, &["batch", "2"])
//!     .constant("w", &[1.0_f32, 2.0], &[2])
//!     .op("Add", &["x", "w"], "sum")
//!     .node(node("Softmax", &["sum"], &["y"]).int("axis", 1))
//!     .output("y", DType::F32)
//!     .model(13);
//! ```

use wgtensor::{DType, Element};

/// An encoded protobuf message.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    pub fn ints(self, field: u64, values: &[i64]) -> Self {
        values.iter().fold(self, |message, &value| message.int(field, value))
    }

    pub fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).append(value.to_le_bytes())
    }

    /// A string, bytes, packed numbers or a message.
    pub fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2).varint(value.as_ref().len() as u64).append(value)
    }

    pub fn strings(self, field: u64, values: &[&str]) -> Self {
        values.iter().fold(self, |message, value| message.bytes(field, value))
    }

    pub fn append(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// ONNX's number for a dtype, as `Cast` takes it.
pub fn code(dtype: DType) -> i64 {
    use DType::*;
    let codes =
        [(F32, 1), (U8, 2), (I8, 3), (I32, 6), (I64, 7), (Bool, 9), (F16, 10), (F64, 11), (U32, 12), (BF16, 16)];
    codes.into_iter().find(|&(known, _)| known == dtype).expect("a dtype of ONNX").1
}

/// A `TensorProto` that still lacks its elements.
pub fn tensor_header(name: &str, dtype: DType, shape: &[usize]) -> Message {
    let dims: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
    Message::default().ints(1, &dims).int(2, code(dtype)).bytes(8, name)
}

/// A `TensorProto` with raw data.
pub fn tensor<T: Element>(name: &str, values: &[T], shape: &[usize]) -> Message {
    tensor_header(name, T::DTYPE, shape).bytes(9, bytemuck::cast_slice::<T, u8>(values))
}

/// A `ValueInfoProto`. A size is a number, a name, or `?`.
fn value_info(name: &str, dtype: DType, shape: Option<&[&str]>) -> Message {
    let dim = |size: &str| match size.parse() {
        Ok(size) => Message::default().int(1, size),
        Err(_) if size == "?" => Message::default(),
        Err(_) => Message::default().bytes(2, size),
    };
    let mut tensor_type = Message::default().int(1, code(dtype));
    if let Some(shape) = shape {
        tensor_type =
            tensor_type.bytes(2, shape.iter().fold(Message::default(), |dims, size| dims.bytes(1, dim(size))));
    }
    Message::default().bytes(1, name).bytes(2, Message::default().bytes(1, tensor_type))
}

/// A `NodeProto`.
#[derive(Clone)]
pub struct Node(pub Message);

/// An empty name leaves an optional input or output blank.
pub fn node(op_type: &str, inputs: &[&str], outputs: &[&str]) -> Node {
    Node(Message::default().strings(1, inputs).strings(2, outputs).bytes(4, op_type))
}

impl Node {
    pub fn named(self, name: &str) -> Self {
        Self(self.0.bytes(3, name))
    }

    pub fn domain(self, domain: &str) -> Self {
        Self(self.0.bytes(7, domain))
    }

    /// An attribute of the `AttributeType` numbered `kind`.
    pub fn attribute(self, name: &str, kind: i64, value: Message) -> Self {
        Self(self.0.bytes(5, value.bytes(1, name).int(20, kind)))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.attribute(name, 1, Message::default().float(2, value))
    }

    pub fn int(self, name: &str, value: i64) -> Self {
        self.attribute(name, 2, Message::default().int(3, value))
    }

    pub fn string(self, name: &str, value: &str) -> Self {
        self.attribute(name, 3, Message::default().bytes(4, value))
    }

    pub fn tensor<T: Element>(self, name: &str, values: &[T], shape: &[usize]) -> Self {
        self.attribute(name, 4, Message::default().bytes(5, tensor("", values, shape)))
    }

    pub fn graph(self, name: &str, graph: Graph) -> Self {
        self.attribute(name, 5, Message::default().bytes(6, graph.0))
    }

    pub fn floats(self, name: &str, values: &[f32]) -> Self {
        self.attribute(name, 6, values.iter().fold(Message::default(), |list, &value| list.float(7, value)))
    }

    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.attribute(name, 7, Message::default().ints(8, values))
    }

    pub fn strings(self, name: &str, values: &[&str]) -> Self {
        self.attribute(name, 8, Message::default().strings(9, values))
    }
}

/// A `GraphProto`.
#[derive(Clone, Default)]
pub struct Graph(pub Message);

impl Graph {
    /// A size is a number, a name, or `?`.
    pub fn input(self, name: &str, dtype: DType, shape: &[&str]) -> Self {
        Self(self.0.bytes(11, value_info(name, dtype, Some(shape))))
    }

    /// An input of any shape.
    pub fn any_input(self, name: &str, dtype: DType) -> Self {
        Self(self.0.bytes(11, value_info(name, dtype, None)))
    }

    pub fn output(self, name: &str, dtype: DType) -> Self {
        Self(self.0.bytes(12, value_info(name, dtype, None)))
    }

    pub fn shaped_output(self, name: &str, dtype: DType, shape: &[&str]) -> Self {
        Self(self.0.bytes(12, value_info(name, dtype, Some(shape))))
    }

    /// Declares the type of an intermediate value.
    pub fn declare(self, name: &str, dtype: DType, shape: &[&str]) -> Self {
        Self(self.0.bytes(13, value_info(name, dtype, Some(shape))))
    }

    pub fn constant<T: Element>(self, name: &str, values: &[T], shape: &[usize]) -> Self {
        self.initializer(tensor(name, values, shape))
    }

    pub fn initializer(self, tensor: Message) -> Self {
        Self(self.0.bytes(5, tensor))
    }

    pub fn node(self, node: Node) -> Self {
        Self(self.0.bytes(1, node.0))
    }

    /// A node with one output and no attributes.
    pub fn op(self, op_type: &str, inputs: &[&str], output: &str) -> Self {
        self.node(node(op_type, inputs, &[output]))
    }

    /// The `ModelProto`: a file's content.
    pub fn model(&self, opset: i64) -> Message {
        Message::default().int(1, 10).bytes(7, &self.0).bytes(8, Message::default().int(2, opset))
    }
}
