//! Folds a `BatchNormalization` into the `Conv` before it. With `factor = scale / sqrt(variance + eps)` for each output
//! channel, the new weight is `weight * factor`, and the new bias is `(bias - mean) * factor + shift`.

use rustc_hash::FxHashMap;

use super::use_counts::{UseCounts, bytes};
use crate::onnx::graph::{Block, Graph, Node, ValueId};
use crate::{DType, Result, Tensor};

pub(super) fn apply(graph: &mut Graph, uses: &mut UseCounts, block: &mut Block) -> Result<()> {
    // The position of each convolution, by its output.
    let mut convolutions = FxHashMap::default();
    for mut node in std::mem::take(&mut block.nodes) {
        node.blocks_mut().iter_mut().try_for_each(|inner| apply(graph, uses, inner))?;
        if node.op_type == "BatchNormalization"
            && let Some(&position) = node.inputs.first().and_then(|input| convolutions.get(input))
            && let Some(norm) = ConvAndNorm::find(graph, uses, &block.nodes[position], &node)
            && let Some([weight, bias]) = norm.folded()?
        {
            drop(norm);
            let conv: &mut Node = &mut block.nodes[position];
            let replaced = conv.inputs.split_off(1);
            for tensor in [weight, bias] {
                let id = uses.add_value(graph);
                graph.set_constant(id, &tensor)?;
                uses.acquire(id);
                conv.inputs.push(Some(id));
            }
            conv.outputs.clone_from(&node.outputs);
            replaced.into_iter().flatten().for_each(|id| uses.release(graph, id));
            uses.release_node(graph, &node);
            continue;
        }
        if let ("Conv", &[output]) = (node.op_type.as_str(), &node.outputs[..]) {
            convolutions.insert(output, block.nodes.len());
        }
        block.nodes.push(node);
    }
    Ok(())
}

/// The constants of a convolution and of its batch norm.
struct ConvAndNorm {
    weight: Tensor,
    bias: Option<Tensor>,
    /// The scale, the shift, the mean and the variance.
    statistics: [Tensor; 4],
    eps: f32,
}

impl ConvAndNorm {
    fn find(graph: &Graph, uses: &UseCounts, conv: &Node, norm: &Node) -> Option<Self> {
        let constant = |id: Option<ValueId>| graph.values[id?].constant.clone();
        let (&[Some(x), scale, shift, mean, variance], [_]) = (&norm.inputs[..], &norm.outputs[..]) else {
            return None;
        };
        let (weight_id, bias) = match conv.inputs[..] {
            [_, weight] => (weight?, None),
            [_, weight, bias] => (weight?, Some(constant(bias)?)),
            _ => return None,
        };
        let weight = constant(Some(weight_id))?;
        let statistics = [constant(scale)?, constant(shift)?, constant(mean)?, constant(variance)?];
        let is_per_channel = |tensor: &Tensor| tensor.dtype().is_float() && tensor.shape() == &weight.shape()[..1];
        // The scaled weight is rounded again, and in a half type that error would show in the results.
        let fits = matches!(weight.dtype(), DType::F32 | DType::F64)
            && weight.rank() >= 3
            && statistics.iter().chain(&bias).all(is_per_channel)
            && uses.count(x) == 1
            && uses.count(weight_id) == 1
            && uses.has_room_for(bytes(&weight))
            && !norm.attributes.flag_or("training_mode", false).ok()?
            && norm.attributes.flag_or("spatial", true).ok()?;
        let eps = norm.attributes.float_or("epsilon", 1e-5).ok()?;
        fits.then_some(Self { weight, bias, statistics, eps })
    }

    /// The new weight and bias, or `None` if any element is not finite. The convolution could then sum infinities to
    /// NaN, where the original nodes would not.
    fn folded(&self) -> Result<Option<[Tensor; 2]>> {
        let dtype = self.weight.dtype();
        let [scale, shift, mean, variance] = self.statistics.each_ref().map(|tensor| tensor.cast(dtype));
        let factor = scale?.div(variance?.add(self.eps)?.sqrt()?)?.eval()?;
        let centred = match &self.bias {
            Some(bias) => bias.cast(dtype)?.sub(mean?)?,
            None => mean?.neg()?,
        };
        let mut by_filter = vec![1; self.weight.rank()];
        by_filter[0] = factor.len();
        let weight = self.weight.mul(factor.reshape(by_filter)?)?.eval()?;
        let bias = centred.mul(&factor)?.add(shift?)?.eval()?;
        // A sum is finite only if all of its terms are.
        let total = weight.sum(..)?.add(bias.sum(..)?)?;
        let is_finite = total.to_scalars()?.all(|number| number.to_f64().is_finite());
        Ok(is_finite.then_some([weight, bias]))
    }
}
