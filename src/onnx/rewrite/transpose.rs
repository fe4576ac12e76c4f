//! Recognises a swap of the last two axes that goes through rank 3, as PyTorch writes it for attention's keys.
//!
//! The swap is a view, where the first reshape would copy a batch of several.

use super::fusion::{Fusion, Outcome, require};
use super::pattern::{Match, inputs_of};
use crate::onnx::graph::ValueId;

const NOT_A_SWAP: &str = "its reshapes and transpose do more than swap the last two axes";

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let [swapped, last_shape] = found.inputs(root, "Reshape")?;
    let swap = found.node(swapped, "Transpose")?;
    swap.attributes.ints("perm").ok()?.filter(|&perm| perm == [0, 2, 1])?;
    let [merged] = inputs_of(swap)?;
    let [x, first_shape] = found.inputs(merged, "Reshape")?;
    Some(Fusion::new(x, [Some(first_shape), Some(last_shape)], move |frame| {
        let x = frame.get(x)?;
        let sizes: Vec<i64> = x.shape().iter().map(|&size| size as i64).collect();
        let [ref batch @ .., rows, columns] = sizes[..] else { return Ok(Outcome::Declined(NOT_A_SWAP)) };
        let first = frame.integers(first_shape)?;
        let is_swap = [-1, batch.iter().product()].iter().any(|&count| first == [count, rows, columns])
            && frame.integers(last_shape)? == [batch, &[columns, rows]].concat();
        require!(is_swap, NOT_A_SWAP);
        x.transpose(-2, -1).map(Outcome::Done)
    }))
}
