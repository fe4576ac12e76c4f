//! Ops: checked descriptions of one piece of work, and their lowering to shader launches.
//!
//! A family's constructor makes every check and settles the result's shape. Its `lower` is a pure function of
//! the op and the device's [`Limits`].

mod attention;
mod conv;
mod elementwise;
mod epilogue;
mod fours;
mod gather;
mod launch;
mod limits;
mod matmul;
mod norm;
mod plan;
mod pool;
mod product_axes;
mod product_sum;
mod quantized;
mod random;
mod reduce;
mod resample;
mod scan;
mod scatter;
mod shader;
mod sliding;
mod softmax;
mod sort;
mod spec;
mod summary;
mod teams;
mod tiles;
#[cfg_attr(not(feature = "wgpu"), allow(dead_code))]
pub mod tuning;
mod window;

pub(crate) use attention::{Attention, UndefinedRows};
pub(crate) use conv::Conv;
pub(crate) use elementwise::{Chain, Step};
pub(crate) use epilogue::Epilogue;
pub(crate) use gather::Gather;
pub(crate) use launch::Launch;
pub(crate) use limits::{Limits, MAX_GROUPS};
pub(crate) use matmul::Matmul;
pub(crate) use norm::Norm;
pub(crate) use plan::{Plan, Slot};
pub(crate) use pool::{Pool, Pooling};
pub(crate) use product_sum::ProductSum;
pub(crate) use quantized::{QuantizationParams, QuantizedMatmul};
pub(crate) use random::Random;
pub(crate) use reduce::{Reduce, Reduction};
pub(crate) use resample::Resample;
pub(crate) use scan::Scan;
pub(crate) use scatter::Scatter;
pub(crate) use shader::{Function, Variant};
pub(crate) use sliding::Slide;
pub(crate) use softmax::Softmax;
pub(crate) use sort::Sort;
pub(crate) use spec::Spec;
pub(crate) use summary::{Statistic, Summary};
pub(crate) use teams::MAX_LINE;

use arrayvec::ArrayVec;

/// One piece of work. Its operands' buffers are passed beside it, in the same order.
#[derive(Clone, Debug)]
pub(crate) struct Op {
    /// What errors and traces call it.
    pub name: &'static str,
    pub inputs: ArrayVec<Spec, { Op::MAX_INPUTS }>,
    /// Dense and new, unless the family says that it writes into a view.
    pub outputs: ArrayVec<Spec, { Op::MAX_OUTPUTS }>,
    pub kind: Kind,
}

/// An op's family, with what its operands do not say.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Attention(Attention),
    Conv(Conv),
    Elementwise(Chain),
    Gather(Gather),
    Matmul(Matmul),
    Norm(Norm),
    Pool(Pool),
    ProductSum(ProductSum),
    QuantizedMatmul(QuantizedMatmul),
    Random(Random),
    Reduce(Reduce),
    Resample(Resample),
    Scan(Scan),
    Scatter(Scatter),
    Softmax(Softmax),
    Sort(Sort),
    Summary(Summary),
}

/// An input whose values are positions along an axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Indices {
    pub input: usize,
    /// The size of the axis.
    pub size: usize,
}

impl Op {
    pub const MAX_INPUTS: usize = Chain::MAX_INPUTS;
    pub const MAX_OUTPUTS: usize = 2;

    /// No family has more operands than the limits above, so describing an op allocates nothing.
    #[inline]
    fn new(
        name: &'static str,
        inputs: impl IntoIterator<Item = Spec>,
        outputs: impl IntoIterator<Item = Spec>,
        kind: Kind,
    ) -> Self {
        let mut op = Self { name, inputs: ArrayVec::new(), outputs: ArrayVec::new(), kind };
        op.inputs.extend(inputs);
        op.outputs.extend(outputs);
        op
    }

    /// The launches that compute the op on a device with these limits. It has at least one element to write.
    pub fn lower(&self, limits: &Limits) -> Plan {
        let mut plan = Plan { limits: *limits, temporaries: Vec::new(), launches: Vec::new() };
        match &self.kind {
            Kind::Attention(_) if !self.outputs[0].layout.is_contiguous() => self.lower_in_row_order(&mut plan),
            Kind::Attention(family) => family.lower(self, &mut plan),
            Kind::Conv(family) => family.lower(self, &mut plan),
            Kind::Elementwise(family) => family.lower(self, &mut plan),
            Kind::Gather(family) => family.lower(self, &mut plan),
            Kind::Matmul(family) => family.lower(self, &mut plan),
            Kind::Norm(family) => family.lower(self, &mut plan),
            Kind::Pool(family) => family.lower(self, &mut plan),
            Kind::ProductSum(family) => family.lower(self, &mut plan),
            Kind::QuantizedMatmul(family) => family.lower(self, &mut plan),
            Kind::Random(family) => family.lower(self, &mut plan),
            Kind::Reduce(family) => family.lower(self, &mut plan),
            Kind::Resample(family) => family.lower(self, &mut plan),
            Kind::Scan(family) => family.lower(self, &mut plan),
            Kind::Scatter(family) => family.lower(self, &mut plan),
            Kind::Softmax(family) => family.lower(self, &mut plan),
            Kind::Sort(family) => family.lower(self, &mut plan),
            Kind::Summary(family) => family.lower(self, &mut plan),
        }
        plan
    }

    /// For shaders that write only in row order, where the result has another: they write a temporary, which is copied.
    fn lower_in_row_order(&self, plan: &mut Plan) {
        let output = &self.outputs[0];
        let dense = Spec::dense(output.dtype, output.shape().clone());
        let temporary = plan.temporary(output.dtype, output.layout.len());
        let inputs: Vec<Slot> = (0..self.inputs.len()).map(Slot::Input).collect();
        let mut in_row_order = self.clone();
        in_row_order.outputs[0] = dense.clone();
        plan.include(&in_row_order, &inputs, &[temporary]);
        plan.include(&Chain::copy(output.dtype).into_op(vec![dense], output.clone()), &[temporary], &[Slot::Output(0)]);
    }

    /// The input that must be checked against an axis. Such an op's launches bind [`Slot::Status`].
    pub fn indices(&self) -> Option<Indices> {
        match &self.kind {
            Kind::Gather(gather) => Some(gather.indices()),
            Kind::Scatter(scatter) => Some(scatter.indices(self)),
            _ => None,
        }
    }
}
