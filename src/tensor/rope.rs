//! Rotary position embedding.

use super::{Tensor, expect_device};
use crate::Result;
use crate::error::ensure;
use crate::layout::Layout;

/// Which elements of the last axis [`Tensor::rope`] rotates as a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rope {
    /// Element `i` with element `i + size / 2`, as Llama does.
    Halves,
    /// Element `2 * i` with element `2 * i + 1`.
    Interleaved,
}

impl Rope {
    /// The view of the first elements of the pairs, and that of the second.
    fn pairs(self, layout: &Layout) -> [Layout; 2] {
        let last = layout.rank() - 1;
        let half = layout.shape[last] / 2;
        [0, 1].map(|side| match self {
            Self::Halves => layout.narrow(last, side * half, half),
            Self::Interleaved => {
                let mut view = layout.narrow(last, side, half);
                view.strides[last] *= 2;
                view
            }
        })
    }
}

impl Tensor {
    /// Rotary position embedding: rotates each pair of elements of `[.., length, size]` by its angle. `cos` and `sin`
    /// are `[length, size / 2]`.
    ///
    /// ```
    /// # use wgtensor::{Device, Rope, Tensor};
    /// let device = Device::auto()?;
    /// let [cos, sin] = [0.0_f32, 1.0].map(|value| Tensor::from_slice(&[value], [1, 1], &device));
    /// let x = Tensor::from_slice(&[1.0_f32, 2.0], [1, 2], &device)?;
    /// assert_eq!(x.rope(&cos?, &sin?, Rope::Halves)?.to_vec::<f32>()?, [-2.0, 1.0]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn rope(&self, cos: &Tensor, sin: &Tensor, pairing: Rope) -> Result<Tensor> {
        let op = "rope";
        self.spec.expect_float(op)?;
        expect_device(op, self.device(), [cos, sin])?;
        for table in [cos, sin] {
            table.spec.expect_dtype(op, self.dtype())?;
            ensure!(
                matches!(*self.shape(), [.., length, size] if size % 2 == 0 && table.shape() == [length, size / 2]),
                Shape,
                "{op}: a table of {:?} does not fit {:?}; for [.., length, size] with an even size, it must be [length, size / 2]",
                table.shape(),
                self.shape()
            );
        }
        let [a, b] = pairing.pairs(self.layout()).map(|view| self.viewed(view));
        // Broadcasting before widening lets the casts join the chain.
        let (cos, sin) = (cos.broadcast_to(a.shape())?.widened()?, sin.broadcast_to(a.shape())?.widened()?);
        let (a, b) = (a.widened()?, b.widened()?);
        let first = a.mul(&cos)?.sub(b.mul(&sin)?)?.cast(self.dtype())?;
        let second = b.mul(&cos)?.add(a.mul(&sin)?)?.cast(self.dtype())?;
        // The result keeps the input's memory order. Heads that came from a linear layer then stay in its order through
        // attention, and are joined again without a copy.
        let whole = match self.layout().strides.last() {
            Some(1) if !self.layout().is_broadcast() => {
                Layout::dense_in_order(self.spec.shape().clone(), &self.layout().memory_order())
            }
            _ => Layout::dense(self.spec.shape().clone()),
        };
        self.assemble(op, &whole, pairing.pairs(&whole).into_iter().zip([&first, &second]))
    }
}
