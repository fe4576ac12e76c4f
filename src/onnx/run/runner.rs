//! One run of a model. It takes the steps in order, each on the host or on the model's device.

use super::memo::{Argument, Memo};
use super::plan::{BlockPlan, Step};
use super::usage::{Usage, is_data};
use super::value::{Item, RunValue};
use super::{Run, SMALL};
use crate::error::{ensure, error};
use crate::onnx::graph::{Action, ValueId};
use crate::onnx::ops::{OpCall, Operator};
use crate::{DType, Device, Result, Tensor};

/// The `inputs` and the `known` of an [`OpCall`]. They are reused from node to node, to save two allocations each time.
type CallBuffers = [Vec<Option<Tensor>>; 2];

pub(super) struct Runner<'a, 'r> {
    pub device: &'a Device,
    pub host: &'a Device,
    pub usage: &'a [Usage],
    pub constants: &'a [Option<RunValue>],
    /// The inputs and the results that are still needed, indexed by value.
    pub values: Vec<Option<Item>>,
    pub buffers: CallBuffers,
    pub memo: Memo,
    pub options: Run<'r>,
    /// How many of the main graph's steps are done, and how many it has.
    pub progress: (usize, usize),
}

impl Runner<'_, '_> {
    /// Runs a block on these inputs, and returns its outputs.
    pub fn call(&mut self, plan: &BlockPlan, inputs: Vec<Item>, is_main: bool) -> Result<Vec<Item>> {
        self.options.cancel.check()?;
        self.store(plan.inputs.iter().copied().map(Some), inputs, &[])?;
        for step in &plan.steps {
            self.options.cancel.check()?;
            self.take_step(step).map_err(|cause| cause.within(&step.label))?;
            self.progress.0 += usize::from(is_main);
            self.options.report(self.progress);
        }
        let outputs = plan.outputs.iter().map(|&id| self.item(id)).collect();
        self.free(&plan.frees);
        outputs
    }

    fn take_step(&mut self, step: &Step) -> Result<()> {
        let ids = step.outputs.iter().copied();
        match &step.action {
            Action::Operator(operator) => {
                let is_memoised = self.select_in_memo(operator, step).is_some();
                if is_memoised && let Some(outputs) = self.memo.find() {
                    for (id, output) in ids.zip(outputs).filter_map(|(id, output)| Some((id?, output))) {
                        self.values[id] = Some(Item::Tensor(output.clone()));
                    }
                    self.free(&step.frees);
                    return Ok(());
                }
                let mut buffers = std::mem::take(&mut self.buffers);
                let outputs = self.apply(operator, step, &mut buffers);
                buffers.iter_mut().for_each(Vec::clear);
                self.buffers = buffers;
                let outputs = outputs?.into_iter().map(RunValue::new);
                if !is_memoised {
                    return self.store(ids, outputs.map(Item::Tensor), &step.frees);
                }
                let outputs = Vec::from_iter(outputs);
                self.memo.remember(&outputs, self.host);
                self.store(ids, outputs.into_iter().map(Item::Tensor), &step.frees)
            }
            Action::Sequence(op) => {
                let output = self.apply_to_sequence(*op, step)?;
                self.store(ids, [output], &step.frees)
            }
            Action::If(branches) => {
                let condition = self.input(step, 0)?.ok_or_else(|| error!(Format, "it has no condition"))?;
                let branch = &branches[usize::from(!self.truth(condition)?)];
                let outputs = self.call(branch, Vec::new(), false)?;
                self.store(ids, outputs, &step.frees)
            }
            Action::Loop(body) => {
                let outputs = self.repeat(body, step)?;
                self.store(ids, outputs, &step.frees)
            }
        }
    }

    /// Makes the step the memo's current node, or gives `None` if its result cannot be memoised.
    fn select_in_memo(&mut self, operator: &Operator, step: &Step) -> Option<()> {
        let arguments = step.inputs.iter().enumerate().map(|(index, &id)| {
            let Some(id) = id else { return Some(Argument::Omitted) };
            let value = self.values[id].as_ref().map_or(self.constants[id].as_ref(), |item| item.tensor().ok())?;
            let is_shape = operator.shape_inputs.contains(&index);
            Some(if is_shape { Argument::Shape(value.tensor()) } else { Argument::Elements(value) })
        });
        self.memo.select(step.computation?, arguments, self.host)
    }

    /// Runs an operator. It runs on the host if all of its data is already there, and either that data is small or the
    /// host is going to read the result. Otherwise it runs on the model's device.
    fn apply(&self, operator: &Operator, step: &Step, buffers: &mut CallBuffers) -> Result<Vec<Tensor>> {
        let mut is_host_work = step.feeds_host || !operator.grows;
        for index in (0..step.inputs.len()).filter(|&index| is_data(operator, index)) {
            let is_on_host = |value: &RunValue| {
                value.known(self.host).is_some_and(|tensor| step.feeds_host || tensor.len() <= SMALL)
            };
            is_host_work &= self.input(step, index)?.is_none_or(is_on_host);
        }
        let device = if is_host_work { self.host } else { self.device };

        let [inputs, known] = buffers;
        for index in 0..step.inputs.len() {
            let value = self.input(step, index)?;
            inputs.push(match value {
                None => None,
                Some(value) if operator.host_inputs.contains(&index) => Some(value.on(self.host)?.clone()),
                Some(value) if operator.shape_inputs.contains(&index) => Some(value.tensor().clone()),
                Some(value) => Some(value.on(device)?.clone()),
            });
            known.push(value.and_then(|value| value.known(self.host)).cloned());
        }
        let (outputs, host, cancel) = (step.outputs.len(), self.host, self.options.cancel);
        operator.run(&OpCall { inputs, known, outputs, device, host, cancel })
    }

    /// Runs a `Loop`, whose inputs are the trip count, the condition and the carried values. Returns the final carried
    /// values, followed by the stacked scan outputs.
    fn repeat(&mut self, body: &BlockPlan, step: &Step) -> Result<Vec<Item>> {
        let trip_count =
            self.input(step, 0)?.map_or(Ok(i64::MAX), |trip_count| trip_count.on(self.host)?.to_scalar::<i64>())?;
        let mut condition = match self.input(step, 1)? {
            Some(condition) => condition.clone(),
            None => RunValue::new(Tensor::from_slice(&[true], [], self.host)?),
        };
        let carried = step.inputs.iter().skip(2).flatten().map(|&id| self.item(id));
        let mut carried = carried.collect::<Result<Vec<_>>>()?;
        let mut scans = vec![Vec::new(); step.empty_scans.len()];
        for iteration in 0..trip_count {
            if !self.truth(&condition)? {
                break;
            }
            let count = carried.len();
            let counter = RunValue::new(Tensor::from_slice(&[iteration], [], self.host)?);
            carried.splice(..0, [counter, condition.clone()].map(Item::Tensor));
            let mut outputs = self.call(body, carried, false)?.into_iter();
            condition = outputs.next().map_or(Ok(condition), Item::into_tensor)?;
            carried = outputs.by_ref().take(count).collect();
            for (scan, part) in scans.iter_mut().zip(outputs) {
                let part = part.into_tensor()?;
                // If this stayed deferred, it would keep the iteration's intermediates alive until the loop ends.
                drop(part.tensor().eval()?);
                scan.push(part);
            }
            self.options.report(self.progress);
        }
        for (scan, (dtype, shape)) in scans.iter().zip(&step.empty_scans) {
            let (parts, device) = self.on_one_device(scan)?;
            let whole = if parts.is_empty() { Tensor::zeros(shape, *dtype, device) } else { Tensor::stack(&parts, 0) };
            carried.push(Item::Tensor(RunValue::new(whole?)));
        }
        Ok(carried)
    }

    fn truth(&self, condition: &RunValue) -> Result<bool> {
        let (dtype, shape) = (condition.tensor().dtype(), condition.tensor().shape());
        ensure!(dtype == DType::Bool, DType, "its condition must be Bool, not {dtype}");
        ensure!(condition.tensor().len() == 1, Shape, "its condition must have one element, not the shape {shape:?}");
        condition.on(self.host)?.to_scalar()
    }

    pub fn input(&self, step: &Step, index: usize) -> Result<Option<&RunValue>> {
        step.inputs.get(index).copied().flatten().map(|id| self.value(id)).transpose()
    }

    fn value(&self, id: ValueId) -> Result<&RunValue> {
        let constant =
            || self.constants[id].as_ref().ok_or_else(|| error!(Format, "a value is used before it is computed"));
        self.values[id].as_ref().map_or_else(constant, Item::tensor)
    }

    pub fn item(&self, id: ValueId) -> Result<Item> {
        self.values[id].clone().map_or_else(|| self.value(id).cloned().map(Item::Tensor), Ok)
    }

    /// Stores a step's outputs, and frees the values that the step was the last to need.
    fn store(
        &mut self,
        ids: impl Iterator<Item = Option<ValueId>> + Clone,
        values: impl IntoIterator<Item = Item>,
        frees: &[ValueId],
    ) -> Result<()> {
        for (id, value) in ids.clone().zip(values).filter_map(|(id, value)| Some((id?, value))) {
            if cfg!(debug_assertions)
                && let Item::Tensor(value) = &value
            {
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
        // Freeing comes before evaluating, so that a deferred chain of elementwise ops can overwrite an input in place.
        self.free(frees);
        // A deferred value that has several readers is evaluated now. Otherwise each reader would fuse it, and compute
        // it again.
        let mut shared = ids.flatten().filter(|&id| self.usage[id].reads > 1).flat_map(|id| &self.values[id]);
        shared
            .try_for_each(|item| if let Item::Tensor(value) = item { value.tensor().eval().map(drop) } else { Ok(()) })
    }

    fn free(&mut self, ids: &[ValueId]) {
        ids.iter().for_each(|&id| self.values[id] = None);
    }
}
