//! A model's graph in memory. The loader builds it, the rewrites edit it, and the runner compiles it into steps.
//!
//! It is in SSA form: names have been resolved to [`ValueId`]s, and each value is defined once.

use super::Dim;
use super::attributes::{Attribute, Attributes, code_of};
use super::ops::Operator;
use super::ops::registry::{DEFAULT_DOMAIN, Registry, qualified_name};
use super::ops::sequence::SequenceOp;
use crate::{DType, Device, Result, Tensor};

/// An index into [`Graph::values`]. All blocks share one numbering.
pub(super) type ValueId = usize;

pub(super) struct Graph {
    /// The operators that the model can use, and their opset versions.
    pub registry: Registry,
    /// The CPU device that holds every constant while the model loads.
    pub device: Device,
    pub values: Vec<Value>,
    pub main: Block,
}

/// An input of a block, a constant, or an output of a node. Inside a graph it may be a sequence or an optional, and is
/// otherwise a tensor.
#[derive(Default)]
pub(super) struct Value {
    pub name: String,
    /// The dtype and the shape that the file declares, or those of the constant. They can be trusted only for constants
    /// and for the model's inputs, since nothing checks the others.
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Dim>>,
    /// The dtype that the value has in every run, if dtype inference could work it out.
    pub inferred_dtype: Option<DType>,
    /// The value's elements, if they are the same in every run. A `Constant` node is stored here, and not as a node.
    pub constant: Option<Tensor>,
    /// The elements of an initializer that is also listed as an input. A run may replace them.
    pub default: Option<Tensor>,
    /// How the nodes use it, if it is a constant that they all use in one way, and that may become a `Weight`.
    pub weight_use: Option<WeightUse>,
}

/// What a node does with a constant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum WeightUse {
    /// It is the right side of a product: `[in, out]`, or `[out, in]` if `transposed`.
    Matrix { transposed: bool },
    /// It is the filters of a convolution.
    Filters { groups: usize },
}

/// The main graph, a branch of an `If`, or the body of a `Loop`. It may use the values of the blocks around it.
#[derive(Default)]
pub(super) struct Block {
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    /// In topological order: each node comes after those whose outputs it uses.
    pub nodes: Vec<Node>,
}

pub(super) struct Node {
    /// The node's name in the file, which errors show. It may be empty.
    pub name: String,
    /// The [`qualified_name`] of its operator. That of a fused node is those of the nodes it replaced, joined by `+`.
    pub op_type: String,
    /// The attributes from which `action` was parsed. Rewrites read them, and changing them has no effect on `action`.
    pub attributes: Attributes,
    /// `None` is an omitted optional input or output. Neither list ends with `None`.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub action: Action,
}

/// What a node does. `Body` is the form of a nested block: as loaded, or compiled for the runner.
pub(super) enum Action<Body = Block> {
    Operator(Operator),
    /// The `then` branch and the `else` branch.
    If([Body; 2]),
    Loop(Body),
    Sequence(SequenceOp),
}

impl Value {
    /// Its stored elements, whether it is a constant or an input with a default.
    pub fn weight(&self) -> Option<&Tensor> {
        self.constant.as_ref().or(self.default.as_ref())
    }
}

impl Graph {
    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        self.values.len() - 1
    }

    /// Makes the value `id` a constant, and frees any constant that it held before.
    pub fn set_constant(&mut self, id: ValueId, tensor: &Tensor) -> Result<()> {
        let value = &mut self.values[id];
        (value.dtype, value.inferred_dtype) = (Some(tensor.dtype()), Some(tensor.dtype()));
        value.shape = Some(tensor.shape().iter().map(|&size| Dim::Fixed(size)).collect());
        value.constant = Some(tensor.to_device(&self.device)?.eval()?);
        Ok(())
    }
}

impl Node {
    /// A node of the operator `name` of `domain`, at the opset version that `registry` has for that domain.
    pub fn parse(
        registry: &Registry,
        (domain, name): (&str, &str),
        attributes: Attributes,
        inputs: Vec<Option<ValueId>>,
        outputs: Vec<Option<ValueId>>,
    ) -> Result<Self> {
        let (op_type, mut operator) =
            (qualified_name(domain, name), registry.parse(domain, name, &attributes, inputs.len())?);
        operator.key = attributes.to_key().filter(|_| !operator.is_random).map(|key| format!("{op_type}{key}").into());
        Ok(Self { attributes, ..Self::new(&op_type, Action::Operator(operator), inputs, outputs) })
    }

    /// A `Cast` of `input` to `dtype`.
    pub fn cast(registry: &Registry, input: ValueId, dtype: DType, output: ValueId) -> Result<Self> {
        let attributes = Attributes::default().with("to", Attribute::Int(code_of(dtype)));
        Self::parse(registry, (DEFAULT_DOMAIN, "Cast"), attributes, vec![Some(input)], vec![Some(output)])
    }

    /// A node with no name and no attributes.
    pub fn new(op_type: &str, action: Action, inputs: Vec<Option<ValueId>>, outputs: Vec<Option<ValueId>>) -> Self {
        let (name, op_type) = (String::new(), op_type.to_owned());
        Self { name, op_type, attributes: Attributes::default(), inputs, outputs, action }
    }

    /// The input at this position, unless it is omitted.
    pub fn input(&self, index: usize) -> Option<ValueId> {
        *self.inputs.get(index)?
    }

    /// The output of a node that has exactly one.
    pub fn output(&self) -> Option<ValueId> {
        if let [output] = self.outputs[..] { output } else { None }
    }

    /// The words by which errors and traces name this node.
    pub fn label(&self, values: &[Value]) -> String {
        label(&self.op_type, &self.name, self.outputs.iter().flatten().next().map_or("", |&id| &values[id].name))
    }

    pub fn blocks(&self) -> &[Block] {
        match &self.action {
            Action::Operator(_) | Action::Sequence(_) => &[],
            Action::If(branches) => branches,
            Action::Loop(body) => std::slice::from_ref(body),
        }
    }

    pub fn blocks_mut(&mut self) -> &mut [Block] {
        match &mut self.action {
            Action::Operator(_) | Action::Sequence(_) => &mut [],
            Action::If(branches) => branches,
            Action::Loop(body) => std::slice::from_mut(body),
        }
    }

    /// Visits each use of a value: the node's own inputs, and every input and output inside its subgraphs. That
    /// includes the values that a subgraph captures from the graphs around it.
    pub fn visit_uses(&self, visit: &mut impl FnMut(ValueId)) {
        self.inputs.iter().flatten().for_each(|&id| visit(id));
        self.blocks().iter().for_each(|block| block.visit_uses(visit));
    }
}

impl Block {
    /// Visits each use of a value, by a node at any depth or as an output of a block.
    pub fn visit_uses(&self, visit: &mut impl FnMut(ValueId)) {
        self.nodes.iter().for_each(|node| node.visit_uses(visit));
        self.outputs.iter().for_each(|&id| visit(id));
    }
}

/// Describes a node by its name, or by the name of its first output if it has none.
pub(super) fn label(op_type: &str, name: &str, output: &str) -> String {
    if name.is_empty() {
        format!("the {op_type} node that gives `{output}`")
    } else {
        format!("the {op_type} node `{name}`")
    }
}
