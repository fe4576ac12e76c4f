//! Translates cooperative matrices to the templates in `cooperative.cuh`.

use naga::{BinaryOperator, CooperativeData, CooperativeRole, TypeInner};

use super::function::{FunctionWriter, Operand};
use super::operators;
use super::place::runtime_array;
use super::text::fill;
use super::unit::Unit;
use crate::Result;
use crate::kernel::{ItemIndex, MatrixStart, MatrixType, ScalarType};

/// The line that, put before a translated shader, makes it multiply matrices in plain arithmetic.
pub(crate) const WITHOUT_MATRIX_UNITS: &str = "#define WITHOUT_MATRIX_UNITS\n";

const HEADERS: &str = concat!(
    "constexpr unsigned SHARED_BYTES = 0;\n",
    include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/common.cuh")),
    include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/mma.cuh")),
    include_str!("cooperative.cuh"),
);

impl Unit<'_> {
    pub fn fragments_name(&mut self, MatrixType { side, scalar, role }: MatrixType) -> Result<String> {
        self.define_half();
        self.define(HEADERS);
        Ok(format!("Fragments<{}, {side}, {}>", self.kind(scalar)?.c(), role == CooperativeRole::B))
    }
}

impl FunctionWriter<'_, '_> {
    pub fn is_cooperative(&self, handle: Operand) -> bool {
        MatrixType::of(self.type_of(handle)).is_some()
    }

    pub fn load_fragments(&mut self, matrix: Operand, data: CooperativeData) -> Result<String> {
        Ok(format!("load_fragments<{}>({})", self.type_name_of(matrix)?, self.matrix_place(data)?))
    }

    pub fn store_fragments(&mut self, matrix: Operand, data: CooperativeData) -> Result<()> {
        let (matrix, place) = (self.value(matrix)?, self.matrix_place(data)?);
        self.has_effects = true;
        self.effect(&format!("store_fragments({matrix}, {place});"))
    }

    pub fn multiply_fragments(&mut self, result: Operand, [a, b, c]: [Operand; 3]) -> Result<()> {
        let code = format!("multiply_fragments({}, {}, {})", self.value(a)?, self.value(b)?, self.value(c)?);
        self.warp_intrinsic(result, &code)
    }

    /// A sum or a difference of two matrices, or a product of a matrix and a scalar.
    pub fn map_fragments(&mut self, result: Operand, op: BinaryOperator, operands: [Operand; 2]) -> Result<String> {
        let ty = self.type_name_of(result)?;
        let [a, b] = operands.map(|operand| match self.is_cooperative(operand) {
            true => self.value(operand),
            false => self.value(operand).map(|scalar| format!("splat_fragments<{ty}>({scalar})")),
        });
        let formula = fill(&operators::binary(op, ScalarType::F32).1, &["a", "b"]);
        Ok(format!("map_fragments({}, {}, [](float a, float b) {{ return {formula}; }})", a?, b?))
    }

    /// The code for a `MatrixPlace`.
    fn matrix_place(&mut self, data: CooperativeData) -> Result<String> {
        let module = self.unit.module;
        let outside = || self.unit.refuse("a cooperative matrix outside an array");
        let MatrixStart { array, index, .. } =
            MatrixStart::of(module, self.function, self.info, data.pointer).ok_or_else(outside)?;
        let array_type = self.type_of(array).pointer_base_type().ok_or_else(outside)?;
        let array_type = array_type.inner_with(&module.types);
        let TypeInner::Array { base: item, size, .. } = *array_type else {
            return Err(outside());
        };
        let place = self.place(array)?;
        let (items, count) = match runtime_array(array_type) {
            Some(_) => (format!("{}.data", place.code), format!("{}.count", place.code)),
            None => (format!("{}.at", place.code), format!("{}u", self.unit.length(size)?)),
        };
        let count = place.guard.map_or(count.clone(), |guard| format!("{guard} ? {count} : 0u"));
        let first = match index {
            ItemIndex::Known(index) => format!("{index}u"),
            ItemIndex::Computed(index) => format!("unsigned({})", self.stable_value(index)?),
        };
        let (item, stride) = (self.unit.type_name(item)?, self.value(data.stride)?);
        Ok(format!("MatrixPlace<{item}>{{{items}, {count}, {first}, unsigned({stride}), {}}}", data.row_major))
    }
}
