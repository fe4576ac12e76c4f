//! Runs a workload, and checks its result.
//!
//! A workload is too large to compute on the CPU in good time. So its expected result comes from the device's plain
//! shaders, the CPU checks a corner of that, and the device compares each candidate's whole result with it.

use crate::device::Purpose;
use crate::error::ensure;
use crate::op::tuning::Tuning;
use crate::op::tuning::workloads::{Task, Workload};
use crate::{Attention, Conv, DType, Device, Result, Tensor, op};

/// Describes a workload, as in `Softmax[4096, 1024] F32`.
pub(super) fn name((task, dtype): Workload) -> String {
    format!("{task:?} {dtype}").replace(['(', ')'], "")
}

/// A workload's operands on one handle.
pub(super) struct Inputs {
    workload: Workload,
    tensors: Vec<Tensor>,
}

impl Inputs {
    /// Makes each operand from the dense tensor that `dense` gives for its position, shape and dtype.
    pub fn new(
        workload: Workload,
        device: &Device,
        mut dense: impl FnMut(usize, &[usize], DType) -> Result<Tensor>,
    ) -> Result<Self> {
        let (task, dtype) = workload;
        let is_mixed = matches!(task, Task::MixedLinear(_) | Task::SubnormalLinear(_));
        // Where a device keeps images channels-last, that is how they reach all but the first of a model's layers.
        let is_channels_last = matches!(task, Task::Conv(_)) && device.keeps_memory_order();
        let operand = |(position, shape): (usize, Vec<usize>)| {
            let dtype = if is_mixed && position == 0 { DType::F32 } else { dtype };
            match is_channels_last {
                true => dense(position, &[shape[0], shape[2], shape[3], shape[1]], dtype)?.permute([0, 3, 1, 2]),
                false => dense(position, &shape, dtype),
            }
        };
        Ok(Self { workload, tensors: task.input_shapes().into_iter().enumerate().map(operand).collect::<Result<_>>()? })
    }

    pub fn random(workload: Workload, device: &Device) -> Result<Self> {
        let plain = device.plain();
        Self::new(workload, device, |position, shape, dtype| {
            let is_subnormal = matches!(workload.0, Task::SubnormalLinear(_)) && position == 1;
            let scale = if is_subnormal { 2e-5 } else { 4.0 };
            Tensor::rand(shape, position as u64, &plain)?.sub(0.5)?.mul(scale)?.cast(dtype)?.eval()
        })
    }

    /// Operands that are allocated and never written, which is enough for a dry run.
    pub fn unwritten(workload: Workload, device: &Device) -> Result<Self> {
        let dry = device.forcing(Tuning::PLAIN, Purpose::Compile);
        Self::new(workload, device, |_, shape, dtype| Tensor::zeros(shape, dtype, &dry)?.contiguous()?.eval())
    }

    /// Makes a dry run under `row`, and returns the handle that has its footprint and can compile its kernels.
    pub fn dry_run(&self, device: &Device, row: Tuning) -> Result<Device> {
        let handle = device.forcing(row, Purpose::Compile);
        drop(self.on(&handle)?.run()?);
        Ok(handle)
    }

    /// The same operands on another handle of their device. The result must not outlive `self`.
    pub fn on(&self, handle: &Device) -> Result<Self> {
        Ok(Self { tensors: self.tensors.iter().map(|x| x.on_handle(handle)).collect::<Result<_>>()?, ..*self })
    }

    pub fn run(&self) -> Result<Tensor> {
        let x = &self.tensors;
        match self.workload.0 {
            Task::Matmul(_) | Task::BroadcastMatmul(_) => x[0].matmul(&x[1]),
            Task::Linear(_) | Task::MixedLinear(_) | Task::SubnormalLinear(_) => x[0].linear(&x[1], None),
            Task::GeluLinear(_) => {
                let activation = Some(op::Function::known("gelu", DType::F32));
                x[0].product("linear", &x[1].transpose(0, 1)?, op::Epilogue { activation, ..op::Epilogue::NONE })
            }
            Task::Conv([.., kernel, stride]) => {
                x[0].conv2d(&x[1], None, Conv::default().padding(kernel / 2).stride(stride))
            }
            Task::Attention(_) => x[0].attention(&x[1], &x[2], Attention::default()),
            Task::Causal(_) => x[0].attention(&x[1], &x[2], Attention::default().causal(true)),
            Task::Softmax(_) => x[0].softmax(-1),
            Task::LayerNorm(_) => x[0].layer_norm(&x[1], Some(&x[1]), 1e-5),
            Task::RowSums(_) => x[0].sum(-1),
            Task::ColumnSums(_) => x[0].sum(0),
            Task::Chain(_) => x[0].add(&x[1])?.gelu()?.add(&x[0]),
        }?
        .eval()
    }

    /// The operands of [`Task::corner`], on the CPU.
    fn corner(&self) -> Result<Self> {
        let (task, dtype) = (self.workload.0.corner(), self.workload.1);
        let tensors = self.tensors.iter().zip(task.input_shapes()).map(|(x, shape)| corner(x, &shape));
        Ok(Self { workload: (task, dtype), tensors: tensors.collect::<Result<_>>()? })
    }
}

/// Copies the last elements along each axis to the CPU.
fn corner(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let last = |x: Tensor, (axis, &len): (usize, &usize)| x.narrow(axis as isize, x.shape()[axis] - len, len);
    shape.iter().enumerate().try_fold(x.clone(), last)?.to_device(&Device::cpu())
}

fn largest_magnitude(x: &Tensor) -> Result<f64> {
    Ok(x.cast(DType::F32)?.abs()?.max(..)?.to_scalar::<f32>()?.into())
}

/// A workload's right result, on a [plain](Device::plain) handle.
pub(super) struct Expected {
    result: Tensor,
    /// The largest absolute error of a right element.
    allowed: f64,
}

impl Expected {
    /// `inputs` are from [`Inputs::random`]. It fails with `Mismatch` if the device cannot be trusted with the check.
    pub fn of(inputs: &Inputs) -> Result<Self> {
        let result = inputs.run()?;
        // As a fraction of the largest magnitude, these allow a few roundings to the dtype, and any order of summing.
        let tolerance = match result.dtype() {
            DType::BF16 => 3e-2,
            DType::F16 => 4e-3,
            _ if result.device().row_options().rounds_inputs => 3e-2,
            _ => 1e-4,
        };
        let by_cpu = inputs.corner()?.run()?;
        let on_cpu = Self { allowed: tolerance * largest_magnitude(&by_cpu)?, result: by_cpu };
        let is_right = on_cpu.accepts(&corner(&result, on_cpu.result.shape())?)?;
        ensure!(is_right, Mismatch, "the plain shaders' result differs from the CPU's");
        let expected = Self { allowed: tolerance * largest_magnitude(&result)?, result };
        let accepts_scaled = |factor: f64| expected.accepts(&expected.result.mul(factor)?);
        let can_tell = accepts_scaled(1.0)? && !accepts_scaled(0.5)? && !accepts_scaled(f64::NAN)?;
        ensure!(can_tell, Mismatch, "the plain shaders cannot tell a right result from a wrong one");
        Ok(expected)
    }

    /// Whether every element is within the tolerance. A NaN is not, since `max` propagates it.
    pub fn accepts(&self, result: &Tensor) -> Result<bool> {
        let result = result.eval()?;
        let difference =
            result.on_handle(self.result.device())?.cast(DType::F32)?.sub(self.result.cast(DType::F32)?)?;
        Ok(largest_magnitude(&difference)? <= self.allowed)
    }
}
