//! Translates arithmetic on matrices, as helper functions that spell out every entry.

use naga::{BinaryOperator, MathFunction, TypeInner};

use super::builtins::sum_of_products;
use super::function::{FunctionWriter, Operand};
use super::text::join;
use super::types::Shape;
use crate::Result;

/// The shape of an operand, seen as a matrix. A vector is one column, and a scalar is one entry.
#[derive(Clone, Copy)]
struct MatrixShape {
    column: Shape,
    columns: usize,
}

impl MatrixShape {
    fn entry(self, code: &str, column: usize, row: usize) -> String {
        let slot = match (self.columns, self.column.size) {
            (1, _) => code.into(),
            (_, 3) => format!("{code}.at[{column}].value"),
            _ => format!("{code}.at[{column}]"),
        };
        self.column.component(&slot, row)
    }

    /// The braced initialiser of a value of this shape, given the code for the entry at each column and row.
    fn build(self, entry: impl Fn(usize, usize) -> String) -> String {
        let vector = |column| format!("{{{}}}", join(self.column.size, ", ", |row| entry(column, row)));
        match (self.columns, self.column.size) {
            (1, _) => vector(0),
            (count, 3) => format!("{{{{{}}}}}", join(count, ", ", |k| format!("{{{}}}", vector(k)))),
            (count, _) => format!("{{{{{}}}}}", join(count, ", ", vector)),
        }
    }

    /// The determinant of the submatrix of `a` that has `rows` and as many of the last columns, by Laplace expansion
    /// along its first column.
    fn minor(self, rows: &[usize]) -> String {
        let column = self.columns - rows.len();
        if let [row] = *rows {
            return self.entry("a", column, row);
        }
        let terms = join(rows.len(), "", |k| {
            let sign = if k == 0 { "" } else { [" + ", " - "][k % 2] };
            let others = [&rows[..k], &rows[k + 1..]].concat();
            format!("{sign}{} * {}", self.entry("a", column, rows[k]), self.minor(&others))
        });
        format!("({terms})")
    }
}

impl FunctionWriter<'_, '_> {
    fn matrix_shape(&self, handle: Operand) -> Result<MatrixShape> {
        Ok(match *self.type_of(handle) {
            TypeInner::Matrix { columns, rows, scalar } => MatrixShape {
                column: Shape { kind: self.unit.kind(scalar)?, size: rows as usize },
                columns: columns as usize,
            },
            _ => MatrixShape { column: self.shape_of(handle)?, columns: 1 },
        })
    }

    fn matrix_helper(&mut self, handle: Operand, name: &str, operands: &[Operand], body: &str) -> Result<String> {
        let (mut types, mut codes) = (Vec::new(), Vec::new());
        for &operand in operands {
            types.push(self.type_name_of(operand)?);
            codes.push(self.value(operand)?);
        }
        let arguments: Vec<_> = types.into_iter().zip(codes.iter().map(String::as_str)).collect();
        let result = self.type_name_of(handle)?;
        Ok(self.unit.call(&format!("matrix_{name}"), &result, &arguments, body))
    }

    pub fn matrix_binary(
        &mut self,
        handle: Operand,
        op: BinaryOperator,
        left: Operand,
        right: Operand,
    ) -> Result<String> {
        let (a, b, result) = (self.matrix_shape(left)?, self.matrix_shape(right)?, self.matrix_shape(handle)?);
        let entrywise = |sign: &str| {
            result.build(|column, row| format!("{} {sign} {}", a.entry("a", column, row), b.entry("b", column, row)))
        };
        let product = |column: usize, row: usize| {
            let pairs = (0..b.column.size).map(|k| match a.columns {
                // A vector on the left is a row, and so is the result.
                1 => (a.entry("a", 0, k), b.entry("b", row, k)),
                _ => (a.entry("a", k, row), b.entry("b", column, k)),
            });
            sum_of_products(a.column.kind, pairs)
        };
        let (name, body) = match op {
            BinaryOperator::Add => ("add", entrywise("+")),
            BinaryOperator::Subtract => ("sub", entrywise("-")),
            BinaryOperator::Multiply if a.column.size.min(b.column.size) == 1 => ("mul", entrywise("*")),
            BinaryOperator::Multiply => ("mul", result.build(product)),
            other => return Err(self.unit.refuse_variant("matrix operator", &other)),
        };
        self.matrix_helper(handle, name, &[left, right], &body)
    }

    pub fn matrix_builtin(&mut self, handle: Operand, function: MathFunction, matrix: Operand) -> Result<String> {
        let (a, result) = (self.matrix_shape(matrix)?, self.matrix_shape(handle)?);
        let (name, body) = match function {
            MathFunction::Transpose => ("transpose", result.build(|column, row| a.entry("a", row, column))),
            MathFunction::Determinant => ("determinant", a.minor(&[0, 1, 2, 3][..a.columns])),
            other => return Err(self.unit.refuse_variant("built-in function", &other)),
        };
        self.matrix_helper(handle, name, &[matrix], &body)
    }

    pub fn convert_matrix(&mut self, handle: Operand, matrix: Operand) -> Result<String> {
        let (a, result) = (self.matrix_shape(matrix)?, self.matrix_shape(handle)?);
        let kind = result.column.kind;
        let body = result.build(|column, row| format!("{}({})", kind.c(), a.entry("a", column, row)));
        self.matrix_helper(handle, &format!("to_{}", kind.c()), &[matrix], &body)
    }
}
