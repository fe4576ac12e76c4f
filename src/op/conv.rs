//! Convolution and transposed convolution over 1 to 3 spatial axes. `conv_plan.rs` lowers them.

use arrayvec::ArrayVec;

use super::{Epilogue, Kind, Op, Spec, WindowAxis};
use crate::Result;
use crate::error::{ensure, error};
use crate::layout::{Layout, Shape, channels_last, checked_shape};

/// The inputs are `x` as `[batch, channels, spatial..]` with any strides, and a contiguous weight as
/// `[out channels, channels / groups, kernel..]`, also when `transposed`. Then come the bias `[out channels]` and
/// a contiguous residual of the output's shape, if any. All have one float dtype.
#[derive(Clone, Debug)]
pub(crate) struct Conv {
    pub window_axes: ArrayVec<WindowAxis, 3>,
    pub groups: usize,
    /// In a transposed convolution, input `i` adds to output `i * stride + tap * dilation - padding[0]`.
    pub transposed: bool,
    /// The epilogue, whose operands are positions among the op's inputs.
    pub epilogue: Epilogue<usize>,
    /// The output and the residual are `[batch, spatial.., channels]` in memory, with no gaps, and the weight may have
    /// any strides. A backend asks for this layout through `Backend::prefers_channels_last`.
    pub channels_last: bool,
}

impl Conv {
    /// A sum of up to this many terms is computed directly on every device, never through Winograd's transforms, so a
    /// sum of small integers is exact.
    pub const PLAIN_TERMS: usize = 256;

    /// Makes the op, which is a transposed convolution if there is an `output_padding` (one for each axis). The caller
    /// has checked the ranks and the groups.
    pub fn op(
        name: &'static str,
        [x, weight]: [&Spec; 2],
        window_axes: &[WindowAxis],
        groups: usize,
        output_padding: Option<&[usize]>,
        epilogue: Epilogue<&Spec>,
    ) -> Result<Op> {
        x.expect_float(name)?;
        let inputs: ArrayVec<Spec, 4> = [x, weight].into_iter().chain(epilogue.operands()).cloned().collect();
        inputs.iter().try_for_each(|input| input.expect_dtype(name, x.dtype))?;
        let mut shape = Shape::from_iter([x.shape()[0], weight.shape()[0]]);
        for (axis, (&geometry, &size)) in window_axes.iter().zip(&x.shape()[2..]).enumerate() {
            shape.push(match output_padding {
                None => geometry.output_size(name, size, false)?,
                Some(extra) => transposed_size(name, geometry, size, extra[axis])?,
            });
        }
        for (what, given, wanted) in
            [("bias", epilogue.bias, &shape[1..2]), ("residual", epilogue.residual, &shape[..])]
        {
            let given = given.map_or(wanted, |spec| spec.shape());
            ensure!(given == wanted, Shape, "{name}: the {what} must have the shape {wanted:?}, not {given:?}");
        }
        let output = Spec::dense(x.dtype, checked_shape(name, &shape)?);
        let kind = Kind::Conv(Self {
            window_axes: window_axes.iter().copied().collect(),
            groups,
            transposed: output_padding.is_some(),
            epilogue: epilogue.positions(2),
            channels_last: false,
        });
        Ok(Op::new(name, inputs, [output], kind))
    }

    /// Makes a convolution [`Self::channels_last`]. The caller must give the residual that layout too.
    pub fn put_channels_last(op: &mut Op) {
        if let Kind::Conv(conv) = &mut op.kind {
            conv.channels_last = true;
            let layout = &mut op.outputs[0].layout;
            *layout = Layout::dense_in_order(layout.shape.clone(), &channels_last(layout.rank()));
        }
    }
}

/// The output size of a transposed convolution along one axis, where `extra` is the output padding.
fn transposed_size(op: &str, geometry: WindowAxis, size: usize, extra: usize) -> Result<usize> {
    let (extent, WindowAxis { stride, dilation, padding, .. }) = (geometry.extent(op)?, geometry);
    ensure!(
        extra < stride.max(dilation),
        InvalidArgument,
        "{op}: the output_padding {extra} must be less than the stride {stride} or the dilation {dilation}"
    );
    let whole = size.checked_sub(1).map(|steps| steps * stride + extent + extra);
    whole.and_then(|whole| whole.checked_sub(padding[0] + padding[1])).filter(|&size| size > 0).ok_or_else(|| {
        error!(Shape, "{op}: an input of size {size} with the padding {padding:?} leaves no output; use less padding or a larger input")
    })
}
