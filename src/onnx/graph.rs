//! A model in memory, between the loader and the runner: what rewrites edit.

use super::Dim;
use super::attributes::Attributes;
use super::ops::Operator;
use super::ops::registry::{Registry, qualified_name};
use crate::op::Role;
use crate::{DType, Device, Result, Tensor};

/// A position in [`Graph::values`]. One numbering serves every block, and each value has one source.
pub(super) type ValueId = usize;

pub(super) struct Graph {
    /// The operators that the model can use, and their opset versions.
    pub registry: Registry,
    /// The CPU device that holds every constant while the model loads.
    pub device: Device,
    pub values: Vec<Value>,
    pub main: Block,
}

/// A tensor that is an input of a block, a constant, or an output of a node.
#[derive(Default)]
pub(super) struct Value {
    pub name: String,
    /// As declared or known. Only those of constants and of the model's inputs are checked.
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Dim>>,
    /// The dtype that it has in every run, where the rewrites could work that out.
    pub inferred_dtype: Option<DType>,
    /// Its elements, if they are the same in every run. A `Constant` node becomes this.
    pub constant: Option<Tensor>,
    /// The elements of a weight that is listed as an input, which a run may replace.
    pub default: Option<Tensor>,
    /// What every use of it is, if they are all of one kind.
    pub role: Option<Role>,
}

/// The main graph, a branch of an `If`, or the body of a `Loop`. It may use the values of the blocks around it.
#[derive(Default)]
pub(super) struct Block {
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    /// Each comes after those whose outputs it uses.
    pub nodes: Vec<Node>,
}

pub(super) struct Node {
    /// For errors. It may be empty.
    pub name: String,
    /// The [`qualified_name`] of its operator. That of a fused node is those of the nodes it replaced, joined by `+`.
    pub op_type: String,
    /// What `action` was made from. Changing them later changes nothing.
    pub attributes: Attributes,
    /// `None` is an optional one left blank. Neither list ends with a blank.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub action: Action,
}

pub(super) enum Action {
    Operator(Operator),
    /// The branches for true and for false.
    If([Block; 2]),
    Loop(Block),
}

impl Graph {
    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        self.values.len() - 1
    }

    /// Makes `id` a constant. What it held before is freed.
    pub fn set_constant(&mut self, id: ValueId, tensor: &Tensor) -> Result<()> {
        let value = &mut self.values[id];
        (value.dtype, value.inferred_dtype) = (Some(tensor.dtype()), Some(tensor.dtype()));
        value.shape = Some(tensor.shape().iter().map(|&size| Dim::Fixed(size)).collect());
        value.constant = Some(tensor.to_device(&self.device)?.eval()?);
        Ok(())
    }

    /// Frees a constant that nothing uses any more. Its memory stays in the device's pool until that is trimmed.
    pub fn drop_constant(&mut self, id: ValueId) {
        self.values[id].constant = None;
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
        let action = Action::Operator(registry.parse(domain, name, &attributes, inputs.len())?);
        Ok(Self { attributes, ..Self::new(&qualified_name(domain, name), action, inputs, outputs) })
    }

    /// A node with no name and no attributes.
    pub fn new(op_type: &str, action: Action, inputs: Vec<Option<ValueId>>, outputs: Vec<Option<ValueId>>) -> Self {
        let (name, op_type) = (String::new(), op_type.to_owned());
        Self { name, op_type, attributes: Attributes::default(), inputs, outputs, action }
    }

    /// How errors name it.
    pub fn label(&self, values: &[Value]) -> String {
        label(&self.op_type, &self.name, self.outputs.iter().flatten().next().map_or("", |&id| &values[id].name))
    }

    pub fn blocks(&self) -> &[Block] {
        match &self.action {
            Action::Operator(_) => &[],
            Action::If(branches) => branches,
            Action::Loop(body) => std::slice::from_ref(body),
        }
    }

    pub fn blocks_mut(&mut self) -> &mut [Block] {
        match &mut self.action {
            Action::Operator(_) => &mut [],
            Action::If(branches) => branches,
            Action::Loop(body) => std::slice::from_mut(body),
        }
    }

    /// Visits each use of a value: the node's inputs, and all that its blocks use or give, be it theirs or captured.
    pub fn visit_uses(&self, visit: &mut impl FnMut(ValueId)) {
        self.inputs.iter().flatten().for_each(|&id| visit(id));
        self.blocks().iter().for_each(|block| block.visit_uses(visit));
    }
}

impl Block {
    /// Visits each use of a value by a node at any depth, or as an output.
    pub fn visit_uses(&self, visit: &mut impl FnMut(ValueId)) {
        self.nodes.iter().for_each(|node| node.visit_uses(visit));
        self.outputs.iter().for_each(|&id| visit(id));
    }
}

/// A node by its name, or else by that of its first output.
pub(super) fn label(op_type: &str, name: &str, output: &str) -> String {
    if name.is_empty() {
        format!("the {op_type} node that gives `{output}`")
    } else {
        format!("the {op_type} node `{name}`")
    }
}
