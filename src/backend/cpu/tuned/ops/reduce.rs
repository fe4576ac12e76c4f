//! Calls the kernels of reductions and pools.

use arrayvec::ArrayVec;

use super::call::{TunedOp, View};
use crate::backend::cpu::tuned::block::can_move;
use crate::backend::cpu::tuned::pool::{Pool, PoolAxis};
use crate::backend::cpu::tuned::reduce::{Reduce, ReduceKernels};
use crate::layout::{AxisSet, Layout, Walk};
use crate::op::{self, Pooling, Reduction, Statistic};
use crate::{DType, Result};

impl TunedOp<'_> {
    pub fn reduce(&self, family: &op::Reduce) -> Result<()> {
        self.reduction(family.reduction, self.split(family.axes))
    }

    pub fn summary(&self, family: &op::Summary) -> Result<()> {
        let divisor = match family.statistic {
            Statistic::Variance { divisor } => Some(divisor as f64),
            Statistic::LogSumExp => None,
        };
        let kernels = ReduceKernels::for_statistic(self.engine.isa, family.statistic, self.inputs[0].dtype);
        self.fold(kernels, self.split(family.axes), divisor)
    }

    /// The input's layout along the axes that are kept, and along the reduced `axes`.
    fn split(&self, axes: AxisSet) -> [Layout; 2] {
        let x = self.inputs[0].layout;
        [false, true].map(|is_reduced| x.select((0..x.rank()).filter(|&axis| axes.contains(axis) == is_reduced)))
    }

    fn reduction(&self, reduction: Reduction, views: [Layout; 2]) -> Result<()> {
        let divisor = (reduction == Reduction::Mean).then(|| views[1].len() as f64);
        self.fold(ReduceKernels::for_reduction(self.engine.isa, reduction, self.inputs[0].dtype), views, divisor)
    }

    fn fold(&self, kernels: ReduceKernels, [kept, along]: [Layout; 2], divisor: Option<f64>) -> Result<()> {
        let x = View { layout: &kept, ..self.inputs[0] };
        let reduce = Reduce { op: self.name, kernels, x, along, divisor, output: self.output };
        // SAFETY: `kept` and `along` together address only elements of the input, which lies within its buffer. The
        // output has an element for each of `kept`, and no other user.
        unsafe { reduce.compute(self.engine, &|bytes| self.temporary(bytes)) }
    }

    pub fn pool(&self, family: &op::Pool) -> Option<Result<()>> {
        let (x, pooling) = (self.inputs[0], family.pooling);
        let axis = |(index, &geometry): (usize, &op::WindowAxis)| {
            let (input, memory_stride) = (x.layout.shape[2 + index], x.layout.strides[2 + index]);
            PoolAxis { geometry, input, output: self.output.layout.shape[2 + index], memory_stride }
        };
        let axes: ArrayVec<PoolAxis, 3> = family.window_axes.iter().enumerate().map(axis).collect();
        // The kernels slide along two axes. A last axis that the window does not slide along holds a pixel's channels.
        let sliding = match axes[..] {
            [down, along, last] if last.is_identity() => Some(([down, along], (last.input, last.memory_stride))),
            [along, last] if last.is_identity() => Some(([PoolAxis::SINGLE, along], (last.input, last.memory_stride))),
            [down, along] => Some(([down, along], (1, 1))),
            [along] => Some(([PoolAxis::SINGLE, along], (1, 1))),
            _ => None,
        };
        let images = x.layout.select(0..2);
        let run_kernel = |(axes, channels)| {
            let pool =
                Pool { op: self.name, pooling, x, images: Walk::new(&[&images]), axes, channels, output: self.output };
            // SAFETY: the axes' sizes and strides come from the views, which lie within their buffers. This is called
            // only for a dtype that casts to F32, and the output has no other user.
            unsafe { pool.compute(self.engine) }
        };
        // If no window touches the padding, a pool is a strided reduction. That suits large windows, and takes every
        // dtype.
        let is_inside = axes.iter().all(|axis| axis.geometry.padding[0] == 0 && axis.extent(axis.output) <= axis.input);
        let is_global = is_inside && axes.iter().all(|axis| axis.output == 1 || axis.is_identity());
        let is_f32 = x.dtype != DType::F64 && can_move(x.dtype, DType::F32);
        sliding.filter(|_| is_f32 && !is_global).and_then(run_kernel).or_else(|| {
            let (mut kept, mut along) = (images.clone(), images.select([]));
            for PoolAxis { geometry, output, memory_stride, .. } in axes.iter().filter(|_| is_inside) {
                kept.shape.push(*output);
                kept.strides.push(memory_stride * geometry.stride as isize);
                along.shape.push(geometry.kernel);
                along.strides.push(memory_stride * geometry.dilation as isize);
            }
            is_inside.then(|| {
                self.reduction(if pooling == Pooling::Max { Reduction::Max } else { Reduction::Mean }, [kept, along])
            })
        })
    }
}
