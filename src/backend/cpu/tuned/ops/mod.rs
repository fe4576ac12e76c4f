//! From an op and its buffers to a kernel's call. Each family declines, with `None`, what its kernel does not handle.

#[cfg(test)]
mod agreement;
mod attention;
mod call;
mod chain;
mod conv;
mod general;
mod lines;
mod matmul;
mod moves;
mod narrow;
mod reduce;
#[cfg(test)]
mod tests;
mod weights;

use super::engine::Engine;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::backend::{Binding, Workspace};
use crate::op::{Kind, Op};
use crate::{DType, Result};
use call::{Call, View};
pub(crate) use conv::wants_channels_last;
#[cfg(feature = "onnx")]
pub(crate) use weights::Packable;

/// Computes `op`, or declines with `false`.
pub(crate) fn run(
    isa: Isa,
    threads: &Threads,
    op: &Op,
    inputs: &[Binding],
    outputs: &[Binding],
    workspace: &dyn Workspace,
) -> Result<bool> {
    let call = || Call::new(Engine { isa, threads }, op, inputs, outputs, workspace);
    let outcome = match &op.kind {
        Kind::Attention(family) => call().and_then(|call| call.attention(family)),
        Kind::Conv(family) => call().and_then(|call| call.conv(family)),
        Kind::Elementwise(family) => call().and_then(|call| call.copy(family).or_else(|| call.chain(family))),
        Kind::Gather(family) => call().and_then(|call| call.gather(family)),
        Kind::Matmul(family) if op.outputs[0].dtype == DType::F64 || !op.outputs[0].dtype.is_float() => {
            call().and_then(|call| call.general_matmul(family))
        }
        Kind::QuantizedMatmul(family) => call().and_then(|call| call.byte_matmul(family.quantization, family.epilogue)),
        Kind::Matmul(family) => call().and_then(|call| call.matmul(family)),
        Kind::Norm(family) => call().and_then(|call| call.norm(family)),
        Kind::Pool(family) => call().and_then(|call| call.pool(family)),
        Kind::Reduce(family) => call().map(|call| call.reduce(family)),
        Kind::Resample(family) => call().and_then(|call| call.resample(family)),
        Kind::Scan(family) => call().and_then(|call| call.scan(family)),
        Kind::Softmax(family) => call().and_then(|call| call.softmax(family)),
        Kind::Sort(family) => {
            call().and_then(|call| Some(call.sort(family, View::new(op.outputs.get(1)?, outputs.get(1)?)?)))
        }
        Kind::Summary(family) => call().map(|call| call.summary(family)),
        _ => None,
    };
    outcome.transpose().map(|done| done.is_some())
}
