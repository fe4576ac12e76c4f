//! Ops: checked descriptions of one piece of work, and their lowering to shader launches.
//!
//! Each family of ops has a file here. Its constructor checks the operands and settles the result's shape. Its `lower`
//! method makes a [`Plan`] of temporaries and launches, as a pure function of the op and the device's [`Limits`].

mod attention;
mod binding_ranges;
mod conv;
mod conv_plan;
mod elementwise;
mod epilogue;
mod fft;
mod gather;
mod launch;
mod limits;
mod matmul;
mod matrices;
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
mod tile_shapes;
mod tiles;
#[cfg_attr(not(feature = "wgpu"), allow(dead_code))]
pub(crate) mod tuning;
mod vec4;

pub(crate) use attention::{Attention, UndefinedRows};
pub(crate) use conv::Conv;
pub(crate) use elementwise::{Chain, Step};
pub(crate) use epilogue::Epilogue;
pub(crate) use fft::Fft;
pub(crate) use gather::Gather;
pub(crate) use launch::ShaderLaunch;
pub(crate) use limits::{Limits, MAX_GROUPS};
pub(crate) use matmul::Matmul;
pub(crate) use matrices::CooperativeMatrices;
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
pub(crate) use sliding::WindowAxis;
pub(crate) use softmax::Softmax;
pub(crate) use sort::Sort;
pub(crate) use spec::Spec;
pub(crate) use summary::{Statistic, Summary};
pub(crate) use teams::MAX_LINE;

use arrayvec::ArrayVec;

/// One piece of work. It holds no buffers: the caller passes those separately, in the order of the operands.
#[derive(Clone, Debug)]
pub(crate) struct Op {
    /// The op's name in errors and traces.
    pub name: &'static str,
    pub inputs: ArrayVec<Spec, { Op::MAX_INPUTS }>,
    /// Each is a new dense buffer, unless the family's documentation says that it may write into a view.
    pub outputs: ArrayVec<Spec, { Op::MAX_OUTPUTS }>,
    pub kind: Kind,
}

/// An op's family, with the parameters that its operands do not determine.
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Attention(Attention),
    Conv(Conv),
    Elementwise(Chain),
    Fft(Fft),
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

impl Op {
    pub const MAX_INPUTS: usize = Chain::MAX_INPUTS;
    pub const MAX_OUTPUTS: usize = 2;
    /// The position of the indices among the inputs of a gather or a scatter.
    pub const INDICES: usize = 1;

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

    /// The launches that compute the op on a device with these limits. The output must not be empty.
    pub fn lower(&self, limits: &Limits) -> Plan {
        let mut plan = Plan { limits: *limits, temporaries: Vec::new(), launches: Vec::new() };
        match &self.kind {
            Kind::Attention(family) => family.lower(self, &mut plan),
            Kind::Conv(family) => family.lower(self, &mut plan),
            Kind::Elementwise(family) => family.lower(self, &mut plan),
            Kind::Fft(family) => family.lower(self, &mut plan),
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

    /// If the op has [indices](Self::INDICES), the size of the axis that they must be checked against. The launches of
    /// such an op bind [`Slot::Status`].
    pub fn indexed_size(&self) -> Option<usize> {
        match &self.kind {
            Kind::Gather(gather) => Some(gather.size),
            Kind::Scatter(scatter) => Some(self.inputs[0].shape()[scatter.axis]),
            _ => None,
        }
    }
}
