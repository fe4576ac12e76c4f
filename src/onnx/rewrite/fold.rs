//! Constant folding. One pass over the nodes removes those that do nothing or repeat an earlier one, and computes at
//! load those whose inputs are all constants.
//!
//! Folding is optional, so it has budgets: a node stays in the graph if folding it would take too much memory or time,
//! or would make the constants much larger. The budgets were chosen by reasoning, and not measured.

use super::no_ops::{NoOps, as_plain_cast};
use super::repeats::Repeats;
use super::use_counts::{SMALL_BYTES, UseCounts, bytes};
use crate::onnx::graph::{Action, Block, Graph, Node, ValueId};
use crate::onnx::host::host;
use crate::onnx::ops::{OpCall, Operator};
use crate::{Device, Result, Tensor};

/// The memory limit of the device that folds nodes with small inputs, since their outputs need not be small.
const SCRATCH_BYTES: u64 = 16 * SMALL_BYTES as u64;

/// The budget of work, in bytes read and written: a fixed amount, and an amount for each byte of the weights. Once it
/// is spent, the remaining nodes are left for the runs.
const FREE_WORK: u64 = 64 << 20;
const WORK_PER_WEIGHT_BYTE: u64 = 16;
/// The fixed cost of a launch, in the same unit.
const WORK_PER_LAUNCH: u64 = 256;
/// A node's work is counted only after it has run, and the work of an `Einsum` grows quickly with its number of inputs.
const MAX_EINSUM_INPUTS: usize = 4;

/// The operators that are folded even on large constants. Each gives a view, defers its work, or gives no more than it
/// takes, so the size of its result is known before it costs anything. `Transpose` is left out, because in a run it is
/// a free view, and as a constant it would be a second copy of the weight.
const ON_WEIGHTS: &[&str] = &[
    "Add",
    "Cast",
    "Concat",
    "Div",
    "Flatten",
    "Mul",
    "Neg",
    "ReduceL2",
    "ReduceSum",
    "Reshape",
    "Slice",
    "Split",
    "Sqrt",
    "Squeeze",
    "Sub",
    "Unsqueeze",
];

/// The operators with [`Operator::grows`] that are folded. They allocate only on the device, where the scratch limit
/// bounds them. The others may also build tables in host memory, which no limit bounds.
const BOUNDED_GROWTH: &[&str] = &["ConstantOfShape", "Expand", "Tile"];

pub(super) fn apply(graph: &mut Graph, uses: &mut UseCounts, main: &mut Block) -> Result<()> {
    Folder {
        sources: (0..graph.values.len()).collect(),
        no_ops: NoOps::default(),
        scratch: Device::builder().threads(1).memory_limit(SCRATCH_BYTES).open("cpu")?,
        allowance: 4 * SMALL_BYTES + uses.weight_bytes / 32,
        work_left: FREE_WORK + WORK_PER_WEIGHT_BYTE * uses.weight_bytes as u64,
        graph,
        uses,
    }
    .fold_block(main)
}

struct Folder<'a> {
    graph: &'a mut Graph,
    uses: &'a mut UseCounts,
    /// For each value, the earlier value that replaces it, or else the value itself.
    sources: Vec<ValueId>,
    no_ops: NoOps,
    scratch: Device,
    /// How many more bytes folding may add to the constants.
    allowance: usize,
    work_left: u64,
}

impl Folder<'_> {
    fn fold_block(&mut self, block: &mut Block) -> Result<()> {
        let mut repeats = Repeats::default();
        for mut node in std::mem::take(&mut block.nodes) {
            node.inputs.iter_mut().flatten().for_each(|id| *id = self.sources[*id]);
            node.blocks_mut().iter_mut().try_for_each(|inner| self.fold_block(inner))?;
            if let Some(cast) = as_plain_cast(self.graph, &node)? {
                cast.visit_uses(&mut |id| self.uses.acquire(id));
                self.uses.release_node(self.graph, &std::mem::replace(&mut node, cast));
            }
            if let Some([source, copy]) = self.as_no_op(&node).or_else(|| repeats.find(self.graph, self.uses, &node)) {
                self.sources[copy] = source;
                self.uses.transfer(copy, source);
            } else if !self.fold_within_budget(&node)? {
                self.no_ops.note(self.graph, &node);
                block.nodes.push(node);
                continue;
            }
            self.uses.release_node(self.graph, &node);
        }
        block.outputs.iter_mut().for_each(|id| *id = self.sources[*id]);
        Ok(())
    }

    /// If the node only passes a value on, returns that value and the node's output. Any other output, such as a
    /// `Dropout`'s mask, must be unused.
    fn as_no_op(&self, node: &Node) -> Option<[ValueId; 2]> {
        let (&copy, others) = node.outputs.split_first()?;
        let source = self.no_ops.source(self.graph, node)?;
        others.iter().flatten().all(|&id| self.uses.count(id) == 0).then_some([source, copy?])
    }

    fn fold_within_budget(&mut self, node: &Node) -> Result<bool> {
        let Action::Operator(operator) = &node.action else { return Ok(false) };
        let constant =
            |id: &Option<ValueId>| id.map_or(Some(None), |id| self.graph.values[id].constant.clone().map(Some));
        let Some(inputs) = node.inputs.iter().map(constant).collect::<Option<Vec<_>>>() else { return Ok(false) };
        let size = size_read(operator, &inputs);
        let device = self.device_for(node, operator, size).filter(|_| (size as u64) < self.work_left);
        let Some(device) = device.cloned() else { return Ok(false) };

        let launches = self.scratch.stats().launches;
        let is_folded =
            evaluate(node, operator, inputs, &device).map_or(Ok(false), |outputs| self.fold(node, outputs))?;
        let stats = self.scratch.stats();
        let mut work = size as u64 + WORK_PER_LAUNCH * (stats.launches - launches);
        // The pool's size shows how much the node wrote, which may be far more than its result.
        if stats.bytes_reserved > SMALL_BYTES as u64 {
            work += stats.bytes_reserved;
            self.scratch.trim_memory();
        }
        self.work_left = self.work_left.saturating_sub(work);
        Ok(is_folded)
    }

    /// Makes the node's outputs constants, and returns true, unless they take too much memory or cannot be computed.
    fn fold(&mut self, node: &Node, outputs: Vec<Tensor>) -> Result<bool> {
        let used = |(id, tensor): (&Option<ValueId>, Tensor)| Some((id.filter(|&id| self.uses.count(id) > 0)?, tensor));
        let outputs: Vec<(ValueId, Tensor)> = node.outputs.iter().zip(outputs).filter_map(used).collect();

        let last_uses = node.inputs.iter().flatten().filter(|&&id| self.uses.count(id) == 1);
        let freed: usize = last_uses.filter_map(|&id| self.graph.values[id].constant.as_ref()).map(bytes).sum();
        let added = outputs.iter().map(|(_, tensor)| bytes(tensor)).fold(0, usize::saturating_add);
        let growth = added.saturating_sub(freed);
        if growth > SMALL_BYTES.min(self.allowance) || !self.uses.has_room_for(added) {
            return Ok(false);
        }
        // Deferred ops and index checks can still fail here, when the outputs are evaluated.
        let settle = |(_, tensor): &(ValueId, Tensor)| tensor.to_device(&self.graph.device)?.eval();
        let Ok(settled) = outputs.iter().map(settle).collect::<Result<Vec<Tensor>>>() else { return Ok(false) };
        self.allowance -= growth;
        outputs.iter().zip(&settled).try_for_each(|((id, _), tensor)| self.graph.set_constant(*id, tensor))?;
        Ok(true)
    }

    /// The device on which to fold a node whose inputs take `size` bytes, or `None` if its memory or time could not be
    /// bounded.
    fn device_for(&self, node: &Node, operator: &Operator, size: usize) -> Option<&Device> {
        let op_type = node.op_type.as_str();
        if operator.is_random || op_type == "Einsum" && node.inputs.len() > MAX_EINSUM_INPUTS {
            None
        } else if size <= SMALL_BYTES {
            (!operator.grows || BOUNDED_GROWTH.contains(&op_type)).then_some(&self.scratch)
        } else {
            (ON_WEIGHTS.contains(&op_type) && self.uses.has_room_for(size)).then_some(&self.graph.device)
        }
    }
}

/// The size in bytes of the inputs whose elements the operator reads. An empty axis counts as 1, since the other axes
/// still decide the size of results and of tables.
fn size_read(operator: &Operator, inputs: &[Option<Tensor>]) -> usize {
    let read = inputs.iter().enumerate().filter(|(index, _)| !operator.shape_inputs.contains(index));
    let size = |x: &Tensor| x.shape().iter().map(|&size| size.max(1)).fold(x.dtype().size(), usize::saturating_mul);
    read.filter_map(|(_, input)| input.as_ref()).map(size).fold(0, usize::saturating_add)
}

/// Runs the node, or returns `None` if it fails. Such a node stays in the graph, and a run reports the error if it gets
/// there. It may be in a branch that is never taken.
fn evaluate(node: &Node, operator: &Operator, mut inputs: Vec<Option<Tensor>>, device: &Device) -> Option<Vec<Tensor>> {
    for (index, input) in inputs.iter_mut().enumerate() {
        if let Some(input) = input.as_mut().filter(|_| !operator.shape_inputs.contains(&index)) {
            *input = input.to_device(device).ok()?;
        }
    }
    let (outputs, host, cancel) = (node.outputs.len(), host().ok()?, Default::default());
    operator.run(&OpCall { inputs: &inputs, known: &inputs, outputs, device, host, cancel }).ok()
}
