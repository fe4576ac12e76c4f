//! Pooling over regions of interest. The regions decide how many samples are taken, so they are read on the host.

use std::collections::BTreeMap;

use super::arguments::{dimensions, expect_shape, size_from};
use super::tables::{along, table};
use super::{OpCall, Operator, SAME, Schema};
use crate::error::{ensure, error};
use crate::layout::checked_shape;
use crate::onnx::attributes::Attributes;
use crate::{DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("MaxRoiPool", 2..=2, SAME, max_roi_pool),
    ("RoiAlign", 3..=3, SAME, |attributes, opset| {
        let align = RoiAlign::parse(attributes, opset)?;
        Ok(Operator::new(move |call| align.run(call)).host_inputs(&[1, 2]).grows())
    }),
];

/// `RoiAlign` takes its regions in batches of about this many sampled elements, which bounds its temporary memory.
const BATCH_ELEMENTS: usize = 1 << 22;

/// The sizes of a batch of images that has pixels.
fn image_sizes(x: &Tensor) -> Result<[usize; 4]> {
    let sizes = dimensions(x, "[batch, channels, height, width]")?;
    ensure!(sizes[2] * sizes[3] > 0, Shape, "the images of {:?} have no pixels", x.shape());
    Ok(sizes)
}

/// The numbers of the regions, which are the rows of the second input.
fn region_numbers(call: &OpCall, width: usize) -> Result<Vec<f32>> {
    let regions = call.input(1)?;
    expect_shape("rois", regions, &[regions.len() / width, width])?;
    let numbers = regions.cast(DType::F32)?.to_vec::<f32>()?;
    ensure!(numbers.iter().all(|number| number.is_finite()), InvalidArgument, "a region has a NaN or an infinity");
    Ok(numbers)
}

fn image_of(index: i64, images: usize) -> Result<usize> {
    let image = usize::try_from(index).ok().filter(|&image| image < images);
    image.ok_or_else(|| error!(Index, "a region is in image {index}, and the batch has {images}"))
}

fn max_roi_pool(attributes: &Attributes, _: u32) -> Result<Operator> {
    let bins: [usize; 2] = (attributes.sizes("pooled_shape", 1)?.try_into())
        .map_err(|_| error!(Format, "the attribute `pooled_shape` must have a height and a width"))?;
    let scale = attributes.float_or("spatial_scale", 1.0)?;
    let operator = Operator::new(move |call| {
        let x = call.input(0)?;
        let [images, channels, ..] = image_sizes(x)?;
        let mut results = vec![Tensor::zeros([0, channels, bins[0], bins[1]], x.dtype(), call.device)?];
        for region in region_numbers(call, 5)?.chunks(5) {
            call.cancel.check()?;
            let image = x.narrow(0, image_of(region[0] as i64, images)?, 1)?;
            let ends = |first: usize| [region[first], region[first + 2]].map(|corner| (corner * scale).round());
            results.push(maxima_of_bins(&maxima_of_bins(&image, 2, ends(2), bins[0])?, 3, ends(1), bins[1])?);
        }
        Tensor::concat(&results, 0)
    });
    Ok(operator.host_inputs(&[1]).grows())
}

/// Divides the positions `first..=last` of an axis into bins, and takes the maximum of each, or 0 if it is outside `x`.
fn maxima_of_bins(x: &Tensor, axis: usize, [first, last]: [f32; 2], bins: usize) -> Result<Tensor> {
    let (size, bin_size) = (x.shape()[axis], (last - first + 1.0).max(1.0) / bins as f32);
    let edge = |offset: f32| ((first + offset) as usize).min(size);
    let span = |bin: usize| edge((bin as f32 * bin_size).floor())..edge(((bin + 1) as f32 * bin_size).ceil());
    let longest = (bin_size as usize).saturating_add(2).min(size);
    // A shorter bin repeats its last position, which cannot change its maximum.
    let position = |at: usize| (span(at / longest).start + at % longest).min(span(at / longest).end.max(1) - 1) as u32;
    let positions = table(bins * longest, x.device(), position)?.reshape([bins, longest])?;
    let maxima = x.index_select(axis as isize, &positions)?.max(axis as isize + 1)?;
    let is_filled = table(bins, x.device(), |bin| !span(bin).is_empty())?;
    along(&is_filled, axis, 4)?.where_cond(maxima, 0)
}

struct RoiAlign {
    bins: [usize; 2],
    /// The samples along each side of a bin, or 0 for about one for each pixel.
    samples: usize,
    scale: f32,
    is_half_pixel: bool,
    takes_max: bool,
}

/// A region along one axis, in pixels.
#[derive(Clone, Copy)]
struct Extent {
    start: f32,
    bin_size: f32,
}

struct Region {
    /// Its position in the result.
    number: usize,
    image: usize,
    extents: [Extent; 2],
}

impl RoiAlign {
    fn parse(attributes: &Attributes, opset: u32) -> Result<Self> {
        let modes = [("half_pixel", true), ("output_half_pixel", false)];
        Ok(Self {
            bins: [attributes.count("output_height")?.unwrap_or(1), attributes.count("output_width")?.unwrap_or(1)],
            samples: size_from(0, "sampling_ratio", attributes.int_or("sampling_ratio", 0)?)?,
            scale: attributes.float_or("spatial_scale", 1.0)?,
            is_half_pixel: opset >= 16 && attributes.choice("coordinate_transformation_mode", &modes)?,
            takes_max: attributes.choice("mode", &[("avg", false), ("max", true)])?,
        })
    }

    fn run(&self, call: &OpCall) -> Result<Tensor> {
        let x = call.input(0)?;
        let [images, channels, height, width] = image_sizes(x)?;
        let corners = region_numbers(call, 4)?;
        expect_shape("batch_indices", call.input(2)?, &[corners.len() / 4])?;
        // Regions that have the same grid of samples are pooled together.
        let mut by_grid = BTreeMap::<[usize; 2], Vec<Region>>::new();
        for (number, (corners, image)) in corners.chunks(4).zip(call.ints(2)?).enumerate() {
            let extents = [0, 1].map(|axis| self.extent([corners[1 - axis], corners[3 - axis]], self.bins[axis]));
            let grid = extents.map(|it| if self.samples > 0 { self.samples } else { it.bin_size.ceil() as usize });
            by_grid.entry(grid).or_default().push(Region { number, image: image_of(image, images)?, extents });
        }

        let pixels = x.permute([0, 2, 3, 1])?.reshape([images * height * width, channels])?;
        let zeros = |count| Tensor::zeros([count, self.bins[0], self.bins[1], channels], x.dtype(), call.device);
        let (mut parts, mut rows, mut done) = (vec![zeros(0)?], vec![0_u32; corners.len() / 4], 0);
        for (grid, regions) in by_grid {
            let each: usize =
                checked_shape("roi_align", &[&self.bins, &grid, &[channels][..]].concat())?.iter().product();
            for regions in regions.chunks((BATCH_ELEMENTS / each.max(1)).max(1)) {
                call.cancel.check()?;
                parts.push(if each == 0 {
                    zeros(regions.len())?
                } else {
                    self.pool(&pixels, [height, width], grid, regions)?
                });
                for region in regions {
                    (rows[region.number], done) = (done, done + 1);
                }
            }
        }
        let rows = Tensor::from_slice(&rows, [rows.len()], call.device)?;
        Tensor::concat(&parts, 0)?.index_select(0, &rows)?.permute([0, 3, 1, 2])
    }

    fn extent(&self, corners: [f32; 2], bins: usize) -> Extent {
        let [start, end] = corners.map(|corner| corner * self.scale - if self.is_half_pixel { 0.5 } else { 0.0 });
        let size = if self.is_half_pixel { end - start } else { (end - start).max(1.0) };
        Extent { start, bin_size: size / bins as f32 }
    }

    /// The bins of these regions, as `[regions, height, width, channels]`. `pixels` has a row for each pixel.
    fn pool(&self, pixels: &Tensor, sizes: [usize; 2], grid: [usize; 2], regions: &[Region]) -> Result<Tensor> {
        // For the lower or the upper neighbour of each sample along an axis: its share of the row's number, and its weight.
        let neighbours = |axis: usize, is_upper: bool| -> Result<[Tensor; 2]> {
            let (count, size) = (self.bins[axis] * grid[axis], sizes[axis]);
            let neighbour = |at: usize| {
                let (region, bin, sample) = (&regions[at / count], at % count / grid[axis], at % grid[axis]);
                let Extent { start, bin_size } = region.extents[axis];
                let place = start + bin as f32 * bin_size + (sample as f32 + 0.5) * bin_size / grid[axis] as f32;
                let inside = place.clamp(0.0, (size - 1) as f32);
                let pixel = (inside as usize + usize::from(is_upper)).min(size - 1);
                let weight = if is_upper { inside.fract() } else { 1.0 - inside.fract() };
                let row = if axis == 0 { (region.image * size + pixel) * sizes[1] } else { pixel };
                (row as u32, if (-1.0..=size as f32).contains(&place) { weight } else { 0.0 })
            };
            let mut shape = [regions.len(), 1, 1, 1, 1];
            (shape[1 + 2 * axis], shape[2 + 2 * axis]) = (self.bins[axis], grid[axis]);
            let rows = table(regions.len() * count, pixels.device(), |at| neighbour(at).0)?;
            let weights = table(regions.len() * count, pixels.device(), |at| neighbour(at).1)?;
            Ok([rows.reshape(shape)?, weights.reshape(shape)?])
        };
        let term = |[is_below, is_right]: [bool; 2]| {
            let ([rows, row_weights], [columns, column_weights]) = (neighbours(0, is_below)?, neighbours(1, is_right)?);
            let values = pixels.index_select(0, &rows.add(columns)?)?.widened()?;
            values.mul(row_weights.mul(column_weights)?.cast(values.dtype())?.unsqueeze(-1)?)
        };
        // The specification's reference takes the greatest of a sample's four weighted terms, not their sum.
        let combine = |a: Tensor, b: Tensor| if self.takes_max { a.maximum(b) } else { a.add(b) };
        let others = [[false, true], [true, false], [true, true]];
        let samples = others.into_iter().try_fold(term([false; 2])?, |sum, corner| combine(sum, term(corner)?))?;
        if self.takes_max { samples.max([2, 4]) } else { samples.mean([2, 4]) }?.cast(pixels.dtype())
    }
}
