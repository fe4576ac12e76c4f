//! Faster ways to some ops' answers: the kernels of `kernels/`, and cuBLAS. Each declines what it does not handle.

mod attention;
mod call;
mod cublas;
mod cublas_handle;
mod lines;
mod matmul;
mod product;
mod rows;
mod scratch;
pub(super) mod source;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use self::cublas_handle::LazyCublas;
use self::scratch::Scratch;
use self::source::Specialisation;
use super::Cuda;
use super::kernel::Kernel;
use crate::Result;
use crate::backend::Binding;
use crate::op::{Kind, Op};
use crate::sync::lock;

/// What one device's tuned paths keep between ops.
pub(super) struct State {
    /// The files, their types and their choices allow only a fixed number of these.
    kernels: Mutex<FxHashMap<Specialisation, Arc<Kernel>>>,
    pub cublas: LazyCublas,
    scratch: Scratch,
}

impl State {
    pub fn new(uses_cublas: bool) -> Self {
        Self { kernels: Mutex::default(), cublas: LazyCublas::new(uses_cublas), scratch: Scratch::default() }
    }

    pub fn trim(&self) {
        self.scratch.free();
    }

    pub fn forget_kernels(&self) {
        lock(&self.kernels).clear();
    }
}

/// An op, and where its operands' buffers start on the device.
struct Job<'a> {
    cuda: &'a Cuda,
    op: &'a Op,
    inputs: [u64; 5],
    output: u64,
}

/// Computes `op`, or declines with `false`.
pub(super) fn run(cuda: &Cuda, op: &Op, inputs: &[Binding], outputs: &[Binding]) -> Result<bool> {
    let job = || -> Result<Job> {
        let mut addresses = [0; 5];
        for (address, binding) in addresses.iter_mut().zip(inputs) {
            *address = cuda.address(binding)?;
        }
        Ok(Job { cuda, op, inputs: addresses, output: cuda.address(&outputs[0])? })
    };
    let is_new = |spec: &crate::op::Spec| spec.layout.offset == 0 && spec.layout.is_contiguous();
    if op.inputs.iter().any(|spec| spec.layout.is_empty()) || !op.outputs.iter().all(is_new) {
        return Ok(false);
    }
    match &op.kind {
        Kind::Matmul(family) => matmul::run(&job()?, family),
        Kind::Attention(family) => attention::run(&job()?, family),
        Kind::Reduce(family) => rows::reduce(&job()?, family),
        Kind::Softmax(family) => rows::softmax(&job()?, family),
        Kind::Norm(family) => rows::norm(&job()?, family),
        _ => Ok(false),
    }
}
