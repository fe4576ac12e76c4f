//! Expands matrix products, and the built-in functions that are formulas over simpler ops, as the WGSL specification
//! defines them.

use naga::BinaryOperator::{self as Binary, Add, Divide, Less, LessEqual, Multiply, Subtract};
use naga::{MathFunction as Math, UnaryOperator};

use super::builder::Builder;
use super::operators;
use crate::backend::cpu::interp::functions;
use crate::backend::cpu::interp::lane_op::LaneOp;
use crate::backend::cpu::interp::program::Reg;
use crate::kernel::ScalarType;

/// Emits arithmetic on scalars of one kind. A method gives `None` if the kind has no such op.
///
/// A value is a list of scalar registers, column by column for a matrix. A scalar operand is broadcast.
pub(super) struct Algebra<'a> {
    pub code: &'a mut Builder,
    pub kind: ScalarType,
}

pub(super) type Scalars = Option<Vec<Reg>>;

impl Algebra<'_> {
    /// A constant of this kind.
    pub fn number(&mut self, value: f64) -> [Reg; 1] {
        [self.code.constant(match self.kind {
            ScalarType::F64 => value.to_bits(),
            ScalarType::F32 | ScalarType::F16 => (value as f32).to_bits().into(),
            _ => (value as i32 as u32).into(),
        })]
    }

    pub fn binary(&mut self, a: &[Reg], op: Binary, b: &[Reg]) -> Scalars {
        if let Some(loose) = self.loose_ops() {
            return self.loose_binary(&loose, a, op, b);
        }
        Some(self.code.map(operators::binary(op, self.kind)?, &[a, b]))
    }

    /// Applies a built-in function to each component.
    pub fn each(&mut self, function: Math, arguments: &[&[Reg]]) -> Scalars {
        if let Some(loose) = self.loose_ops() {
            return self.loose_each(&loose, function, arguments);
        }
        Some(self.code.map(functions::math(function, self.kind)?, arguments))
    }

    pub fn clamp(&mut self, value: &[Reg], low: f64, high: f64) -> Scalars {
        let (low, high) = (self.number(low), self.number(high));
        self.each(Math::Clamp, &[value, &low, &high])
    }

    /// `value op number`.
    pub fn by_number(&mut self, value: &[Reg], op: Binary, number: f64) -> Scalars {
        let number = self.number(number);
        self.binary(value, op, &number)
    }

    /// `number - value`.
    fn subtracted_from(&mut self, number: f64, value: &[Reg]) -> Scalars {
        let number = self.number(number);
        self.binary(&number, Subtract, value)
    }

    fn select(&mut self, otherwise: &[Reg], value: &[Reg], condition: &[Reg]) -> Vec<Reg> {
        self.code.map(operators::select(self.kind == ScalarType::F64), &[otherwise, value, condition])
    }

    fn negate(&mut self, value: &[Reg]) -> Vec<Reg> {
        self.code.map(operators::unary(UnaryOperator::Negate, self.kind), &[value])
    }

    pub fn dot(&mut self, a: &[Reg], b: &[Reg]) -> Scalars {
        let products = self.binary(a, Multiply, b)?;
        Some(self.code.fold(operators::binary(Add, self.kind)?, products))
    }

    fn length(&mut self, value: &[Reg]) -> Scalars {
        if value.len() == 1 {
            return self.each(Math::Abs, &[value]);
        }
        let square = self.dot(value, value)?;
        self.each(Math::Sqrt, &[&square])
    }

    /// The matrix product, where `left` has `inner` columns and `right` has `inner` rows.
    pub fn product(&mut self, left: &[Reg], right: &[Reg], inner: usize) -> Scalars {
        let rows = transposed(left, left.len() / inner);
        let pairs = right.chunks(inner).flat_map(|column| rows.chunks(inner).map(move |row| (row, column)));
        Some(pairs.map(|(row, column)| self.dot(row, column)).collect::<Option<Vec<_>>>()?.concat())
    }

    /// The determinant, by Laplace expansion along the first column.
    fn determinant(&mut self, matrix: &[Reg]) -> Scalars {
        let (size, mut sum) = (matrix.len().isqrt(), Vec::new());
        if size == 1 {
            return Some(matrix.to_vec());
        }
        for row in 0..size {
            let minor: Vec<Reg> = (size..matrix.len()).filter(|at| at % size != row).map(|at| matrix[at]).collect();
            let minor = self.determinant(&minor)?;
            let term = self.binary(&matrix[row..=row], Multiply, &minor)?;
            sum = if row == 0 { term } else { self.binary(&sum, [Add, Subtract][row % 2], &term)? };
        }
        Some(sum)
    }

    /// Compiles any built-in function but `transpose`. A struct result is returned as its members, one after another.
    pub fn call(&mut self, function: Math, arguments: &[&[Reg]]) -> Scalars {
        match (function, arguments) {
            (Math::Saturate, &[x]) => self.clamp(x, 0.0, 1.0),
            (Math::Radians, &[x]) => self.by_number(x, Multiply, 1_f64.to_radians()),
            (Math::Degrees, &[x]) => self.by_number(x, Multiply, 1_f64.to_degrees()),
            (Math::Fract, &[x]) => self.each(Math::Floor, &[x]).and_then(|floor| self.binary(x, Subtract, &floor)),
            (Math::Modf, &[x]) => {
                let whole = self.each(Math::Trunc, &[x])?;
                Some([self.binary(x, Subtract, &whole)?, whole].concat())
            }
            (Math::Frexp, &[x]) => {
                let exponent = self.each(Math::Frexp, &[x])?;
                let opposite = self.code.map(operators::unary(UnaryOperator::Negate, ScalarType::I32), &[&exponent]);
                Some([self.each(Math::Ldexp, &[x, &opposite])?, exponent].concat())
            }
            (Math::Step, &[edge, x]) => {
                let (zero, one, is_past) = (self.number(0.0), self.number(1.0), self.binary(edge, LessEqual, x)?);
                Some(self.select(&zero, &one, &is_past))
            }
            (Math::Mix, &[from, to, share]) => {
                let rest = self.subtracted_from(1.0, share)?;
                let (from, to) = (self.binary(from, Multiply, &rest)?, self.binary(to, Multiply, share)?);
                self.binary(&from, Add, &to)
            }
            (Math::SmoothStep, &[low, high, x]) => {
                let (along, span) = (self.binary(x, Subtract, low)?, self.binary(high, Subtract, low)?);
                let t = self.binary(&along, Divide, &span).and_then(|t| self.clamp(&t, 0.0, 1.0))?;
                let slope = self.by_number(&t, Multiply, 2.0).and_then(|twice| self.subtracted_from(3.0, &twice))?;
                self.binary(&t, Multiply, &t).and_then(|square| self.binary(&square, Multiply, &slope))
            }
            (Math::InsertBits, &[old, new, offset, count]) => {
                let mask = self.code.map(functions::BIT_FIELD, &[offset, count]);
                let moved = self.binary(new, Binary::ShiftLeft, offset)?;
                Some(self.code.map(functions::BLEND_BITS, &[old, &moved, &mask]))
            }
            (Math::Determinant, &[matrix]) => self.determinant(matrix),
            _ => (self.geometry(function, arguments))
                .or_else(|| self.packing(function, arguments))
                .or_else(|| self.each(function, arguments)),
        }
    }

    fn geometry(&mut self, function: Math, arguments: &[&[Reg]]) -> Scalars {
        match (function, arguments) {
            (Math::Dot, &[a, b]) => self.dot(a, b),
            (Math::Length, &[x]) => self.length(x),
            (Math::Distance, &[a, b]) => self.binary(a, Subtract, b).and_then(|offset| self.length(&offset)),
            (Math::Normalize, &[x]) => self.length(x).and_then(|length| self.binary(x, Divide, &length)),
            (Math::Cross, &[&[ax, ay, az], &[bx, by, bz]]) => {
                let forward = self.binary(&[ay, az, ax], Multiply, &[bz, bx, by])?;
                let backward = self.binary(&[az, ax, ay], Multiply, &[by, bz, bx])?;
                self.binary(&forward, Subtract, &backward)
            }
            (Math::FaceForward, &[normal, a, b]) => {
                let faces = self.dot(a, b).and_then(|cosine| self.by_number(&cosine, Less, 0.0))?;
                let opposite = self.negate(normal);
                Some(self.select(&opposite, normal, &faces))
            }
            (Math::Reflect, &[ray, normal]) => {
                let twice = self.dot(normal, ray).and_then(|cosine| self.by_number(&cosine, Multiply, 2.0))?;
                self.binary(&twice, Multiply, normal).and_then(|turn| self.binary(ray, Subtract, &turn))
            }
            (Math::Refract, &[ray, normal, ratio]) => {
                let cosine = self.dot(normal, ray)?;
                let sine_squared = self.dot(&cosine, &cosine).and_then(|square| self.subtracted_from(1.0, &square))?;
                let bent = self.dot(ratio, ratio).and_then(|square| self.dot(&square, &sine_squared))?;
                let k = self.subtracted_from(1.0, &bent)?;
                let (root, along) = (self.each(Math::Sqrt, &[&k])?, self.dot(ratio, &cosine)?);
                let turn = self.binary(&along, Add, &root).and_then(|size| self.binary(&size, Multiply, normal))?;
                let through = self.binary(ratio, Multiply, ray).and_then(|ray| self.binary(&ray, Subtract, &turn))?;
                let (zero, is_total) = (self.number(0.0), self.by_number(&k, Less, 0.0)?);
                Some(self.select(&through, &zero, &is_total))
            }
            _ => None,
        }
    }
}

/// The scalars of a column-major matrix with `rows` rows, in row-major order.
pub(super) fn transposed(matrix: &[Reg], rows: usize) -> Vec<Reg> {
    (0..rows).flat_map(|row| matrix[row..].iter().copied().step_by(rows)).collect()
}

impl Builder {
    /// Applies `op` to each component, and broadcasts scalar arguments.
    pub fn map(&mut self, op: &'static LaneOp, arguments: &[&[Reg]]) -> Vec<Reg> {
        let width = arguments.iter().map(|scalars| scalars.len()).max().unwrap_or(0);
        let components = |k: usize| arguments.iter().map(|scalars| scalars[k % scalars.len()]).collect::<Vec<_>>();
        (0..width).map(|k| self.apply(op, &components(k))).collect()
    }

    /// Reduces `scalars` to one with `op`, from the left.
    pub fn fold(&mut self, op: &'static LaneOp, scalars: Vec<Reg>) -> Vec<Reg> {
        scalars.into_iter().reduce(|a, b| self.apply(op, &[a, b])).into_iter().collect()
    }
}
