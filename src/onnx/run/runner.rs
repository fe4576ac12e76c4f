//! One run: takes the steps in turn, each on the host or on the model's device.

use super::held::Held;
use super::plan::{Routine, Step, Work};
use super::usage::{Usage, is_data};
use super::{Run, SMALL};
use crate::error::{ensure, error};
use crate::onnx::graph::ValueId;
use crate::onnx::ops::{Call, Operator};
use crate::{DType, Device, Result, Tensor};

pub(super) struct Runner<'a, 'r> {
    pub device: &'a Device,
    pub host: &'a Device,
    pub usage: &'a [Usage],
    pub values: Vec<Option<Held>>,
    pub options: Run<'r>,
    /// The main graph's steps that are done, and all of them.
    pub progress: (usize, usize),
}

impl Runner<'_, '_> {
    /// Gives a routine its inputs, and returns its outputs.
    pub fn call(&mut self, routine: &Routine, inputs: Vec<Held>, is_main: bool) -> Result<Vec<Held>> {
        self.options.cancel.check()?;
        routine.inputs.iter().zip(inputs).try_for_each(|(&id, input)| self.store(id, input))?;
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
        let outputs = match &step.work {
            Work::Operator { operator, feeds_host } => self.apply(operator, *feeds_host, step)?,
            Work::If(branches) => {
                let condition = self.input(step, 0)?.ok_or_else(|| error!(Format, "it has no condition"))?;
                let branch = &branches[usize::from(!self.truth(condition)?)];
                self.call(branch, Vec::new(), false)?
            }
            Work::Loop { body, empty_scans } => self.repeat(body, empty_scans, step)?,
        };
        for (&id, output) in step.outputs.iter().zip(outputs) {
            id.map_or(Ok(()), |id| self.store(id, output))?;
        }
        self.free(&step.frees);
        Ok(())
    }

    fn apply(&self, operator: &Operator, feeds_host: bool, step: &Step) -> Result<Vec<Held>> {
        let held = (0..step.inputs.len()).map(|index| self.input(step, index)).collect::<Result<Vec<_>>>()?;
        let mut data = held.iter().enumerate().filter_map(|(index, held)| held.filter(|_| is_data(operator, index)));
        let is_host_work = (feeds_host || !operator.grows)
            && data.all(|held| held.known().is_some_and(|tensor| feeds_host || tensor.len() <= SMALL));
        let device = if is_host_work { self.host } else { self.device };

        let mut inputs = Vec::with_capacity(held.len());
        for (index, held) in held.iter().enumerate() {
            inputs.push(match held {
                None => None,
                Some(held) if operator.host_inputs.contains(&index) => Some(held.on(self.host)?.clone()),
                Some(held) if operator.shape_inputs.contains(&index) => Some(held.tensor().clone()),
                Some(held) => Some(held.on(device)?.clone()),
            });
        }
        let known: Vec<Option<Tensor>> = held.iter().map(|held| held.and_then(Held::known).cloned()).collect();
        let call = Call {
            inputs: &inputs,
            known: &known,
            outputs: step.outputs.len(),
            device,
            host: self.host,
            cancel: self.options.cancel,
        };
        Ok(operator.run(&call)?.into_iter().map(Held::new).collect())
    }

    fn repeat(&mut self, body: &Routine, empty_scans: &[(DType, Vec<usize>)], step: &Step) -> Result<Vec<Held>> {
        let turns = self.input(step, 0)?.map_or(Ok(i64::MAX), |turns| turns.on(self.host)?.to_scalar::<i64>())?;
        let mut condition = match self.input(step, 1)? {
            Some(condition) => condition.clone(),
            None => Held::new(Tensor::from_slice(&[true], [], self.host)?),
        };
        let carried = step.inputs.iter().skip(2).flatten().map(|&id| self.value(id).cloned());
        let mut carried = carried.collect::<Result<Vec<_>>>()?;
        let mut scans = vec![Vec::new(); empty_scans.len()];
        for turn in 0..turns {
            if !self.truth(&condition)? {
                break;
            }
            let count = carried.len();
            carried.splice(..0, [Held::new(Tensor::from_slice(&[turn], [], self.host)?), condition.clone()]);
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
            let is_small = |part: &Held| part.known().is_some_and(|part| part.len() <= SMALL);
            let device = if scan.iter().all(is_small) { self.host } else { self.device };
            let parts = scan.iter().map(|part| part.on(device)).collect::<Result<Vec<_>>>()?;
            let whole = if parts.is_empty() { Tensor::zeros(shape, *dtype, device) } else { Tensor::stack(&parts, 0) };
            carried.push(Held::new(whole?));
        }
        Ok(carried)
    }

    fn truth(&self, condition: &Held) -> Result<bool> {
        let (dtype, shape) = (condition.tensor().dtype(), condition.tensor().shape());
        ensure!(dtype == DType::Bool, DType, "its condition must be Bool, not {dtype}");
        ensure!(condition.tensor().len() == 1, Shape, "its condition must have one element, not the shape {shape:?}");
        condition.on(self.host)?.to_scalar()
    }

    fn input(&self, step: &Step, index: usize) -> Result<Option<&Held>> {
        step.inputs.get(index).copied().flatten().map(|id| self.value(id)).transpose()
    }

    fn value(&self, id: ValueId) -> Result<&Held> {
        self.values[id].as_ref().ok_or_else(|| error!(Format, "a value is used before it is computed"))
    }

    fn store(&mut self, id: ValueId, value: Held) -> Result<()> {
        // Each reader would take a deferred chain into its own, and so compute it again.
        if self.usage[id].reads > 1 {
            drop(value.tensor().eval()?);
        }
        self.values[id] = Some(value);
        Ok(())
    }

    fn free(&mut self, ids: &[ValueId]) {
        ids.iter().for_each(|&id| self.values[id] = None);
    }
}
