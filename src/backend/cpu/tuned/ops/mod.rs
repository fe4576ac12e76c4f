//! From an op and its buffers to a kernel's call. Each family declines, with `None`, what its kernel does not handle.

mod attention;
mod call;
mod chain;
mod conv;
mod matmul;
mod narrow;
mod rows;
#[cfg(test)]
mod tests;
mod weights;

use super::engine::Engine;
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::backend::{Binding, Workspace};
use crate::op::{Kind, Op};
use call::Call;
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
    let plain_f32 = || call().filter(Call::is_plain_f32);
    let outcome = match &op.kind {
        Kind::Attention(family) => plain_f32().and_then(|call| call.attention(family)),
        Kind::Conv(family) => call().and_then(|call| call.conv(family)),
        Kind::Elementwise(family) => call().and_then(|call| call.chain(family)),
        Kind::Matmul(family) => call().and_then(|call| call.matmul(family)),
        Kind::Norm(family) => plain_f32().and_then(|call| call.norm(family)),
        Kind::Softmax(family) => plain_f32().and_then(|call| call.softmax(family)),
        _ => None,
    };
    outcome.transpose().map(|done| done.is_some())
}
