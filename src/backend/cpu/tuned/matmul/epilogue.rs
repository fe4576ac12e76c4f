//! What is done to a block of a product while it is still in cache.

use super::Finish;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::math;
use crate::backend::cpu::tuned::matrix::{Format, Matrix, Target, with_float};
use crate::backend::cpu::tuned::simd::{Vector, each_vector, with_vector};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::backend::cpu::tuned) enum Activation {
    Relu,
    Gelu,
    GeluTanh,
    Silu,
}

/// `activation(product + bias) + residual`. Both matrices have the product's shape.
#[derive(Clone, Copy, Default)]
pub(in crate::backend::cpu::tuned) struct Epilogue {
    pub bias: Option<Matrix>,
    pub activation: Option<Activation>,
    pub residual: Option<Matrix>,
    /// The activation follows the residual instead.
    pub activates_last: bool,
}

impl Epilogue {
    pub fn map(self, change: impl Fn(Matrix) -> Matrix) -> Self {
        Self { bias: self.bias.map(&change), residual: self.residual.map(&change), ..self }
    }

    /// The same from the first element on, if kernels can do it before they store their sums.
    #[inline]
    pub fn in_registers(&self) -> Option<Finish> {
        let rectifies = self.activation == Some(Activation::Relu) && (self.activates_last || self.residual.is_none());
        let suits = (rectifies || self.activation.is_none())
            && self.bias.is_none_or(|bias| bias.has_f32_rows() && bias.row_step == 0)
            && self.residual.is_none_or(Matrix::has_f32_rows);
        let start = |matrix: Option<Matrix>| matrix.map(|matrix| matrix.row(0));
        suits.then(|| Finish { bias: start(self.bias), residual: start(self.residual), rectifies })
    }

    /// Finishes the block of `output` that has this first element and size.
    ///
    /// # Safety
    /// Each matrix has that block, and nothing else uses the output's.
    pub unsafe fn apply(&self, isa: Isa, output: Target, [row, column]: [usize; 2], size: [usize; 2]) {
        if self.bias.is_none() && self.activation.is_none() && self.residual.is_none() {
            return;
        }
        let (block, output) = (self.map(|matrix| matrix.at(row, column)), output.at(row, column));
        macro_rules! activated {
            ($function:path) => {
                // SAFETY: the contract is the same.
                with_vector!(isa, V => unsafe { block.finish::<V>(output, size, #[inline(always)] |x| $function(x)) })
            };
        }
        match self.activation {
            None => activated!(std::convert::identity),
            Some(Activation::Relu) => activated!(math::relu),
            Some(Activation::Gelu) => activated!(math::gelu),
            Some(Activation::GeluTanh) => activated!(math::gelu_tanh),
            Some(Activation::Silu) => activated!(math::silu),
        }
    }

    #[inline(always)]
    unsafe fn finish<V: Vector>(self, output: Target, [rows, columns]: [usize; 2], activate: impl Fn(V) -> V) {
        for row in 0..rows {
            // SAFETY: these elements are in the block.
            unsafe {
                let (bias, residual) = (Addend::new(self.bias, row), Addend::new(self.residual, row));
                let (early, late) =
                    if self.activates_last { (residual, Addend::None) } else { (Addend::None, residual) };
                let output = output.at(row, 0).start;
                each_vector::<V>(
                    columns,
                    #[inline(always)]
                    |column, count| {
                        let at = output.wrapping_add(column);
                        let value = bias.add_to(V::load_first(at, count), column, count);
                        late.add_to(activate(early.add_to(value, column, count)), column, count).store_first(at, count);
                    },
                );
            }
        }
    }
}

/// A row of the bias or the residual, with the usual layouts told apart before its loop.
#[derive(Clone, Copy)]
enum Addend {
    None,
    Constant(f32),
    Dense(*const f32),
    Other(Matrix),
}

impl Addend {
    #[inline(always)]
    unsafe fn new(matrix: Option<Matrix>, row: usize) -> Self {
        let Some(matrix) = matrix else {
            return Self::None;
        };
        match (matrix.format, matrix.column_step) {
            // SAFETY: the caller has this row.
            (Format::F32, 0) => Self::Constant(unsafe { *matrix.row(row) }),
            (Format::F32, 1) => Self::Dense(matrix.row(row)),
            _ => Self::Other(matrix.at(row, 0)),
        }
    }

    #[inline(always)]
    unsafe fn add_to<V: Vector>(self, value: V, column: usize, count: usize) -> V {
        // SAFETY: the caller stays within the row.
        unsafe {
            match self {
                Self::None => value,
                Self::Constant(constant) => value + V::splat(constant),
                Self::Dense(row) => value + V::load_first(row.wrapping_add(column), count),
                Self::Other(row) => value + with_float!(row.format, T => row.load::<V, T>(0, column, count)),
            }
        }
    }
}
