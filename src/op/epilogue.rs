//! What follows a product in the same launch, and the sum of a product that was cut along its inner axis.

use super::shader::{Def, ShaderFile, shader_file};
use super::{Chain, Function, Launch, Op, Plan, Reduce, Slot, Spec, Step};
use crate::layout::{Layout, Shape};

pub(super) static EPILOGUE: ShaderFile = shader_file!("epilogue.wgsl");

/// What follows a float product: `activation(product + bias) + residual`, rounded once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Epilogue<Operand> {
    /// One value for each column of a matmul, or each output channel of a convolution.
    pub bias: Option<Operand>,
    /// A unary function.
    pub activation: Option<&'static Function>,
    /// Broadcast to the result.
    pub residual: Option<Operand>,
    /// The activation follows the residual instead. Only a convolution has this.
    pub activates_last: bool,
}

impl<Operand> Epilogue<Operand> {
    pub const NONE: Self = Self { bias: None, activation: None, residual: None, activates_last: false };

    pub fn map<Other>(self, mut convert: impl FnMut(Operand) -> Other) -> Epilogue<Other> {
        Epilogue {
            bias: self.bias.map(&mut convert),
            activation: self.activation,
            residual: self.residual.map(convert),
            activates_last: self.activates_last,
        }
    }

    /// The operands' positions among an op's inputs, where they follow the product's two.
    pub(super) fn positions(self) -> Epilogue<usize> {
        let mut positions = 2..;
        self.map(|_| positions.next().unwrap_or_default())
    }
}

impl Epilogue<usize> {
    /// Gives a launch what `shaders/epilogue.wgsl` needs.
    pub(super) fn bind(self, launch: Launch, op: &Op) -> Launch {
        let dtype_of = |input: Option<usize>| op.inputs[input.unwrap_or(0)].dtype;
        launch
            .optional_input("bias", self.bias.map(Slot::Input), dtype_of(self.bias))
            .optional_input("residual", self.residual.map(Slot::Input), dtype_of(self.residual))
            .flag("ACTIVATES_LAST", self.activates_last)
            .define(Def::Forward("activation", self.activation.map_or("no_activation", |function| function.name)))
    }

    /// Plans a product whose inner axis is in `parts`, and whose bias runs along `bias_axis` of the result.
    ///
    /// `product` makes its launch, given an epilogue and a target. With several parts it writes one result after
    /// another, and later launches sum them and apply the epilogue.
    pub(super) fn plan_product(
        self,
        op: &Op,
        plan: &mut Plan,
        parts: usize,
        bias_axis: usize,
        product: impl FnOnce(Self, Slot, &Spec) -> Launch,
    ) {
        let output = &op.outputs[0];
        if parts == 1 {
            return plan.push(product(self, Slot::Output(0), output));
        }
        let (dtype, len) = (output.dtype.widened(), output.layout.len());
        let (partials, sums) = (plan.temporary(dtype, parts * len), plan.temporary(dtype, len));
        let wide = Spec::dense(dtype, output.shape().clone());
        plan.push(product(Self::NONE, partials, &wide));
        plan.include(&Reduce::sum_of_parts(&Spec::dense(dtype, Shape::from_iter([parts, len]))), &[partials], &[sums]);

        let mut chain = Chain::copy(dtype);
        let (mut specs, mut slots) = (vec![wide], vec![sums]);
        let mut add = |chain: &mut Chain, value: u8, input: usize, layout: Layout| {
            let loaded = chain.push(Step::Load { input: specs.len() as u8, dtype: op.inputs[input].dtype });
            let widened = chain.push(Step::Cast { argument: loaded, dtype });
            specs.push(op.inputs[input].viewed(layout));
            slots.push(Slot::Input(input));
            chain.push_call(Function::known("add", dtype), &[value, widened])
        };
        let mut value = 0;
        if let Some(input) = self.bias {
            let bias = &op.inputs[input].layout;
            let strides =
                (0..output.layout.rank()).map(|axis| if axis == bias_axis { bias.strides[0] } else { 0 }).collect();
            value =
                add(&mut chain, value, input, Layout { shape: output.shape().clone(), strides, offset: bias.offset });
        }
        if let Some(function) = self.activation.filter(|_| !self.activates_last) {
            value = chain.push_call(function, &[value]);
        }
        if let Some(input) = self.residual {
            value = add(&mut chain, value, input, op.inputs[input].layout.clone());
        }
        if let Some(function) = self.activation.filter(|_| self.activates_last) {
            value = chain.push_call(function, &[value]);
        }
        chain.push(Step::Cast { argument: value, dtype: output.dtype });
        plan.include(&chain.into_op(specs, output.clone()), &slots, &[Slot::Output(0)]);
    }
}
