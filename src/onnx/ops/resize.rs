//! `Resize` and `Upsample`. They resample one axis at a time, by tables of positions and weights that `interpolation`
//! computes on the host.

use super::arguments::{axes_among, sizes_from};
use super::arithmetic::as_exact_float;
use super::interpolation::{AxisResize, CoordinateTransform, Filter, FilterKernel, Rounding, Scale};
use super::tables::{along, table};
use super::{OpCall, Operator, SAME, Schema};
use crate::error::{ensure, error};
use crate::layout::checked_shape;
use crate::onnx::attributes::Attributes;
use crate::{Result, Scalar, Tensor};

pub(super) const OPERATORS: &[Schema] = &[("Resize", 2..=4, SAME, resize), ("Upsample", 1..=2, SAME, upsample)];

struct Resize {
    filter: Filter,
    transform: CoordinateTransform,
    /// The attribute `extrapolation_value`, which `tf_crop_and_resize` gives for a sample outside the input.
    outside: f32,
}

fn floats(call: &OpCall, index: usize) -> Result<Vec<f64>> {
    Ok(call.numbers(index)?.into_iter().map(Scalar::to_f64).collect())
}

/// `Upsample`, and also `Resize` at opset 10, which had the same definition.
fn upsample(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let linear = Filter::Weighted { kernel: FilterKernel::Linear, antialias: false, exclude_outside: false };
    let filter = attributes.choice("mode", &[("nearest", Filter::Nearest(Rounding::ByScale)), ("linear", linear)])?;
    let fixed = (opset < 9).then(|| attributes.required("scales", Attributes::floats)).transpose()?;
    let fixed: Option<Vec<f64>> = fixed.map(|scales| scales.iter().copied().map(f64::from).collect());
    let resize = Resize { filter, transform: CoordinateTransform::Asymmetric, outside: 0.0 };
    let operator = Operator::new(move |call| {
        let (x, scales) = (call.input(0)?, fixed.clone().map_or_else(|| floats(call, 1), Ok)?);
        resize.run(x, by_scales(x, &axes_among(x.rank(), None)?, &scales)?)
    });
    Ok(operator.host_inputs(&[1]).at_most_inputs(if opset < 9 { 1 } else { 2 }).grows())
}

fn resize(attributes: &Attributes, opset: u32) -> Result<Operator> {
    if opset < 11 {
        return upsample(attributes, opset);
    }
    let (filter, transform) = (Filter::parse(attributes)?, CoordinateTransform::parse(attributes)?);
    let resize = Resize { filter, transform, outside: attributes.float_or("extrapolation_value", 0.0)? };
    let axes = attributes.ints("axes")?.map(<[i64]>::to_vec);
    let policies: [(_, Option<Prefers>); 3] =
        [("stretch", None), ("not_larger", Some(f64::le)), ("not_smaller", Some(f64::ge))];
    let policy = attributes.choice("keep_aspect_ratio_policy", &policies)?;
    let operator = Operator::new(move |call| {
        let x = call.input(0)?;
        let axes = axes_among(x.rank(), axes.as_deref())?;
        let mut stretches = match [2, 3].map(|index| call.optional(index).is_some_and(|input| !input.is_empty())) {
            [true, false] => by_scales(x, &axes, &floats(call, 2)?)?,
            [false, true] => by_sizes(x, &axes, &sizes_from(0, "sizes", &call.ints(3)?)?, policy)?,
            _ => return Err(error!(Format, "it needs either `scales` or `sizes`, and not both")),
        };
        if transform == CoordinateTransform::Crop {
            let roi = floats(call, 1)?;
            ensure!(
                roi.is_empty() || roi.len() == 2 * axes.len() && roi.iter().all(|bound| bound.is_finite()),
                InvalidArgument,
                "`roi` is {roi:?}, and must be two finite numbers for each of {} axes",
                axes.len()
            );
            let (starts, ends) = roi.split_at(roi.len() / 2);
            for (stretch, (&start, &end)) in stretches.iter_mut().zip(starts.iter().zip(ends)) {
                stretch.region = [start, end];
            }
        }
        resize.run(x, stretches)
    });
    Ok(operator.host_inputs(&[1, 2, 3]).grows())
}

fn by_scales(x: &Tensor, axes: &[usize], scales: &[f64]) -> Result<Vec<AxisResize>> {
    ensure!(
        scales.len() == axes.len() && scales.iter().all(|&scale| scale > 0.0 && scale.is_finite()),
        InvalidArgument,
        "`scales` is {scales:?}, and must be a finite number above 0 for each of {} axes",
        axes.len()
    );
    let stretch = |(&axis, &scale): (&usize, &f64)| {
        let from = x.shape()[axis];
        let exact = from as f64 * scale;
        // A scale is an F32, so 5 times 1.4 falls just short of the 7 that is meant, and must not be truncated to 6.
        if exact as f32 == exact.round() as f32 {
            let to = exact.round() as usize;
            return AxisResize::new(axis, from, to, Scale::of_sizes(from, to));
        }
        AxisResize::new(axis, from, exact as usize, Scale::of_f32(scale))
    };
    Ok(axes.iter().zip(scales).map(stretch).collect())
}

/// A `keep_aspect_ratio_policy`: given the scales that two axes ask for, whether to use the first for both.
type Prefers = fn(&f64, &f64) -> bool;

fn by_sizes(x: &Tensor, axes: &[usize], sizes: &[usize], policy: Option<Prefers>) -> Result<Vec<AxisResize>> {
    ensure!(sizes.len() == axes.len(), Shape, "`sizes` is {sizes:?}, and must be one for each of {} axes", axes.len());
    let pairs = axes.iter().zip(sizes).map(|(&axis, &to)| (axis, x.shape()[axis], to));
    let scales = pairs.clone().filter(|&(_, from, _)| from > 0).map(|(_, from, to)| Scale::of_sizes(from, to));
    let shared = policy.and_then(|prefers| scales.reduce(|a, b| if prefers(&a.ratio(), &b.ratio()) { a } else { b }));
    let stretch = |(axis, from, to)| match shared {
        Some(scale) => AxisResize::new(axis, from, scale.apply(from).round() as usize, scale),
        None => AxisResize::new(axis, from, to, Scale::of_sizes(from, to)),
    };
    Ok(pairs.map(stretch).collect())
}

impl Resize {
    fn run(&self, x: &Tensor, mut stretches: Vec<AxisResize>) -> Result<Tensor> {
        let mut shape = x.shape().to_vec();
        stretches.iter().for_each(|stretch| shape[stretch.axis] = stretch.to);
        if checked_shape("resize", &shape)?.contains(&0) {
            return Tensor::zeros(shape, x.dtype(), x.device());
        }
        ensure!(!x.is_empty(), Shape, "cannot resize the empty {:?} to {shape:?}", x.shape());
        // Scales so close to 1 that no size changes give a copy, as in PyTorch and ONNX Runtime.
        if stretches.iter().all(AxisResize::keeps_size) {
            return Ok(x.clone());
        }
        stretches.retain(|stretch| !self.transform.changes_nothing(stretch));
        // The axis that shrinks most goes first, which keeps the intermediate tensors small.
        stretches.sort_by(|a, b| a.scale.ratio().total_cmp(&b.scale.ratio()));

        let mut y = x.clone();
        for (pass, stretch) in stretches.iter().enumerate() {
            let source = |position| self.transform.source(stretch, position);
            y = match self.filter {
                Filter::Nearest(rounding) => {
                    let sources = table(stretch.to, x.device(), |at| rounding.nearest(stretch, source(at)))?;
                    y.index_select(stretch.axis as isize, &sources)?
                }
                Filter::Weighted { kernel, antialias, exclude_outside } => {
                    let (y, width) =
                        (as_exact_float(&y)?, if antialias { stretch.scale.ratio().recip().max(1.0) } else { 1.0 });
                    let is_last = pass + 1 == stretches.len() && x.dtype().is_float();
                    let dtype = if is_last { x.dtype() } else { y.dtype().widened() };
                    y.resample(stretch.axis, stretch.to, kernel.taps(width).min(stretch.from), dtype, |at, weights| {
                        kernel.fill_weights(source(at), width, stretch.from, exclude_outside, weights)
                    })?
                }
            };
        }
        if y.dtype() != x.dtype() {
            y = y.round()?.cast(x.dtype())?;
        }
        stretches.iter().filter(|_| self.transform == CoordinateTransform::Crop).try_fold(y, |y, stretch| {
            let inside = 0.0..=(stretch.from - 1) as f64;
            let is_inside = table(stretch.to, x.device(), |at| inside.contains(&self.transform.source(stretch, at)))?;
            along(&is_inside, stretch.axis, x.rank())?.where_cond(y, self.outside)
        })
    }
}
