//! Runs a `Reshape`, a `Transpose` and a `Reshape` that together swap the last two axes as one view.

use super::{Frame, Outcome, require};
use crate::Result;
use crate::onnx::graph::ValueId;

const NOT_A_SWAP: &str = "its reshapes and transpose do more than swap the last two axes";

/// `shapes` are the second inputs of the two `Reshape` nodes.
pub(in crate::onnx) fn swap_last_axes(frame: &Frame, x: ValueId, shapes: [ValueId; 2]) -> Result<Outcome> {
    let (x, first, last) = (frame.get(x)?, frame.integers(shapes[0])?, frame.integers(shapes[1])?);
    let sizes: Vec<i64> = x.shape().iter().map(|&size| size as i64).collect();
    let [ref batch @ .., rows, columns] = sizes[..] else { return Ok(Outcome::Declined(NOT_A_SWAP)) };
    let merges_batch = [-1, batch.iter().product()].iter().any(|&count| first == [count, rows, columns]);
    require!(merges_batch && last == [batch, &[columns, rows]].concat(), NOT_A_SWAP);
    x.transpose(-2, -1).map(Outcome::Done)
}
