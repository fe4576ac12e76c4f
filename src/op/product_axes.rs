//! Rearranging the axes of a matmul, float or quantised: folding its batch into its rows, and cutting it into pieces.

use super::binding_ranges::Cut;
use super::{Kind, Op};

/// Matrices with fewer rows than this leave register tiles part empty, and spend their time reading the right operand.
/// Chosen by reasoning, as eight of the CPU's tiles.
const SHORT_ROWS: usize = 48;
/// A right operand with fewer elements than this stays in L1 or L2 however often it is read. Chosen by reasoning.
const SMALL_MATRIX: usize = 1 << 14;

/// Which of a product's axes an operand has.
#[derive(Clone, Copy, PartialEq)]
enum Axes {
    /// `[batch.., m, k]`: the left operand and its zero points.
    Left,
    /// `[batch.., k, n]`: the right operand and its zero points.
    Right,
    /// `[batch.., m, n]`: the residual and the output.
    Result,
    /// `[n]`: the bias and the scale.
    Columns,
}

impl Op {
    /// The axes of each of a product's operands, with the output last.
    fn product_axes(&self) -> [Axes; Op::MAX_INPUTS + 1] {
        let zero_points = match &self.kind {
            Kind::QuantizedMatmul(family) => family.quantization.zeros,
            _ => [None; 2],
        };
        std::array::from_fn(|operand| match self.inputs.get(operand) {
            _ if operand == 0 || Some(operand) == zero_points[0] => Axes::Left,
            _ if operand == 1 || Some(operand) == zero_points[1] => Axes::Right,
            Some(input) if input.layout.rank() == 1 => Axes::Columns,
            _ => Axes::Result,
        })
    }

    /// Turns matrices that share their right operand into one taller matrix, as far as their rows are evenly spaced.
    ///
    /// The taller product fills tiles better, and reads the right operand once. The batch axes that it takes in keep
    /// their places with size 1, and every element of the output stays where it was.
    pub fn fold_batch_into_rows(&mut self) {
        let row_axis = self.outputs[0].layout.rank() - 2;
        for axis in (0..row_axis).rev() {
            let [size, rows] = [axis, row_axis].map(|axis| self.outputs[0].shape()[axis]);
            if size == 1 {
                continue;
            }
            let axes = self.product_axes();
            let can_fold = self.operands().zip(axes).all(|(operand, axes)| {
                let strides = &operand.layout.strides;
                match axes {
                    Axes::Left | Axes::Result => rows == 1 || strides[axis] == rows as isize * strides[row_axis],
                    Axes::Right => strides[axis] == 0,
                    Axes::Columns => true,
                }
            });
            if !can_fold {
                return;
            }
            for (operand, axes) in self.operands().zip(axes).filter(|&(_, axes)| axes != Axes::Columns) {
                let layout = &mut operand.layout;
                layout.shape[axis] = 1;
                if axes != Axes::Right {
                    layout.shape[row_axis] *= size;
                    layout.strides[row_axis] = layout.strides[if rows == 1 { axis } else { row_axis }];
                }
            }
        }
    }

    /// The positions of the left operand and the residual, if making them contiguous would pay for itself: the batch is
    /// many short matrices that share one large right operand, and its rows are too unevenly spaced to be folded.
    pub fn inputs_to_copy_for_folding(&self) -> impl Iterator<Item = usize> {
        let (result, right) = (&self.outputs[0].layout, &self.inputs[1].layout);
        let (row_axis, columns) = (result.rank() - 2, result.shape[result.rank() - 1]);
        let pays = result.shape[row_axis] < SHORT_ROWS
            && result.len() > result.shape[row_axis] * columns
            && right.shape[row_axis] * columns >= SMALL_MATRIX
            && right.axes().take(row_axis).all(|(size, stride)| size == 1 || stride == 0)
            && !self.inputs[0].layout.is_broadcast();
        let inputs = 0..if pays { self.inputs.len() } else { 0 };
        inputs.filter(|&input| input == 0 || self.product_axes()[input] == Axes::Result)
    }

    /// The cut of a product across `axis` of `operand`, or `None` if that is the inner axis.
    pub(super) fn cut_product(&self, operand: usize, axis: usize) -> Option<Cut> {
        let column_axis = self.outputs[0].layout.rank() - 1;
        // The operand's axis that corresponds to an axis of the result, if there is one.
        let place = |axes: Axes, of_result: usize| match axes {
            Axes::Left => (of_result != column_axis).then_some(of_result),
            Axes::Right => (of_result != column_axis - 1).then_some(of_result),
            Axes::Result => Some(of_result),
            Axes::Columns => (of_result == column_axis).then_some(0),
        };
        let axes = self.product_axes();
        let of_result = (0..=column_axis).find(|&of_result| place(axes[operand], of_result) == Some(axis))?;
        Some(axes[..=self.inputs.len()].iter().map(|&axes| place(axes, of_result)).collect())
    }
}
