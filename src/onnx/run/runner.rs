//! One run: takes the steps in turn, each on the host or on the model's device.

use super::plan::{BlockPlan, Step, Work};
use super::usage::{Usage, is_data};
use super::value::RunValue;
use super::{Run, SMALL};
use crate::error::{ensure, error};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::{OpCall, Operator};
use crate::{DType, Device, Result, Tensor};

/// The two lists of a [`OpCall`], kept from one node to the next for their memory.
type CallBuffers = [Vec<Option<Tensor>>; 2];

pub(super) struct Runner<'a, 'r> {
    pub device: &'a Device,
    pub host: &'a Device,
    pub usage: &'a [Usage],
    pub constants: &'a [Option<RunValue>],
    /// The inputs and the results that are still needed.
    pub values: Vec<Option<RunValue>>,
    pub buffers: CallBuffers,
    pub options: Run<'r>,
    /// The main graph's steps that are done, and all of them.
    pub progress: (usize, usize),
}

impl Runner<'_, '_> {
    /// Gives a routine its inputs, and returns its outputs.
    pub fn call(&mut self, routine: &BlockPlan, inputs: Vec<RunValue>, is_main: bool) -> Result<Vec<RunValue>> {
        self.options.cancel.check()?;
        self.store(routine.inputs.iter().copied().map(Some), inputs, &[])?;
        for step in &routine.steps {
            self.options.cancel.check()?;
            self.take_step(step).map_err(|cause| cause.within(&step.label))?;
            self.progress.0 += usize::from(is_main);
            self.options.report(self.progress);
        }
        let outputs = routine.outputs.iter().map(|&id| self.value(id).cloned()).collect();
        self.free(&routine.frees);
        outputs
    }

    fn take_step(&mut self, step: &Step) -> Result<()> {
        let ids = step.outputs.iter().copied();
        match &step.work {
            Work::Operator { operator, feeds_host } => {
                let mut buffers = std::mem::take(&mut self.buffers);
                let outputs = self.apply(operator, *feeds_host, step, &mut buffers);
                buffers.iter_mut().for_each(Vec::clear);
                self.buffers = buffers;
                self.store(ids, outputs?.into_iter().map(RunValue::new), &step.frees)
            }
            Work::If(branches) => {
                let condition = self.input(step, 0)?.ok_or_else(|| error!(Format, "it has no condition"))?;
                let branch = &branches[usize::from(!self.truth(condition)?)];
                let outputs = self.call(branch, Vec::new(), false)?;
                self.store(ids, outputs, &step.frees)
            }
            Work::Loop { body, empty_scans } => {
                let outputs = self.repeat(body, empty_scans, step)?;
                self.store(ids, outputs, &step.frees)
            }
        }
    }

    fn apply(
        &self,
        operator: &Operator,
        feeds_host: bool,
        step: &Step,
        buffers: &mut CallBuffers,
    ) -> Result<Vec<Tensor>> {
        let mut is_host_work = feeds_host || !operator.grows;
        for index in (0..step.inputs.len()).filter(|&index| is_data(operator, index)) {
            let is_on_host =
                |held: &RunValue| held.known(self.host).is_some_and(|tensor| feeds_host || tensor.len() <= SMALL);
            is_host_work &= self.input(step, index)?.is_none_or(is_on_host);
        }
        let device = if is_host_work { self.host } else { self.device };

        let [inputs, known] = buffers;
        for index in 0..step.inputs.len() {
            let held = self.input(step, index)?;
            inputs.push(match held {
                None => None,
                Some(held) if operator.host_inputs.contains(&index) => Some(held.on(self.host)?.clone()),
                Some(held) if operator.shape_inputs.contains(&index) => Some(held.tensor().clone()),
                Some(held) => Some(held.on(device)?.clone()),
            });
            known.push(held.and_then(|held| held.known(self.host)).cloned());
        }
        let (outputs, host, cancel) = (step.outputs.len(), self.host, self.options.cancel);
        operator.run(&OpCall { inputs, known, outputs, device, host, cancel })
    }

    fn repeat(&mut self, body: &BlockPlan, empty_scans: &[(DType, Vec<usize>)], step: &Step) -> Result<Vec<RunValue>> {
        let turns = self.input(step, 0)?.map_or(Ok(i64::MAX), |turns| turns.on(self.host)?.to_scalar::<i64>())?;
        let mut condition = match self.input(step, 1)? {
            Some(condition) => condition.clone(),
            None => RunValue::new(Tensor::from_slice(&[true], [], self.host)?),
        };
        let carried = step.inputs.iter().skip(2).flatten().map(|&id| self.value(id).cloned());
        let mut carried = carried.collect::<Result<Vec<_>>>()?;
        let mut scans = vec![Vec::new(); empty_scans.len()];
        for turn in 0..turns {
            if !self.truth(&condition)? {
                break;
            }
            let count = carried.len();
            carried.splice(..0, [RunValue::new(Tensor::from_slice(&[turn], [], self.host)?), condition.clone()]);
            let mut outputs = self.call(body, carried, false)?.into_iter();
            condition = outputs.next().unwrap_or(condition);
            carried = outputs.by_ref().take(count).collect();
            for (scan, part) in scans.iter_mut().zip(outputs) {
                // Deferred, it would keep this turn's intermediates until the loop ends.
                drop(part.tensor().eval()?);
                scan.push(part);
            }
            self.options.report(self.progress);
        }
        for (scan, (dtype, shape)) in scans.iter().zip(empty_scans) {
            let is_small = |part: &RunValue| part.known(self.host).is_some_and(|part| part.len() <= SMALL);
            let device = if scan.iter().all(is_small) { self.host } else { self.device };
            let parts = scan.iter().map(|part| part.on(device)).collect::<Result<Vec<_>>>()?;
            let whole = if parts.is_empty() { Tensor::zeros(shape, *dtype, device) } else { Tensor::stack(&parts, 0) };
            carried.push(RunValue::new(whole?));
        }
        Ok(carried)
    }

    fn truth(&self, condition: &RunValue) -> Result<bool> {
        let (dtype, shape) = (condition.tensor().dtype(), condition.tensor().shape());
        ensure!(dtype == DType::Bool, DType, "its condition must be Bool, not {dtype}");
        ensure!(condition.tensor().len() == 1, Shape, "its condition must have one element, not the shape {shape:?}");
        condition.on(self.host)?.to_scalar()
    }

    fn input(&self, step: &Step, index: usize) -> Result<Option<&RunValue>> {
        step.inputs.get(index).copied().flatten().map(|id| self.value(id)).transpose()
    }

    fn value(&self, id: ValueId) -> Result<&RunValue> {
        let held = self.values[id].as_ref().or(self.constants[id].as_ref());
        held.ok_or_else(|| error!(Format, "a value is used before it is computed"))
    }

    /// Keeps new values, and lets go of those that were last needed to make them.
    fn store(
        &mut self,
        ids: impl Iterator<Item = Option<ValueId>> + Clone,
        values: impl IntoIterator<Item = RunValue>,
        frees: &[ValueId],
    ) -> Result<()> {
        for (id, value) in ids.clone().zip(values).filter_map(|(id, value)| Some((id?, value))) {
            if cfg!(debug_assertions) {
                let found = value.tensor().dtype();
                let inferred = self.usage[id].dtype.unwrap_or(found);
                ensure!(
                    found == inferred,
                    Kernel,
                    "a bug in wgtensor: a value is {found}, and was inferred as {inferred}"
                );
            }
            self.values[id] = Some(value);
        }
        // First, so that a chain can write over what it was the last to need.
        self.free(frees);
        // Each reader would take a deferred chain into its own, and so compute it again.
        let mut shared = ids.flatten().filter(|&id| self.usage[id].reads > 1).flat_map(|id| &self.values[id]);
        shared.try_for_each(|value| value.tensor().eval().map(drop))
    }

    fn free(&mut self, ids: &[ValueId]) {
        ids.iter().for_each(|&id| self.values[id] = None);
    }
}
