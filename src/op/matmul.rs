//! Batched matrix products with an epilogue.
//!
//! The tuning table picks a [`MatmulStrategy`] for the shape: tiles, dot products or GEMV. Each may use split-K.

use arrayvec::ArrayVec;

use super::epilogue::EPILOGUE;
use super::limits::memory_work;
use super::shader::{Def, ShaderFile, shader_file};
use super::teams::{TEAMS, Teams};
use super::tiles::{BLOCKS, GemmOperand, Tiling};
use super::tuning::{ProductShader, ShapeClass};
use super::{Epilogue, Function, Kind, Limits, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::layout::{Shape, Walk, broadcast_shapes, checked_shape};
use crate::{DType, Result};

static FILE: ShaderFile = shader_file!("matmul.wgsl", BLOCKS, EPILOGUE);
static DOTS: ShaderFile = shader_file!("matmul.wgsl", TEAMS, BLOCKS, EPILOGUE);
static GEMV: ShaderFile = shader_file!("gemv.wgsl", FILE, TEAMS, BLOCKS, EPILOGUE);

/// The most steps that one member of a team sums in sequence, which bounds the rounding error. A longer inner axis is
/// split.
const SERIAL_PRODUCTS: usize = 256;
/// The workgroup size of a GEMV that needs no more invocations than this in all.
const SMALL_GROUP: usize = 16;

/// The inputs are `[batch.., m, k]` and `[batch.., k, n]` with equal batch axes, then the bias `[n]` and
/// the residual `[batch.., m, n]` if any. The output is `[batch.., m, n]`, dense unless the op was cut, with the first input's dtype.
/// Where that is F32, the others may be F16 or BF16.
#[derive(Clone, Debug)]
pub(crate) struct Matmul {
    /// The epilogue, whose operands are positions among the op's inputs.
    pub epilogue: Epilogue<usize>,
}

impl Matmul {
    /// `a` and `b` have rank 2 or more, and the caller has checked that the dtypes go together.
    pub fn op(name: &'static str, a: &Spec, b: &Spec, epilogue: Epilogue<&Spec>) -> Result<Op> {
        a.expect_number(name)?;
        let (a_batch, a_matrix) = a.shape().split_at(a.layout.rank() - 2);
        let (b_batch, b_matrix) = b.shape().split_at(b.layout.rank() - 2);
        let batch = broadcast_shapes(name, a_batch, b_batch)?;
        let batched = |matrix: &[usize]| batch.iter().chain(matrix).copied().collect::<Shape>();
        let shape = checked_shape(name, &batched(&[a_matrix[0], b_matrix[1]]))?;
        let spread =
            |spec: &Spec, shape: &Shape| spec.layout.broadcast_to(name, shape).map(|layout| spec.viewed(layout));

        let mut inputs = ArrayVec::<_, 4>::from_iter([spread(a, &batched(a_matrix))?, spread(b, &batched(b_matrix))?]);
        inputs.extend(epilogue.bias.map(|bias| spread(bias, &Shape::from_iter([b_matrix[1]]))).transpose()?);
        inputs.extend(epilogue.residual.map(|residual| spread(residual, &shape)).transpose()?);
        let kind = Kind::Matmul(Self { epilogue: epilogue.positions(2) });
        Ok(Op::new(name, inputs, [Spec::dense(a.dtype, shape)], kind))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (output, limits) = (&op.outputs[0], plan.limits);
        let product = Product::of(op);
        let strategy = MatmulStrategy::choose(product, &limits);
        let splits = product.a.len().div_ceil(strategy.split_len()).max(1);
        let product = if matches!(strategy, MatmulStrategy::Gemv { .. }) { product.with_fewer_rows() } else { product };
        plan.push_product(op, splits, (self.epilogue, output.layout.rank() - 1), |epilogue, target, output| {
            let launch = strategy.launch(product, &limits, splits);
            let launch = match strategy {
                MatmulStrategy::Tiles(_) => {
                    epilogue.bind_blocks(launch, op, (target, output), [product.b.line_axis, product.b.count()])
                }
                _ => epilogue.bind(launch, op).output("out", target, output.dtype),
            };
            product.complete(launch, [strategy.split_len(), splits], epilogue, output)
        });
    }
}

/// The operands as a shader sees them.
#[derive(Clone, Copy)]
struct Product<'a> {
    op: &'a Op,
    a: GemmOperand<'a>,
    b: GemmOperand<'a>,
    /// The positions of `a` and `b` among the op's inputs.
    inputs: [usize; 2],
}

impl<'a> Product<'a> {
    fn of(op: &'a Op) -> Self {
        let rank = op.outputs[0].layout.rank();
        let a = GemmOperand { spec: &op.inputs[0], line_axis: rank - 2, inner_axis: rank - 1 };
        let b = GemmOperand { spec: &op.inputs[1], line_axis: rank - 1, inner_axis: rank - 2 };
        Self { op, a, b, inputs: [0, 1] }
    }

    /// Swaps the operands if the result has more rows than columns. The shader then computes the transposed result, and
    /// stores it with swapped strides.
    fn with_fewer_rows(self) -> Self {
        let Self { op, a, b, inputs: [left, right] } = self;
        if b.count() < a.count() { Self { op, a: b, b: a, inputs: [right, left] } } else { self }
    }

    fn batch_rank(self) -> usize {
        self.a.spec.layout.rank() - 2
    }

    fn matrices(self) -> usize {
        self.a.spec.shape()[..self.batch_rank()].iter().product()
    }

    /// Gives a launch of `matmul.wgsl` its `Params`.
    fn complete(
        self,
        launch: ShaderLaunch,
        [split_len, splits]: [usize; 2],
        epilogue: Epilogue<usize>,
        output: &Spec,
    ) -> ShaderLaunch {
        let Self { op, a, b, .. } = self;
        let [bias, residual] = [epilogue.bias, epilogue.residual].map(|input| input.map(|at| &op.inputs[at].layout));
        let batch = [&a.spec.layout, &b.spec.layout, &output.layout, residual.unwrap_or(&output.layout)];
        let batch = Walk::new(&batch.map(|layout| layout.select(0..self.batch_rank())).each_ref());
        // An operand's lines run along the same axis of the result as of the operand.
        let axes = [a.line_axis, b.line_axis];
        let out_strides = axes.map(|axis| output.layout.strides[axis]);
        let bias_strides = axes.map(|axis| bias.filter(|_| axis > self.batch_rank()).map_or(0, |bias| bias.strides[0]));
        let residual_strides = axes.map(|axis| residual.map_or(0, |residual| residual.strides[axis]));
        let bias_start = bias.map_or(0, |bias| bias.offset as isize);
        launch
            .element(output.dtype.widened())
            .param(batch.len())
            .param(split_len)
            .param(splits)
            .param_vec4(a.param())
            .param_vec4(b.param())
            .param_vec4([out_strides[0], out_strides[1], output.layout.len() as isize, bias_start])
            .param_vec4([bias_strides[0], bias_strides[1], residual_strides[0], residual_strides[1]])
            .param_walk(&batch)
    }
}

/// How the work of a matmul is divided among invocations.
#[derive(Clone, Copy)]
enum MatmulStrategy {
    Tiles(Tiling),
    /// A team computes each result as a dot product, and its members take `width` terms at a time.
    Dots {
        teams: Teams,
        width: usize,
    },
    /// A team computes `rows` x 4 results of [`Product::with_fewer_rows`]. Each split has `jobs` teams.
    Gemv {
        teams: Teams,
        rows: usize,
        jobs: usize,
        split_len: usize,
        subgroups: bool,
    },
}

impl MatmulStrategy {
    fn choose(product: Product, limits: &Limits) -> Self {
        let (Product { a, b, .. }, matrices) = (product, product.matrices());
        let (dtype, sizes) = (a.spec.dtype, [a.count(), a.len(), b.count()]);
        let tuning = limits.tuning_for(dtype);
        match tuning.product_shader(ShapeClass::of(matrices, sizes)) {
            ProductShader::Gemv { subgroups } => {
                let Product { a, b, .. } = product.with_fewer_rows();
                let (rows, vectors) = (if a.count() == 1 { 1 } else { 4 }, a.len().div_ceil(4));
                let jobs = matrices * a.count().div_ceil(rows) * b.count().div_ceil(4);
                // Along lines, larger teams fill the device, and save the launch that adds up split-K's results.
                let (teams, least_share) = match b.runs_along_inner() {
                    true => (Teams::for_vectors(limits, jobs, vectors).within(limits, 0), tuning.share),
                    false => (Teams::with_direction(vectors, true).within(limits, 0), 1),
                };
                let most_splits = (vectors / (teams.size * least_share)).max(1);
                let (splits, step) = (tuning.splits(jobs, teams.per_group(), a.len()).min(most_splits), 4 * teams.size);
                let split_len = a.len().div_ceil(splits).div_ceil(step).clamp(1, SERIAL_PRODUCTS) * step;
                Self::Gemv { teams, rows, jobs, split_len, subgroups: subgroups && teams.size > 1 }
            }
            // An I64 is a vec2 in shaders, so there is no vec4 of them, and tiles cannot hold them.
            kernel if kernel == ProductShader::Dots || dtype == DType::I64 => {
                let along_inner = if a.count() > b.count() && b.count() == 1 { a } else { b }.runs_along_inner();
                let width = if along_inner && dtype != DType::I64 { 4 } else { 1 };
                let teams = Teams::with_direction(a.len().div_ceil(width), !along_inner).within(limits, 0);
                Self::Dots { teams, width }
            }
            _ => Self::Tiles(Tiling::new(limits, matrices, sizes, [dtype, b.spec.dtype])),
        }
    }

    fn split_len(self) -> usize {
        match self {
            Self::Tiles(tiling) => tiling.split_len,
            Self::Dots { teams, width } => teams.size * width * SERIAL_PRODUCTS,
            Self::Gemv { split_len, .. } => split_len,
        }
    }

    /// A launch of this strategy's shader, with its workgroups and with the two operands bound.
    fn launch(self, product: Product, limits: &Limits, splits: usize) -> ShaderLaunch {
        let Product { op, a, b, inputs } = product;
        let (dtype, tuning) = (op.outputs[0].dtype.widened(), &limits.tuning);
        let [left, right] = inputs.map(Slot::Input);
        let loads = |each_step: usize| memory_work(each_step).saturating_mul(a.len().max(1) as u64);
        let (launch, along_inner) = match self {
            Self::Tiles(tiling) => {
                (tiling.apply(ShaderLaunch::new(&FILE, "matmul_tiles"), 1), [a, b].map(GemmOperand::runs_along_inner))
            }
            Self::Gemv { teams, rows, jobs, subgroups, .. } => {
                let launch = ShaderLaunch::new(&GEMV, "matmul_gemv").subgroups(subgroups).constant("ROWS", rows);
                let launch = match splits * jobs * teams.size <= SMALL_GROUP {
                    true => launch.constant("GROUP", SMALL_GROUP),
                    false => launch,
                };
                (teams.apply(launch, splits * jobs, loads(4 * jobs)), [true, b.runs_along_inner()])
            }
            Self::Dots { teams, width } => {
                let launch = ShaderLaunch::new(&DOTS, "matmul_dots")
                    .constant("WIDTH", width)
                    .define(Def::Forward("products", if width == 4 { "vec4_products" } else { "one_product" }))
                    .function("plus", Function::known("add", dtype))
                    .function("times", Function::known("mul", dtype));
                let results = op.outputs[0].layout.len();
                let launch = teams.apply(launch, splits * results, loads(results));
                if width == 1 {
                    return launch.input("a", left, a.format(tuning)).input("b", right, b.format(tuning));
                }
                (launch, [true; 2])
            }
        };
        let launch = launch.flag("LEFT_INNER", along_inner[0]).flag("RIGHT_INNER", along_inner[1]);
        let format = |operand: GemmOperand| match self {
            Self::Tiles(tiling) => tiling.format(tuning, operand.spec.dtype),
            _ => operand.format(tuning),
        };
        launch.bind("a", left, format(a), a.access(along_inner[0])).bind(
            "b",
            right,
            format(b),
            b.access(along_inner[1]),
        )
    }
}
