//! The types in which products are summed, so that the epilogue and the GEMV loops are written once for all dtypes.
//!
//! For F32 that type is a SIMD [`Vector`]. For F64 and the integers it is one number, and the compiler vectorises the
//! loops. Integer sums wrap, which makes I32 and U32 the same.

use std::num::Wrapping;

use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::math;
use crate::backend::cpu::tuned::matrix::{Matrix, with_float};
use crate::backend::cpu::tuned::simd::Vector;

/// What products need beyond [`Lanes`]. The provided methods are those of a single number.
pub(super) trait Sums: Lanes {
    /// `self + left × right`.
    #[inline(always)]
    fn plus_product(self, left: Self, right: Self) -> Self {
        self + left * right
    }

    /// NaN stays NaN. Adding zero turns -0 into 0.
    #[inline(always)]
    fn relu(self) -> Self {
        self.if_less(Self::of(0.0), Self::of(0.0), self) + Self::of(0.0)
    }

    /// Loads one element into every lane.
    ///
    /// # Safety
    /// The element is readable.
    #[inline(always)]
    unsafe fn broadcast(from: *const Self::Item) -> Self {
        // SAFETY: a single number reads only that element.
        unsafe { Self::read(from, 1) }
    }

    /// Loads `count` elements of a matrix's first row, at any stride, followed by zeros.
    ///
    /// # Safety
    /// They are readable, and the matrix has this type's dtype, or a half type if that is F32.
    #[inline(always)]
    unsafe fn read_strided(row: Matrix, column: usize, count: usize) -> Self {
        // SAFETY: a single number reads only the first of those elements.
        unsafe { Self::read(row.element(0, column), count) }
    }
}

impl Sums for f64 {}
impl Sums for Wrapping<i32> {}
impl Sums for Wrapping<i64> {}

impl<V: Vector> Sums for V {
    #[inline(always)]
    fn plus_product(self, left: Self, right: Self) -> Self {
        left.mul_add(right, self)
    }

    #[inline(always)]
    fn relu(self) -> Self {
        math::relu(self)
    }

    #[inline(always)]
    unsafe fn broadcast(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the element.
        V::splat(unsafe { from.read() })
    }

    #[inline(always)]
    unsafe fn read_strided(row: Matrix, column: usize, count: usize) -> Self {
        // SAFETY: the caller vouches for the elements, and `T` is their type.
        with_float!(row.dtype, T => unsafe { row.load::<V, T>(0, column, count) })
    }
}

/// Evaluates an expression, compiled for an instruction set, with `$sums` as the [`Sums`] of F64, I64, I32 or U32.
macro_rules! with_number {
    ($isa:expr, $dtype:expr, $sums:ident => $body:expr) => {
        match $dtype {
            crate::DType::F64 => super::sums::with_number!(@ f64, $isa, $sums, $body),
            crate::DType::I64 => super::sums::with_number!(@ std::num::Wrapping<i64>, $isa, $sums, $body),
            _ => super::sums::with_number!(@ std::num::Wrapping<i32>, $isa, $sums, $body),
        }
    };
    (@ $number:ty, $isa:expr, $sums:ident, $body:expr) => {{
        type $sums = $number;
        $isa.vectorize(#[inline(always)] || $body)
    }};
}

/// Like `with_number`, but it also takes F32.
macro_rules! with_sums {
    ($isa:expr, $dtype:expr, $sums:ident => $body:expr) => {
        match $dtype {
            crate::DType::F32 => with_vector!($isa, $sums => $body),
            dtype => super::sums::with_number!($isa, dtype, $sums => $body),
        }
    };
}
pub(super) use {with_number, with_sums};
