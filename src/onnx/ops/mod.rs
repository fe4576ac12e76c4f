//! The ONNX operators, and the interface through which the runner calls them.
//!
//! Each family of operators has a file, which begins with a table that has one row for each operator. `registry` finds
//! a node's row, and the row's function parses the node's attributes into an [`Operator`], once, at load. In each run
//! the operator gets an [`OpCall`] and computes its outputs with [`Tensor`]'s ops. `fused` has the operators that no
//! file can name, which the rewrites put in the place of several nodes.

mod activation;
mod arguments;
mod arithmetic;
mod arrange;
mod attention;
pub(super) mod conv;
mod create;
mod dtypes;
pub(super) mod fused;
mod grid_sample;
mod index;
mod interpolation;
mod loss;
pub(super) mod microsoft;
mod norm;
mod patches;
mod pool;
pub(super) mod product;
pub(super) mod quantize;
mod random;
mod recurrent;
mod reduce;
mod regions;
pub(super) mod registry;
mod resize;
mod select;
pub(super) mod sequence;
mod signal;
mod state_space;
mod tables;
mod views;
mod window;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{ensure, error};
use crate::{Device, Result, Tensor};
pub(super) use arguments::axis_among;
pub(super) use dtypes::NodeDtypes;
use dtypes::{ALL_SAME, BOOL, DtypeRule, INDICES, SAME, WITH_INDICES};
use registry::Schema;

/// The operators of the default domain.
const FAMILIES: &[&[Schema]] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    arrange::OPERATORS,
    attention::OPERATORS,
    conv::OPERATORS,
    create::OPERATORS,
    grid_sample::OPERATORS,
    index::OPERATORS,
    loss::OPERATORS,
    norm::OPERATORS,
    patches::OPERATORS,
    pool::OPERATORS,
    product::OPERATORS,
    quantize::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    regions::OPERATORS,
    resize::OPERATORS,
    select::OPERATORS,
    signal::OPERATORS,
    state_space::OPERATORS,
    views::OPERATORS,
];

/// The qualified names of the operators that have no [`Schema`], because the loader or the runner does them itself.
pub(super) fn names_without_schema() -> impl Iterator<Item = &'static str> {
    ["Constant", "If", "Loop", "Scan", "SequenceMap"]
        .into_iter()
        .chain(sequence::OPERATORS.iter().map(|row| row.0))
        .chain(microsoft::OPERATORS.iter().map(|row| row.0))
}

/// The upper bound on the inputs of a variadic operator.
const ANY: usize = usize::MAX;

/// What one node computes, with its attributes already parsed. A model shares it between devices, so any tensor that
/// it holds is on the host.
#[derive(Clone)]
pub(super) struct Operator {
    compute: Arc<Compute>,
    /// A tighter bound than that of the operator's row, for an opset at which the later inputs do not exist yet.
    max_inputs: usize,
    /// The registry copies this from the operator's row.
    pub output_dtype: DtypeRule,
    /// The inputs that the operator reads as numbers on the host, such as shapes, axes and pads. They arrive on a CPU
    /// device, which need not be the call's device.
    pub host_inputs: &'static [usize],
    /// The inputs of which the operator uses only the shape and dtype. They arrive on any device, and their elements
    /// may not be computed yet.
    pub shape_inputs: &'static [usize],
    /// Whether small inputs can give a large output, as with `Expand`. The runner keeps such a node off the host.
    pub grows: bool,
    /// Whether the same inputs can give different outputs in each run. Such a node is never folded into a constant.
    pub is_random: bool,
    /// The operator's name and attributes. Two operators with the same key compute the same function. It is `None` for
    /// those that are random, and for those that a rewrite made.
    pub key: Option<Arc<str>>,
}

type Compute = dyn Fn(&OpCall) -> Result<Vec<Tensor>> + Send + Sync;

/// The flag by which the user can cancel a run, if they gave one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cancel<'a>(pub Option<&'a AtomicBool>);

impl Cancel<'_> {
    pub fn check(self) -> Result<()> {
        ensure!(!self.0.is_some_and(|flag| flag.load(Ordering::Relaxed)), Cancelled, "the run was cancelled");
        Ok(())
    }
}

/// The arguments of one call of an [`Operator`].
pub(super) struct OpCall<'a> {
    /// The inputs, which are on `device` except for the host and shape inputs. `None` is an omitted optional input.
    pub inputs: &'a [Option<Tensor>],
    /// For each input, its copy on a CPU device if it already has one, as small constants and the results of shape
    /// arithmetic do. Reading that copy never waits for the device.
    pub known: &'a [Option<Tensor>],
    /// How many outputs the node has. The operator may return more, and the extra ones are dropped.
    pub outputs: usize,
    /// The device to compute on. For shape arithmetic it is `host`.
    pub device: &'a Device,
    /// The device for an output that is made from numbers on the host, such as that of `Shape`.
    pub host: &'a Device,
    /// An operator that makes many launches checks this between them.
    pub cancel: Cancel<'a>,
}

impl Operator {
    /// An operator with one output.
    pub fn new(compute: impl Fn(&OpCall) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self::many(move |call| Ok(vec![compute(call)?]))
    }

    /// An operator with several outputs.
    pub fn many(compute: impl Fn(&OpCall) -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Self {
        Self {
            compute: Arc::new(compute),
            max_inputs: ANY,
            output_dtype: |_, _| None,
            host_inputs: &[],
            shape_inputs: &[],
            grows: false,
            is_random: false,
            key: None,
        }
    }

    pub fn host_inputs(self, host_inputs: &'static [usize]) -> Self {
        Self { host_inputs, ..self }
    }

    pub fn shape_inputs(self, shape_inputs: &'static [usize]) -> Self {
        Self { shape_inputs, ..self }
    }

    /// States that the first output has the first input's dtype, for an operator that has no row to say so.
    pub fn keeps_dtype(self) -> Self {
        Self { output_dtype: SAME, ..self }
    }

    pub fn grows(self) -> Self {
        Self { grows: true, ..self }
    }

    fn at_most_inputs(self, max_inputs: usize) -> Self {
        Self { max_inputs, ..self }
    }

    /// Returns exactly `call.outputs` tensors, each on the call's device or on the host. An error does not name the
    /// node, which the caller adds.
    pub fn run(&self, call: &OpCall) -> Result<Vec<Tensor>> {
        let mut outputs = (self.compute)(call)?;
        ensure!(outputs.len() >= call.outputs, Format, "it has {} outputs, not {}", outputs.len(), call.outputs);
        outputs.truncate(call.outputs);
        Ok(outputs)
    }
}

impl OpCall<'_> {
    pub fn optional(&self, index: usize) -> Option<&Tensor> {
        self.inputs.get(index)?.as_ref()
    }

    pub fn input(&self, index: usize) -> Result<&Tensor> {
        self.optional(index).ok_or_else(|| error!(Format, "input {index} is required, and missing"))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_exactly_the_operators_that_run() {
        let page = include_str!("../../../docs/onnx.md");
        let table = page.lines().skip_while(|line| !line.starts_with("| Family | Operators |")).skip(2);
        let cells = table.map_while(|row| row.split('|').nth(2));
        let mut listed: Vec<&str> =
            cells.flat_map(|cell| cell.split(',')).map(|name| name.trim_matches([' ', '`'])).collect();
        let rows = super::FAMILIES.iter().copied().flatten();
        let mut built: Vec<&str> = rows.map(|schema| schema.0).chain(super::names_without_schema()).collect();
        listed.sort_unstable();
        built.sort_unstable();
        assert_eq!(listed, built);
    }
}
