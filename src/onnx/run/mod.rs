//! The runner: a planned graph, with its constants on one device.

mod held;
mod options;
mod plan;
mod runner;
mod usage;

use std::sync::Arc;

pub use options::Run;

use super::graph::Graph;
use super::host::host_for;
use crate::error::error;
use crate::op::Role;
use crate::{Device, Result, Tensor};
use held::Held;
use plan::Routine;
use runner::Runner;
use usage::Usage;

/// The most elements of a constant that stays on the host, and of the inputs of a node that runs there unasked.
const SMALL: usize = 64;

#[derive(Clone)]
pub(super) struct Program {
    pub device: Device,
    /// Where shape arithmetic runs, and small constants are kept.
    host: Device,
    main: Arc<Routine>,
    usage: Arc<[Usage]>,
    /// By value: the constants, and the defaults of inputs. A small one is uploaded when the device first needs it.
    constants: Vec<Option<Held>>,
    roles: Arc<[Option<Role>]>,
}

impl Program {
    pub fn new(mut graph: Graph, device: &Device) -> Result<Self> {
        let usage = usage::of(&graph);
        let mut weights = Vec::new();
        for (id, value) in graph.values.iter_mut().enumerate() {
            let constant = value.constant.take().filter(|_| usage[id].is_used);
            weights.extend(constant.or(value.default.take()).map(|tensor| (id, tensor)));
        }
        // A tensor is held twice while it moves, so the largest go when the rest have left.
        weights.sort_by_key(|(_, tensor)| tensor.len() * tensor.dtype().size());
        let mut constants = vec![None; usage.len()];
        let roles: Arc<[_]> = graph.values.iter().map(|value| value.role).collect();
        let host = host_for(device, bytes_on_host(weights.iter().map(|(_, tensor)| tensor)))?;
        for (id, tensor) in weights {
            let home = home(&tensor, device, &host);
            constants[id] = Some(settle(relocate(tensor, home)?, roles[id])?);
        }
        graph.device.trim_memory();
        let main = Arc::new(Routine::new(graph.main, &graph.values, &usage));
        Ok(Self { device: device.clone(), host, main, usage: usage.into(), constants, roles })
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        device.check_alive()?;
        let host = host_for(device, bytes_on_host(self.constants.iter().flatten().map(Held::tensor)))?;
        let copy = |held: &Held, role| match home(held.tensor(), device, &host) {
            home if home == held.tensor().device() => Ok(Held::new(held.tensor().clone())),
            home => settle(held.tensor().to_device(home)?, role),
        };
        let constants = self.constants.iter().zip(&*self.roles);
        let constants = constants.map(|(held, &role)| held.as_ref().map(|held| copy(held, role)).transpose());
        let constants = constants.collect::<Result<_>>()?;
        Ok(Self {
            device: device.clone(),
            host,
            main: self.main.clone(),
            usage: self.usage.clone(),
            constants,
            roles: self.roles.clone(),
        })
    }

    /// `inputs` are on the device, and go with the main block's. `None` takes the default.
    pub fn run(&self, inputs: &[Option<&Tensor>], options: Run) -> Result<Vec<Tensor>> {
        let input = |(&id, given): (&usize, &Option<&Tensor>)| {
            let held = given.map(|tensor| Held::new(tensor.clone())).or_else(|| self.constants[id].clone());
            held.ok_or_else(|| error!(InvalidArgument, "an input is missing"))
        };
        let inputs = self.main.inputs.iter().zip(inputs).map(input).collect::<Result<_>>()?;
        let mut runner = Runner {
            device: &self.device,
            host: &self.host,
            usage: &self.usage,
            constants: &self.constants,
            values: vec![None; self.constants.len()],
            room: Default::default(),
            options,
            progress: (0, self.main.steps.len()),
        };
        let outputs = runner.call(&self.main, inputs, true)?;
        outputs.into_iter().map(|output| output.on(&self.device)?.eval()).collect()
    }
}

/// Where a constant is kept.
fn home<'a>(constant: &Tensor, device: &'a Device, host: &'a Device) -> &'a Device {
    if constant.len() <= SMALL { host } else { device }
}

/// The most memory that those of these constants take which are kept on the host.
fn bytes_on_host<'a>(constants: impl Iterator<Item = &'a Tensor>) -> u64 {
    (constants.filter(|constant| constant.len() <= SMALL).count() * SMALL * size_of::<f64>()) as u64
}

/// Keeps a constant in the form that its uses need.
fn settle(constant: Tensor, role: Option<Role>) -> Result<Held> {
    match role.filter(|_| constant.len() > SMALL) {
        Some(role) => constant.into_packed(role).map(Held::new),
        None => Ok(Held::new(constant)),
    }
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
