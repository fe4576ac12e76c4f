//! An operand as an op sees it, and the checks of its dtype.

use crate::error::ensure;
use crate::layout::{Layout, Shape};
use crate::{DType, Result};

/// All that an op knows of an operand: its dtype, and where its elements lie in its buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Spec {
    pub dtype: DType,
    pub layout: Layout,
}

impl Spec {
    pub fn dense(dtype: DType, shape: Shape) -> Self {
        Self { dtype, layout: Layout::dense(shape) }
    }

    pub fn shape(&self) -> &Shape {
        &self.layout.shape
    }

    /// The size of a dense buffer of these elements.
    pub fn bytes(&self) -> u64 {
        self.layout.len() as u64 * self.dtype.size() as u64
    }

    /// Another view of the same buffer.
    pub fn viewed(&self, layout: Layout) -> Self {
        Self { dtype: self.dtype, layout }
    }

    /// This operand broadcast to `shape`, which the caller has checked that it can be.
    pub(super) fn broadcast(&self, shape: &Shape) -> Self {
        let own = self.layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride });
        let strides = std::iter::repeat_n(0, shape.len() - self.layout.rank()).chain(own).collect();
        self.viewed(Layout { shape: shape.clone(), strides, offset: self.layout.offset })
    }

    pub fn expect_number(&self, op: &str) -> Result<()> {
        ensure!(
            self.dtype != DType::Bool,
            DType,
            "{op}: is not defined for Bool; cast first, as in `x.cast(DType::I32)`"
        );
        Ok(())
    }

    pub fn expect_float(&self, op: &str) -> Result<()> {
        ensure!(
            self.dtype.is_float(),
            DType,
            "{op}: needs a float dtype, not {}; cast first, as in `x.cast(DType::F32)`",
            self.dtype
        );
        Ok(())
    }

    /// Fails unless this operand has the dtype of the op's others.
    pub fn expect_dtype(&self, op: &str, dtype: DType) -> Result<()> {
        ensure!(
            self.dtype == dtype,
            DType,
            "{op}: {dtype} and {} do not mix; cast one side, as in `x.cast(DType::{dtype})`",
            self.dtype
        );
        Ok(())
    }
}
