//! The axis arguments of ops. A negative axis counts from the end.

use std::ops::RangeFull;

use arrayvec::ArrayVec;

use super::{MAX_RANK, Shape};
use crate::Result;
use crate::error::{ensure, error};

/// The axes of a reduction: `1`, `[0, 2]`, `..` for all, or [`Axes::keep`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axes {
    /// `None` means every axis. A longer list is truncated, which hides no error: any `MAX_RANK + 1` axes already
    /// include a repeated or invalid one.
    listed: Option<ArrayVec<isize, { MAX_RANK + 1 }>>,
    keep: bool,
}

impl Axes {
    /// These axes, kept in the result with size 1, as with NumPy's `keepdims`.
    pub fn keep(axes: impl Into<Axes>) -> Self {
        Self { keep: true, ..axes.into() }
    }

    pub(crate) fn resolve(&self, op: &str, shape: &[usize]) -> Result<AxisSet> {
        let Some(listed) = &self.listed else {
            return Ok(AxisSet { bits: (1 << shape.len()) - 1, keep: self.keep });
        };
        let mut bits = 0;
        for &axis in listed {
            let bit = 1 << resolve_axis(op, axis, shape)?;
            ensure!(bits & bit == 0, Shape, "{op}: the axes {listed:?} name axis {axis} of {shape:?} twice");
            bits |= bit;
        }
        Ok(AxisSet { bits, keep: self.keep })
    }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self { listed: None, keep: false }
    }
}

impl From<Vec<isize>> for Axes {
    fn from(axes: Vec<isize>) -> Self {
        axes[..].into()
    }
}

impl From<&[isize]> for Axes {
    fn from(axes: &[isize]) -> Self {
        Self { listed: Some(axes.iter().copied().take(MAX_RANK + 1).collect()), keep: false }
    }
}

impl<const N: usize> From<[isize; N]> for Axes {
    fn from(axes: [isize; N]) -> Self {
        axes[..].into()
    }
}

impl From<isize> for Axes {
    fn from(axis: isize) -> Self {
        [axis].into()
    }
}

/// [`Axes`] that have been checked against a shape, as one bit for each axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AxisSet {
    bits: u32,
    keep: bool,
}

impl AxisSet {
    pub const FIRST: Self = Self { bits: 1, keep: false };

    pub fn contains(self, axis: usize) -> bool {
        self.bits >> axis & 1 == 1
    }

    /// The same axes, left in the result with size 1.
    pub fn kept(self) -> Self {
        Self { keep: true, ..self }
    }

    /// The shape of the result when these axes of `shape` are reduced.
    pub fn reduce(self, shape: &[usize]) -> Shape {
        let remaining = |(axis, &size)| {
            if self.contains(axis) { self.keep.then_some(1) } else { Some(size) }
        };
        shape.iter().enumerate().filter_map(remaining).collect()
    }
}

pub(crate) fn resolve_axis(op: &str, axis: isize, shape: &[usize]) -> Result<usize> {
    let rank = shape.len() as isize;
    if (-rank..rank).contains(&axis) {
        Ok(axis.rem_euclid(rank) as usize)
    } else if rank == 0 {
        Err(error!(Shape, "{op}: there is no axis {axis} in the shape [], which has none"))
    } else {
        Err(error!(Shape, "{op}: there is no axis {axis} in the shape {shape:?}; use {} to {}", -rank, rank - 1))
    }
}
