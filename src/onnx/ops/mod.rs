//! ONNX's operators, one file a family, and the interface that the runner calls them through.

mod activation;
mod arguments;
mod arithmetic;
mod arrange;
mod attention;
pub(super) mod conv;
mod create;
mod grid_sample;
mod index;
mod interpolation;
mod norm;
mod pool;
pub(super) mod product;
pub(super) mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod select;
mod tables;
mod views;
mod window;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::attributes::Attributes;
use crate::error::{ensure, error};
use crate::{Device, ErrorKind, Result, Tensor};

/// One node's work, with its attributes parsed. It serves every device, so it holds no tensor but on the host.
#[derive(Clone)]
pub(super) struct Operator {
    compute: Arc<Compute>,
    /// How many inputs it takes, blank ones included.
    inputs: RangeInclusive<usize>,
    /// The inputs whose elements it reads as numbers: shapes, axes, pads. They arrive on a CPU device, which need
    /// not be the call's.
    pub host_inputs: &'static [usize],
    /// The inputs of which it takes only the shape and dtype. They arrive on any device, perhaps not yet computed.
    pub shape_inputs: &'static [usize],
    /// Whether small inputs can give a large output, as with `Expand`. Such work stays off the host.
    pub grows: bool,
}

type Compute = dyn Fn(&Call) -> Result<Vec<Tensor>> + Send + Sync;

/// The flag that ends a run, if it has one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cancel<'a>(pub Option<&'a AtomicBool>);

impl Cancel<'_> {
    pub fn check(self) -> Result<()> {
        ensure!(!self.0.is_some_and(|flag| flag.load(Ordering::Relaxed)), Cancelled, "the run was cancelled");
        Ok(())
    }
}

/// What an operator is given.
pub(super) struct Call<'a> {
    /// On `device`, but for the host and shape inputs. `None` is an optional input left blank.
    pub inputs: &'a [Option<Tensor>],
    /// For each input, a copy on a CPU device if one is at hand: a small constant, or a result of shape arithmetic.
    pub known: &'a [Option<Tensor>],
    /// How many outputs are wanted. More may be returned.
    pub outputs: usize,
    /// Where to compute. For shape arithmetic it is `host`.
    pub device: &'a Device,
    /// Where to put an output that is made of host numbers, as that of `Shape` is.
    pub host: &'a Device,
    /// For an operator that makes many launches to look at between them.
    pub cancel: Cancel<'a>,
}

impl Operator {
    /// An operator with one output.
    pub fn new(compute: impl Fn(&Call) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self::many(move |call| Ok(vec![compute(call)?]))
    }

    pub fn many(compute: impl Fn(&Call) -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Self {
        Self { compute: Arc::new(compute), inputs: 0..=ANY, host_inputs: &[], shape_inputs: &[], grows: false }
    }

    pub fn host_inputs(self, host_inputs: &'static [usize]) -> Self {
        Self { host_inputs, ..self }
    }

    pub fn shape_inputs(self, shape_inputs: &'static [usize]) -> Self {
        Self { shape_inputs, ..self }
    }

    pub fn grows(self) -> Self {
        Self { grows: true, ..self }
    }

    /// For an opset at which the later inputs do not exist yet.
    fn at_most_inputs(self, most: usize) -> Self {
        Self { inputs: 0..=most, ..self }
    }

    /// Fails unless a node may have this many inputs.
    pub fn expect_inputs(&self, count: usize) -> Result<()> {
        let (least, most) = (*self.inputs.start(), *self.inputs.end());
        ensure!(count >= least, Format, "it has {count} inputs, and needs at least {least}");
        ensure!(count <= most, Format, "it has {count} inputs, and takes at most {most}");
        Ok(())
    }

    /// Exactly `call.outputs` tensors, each on the call's device or its host. The caller adds the node to an error.
    pub fn run(&self, call: &Call) -> Result<Vec<Tensor>> {
        let mut outputs = (self.compute)(call)?;
        ensure!(outputs.len() >= call.outputs, Format, "it has {} outputs, not {}", outputs.len(), call.outputs);
        outputs.truncate(call.outputs);
        Ok(outputs)
    }
}

impl Call<'_> {
    pub fn optional(&self, index: usize) -> Option<&Tensor> {
        self.inputs.get(index)?.as_ref()
    }

    pub fn input(&self, index: usize) -> Result<&Tensor> {
        self.optional(index).ok_or_else(|| error!(Format, "input {index} is required, and missing"))
    }
}

/// `None` if an op refused its arguments, which it does before any work.
pub(super) fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    use ErrorKind::{DType, InvalidArgument, Shape, Unsupported};
    match outcome {
        Err(error) if matches!(error.kind(), Shape | DType | InvalidArgument | Unsupported) => Ok(None),
        other => other.map(Some),
    }
}

/// The operator for a node of the default domain, or `None` if there is none of that name. The caller refuses any
/// attribute that was not taken.
pub(super) fn parse(op_type: &str, attributes: &Attributes, opset: u32) -> Result<Option<Operator>> {
    let Some((_, inputs, parse)) = entries().find(|(name, ..)| *name == op_type) else { return Ok(None) };
    let operator = parse(attributes, opset)?;
    Ok(Some(Operator { inputs: *inputs.start()..=*inputs.end().min(operator.inputs.end()), ..operator }))
}

/// An operator's name, how many inputs it takes, and what makes it from a node's attributes and the opset.
type Entry = (&'static str, RangeInclusive<usize>, fn(&Attributes, u32) -> Result<Operator>);

/// Any number of inputs.
const ANY: usize = usize::MAX;

fn entries() -> impl Iterator<Item = &'static Entry> {
    let families = [
        activation::OPERATORS,
        arithmetic::OPERATORS,
        arrange::OPERATORS,
        attention::OPERATORS,
        conv::OPERATORS,
        create::OPERATORS,
        grid_sample::OPERATORS,
        index::OPERATORS,
        norm::OPERATORS,
        pool::OPERATORS,
        product::OPERATORS,
        quantize::OPERATORS,
        recurrent::OPERATORS,
        reduce::OPERATORS,
        resize::OPERATORS,
        select::OPERATORS,
        views::OPERATORS,
    ];
    families.into_iter().flatten()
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
        // The loader and the runner do these three themselves.
        let mut built: Vec<&str> = super::entries().map(|entry| entry.0).chain(["Constant", "If", "Loop"]).collect();
        listed.sort_unstable();
        built.sort_unstable();
        assert_eq!(listed, built);
    }
}
