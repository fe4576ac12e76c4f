//! The epilogue of a matmul or a convolution: the bias, activation and residual that it applies before it stores a result.
//!
//! [`Epilogue`] is the one description. Each kernel language has one form of it that runs inside a product's kernel:
//! `shaders/epilogue.wgsl`, `kernels/epilogue.cuh`, and the CPU's GEMM. [`Epilogue::append_to`] is the generic form, an
//! elementwise chain, for sums that are already in memory.

use super::elementwise::ChainBuilder;
use super::shader::{Access, Def, ShaderFile, shader_file};
use super::{Function, Op, ShaderLaunch, Slot, Spec};

pub(super) static EPILOGUE: ShaderFile = shader_file!("epilogue.wgsl");
pub(super) static RESULTS: ShaderFile = shader_file!("results.wgsl");

/// Computes `activation(product + bias) + residual` in the dtype of the sums, so a half-precision result is rounded once.
///
/// `Operand` is whatever stands for a tensor at the layer that holds it: a `&Tensor`, a `&Spec`, or a position among
/// an op's inputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Epilogue<Operand> {
    /// One value for each column of a matmul, or for each output channel of a convolution.
    pub bias: Option<Operand>,
    /// A unary function.
    pub activation: Option<&'static Function>,
    /// A tensor that is broadcast to the result's shape.
    pub residual: Option<Operand>,
    /// Makes the epilogue `activation(product + bias + residual)`, as at the end of a ResNet's block.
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

    /// The bias and then the residual, which is their order among an op's inputs.
    pub fn operands(self) -> impl Iterator<Item = Operand> {
        self.bias.into_iter().chain(self.residual)
    }

    /// The positions that the operands have among an op's inputs, when they start at `first`.
    pub(super) fn positions(self, first: usize) -> Epilogue<usize> {
        let mut positions = first..;
        self.map(|_| positions.next().unwrap_or_default())
    }
}

impl Epilogue<&Spec> {
    /// Adds the epilogue's steps to a chain whose value is the product. The chain gains [`Self::operands`] as inputs.
    pub(super) fn append_to(self, chain: ChainBuilder) -> ChainBuilder {
        let (before, after) = if self.activates_last { (None, self.activation) } else { (self.activation, None) };
        chain.combine("add", self.bias).apply(before).combine("add", self.residual).apply(after)
    }
}

impl Epilogue<usize> {
    /// Gives a launch the bindings and the constants that `shaders/epilogue.wgsl` needs.
    pub(super) fn bind(self, launch: ShaderLaunch, op: &Op) -> ShaderLaunch {
        self.bind_for(launch, op, [Access::Read; 2])
    }

    /// As [`Self::bind`], for a shader that stores through `shaders/results.wgsl`. It also binds `out` to `target`.
    ///
    /// The columns of the shader's blocks run along `axis` of the output, which it covers in runs of `columns`.
    pub(super) fn bind_blocks(
        self,
        launch: ShaderLaunch,
        op: &Op,
        (target, output): (Slot, &Spec),
        [axis, columns]: [usize; 2],
    ) -> ShaderLaunch {
        let has_vectors = |spec: &Spec, axis| columns.is_multiple_of(4) && spec.has_vectors_along(axis);
        let read = |input: Option<usize>, axis| match input {
            Some(input) if has_vectors(&op.inputs[input], axis) => Access::ReadVector,
            _ => Access::ReadStrided,
        };
        let (store, write) = match has_vectors(output, axis) {
            true => ("store_vec4", Access::WriteVector),
            false => ("store_each", Access::Write),
        };
        self.bind_for(launch, op, [read(self.bias, 0), read(self.residual, axis)])
            .bind("out", target, output.dtype, write)
            .define(Def::Link(&RESULTS))
            .define(Def::Forward("store_row", store))
    }

    fn bind_for(self, launch: ShaderLaunch, op: &Op, [bias, residual]: [Access; 2]) -> ShaderLaunch {
        let dtype_of = |input: Option<usize>| op.inputs[input.unwrap_or(0)].dtype;
        launch
            .bind_optional("bias", self.bias.map(Slot::Input), dtype_of(self.bias), bias)
            .bind_optional("residual", self.residual.map(Slot::Input), dtype_of(self.residual), residual)
            .flag("ACTIVATES_LAST", self.activates_last)
            .define(Def::Forward("activation", self.activation.map_or("no_activation", |function| function.name)))
    }
}
