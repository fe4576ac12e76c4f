//! var and logsumexp. They lower to reductions and chains, and are ops so that a tuned path can do them in one pass.

use super::{Chain, Function, Kind, Op, Plan, Reduce, Reduction, Slot, Spec, Step};
use crate::DType;
use crate::layout::{AxisSet, Layout, Shape};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Statistic {
    /// The squared distances from the mean, over this divisor.
    Variance {
        divisor: usize,
    },
    LogSumExp,
}

/// One float input, which is not empty.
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
        let mut steps = Steps { plan, axes: self.axes.kept(), dtype };
        let result = (Slot::Output(0), Spec::dense(op.outputs[0].dtype, kept));
        // Each pass over the elements writes its terms here.
        let terms = steps.temporary(shape);
        let call = |chain: &mut Chain, op, operands: &[u8]| chain.push_call(Function::known(op, dtype), operands);
        match self.statistic {
            Statistic::Variance { divisor } => {
                // A second pass takes off the rounding error of the first mean.
                let mean = steps.reduce(Reduction::Mean, &x);
                steps.chain([&x, &mean], &terms, |chain, [x, mean]| call(chain, "sub", &[x, mean]));
                let error = steps.reduce(Reduction::Mean, &terms);
                steps.chain([&x, &mean, &error], &terms, |chain, [x, mean, error]| {
                    let rough = call(chain, "sub", &[x, mean]);
                    let distance = call(chain, "sub", &[rough, error]);
                    call(chain, "mul", &[distance, distance])
                });
                let squares = steps.reduce(Reduction::Sum, &terms);
                steps.chain([&squares], &result, |chain, [squares]| {
                    let divisor = constant(chain, divisor, dtype);
                    call(chain, "div", &[squares, divisor])
                });
            }
            Statistic::LogSumExp => {
                let shift = |chain: &mut Chain, greatest| {
                    let (condition, on_true) = (call(chain, "is_inf", &[greatest]), constant(chain, 0, dtype));
                    chain.push(Step::Select { condition, on_true, on_false: greatest, dtype })
                };
                let greatest = steps.reduce(Reduction::Max, &x);
                steps.chain([&x, &greatest], &terms, |chain, [x, greatest]| {
                    let shift = shift(chain, greatest);
                    let distance = call(chain, "sub", &[x, shift]);
                    call(chain, "exp", &[distance])
                });
                let sum = steps.reduce(Reduction::Sum, &terms);
                steps.chain([&sum, &greatest], &result, |chain, [sum, greatest]| {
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

/// Adds launches that compute in one dtype.
struct Steps<'a> {
    plan: &'a mut Plan,
    axes: AxisSet,
    dtype: DType,
}

impl Steps<'_> {
    fn temporary(&mut self, shape: &Shape) -> Value {
        (self.plan.temporary(self.dtype, shape.iter().product()), Spec::dense(self.dtype, shape.clone()))
    }

    fn reduce(&mut self, reduction: Reduction, (slot, x): &Value) -> Value {
        let result = self.temporary(&self.axes.reduce(x.shape()));
        let op = Reduce { reduction, axes: self.axes }.into_op("reduce", x, self.dtype);
        self.plan.include(&op, &[*slot], &[result.0]);
        result
    }

    /// Writes what `build` makes of the inputs, which broadcast to the target.
    fn chain<const N: usize>(
        &mut self,
        inputs: [&Value; N],
        target: &Value,
        build: impl Fn(&mut Chain, [u8; N]) -> u8,
    ) {
        let cast = |chain: &mut Chain, argument: u8, from: DType, dtype: DType| {
            if from == dtype { argument } else { chain.push(Step::Cast { argument, dtype }) }
        };
        let mut chain = Chain { owns_last_word: true, ..Chain::default() };
        let loads = std::array::from_fn(|input| {
            let dtype = inputs[input].1.dtype;
            let load = chain.push(Step::Load { input: input as u8, dtype });
            cast(&mut chain, load, dtype, self.dtype)
        });
        let last = build(&mut chain, loads);
        cast(&mut chain, last, self.dtype, target.1.dtype);
        let broadcast = |(_, spec): &Value| {
            let strides = spec.layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride }).collect();
            spec.viewed(Layout { shape: target.1.shape().clone(), strides, offset: spec.layout.offset })
        };
        let op = chain.into_op(inputs.map(broadcast), target.1.clone());
        self.plan.include(&op, &inputs.map(|input| input.0), &[target.0]);
    }
}
