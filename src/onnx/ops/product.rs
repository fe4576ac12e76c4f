//! Matrix products, Einstein sums and determinants.

use super::arguments::dimensions;
use super::tables::{positions, volume};
use super::{ANY, OpCall, Operator, SAME, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::op::Epilogue;
use crate::{DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("Det", 1..=1, SAME, |_, _| Ok(Operator::new(determinant))),
    ("Einsum", 1..=ANY, SAME, einsum),
    ("Gemm", 2..=3, SAME, |attributes, _| {
        Gemm::parse(attributes).map(|gemm| Operator::new(move |call| gemm.run(call)))
    }),
    ("MatMul", 2..=2, SAME, |_, _| Ok(Operator::new(|call| call.input(0)?.matmul(call.input(1)?)))),
];

/// Gaussian elimination with partial pivoting, one column at a time. The determinant is the product of the pivots, and
/// each swap of two rows changes its sign.
fn determinant(call: &OpCall) -> Result<Tensor> {
    let x = call.input(0)?;
    let (batch, matrix) = x.shape().split_at(x.rank().saturating_sub(2));
    ensure!(matches!(matrix, [rows, columns] if rows == columns), Shape, "{:?} is not square matrices", x.shape());
    let (count, side) = (volume(batch), matrix[0]);
    let mut rest = x.reshape([count, side, side])?.widened()?;
    let mut product = Tensor::ones([count, 1, 1], rest.dtype(), call.device)?;
    let rows = positions(side, call.device)?.unsqueeze(1)?;
    for size in (1..=side).rev() {
        call.cancel.check()?;
        let chosen = rest.narrow(2, 0, 1)?.abs()?.argmax(1)?.unsqueeze(1)?.cast(DType::I64)?.eval()?;
        let pivot_row = rest.gather(1, &chosen.broadcast_to([count, 1, size])?)?;
        let pivot = pivot_row.narrow(2, 0, 1)?;
        product = product.mul(chosen.eq(0)?.where_cond(&pivot, pivot.neg()?)?)?;
        let is_chosen = rows.narrow(0, 1, size - 1)?.eq(chosen)?;
        let others = is_chosen.where_cond(rest.narrow(1, 0, 1)?, rest.narrow(1, 1, size - 1)?)?;
        let factors = pivot.eq(0)?.where_cond(0, others.narrow(2, 0, 1)?.div(&pivot)?)?;
        rest = others.narrow(2, 1, size - 1)?.sub(factors.mul(pivot_row.narrow(2, 1, size - 1)?)?)?;
    }
    product.reshape(batch)?.cast(x.dtype())
}

fn einsum(attributes: &Attributes, _: u32) -> Result<Operator> {
    let equation = attributes.required("equation", Attributes::string)?.to_owned();
    Ok(Operator::new(move |call| Tensor::einsum(&equation, &call.all_inputs()?)?.cast(call.input(0)?.dtype())))
}

/// Multiplies `a` by `b`, which has rank 2 or more, and applies the epilogue. Only floats can have an epilogue.
pub(in crate::onnx) fn multiply(a: &Tensor, b: &Tensor, epilogue: Epilogue<&Tensor>) -> Result<Tensor> {
    ensure!(
        b.rank() >= 2 && a.shape().last() == Some(&b.shape()[b.rank() - 2]),
        Shape,
        "cannot multiply {:?} by {:?}: the inner sizes differ",
        a.shape(),
        b.shape()
    );
    for other in [b].into_iter().chain(epilogue.bias).chain(epilogue.residual) {
        ensure!(other.dtype() == a.dtype(), DType, "{} and {} do not mix", a.dtype(), other.dtype());
    }
    a.product("matmul", b, epilogue)
}

/// The attributes of a `Gemm`, which computes `alpha * a * b + beta * c`.
#[derive(Clone, Copy)]
pub(in crate::onnx) struct Gemm {
    pub alpha: f32,
    pub beta: f32,
    /// Whether `a` and `b` are transposed before they are multiplied.
    pub transposed: [bool; 2],
}

impl Gemm {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let transposed = [attributes.flag_or("transA", false)?, attributes.flag_or("transB", false)?];
        Ok(Self { alpha: attributes.float_or("alpha", 1.0)?, beta: attributes.float_or("beta", 1.0)?, transposed })
    }

    /// `a` and `b`, each as a transposed view if its attribute asks for that.
    pub fn operands(self, call: &OpCall) -> Result<[Tensor; 2]> {
        let operand = |index: usize| {
            let matrix = call.input(index)?;
            dimensions::<2>(matrix, "two matrices")?;
            if self.transposed[index] { matrix.transpose(0, 1) } else { Ok(matrix.clone()) }
        };
        Ok([operand(0)?, operand(1)?])
    }

    fn run(self, call: &OpCall) -> Result<Tensor> {
        let [a, b] = self.operands(call)?;
        let (shape, dtype) = ([a.shape()[0], b.shape()[1]], a.dtype());
        let c = call.optional(2).filter(|_| self.beta != 0.0);
        if dtype.is_float() && self.alpha == 1.0 {
            let c = c.map(|c| if self.beta == 1.0 { Ok(c.clone()) } else { c.mul(self.beta) }).transpose()?;
            return match c {
                Some(c) if c.shape() == &shape[1..] => multiply(&a, &b, Epilogue { bias: Some(&c), ..Epilogue::NONE }),
                c => multiply(&a, &b, Epilogue { residual: c.as_ref(), ..Epilogue::NONE }),
            };
        }
        let wide = match dtype.is_float() {
            true => dtype.widened(),
            false if self.alpha.fract() == 0.0 && self.beta.fract() == 0.0 => DType::I64,
            false => DType::F64,
        };
        let product = a.widened()?.matmul(&b.widened()?)?.cast(wide)?.mul(self.alpha)?;
        c.map_or(Ok(product.clone()), |c| product.add(c.broadcast_to(shape)?.cast(wide)?.mul(self.beta)?))?.cast(dtype)
    }
}
