//! The arithmetic that the functions of `math` need, on one vector or on several that are interleaved.
//!
//! A function of one vector is a long chain of dependent instructions, longer than a core's out-of-order window.
//! Interleaving several vectors gives the core independent instructions to overlap, and changes no lane's result.

use std::ops::{Add, Div, Mul, Sub};

use crate::backend::cpu::tuned::simd::{Table, Vector};

/// A vector, or a [`Pair`] of them. Each method does what the method of [`Vector`] with the same name does.
pub(in crate::backend::cpu::tuned) trait Arithmetic:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const HAS_TABLES: bool;
    type Mask: Copy;

    fn splat(value: f32) -> Self;
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn product_error(self, factor: Self) -> Self;
    fn at_least(self, floor: Self) -> Self;
    fn at_most(self, ceiling: Self) -> Self;
    fn pinned(self) -> Self;
    fn abs(self) -> Self;
    fn with_sign_of(self, other: Self) -> Self;
    fn scale(self, exponent: Self) -> Self;
    fn less_than(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self;
    fn all(mask: Self::Mask) -> bool;
    fn look_up(self, table: &Table) -> Self;
}

#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Pair<L>(pub L, pub L);

pub(in crate::backend::cpu::tuned) type Quad<L> = Pair<Pair<L>>;

/// Defines the methods whose operands and result are all `Self`, for a vector and for a pair.
macro_rules! methods {
    ($kind:ident) => {
        methods!($kind: pinned(), product_error(factor), at_least(floor), at_most(ceiling), abs(),
            with_sign_of(other), scale(exponent));
    };
    (vector: $($method:ident($($operand:ident),*)),*) => {$(
        #[inline(always)]
        fn $method(self, $($operand: Self),*) -> Self {
            Vector::$method(self, $($operand),*)
        }
    )*};
    (pair: $($method:ident($($operand:ident),*)),*) => {$(
        #[inline(always)]
        fn $method(self, $($operand: Self),*) -> Self {
            Self(self.0.$method($($operand.0),*), self.1.$method($($operand.1),*))
        }
    )*};
}

impl<V: Vector> Arithmetic for V {
    const HAS_TABLES: bool = V::HAS_TABLES;
    type Mask = V::Mask;
    methods!(vector);
    methods!(vector: mul_add(factor, addend));

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Vector::splat(value)
    }

    #[inline(always)]
    fn less_than(self, other: Self) -> V::Mask {
        Vector::less_than(self, other)
    }

    #[inline(always)]
    fn select(mask: V::Mask, on_true: Self, on_false: Self) -> Self {
        Vector::select(mask, on_true, on_false)
    }

    #[inline(always)]
    fn all(mask: V::Mask) -> bool {
        <V as Vector>::all(mask)
    }

    #[inline(always)]
    fn look_up(self, table: &Table) -> Self {
        Vector::look_up(self, table)
    }
}

impl<L: Arithmetic> Arithmetic for Pair<L> {
    const HAS_TABLES: bool = L::HAS_TABLES;
    type Mask = [L::Mask; 2];
    methods!(pair);

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add(factor.0, addend.0).pinned(), self.1.mul_add(factor.1, addend.1).pinned())
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(L::splat(value), L::splat(value))
    }

    #[inline(always)]
    fn less_than(self, other: Self) -> Self::Mask {
        [self.0.less_than(other.0), self.1.less_than(other.1)]
    }

    #[inline(always)]
    fn select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self {
        Self(L::select(mask[0], on_true.0, on_false.0), L::select(mask[1], on_true.1, on_false.1))
    }

    #[inline(always)]
    fn all(mask: Self::Mask) -> bool {
        L::all(mask[0]) & L::all(mask[1])
    }

    #[inline(always)]
    fn look_up(self, table: &Table) -> Self {
        Self(self.0.look_up(table), self.1.look_up(table))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<L: Arithmetic> $operator for Pair<L> {
            type Output = Self;
            methods!(pair: $method(other));
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);
