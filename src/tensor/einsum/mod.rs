//! Einstein summation, as views, sums and batched matrix products.

mod equation;
mod order;

use std::collections::VecDeque;

use super::Tensor;
use crate::Result;
use crate::error::ensure;
use crate::layout::{Layout, checked_shape};
use equation::{Equation, Label};
use order::Usage;

const OP: &str = "einsum";

/// A tensor with a distinct label for each axis.
struct Labelled {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// Sums products over the labels that an equation such as `"bij,bjk->bik"` leaves out of its output, as NumPy does.
    ///
    /// It takes `...`, repeated labels and an implicit output. Operands are contracted two at a time, in an order
    /// that keeps the intermediate results small.
    ///
    /// ```
    /// # use wgtensor::{Device, Tensor};
    /// let x = Tensor::from_slice(&[1, 2, 3, 4], [2, 2], &Device::auto()?)?;
    /// assert_eq!(Tensor::einsum("ii", &[&x])?.to_scalar::<i32>()?, 5);
    /// assert_eq!(Tensor::einsum("ij,ij->j", &[&x, &x])?.to_vec::<i32>()?, [10, 20]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn einsum(equation: &str, operands: &[&Tensor]) -> Result<Tensor> {
        let (first, _) = Self::expect_alike(OP, operands)?;
        first.spec.expect_number(OP)?;
        let Equation { inputs, output } =
            Equation::parse(equation, &operands.iter().map(|operand| operand.shape()).collect::<Vec<_>>())?;
        let axes = || {
            inputs
                .iter()
                .zip(operands)
                .flat_map(|(labels, operand)| labels.iter().copied().zip(operand.shape().iter().copied()))
        };
        let size_of =
            |label: Label| axes().find(|&(other, size)| other == label && size != 1).map_or(1, |(_, size)| size);
        for (label, size) in axes() {
            ensure!(
                size == 1 || size == size_of(label),
                Shape,
                "{OP}: {label} of {equation:?} has the size {} in one place and {size} in another",
                size_of(label)
            );
        }

        // A single matmul rounds only once. With more steps, half types are widened first, so that the result is still
        // rounded once.
        let is_one_product = matches!(&inputs[..], [a, b] if a.iter().chain(b).all(|label| output.contains(label) || a.contains(label) && b.contains(label)));
        let label = |(operand, labels): (&&Tensor, &Vec<Label>)| {
            let operand = if is_one_product { (*operand).clone() } else { operand.widened()? };
            Labelled::new(&operand, labels, size_of)
        };
        let terms = operands.iter().zip(&inputs).map(label).collect::<Result<Vec<_>>>()?;
        let mut usage = Usage::new(terms.iter().map(|term| &term.labels[..]).chain([&output[..]]), size_of);
        let summed = terms.into_iter().map(|term| term.summed(|label| usage.is_needed(label, 1)));
        let mut terms = summed.collect::<Result<VecDeque<_>>>()?;
        while let Some((left, right)) = usage.best_pair(terms.iter().map(|term| &term.labels[..])) {
            let product = terms[left].contract(&terms[right], |label| usage.is_needed(label, 2))?;
            usage.merge(&terms[left].labels, &terms[right].labels);
            terms[left] = product;
            terms.remove(right);
        }
        terms.front().map_or(first.clone(), |result| result.arranged(&output)).cast(first.dtype())
    }
}

impl Labelled {
    /// Takes the diagonal where a label repeats, and broadcasts an axis of size 1 to its label's size.
    fn new(tensor: &Tensor, given: &[Label], size_of: impl Fn(Label) -> usize) -> Result<Self> {
        let (mut labels, mut shape, mut strides) = (Vec::new(), Vec::new(), Vec::new());
        for (&label, (size, stride)) in given.iter().zip(tensor.layout().axes()) {
            let stride = if size == 1 { 0 } else { stride };
            if let Some(at) = labels.iter().position(|&other| other == label) {
                ensure!(
                    size == shape[at],
                    Shape,
                    "{OP}: {label} repeats on axes of {:?} whose sizes differ",
                    tensor.shape()
                );
                strides[at] += stride;
            } else {
                labels.push(label);
                shape.push(size);
                strides.push(stride);
            }
        }
        let shape = checked_shape(OP, &labels.iter().map(|&label| size_of(label)).collect::<Vec<_>>())?;
        let layout = Layout { shape, strides: strides.into_iter().collect(), offset: tensor.layout().offset };
        Ok(Self { tensor: tensor.viewed(layout), labels })
    }

    /// Sums over the labels that are not kept.
    fn summed(self, is_kept: impl Fn(&Label) -> bool) -> Result<Self> {
        let axes: Vec<isize> =
            (0..).zip(&self.labels).filter(|(_, label)| !is_kept(label)).map(|(axis, _)| axis).collect();
        if axes.is_empty() {
            return Ok(self);
        }
        Ok(Self { tensor: self.tensor.sum(axes)?, labels: self.labels.into_iter().filter(is_kept).collect() })
    }

    /// A view with only the axes that have these labels, in this order.
    fn arranged(&self, order: &[Label]) -> Tensor {
        let axes = order.iter().filter_map(|label| self.labels.iter().position(|other| other == label));
        self.tensor.viewed(self.tensor.layout().select(axes))
    }

    /// The product with `other`, summed over the shared labels that are not kept.
    fn contract(&self, other: &Self, is_kept: impl Fn(&Label) -> bool) -> Result<Self> {
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            self.labels.iter().partition(|label| other.labels.contains(label));
        let columns: Vec<Label> = other.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.into_iter().partition(is_kept);
        let matrices = |side: &Self, groups: [&[Label]; 3]| {
            side.arranged(&groups.concat()).reshape(groups.map(|group| side.arranged(group).len()))
        };
        let (a, b) = (matrices(self, [&batch, &rows, &inner])?, matrices(other, [&batch, &inner, &columns])?);
        let sizes =
            [self.arranged(&batch), self.arranged(&rows), other.arranged(&columns)].map(|view| view.shape().to_vec());
        let shape = checked_shape(OP, &sizes.concat())?;
        let product = if inner.is_empty() { a.mul(b)? } else { a.matmul(&b)? };
        Ok(Self { tensor: product.reshape(shape)?, labels: [batch, rows, columns].concat() })
    }
}
