//! Convolution and transposed convolution over 1 to 3 spatial axes, lowered to the implicit GEMM or the direct loop of
//! `conv.wgsl`.

use arrayvec::ArrayVec;

use super::epilogue::EPILOGUE;
use super::limits::memory_work;
use super::shader::{ShaderFile, shader_file};
use super::sliding::SLIDING;
use super::tiles::{BLOCKS, GemmOperand, Tiling};
use super::{Chain, Epilogue, Kind, Op, Plan, ShaderLaunch, Slot, Spec, WindowAxis};
use crate::Result;
use crate::error::{ensure, error};
use crate::layout::{Layout, Shape, channels_last, checked_shape};

static FILE: ShaderFile = shader_file!("conv.wgsl", BLOCKS, SLIDING, EPILOGUE);

/// With at most this many filters in a group, of at most this many elements, `conv_direct` runs, because a tile would
/// be mostly padding. Chosen by reasoning.
const DIRECT_FILTERS: usize = 4;
const DIRECT_INNER: usize = 512;
const DIRECT_GROUP: usize = 256;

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

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (x, shape) = (&op.inputs[0], op.outputs[0].shape());
        // The shaders read each filter as one run of memory.
        let (mut weight, mut weight_slot) = (op.inputs[1].clone(), Slot::Input(1));
        if !weight.layout.is_contiguous() {
            let dense = Spec::dense(weight.dtype, weight.shape().clone());
            weight_slot = plan.temporary(dense.dtype, dense.layout.len());
            plan.include(&Chain::copy(dense.dtype).into_op([weight], dense.clone()), &[Slot::Input(1)], &[weight_slot]);
            weight = dense;
        }
        let (rows, inner) = (shape[1] / self.groups, weight.layout.len() / shape[1]);
        let (len, columns) = (op.outputs[0].layout.len(), op.outputs[0].layout.len() / shape[1]);
        let matrices =
            Layout { offset: weight.layout.offset, ..Layout::dense(Shape::from_iter([self.groups, rows, inner])) };
        let matrices = weight.viewed(matrices);
        let filters = GemmOperand { spec: &matrices, line_axis: 1, inner_axis: 2 };
        let (tiling, tuning) =
            (Tiling::new(&plan.limits, self.groups, [rows, inner, columns], x.dtype), plan.limits.tuning);
        let tiling = if self.transposed { tiling.with_second_pass() } else { tiling };
        let is_direct = rows <= DIRECT_FILTERS && inner <= DIRECT_INNER;
        let splits = if is_direct { 1 } else { inner.div_ceil(tiling.split_len).max(1) };

        plan.push_product(op, splits, (self.epilogue, 1), |epilogue, target, output| {
            let launch = if is_direct {
                ShaderLaunch::new(&FILE, "conv_direct")
                    .constant("GROUP", DIRECT_GROUP)
                    .input("weight", weight_slot, weight.dtype)
                    .groups(len.div_ceil(DIRECT_GROUP), memory_work(len) * (inner as u64 + 1))
            } else {
                let launch = tiling.apply(ShaderLaunch::new(&FILE, "conv_tiles"), 2);
                filters.bind(launch, &tuning, "weight", weight_slot, true)
            };
            let layout_of = |input: Option<usize>| input.map(|input| &op.inputs[input].layout);
            let out_strides = &output.layout.strides;
            epilogue
                .bind(launch, op)
                .element(x.dtype)
                .flag("TRANSPOSED", self.transposed)
                .input("x", Slot::Input(0), x.dtype)
                .output("out", target, output.dtype)
                .param(shape[0])
                .param(self.groups)
                .param(tiling.split_len)
                .param(weight.layout.offset)
                .param(layout_of(epilogue.bias).map_or(0, |bias| bias.offset))
                .param(layout_of(epilogue.bias).map_or(0, |bias| bias.strides[0]))
                .param(layout_of(epilogue.residual).map_or(0, |residual| residual.offset))
                .param_vec4([out_strides[0], out_strides[1], out_strides[shape.len() - 1], len as isize])
                .param_vec4(filters.param())
                .param_geometry(&self.window_axes, x, output)
        });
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
