//! Exact products of 8-bit matrices, and the way from their sums back to floats.

use super::{Chain, Epilogue, Function, Kind, Matmul, Op, Plan, Slot, Spec, Step};
use crate::error::ensure;
use crate::layout::Shape;
use crate::{DType, Result};

const NAME: &str = "quantized_matmul";

/// What gives 8-bit operands their meaning.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantization<Operand> {
    /// Taken from each side first: one for each row of the left, and one for each column of the right.
    pub zeros: [Option<Operand>; 2],
    /// F32, one for each column. With it the result is F32, and without it I32.
    pub scale: Option<Operand>,
}

impl<Operand> Quantization<Operand> {
    pub const NONE: Self = Self { zeros: [None, None], scale: None };

    pub fn map<Other>(self, mut convert: impl FnMut(Operand) -> Other) -> Quantization<Other> {
        Quantization { zeros: self.zeros.map(|zero| zero.map(&mut convert)), scale: self.scale.map(convert) }
    }
}

/// The inputs are those of a [`Matmul`], then the zero points with the shapes of their sides, and the scale `[n]`.
/// The scale, the bias, the activation and the residual are applied in that order, and each is rounded.
#[derive(Clone, Debug)]
pub(crate) struct QuantizedMatmul {
    /// The operands' positions among the inputs.
    pub quantization: Quantization<usize>,
    pub epilogue: Epilogue<usize>,
}

impl QuantizedMatmul {
    /// `a` and `b` are U8 or I8, are not empty, have rank 2 or more, and agree on the inner size. Only a product with a
    /// scale has an epilogue.
    #[cfg_attr(not(feature = "onnx"), allow(dead_code, reason = "only ONNX models are quantised"))]
    pub fn op(a: &Spec, b: &Spec, quantization: Quantization<&Spec>, epilogue: Epilogue<&Spec>) -> Result<Op> {
        for float in [quantization.scale, epilogue.bias, epilogue.residual].into_iter().flatten() {
            float.expect_dtype(NAME, DType::F32)?;
        }
        let mut op = Matmul::op(NAME, a, b, epilogue)?;
        let (mut positions, rank) = (op.inputs.len().., op.outputs[0].layout.rank());
        for (side, zero) in quantization.zeros.into_iter().enumerate() {
            let Some(zero) = zero else { continue };
            zero.expect_dtype(NAME, op.inputs[side].dtype)?;
            let layout = zero.layout.broadcast_to(NAME, op.inputs[side].shape())?;
            let inner = rank - 1 - side;
            ensure!(
                layout.shape[inner] == 1 || layout.strides[inner] == 0,
                Unsupported,
                "{NAME}: the zero points {:?} vary along the inner axis; subtract them first",
                zero.shape()
            );
            op.inputs.push(zero.viewed(layout));
        }
        if let Some(scale) = quantization.scale {
            let columns = Shape::from_iter([op.outputs[0].shape()[rank - 1]]);
            op.inputs.push(scale.viewed(scale.layout.broadcast_to(NAME, &columns)?));
        }
        op.outputs[0].dtype = if quantization.scale.is_some() { DType::F32 } else { DType::I32 };
        let quantization = quantization.map(|_| positions.next().unwrap_or_default());
        op.kind = Kind::QuantizedMatmul(Self { quantization, epilogue: epilogue.positions() });
        Ok(op)
    }

    /// It has no shader of its own: it is a product in I32, between two sets of elementwise ops.
    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let mut product = op.clone();
        product.inputs.truncate(2);
        product.outputs[0].dtype = DType::I32;
        product.kind = Kind::Matmul(Matmul { epilogue: Epilogue::NONE });
        let sides = [0, 1].map(|side| {
            let mut steps = Steps::new(op.inputs[side].clone(), Slot::Input(side), DType::I32);
            steps.combine("sub", op, self.quantization.zeros[side]);
            product.inputs[side] = Spec::dense(DType::I32, op.inputs[side].shape().clone());
            let widened = plan.temporary(DType::I32, op.inputs[side].layout.len());
            steps.plan(plan, product.inputs[side].clone(), widened);
            widened
        });
        if self.quantization.scale.is_none() {
            return plan.include(&product, &sides, &[Slot::Output(0)]);
        }
        let sums = plan.temporary(DType::I32, op.outputs[0].layout.len());
        plan.include(&product, &sides, &[sums]);
        let mut steps = Steps::new(product.outputs[0].clone(), sums, DType::F32);
        steps.combine("mul", op, self.quantization.scale);
        steps.combine("add", op, self.epilogue.bias);
        if let Some(function) = self.epilogue.activation {
            steps.value = steps.chain.push_call(function, &[steps.value]);
        }
        steps.combine("add", op, self.epilogue.residual);
        steps.plan(plan, op.outputs[0].clone(), Slot::Output(0));
    }
}

/// A chain in the making, which works on one value in one dtype.
struct Steps {
    chain: Chain,
    value: u8,
    dtype: DType,
    specs: Vec<Spec>,
    slots: Vec<Slot>,
}

impl Steps {
    fn new(first: Spec, slot: Slot, dtype: DType) -> Self {
        let mut steps = Self { chain: Chain::default(), value: 0, dtype, specs: Vec::new(), slots: Vec::new() };
        steps.value = steps.load(first, slot);
        steps
    }

    fn load(&mut self, spec: Spec, slot: Slot) -> u8 {
        let (dtype, is_cast) = (self.dtype, spec.dtype != self.dtype);
        let argument = self.chain.push(Step::Load { input: self.specs.len() as u8, dtype: spec.dtype });
        self.specs.push(spec);
        self.slots.push(slot);
        if is_cast { self.chain.push(Step::Cast { argument, dtype }) } else { argument }
    }

    /// Combines the value with one of the op's inputs, if it has that one. It may lack leading axes.
    fn combine(&mut self, function: &'static str, op: &Op, input: Option<usize>) {
        let Some(input) = input else { return };
        let (mut spec, shape) = (op.inputs[input].clone(), self.specs[0].shape().clone());
        (spec.layout.rank()..shape.len()).for_each(|_| spec.layout.strides.insert(0, 0));
        spec.layout.shape = shape;
        let other = self.load(spec, Slot::Input(input));
        self.value = self.chain.push_call(Function::known(function, self.dtype), &[self.value, other]);
    }

    fn plan(self, plan: &mut Plan, output: Spec, slot: Slot) {
        plan.include(&self.chain.into_op(self.specs, output), &self.slots, &[slot]);
    }
}
