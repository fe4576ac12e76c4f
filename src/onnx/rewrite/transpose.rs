//! Matches `Reshape`, `Transpose`, `Reshape` through rank 3, which is how PyTorch's exporter swaps the last two axes of
//! attention's keys. The swap itself is a view, whereas the first `Reshape` may have to copy.

use super::fusion::Fusion;
use super::pattern::{Match, inputs_of};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::fused::swap_last_axes;

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let [swapped, last_shape] = found.inputs(root, "Reshape")?;
    let swap = found.node(swapped, "Transpose")?;
    swap.attributes.ints("perm").ok()?.filter(|&perm| perm == [0, 2, 1])?;
    let [merged] = inputs_of(swap)?;
    let [x, first_shape] = found.inputs(merged, "Reshape")?;
    let shapes = [first_shape, last_shape];
    Some(Fusion::new(x, shapes.map(Some), move |frame| swap_last_axes(frame, x, shapes)))
}
