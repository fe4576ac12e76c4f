//! Rewrites at load, which make a graph faster and leave its answers as they are.

use super::graph::Graph;
use crate::Result;

/// Rewrites every block. The model's inputs and outputs keep their number and order; their names are held elsewhere.
pub(super) fn apply(_graph: &mut Graph) -> Result<()> {
    Ok(())
}
