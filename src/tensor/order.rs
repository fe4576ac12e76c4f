//! Ops that depend on the order along an axis: prefix sums and sorting.

use super::{Tensor, run, run_all};
use crate::Result;
use crate::error::ensure;
use crate::layout::resolve_axis;
use crate::op::{Scan, Sort};

impl Tensor {
    /// The running sum along an axis. For Bool, U8 and I8 the result is I64.
    pub fn cumsum(&self, axis: isize) -> Result<Tensor> {
        self.scan("cumsum", axis, false)
    }

    /// The running product along an axis. For Bool, U8 and I8 the result is I64.
    pub(crate) fn cumprod(&self, axis: isize) -> Result<Tensor> {
        self.scan("cumprod", axis, true)
    }

    fn scan(&self, op: &'static str, axis: isize, multiplies: bool) -> Result<Tensor> {
        run(Scan { axis: resolve_axis(op, axis, self.shape())?, multiplies }.into_op(op, &self.spec), &[self])
    }

    /// The values in order along an axis, and their positions as U32. Equal values keep their order, and NaN is the largest.
    ///
    /// ```
    /// # use wgtensor::{Device, Tensor};
    /// let x = Tensor::from_slice(&[3, 1, 3, 2], [4], &Device::auto()?)?;
    /// let (values, positions) = x.sort(0, true)?;
    /// assert_eq!((values.to_vec::<i32>()?, positions.to_vec::<u32>()?), (vec![3, 3, 2, 1], vec![0, 2, 3, 1]));
    /// assert_eq!(x.cumsum(0)?.to_vec::<i32>()?, [3, 4, 7, 9]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn sort(&self, axis: isize, descending: bool) -> Result<(Tensor, Tensor)> {
        let axis = resolve_axis("sort", axis, self.shape())?;
        run_all(Sort { axis, descending }.into_op("sort", &self.spec, self.shape()[axis]), self.device(), &[self])
            .map(Into::into)
    }

    /// The `k` largest values along an axis and their positions, as the first `k` of a descending [`Self::sort`].
    pub fn topk(&self, k: usize, axis: isize) -> Result<(Tensor, Tensor)> {
        let at = resolve_axis("topk", axis, self.shape())?;
        let size = self.shape()[at];
        ensure!(k <= size, Shape, "topk: cannot take {k} from axis {axis} of {:?}; the most is {size}", self.shape());
        run_all(Sort { axis: at, descending: true }.into_op("topk", &self.spec, k), self.device(), &[self])
            .map(Into::into)
    }
}
