//! ONNX Runtime's own operators, which its optimiser and its model builder write.
//!
//! The loader expands each into ONNX's operators, as far as those can say it. The rewrites then treat an optimised model
//! as they treat the plain one: they pack its weights, fuse its products, and drop the outputs that nothing reads.

mod attention;
mod grouped_query;
mod layers;

use std::ops::RangeInclusive;

use super::Operator;
use super::registry::DEFAULT_DOMAIN;
use crate::Result;
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::onnx::graph::{Action, Graph, Node, Value, ValueId};

/// An operator's qualified name, how many inputs a node may have, and the function that expands it into its outputs.
type Row = (&'static str, RangeInclusive<usize>, fn(&mut Expansion, &Attributes) -> Result<Vec<ValueId>>);

pub(in crate::onnx) const OPERATORS: &[Row] = &[
    // ONNX Runtime writes this one in the default domain.
    ("SimplifiedLayerNormalization", 2..=2, layers::simplified_norm),
    ("com.microsoft.Attention", 2..=6, attention::with_projection),
    ("com.microsoft.BiasGelu", 2..=2, |node, _| layers::gelu(node, "none")),
    ("com.microsoft.EmbedLayerNormalization", 7..=9, layers::embedding_norm),
    ("com.microsoft.FastGelu", 1..=2, |node, _| layers::gelu(node, "tanh")),
    ("com.microsoft.FusedConv", 2..=4, layers::fused_conv),
    ("com.microsoft.FusedMatMul", 2..=2, layers::fused_matmul),
    ("com.microsoft.Gelu", 1..=1, |node, _| layers::gelu(node, "none")),
    ("com.microsoft.GroupQueryAttention", 7..=16, grouped_query::expand),
    ("com.microsoft.MultiHeadAttention", 1..=8, attention::multi_head),
    ("com.microsoft.QuickGelu", 1..=1, layers::quick_gelu),
    ("com.microsoft.RotaryEmbedding", 4..=4, attention::rotary_embedding),
    ("com.microsoft.SkipLayerNormalization", 3..=5, |node, attributes| layers::skip_norm(node, attributes, true)),
    ("com.microsoft.SkipSimplifiedLayerNormalization", 3..=4, |node, attributes| {
        layers::skip_norm(node, attributes, false)
    }),
];

/// The nodes that stand for one node, or `None` if its operator is not one of these.
pub(in crate::onnx) fn expand(
    graph: &mut Graph,
    op_type: &str,
    attributes: &Attributes,
    [inputs, outputs]: [&[Option<ValueId>]; 2],
) -> Option<Result<Vec<Node>>> {
    let (op_type, counts, expand) = OPERATORS.iter().find(|row| row.0 == op_type)?;
    let name = outputs.iter().flatten().next().map(|&id| graph.values[id].name.clone()).unwrap_or_default();
    let mut node = Expansion { graph, op_type, name, inputs, nodes: Vec::new() };
    let mut build = || {
        ensure!(
            inputs.len() >= *counts.start(),
            Format,
            "it has {} inputs, and needs at least {}",
            inputs.len(),
            counts.start()
        );
        ensure!(
            inputs.len() <= *counts.end(),
            Unsupported,
            "its inputs past the first {} are not implemented",
            counts.end()
        );
        let results = expand(&mut node, attributes)?;
        attributes.expect_all_taken()?;
        ensure!(
            outputs.len() <= results.len(),
            Unsupported,
            "its outputs past the first {} are not implemented",
            results.len()
        );
        for (result, &output) in results.into_iter().zip(outputs).filter(|(_, output)| output.is_some()) {
            let (registry, identity) = (&node.graph.registry, (DEFAULT_DOMAIN, "Identity"));
            node.nodes.push(Node::parse(registry, identity, Attributes::default(), vec![Some(result)], vec![output])?);
        }
        Ok(std::mem::take(&mut node.nodes))
    };
    Some(build())
}

/// A node while it is being expanded.
pub(in crate::onnx) struct Expansion<'a> {
    graph: &'a mut Graph,
    op_type: &'static str,
    /// The name of the node's first output. The new values take it too, so that errors name the node as the file does.
    name: String,
    inputs: &'a [Option<ValueId>],
    nodes: Vec<Node>,
}

impl Expansion<'_> {
    fn optional(&self, index: usize) -> Option<ValueId> {
        *self.inputs.get(index)?
    }

    fn input(&self, index: usize) -> Result<ValueId> {
        self.optional(index).ok_or_else(|| error!(Format, "input {index} is required, and missing"))
    }

    fn new_value(&mut self) -> ValueId {
        self.graph.add_value(Value { name: self.name.clone(), ..Value::default() })
    }

    /// Adds a node of one of ONNX's operators, and returns its output.
    fn standard(&mut self, name: &str, inputs: &[Option<ValueId>], attributes: Attributes) -> Result<ValueId> {
        let (output, domain) = (self.new_value(), DEFAULT_DOMAIN);
        self.nodes.push(Node::parse(
            &self.graph.registry,
            (domain, name),
            attributes,
            trimmed(inputs),
            vec![Some(output)],
        )?);
        Ok(output)
    }

    /// `x + addend`, or `x` if there is nothing to add.
    fn add(&mut self, x: ValueId, addend: Option<ValueId>) -> Result<ValueId> {
        addend.map_or(Ok(x), |addend| self.standard("Add", &[Some(x), Some(addend)], Attributes::default()))
    }

    /// Adds a node for what ONNX's operators cannot say, and returns its output.
    fn custom(&mut self, inputs: &[Option<ValueId>], operator: Operator) -> ValueId {
        self.custom_many(inputs, 1, operator)[0]
    }

    fn custom_many(&mut self, inputs: &[Option<ValueId>], outputs: usize, operator: Operator) -> Vec<ValueId> {
        let outputs = Vec::from_iter((0..outputs).map(|_| self.new_value()));
        let ids = outputs.iter().copied().map(Some).collect();
        self.nodes.push(Node::new(self.op_type, Action::Operator(operator), trimmed(inputs), ids));
        outputs
    }
}

/// A node's list of inputs must not end with an omitted one.
fn trimmed(inputs: &[Option<ValueId>]) -> Vec<Option<ValueId>> {
    inputs[..inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1)].to_vec()
}

/// Refuses an integer attribute unless it has the value that turns its feature off.
fn expect_off(attributes: &Attributes, name: &str, off: i64) -> Result<()> {
    let value = attributes.int_or(name, off)?;
    ensure!(value == off, Unsupported, "the attribute `{name}` is {value}, and only {off} is implemented");
    Ok(())
}

/// The attribute `scale`. Leaving it out, or setting it to 0, asks for one over the root of the head size.
fn score_scale(attributes: &Attributes) -> Result<Option<f64>> {
    Ok(attributes.float("scale")?.filter(|&scale| scale != 0.0).map(f64::from))
}
