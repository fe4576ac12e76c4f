//! Finds the nodes that only pass a value on. They are removed before any pattern is matched, so none can hide one.

use rustc_hash::FxHashMap;

use crate::layout::MAX_RANK;
use crate::onnx::graph::{Graph, Node, ValueId};
use crate::{DType, Result};

/// How a value was computed, for the cases in which a later node can undo that or be made redundant by it.
enum Origin {
    /// A lossless cast of this value.
    ExactCast(ValueId),
    /// The whole shape of this value.
    Shape(ValueId),
    /// A transpose of this value by this permutation.
    Transpose(ValueId, Vec<i64>),
}

#[derive(Default)]
pub(super) struct NoOps(FxHashMap<ValueId, Origin>);

impl NoOps {
    /// Records the origin of the output of a node that stays in the graph. Because the node stays, its input is still
    /// defined when [`Self::source`] returns it.
    pub fn note(&mut self, graph: &Graph, node: &Node) {
        let (&[Some(x)], &[Some(output)]) = (&node.inputs[..], &node.outputs[..]) else { return };
        let dtypes = graph.values[x].inferred_dtype.zip(graph.values[output].inferred_dtype);
        let origin = match node.op_type.as_str() {
            "Cast" if dtypes.is_some_and(|(from, to)| is_exact_cast(from, to)) => Some(Origin::ExactCast(x)),
            "Shape" if is_whole_shape(node) => Some(Origin::Shape(x)),
            "Transpose" => axis_order(node).map(|order| Origin::Transpose(x, order.to_vec())),
            _ => None,
        };
        self.0.extend(origin.map(|origin| (output, origin)));
    }

    /// The earlier value that the node's first output always equals, in dtype, in shape and in every element, if there
    /// is one.
    pub fn source(&self, graph: &Graph, node: &Node) -> Option<ValueId> {
        let dtype = |id: ValueId| graph.values[id].inferred_dtype;
        let (x, output) = (node.input(0)?, (*node.outputs.first()?)?);
        // The elements of an input that is a short constant.
        let list = |index: usize| -> Option<Vec<f64>> {
            let constant =
                graph.values[node.input(index)?].constant.as_ref().filter(|list| list.len() <= 2 * MAX_RANK)?;
            Some(constant.to_scalars().ok()?.map(|number| number.to_f64()).collect())
        };
        let is_all = |index: usize, number: f64| {
            list(index).is_some_and(|list| list.iter().all(|item| item.to_bits() == number.to_bits()))
        };
        // Broadcasting with a constant of rank 1 or more could change the shape.
        let is_scalar = |index: usize, number: f64| {
            let constant = node.input(index).and_then(|id| graph.values[id].constant.as_ref());
            constant.is_some_and(|constant| constant.rank() == 0) && is_all(index, number)
        };
        let has_one_dtype =
            || dtype(x).is_some_and(|first| first != DType::Bool && node.input(1).and_then(dtype) == Some(first));
        let is_own_shape =
            || matches!(node.input(1).and_then(|id| self.0.get(&id)), Some(&Origin::Shape(of)) if of == x);

        let passes_x = match (node.op_type.as_str(), self.0.get(&x)) {
            ("Cast", Some(&Origin::ExactCast(original))) if dtype(original) == dtype(output) => return Some(original),
            ("Transpose", Some(Origin::Transpose(original, first))) if undoes(axis_order(node)?, first) => {
                return Some(*original);
            }
            ("Mul", _) if has_one_dtype() && is_scalar(0, 1.0) => return node.input(1),
            ("Identity", _) => true,
            ("Cast", _) => dtype(x).is_some() && dtype(x) == dtype(output),
            ("Dropout", _) => node.input(2).is_none() || is_scalar(2, 0.0),
            ("Concat" | "Max" | "Mean" | "Min" | "Sum", _) => node.inputs.len() == 1,
            ("Div" | "Mul" | "Pow", _) => has_one_dtype() && is_scalar(1, 1.0),
            // Adding 0 is not among these, since it turns -0 into 0.
            ("Sub", _) => has_one_dtype() && is_scalar(1, 0.0),
            ("Expand", _) => is_own_shape() || list(1).is_some_and(|shape| shape.is_empty()),
            ("Reshape", _) => is_own_shape(),
            ("Pad", _) => is_all(1, 0.0),
            ("Slice", _) => {
                let reaches_the_end = list(2).is_some_and(|ends| ends.iter().all(|&end| end >= f64::from(i32::MAX)));
                is_all(1, 0.0) && reaches_the_end && (node.input(4).is_none() || is_all(4, 1.0))
            }
            ("Tile", _) => is_all(1, 1.0),
            ("Transpose", _) => axis_order(node)?.iter().zip(0..).all(|(&axis, position)| axis == position),
            _ => false,
        };
        passes_x.then_some(x)
    }
}

/// Turns a `CastLike` whose target dtype is known into a `Cast`, which can be folded and which patterns match.
pub(super) fn as_plain_cast(graph: &Graph, node: &Node) -> Result<Option<Node>> {
    let ("CastLike", &[Some(x), Some(like)], Some(output)) = (&*node.op_type, &node.inputs[..], node.output()) else {
        return Ok(None);
    };
    let cast = graph.values[like].inferred_dtype.map(|dtype| Node::cast(&graph.registry, x, dtype, output));
    Ok(cast.transpose()?.map(|cast| Node { name: node.name.clone(), ..cast }))
}

fn is_exact_cast(from: DType, to: DType) -> bool {
    use DType::{BF16, Bool, F16, F32, F64, I8, I32, I64, U8};
    matches!((from, to), (Bool, _) | (F16 | BF16, F32 | F64) | (F32, F64) | (I8 | U8, I32 | I64) | (I32, I64))
}

fn is_whole_shape(node: &Node) -> bool {
    matches!((node.attributes.int("start"), node.attributes.int("end")), (Ok(None | Some(0)), Ok(None)))
}

fn axis_order(transpose: &Node) -> Option<&[i64]> {
    transpose.attributes.ints("perm").ok()?.filter(|order| order.len() <= MAX_RANK)
}

/// Whether transposing by `first` and then by `second` puts every axis back.
fn undoes(second: &[i64], first: &[i64]) -> bool {
    let original = |axis: i64| first.get(usize::try_from(axis).ok()?).copied();
    first.len() == second.len() && second.iter().zip(0..).all(|(&axis, position)| original(axis) == Some(position))
}
