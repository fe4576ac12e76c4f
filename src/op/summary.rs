//! var and logsumexp. They have no shader, and lower to reductions and chains. They are ops of their own so that a
//! tuned path can compute them without the temporaries.

use super::{Chain, Function, Kind, Op, Plan, Reduce, Reduction, Slot, Spec, Step};
use crate::DType;
use crate::layout::{AxisSet, Shape};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Statistic {
    /// The sum of the squared distances from the mean, divided by `divisor`.
    Variance {
        divisor: usize,
    },
    LogSumExp,
}

/// The op has one float input, which is not empty.
#[derive(Clone, Debug)]
pub(crate) struct Summary {
    pub statistic: Statistic,
    pub axes: AxisSet,
}

/// A buffer of the plan, and its view.
type Value = (Slot, Spec);

impl Summary {
    /// `dtype` is that of `x`, or its widened one.
    pub fn into_op(self, name: &'static str, x: &Spec, dtype: DType) -> Op {
        let output = Spec::dense(dtype, self.axes.reduce(x.shape()));
        Op::new(name, [x.clone()], [output], Kind::Summary(self))
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let x = (Slot::Input(0), op.inputs[0].clone());
        let (shape, kept, dtype) = (x.1.shape(), self.axes.kept().reduce(x.1.shape()), x.1.dtype.widened());
        let mut builder = SummaryBuilder { plan, axes: self.axes.kept(), dtype };
        let result = (Slot::Output(0), Spec::dense(op.outputs[0].dtype, kept));
        // Each pass over the elements writes its terms here.
        let terms = builder.temporary(shape);
        let call = |chain: &mut Chain, op, operands: &[u8]| chain.push_call(Function::known(op, dtype), operands);
        match self.statistic {
            Statistic::Variance { divisor } => {
                // A second pass measures the rounding error of the first mean, which is then subtracted too.
                let mean = builder.reduce(Reduction::Mean, &x);
                builder.chain([&x, &mean], &terms, |chain, [x, mean]| call(chain, "sub", &[x, mean]));
                let error = builder.reduce(Reduction::Mean, &terms);
                builder.chain([&x, &mean, &error], &terms, |chain, [x, mean, error]| {
                    let rough = call(chain, "sub", &[x, mean]);
                    let distance = call(chain, "sub", &[rough, error]);
                    call(chain, "mul", &[distance, distance])
                });
                let squares = builder.reduce(Reduction::Sum, &terms);
                builder.chain([&squares], &result, |chain, [squares]| {
                    let divisor = constant(chain, divisor, dtype);
                    call(chain, "div", &[squares, divisor])
                });
            }
            Statistic::LogSumExp => {
                let shift = |chain: &mut Chain, greatest| {
                    let (condition, on_true) = (call(chain, "is_inf", &[greatest]), constant(chain, 0, dtype));
                    chain.push(Step::Select { condition, on_true, on_false: greatest, dtype })
                };
                let greatest = builder.reduce(Reduction::Max, &x);
                builder.chain([&x, &greatest], &terms, |chain, [x, greatest]| {
                    let shift = shift(chain, greatest);
                    let distance = call(chain, "sub", &[x, shift]);
                    call(chain, "exp", &[distance])
                });
                let sum = builder.reduce(Reduction::Sum, &terms);
                builder.chain([&sum, &greatest], &result, |chain, [sum, greatest]| {
                    let (log, shift) = (call(chain, "log", &[sum]), shift(chain, greatest));
                    call(chain, "add", &[log, shift])
                });
            }
        }
    }
}

fn constant(chain: &mut Chain, value: usize, dtype: DType) -> u8 {
    let bits = if dtype == DType::F64 { (value as f64).to_bits() } else { (value as f32).to_bits().into() };
    chain.push_constant(bits, dtype)
}

/// Adds reductions and chains to a plan, all computed in one dtype.
struct SummaryBuilder<'a> {
    plan: &'a mut Plan,
    axes: AxisSet,
    dtype: DType,
}

impl SummaryBuilder<'_> {
    fn temporary(&mut self, shape: &Shape) -> Value {
        (self.plan.temporary(self.dtype, shape.iter().product()), Spec::dense(self.dtype, shape.clone()))
    }

    fn reduce(&mut self, reduction: Reduction, (slot, x): &Value) -> Value {
        let result = self.temporary(&self.axes.reduce(x.shape()));
        let op = Reduce { reduction, axes: self.axes }.into_op("reduce", x, self.dtype);
        self.plan.include(&op, &[*slot], &[result.0]);
        result
    }

    /// Adds a chain that stores in `target` what `build` computes from the inputs, which are broadcast to its shape.
    fn chain<const N: usize>(
        &mut self,
        inputs: [&Value; N],
        target: &Value,
        build: impl Fn(&mut Chain, [u8; N]) -> u8,
    ) {
        let mut chain = Chain { owns_last_word: true, ..Chain::default() };
        let loads = std::array::from_fn(|input| {
            let load = chain.push(Step::Load { input: input as u8, dtype: inputs[input].1.dtype });
            chain.push_cast(load, self.dtype)
        });
        let last = build(&mut chain, loads);
        chain.push_cast(last, target.1.dtype);
        let op = chain.into_op(inputs.map(|(_, spec)| spec.broadcast(target.1.shape())), target.1.clone());
        self.plan.include(&op, &inputs.map(|input| input.0), &[target.0]);
    }
}
