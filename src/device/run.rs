//! Runs an op on a device. The backend's tuned path is tried first, then the op's shaders, and if the device can run
//! neither, the op falls back to the CPU.

use arrayvec::ArrayVec;

use super::fallback::Obstacle;
use super::workspace::OpWorkspace;
use super::{Api, Buffer, Device};
use crate::Result;
use crate::backend::{Binding, Dispatch};
use crate::op::{Op, Plan, Slot};

/// Whether a call may wait for the GPU, to keep the work in flight bounded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Waiting {
    Allowed,
    Never,
}

type Outputs = ArrayVec<Buffer, { Op::MAX_OUTPUTS }>;

/// How an op ran.
pub(super) enum Route {
    Shaders,
    Tuned,
    Fallback { reason: String, tuned: bool },
}

impl Device {
    /// Allocates an op's outputs, and runs it.
    pub(crate) fn run(&self, op: &Op, inputs: &[&Buffer], waiting: Waiting) -> Result<Outputs> {
        let mut outputs = Outputs::new();
        for spec in &op.outputs {
            outputs.push(self.alloc(op.name, spec.bytes())?);
        }
        self.run_into(op, inputs, &mut outputs, waiting)?;
        outputs.iter().try_for_each(|buffer| self.audit(op.name, buffer))?;
        Ok(outputs)
    }

    /// Runs an op that writes views of existing buffers. Each output inherits the pending index checks of the inputs
    /// and of this op, so that a bad index is reported when the output is read.
    pub(crate) fn run_into(&self, op: &Op, inputs: &[&Buffer], outputs: &mut [Buffer], waiting: Waiting) -> Result<()> {
        self.check_alive()?;
        if waiting == Waiting::Allowed {
            self.core.backend.pace()?;
        }
        outputs.iter_mut().for_each(Buffer::forget_content);
        let mut own_check = None;
        if op.outputs.iter().any(|spec| !spec.layout.is_empty()) {
            let run = |status: Option<&Buffer>| self.traced(op.name, || self.route(op, inputs, outputs, status));
            ((), own_check) = self.with_status(op, inputs, run)?;
        }
        for output in outputs {
            output.inherit(inputs.iter().flat_map(|input| &input.checks).chain(&own_check));
            if waiting == Waiting::Allowed {
                self.limit_checks(output)?;
            }
        }
        Ok(())
    }

    /// Whether the device's memory is the host's, and an op has finished when its call returns.
    pub(crate) fn runs_on_host(&self) -> bool {
        self.info().api == Api::Cpu
    }

    /// See [`Backend::keeps_memory_order`](crate::backend::Backend::keeps_memory_order).
    pub(crate) fn keeps_memory_order(&self) -> bool {
        self.core.backend.keeps_memory_order()
    }

    /// See [`Backend::prefers_channels_last`](crate::backend::Backend::prefers_channels_last).
    pub(crate) fn prefers_channels_last(&self, convolution: &Op) -> bool {
        self.core.backend.prefers_channels_last(convolution)
    }

    /// Whether an op can run in place, with [`Self::run_over`]. wgpu refuses a buffer that is bound twice, and checked
    /// mode would lose track of what the op has written.
    pub(crate) fn can_run_over_an_input(&self) -> bool {
        self.runs_on_host() && self.core.backend.auditor().is_none()
    }

    /// Runs an elementwise op in place: `target` is its output, and also its input at `position`, with the same view.
    /// `others` are the rest of its inputs. On an error `target` is unchanged, since the CPU fails only before it
    /// writes.
    pub(crate) fn run_over(&self, op: &Op, others: &[&Buffer], position: usize, target: &mut Buffer) -> Result<()> {
        let alias = target.alias();
        let mut inputs: ArrayVec<&Buffer, { Op::MAX_INPUTS }> = others.iter().copied().collect();
        inputs.insert(position, &alias);
        self.run_into(op, &inputs, std::slice::from_mut(target), Waiting::Never)
    }

    /// In checked mode, fails unless launches have written all of a new buffer.
    pub(crate) fn audit(&self, op: &str, buffer: &Buffer) -> Result<()> {
        self.core.backend.auditor().map_or(Ok(()), |auditor| auditor.expect_written(op, &buffer.memory, buffer.bytes))
    }

    /// Runs an op by the first route that can take it, and returns which. `status` is the buffer in which shaders
    /// record an index that is out of range.
    pub(super) fn route(
        &self,
        op: &Op,
        inputs: &[&Buffer],
        outputs: &mut [Buffer],
        status: Option<&Buffer>,
    ) -> Result<Route> {
        let mut bindings = ArrayVec::<Binding, { Op::MAX_INPUTS + Op::MAX_OUTPUTS }>::new();
        for buffer in inputs.iter().copied().chain(&*outputs) {
            bindings.push(buffer.whole());
        }
        let (input_bindings, output_bindings) = bindings.split_at(inputs.len());
        if !self.is_untuned() && self.run_tuned(op, inputs, input_bindings, output_bindings)? {
            self.count(|counters| &counters.launches, 1);
            return Ok(Route::Tuned);
        }
        // Shaders cannot read a prepacked weight, so it is unpacked into a temporary buffer and the op is routed again.
        for (position, input) in inputs.iter().enumerate() {
            if let Some(plain) = self.unpack_weight(op.name, input)? {
                drop(bindings);
                let mut inputs = inputs.to_vec();
                inputs[position] = &plain;
                return self.route(op, &inputs, outputs, status);
            }
        }
        let limits = self.limits();
        let limit = limits.max_binding_bytes;
        // An op with a buffer too large to bind is cut, if it can be, into pieces that each bind a range of it.
        let pieces = match bindings.iter().all(|binding| binding.bytes.end <= limit) {
            true => Some(vec![(op.lower(limits), None)]),
            false => op
                .cut_for_binding(limit)
                .map(|pieces| pieces.into_iter().map(|piece| (piece.op.lower(limits), Some(piece.bytes))).collect()),
        };
        let obstacle = pieces
            .as_ref()
            .map_or(Some(Obstacle::Size), |pieces| pieces.iter().find_map(|(plan, _)| self.obstacle(plan)));
        if let Some(obstacle) = obstacle {
            drop(bindings);
            return match self.dry_run() {
                Some(_) => Ok(Route::Shaders),
                None => self.fall_back(op, inputs, outputs, obstacle),
            };
        }
        for (plan, ranges) in pieces.into_iter().flatten() {
            let narrowed = ranges
                .map(|ranges| Vec::from_iter(bindings.iter().zip(ranges).map(|(whole, range)| whole.narrowed(range))));
            let operands = narrowed.as_deref().unwrap_or(&bindings);
            self.execute(op, plan, operands, status, &|dispatch| self.dispatch(op.name, dispatch))?;
        }
        Ok(Route::Shaders)
    }

    fn run_tuned(&self, op: &Op, buffers: &[&Buffer], inputs: &[Binding], outputs: &[Binding]) -> Result<bool> {
        // The retry after running out of memory packs nothing, since the packed copy may be what used the memory up.
        let mut may_pack = true;
        self.with_room(op.name, || {
            let workspace = OpWorkspace::new(self, buffers, std::mem::take(&mut may_pack));
            self.core.backend.tuned(op, inputs, outputs, &workspace)
        })
    }

    /// The reason that this device cannot run `plan`, if there is one.
    fn obstacle(&self, plan: &Plan) -> Option<Obstacle> {
        let limits = self.core.backend.limits();
        if !limits.f64 && plan.launches.iter().any(|launch| launch.variant.needs_f64()) {
            return Some(Obstacle::F64);
        }
        if plan.launches.iter().any(|launch| launch.slots.len() > limits.max_bindings) {
            return Some(Obstacle::Bindings);
        }
        plan.temporaries
            .iter()
            .any(|bytes| bytes.next_multiple_of(16) > limits.max_binding_bytes)
            .then_some(Obstacle::Size)
    }

    /// Allocates a plan's temporaries, compiles its shaders, and gives each of its dispatches to `dispatch`.
    /// `operands` are the op's inputs and then its outputs.
    pub(super) fn execute(
        &self,
        op: &Op,
        plan: Plan,
        operands: &[Binding],
        status: Option<&Buffer>,
        dispatch: &dyn Fn(&Dispatch) -> Result<()>,
    ) -> Result<()> {
        if let Some(notes) = self.dry_run() {
            notes.note_plan(op, plan, operands);
            return Ok(());
        }
        let temporaries =
            plan.temporaries.iter().map(|&bytes| self.alloc(op.name, bytes)).collect::<Result<Vec<_>>>()?;
        for mut launch in plan.launches {
            let program = self.program(op.name, &launch.variant)?;
            let bind = |slot: &Slot| match *slot {
                Slot::Input(index) => Some(operands[index].clone()),
                Slot::Output(index) => Some(operands[op.inputs.len() + index].clone()),
                Slot::Temporary(index) => Some(temporaries[index].whole()),
                Slot::Status => status.map(Buffer::whole),
            };
            let bindings: Vec<Binding> = launch.slots.iter().filter_map(bind).collect();
            for slice in launch.dispatches(self.core.backend.work_budget(&program)) {
                launch.params[0] = slice.first_group;
                let (params, grid, work) = (&launch.params, slice.grid, slice.work);
                dispatch(&Dispatch { program: &program, params, bindings: &bindings, grid, work })?;
            }
        }
        Ok(())
    }

    pub(super) fn dispatch(&self, op: &str, dispatch: &Dispatch) -> Result<()> {
        self.with_room(op, || self.core.backend.launch(dispatch))?;
        self.count(|counters| &counters.launches, 1);
        Ok(())
    }
}
