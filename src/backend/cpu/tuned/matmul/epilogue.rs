//! The epilogue of a product or a convolution: a bias, an activation and a residual.
//!
//! The CPU has it in two forms. [`Epilogue::apply`] makes one pass over a finished block of any dtype while that is
//! still in cache. [`RegisterEpilogue`] does the commonest F32 cases before a tile's sums are stored.

use super::RegisterEpilogue;
use super::sums::{Sums, with_sums};
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::math;
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::backend::cpu::tuned::simd::{each_vector, with_vector};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::backend::cpu::tuned) enum Activation {
    Relu,
    Gelu,
    GeluTanh,
    Silu,
}

/// `activation(product + bias) + residual`. The bias and the residual are broadcast to the product's shape.
#[derive(Clone, Copy, Default)]
pub(in crate::backend::cpu::tuned) struct Epilogue {
    pub bias: Option<Matrix>,
    pub activation: Option<Activation>,
    pub residual: Option<Matrix>,
    /// Makes it `activation(product + bias + residual)` instead.
    pub activates_last: bool,
}

impl Epilogue {
    /// Changes the views of the bias and the residual.
    #[inline(always)]
    pub fn map(self, change: impl Fn(Matrix) -> Matrix) -> Self {
        Self { bias: self.bias.map(&change), residual: self.residual.map(&change), ..self }
    }

    /// Whether [`Self::apply`] can finish sums of this dtype. Only F32 has activations other than ReLU.
    pub fn supports(&self, sums: DType) -> bool {
        sums == DType::F32 || self.activation.is_none_or(|activation| activation == Activation::Relu)
    }

    /// The same epilogue in the form that F32 kernels apply in registers, if it has one.
    #[inline]
    pub fn in_registers(&self) -> Option<RegisterEpilogue> {
        let relu = self.activation == Some(Activation::Relu) && (self.activates_last || self.residual.is_none());
        let suits = (relu || self.activation.is_none())
            && self.bias.is_none_or(|bias| bias.has_f32_rows() && bias.row_stride == 0)
            && self.residual.is_none_or(Matrix::has_f32_rows);
        let start = |matrix: Option<Matrix>| matrix.map(|matrix| matrix.row(0));
        suits.then(|| RegisterEpilogue { bias: start(self.bias), residual: start(self.residual), relu })
    }

    /// Applies the epilogue in place to the block of `output` that has this first element and this size.
    ///
    /// # Safety
    /// Each matrix has that block, and no other thread uses the output's. The output has adjacent columns, and a dtype
    /// that the epilogue [supports](Self::supports). The others have that dtype too, or a half type if it is F32.
    pub unsafe fn apply(&self, isa: Isa, output: Matrix, [row, column]: [usize; 2], size: [usize; 2]) {
        if self.bias.is_none() && self.activation.is_none() && self.residual.is_none() {
            return;
        }
        let (block, output) = (self.map(|matrix| matrix.at(row, column)), output.at(row, column));
        macro_rules! activated {
            ($dispatch:ident!($($arguments:expr),*), $function:path) => {
                // SAFETY: the caller vouches for the block, and `S` has the output's dtype.
                $dispatch!($($arguments),*, S => unsafe {
                    block.apply_with::<S>(output, size, #[inline(always)] |x| $function(x))
                })
            };
        }
        match self.activation {
            None => activated!(with_sums!(isa, output.dtype), std::convert::identity),
            Some(Activation::Relu) => activated!(with_sums!(isa, output.dtype), Sums::relu),
            Some(Activation::Gelu) => activated!(with_vector!(isa), math::gelu),
            Some(Activation::GeluTanh) => activated!(with_vector!(isa), math::gelu_tanh),
            Some(Activation::Silu) => activated!(with_vector!(isa), math::silu),
        }
    }

    /// # Safety
    /// The conditions of [`Self::apply`] hold for the block at the matrices' start, and `S` has the output's dtype.
    #[inline(always)]
    unsafe fn apply_with<S: Sums>(self, output: Matrix, [rows, columns]: [usize; 2], activate: impl Fn(S) -> S) {
        for row in 0..rows {
            // SAFETY: `row` and each vector's columns lie within the block.
            unsafe {
                let bias = Addend::<S>::new(self.bias, output.dtype, row);
                let residual = Addend::<S>::new(self.residual, output.dtype, row);
                let output = output.row::<S::Item>(row).cast_mut();
                macro_rules! apply_to_row {
                    ($bias:expr, $before:expr, $after:expr) => {
                        each_vector::<S>(
                            columns,
                            #[inline(always)]
                            |column, count| {
                                let at = output.wrapping_add(column);
                                let value = $bias.add_to(S::read(at, count), column, count);
                                let value = activate($before.add_to(value, column, count));
                                $after.add_to(value, column, count).write(at, count);
                            },
                        )
                    };
                }
                match (bias, residual) {
                    // A linear layer's case has a loop with no branches, which the compiler can vectorise for F64.
                    (Addend::Dense(bias), Addend::None) => {
                        apply_to_row!(Addend::Dense(bias), Addend::None, Addend::None)
                    }
                    _ if self.activates_last => apply_to_row!(bias, residual, Addend::None),
                    _ => apply_to_row!(bias, Addend::None, residual),
                }
            }
        }
    }
}

/// A row of the bias or the residual. The usual layouts are told apart once, before the loop over the row.
#[derive(Clone, Copy)]
enum Addend<S: Sums> {
    None,
    Constant(S),
    Dense(*const S::Item),
    Other(Matrix),
}

impl<S: Sums> Addend<S> {
    /// # Safety
    /// The matrix has this row, and `dtype` is that of `S`.
    #[inline(always)]
    unsafe fn new(matrix: Option<Matrix>, dtype: DType, row: usize) -> Self {
        let Some(matrix) = matrix else {
            return Self::None;
        };
        match (matrix.dtype == dtype, matrix.column_stride) {
            // SAFETY: the row's first element exists, and has the dtype of `S`.
            (true, 0) => Self::Constant(unsafe { S::broadcast(matrix.row(row)) }),
            (true, 1) => Self::Dense(matrix.row(row)),
            _ => Self::Other(matrix.at(row, 0)),
        }
    }

    /// # Safety
    /// The row has `count` elements from `column` on.
    #[inline(always)]
    unsafe fn add_to(self, value: S, column: usize, count: usize) -> S {
        // SAFETY: each arm reads only those `count` elements.
        unsafe {
            match self {
                Self::None => value,
                Self::Constant(constant) => value + constant,
                Self::Dense(row) => value + S::read(row.wrapping_add(column), count),
                Self::Other(row) => value + S::read_strided(row, column, count),
            }
        }
    }
}

/// Moves a block of sums from scratch memory to the output, or with `accumulate` adds it to what is there.
///
/// # Safety
/// Both matrices have the block, adjacent columns, and one dtype of 4 or 8 bytes. Rows of F32 sums are padded to
/// whole vectors, and no other thread uses the output's block.
pub(super) unsafe fn store_sums(isa: Isa, sums: Matrix, [rows, columns]: [usize; 2], output: Matrix, accumulate: bool) {
    with_sums!(isa, output.dtype, S => for row in 0..rows {
        let (from, to) = (sums.row::<<S as Lanes>::Item>(row), output.row::<<S as Lanes>::Item>(row).cast_mut());
        // SAFETY: the sums have a whole vector here, the output has `count` elements, and `S` has their dtype.
        each_vector::<S>(columns, #[inline(always)] |column, count| unsafe {
            let (sum, to) = (S::read(from.wrapping_add(column), S::COUNT), to.wrapping_add(column));
            if accumulate { sum + S::read(to, count) } else { sum }.write(to, count);
        });
    })
}
