//! Calls the kernels of reductions and pools.

use arrayvec::ArrayVec;

use super::call::{Call, View};
use crate::backend::cpu::tuned::block::can_move;
use crate::backend::cpu::tuned::pool::{Axis, Pool};
use crate::backend::cpu::tuned::reduce::{Kernels, Reduce};
use crate::layout::{AxisSet, Layout, Walk};
use crate::op::{self, Pooling, Reduction, Statistic};
use crate::{DType, Result};

impl Call<'_> {
    pub fn reduce(&self, family: &op::Reduce) -> Result<()> {
        self.reduction(family.reduction, self.split(family.axes))
    }

    pub fn summary(&self, family: &op::Summary) -> Result<()> {
        let divisor = match family.statistic {
            Statistic::Variance { divisor } => Some(divisor as f64),
            Statistic::LogSumExp => None,
        };
        let kernels = Kernels::for_statistic(self.engine.isa, family.statistic, self.inputs[0].dtype);
        self.fold(kernels, self.split(family.axes), divisor)
    }

    /// The input along the axes that are kept, and along these.
    fn split(&self, axes: AxisSet) -> [Layout; 2] {
        let x = self.inputs[0].layout;
        [false, true].map(|is_reduced| x.select((0..x.rank()).filter(|&axis| axes.contains(axis) == is_reduced)))
    }

    fn reduction(&self, reduction: Reduction, views: [Layout; 2]) -> Result<()> {
        let divisor = (reduction == Reduction::Mean).then(|| views[1].len() as f64);
        self.fold(Kernels::for_reduction(self.engine.isa, reduction, self.inputs[0].dtype), views, divisor)
    }

    fn fold(&self, kernels: Kernels, [kept, along]: [Layout; 2], divisor: Option<f64>) -> Result<()> {
        let x = View { layout: &kept, ..self.inputs[0] };
        let reduce = Reduce { op: self.name, kernels, x, along, divisor, output: self.output };
        // SAFETY: see `Call`.
        unsafe { reduce.compute(self.engine, &|bytes| self.temporary(bytes)) }
    }

    pub fn pool(&self, family: &op::Pool) -> Option<Result<()>> {
        let (x, pooling) = (self.inputs[0], family.pooling);
        let axis = |(index, &slide): (usize, &op::Slide)| {
            let (input, step) = (x.layout.shape[2 + index], x.layout.strides[2 + index]);
            Axis { slide, input, output: self.output.layout.shape[2 + index], step }
        };
        let axes: ArrayVec<Axis, 3> = family.slides.iter().enumerate().map(axis).collect();
        let sliding = match axes[..] {
            [down, along, last] if last.stands_still() => Some(([down, along], (last.input, last.step))),
            [along, last] if last.stands_still() => Some(([Axis::SINGLE, along], (last.input, last.step))),
            [down, along] => Some(([down, along], (1, 1))),
            [along] => Some(([Axis::SINGLE, along], (1, 1))),
            _ => None,
        };
        let images = x.layout.select(0..2);
        let slide = |(axes, channels)| {
            let pool =
                Pool { op: self.name, pooling, x, images: Walk::new(&[&images]), axes, channels, output: self.output };
            // SAFETY: see `Call`.
            unsafe { pool.compute(self.engine) }
        };
        // Windows that all lie inside the input are the lines of a reduction, which suits large ones and every dtype.
        let is_inside = axes.iter().all(|axis| axis.slide.padding[0] == 0 && axis.extent(axis.output) <= axis.input);
        let is_global = is_inside && axes.iter().all(|axis| axis.output == 1 || axis.stands_still());
        let is_f32 = x.dtype != DType::F64 && can_move(x.dtype, DType::F32);
        sliding.filter(|_| is_f32 && !is_global).and_then(slide).or_else(|| {
            let (mut kept, mut along) = (images.clone(), images.select([]));
            for Axis { slide, output, step, .. } in axes.iter().filter(|_| is_inside) {
                kept.shape.push(*output);
                kept.strides.push(step * slide.stride as isize);
                along.shape.push(slide.kernel);
                along.strides.push(step * slide.dilation as isize);
            }
            is_inside.then(|| {
                self.reduction(if pooling == Pooling::Max { Reduction::Max } else { Reduction::Mean }, [kept, along])
            })
        })
    }
}
