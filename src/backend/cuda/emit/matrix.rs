//! Arithmetic on matrices, as helpers that spell out every entry.

use naga::{BinaryOperator, Expression, Handle, MathFunction, TypeInner};

use super::builtins::sum_of_products;
use super::function::Writer;
use super::text::join;
use super::types::Shape;
use crate::Result;

type Operand = Handle<Expression>;

/// A matrix, a vector as one column, or a scalar.
#[derive(Clone, Copy)]
struct Table {
    column: Shape,
    columns: usize,
}

impl Table {
    fn entry(self, code: &str, column: usize, row: usize) -> String {
        let slot = match (self.columns, self.column.size) {
            (1, _) => code.into(),
            (_, 3) => format!("{code}.at[{column}].value"),
            _ => format!("{code}.at[{column}]"),
        };
        self.column.component(&slot, row)
    }

    /// The braces that initialise it, from each column's and row's entry.
    fn build(self, entry: impl Fn(usize, usize) -> String) -> String {
        let vector = |column| format!("{{{}}}", join(self.column.size, ", ", |row| entry(column, row)));
        match (self.columns, self.column.size) {
            (1, _) => vector(0),
            (count, 3) => format!("{{{{{}}}}}", join(count, ", ", |k| format!("{{{}}}", vector(k)))),
            (count, _) => format!("{{{{{}}}}}", join(count, ", ", vector)),
        }
    }

    /// The determinant of the square of `a` that has `rows` and the last columns, expanded along its first column.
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

impl Writer<'_, '_> {
    fn table(&self, handle: Operand) -> Result<Table> {
        Ok(match *self.type_of(handle) {
            TypeInner::Matrix { columns, rows, scalar } => Table {
                column: Shape { kind: self.unit.kind(scalar)?, size: rows as usize },
                columns: columns as usize,
            },
            _ => Table { column: self.shape_of(handle)?, columns: 1 },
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
        let (a, b, result) = (self.table(left)?, self.table(right)?, self.table(handle)?);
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
        let (a, result) = (self.table(matrix)?, self.table(handle)?);
        let (name, body) = match function {
            MathFunction::Transpose => ("transpose", result.build(|column, row| a.entry("a", row, column))),
            MathFunction::Determinant => ("determinant", a.minor(&[0, 1, 2, 3][..a.columns])),
            other => return Err(self.unit.refuse_variant("built-in function", &other)),
        };
        self.matrix_helper(handle, name, &[matrix], &body)
    }

    pub fn convert_matrix(&mut self, handle: Operand, matrix: Operand) -> Result<String> {
        let (a, result) = (self.table(matrix)?, self.table(handle)?);
        let kind = result.column.kind;
        let body = result.build(|column, row| format!("{}({})", kind.c(), a.entry("a", column, row)));
        self.matrix_helper(handle, &format!("to_{}", kind.c()), &[matrix], &body)
    }
}
