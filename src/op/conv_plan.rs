//! Lowers a convolution: to a matmul if it is pointwise, and otherwise to `depthwise.wgsl`, or to the implicit GEMM or the
//! direct loop of `conv.wgsl`.

use arrayvec::ArrayVec;

use super::epilogue::{EPILOGUE, RESULTS};
use super::limits::memory_work;
use super::shader::{Access, Def, ShaderFile, shader_file};
use super::sliding::SLIDING;
use super::tiles::{BLOCKS, Tiling};
use super::{Chain, Conv, Kind, Matmul, Op, Plan, ShaderLaunch, Slot, Spec, WindowAxis};
use crate::layout::{Layout, MAX_RANK, Shape, channels_last};

static FILE: ShaderFile = shader_file!("conv.wgsl", BLOCKS, SLIDING, EPILOGUE);
static DEPTHWISE: ShaderFile = shader_file!("depthwise.wgsl", FILE, BLOCKS, SLIDING, EPILOGUE, RESULTS);

/// With at most this many filters in a group, of at most this many elements, no tile is used, because it would be
/// mostly padding. Chosen by reasoning.
const DIRECT_FILTERS: usize = 4;
const DIRECT_INNER: usize = 512;
/// On an H200, depthwise filters are up to 15% faster with this than with 256 through CUDA, and level through Vulkan.
const GROUP: usize = 128;
/// The shader finds the taps of a filter of up to this many elements without dividing integers.
const SHORT_FILTER: usize = 1 << 20;
/// The fewest multiply-adds for which it pays to copy the operands into the order that loads as vec4s.
const REORDERED_TERMS: usize = 1 << 23;

/// An operand that a shader reads: one of the op's inputs, or a copy of one.
#[derive(Clone)]
struct Operand {
    slot: Slot,
    spec: Spec,
}

impl Operand {
    fn lies_in(&self, order: &[usize]) -> bool {
        self.spec.layout.select(order.iter().copied()).is_contiguous()
    }

    /// A dense copy, whose axes lie in memory in `order`.
    fn copied(self, plan: &mut Plan, order: &[usize]) -> Self {
        let spec = self.spec.viewed(Layout::dense_in_order(self.spec.shape().clone(), order));
        let slot = plan.temporary(spec.dtype, spec.layout.len());
        let [from, to] = [&self.spec, &spec].map(|spec| spec.viewed(spec.layout.select(order.iter().copied())));
        plan.include(&Chain::copy(spec.dtype).into_op([from], to), &[self.slot], &[slot]);
        Self { slot, spec }
    }
}

/// A convolution with the operands that its shader reads.
struct Lowering<'a> {
    conv: &'a Conv,
    op: &'a Op,
    x: Operand,
    weight: Operand,
    /// The sizes of each group's GEMM.
    pixels: usize,
    inner: usize,
    filters: usize,
}

impl Conv {
    /// Whether the shaders are faster with a channels-last result. A tile stores adjacent filters' results together,
    /// and the other shaders are fastest when the result has the input's order.
    #[cfg(any(feature = "wgpu", test))]
    pub fn suits_channels_last(op: &Op) -> bool {
        let Kind::Conv(conv) = &op.kind else { return false };
        let x = &op.inputs[0].layout;
        !op.outputs[0].layout.is_empty() && (conv.uses_tiles(op) || x.shape[1] > 1 && x.strides[1] == 1)
    }

    /// The order in memory, outermost axis first, in which a GPU reads filters of this shape fastest. The channels of a
    /// depthwise convolution are its filters, so there the filters are innermost.
    pub fn filter_order(shape: &[usize], groups: usize) -> ArrayVec<usize, MAX_RANK> {
        match shape[..2] == [groups, 1] {
            true => (1..shape.len()).chain([0]).collect(),
            false => channels_last(shape.len()),
        }
    }

    /// Whether an implicit GEMM suits the op. With few, short filters in a group, a tile would be mostly padding.
    pub fn uses_tiles(&self, op: &Op) -> bool {
        let weight = op.inputs[1].shape();
        weight[0] / self.groups > DIRECT_FILTERS || weight[1..].iter().product::<usize>() > DIRECT_INNER
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let [x, weight] = [0, 1].map(|input| Operand { slot: Slot::Input(input), spec: op.inputs[input].clone() });
        let (outputs, channels) = (weight.spec.shape()[0], weight.spec.shape()[1]);
        let (pixels, inner) = (op.outputs[0].layout.len() / outputs, weight.spec.layout.len() / outputs);
        let lowering = Lowering { conv: self, op, x, weight, pixels, inner, filters: outputs / self.groups };
        if let Some(matmul) = lowering.as_matmul() {
            plan.include(&matmul, &Vec::from_iter((0..op.inputs.len()).map(Slot::Input)), &[Slot::Output(0)]);
        } else if self.uses_tiles(op) {
            lowering.push_tiles(plan);
        } else if channels == 1 && !self.transposed {
            lowering.push_depthwise(plan);
        } else {
            lowering.push_direct(plan);
        }
    }
}

impl Lowering<'_> {
    fn rank(&self) -> usize {
        self.x.spec.layout.rank()
    }

    /// Whether the op is large enough to pay for copying its operands into a better order.
    fn is_large(&self) -> bool {
        self.op.outputs[0].layout.len().saturating_mul(self.inner) >= REORDERED_TERMS
    }

    /// The same op as a matmul, if each pixel reads only itself, and the pixels are rows of the input and the result.
    fn as_matmul(&self) -> Option<Op> {
        let Self { conv, op, pixels, inner, filters, .. } = *self;
        let is_pointwise = |axis: &WindowAxis| axis.kernel == 1 && axis.stride == 1 && axis.padding == [0, 0];
        if !conv.channels_last || conv.transposed || conv.groups > 1 || !conv.window_axes.iter().all(is_pointwise) {
            return None;
        }
        let as_rows = |spec: &Spec, columns: usize| {
            let layout = spec.layout.select(channels_last(self.rank()));
            layout.reshape(&Shape::from_iter([pixels, columns])).map(|layout| spec.viewed(layout))
        };
        let mut inputs = op.inputs.clone();
        inputs[0] = as_rows(&inputs[0], inner)?;
        inputs[1].layout = inputs[1].layout.select([1, 0]);
        if let Some(residual) = conv.epilogue.residual {
            inputs[residual] = as_rows(&inputs[residual], filters)?;
        }
        let kind = Kind::Matmul(Matmul { epilogue: conv.epilogue });
        Some(Op::new(op.name, inputs, [as_rows(&op.outputs[0], filters)?], kind))
    }

    /// Makes each filter one run of memory, and returns whether its channels are innermost.
    fn make_filters_dense(&mut self, plan: &mut Plan) -> bool {
        let (innermost, row_major) = (channels_last(self.rank()), Vec::from_iter(0..self.rank()));
        if self.weight.lies_in(&innermost) {
            return true;
        }
        if !self.weight.lies_in(&row_major) {
            self.weight = self.weight.clone().copied(plan, &row_major);
        }
        false
    }

    /// Gives both operands whole vec4s of channels, by copying those that lack them if that pays. Returns whether they
    /// have them.
    fn make_channel_vectors(&mut self, plan: &mut Plan) -> bool {
        let order = channels_last(self.rank());
        let ready = [self.x.spec.has_vectors_along(1), self.weight.lies_in(&order)];
        let possible = self.weight.spec.shape()[1].is_multiple_of(4) && !self.x.spec.layout.is_empty();
        // A copy of a broadcast input could be far larger than the input, and must fit a binding.
        let affordable = self.is_large() && (ready[0] || self.x.spec.bytes() <= plan.limits.max_binding_bytes);
        if !possible || ready != [true; 2] && !affordable {
            return false;
        }
        for (operand, is_ready) in [&mut self.x, &mut self.weight].into_iter().zip(ready) {
            if !is_ready {
                *operand = operand.clone().copied(plan, &order);
            }
        }
        true
    }

    fn push_tiles(mut self, plan: &mut Plan) {
        let Self { conv, op, pixels, inner, filters, .. } = self;
        let (dtype, tuning) = (self.x.spec.dtype, plan.limits.tuning);
        let tiling = Tiling::new(&plan.limits, conv.groups, [pixels, inner, filters], [dtype; 2]);
        let tiling = if conv.transposed { tiling.with_second_pass() } else { tiling };
        let by_channels = tiling.tile.keeps_rows() && self.make_channel_vectors(plan);
        let channels_innermost = self.make_filters_dense(plan);
        let matrix = Layout { offset: self.weight.spec.layout.offset, ..Layout::dense(Shape::from_iter([2, inner])) };
        let format = tiling.format(&tuning, dtype);
        let mut launch = tiling
            .apply(ShaderLaunch::new(&FILE, "conv_tiles"), 2)
            .flag("LEFT_INNER", by_channels)
            .bind("x", self.x.slot, format, if by_channels { Access::ReadVector } else { Access::Read })
            .bind("weight", self.weight.slot, format, self.weight.spec.viewed(matrix).read_along(1));
        if by_channels {
            launch = launch.define(Def::Forward("left_vectors", "channel_vectors"));
        }

        // With the result's axes in their order in memory, the row-major partial results of split-K have that order too.
        let (mut in_order, mut channel_axis) = (op.clone(), 1);
        if conv.channels_last {
            let residual = conv.epilogue.residual.map(|input| &mut in_order.inputs[input]);
            for spec in residual.into_iter().chain(&mut in_order.outputs) {
                spec.layout = spec.layout.select(channels_last(self.rank()));
            }
            channel_axis = self.rank() - 1;
        }
        plan.push_product(&in_order, tiling.splits(), (conv.epilogue, channel_axis), |epilogue, target, output| {
            let launch = epilogue.bind_blocks(launch, &in_order, (target, output), [channel_axis, filters]);
            self.complete(launch, tiling.split_len, [inner as isize, 1], channels_innermost)
        });
    }

    fn push_direct(mut self, plan: &mut Plan) {
        let channels_innermost = self.make_filters_dense(plan);
        let Self { conv, op, inner, .. } = self;
        let (dtype, len) = (self.x.spec.dtype, op.outputs[0].layout.len());
        let launch = ShaderLaunch::new(&FILE, "conv_direct")
            .constant("GROUP", GROUP)
            .input("x", self.x.slot, dtype)
            .input("weight", self.weight.slot, dtype)
            .groups(len.div_ceil(GROUP), memory_work(len) * (inner as u64 + 1));
        let launch = conv.epilogue.bind(launch, op).output("out", Slot::Output(0), dtype);
        plan.push(self.complete(launch, inner, [inner as isize, 1], channels_innermost));
    }

    fn push_depthwise(mut self, plan: &mut Plan) {
        let Self { conv, op, inner, filters, .. } = self;
        let (output, tuning) = (&op.outputs[0], plan.limits.tuning);
        let has_vectors = filters == 1 && [&self.x.spec, output].iter().all(|spec| spec.has_vectors_along(1));
        let has_vectors = has_vectors && conv.channels_last;
        let shape = Shape::from_iter([output.shape()[1], inner]);
        let as_matrix = |weight: &Operand| weight.spec.layout.reshape(&shape).map(|layout| weight.spec.viewed(layout));
        let is_slow = |matrix: &Spec| has_vectors && self.is_large() && !matrix.has_vectors_along(0);
        let matrix = as_matrix(&self.weight).filter(|matrix| !is_slow(matrix)).unwrap_or_else(|| {
            let taps_first = Vec::from_iter((1..self.rank()).chain([0]));
            self.weight = self.weight.clone().copied(plan, &taps_first);
            self.weight.spec.viewed(Layout::dense_in_order(shape.clone(), &[1, 0]))
        });

        let launch = ShaderLaunch::new(&DEPTHWISE, "conv_depthwise");
        let (width, [channels, load, taps, emit], [read_x, read_weight], launch) = if has_vectors {
            let launch = conv.epilogue.bind_blocks(launch, op, (Slot::Output(0), output), [1, conv.groups]);
            let names = ["vec4<T>", "four_inputs", "four_taps", "emit_four"];
            (4, names, [Access::ReadVector, matrix.read_along(0)], launch)
        } else {
            let launch = conv.epilogue.bind(launch, op).output("out", Slot::Output(0), output.dtype);
            (1, ["T", "one_input", "one_tap", "emit_one"], [Access::Read; 2], launch)
        };
        let along = conv.window_axes.len().saturating_sub(2);
        let (axis, size, len) = (conv.window_axes[along], output.shape()[2 + along], output.layout.len());
        let side = match conv.window_axes[..] {
            [height, WindowAxis { kernel: side @ (3 | 5 | 7), .. }] if height.kernel == side => side,
            _ => 0,
        };
        let launch = launch
            .constant("GROUP", GROUP)
            .constant("WIDTH", width)
            .constant("SIDE", side)
            .flag("OVERLAPS", axis.stride == axis.dilation)
            .define(Def::Type("Channels", channels))
            .define(Def::Forward("load_channels", load))
            .define(Def::Forward("load_taps", taps))
            .define(Def::Forward("emit_channels", emit))
            .bind("x", self.x.slot, tuning.format(output.dtype), read_x)
            .bind("weight", self.weight.slot, tuning.format(output.dtype), read_weight)
            .groups((len / size * size.div_ceil(4) / width).div_ceil(GROUP), memory_work(len) * (inner as u64 + 1));
        plan.push(self.complete(launch, inner, [0, 1].map(|axis| matrix.layout.strides[axis]), false));
    }

    /// Gives a launch the constants and the `Params` of `conv.wgsl`. `filter_strides` lead from one filter to the next,
    /// and from one of its elements to the next.
    fn complete(
        &self,
        launch: ShaderLaunch,
        split_len: usize,
        filter_strides: [isize; 2],
        channels_innermost: bool,
    ) -> ShaderLaunch {
        let Self { conv, op, inner, filters, .. } = *self;
        let (output, weight) = (&op.outputs[0], &self.weight.spec.layout);
        let layout_of = |input: Option<usize>| input.map(|input| &op.inputs[input].layout);
        let (bias, residual) = (layout_of(conv.epilogue.bias), layout_of(conv.epilogue.residual));
        let out_strides = &output.layout.strides;
        // A filter without channels has no positions to divide.
        let mut filter_sizes = [1, 1, 1, weight.shape[1].max(1)];
        filter_sizes[5 - self.rank()..3].copy_from_slice(&weight.shape[2..]);
        launch
            .element(output.dtype)
            .flag("TRANSPOSED", conv.transposed)
            .flag("CHANNELS_INNERMOST", channels_innermost)
            .flag("LONG_FILTERS", inner > SHORT_FILTER)
            .flag("DENSE_PIXELS", conv.channels_last)
            .param(output.shape()[0])
            .param(conv.groups)
            .param(split_len)
            .param(weight.offset)
            .param(bias.map_or(0, |bias| bias.offset))
            .param(bias.map_or(0, |bias| bias.strides[0]))
            .param(residual.map_or(0, |residual| residual.offset))
            .param_vec4([out_strides[0], out_strides[1], out_strides[self.rank() - 1], output.layout.len() as isize])
            .param_vec4([filters as isize, inner as isize, filter_strides[0], filter_strides[1]])
            .param_vec4(filter_sizes)
            .param_vec4(filter_sizes.map(|size| (size as f32).recip().to_bits()))
            .param_geometry(&conv.window_axes, &self.x.spec, output)
    }
}
