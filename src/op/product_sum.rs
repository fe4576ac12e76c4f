//! The last step of a product whose sums are in memory: add up its split-K partial results, and apply its epilogue.
//!
//! Split-K divides a product's inner axis among workgroups, to keep a GPU busy when the result is small and to bound
//! the length of each loop. Every backend's matmul and convolution sum their partial results with this one op.

use super::elementwise::ChainBuilder;
use super::epilogue::EPILOGUE;
use super::limits::memory_work;
use super::shader::{ShaderFile, shader_file};
use super::{Epilogue, Function, Kind, Op, Plan, Reduce, Reduction, ShaderLaunch, Slot, Spec};
use crate::layout::{AxisSet, Shape, Walk};

static FILE: ShaderFile = shader_file!("product_sum.wgsl", EPILOGUE);

/// The most partial results that one invocation adds in sequence. More go through a tree reduction, which is more accurate.
const MAX_SERIAL_SPLITS: usize = 64;
const GROUP: usize = 64;

/// The first input is the first partial result, which is dense. The others follow it in its buffer, with no gaps.
/// Then come the epilogue's operands. All have the shape of the output, which may be any view.
#[derive(Clone, Debug)]
pub(crate) struct ProductSum {
    splits: usize,
    epilogue: Epilogue<usize>,
}

impl ProductSum {
    /// The op whose inputs are `partials` and then the epilogue's operands, which must broadcast to the output's shape.
    ///
    /// With one split it is only the epilogue, as an elementwise op. `partials` may then be any view, even the output.
    pub fn op(partials: &Spec, splits: usize, epilogue: Epilogue<&Spec>, output: Spec) -> Op {
        if splits == 1 {
            return epilogue.append_to(ChainBuilder::new(partials, partials.dtype)).into_op(output);
        }
        let inputs = [partials].into_iter().chain(epilogue.operands()).map(|input| input.broadcast(partials.shape()));
        Op::new("product_sum", inputs, [output], Kind::ProductSum(Self { splits, epilogue: epilogue.positions(1) }))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (partials, output) = (&op.inputs[0], &op.outputs[0]);
        let (dtype, len) = (partials.dtype, output.layout.len());
        if self.splits > MAX_SERIAL_SPLITS {
            let mut stacked = Spec::dense(dtype, Shape::from_iter([self.splits, len]));
            stacked.layout.offset = partials.layout.offset;
            let sums = plan.temporary(dtype, len);
            let sum = Reduce { reduction: Reduction::Sum, axes: AxisSet::FIRST }.into_op("sum", &stacked, dtype);
            plan.include(&sum, &[Slot::Input(0)], &[sums]);
            let epilogue = self.epilogue.map(|input| &op.inputs[input]);
            let finish = Self::op(&Spec::dense(dtype, output.shape().clone()), 1, epilogue, output.clone());
            return plan.include(&finish, &slots(sums, self.epilogue), &[Slot::Output(0)]);
        }
        let view = |input: Option<usize>| &op.inputs[input.unwrap_or(0)].layout;
        let walk = Walk::new(&[view(None), &output.layout, view(self.epilogue.bias), view(self.epilogue.residual)]);
        let launch = ShaderLaunch::new(&FILE, "product_sum")
            .element(dtype)
            .constant("GROUP", GROUP)
            .function("plus", Function::known("add", dtype))
            .input("partials", Slot::Input(0), dtype)
            .groups(len.div_ceil(GROUP), memory_work((self.splits + 1) * len));
        let launch = self.epilogue.bind(launch, op).output("out", Slot::Output(0), output.dtype);
        plan.push(launch.param(len).param(self.splits).param_walk(&walk));
    }
}

impl Plan {
    /// Plans the product `op` with its inner axis in `splits` pieces. Its bias runs along `bias_axis` of the result.
    ///
    /// `multiply` makes the product's launch, given the epilogue to apply and where to store. With several splits it
    /// gets no epilogue, and stores one row-major partial result after another.
    pub(super) fn push_product(
        &mut self,
        op: &Op,
        splits: usize,
        (epilogue, bias_axis): (Epilogue<usize>, usize),
        multiply: impl FnOnce(Epilogue<usize>, Slot, &Spec) -> ShaderLaunch,
    ) {
        let output = &op.outputs[0];
        if splits == 1 {
            return self.push(multiply(epilogue, Slot::Output(0), output));
        }
        let partial = Spec::dense(output.dtype.widened(), output.shape().clone());
        let partials = self.temporary(partial.dtype, splits * partial.layout.len());
        self.push(multiply(Epilogue::NONE, partials, &partial));

        // Broadcasting aligns the last axes, so a convolution's bias needs an axis of size 1 for each spatial one.
        let mut bias = epilogue.bias.map(|input| op.inputs[input].clone());
        if let Some(Spec { layout, .. }) = &mut bias {
            for _ in bias_axis + 1..output.layout.rank() {
                layout.shape.push(1);
                layout.strides.push(0);
            }
        }
        let specs = Epilogue { bias: bias.as_ref(), ..epilogue.map(|input| &op.inputs[input]) };
        let sum = ProductSum::op(&partial, splits, specs, output.clone());
        self.include(&sum, &slots(partials, epilogue), &[Slot::Output(0)]);
    }
}

/// The buffers of a [`ProductSum`]'s inputs, within the plan of an op that has this epilogue.
fn slots(partials: Slot, epilogue: Epilogue<usize>) -> Vec<Slot> {
    [partials].into_iter().chain(epilogue.operands().map(Slot::Input)).collect()
}
