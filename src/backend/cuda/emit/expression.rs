//! Translates one naga expression to C, from the code of its operands.

use naga::{BinaryOperator, Expression, Handle, Literal, RelationalFunction, TypeInner};

use super::function::{FunctionWriter, Operand};
use super::operators;
use super::text::{fill, join};
use super::types::{Index, Shape};
use super::unit::Typed;
use crate::Result;
use crate::kernel::ScalarType;

impl FunctionWriter<'_, '_> {
    pub fn expression(&mut self, handle: Operand) -> Result<String> {
        match self.function.expressions[handle] {
            Expression::Literal(literal) => self.unit.literal(literal),
            Expression::Constant(constant) => self.unit.constant(constant),
            Expression::ZeroValue(ty) => Ok(format!("{}{{}}", self.unit.type_name(ty)?)),
            Expression::FunctionArgument(index) => Ok(self.arguments[index as usize].clone()),
            Expression::Compose { ty, ref components } => self.compose(ty, components),
            Expression::Splat { value, .. } => self.apply(handle, ("splat".into(), "$0".into()), &[value]),
            Expression::Swizzle { size, vector, pattern } => {
                let (code, shape) = (self.stable_value(vector)?, self.shape_of(vector)?);
                let picked = join(size as usize, ", ", |k| shape.component(&code, pattern[k] as usize));
                Ok(format!("{}{{{picked}}}", self.type_name_of(handle)?))
            }
            Expression::AccessIndex { base, index } => {
                let code = self.value(base)?;
                match (self.type_of(base), self.info[base].ty.handle()) {
                    (TypeInner::Struct { .. }, Some(ty)) => Ok(self.unit.member(&code, ty, index as usize)),
                    (container, _) => self.unit.element(&code, container, Index::Known(index)),
                }
            }
            Expression::Access { base, index } => {
                let (code, index) = (self.stable_value(base)?, self.index(index)?);
                self.unit.element(&code, self.type_of(base), index)
            }
            Expression::Load { pointer } => {
                let place = self.place(pointer)?;
                let code = self.accessed(pointer, &place)?;
                Ok(place.or_zero(code, &self.type_name_of(handle)?))
            }
            Expression::ArrayLength(pointer) => Ok(format!("{}.count", self.place(pointer)?.code)),
            Expression::Unary { op, expr } => {
                let formula = operators::unary(op, self.shape_of(expr)?.kind);
                self.apply(handle, formula, &[expr])
            }
            Expression::Binary { op, left, right } if self.is_cooperative(handle) => {
                self.map_fragments(handle, op, [left, right])
            }
            Expression::Binary { op, left, right } => self.binary(handle, op, left, right),
            Expression::Select { condition, accept, reject } => {
                self.apply(handle, ("select".into(), "$2 ? $1 : $0".into()), &[reject, accept, condition])
            }
            Expression::Relational { fun, argument } => {
                let (name, separator) = match fun {
                    RelationalFunction::All => ("all", " && "),
                    RelationalFunction::Any => ("any", " || "),
                    other => return Err(self.unit.refuse_variant("built-in function", &other)),
                };
                let argument = self.typed(argument)?;
                let body = join(argument.shape.size, separator, |k| argument.shape.component("a", k));
                Ok(self.unit.call_typed(name, "bool", &[argument], &body))
            }
            Expression::Math { fun, arg, arg1, arg2, arg3 } => {
                let arguments: Vec<Operand> = [Some(arg), arg1, arg2, arg3].into_iter().flatten().collect();
                self.builtin(handle, fun, &arguments)
            }
            Expression::As { expr, .. } if self.is_matrix(expr) => self.convert_matrix(handle, expr),
            Expression::As { expr, target } => {
                let formula = operators::convert(self.shape_of(expr)?.kind, self.unit.kind(target)?);
                self.apply(handle, formula, &[expr])
            }
            Expression::Bitcast { expr, .. } => self.bitcast(handle, expr),
            Expression::CooperativeLoad { data, .. } => self.load_fragments(handle, data),
            ref other => Err(self.unit.refuse_variant("expression", other)),
        }
    }

    pub fn shape_of(&self, handle: Operand) -> Result<Shape> {
        self.unit.shape(self.type_of(handle))
    }

    pub fn is_matrix(&self, handle: Operand) -> bool {
        matches!(self.type_of(handle), TypeInner::Matrix { .. })
    }

    pub fn typed(&mut self, handle: Operand) -> Result<Typed> {
        let (code, shape) = (self.value(handle)?, self.shape_of(handle)?);
        Ok(Typed { code, shape })
    }

    pub fn all_typed(&mut self, handles: &[Operand]) -> Result<Vec<Typed>> {
        handles.iter().map(|&handle| self.typed(handle)).collect()
    }

    /// An index as `unsigned`. A negative index becomes a huge one, so one comparison checks both bounds.
    pub fn index(&mut self, handle: Operand) -> Result<Index> {
        let Typed { code, shape } = self.typed(handle)?;
        Ok(Index::Computed(match shape.kind {
            ScalarType::U32 => code,
            _ => format!("unsigned({code})"),
        }))
    }

    /// The expression `handle` as a formula applied to each component of `operands`.
    pub fn apply(
        &mut self,
        handle: Operand,
        (name, formula): operators::Formula,
        operands: &[Operand],
    ) -> Result<String> {
        let (arguments, result) = (self.all_typed(operands)?, self.shape_of(handle)?);
        Ok(self.unit.each_component(&name, &formula, &arguments, result))
    }

    fn compose(&mut self, ty: Handle<naga::Type>, components: &[Operand]) -> Result<String> {
        let is_vector = |inner: &TypeInner| matches!(inner, TypeInner::Vector { .. });
        let mut parts = Vec::new();
        for &component in components {
            let inner = self.type_of(component);
            let code = match is_vector(inner) && is_vector(&self.unit.module.types[ty].inner) {
                true => self.stable_value(component)?,
                false => self.value(component)?,
            };
            parts.push((code, inner));
        }
        self.unit.compose(ty, &parts)
    }

    fn binary(&mut self, handle: Operand, op: BinaryOperator, left: Operand, right: Operand) -> Result<String> {
        if self.is_matrix(left) || self.is_matrix(right) {
            return self.matrix_binary(handle, op, left, right);
        }
        let shape = self.shape_of(left)?;
        if let Some((formula, operands, product)) = self.contraction(op, shape.kind, left, right) {
            self.value(product)?;
            return self.apply(handle, formula, &operands);
        }
        if shape == (Shape { kind: ScalarType::U32, size: 1 })
            && let Some(formula) = self.known_u32(right).and_then(|value| operators::unchecked(op, value))
        {
            return Ok(fill(formula, &[self.value(left)?, self.value(right)?]));
        }
        self.apply(handle, operators::binary(op, shape.kind), &[left, right])
    }

    fn known_u32(&self, handle: Operand) -> Option<u32> {
        let module = self.unit.module;
        let expression = match self.function.expressions[handle] {
            Expression::Constant(constant) => &module.global_expressions[module.constants[constant].init],
            ref other => other,
        };
        match *expression {
            Expression::Literal(Literal::U32(value)) => Some(value),
            _ => None,
        }
    }

    /// If a sum or difference can be a fused multiply-add, returns its formula, its three operands and the product that
    /// it absorbs. Only a product that is written in the sum itself is fused: a `let` or a call keeps its rounding.
    fn contraction(
        &self,
        op: BinaryOperator,
        kind: ScalarType,
        left: Operand,
        right: Operand,
    ) -> Option<(operators::Formula, [Operand; 3], Operand)> {
        let factors = |product: Operand| match self.function.expressions[product] {
            Expression::Binary { op: BinaryOperator::Multiply, left, right }
                if self.is_pending(product) && !self.is_matrix(left) && !self.is_matrix(right) =>
            {
                Some((left, right))
            }
            _ => None,
        };
        let (product, addend) = if factors(right).is_some() { (right, left) } else { (left, right) };
        let (a, b) = factors(product).filter(|_| matches!(kind, ScalarType::F32 | ScalarType::F64))?;
        let (name, operands) = match op {
            BinaryOperator::Add => ("fma", "$0, $1, $2"),
            BinaryOperator::Subtract if product == left => ("fms", "$0, $1, -$2"),
            BinaryOperator::Subtract => ("fnma", "-$0, $1, $2"),
            _ => return None,
        };
        let formula = format!("fma{}({operands})", kind.float_suffix());
        Some(((name.into(), formula), [a, b, addend], product))
    }
}
