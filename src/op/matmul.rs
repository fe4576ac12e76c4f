//! Batched matrix products, with what may follow them in the same launch.

use super::epilogue::EPILOGUE;
use super::shader::{Def, ShaderFile, shader_file};
use super::teams::{TEAMS, Teams};
use super::tiles::{Lines, TILES, Tiling};
use super::window::Cut;
use super::{Epilogue, Function, Kind, Launch, Limits, Op, Plan, Slot, Spec};
use crate::error::ensure;
use crate::layout::{Shape, Walk, broadcast_shapes, checked_shape};
use crate::{DType, Result};

static TILED: ShaderFile = shader_file!("matmul.wgsl", TILES, EPILOGUE);
static DOTS: ShaderFile = shader_file!("matmul.wgsl", TEAMS, TILES, EPILOGUE);

/// With a side this thin, most of a tile would be padding.
const THIN: usize = 4;
/// What a member of a team sums in sequence.
const SERIAL_PRODUCTS: usize = 256;

/// The inputs are `[batch.., m, k]` and `[batch.., k, n]` with equal batch axes, then the bias `[n]` and
/// the residual `[batch.., m, n]` if any. The output is `[batch.., m, n]`, dense unless the op was cut, with the first input's dtype.
/// Where that is F32, the others may be F16 or BF16.
#[derive(Clone, Debug)]
pub(crate) struct Matmul {
    /// The operands' positions among the inputs.
    pub epilogue: Epilogue<usize>,
}

impl Matmul {
    /// `a` and `b` have rank 2 or more, and the caller has checked that the dtypes go together.
    pub fn op(name: &'static str, a: &Spec, b: &Spec, epilogue: Epilogue<&Spec>) -> Result<Op> {
        ensure!(
            a.dtype != DType::Bool,
            DType,
            "{name}: is not defined for Bool; cast first, as in `x.cast(DType::I32)`"
        );
        let (a_batch, a_matrix) = a.shape().split_at(a.layout.rank() - 2);
        let (b_batch, b_matrix) = b.shape().split_at(b.layout.rank() - 2);
        let batch = broadcast_shapes(name, a_batch, b_batch)?;
        let batched = |matrix: &[usize]| batch.iter().chain(matrix).copied().collect::<Shape>();
        let shape = checked_shape(name, &batched(&[a_matrix[0], b_matrix[1]]))?;
        let spread =
            |spec: &Spec, shape: &Shape| spec.layout.broadcast_to(name, shape).map(|layout| spec.viewed(layout));

        let mut inputs = vec![spread(a, &batched(a_matrix))?, spread(b, &batched(b_matrix))?];
        inputs.extend(epilogue.bias.map(|bias| spread(bias, &Shape::from_iter([b_matrix[1]]))).transpose()?);
        inputs.extend(epilogue.residual.map(|residual| spread(residual, &shape)).transpose()?);
        let kind = Kind::Matmul(Self { epilogue: epilogue.positions() });
        Ok(Op::new(name, inputs, [Spec::dense(a.dtype, shape)], kind))
    }

    /// The cut across `axis` of `operand`, unless that is the inner axis.
    pub(super) fn cut(&self, op: &Op, operand: usize, axis: usize) -> Option<Cut> {
        let columns = op.outputs[0].layout.rank() - 1;
        let rows = columns - 1;
        if [(0, columns), (1, rows)].contains(&(operand, axis)) {
            return None;
        }
        let axis = if Some(operand) == self.epilogue.bias { columns } else { axis };
        let mut cut = vec![(axis != columns).then_some(axis), (axis != rows).then_some(axis)];
        cut.extend(self.epilogue.bias.map(|_| (axis == columns).then_some(0)));
        cut.resize(op.inputs.len() + 1, Some(axis));
        Some(cut)
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let rank = op.outputs[0].layout.rank();
        let a = Lines { spec: &op.inputs[0], line_axis: rank - 2, inner_axis: rank - 1 };
        let b = Lines { spec: &op.inputs[1], line_axis: rank - 1, inner_axis: rank - 2 };
        let method = Method::choose(a, b);
        let parts = a.len().div_ceil(method.part_len()).max(1);
        self.epilogue.plan_product(op, plan, parts, rank - 1, |epilogue, target, output| {
            method.launch(op, [a, b], epilogue, target, output)
        });
    }
}

#[derive(Clone, Copy)]
enum Method {
    Tiles(Tiling),
    /// A team for each result, whose members take `width` products at a time.
    Dots {
        teams: Teams,
        width: usize,
    },
}

impl Method {
    fn choose(a: Lines, b: Lines) -> Self {
        let dtype = a.spec.dtype;
        // I64 is itself a vector in shaders, so it cannot go four at a time.
        if a.count().min(b.count()) <= THIN || dtype == DType::I64 {
            let along_inner = if a.count() > b.count() && b.count() == 1 { a } else { b }.runs_along_inner();
            let width = if along_inner && dtype != DType::I64 { 4 } else { 1 };
            return Self::Dots { teams: Teams::with_direction(a.len().div_ceil(width), !along_inner), width };
        }
        let batches = a.spec.shape()[..a.line_axis].iter().product();
        Self::Tiles(Tiling::new(batches, [a.count(), a.len(), b.count()], dtype))
    }

    fn part_len(self) -> usize {
        match self {
            Self::Tiles(tiling) => tiling.part_len,
            Self::Dots { teams, width } => teams.size * width * SERIAL_PRODUCTS,
        }
    }

    fn launch(self, op: &Op, [a, b]: [Lines; 2], epilogue: Epilogue<usize>, target: Slot, output: &Spec) -> Launch {
        let (dtype, rank) = (output.dtype.widened(), output.layout.rank());
        let (bias, residual) = (epilogue.bias.map(|at| &op.inputs[at]), epilogue.residual.map(|at| &op.inputs[at]));
        let batch = [a.spec, b.spec, output, residual.unwrap_or(output)].map(|spec| spec.layout.select(0..rank - 2));
        let batch = Walk::new(&batch.each_ref());
        let parts = a.len().div_ceil(self.part_len()).max(1);
        let matrices = parts * batch.len();
        let products = output.layout.len() as u64 * a.len().max(1) as u64;

        let (launch, left_inner, right_inner) = match self {
            Self::Tiles(tiling) => {
                (tiling.apply(Launch::new(&TILED, "matmul_tiles"), 1), a.runs_along_inner(), b.runs_along_inner())
            }
            Self::Dots { teams, width } => {
                let launch = Launch::new(&DOTS, "matmul_dots")
                    .constant("WIDTH", width)
                    .define(Def::Forward("products", if width == 4 { "four_products" } else { "one_product" }))
                    .function("plus", Function::known("add", dtype))
                    .function("times", Function::known("mul", dtype));
                let work = products.saturating_mul(Limits::ELEMENT_WORK);
                (teams.apply(launch, matrices * a.count() * b.count(), work), true, true)
            }
        };
        let launch = match self {
            Self::Dots { width: 1, .. } => {
                launch.input("a", Slot::Input(0), a.spec.dtype).input("b", Slot::Input(1), b.spec.dtype)
            }
            _ => b.bind(a.bind(launch, "a", Slot::Input(0), left_inner), "b", Slot::Input(1), right_inner),
        };
        let step = |spec: Option<&Spec>, axis: usize| spec.map_or(0, |spec| spec.layout.strides[axis]);
        let bias_start = bias.map_or(0, |bias| bias.layout.offset as isize);
        epilogue
            .bind(launch, op)
            .element(dtype)
            .flag("LEFT_INNER", left_inner)
            .flag("RIGHT_INNER", right_inner)
            .output("out", target, output.dtype)
            .param(batch.len())
            .param(self.part_len())
            .param(parts)
            .param(output.layout.strides[rank - 2])
            .param_vec4(a.param())
            .param_vec4(b.param())
            .param_vec4([bias_start, step(bias, 0), step(residual, rank - 2), step(residual, rank - 1)])
            .param_walk(&batch)
    }
}
