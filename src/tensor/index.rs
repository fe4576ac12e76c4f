//! Picking and placing elements by a tensor of indices.

use super::{Tensor, run};
use crate::Result;
use crate::op::{Gather, Scatter};

impl Tensor {
    /// The slices along `axis` at `indices`, whose shape takes that axis's place. A negative index counts from the end.
    ///
    /// Indices are I32, U32 or I64. One out of range is an [`Index`](crate::ErrorKind::Index) error: from this call
    /// if the indices came from the host, and otherwise no later than the first read of what depends on the result.
    ///
    /// ```
    /// # use wgtensor::{Device, Tensor};
    /// let device = Device::auto()?;
    /// let table = Tensor::from_slice(&[0, 1, 10, 11, 20, 21], [3, 2], &device)?;
    /// let rows = table.index_select(0, &Tensor::from_slice(&[-1, 0], [2], &device)?)?;
    /// assert_eq!(rows.to_vec::<i32>()?, [20, 21, 0, 1]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn index_select(&self, axis: isize, indices: &Tensor) -> Result<Tensor> {
        run(Gather::index_select(&self.spec, axis, &indices.spec)?, &[self, indices])
    }

    /// Picks one element for each index, as PyTorch's `gather` does. For `axis` 0 of a matrix, `result[i][j]` is
    /// `self[indices[i][j]][j]`.
    ///
    /// Indices are as for [`Self::index_select`], and have this tensor's rank.
    pub fn gather(&self, axis: isize, indices: &Tensor) -> Result<Tensor> {
        run(Gather::gather(&self.spec, axis, &indices.spec)?, &[self, indices])
    }

    /// A copy of this tensor, with the elements of `source` written where [`Self::gather`] would read them. Where
    /// indices repeat, the last one wins.
    pub fn scatter(&self, axis: isize, indices: &Tensor, source: &Tensor) -> Result<Tensor> {
        self.scatter_by(None, axis, indices, source)
    }

    /// As [`Self::scatter`], but it adds. Duplicates are summed in a fixed order, so the result repeats bit for bit.
    pub fn scatter_add(&self, axis: isize, indices: &Tensor, source: &Tensor) -> Result<Tensor> {
        self.scatter_by(Some("add"), axis, indices, source)
    }

    /// A scatter that combines values with `fold`, which is `add`, `mul`, `minimum` or `maximum`. Without one, it
    /// replaces them.
    pub(crate) fn scatter_by(
        &self,
        fold: Option<&'static str>,
        axis: isize,
        indices: &Tensor,
        source: &Tensor,
    ) -> Result<Tensor> {
        run(Scatter::op(fold, [&self.spec, &indices.spec, &source.spec], axis)?, &[self, indices, source])
    }
}
