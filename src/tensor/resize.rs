//! Resizing images with PyTorch's conventions, one axis at a time.

use super::{Tensor, run};
use crate::error::ensure;
use crate::layout::checked_shape;
use crate::op::{Resample, Spec};
use crate::{DType, Result};

const OP: &str = "resize";

/// The filter of [`Tensor::resize`], as in `Resize::bicubic().antialias(true)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Resize {
    filter: Filter,
    antialias: bool,
    align_corners: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Filter {
    Nearest,
    Linear,
    Cubic,
}

impl Resize {
    /// Each output is the input at `floor(position * (input size / output size))`, computed in f32 as PyTorch does.
    pub fn nearest() -> Self {
        Self { filter: Filter::Nearest, antialias: false, align_corners: false }
    }

    /// Linear interpolation along each axis.
    pub fn bilinear() -> Self {
        Self { filter: Filter::Linear, ..Self::nearest() }
    }

    /// Cubic interpolation along each axis.
    pub fn bicubic() -> Self {
        Self { filter: Filter::Cubic, ..Self::nearest() }
    }

    /// Whether the filter widens when shrinking, as Pillow's does. Not for `nearest`.
    pub fn antialias(self, antialias: bool) -> Self {
        Self { antialias, ..self }
    }

    /// Whether the centres of the corner pixels stay in place, and not their outer edges. Not for `nearest`.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// Input positions for each output position.
    fn scale(self, from: usize, to: usize) -> f64 {
        match self.align_corners {
            true if to == 1 => 0.0,
            true => (from - 1) as f64 / (to - 1) as f64,
            false => from as f64 / to as f64,
        }
    }

    /// The filter's support to each side, in input positions, and the factor by which antialiasing has stretched it.
    fn support(self, scale: f64) -> (f64, f64) {
        let stretch = if self.antialias { scale.max(1.0) } else { 1.0 };
        (stretch * if self.filter == Filter::Cubic { 2.0 } else { 1.0 }, stretch)
    }

    /// The filter at `distance`: a triangle, or Keys's cubic, for which PyTorch takes `a` = -0.75, and -0.5 with
    /// antialiasing.
    fn weight(self, distance: f64) -> f64 {
        let (x, a) = (distance.abs(), if self.antialias { -0.5 } else { -0.75 });
        match self.filter {
            Filter::Cubic if x < 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Filter::Cubic if x < 2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
            Filter::Linear if x < 1.0 => 1.0 - x,
            _ => 0.0,
        }
    }

    /// Fills in the weights of the run of inputs behind one output, and gives the run's start and length.
    fn run_for(self, position: usize, from: usize, scale: f64, weights: &mut [f64]) -> [usize; 2] {
        let (support, stretch) = self.support(scale);
        let centre = scale * (position as f64 + 0.5);
        if self.antialias {
            let first = (centre - support + 0.5) as usize;
            let len = ((centre + support + 0.5) as usize).min(from).saturating_sub(first).min(weights.len());
            for (k, weight) in weights[..len].iter_mut().enumerate() {
                *weight = self.weight(((first + k) as f64 - centre + 0.5) / stretch);
            }
            let sum: f64 = weights.iter().sum();
            weights.iter_mut().filter(|_| sum != 0.0).for_each(|weight| *weight /= sum);
            return [first.min(from - 1), len];
        }
        // Taps outside the image read its edge.
        let source = if self.align_corners { scale * position as f64 } else { centre - 0.5 };
        let inside = |tap: isize| tap.clamp(0, from as isize - 1) as usize;
        let taps = source.floor() as isize + 1 - support as isize..=source.floor() as isize + support as isize;
        let (first, last) = (inside(*taps.start()), inside(*taps.end()));
        taps.for_each(|tap| weights[inside(tap) - first] += self.weight(tap as f64 - source));
        [first, last - first + 1]
    }
}

impl Tensor {
    /// Resizes floats of `[batch, channels, height, width]` to a new height and width.
    ///
    /// ```
    /// # use wgtensor::{Device, Resize, Tensor};
    /// let image = Tensor::from_slice(&[0.0_f32, 3.0], [1, 1, 1, 2], &Device::auto()?)?;
    /// assert_eq!(image.resize([1, 4], Resize::bilinear())?.to_vec::<f32>()?, [0.0, 0.75, 2.25, 3.0]);
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn resize(&self, size: [usize; 2], options: Resize) -> Result<Tensor> {
        self.spec.expect_float(OP)?;
        ensure!(
            self.rank() == 4 && !self.shape()[2..].contains(&0) && !size.contains(&0),
            Shape,
            "{OP}: cannot resize {:?} to {size:?}; it needs [batch, channels, height, width], and no height or width of 0",
            self.shape()
        );
        checked_shape(OP, &[&self.shape()[..2], &size].concat())?;
        ensure!(
            options.filter != Filter::Nearest || !(options.antialias || options.align_corners),
            InvalidArgument,
            "{OP}: nearest takes neither antialias nor align_corners; use bilinear or bicubic"
        );
        // The axis that shrinks more goes first, which keeps the intermediate result small.
        let (first, second) = if size[1] * self.shape()[2] <= size[0] * self.shape()[3] { (3, 2) } else { (2, 3) };
        let resize = |x: &Tensor, axis: usize, dtype| match x.with_channels_last() {
            Some(pixels) => Ok(pixels.resize_axis(axis - 1, size[axis - 2], options, dtype)?.with_channels_second()),
            None => x.resize_axis(axis, size[axis - 2], options, dtype),
        };
        // An axis that keeps its size is left alone: the filter's weights of 0 would make NaN of an infinite neighbour.
        match [first, second].map(|axis| size[axis - 2] != self.shape()[axis]) {
            [false, false] => Ok(self.clone()),
            [true, false] => resize(self, first, self.dtype()),
            [false, true] => resize(self, second, self.dtype()),
            [true, true] => {
                let between = resize(self, first, self.dtype().widened())?;
                resize(&between, second, self.dtype())
            }
        }
    }

    /// Resizes one axis. The result has `dtype`, except that `nearest` only copies elements and so keeps their dtype.
    fn resize_axis(&self, axis: usize, to: usize, options: Resize, dtype: DType) -> Result<Tensor> {
        let (from, device) = (self.shape()[axis], self.device());
        if options.filter == Filter::Nearest {
            // This is computed in f32, as in PyTorch, so that a position on a boundary picks the same input.
            let source = |position| ((position as f32 * (from as f32 / to as f32)) as u32).min(from as u32 - 1);
            return self.index_select(axis as isize, &Self::from_elements(OP, &[to], device, (0..to).map(source))?);
        }
        let scale = options.scale(from, to);
        let taps = (2 * options.support(scale).0.ceil() as usize + usize::from(options.antialias)).min(from);
        self.resample(axis, to, taps, dtype, |position, weights| options.run_for(position, from, scale, weights))
    }

    /// Resamples an axis of a float tensor to `to` positions, each a weighted sum of a run of at most `taps`
    /// consecutive inputs.
    ///
    /// `run_for` fills in a position's weights, which start as zeros, and gives the start and length of its run.
    pub(crate) fn resample(
        &self,
        axis: usize,
        to: usize,
        taps: usize,
        dtype: DType,
        run_for: impl Fn(usize, &mut [f64]) -> [usize; 2],
    ) -> Result<Tensor> {
        let (device, wide) = (self.device(), self.dtype().widened());
        let runs = Spec::dense(DType::U32, checked_shape(OP, &[to, 2])?);
        let weights = Spec::dense(wide, checked_shape(OP, &[to, taps])?);
        let op = Resample { axis }.into_op(OP, [&self.spec, &runs, &weights], dtype)?;

        // One pass fills both tables, so neither is started until the device has room for the two.
        let fill = |runs: &mut [u8], weights: &mut [u8]| {
            let mut row = vec![0.0; taps];
            let rows = runs.chunks_exact_mut(size_of::<[u32; 2]>()).zip(weights.chunks_exact_mut(taps * wide.size()));
            for (position, (run, slots)) in rows.enumerate() {
                row.fill(0.0);
                run.copy_from_slice(bytemuck::bytes_of(&run_for(position, &mut row).map(|value| value as u32)));
                for (slot, &weight) in slots.chunks_exact_mut(wide.size()).zip(&row) {
                    match wide {
                        DType::F64 => slot.copy_from_slice(&weight.to_le_bytes()),
                        _ => slot.copy_from_slice(&(weight as f32).to_le_bytes()),
                    }
                }
            }
            Ok(())
        };
        let mut tables = Vec::new();
        let runs = Self::written_by(OP, runs.shape(), DType::U32, device, |runs| {
            tables.push(Self::written_by(OP, weights.shape(), wide, device, |weights| fill(runs, weights))?);
            Ok(())
        })?;
        run(op, &[self, &runs, &tables[0]])
    }
}
