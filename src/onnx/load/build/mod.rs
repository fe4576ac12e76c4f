//! Builds a [`Graph`] from the file's messages. It resolves names to value ids, inlines functions, parses each node's
//! operator, and finally reads the weights.

mod control;
mod scan;

use std::collections::HashSet;

use super::preflight::Functions;
use super::proto::Arguments;
use super::scope::Scope;
use super::weights::{Stored, Weights, are_identical};
use super::{declared, order, proto};
use crate::error::{ensure, error};
use crate::onnx::Loader;
use crate::onnx::attributes::{Attribute, Attributes};
use crate::onnx::graph::{Action, Block, Graph, Node, Value, ValueId, label};
use crate::onnx::host::host;
use crate::onnx::ops::microsoft;
use crate::onnx::ops::registry::{DEFAULT_DOMAIN, qualified_name};
use crate::onnx::ops::sequence::SequenceOp;
use crate::{Error, Result, Tensor};

/// From this IR version on, an initializer is listed as an input only if a run may replace it. Before it, every
/// initializer had to be listed.
const IR_WITH_DEFAULTS: i64 = 4;

/// The builder checks no limits on size or depth, since `preflight` already has.
pub(super) struct Builder<'a> {
    graph: Graph,
    ir_version: i64,
    functions: Functions<'a>,
    weights: Weights<'a>,
    loader: &'a Loader,
    /// The tensors to read once the graph is built.
    stored: Vec<(ValueId, Stored<'a>)>,
    /// The initializers, except for those that have turned out to be replaceable inputs.
    initializers: HashSet<ValueId>,
    /// Initializers that repeat the name of an earlier one. Each must equal that one.
    copies: Vec<(ValueId, Stored<'a>)>,
}

impl<'a> Builder<'a> {
    /// `graph` has no values or nodes yet.
    pub fn new(
        graph: Graph,
        ir_version: i64,
        functions: Functions<'a>,
        weights: Weights<'a>,
        loader: &'a Loader,
    ) -> Self {
        let (stored, initializers, copies) = Default::default();
        Self { graph, ir_version, functions, weights, loader, stored, initializers, copies }
    }

    /// The weights are read last, so that any other fault is found quickly.
    pub fn build(mut self, main: &'a proto::Graph) -> Result<Graph> {
        self.graph.main = self.block(main, Scope::default())?;
        let Self { mut graph, mut weights, stored, copies, .. } = self;
        let about = |value: &Value, cause: Error| cause.within(format_args!("the tensor `{}`", value.name));
        for &(id, stored) in stored.iter().chain(&copies) {
            weights.announce(stored).map_err(|cause| about(&graph.values[id], cause))?;
        }
        weights.check_total()?;
        for (id, stored) in stored {
            let tensor = weights.read(stored, &graph.device).map_err(|cause| about(&graph.values[id], cause))?;
            match graph.main.inputs.binary_search(&id) {
                Ok(_) => graph.values[id].default = Some(tensor),
                Err(_) => graph.set_constant(id, &tensor)?,
            }
        }
        for (id, copy) in copies {
            let value = &graph.values[id];
            let copy = weights.read(copy, &graph.device).map_err(|cause| about(value, cause))?;
            ensure!(
                value.weight().map_or(Ok(false), |first| are_identical(first, &copy))?,
                Format,
                "the initializer `{}` is stored twice, in one graph or in a graph and its subgraph, with different \
                 contents; rename or remove one of them with the `onnx` package",
                value.name
            );
        }
        Ok(graph)
    }

    fn define(&mut self, name: &'a str, scope: &mut Scope<'a, '_>) -> Result<ValueId> {
        let id = self.graph.add_value(Value { name: name.to_owned(), ..Value::default() });
        scope.define(name, Some(id)).map(|()| id)
    }

    fn block(&mut self, graph: &'a proto::Graph, mut scope: Scope<'a, '_>) -> Result<Block> {
        let dense = graph.initializers.iter().map(|tensor| (&*tensor.name, Stored::Dense(tensor)));
        let sparse = graph.sparse_initializers.iter().map(|tensor| (&*tensor.values.name, Stored::Sparse(tensor)));
        for (name, stored) in dense.chain(sparse) {
            self.add_initializer(name, stored, &mut scope)?;
        }
        let first_input = self.graph.values.len();
        let (mut inputs, mut defaults) = (Vec::new(), Vec::new());
        for input in &graph.inputs {
            match scope.own(&input.name).filter(|&id| id < first_input) {
                Some(weight) if scope.is_main() && self.ir_version >= IR_WITH_DEFAULTS => defaults.push(weight),
                Some(_) => {}
                None => inputs.push(self.define(&input.name, &mut scope)?),
            }
        }
        // A run gives the main graph's inputs by name, so their order is free. `build` finds the weights among them by
        // binary search, which needs them sorted.
        defaults.sort_unstable();
        defaults.dedup();
        defaults.iter().for_each(|id| _ = self.initializers.remove(id));
        inputs.splice(..0, defaults);

        self.define_outputs(&graph.nodes, &mut scope)?;
        for declared in graph.value_infos.iter().chain(&graph.outputs).chain(&graph.inputs) {
            if let (Some(id), Ok(info)) = (scope.own(&declared.name), declared::value_info(declared)) {
                let value = &mut self.graph.values[id];
                // A run's inputs are checked against the shape in the list of inputs, which comes last here. So in the
                // main graph, an earlier declaration must not fill in a shape that the last one omits.
                let earlier = value.shape.take().filter(|_| !scope.is_main());
                (value.dtype, value.shape) = (Some(info.dtype), info.shape.or(earlier));
            }
        }
        let mut nodes = Vec::new();
        self.add_nodes(&graph.nodes, &scope, &mut nodes)?;
        let output = |output: &proto::ValueInfo| {
            scope.resolve(&output.name)?.ok_or_else(|| error!(Format, "an output of a graph is blank"))
        };
        let outputs = graph.outputs.iter().map(output).collect::<Result<_>>()?;
        Ok(Block { inputs, outputs, nodes: order::sort(nodes, &self.graph.values)? })
    }

    /// ONNX requires unique names, but tools that merge graphs repeat a weight. An exact copy is allowed, since it
    /// cannot change an answer.
    fn add_initializer(&mut self, name: &'a str, stored: Stored<'a>, scope: &mut Scope<'a, '_>) -> Result<()> {
        if let Some(first) =
            scope.own(name).or_else(|| scope.in_outer(name)).filter(|id| self.initializers.contains(id))
        {
            self.copies.push((first, stored));
            return if scope.own(name).is_some() { Ok(()) } else { scope.define(name, Some(first)) };
        }
        scope.expect_not_in_outer(name)?;
        let id = self.define(name, scope)?;
        self.initializers.insert(id);
        self.store(id, stored)
    }

    fn define_outputs(&mut self, nodes: &'a [proto::Node], scope: &mut Scope<'a, '_>) -> Result<()> {
        let mut names = nodes.iter().flat_map(|node| &node.outputs).filter(|name| !name.is_empty());
        names.try_for_each(|name| scope.expect_not_in_outer(name).and_then(|()| self.define(name, scope).map(drop)))
    }

    fn add_nodes(&mut self, nodes: &'a [proto::Node], scope: &Scope<'a, '_>, built: &mut Vec<Node>) -> Result<()> {
        for node in nodes {
            let output = node.outputs.iter().find(|name| !name.is_empty()).map_or("", |name| name);
            self.add_node(node, scope, built)
                .map_err(|cause| cause.within(label(&node.op_type, &node.name, output)))?;
        }
        Ok(())
    }

    fn add_node(&mut self, node: &'a proto::Node, scope: &Scope<'a, '_>, built: &mut Vec<Node>) -> Result<()> {
        let (inputs, outputs) = (scope.resolve_all(&node.inputs)?, scope.resolve_all(&node.outputs)?);
        let callee = self.functions.called_by(node);
        let arguments = node.arguments(scope.call, callee);
        let op_type = qualified_name(&node.domain, &node.op_type);
        if let Some(function) = callee.filter(|_| !self.loader.has_operator(&op_type)) {
            return self.inline(function, Scope::of_call(&arguments), &inputs, &outputs, built);
        }
        let new = match &*op_type {
            _ if self.loader.has_operator(&op_type) => {
                let action = Action::Operator(self.loader.operator_for(&op_type, self.attributes(arguments, None)?));
                // With another name, no rewrite can take it for the built-in operator.
                vec![Node::new(&format!("custom {op_type}"), action, inputs, outputs)]
            }
            "Constant" => return self.constant(&arguments, &outputs),
            "If" => vec![Node::new("If", self.branches(node, &inputs, scope)?, inputs, outputs)],
            "Loop" => vec![Node::new("Loop", self.body(node, &inputs, &outputs, scope)?, inputs, outputs)],
            "Scan" => {
                let ([body], attributes) =
                    (self.subgraphs(["body"], node, scope)?, self.attributes(arguments, Some("body"))?);
                self.scan(body, &attributes, [&inputs, &outputs], self.graph.registry.default_opset())?
            }
            "SequenceMap" => {
                let [body] = self.only_subgraphs(["body"], node, scope)?;
                self.sequence_map(body, [&inputs, &outputs])?
            }
            op_type => {
                // The type of an empty optional decides nothing here.
                let attributes = self.attributes(arguments, (op_type == "Optional").then_some("type"))?;
                // The number of a `Split`'s outputs decides how it cuts, and omitted outputs at the end have been
                // dropped.
                ensure!(
                    op_type != "Split" || outputs.len() == node.outputs.len(),
                    Format,
                    "its last output must have a name"
                );
                if let Some(nodes) = microsoft::expand(&mut self.graph, op_type, &attributes, [&inputs, &outputs]) {
                    nodes?
                } else if let Some(op) = SequenceOp::parse(op_type, &attributes, inputs.len()) {
                    ensure!(outputs.len() <= 1, Format, "it has 1 output, not {}", outputs.len());
                    vec![Node::new(op_type, Action::Sequence(op?), inputs, outputs)]
                } else {
                    vec![Node::parse(&self.graph.registry, (&node.domain, &node.op_type), attributes, inputs, outputs)?]
                }
            }
        };
        built.extend(
            new.into_iter().filter(|new| !new.outputs.is_empty()).map(|new| Node { name: node.name.clone(), ..new }),
        );
        Ok(())
    }

    fn attributes(&mut self, arguments: Arguments<'a>, except: Option<&str>) -> Result<Attributes> {
        let mut kept = arguments.into_iter().filter(|&(name, _)| Some(name) != except);
        kept.try_fold(Attributes::default(), |all, (name, value)| Ok(all.with(name, self.attribute(name, value)?)))
    }

    fn inline(
        &mut self,
        function: &'a proto::Function,
        mut scope: Scope<'a, '_>,
        inputs: &[Option<ValueId>],
        outputs: &[Option<ValueId>],
        built: &mut Vec<Node>,
    ) -> Result<()> {
        let (takes, gives) = (function.inputs.len(), function.outputs.len());
        ensure!(
            inputs.len() <= takes && outputs.len() <= gives,
            Format,
            "the function has only {takes} inputs and {gives} outputs"
        );
        for (index, name) in function.inputs.iter().enumerate() {
            scope.define(name, inputs.get(index).copied().flatten())?;
        }
        self.define_outputs(&function.nodes, &mut scope)?;
        self.add_nodes(&function.nodes, &scope, built)?;
        for (name, &output) in function.outputs.iter().zip(outputs).filter(|(_, output)| output.is_some()) {
            let result = scope.resolve_all(std::slice::from_ref(name))?;
            let identity = (DEFAULT_DOMAIN, "Identity");
            built.push(Node::parse(&self.graph.registry, identity, Attributes::default(), result, vec![output])?);
        }
        Ok(())
    }

    fn constant(&mut self, arguments: &Arguments<'a>, outputs: &[Option<ValueId>]) -> Result<()> {
        let (&[(name, value)], &[Some(id)]) = (&arguments[..], outputs) else {
            return Err(error!(Format, "it must have one attribute and one output"));
        };
        let device = &self.graph.device;
        let tensor = match (name, &value.tensor, &value.sparse_tensor) {
            ("value", Some(tensor), _) => return self.store(id, Stored::Dense(tensor)),
            ("sparse_value", _, Some(tensor)) => return self.store(id, Stored::Sparse(tensor)),
            ("value_float", ..) => Tensor::from_slice(&[value.float], [], device),
            ("value_floats", ..) => Tensor::from_slice(&value.floats, [value.floats.len()], device),
            ("value_int", ..) => Tensor::from_slice(&[value.int], [], device),
            ("value_ints", ..) => Tensor::from_slice(&value.ints, [value.ints.len()], device),
            _ => Err(error!(Unsupported, "the attribute `{name}` is not implemented")),
        };
        self.graph.set_constant(id, &tensor?)
    }

    /// Notes a tensor that `build` is to read at the end.
    fn store(&mut self, id: ValueId, stored: Stored<'a>) -> Result<()> {
        self.stored.push((id, stored));
        Ok(())
    }

    /// The numbers are those of `AttributeProto.AttributeType`.
    fn attribute(&mut self, name: &str, value: &proto::Attribute) -> Result<Attribute> {
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
        Ok(match (value.kind, &value.tensor) {
            (1, _) => Attribute::Float(value.float),
            (2, _) => Attribute::Int(value.int),
            (3, _) => Attribute::String(text(&value.string)),
            (4, Some(tensor)) => {
                self.weights.announce(Stored::Dense(tensor))?;
                self.weights.check_total()?;
                Attribute::Tensor(self.weights.read(Stored::Dense(tensor), host()?)?)
            }
            (6, _) => Attribute::Floats(value.floats.clone()),
            (7, _) => Attribute::Ints(value.ints.clone()),
            (8, _) => Attribute::Strings(value.strings.iter().map(text).collect()),
            (kind, _) => return Err(error!(Unsupported, "the attribute `{name}`, of type {kind}, is not implemented")),
        })
    }
}
