//! Deferral: elementwise ops are recorded as a chain over buffers that exist, and run as one launch when needed.

use std::sync::{Arc, Mutex, OnceLock};

use super::Tensor;
use crate::device::{Buffer, Waiting};
use crate::error::error;
use crate::layout::{Layout, Shape};
use crate::op::{Chain, Op, Spec, Step, position_or_push};
use crate::sync::lock;
use crate::{DType, Device, Result};

/// What views share: a buffer, or the recipe for a dense one.
pub(super) struct Storage {
    pub device: Device,
    buffer: OnceLock<Arc<Buffer>>,
    /// Taken away once `buffer` is set, which lets go of the inputs.
    recipe: Mutex<Option<Arc<Recipe>>>,
}

/// A flat chain, not a graph of nodes: nothing recurses, however many ops came before.
pub(super) struct Recipe {
    pub chain: Chain,
    /// Each is viewed with `shape`.
    inputs: Vec<(Arc<Buffer>, Spec)>,
    shape: Shape,
}

/// What an elementwise op is applied to.
#[derive(Clone, Copy)]
pub(super) enum Term<'a> {
    Tensor(&'a Tensor),
    /// As `Scalar::to_bits` gives it.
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

impl Storage {
    pub fn ready(buffer: Buffer, device: &Device) -> Self {
        Self { device: device.clone(), buffer: OnceLock::from(Arc::new(buffer)), recipe: Mutex::new(None) }
    }

    /// The buffer, launching its recipe if nobody has. Racing threads may both launch it; the first to end publishes.
    pub fn buffer(&self, waiting: Waiting) -> Result<&Arc<Buffer>> {
        if let Some(recipe) = self.pending() {
            let made = recipe.evaluate(&self.device, waiting)?;
            self.buffer.get_or_init(|| Arc::new(made));
            lock(&self.recipe).take();
        }
        self.buffer.get().ok_or_else(|| error!(Kernel, "a tensor has neither a buffer nor a recipe"))
    }

    fn pending(&self) -> Option<Arc<Recipe>> {
        if self.buffer.get().is_some() { None } else { lock(&self.recipe).clone() }
    }

    /// Whether making the buffer might fall back to the CPU, which waits for the device.
    pub fn may_fall_back(&self) -> bool {
        self.pending().is_some_and(|recipe| recipe.may_fall_back(&self.device))
    }

    /// The buffer, if it exists and nothing else holds it, the app included.
    pub fn exclusive(self: &mut Arc<Self>) -> Option<&mut Buffer> {
        Arc::get_mut(Arc::get_mut(self)?.buffer.get_mut()?).filter(|buffer| !buffer.is_lent())
    }
}

impl Recipe {
    /// The recipe for `last` of the `terms`, broadcast to `shape`. It takes in their own recipes where they fit.
    pub fn new(
        op: &str,
        shape: &Shape,
        terms: &[Term],
        waiting: Waiting,
        last: impl Fn(&mut Chain, &[u8]),
    ) -> Result<Self> {
        let device = terms.iter().find_map(|term| term.tensor().map(Tensor::device));
        let max_bindings = device.map_or(usize::MAX, Device::max_bindings);
        loop {
            let mut recipe = Self { chain: Chain::default(), inputs: Vec::new(), shape: shape.clone() };
            let positions = terms.iter().map(|&term| recipe.push(op, term, waiting)).collect::<Result<Vec<u8>>>()?;
            last(&mut recipe.chain, &positions);
            if recipe.chain.fits(recipe.inputs.len()) && recipe.inputs.len() < max_bindings {
                return Ok(recipe);
            }
            // Cut at the longest chain. With none left, an op on three terms always fits.
            let tensors = terms.iter().filter_map(Term::tensor);
            let pending = tensors.filter_map(|tensor| Some((tensor, tensor.storage.pending()?.chain.steps.len())));
            if let Some((tensor, _)) = pending.max_by_key(|&(_, steps)| steps) {
                tensor.storage.buffer(waiting)?;
            }
        }
    }

    /// The recipe for a tensor's own elements, broadcast to `shape`.
    pub fn copy(op: &str, tensor: &Tensor, shape: &Shape, waiting: Waiting) -> Result<Self> {
        Self::new(op, shape, &[Term::Tensor(tensor)], waiting, |_, _| {})
    }

    fn push(&mut self, op: &str, term: Term, waiting: Waiting) -> Result<u8> {
        let tensor = match term {
            Term::Constant(bits, dtype) => return Ok(self.chain.push_constant(bits, dtype)),
            Term::Tensor(tensor) => tensor,
        };
        // Through a view or a broadcast, a chain's work would be skipped or repeated, so then it runs first.
        if let Some(inner) = tensor.storage.pending()
            && inner.shape == self.shape
            && *tensor.layout() == Layout::dense(self.shape.clone())
        {
            let inputs: Vec<u8> = inner.inputs.iter().map(|input| self.push_input(input.clone())).collect();
            return Ok(self.chain.append(&inner.chain, &inputs));
        }
        let spec = tensor.spec.viewed(tensor.layout().broadcast_to(op, &self.shape)?);
        let input = self.push_input((tensor.storage.buffer(waiting)?.clone(), spec));
        Ok(self.chain.push(Step::Load { input, dtype: tensor.dtype() }))
    }

    fn push_input(&mut self, input: (Arc<Buffer>, Spec)) -> u8 {
        position_or_push(&mut self.inputs, input, |a, b| Arc::ptr_eq(&a.0, &b.0) && a.1 == b.1)
    }

    fn dense_spec(&self) -> Spec {
        Spec::dense(self.chain.steps.last().map_or(DType::Bool, Step::dtype), self.shape.clone())
    }

    /// The op that writes the result into `view`, and its input buffers.
    fn op(&self, view: Spec, owns_last_word: bool) -> (Op, Vec<&Buffer>) {
        let (buffers, specs) = self.inputs.iter().map(|(buffer, spec)| (&**buffer, spec.clone())).unzip();
        (Chain { owns_last_word, ..self.chain.clone() }.into_op(specs, view), buffers)
    }

    fn evaluate(&self, device: &Device, waiting: Waiting) -> Result<Buffer> {
        let (op, inputs) = self.op(self.dense_spec(), true);
        device.run(&op, &inputs, waiting)?.pop().ok_or_else(|| error!(Kernel, "{}: the op has no result", op.name))
    }

    /// Runs it now, into a view of `target` that has the recipe's shape and dtype.
    pub fn write_into(&self, device: &Device, target: &mut Buffer, view: Layout) -> Result<()> {
        let (op, inputs) = self.op(self.dense_spec().viewed(view), false);
        device.run_into(&op, &inputs, std::slice::from_mut(target), Waiting::Allowed)
    }

    /// Runs it now, into a new dense tensor.
    pub fn run(&self, device: &Device, waiting: Waiting) -> Result<Tensor> {
        Ok(Tensor::from_buffer(self.evaluate(device, waiting)?, self.dense_spec(), device))
    }

    fn may_fall_back(&self, device: &Device) -> bool {
        let has_f64 = self.chain.steps.iter().any(|step| step.dtype() == DType::F64);
        let input_bytes = self.inputs.iter().map(|(buffer, _)| buffer.bytes);
        device.may_fall_back(has_f64, input_bytes.chain([self.dense_spec().bytes()]))
    }

    /// The tensor that will be its result.
    pub fn defer(self, device: &Device) -> Result<Tensor> {
        device.check_alive()?;
        let spec = self.dense_spec();
        // A refusal must come from the call that asked for the op, not from a later read.
        if device.denies_fallback() && self.may_fall_back(device) {
            return self.run(device, Waiting::Allowed);
        }
        let storage =
            Storage { device: device.clone(), buffer: OnceLock::new(), recipe: Mutex::new(Some(Arc::new(self))) };
        Ok(Tensor { storage: Arc::new(storage), spec })
    }
}

impl Tensor {
    /// Launches the elementwise ops that this tensor still waits for, and returns it. It does not wait for the device.
    pub fn eval(&self) -> Result<Tensor> {
        self.device().check_alive()?;
        self.storage.buffer(Waiting::Allowed)?;
        Ok(self.clone())
    }
}
