//! Runs a convolution as the implicit GEMM of `conv_tiles.cu`, which has a row for each pixel and a column for each filter.
//!
//! The kernel is fastest when the channels are last in both the input and the filters, since it then loads 16 bytes of
//! channels at a time. So an operand in another order is first copied. The filters' copy is kept for later ops.

use arrayvec::ArrayVec;

use super::BoundOp;
use super::launch::{Words, words};
use super::lines::{Lines, vector_len};
use super::source::KernelFile;
use super::tile_shapes::Loads;
use super::tiles::{Operand, TiledProduct, divisor};
use crate::backend::{Binding, Memory, PackFormat};
use crate::layout::{Layout, Shape, Walk, channels_last};
use crate::op::{Chain, Conv, Epilogue, Op, Spec, WindowAxis};
use crate::{DType, Result};

fn suits_tiles(op: &Op, family: &Conv) -> bool {
    let (x, output) = (&op.inputs[0], &op.outputs[0].layout);
    family.channels_last
        && output.offset == 0
        && !family.transposed
        && family.uses_tiles(op)
        && x.dtype.widened() == DType::F32
        && field_bits(family, &x.layout).sum::<u32>() <= u32::BITS
}

/// The width of each spatial axis's field in a `Position`'s coordinates, with its guard.
fn field_bits(family: &Conv, x: &Layout) -> impl Iterator<Item = u32> {
    let padded =
        family.window_axes.iter().zip(&x.shape[2..]).map(|(axis, size)| size + axis.padding[0] + axis.padding[1]);
    padded.map(|size| size.next_power_of_two().ilog2() + 1)
}

/// An input of the op, or a copy of it.
struct Image {
    address: u64,
    layout: Layout,
}

impl Image {
    fn of(bound: &BoundOp, input: usize) -> Self {
        Self { address: bound.input_addresses[input], layout: bound.op.inputs[input].layout.clone() }
    }

    /// A dense, channels-last copy of an input, or `None` if there is no memory for it. A weight's copy may be kept.
    fn copy_of(bound: &BoundOp, input: usize, is_weight: bool) -> Result<Option<Self>> {
        let (spec, workspace) = (&bound.op.inputs[input], bound.workspace);
        let order = channels_last(spec.layout.rank());
        let bytes = (spec.layout.len() as u64 * spec.dtype.size() as u64).next_multiple_of(16);
        let fill = |memory: &Memory| {
            let source = spec.viewed(spec.layout.select(order.clone()));
            let target = Spec::dense(spec.dtype, source.shape().clone());
            let copy = Chain::copy(spec.dtype).into_op([source], target);
            workspace.run(&copy, &bound.inputs[input..=input], &Binding { memory, bytes: 0..bytes })
        };
        let format = PackFormat { method: "channels last", view: spec.clone() };
        let kept = if is_weight { workspace.packed(input, &format, bytes, &fill)? } else { None };
        let memory = match kept {
            Some(memory) => memory,
            None => match workspace.temporary(bytes) {
                Err(fault) if fault.is_out_of_memory() => return Ok(None),
                memory => memory.and_then(|memory| fill(&memory).map(|()| memory))?,
            },
        };
        let address = super::address(bound.cuda, workspace, &Binding { memory: &memory, bytes: 0..bytes })?;
        Ok(Some(Self { address, layout: Layout::dense_in_order(spec.shape().clone(), &order) }))
    }

    /// Whether each pixel's channels are adjacent, and start at a multiple of `width`.
    fn has_aligned_pixels(&self, width: usize) -> bool {
        let is_aligned = |(axis, (size, stride)): (usize, (usize, isize))| match axis {
            1 => stride == 1,
            _ => size == 1 || stride % width as isize == 0,
        };
        self.layout.offset.is_multiple_of(width) && self.layout.axes().enumerate().all(is_aligned)
    }

    fn is_channels_last(&self) -> bool {
        self.layout.select(channels_last(self.layout.rank())).is_contiguous()
    }
}

pub(super) fn run(bound: &BoundOp, family: &Conv) -> Result<bool> {
    if !suits_tiles(bound.op, family) {
        return Ok(false);
    }
    let (dtype, mut x, mut weight) = (bound.op.inputs[0].dtype, Image::of(bound, 0), Image::of(bound, 1));
    let width = vector_len(dtype);
    let has_whole_chunks = weight.layout.shape[1].is_multiple_of(width);
    if has_whole_chunks && !x.has_aligned_pixels(width) {
        x = Image::copy_of(bound, 0, false)?.unwrap_or(x);
    }
    // A gathered input can follow the order of row-major filters too.
    let is_gathered = !has_whole_chunks || !x.has_aligned_pixels(width);
    if !(weight.is_channels_last() || is_gathered && weight.layout.is_contiguous()) {
        let Some(copy) = Image::copy_of(bound, 1, true)? else { return Ok(false) };
        weight = copy;
    }
    // SAFETY: each image is a view of the op, or a copy that the workspace holds. The output and the residual are dense
    // and channels-last, since `family.channels_last` is set.
    unsafe { product(bound, family, &x, &weight, is_gathered).run() }
}

/// The product of an op from [`small_op`], whose operands need no copy.
pub(super) fn in_place<'a>(bound: &'a BoundOp<'a>, family: &Conv) -> TiledProduct<'a> {
    product(bound, family, &Image::of(bound, 0), &Image::of(bound, 1), false)
}

/// The convolution as one product for each group. The weight is dense, and channels-last unless `is_gathered`.
fn product<'a>(
    bound: &'a BoundOp<'a>,
    family: &Conv,
    x: &Image,
    weight: &Image,
    is_gathered: bool,
) -> TiledProduct<'a> {
    let (dtype, output) = (bound.op.inputs[0].dtype, &bound.op.outputs[0].layout);
    let (all_filters, channels) = (weight.layout.shape[0], weight.layout.shape[1]);
    let (filters, inner) = (all_filters / family.groups, weight.layout.len() / all_filters);
    let steps =
        [channels as isize * x.layout.strides[1], (filters * inner) as isize, filters as isize, filters as isize];
    let mut groups = Walk::from_axes([(family.groups, steps)]);
    // The first window starts in the padding, so its position may wrap around.
    let paddings = family.window_axes.iter().zip(&x.layout.strides[2..]);
    let corner = paddings
        .fold(x.layout.offset, |at, (axis, &stride)| at.wrapping_add_signed(-(axis.padding[0] as isize * stride)));
    let residual = family.epilogue.residual.map_or(0, |input| bound.op.inputs[input].layout.offset);
    groups.origin = [corner, weight.layout.offset, residual, 0];

    let lines = Lines { dtype, count: filters, len: inner, line_stride: inner as isize, inner_stride: 1, view: 1 };
    let loads = Loads { dtype, along: true, aligned: !is_gathered };
    let windows = Operand { address: x.address, loads, words: windows(family, &x.layout, weight, output) };
    TiledProduct {
        bound,
        file: KernelFile::ConvTiles,
        operands: [windows, Operand::matrices(weight.address, &lines, &groups)],
        sizes: [output.len() / all_filters, inner, filters],
        batch: groups,
        row_stride: all_filters,
        epilogue: family.epilogue,
        bias_step: filters,
        residual_strides: [all_filters as isize, 1],
    }
}

/// The `Windows` of `conv_tiles.cu`.
fn windows(family: &Conv, x: &Layout, weight: &Image, output: &Layout) -> Words {
    // Each axis of a `Numbering` is a size and a step, and the outermost is first here.
    type Axes = ArrayVec<(usize, [isize; 2]), 4>;
    let (mut pixels, mut taps) = (Axes::from_iter([(x.shape[0], [x.strides[0], 0])]), Axes::new());
    let (mut low, mut high, mut guards, mut one) = (0, 0, 0, 1_isize);
    for (at, (axis, bits)) in family.window_axes.iter().zip(field_bits(family, x)).enumerate() {
        let step = |count: usize| [x.strides[2 + at], one].map(|unit| unit.wrapping_mul(count as isize));
        pixels.push((output.shape[2 + at], step(axis.stride)));
        taps.push((axis.kernel, step(axis.dilation)));
        let (guard, padding) = (one << (bits - 1), axis.padding[0] as isize);
        low += guard - padding * one;
        high += guard + (padding + x.shape[2 + at] as isize - 1) * one;
        guards += guard;
        one <<= bits;
    }
    let channels = (weight.layout.shape[1], [x.strides[1], 0]);
    taps.insert(if weight.is_channels_last() { taps.len() } else { 0 }, channels);

    let mut all = Words::new();
    for axes in [pixels, taps] {
        let axis = |from_last: usize| axes.iter().rev().nth(from_last).copied().unwrap_or((1, [0; 2]));
        all.extend(words(&[], [0, 1, 2].map(|at| divisor(axis(at).0)).as_flattened()));
        all.extend(words(&[], [0, 1, 2, 3].map(|at| axis(at).1).as_flattened()));
    }
    all.extend(words(&[], &[low, high, guards]));
    all
}

/// A padded convolution along one axis, for a trial launch. Its operands are aligned, which suits any kernel.
pub(super) fn small_op(dtype: DType, [pixels, inner, filters]: [usize; 3]) -> Result<Op> {
    let channels = inner.div_ceil(3).next_multiple_of(vector_len(dtype));
    let spec =
        |shape: [usize; 3]| Spec { dtype, layout: Layout::dense_in_order(Shape::from_iter(shape), &channels_last(3)) };
    let (x, weight) = (spec([1, channels, pixels]), spec([filters, channels, 3]));
    let axis = WindowAxis { kernel: 3, stride: 1, dilation: 1, padding: [1; 2] };
    let mut op = Conv::op("conv1d", [&x, &weight], &[axis], 1, None, Epilogue::NONE)?;
    Conv::put_channels_last(&mut op);
    Ok(op)
}
