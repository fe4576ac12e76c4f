//! Sends each op to the tuned CPU kernel of its family.
//!
//! A family's method returns `None` to decline what its kernel does not handle, and the op's shader then runs instead.
//! `Some` holds the outcome of running the kernel.

#[cfg(test)]
mod agreement;
mod attention;
mod call;
mod chain;
mod conv;
mod lines;
mod matmul;
mod moves;
mod narrow;
mod reduce;
#[cfg(test)]
mod tests;
mod weights;

use super::engine::Engine;
use super::fft;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::backend::{Binding, Workspace};
use crate::op::{Epilogue, Kind, Matmul, Op, ProductSum};
use crate::{DType, Result};
use call::{TunedOp, View};
pub(crate) use conv::prefers_channels_last;

/// Computes `op` with a tuned kernel and returns `true`, or returns `false` if no kernel takes it.
pub(crate) fn run(
    isa: Isa,
    threads: &Threads,
    op: &Op,
    inputs: &[Binding],
    outputs: &[Binding],
    workspace: &dyn Workspace,
) -> Result<bool> {
    let engine = Engine { isa, threads };
    let call = || TunedOp::new(engine, op, inputs, outputs, workspace);
    let outcome = match &op.kind {
        Kind::Attention(family) => call().and_then(|call| call.attention(family)),
        Kind::Conv(family) => call().and_then(|call| call.conv(family)),
        Kind::Elementwise(family) => call().and_then(|call| call.copy(family).or_else(|| call.chain(family))),
        Kind::Fft(family) => {
            // SAFETY: these are the op's views, and the device ensures that the output has no other user.
            call().and_then(|call| unsafe { fft::transform(engine, op, *family, [call.inputs[0], call.output]) })
        }
        Kind::Gather(family) => (call().and_then(|call| call.gather(family)))
            .or_else(|| weights::select_rows(engine, op, inputs, &outputs[0])),
        Kind::Matmul(family) if op.outputs[0].dtype == DType::F64 && lacks_f64_kernel(family.epilogue) => {
            return run_activation_apart(engine, op, family.epilogue, inputs, &outputs[0], workspace);
        }
        Kind::QuantizedMatmul(family) => call().and_then(|call| call.byte_matmul(family.quantization, family.epilogue)),
        Kind::Matmul(family) => call().and_then(|call| call.matmul(family)),
        Kind::Norm(family) => call().and_then(|call| call.norm(family)),
        Kind::Pool(family) => call().and_then(|call| call.pool(family)),
        Kind::Reduce(family) => call().map(|call| call.reduce(family)),
        Kind::Resample(family) => call().and_then(|call| call.resample(family)),
        Kind::Scan(family) if !family.multiplies => call().and_then(|call| call.scan(family)),
        Kind::Softmax(family) => call().and_then(|call| call.softmax(family)),
        Kind::Sort(family) => {
            call().and_then(|call| Some(call.sort(family, View::new(op.outputs.get(1)?, outputs.get(1)?)?)))
        }
        Kind::Summary(family) => call().map(|call| call.summary(family)),
        _ => None,
    };
    outcome.transpose().map(|done| done.is_some())
}

/// Whether the F64 GEMM lacks this epilogue's activation. It has only ReLU.
fn lacks_f64_kernel(epilogue: Epilogue<usize>) -> bool {
    epilogue.activation.is_some_and(|function| function.op != "relu")
}

/// Runs an F64 matmul with its bias alone, and then the rest of its epilogue as a shader, in place.
/// The sums are stored in F64, so this rounds no differently from one pass.
fn run_activation_apart(
    Engine { isa, threads }: Engine,
    op: &Op,
    epilogue: Epilogue<usize>,
    inputs: &[Binding],
    output: &Binding,
    workspace: &dyn Workspace,
) -> Result<bool> {
    let kind = Kind::Matmul(Matmul { epilogue: Epilogue { bias: epilogue.bias, ..Epilogue::NONE } });
    if !run(isa, threads, &Op { kind, ..op.clone() }, inputs, std::slice::from_ref(output), workspace)? {
        return Ok(false);
    }
    let (rest, sums) = (Epilogue { bias: None, ..epilogue }, &op.outputs[0]);
    let finish = ProductSum::op(sums, 1, rest.map(|input| &op.inputs[input]), sums.clone());
    let operands = Vec::from_iter([output].into_iter().chain(rest.operands().map(|input| &inputs[input])).cloned());
    workspace.run(&finish, &operands, output).map(|()| true)
}
