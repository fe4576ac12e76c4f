//! Compiles float arithmetic in [loose mode](crate::backend::cpu::interp::loose).

use naga::BinaryOperator::{self as Binary, Add, Divide, Modulo, Multiply, Subtract};
use naga::MathFunction as Math;

use super::Compiler;
use super::math::{Algebra, Scalars};
use crate::Result;
use crate::backend::cpu::interp::loose::LooseOps;
use crate::backend::cpu::interp::program::Reg;
use crate::backend::cpu::interp::{functions, operators};
use crate::error::ensure;
use crate::kernel::ScalarType;

impl Algebra<'_> {
    /// `None` unless the mode is loose and the kind is a float.
    pub fn loose_ops(&self) -> Option<LooseOps> {
        LooseOps::of(self.kind).filter(|_| self.code.is_loose)
    }

    /// In loose mode, flushes subnormals to zero. Otherwise returns `value` as it is.
    pub fn flushed(&mut self, value: &[Reg]) -> Vec<Reg> {
        self.loose_ops().map_or_else(|| value.to_vec(), |loose| self.code.map(loose.flush, &[value]))
    }

    pub fn loose_binary(&mut self, loose: &LooseOps, a: &[Reg], op: Binary, b: &[Reg]) -> Scalars {
        if op == Modulo {
            let quotient = self.binary(a, Divide, b)?;
            let whole = self.each(Math::Trunc, &[&quotient])?;
            return self.binary(b, Multiply, &whole).and_then(|taken| self.binary(a, Subtract, &taken));
        }
        let (a, b) = (self.flushed(a), self.flushed(b));
        let lane_op = if op == Divide { loose.divide } else { operators::binary(op, self.kind)? };
        let result = self.code.map(lane_op, &[&a, &b]);
        Some(if matches!(op, Add | Subtract | Multiply | Divide) { self.flushed(&result) } else { result })
    }

    pub fn loose_each(&mut self, loose: &LooseOps, function: Math, arguments: &[&[Reg]]) -> Scalars {
        match (function, arguments) {
            (Math::Fma, &[a, b, c]) => self.binary(a, Multiply, b).and_then(|product| self.binary(&product, Add, c)),
            (Math::Sqrt, _) => {
                let (one, inverse) = (self.number(1.0), self.each(Math::InverseSqrt, arguments)?);
                self.binary(&one, Divide, &inverse)
            }
            // These have an integer operand or result, which must not be flushed as a float.
            (Math::Ldexp | Math::Frexp, _) => Some(self.code.map(functions::math(function, self.kind)?, arguments)),
            _ => {
                let is_root = function == Math::InverseSqrt;
                let lane_op = if is_root { loose.inverse_sqrt } else { functions::math(function, self.kind)? };
                let flushed = Vec::from_iter(arguments.iter().map(|argument| self.flushed(argument)));
                let result = self.code.map(lane_op, &Vec::from_iter(flushed.iter().map(Vec::as_slice)));
                Some(self.flushed(&result))
            }
        }
    }
}

impl Compiler<'_> {
    /// In loose mode, refuses a float that folds to an infinity or a NaN. A compiler with fast math, such as Metal's,
    /// may put any value in its place.
    pub(super) fn expect_no_special_constant(&self, scalars: &[Reg], kind: ScalarType, span: naga::Span) -> Result<()> {
        let Some(loose) = LooseOps::of(kind).filter(|_| self.code.is_loose) else {
            return Ok(());
        };
        let source = &self.shader.source;
        ensure!(
            scalars.iter().filter_map(|&scalar| self.code.constant_value(scalar)).all(loose.is_finite),
            Kernel,
            "{}: an infinity or a NaN is a constant, at {}; take its bits from the uniform",
            source.name(),
            source.describe(span)
        );
        Ok(())
    }
}
