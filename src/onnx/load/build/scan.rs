//! Builds `Scan` and `SequenceMap` as a `Loop`, whose body first takes this iteration's part of each input.

use super::Builder;
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::onnx::graph::{Action, Block, Node, Value, ValueId};
use crate::onnx::ops::sequence::SequenceOp;
use crate::onnx::ops::{OpCall, Operator, axis_among};
use crate::{Result, Tensor};

/// How a `Scan` goes through one of its inputs, or stacks one of its outputs.
#[derive(Clone, Copy, Default)]
struct Course {
    axis: i64,
    is_reversed: bool,
}

impl Course {
    /// Reads the courses of `count` tensors from a list of axes and a list of directions.
    fn parse_all(attributes: &Attributes, names: [&str; 2], count: usize) -> Result<Vec<Self>> {
        let [axes, directions] = names.map(|name| {
            let list = attributes.ints(name)?.map_or(vec![0; count], <[i64]>::to_vec);
            ensure!(list.len() == count, Format, "`{name}` is {list:?}, and must have {count} numbers");
            Ok(list)
        });
        Ok(axes?
            .into_iter()
            .zip(directions?)
            .map(|(axis, direction)| Self { axis, is_reversed: direction != 0 })
            .collect())
    }

    /// A view of `x` whose first axis goes through the iterations in order.
    fn to_iterations(self, x: &Tensor) -> Result<Tensor> {
        let mut order = Vec::from_iter(0..x.rank() as isize);
        order[..=axis_among(x.rank(), self.axis)?].rotate_right(1);
        if self.is_reversed { x.permute(order)?.flip(0) } else { x.permute(order) }
    }

    /// The inverse of [`Self::to_iterations`].
    fn to_result(self, x: &Tensor) -> Result<Tensor> {
        let mut order = Vec::from_iter(0..x.rank() as isize);
        order[..=axis_among(x.rank(), self.axis)?].rotate_left(1);
        if self.is_reversed { x.flip(0)?.permute(order) } else { x.permute(order) }
    }
}

/// A part of a `Scan` that gives a view of its first input.
fn view_node(view: Operator, inputs: &[ValueId], output: ValueId) -> Node {
    let action = Action::Operator(view.keeps_dtype());
    Node::new("Scan", action, inputs.iter().copied().map(Some).collect(), vec![Some(output)])
}

fn sequence_node(op: SequenceOp, inputs: &[ValueId], output: ValueId) -> Node {
    Node::new("SequenceMap", Action::Sequence(op), inputs.iter().copied().map(Some).collect(), vec![Some(output)])
}

/// The size of the first axis, which all of the inputs must share.
fn count_iterations(call: &OpCall) -> Result<Tensor> {
    let counts = Vec::from_iter(call.inputs.iter().flatten().map(|input| input.shape()[0] as i64));
    ensure!(counts.iter().all(|&count| count == counts[0]), Shape, "the scanned axes have the sizes {counts:?}");
    Tensor::from_slice(&counts[..1], [], call.host)
}

fn expect_body(body: &Block, inputs: usize, least_outputs: usize) -> Result<()> {
    let (takes, gives) = (body.inputs.len(), body.outputs.len());
    ensure!(
        takes == inputs && gives >= least_outputs,
        Format,
        "its body must have {inputs} inputs and {least_outputs} outputs, not {takes} and {gives}"
    );
    Ok(())
}

fn all_given(inputs: &[Option<ValueId>]) -> Result<Vec<ValueId>> {
    inputs.iter().copied().collect::<Option<_>>().ok_or_else(|| error!(Format, "one of its inputs is omitted"))
}

impl Builder<'_> {
    fn new_value(&mut self) -> ValueId {
        self.graph.add_value(Value::default())
    }

    pub(super) fn scan(
        &mut self,
        body: Block,
        attributes: &Attributes,
        [inputs, outputs]: [&[Option<ValueId>]; 2],
        opset: u32,
    ) -> Result<Vec<Node>> {
        // At opset 8 the first input is the lengths of a batch of sequences, and every other has a batch axis.
        let is_batched = opset < 9;
        ensure!(
            !is_batched || inputs.first() == Some(&None),
            Unsupported,
            "the `sequence_lens` of opset 8 is not implemented; convert the model with `onnx.version_converter`"
        );
        let inputs = all_given(&inputs[usize::from(is_batched)..])?;
        let scanned = attributes.required("num_scan_inputs", Attributes::int)?;
        ensure!(
            (1..=inputs.len() as i64).contains(&scanned),
            Format,
            "it cannot scan {scanned} of {} inputs",
            inputs.len()
        );
        let states = inputs.len() - scanned as usize;
        expect_body(&body, inputs.len(), states.max(outputs.len()))?;
        let directions = if is_batched { "directions" } else { "scan_input_directions" };
        let reads = Course::parse_all(attributes, ["scan_input_axes", directions], inputs.len() - states)?;
        let writes =
            Course::parse_all(attributes, ["scan_output_axes", "scan_output_directions"], body.outputs.len() - states)?;
        attributes.expect_all_taken()?;
        if !is_batched {
            return Ok(self.scan_as_loop(body, &inputs, outputs, [&reads, &writes]));
        }
        let own_inputs = Vec::from_iter(inputs.iter().map(|_| self.new_value()));
        let own_outputs = Vec::from_iter(outputs.iter().map(|_| Some(self.new_value())));
        let nodes = self.scan_as_loop(body, &own_inputs, &own_outputs, [&reads, &writes]);
        let one_entry = Block { inputs: own_inputs, outputs: own_outputs.into_iter().flatten().collect(), nodes };
        let along_batch = [inputs.len(), outputs.len()].map(|count| vec![Course::default(); count]);
        Ok(self.scan_as_loop(one_entry, &inputs, outputs, [&along_batch[0], &along_batch[1]]))
    }

    /// The last inputs are scanned, one for each of `reads`, and those before them are the states.
    fn scan_as_loop(
        &mut self,
        mut body: Block,
        inputs: &[ValueId],
        outputs: &[Option<ValueId>],
        [reads, writes]: [&[Course]; 2],
    ) -> Vec<Node> {
        let (states, scanned) = inputs.split_at(inputs.len() - reads.len());
        let [count, iteration] = [(); 2].map(|()| self.new_value());
        let (mut nodes, mut ordered, mut parts) = (Vec::new(), Vec::new(), Vec::new());
        for ((&whole, &course), part) in scanned.iter().zip(reads).zip(body.inputs.split_off(states.len())) {
            let in_order = self.new_value();
            nodes.push(view_node(Operator::new(move |call| course.to_iterations(call.input(0)?)), &[whole], in_order));
            let take = Operator::new(|call| {
                call.input(0)?.narrow(0, call.input(1)?.to_scalar::<i64>()? as usize, 1)?.squeeze(0)
            });
            parts.push(view_node(take.host_inputs(&[1]), &[in_order, iteration], part));
            ordered.push(Some(in_order));
        }
        body.nodes.splice(..0, parts);
        nodes.push(Node::new("Scan", Action::Operator(Operator::new(count_iterations)), ordered, vec![Some(count)]));

        let (mut stacked, mut arranged) = (outputs.to_vec(), Vec::new());
        for (output, &course) in stacked.iter_mut().skip(states.len()).zip(writes) {
            if let Some(output) = output {
                let result = std::mem::replace(output, self.new_value());
                arranged.push(view_node(
                    Operator::new(move |call| course.to_result(call.input(0)?)),
                    &[*output],
                    result,
                ));
            }
        }
        nodes.push(self.counted_loop("Scan", body, [count, iteration], states, stacked));
        nodes.extend(arranged);
        nodes
    }

    /// The loop carries one sequence for each output, and appends to it in each iteration.
    pub(super) fn sequence_map(
        &mut self,
        mut body: Block,
        [inputs, outputs]: [&[Option<ValueId>]; 2],
    ) -> Result<Vec<Node>> {
        let inputs = all_given(inputs)?;
        expect_body(&body, inputs.len().max(1), outputs.len())?;
        let [count, iteration, empty] = [(); 3].map(|()| self.new_value());
        let part = |(&whole, part)| sequence_node(SequenceOp::AtOrWhole, &[whole, iteration], part);
        body.nodes.splice(..0, inputs.iter().zip(std::mem::take(&mut body.inputs)).map(part));
        for output in &mut body.outputs {
            let [before, after] = [(); 2].map(|()| self.new_value());
            body.inputs.push(before);
            body.nodes.push(sequence_node(SequenceOp::Insert, &[before, std::mem::replace(output, after)], after));
        }
        let carried = vec![empty; body.outputs.len()];
        Ok(vec![
            sequence_node(SequenceOp::Length, &inputs, count),
            sequence_node(SequenceOp::Construct, &[], empty),
            self.counted_loop("SequenceMap", body, [count, iteration], &carried, outputs.to_vec()),
        ])
    }

    /// A `Loop` of `count` iterations, for a body that has only the carried values as inputs, and gives no condition.
    fn counted_loop(
        &mut self,
        op_type: &str,
        mut body: Block,
        [count, iteration]: [ValueId; 2],
        carried: &[ValueId],
        outputs: Vec<Option<ValueId>>,
    ) -> Node {
        let condition = self.new_value();
        body.inputs.splice(..0, [iteration, condition]);
        body.outputs.insert(0, condition);
        self.declare_scans(&body, &outputs);
        let mut inputs = vec![Some(count)];
        if !carried.is_empty() {
            inputs.extend([None].into_iter().chain(carried.iter().copied().map(Some)));
        }
        Node::new(op_type, Action::Loop(body), inputs, outputs)
    }
}
