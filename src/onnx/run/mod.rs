//! Runs a loaded graph.
//!
//! A [`CompiledGraph`] holds the graph's steps in order, and its constants on one device. Each run makes a [`Runner`],
//! which takes the steps one by one. Small constants and shape arithmetic stay on the host, a CPU device of this
//! module's own, so that they launch nothing on the model's device and never wait for it.

mod memo;
mod options;
mod plan;
mod runner;
mod sequence;
mod usage;
mod value;
mod warm_up;

use std::sync::{Arc, Mutex};

pub use options::Run;

use super::graph::{Graph, WeightUse};
use super::host::host_for;
use crate::error::error;
use crate::sync::lock;
use crate::{Device, Result, Tensor, Weight};
use memo::Memo;
use plan::BlockPlan;
use runner::Runner;
use usage::Usage;
use value::{Item, RunValue};
use warm_up::WarmShapes;

/// A constant of at most this many elements stays on the host, and so does a node whose inputs are all there and this
/// small. It was chosen by reasoning, to hold any list of sizes, axes or pads, and not measured.
const SMALL: usize = 64;

#[derive(Clone)]
pub(super) struct CompiledGraph {
    pub device: Device,
    /// Where shape arithmetic runs, and small constants are kept.
    host: Device,
    main: Arc<BlockPlan>,
    usage: Arc<[Usage]>,
    /// The constants and the defaults of inputs, indexed by value. A small one is uploaded when the device first needs it.
    constants: Vec<Option<RunValue>>,
    weight_uses: Arc<[Option<WeightUse>]>,
    /// A run takes the memo, and puts it back at its end. A run on another thread meanwhile starts with an empty one.
    memo: Arc<Mutex<Memo>>,
    warm_shapes: Arc<WarmShapes>,
}

impl CompiledGraph {
    pub fn new(mut graph: Graph, device: &Device) -> Result<Self> {
        let usage = usage::of(&graph);
        let mut weights = Vec::new();
        for (id, value) in graph.values.iter_mut().enumerate() {
            let constant = value.constant.take().filter(|_| usage[id].is_used);
            weights.extend(constant.or(value.default.take()).map(|tensor| (id, tensor)));
        }
        // A tensor is held twice while it moves. Moving the largest last, when the others have been freed, lowers the peak.
        weights.sort_by_key(|(_, tensor)| tensor.len() * tensor.dtype().size());
        let mut constants = vec![None; usage.len()];
        let weight_uses: Arc<[_]> = graph.values.iter().map(|value| value.weight_use).collect();
        let host = host_for(device, bytes_on_host(weights.iter().map(|(_, tensor)| tensor)))?;
        let upload = || -> Result<()> {
            for (id, tensor) in weights {
                let home = home(&tensor, device, &host);
                constants[id] = Some(settle(relocate(tensor, home)?, weight_uses[id])?);
            }
            Ok(())
        };
        let has_matmul = weight_uses.iter().any(|it| matches!(it, Some(WeightUse::Matrix { .. })));
        if has_matmul { device.while_preparing_for_matmul(upload) } else { upload() }?;
        graph.device.trim_memory();
        let main = Arc::new(BlockPlan::new(graph.main, &graph.values, &usage, &mut Default::default()));
        Ok(Self {
            device: device.clone(),
            host,
            main,
            usage: usage.into(),
            constants,
            weight_uses,
            memo: Arc::default(),
            warm_shapes: Arc::default(),
        })
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        device.check_alive()?;
        let host = host_for(device, bytes_on_host(self.constants.iter().flatten().map(RunValue::tensor)))?;
        let copy = |held: &RunValue, weight_use| match home(held.tensor(), device, &host) {
            home if home == held.tensor().device() => Ok(RunValue::new(held.tensor().clone())),
            home => settle(held.tensor().to_device(home)?, weight_use),
        };
        let constants = self.constants.iter().zip(&*self.weight_uses);
        let constants =
            constants.map(|(held, &weight_use)| held.as_ref().map(|held| copy(held, weight_use)).transpose());
        let constants = constants.collect::<Result<_>>()?;
        Ok(Self {
            device: device.clone(),
            host,
            main: self.main.clone(),
            usage: self.usage.clone(),
            constants,
            weight_uses: self.weight_uses.clone(),
            memo: Arc::default(),
            warm_shapes: Arc::default(),
        })
    }

    /// `inputs` are on the device, in the order of the main block's inputs. For `None`, the input's default is used.
    pub fn run(&self, inputs: &[Option<&Tensor>], options: Run) -> Result<Vec<Tensor>> {
        self.warm_up(inputs, options.cancel);
        self.take_steps(inputs, options)
    }

    fn take_steps(&self, inputs: &[Option<&Tensor>], options: Run) -> Result<Vec<Tensor>> {
        let input = |(&id, given): (&usize, &Option<&Tensor>)| {
            let held = given.map(|tensor| RunValue::new(tensor.clone())).or_else(|| self.constants[id].clone());
            held.map(Item::Tensor).ok_or_else(|| error!(InvalidArgument, "an input is missing"))
        };
        let inputs = self.main.inputs.iter().zip(inputs).map(input).collect::<Result<_>>()?;
        let mut runner = Runner {
            device: &self.device,
            host: &self.host,
            usage: &self.usage,
            constants: &self.constants,
            values: vec![None; self.constants.len()],
            buffers: Default::default(),
            memo: std::mem::take(&mut lock(&self.memo)),
            options,
            progress: (0, self.main.steps.len()),
        };
        let outputs = runner.call(&self.main, inputs, true)?;
        runner.memo.end_run();
        *lock(&self.memo) = runner.memo;
        outputs.into_iter().map(|output| output.tensor()?.on(&self.device)?.eval()).collect()
    }
}

/// The device on which a constant is kept.
fn home<'a>(constant: &Tensor, device: &'a Device, host: &'a Device) -> &'a Device {
    if constant.len() <= SMALL { host } else { device }
}

/// An upper bound on the memory that the small ones among these constants take on the host.
fn bytes_on_host<'a>(constants: impl Iterator<Item = &'a Tensor>) -> u64 {
    (constants.filter(|constant| constant.len() <= SMALL).count() * SMALL * size_of::<f64>()) as u64
}

/// Makes a constant a [`Weight`] if every use of it allows that, so that it is held once, in the device's fastest form.
fn settle(constant: Tensor, weight_use: Option<WeightUse>) -> Result<RunValue> {
    let tensor = match weight_use.filter(|_| constant.len() > SMALL && Weight::holds(constant.dtype())) {
        Some(WeightUse::Matrix { transposed: true }) if constant.rank() == 2 => Weight::new(constant)?.into_operand(),
        // This one is `[in, out]`.
        Some(WeightUse::Matrix { transposed: false }) if constant.rank() == 2 => {
            Weight::new(constant.transpose(0, 1)?)?.into_operand().transpose(0, 1)?
        }
        Some(WeightUse::Filters { groups }) if (3..=5).contains(&constant.rank()) => {
            Weight::of_filters(constant, groups)?.into_operand()
        }
        _ => constant,
    };
    Ok(RunValue::new(tensor))
}

/// As `to_device`, but the original's memory is given back before the new tensor's is taken.
fn relocate(tensor: Tensor, device: &Device) -> Result<Tensor> {
    let (from, shape, dtype) = (tensor.device().clone(), tensor.shape().to_vec(), tensor.dtype());
    if from == *device {
        return Ok(tensor);
    }
    let bytes = tensor.to_bytes()?;
    drop(tensor);
    from.trim_memory();
    Tensor::from_bytes(&bytes, &shape, dtype, device)
}
