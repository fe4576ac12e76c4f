//! The trial launch that a kernel with matrix instructions must get right on a GPU before that GPU takes it.
//!
//! The tests run only a twin of those instructions, on the mock driver. So the kernel's first use on a GPU runs it on a
//! small op, and compares the result with the CPU's. The trial needs no compilation of its own, and waits once
//! for the GPU. A kernel that fails is never used, and its ops go to the next path.

use std::sync::Mutex;

use super::source::Specialisation;
use super::{BoundOp, attention};
use crate::backend::cpu::threads::Threads;
use crate::backend::cpu::{Cpu, Mode};
use crate::backend::cuda::Cuda;
use crate::backend::cuda::memo::Memo;
use crate::backend::{Backend, Binding, Memory, PackFormat, Workspace};
use crate::error::{ensure, error};
use crate::op::tuning::{CudaTuning, Tuning};
use crate::op::{Op, Spec};
use crate::sync::lock;
use crate::{DType, ErrorKind, Result, Scalar};

/// The error that a trial allows, as a share of the largest result. It is a few roundings to BF16.
const TOLERANCE: f64 = 1.0 / 64.0;

/// The trials that one GPU has run.
pub(in crate::backend::cuda) struct Trials {
    outcomes: Memo<Specialisation, bool>,
    failures: Mutex<Vec<String>>,
}

impl Trials {
    pub const fn new() -> Self {
        Self { outcomes: Memo::new(), failures: Mutex::new(Vec::new()) }
    }
}

/// Whether the GPU may use `kernel`. The first time, `launch` must run that kernel on the op that `small_op` gives.
///
/// That op has float and Bool operands, a dense result, and a tuned kernel on the CPU. It should be as small as it can be
/// while it takes the kernel's main loop round more than once.
pub(super) fn passes(
    cuda: &Cuda,
    tuning: &CudaTuning,
    kernel: Specialisation,
    small_op: impl FnOnce() -> Result<Op>,
    launch: impl FnOnce(&BoundOp) -> Result<()>,
) -> Result<bool> {
    let trials = &cuda.context.trials;
    trials.outcomes.get_or_make(&kernel, || match run(cuda, tuning, &small_op()?, launch) {
        // Any other error, such as a lack of memory, says nothing of the kernel, so its next use tries again.
        Err(fault) if fault.kind() == ErrorKind::Kernel => {
            let failure = format!("{} failed its trial launch: {fault}", kernel.file.spec().kernel);
            log::warn!("{} uses slower kernels, since {failure}", cuda.context.gpu.adapter.name);
            lock(&trials.failures).push(failure);
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    })
}

/// What `doctor` says of the matrix units. It tries one kernel, and names each kernel that has failed on this GPU.
pub(in crate::backend::cuda) fn describe(cuda: &Cuda) -> String {
    match attention::try_matrix_units(cuda) {
        Err(fault) => format!("not tried: {fault}"),
        Ok(None) => "none that our kernels can use".into(),
        Ok(Some(_)) => match &lock(&cuda.context.trials.failures)[..] {
            [] => "in use, since a trial launch gave the right answer".into(),
            failures => format!("slower kernels take their place, since {}", failures.join(", and ")),
        },
    }
}

fn run(cuda: &Cuda, tuning: &CudaTuning, op: &Op, launch: impl FnOnce(&BoundOp) -> Result<()>) -> Result<()> {
    let actual = compute(cuda, op, |inputs, output, workspace| {
        let input_addresses = inputs.iter().map(|input| cuda.address(input)).collect::<Result<_>>()?;
        let output_address = cuda.address(output)?;
        launch(&BoundOp { cuda, tuning, workspace, op, inputs, output, input_addresses, output_address })
    })?;
    let (cpu, mut widened) = (Cpu::new(Threads::Caller, Mode::Tuned), op.clone());
    widened.inputs.iter_mut().chain(&mut widened.outputs).for_each(|spec| {
        spec.dtype = if spec.dtype.is_float() { DType::F32 } else { spec.dtype };
    });
    let expected = compute(&cpu, &widened, |inputs, output, workspace| {
        let is_done = cpu.tuned(&widened, inputs, std::slice::from_ref(output), workspace)?;
        ensure!(is_done, Kernel, "the CPU has no tuned kernel for its {}", op.name);
        Ok(())
    })?;
    let allowed = TOLERANCE * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (actual, expected) in actual.into_iter().zip(expected) {
        let is_close = (actual - expected).abs() <= allowed;
        ensure!(is_close, Kernel, "it computes {expected:.4} as {actual:.4}");
    }
    Ok(())
}

/// Has `run` compute `op` on made-up operands in one allocation of `backend`, and returns the result in memory order.
fn compute(
    backend: &dyn Backend,
    op: &Op,
    run: impl FnOnce(&[Binding], &Binding, &dyn Workspace) -> Result<()>,
) -> Result<Vec<f64>> {
    let (mut data, mut ranges) = (Vec::new(), Vec::new());
    for (operand, spec) in op.inputs.iter().chain(&op.outputs).enumerate() {
        let start = data.len() as u64;
        data.extend(made_up(spec, operand as u32)?);
        data.resize(data.len().next_multiple_of(256), 0);
        ranges.push(start..data.len() as u64);
    }
    let memory = backend.alloc(data.len() as u64)?;
    backend.write(&memory, &data)?;
    let bindings = Vec::from_iter(ranges.into_iter().map(|bytes| Binding { memory: &memory, bytes }));
    let (inputs, output) = (&bindings[..op.inputs.len()], &bindings[op.inputs.len()]);
    run(inputs, output, &Unpooled(backend, Mutex::default()))?;
    let mut result = vec![0; (output.bytes.end - output.bytes.start) as usize];
    backend.read(&memory, output.bytes.clone())?.finish(&mut result)?;
    let Spec { dtype, layout } = &op.outputs[0];
    let elements = result.chunks(dtype.size()).take(layout.len());
    Ok(elements.map(|bytes| Scalar::from_stored(bytes, *dtype).to_f64()).collect())
}

/// The bytes of a buffer for `spec`: pseudo-random eighths from -1 to 1, which every float dtype holds exactly, or
/// Bools that are mostly true.
fn made_up(spec: &Spec, seed: u32) -> Result<Vec<u8>> {
    let stored = |step: u8| match spec.dtype {
        DType::Bool => Ok(u64::from(step > 2)),
        dtype => Scalar::from(f64::from(step) / 8.0 - 1.0).to_stored("a trial launch", dtype),
    };
    let values: Vec<u64> = (0..16).map(stored).collect::<Result<_>>()?;
    let (mut state, mut bytes) = (seed, Vec::new());
    for _ in 0..spec.layout.span().end {
        // A linear congruential generator, whose high bits are the most random.
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        bytes.extend_from_slice(&values[state as usize >> 28].to_le_bytes()[..spec.dtype.size()]);
    }
    Ok(bytes)
}

/// A workspace that bypasses the device's pool, so that a trial counts in neither its stats nor its memory limit.
/// It holds its allocations until it is dropped, since kernels keep only their addresses.
struct Unpooled<'a>(&'a dyn Backend, Mutex<Vec<Memory>>);

impl Workspace for Unpooled<'_> {
    fn temporary(&self, bytes: u64) -> Result<Memory> {
        self.0.alloc(bytes).inspect(|memory| lock(&self.1).push(memory.clone()))
    }

    fn tuning(&self) -> &Tuning {
        &self.0.limits().tuning
    }

    fn packed(&self, _: usize, _: &PackFormat, _: u64, _: &dyn Fn(&Memory) -> Result<()>) -> Result<Option<Memory>> {
        Ok(None)
    }

    fn run(&self, op: &Op, _: &[Binding], _: &Binding) -> Result<()> {
        Err(error!(Kernel, "a trial runs only tuned kernels, and not the shaders of {}", op.name))
    }
}
