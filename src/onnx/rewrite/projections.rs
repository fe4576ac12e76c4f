//! Joins the projections of attention's queries, keys and values into one product.
//!
//! `MatMul`s that multiply one value by constant matrices become one `MatMul` by those matrices side by side, one `Add`
//! of their biases, and a `Split`, whose results are views. One larger product fills a GPU better than three small
//! ones, and takes one launch.

use rustc_hash::{FxHashMap, FxHashSet};

use super::pattern::inputs_of;
use super::use_counts::{UseCounts, bytes};
use crate::onnx::attributes::Attributes;
use crate::onnx::graph::{Action, Block, Graph, Node, ValueId};
use crate::onnx::ops::Operator;
use crate::onnx::ops::registry::DEFAULT_DOMAIN;
use crate::{Result, Tensor};

/// A `MatMul` by a constant matrix, and the `Add` of its bias if it has one.
struct Projection {
    x: ValueId,
    weight: ValueId,
    bias: Option<ValueId>,
    output: ValueId,
    /// The positions of its one or two nodes in the block.
    positions: Vec<usize>,
}

pub(super) fn apply(graph: &mut Graph, uses: &mut UseCounts, block: &mut Block) -> Result<()> {
    for node in &mut block.nodes {
        node.blocks_mut().iter_mut().try_for_each(|inner| apply(graph, uses, inner))?;
    }
    let mut replacements = FxHashMap::default();
    for group in groups(graph, uses, &block.nodes) {
        let first = group[0].positions[0];
        let joined = join(graph, uses, &group, &block.nodes[first].name)?;
        for &position in group.iter().flat_map(|projection| &projection.positions) {
            uses.release_node(graph, &block.nodes[position]);
            replacements.insert(position, Vec::new());
        }
        replacements.insert(first, joined);
    }
    let nodes = std::mem::take(&mut block.nodes).into_iter().enumerate();
    block.nodes = nodes.flat_map(|(position, node)| replacements.remove(&position).unwrap_or(vec![node])).collect();
    Ok(())
}

/// The sets of two or more projections that can be joined.
///
/// Any other product ends a set. Otherwise the keys and values of every layer's cross-attention, which all read the
/// encoder's output, would be computed at once, and held until the last layer.
fn groups(graph: &Graph, uses: &UseCounts, nodes: &[Node]) -> Vec<Vec<Projection>> {
    let of_type = |op_type: &'static str| nodes.iter().enumerate().filter(move |(_, node)| node.op_type == op_type);
    // A projection is reshaped into heads. Any other product keeps its own launch, which may take an epilogue.
    let reshaped: FxHashSet<ValueId> = of_type("Reshape").filter_map(|(_, node)| node.input(0)).collect();
    let adds: FxHashMap<ValueId, usize> =
        of_type("Add").flat_map(|(at, node)| node.inputs.iter().flatten().map(move |&id| (id, at))).collect();
    let matrix = |projection: &Projection| graph.values[projection.weight].constant.as_ref();
    let kind = |projection: &Projection| matrix(projection).map(|it| (projection.x, it.dtype(), it.shape()[0]));

    let mut groups: Vec<Vec<Projection>> = vec![Vec::new()];
    for (position, _) in of_type("MatMul") {
        let found = Projection::find(graph, uses, nodes, position, &adds).filter(|it| reshaped.contains(&it.output));
        match (groups.last_mut(), found) {
            (Some(group), Some(found)) if group.first().is_some_and(|first| kind(first) == kind(&found)) => {
                group.push(found);
            }
            (_, found) => groups.push(Vec::from_iter(found)),
        }
    }
    // The matrices are held twice while they are joined.
    groups.retain(|group| group.len() > 1 && uses.has_room_for(group.iter().filter_map(matrix).map(bytes).sum()));
    groups
}

impl Projection {
    /// The projection that starts with the `MatMul` at `position`. `adds` has the position of an `Add` that reads each
    /// value.
    fn find(
        graph: &Graph,
        uses: &UseCounts,
        nodes: &[Node],
        position: usize,
        adds: &FxHashMap<ValueId, usize>,
    ) -> Option<Self> {
        let ([x, weight], product) = (inputs_of(&nodes[position])?, nodes[position].output()?);
        let matrix = graph.values[weight].constant.as_ref().filter(|_| uses.count(weight) == 1)?;
        if matrix.rank() != 2 || matrix.is_empty() || !matrix.dtype().is_float() {
            return None;
        }
        let is_bias = |id: &ValueId| {
            let constant = graph.values[*id].constant.as_ref();
            constant.is_some_and(|bias| bias.dtype() == matrix.dtype() && bias.shape() == &matrix.shape()[1..])
        };
        let biased = adds.get(&product).filter(|_| uses.count(product) == 1).and_then(|&at| {
            let bias = inputs_of::<2>(&nodes[at])?.into_iter().find(is_bias)?;
            Some(Self { x, weight, bias: Some(bias), output: nodes[at].output()?, positions: vec![position, at] })
        });
        biased.or(Some(Self { x, weight, bias: None, output: product, positions: vec![position] }))
    }
}

/// The nodes that compute the outputs of a group. They take the `name` of its first node, for errors and traces.
fn join(graph: &mut Graph, uses: &mut UseCounts, group: &[Projection], name: &str) -> Result<Vec<Node>> {
    let constant = |id: ValueId| graph.values[id].constant.clone();
    let matrices: Vec<Tensor> = group.iter().filter_map(|projection| constant(projection.weight)).collect();
    let (dtype, widths) = (matrices[0].dtype(), Vec::from_iter(matrices.iter().map(|matrix| matrix.shape()[1])));
    let mut steps = vec![("MatMul", Tensor::concat(&matrices, 1)?)];
    if group.iter().any(|projection| projection.bias.is_some()) {
        // Adding -0.0 changes no value, not even the sign of a zero.
        let bias = |(projection, &width): (&Projection, _)| {
            projection.bias.and_then(constant).map_or_else(|| Tensor::full([width], -0.0, dtype, &graph.device), Ok)
        };
        steps.push(("Add", Tensor::concat(&group.iter().zip(&widths).map(bias).collect::<Result<Vec<_>>>()?, 0)?));
    }

    let (mut nodes, mut value) = (Vec::new(), group[0].x);
    for (op_type, tensor) in steps {
        let [operand, result] = [(); 2].map(|()| uses.add_value(graph));
        graph.set_constant(operand, &tensor)?;
        graph.values[result].name = graph.values[group[0].output].name.clone();
        graph.values[result].inferred_dtype = graph.values[group[0].output].inferred_dtype;
        let (inputs, outputs) = (vec![Some(value), Some(operand)], vec![Some(result)]);
        nodes.push(Node::parse(&graph.registry, (DEFAULT_DOMAIN, op_type), Attributes::default(), inputs, outputs)?);
        value = result;
    }
    let split = Action::Operator(Operator::many(move |call| call.input(0)?.split(-1, &widths)));
    nodes.push(Node::new("Split", split, vec![Some(value)], group.iter().map(|it| Some(it.output)).collect()));
    for node in &mut nodes {
        node.name = name.to_owned();
        node.visit_uses(&mut |id| uses.acquire(id));
    }
    Ok(nodes)
}
