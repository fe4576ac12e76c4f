//! Fusion of elementwise ops. A [`PendingChain`] records ops over buffers that already exist, to run later as one
//! launch.
//!
//! A new op copies in the pending chains of its operands and adds one step. If the result is too long for one shader,
//! the longest of those chains is run first, and its buffer becomes an ordinary input.

use arrayvec::ArrayVec;

use super::Tensor;
use super::deferred::Storage;
use super::shared::{Reusable, Shared, spare};
use crate::device::{Buffer, Waiting};
use crate::error::error;
use crate::layout::{Layout, Shape};
use crate::op::{Chain, Kind, Op, Spec, Step};
use crate::{DType, Device, Result};

/// Elementwise ops that have not run yet. The chain is flat, not a graph, so nothing recurses however many ops came
/// before.
#[derive(Clone)]
pub(super) struct PendingChain(Shared<Recording>);

struct Recording {
    /// An elementwise op that is ready to run.
    op: Op,
    /// The buffer of each of the op's inputs. While a chain is being recorded there may be more than an op can take.
    buffers: Vec<Shared<Buffer>>,
}

/// An operand of an elementwise op.
#[derive(Clone, Copy)]
pub(super) enum Term<'a> {
    Tensor(&'a Tensor),
    /// A number, as `Scalar::to_bits` gives it.
    Constant(u64, DType),
}

impl<'a> Term<'a> {
    fn tensor(&self) -> Option<&'a Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Constant(..) => None,
        }
    }
}

impl Reusable for Recording {
    spare!(Recording);

    fn vacate(slot: &mut Option<Self>) {
        slot.iter_mut().for_each(Self::clear);
    }
}

impl Recording {
    #[cold]
    fn empty() -> Self {
        Self { op: Chain::default().into_op([], Spec::dense(DType::Bool, Shape::new())), buffers: Vec::new() }
    }

    /// Empties the chain, and keeps the vectors' capacity.
    fn clear(&mut self) {
        self.buffers.clear();
        self.op.inputs.clear();
        let chain = self.chain_mut();
        chain.steps.clear();
        chain.constants.clear();
    }

    fn chain(&self) -> &Chain {
        let Kind::Elementwise(chain) = &self.op.kind else { unreachable!("a chain's op is elementwise") };
        chain
    }

    fn chain_mut(&mut self) -> &mut Chain {
        let Kind::Elementwise(chain) = &mut self.op.kind else { unreachable!("a chain's op is elementwise") };
        chain
    }

    fn output(&self) -> &Spec {
        &self.op.outputs[0]
    }

    /// Records the terms and then the step that `last` adds, running the terms' own chains until the whole fits one
    /// shader.
    fn record(
        &mut self,
        op: &str,
        shape: &Shape,
        terms: &[Term],
        waiting: Waiting,
        last: &dyn Fn(&mut Chain, &[u8]),
    ) -> Result<()> {
        let device = terms.iter().find_map(|term| term.tensor().map(Tensor::device));
        let max_bindings = device.map_or(usize::MAX, Device::max_bindings);
        loop {
            let mut positions = ArrayVec::<u8, { PendingChain::MAX_TERMS }>::new();
            for &term in terms {
                positions.push(self.push(op, shape, term, waiting)?);
            }
            last(self.chain_mut(), &positions);
            if self.chain().fits(self.buffers.len()) && self.buffers.len() < max_bindings {
                break;
            }
            // Run the longest pending chain, and try again. Once none is pending, an op on three terms always fits.
            self.clear();
            let tensors = terms.iter().filter_map(Term::tensor);
            let pending = tensors.filter_map(|tensor| Some((tensor, tensor.storage.pending()?.0.chain().steps.len())));
            if let Some((tensor, _)) = pending.max_by_key(|&(_, steps)| steps) {
                tensor.storage.buffer(waiting)?;
            }
        }
        let chain = self.chain_mut();
        chain.owns_last_word = true;
        let (name, dtype) = (chain.name(), chain.steps.last().map_or(DType::Bool, Step::dtype));
        (self.op.name, self.op.outputs[0].dtype) = (name, dtype);
        self.op.outputs[0].layout.set_dense(shape);
        Ok(())
    }

    /// Adds the steps that compute one term, and gives the position of the last.
    fn push(&mut self, op: &str, shape: &Shape, term: Term, waiting: Waiting) -> Result<u8> {
        let tensor = match term {
            Term::Constant(bits, dtype) => return Ok(self.chain_mut().push_constant(bits, dtype)),
            Term::Tensor(tensor) => tensor,
        };
        let has_shape = tensor.spec.shape() == shape;
        // A pending chain is fused only if it is used whole. A view of it would skip some of its work and a broadcast
        // would repeat it, so in those cases it runs first.
        if has_shape
            && let Some(PendingChain(inner)) = tensor.storage.pending()
            && *tensor.layout() == inner.output().layout
        {
            let inputs = inner.buffers.iter().zip(&inner.op.inputs).map(|(buffer, spec)| self.push_input(buffer, spec));
            let inputs: ArrayVec<u8, { Chain::MAX_INPUTS }> = inputs.collect();
            return Ok(self.chain_mut().append(inner.chain(), &inputs));
        }
        let spec = if has_shape { &tensor.spec } else { &tensor.spec.viewed(tensor.layout().broadcast_to(op, shape)?) };
        let input = self.push_input(tensor.storage.buffer(waiting)?, spec);
        Ok(self.chain_mut().push(Step::Load { input, dtype: tensor.dtype() }))
    }

    /// Adds an input unless the same view of the same buffer is already one, and gives its position.
    fn push_input(&mut self, buffer: &Shared<Buffer>, spec: &Spec) -> u8 {
        let mut inputs = self.buffers.iter().zip(&self.op.inputs);
        let position = inputs.position(|other| other.0.is(buffer) && other.1 == spec).unwrap_or_else(|| {
            self.buffers.push(buffer.clone());
            if !self.op.inputs.is_full() {
                // The layout is cloned in place, because moving a value that has just been written stalls store
                // forwarding.
                self.op.inputs.push(Spec { dtype: spec.dtype, layout: Layout::SCALAR });
                self.op.inputs[self.buffers.len() - 1].layout.clone_from(&spec.layout);
            }
            self.buffers.len() - 1
        });
        position as u8
    }

    /// A dense layout for the result in the inputs' memory order, if those that are not broadcast all have the same
    /// order and it is not row-major.
    fn in_memory_order(&self) -> Option<Layout> {
        let mut views = self.op.inputs.iter().map(|spec| &spec.layout).filter(|view| !view.is_broadcast());
        let first = views.next().filter(|view| !view.is_contiguous())?;
        let order = first.memory_order();
        views.all(|view| view.memory_order() == order).then(|| Layout::dense_in_order(first.shape.clone(), &order))
    }
}

impl PendingChain {
    pub const MAX_TERMS: usize = 3;

    /// The chain that applies `last` to the `terms`, broadcast to `shape`. `last` is given the positions of the terms'
    /// values. The terms' own pending chains are fused in where they fit.
    pub fn new(
        op: &str,
        shape: &Shape,
        terms: &[Term],
        waiting: Waiting,
        last: impl Fn(&mut Chain, &[u8]),
    ) -> Result<Self> {
        let mut outcome = Ok(());
        let recording = Shared::reusing(|slot| {
            outcome = slot.get_or_insert_with(Recording::empty).record(op, shape, terms, waiting, &last);
        });
        outcome.map(|()| Self(recording))
    }

    /// The chain that copies a tensor's elements, broadcast to `shape`.
    pub fn copy(op: &str, tensor: &Tensor, shape: &Shape, waiting: Waiting) -> Result<Self> {
        Self::new(op, shape, &[Term::Tensor(tensor)], waiting, |_, _| {})
    }

    fn inputs(&self) -> ArrayVec<&Buffer, { Chain::MAX_INPUTS }> {
        self.0.buffers.iter().map(|buffer| &**buffer).collect()
    }

    /// Mutable access to a chain that has just been made, and so has no other holder.
    fn edit(&mut self) -> Result<&mut Recording> {
        self.0.get_mut().ok_or_else(|| error!(Kernel, "a new chain is already shared"))
    }

    #[inline]
    pub fn evaluate(&self, device: &Device, waiting: Waiting) -> Result<Buffer> {
        let op = &self.0.op;
        let mut result = device.alloc(op.name, self.0.output().bytes())?;
        device.run_into(op, &self.inputs(), std::slice::from_mut(&mut result), waiting)?;
        device.audit(op.name, &result).map(|()| result)
    }

    /// Runs the chain in place and gives the overwritten buffer, if an input has the result's size, dtype and layout
    /// and nothing else holds it. The chain must not run again after that. After an error, the chain is unchanged.
    pub fn overwrite_an_input(&mut self, device: &Device) -> Result<Option<Shared<Buffer>>> {
        let may_overwrite = self.0.buffers.iter().any(Shared::is_alone);
        let Some(Recording { op, buffers }) = may_overwrite.then(|| self.0.get_mut()).flatten() else {
            return Ok(None);
        };
        let output = &op.outputs[0];
        let suits = |(buffer, spec): (&mut Shared<Buffer>, &Spec)| {
            buffer.exclusive().is_some_and(|buffer| buffer.bytes == output.bytes())
                && spec.dtype == output.dtype
                && spec.layout.coincides_with(&output.layout)
        };
        let Some(position) = buffers.iter_mut().zip(&op.inputs).position(suits) else {
            return Ok(None);
        };
        let (before, rest) = buffers.split_at_mut(position);
        let (suited, after) = rest.split_at_mut(1);
        let Some(target) = suited[0].exclusive().filter(|_| device.can_run_over_an_input()) else {
            return Ok(None);
        };
        let others = before.iter().chain(&*after).map(|buffer| &**buffer);
        device.run_over(op, &others.collect::<ArrayVec<_, { Chain::MAX_INPUTS }>>(), position, target)?;
        Ok(Some(buffers[position].clone()))
    }

    /// Runs the chain now, into a view of `target` that has the chain's shape and dtype.
    pub fn write_into(mut self, device: &Device, target: &mut Buffer, view: Layout) -> Result<()> {
        let recording = self.edit()?;
        recording.chain_mut().owns_last_word = false;
        recording.op.outputs[0].layout = view;
        device.run_into(&self.0.op, &self.inputs(), std::slice::from_mut(target), Waiting::Allowed)
    }

    /// Runs the chain now, into a new dense tensor.
    pub fn run(&self, device: &Device, waiting: Waiting) -> Result<Tensor> {
        Ok(Tensor::from_buffer(self.evaluate(device, waiting)?, self.0.output().clone(), device))
    }

    pub fn may_fall_back(&self, device: &Device) -> bool {
        let has_f64 = self.0.chain().steps.iter().any(|step| step.dtype() == DType::F64);
        let input_bytes = self.0.buffers.iter().map(|buffer| buffer.bytes);
        device.may_fall_back(has_f64, input_bytes.chain([self.0.output().bytes()]))
    }

    /// A tensor whose storage is this chain, to be run when its values are needed.
    pub fn defer(mut self, device: &Device) -> Result<Tensor> {
        device.check_alive()?;
        // If fallback is denied, the error must come from the call that asked for the op, not from a later read.
        if device.denies_fallback() && self.may_fall_back(device) {
            return self.run(device, Waiting::Allowed);
        }
        if device.keeps_memory_order()
            && let Some(layout) = self.0.in_memory_order()
        {
            self.edit()?.op.outputs[0].layout = layout;
        }
        Ok(Tensor { spec: self.0.output().clone(), storage: Shared::new(Storage::deferred(self, device)) })
    }
}
