//! The built-in cases. Stored results are matched by name, so a case that changes its work must change its name.

use std::time::Duration;

use wgtensor::DType::{self, F16, F32};
use wgtensor::{Attention, Conv, Device, Result, Tensor};

use super::workload::{Case, Output, Reference, Run, Workload};

/// The allowed error, as a fraction of the result's largest magnitude.
const TOLERANCE: f64 = 1e-4;

type Function = fn(&[Tensor]) -> Result<Tensor>;

#[derive(Clone, Copy)]
enum Work {
    Compute(Function),
    /// An op on one element, which measures only the cost of launching it.
    Launch(Function),
    Upload,
    Download,
}

/// Describes a built-in case. Its inputs are made only if a device runs it.
struct CaseSpec {
    work: Work,
    inputs: Vec<(Vec<usize>, DType)>,
    flops: Option<f64>,
    /// How many of the leading inputs share their first axis with the result. If nonzero, the case is too large for the
    /// interpreter, which then computes only the last rows along that axis.
    batched: usize,
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::from([128, 256, 512, 1024, 2048, 4096].map(|side| matmul([side; 3], F32)));
    cases.extend([matmul([128, 384, 1536], F32), matmul([2048; 3], F16), gemv(F32), gemv(F16)]);
    cases.extend([conv(4), conv(64), depthwise()]);
    cases.extend([attention([4, 4, 512, 512]), attention([32, 2, 1024, 1024]), attention([4, 8, 1, 4096])]);
    let (rows, square, long) = (&[4096, 1024][..], &[4096, 4096][..], &[1 << 24][..]);
    let compute = |shapes: &[&[usize]], function| CaseSpec::new(Work::Compute(function), shapes);
    let launch = |function| CaseSpec::new(Work::Launch(function), &[&[1]]);
    cases.extend([
        compute(&[rows], |x| x[0].softmax(-1)).named("softmax 4096x1024"),
        compute(&[rows, &[1024], &[1024]], |x| x[0].layer_norm(&x[1], Some(&x[2]), 1e-5)).named("layer_norm 4096x1024"),
        compute(&[square], |x| x[0].sum(..)).named("reduce sum all 4096x4096"),
        compute(&[square], |x| x[0].sum(1)).named("reduce sum rows 4096x4096"),
        compute(&[square], |x| x[0].sum(0)).named("reduce sum columns 4096x4096"),
        compute(&[rows], |x| x[0].argmax(1)).named("reduce argmax rows 4096x1024"),
        compute(&[rows; 3], |x| x[0].mul(&x[1])?.add(&x[2])?.relu()).named("fused chain mul add relu 4096x1024"),
        CaseSpec::new(Work::Upload, &[long]).named("transfer upload 64 MiB"),
        CaseSpec::new(Work::Download, &[long]).named("transfer download 64 MiB"),
        launch(|x| x[0].add(1)).named("launch one and wait"),
        launch(|x| (0..100).try_fold(x[0].clone(), |x, _| x.add(1)?.eval())).named("launch 100 and wait"),
    ]);
    cases
}

fn matmul([m, k, n]: [usize; 3], dtype: DType) -> Case {
    let inputs = vec![(vec![m, k], dtype), (vec![k, n], dtype)];
    let work = Work::Compute(|x| x[0].matmul(&x[1]));
    CaseSpec { work, inputs, flops: dot_flops(m * n, k), batched: 1 }.named(format!("matmul {dtype} {m}x{k}x{n}"))
}

/// A GEMV, as in one decoding step of a language model's layer.
fn gemv(weights: DType) -> Case {
    let inputs = vec![(vec![1, 4096], F32), (vec![4096, 4096], weights)];
    let work = Work::Compute(|x| x[0].linear(&x[1], None));
    CaseSpec { work, inputs, flops: dot_flops(4096, 4096), batched: 0 }.named(format!("gemv {weights} 4096x4096"))
}

/// A 3×3 convolution with the shape of those in ResNet's first stage.
fn conv(batch: usize) -> Case {
    let work = Work::Compute(|x| x[0].conv2d(&x[1], None, Conv::default().padding(1)));
    let spec = CaseSpec::new(work, &[&[batch, 64, 56, 56], &[64, 64, 3, 3]]);
    CaseSpec { flops: dot_flops(batch * 64 * 56 * 56, 64 * 9), batched: 1, ..spec }
        .named(format!("conv 3x3 {batch}x64x56x56"))
}

fn depthwise() -> Case {
    let work = Work::Compute(|x| x[0].conv2d(&x[1], None, Conv::default().padding(1).groups(128)));
    let spec = CaseSpec::new(work, &[&[4, 128, 56, 56], &[128, 1, 3, 3]]);
    CaseSpec { flops: dot_flops(4 * 128 * 56 * 56, 9), batched: 1, ..spec }.named("conv depthwise 4x128x56x56")
}

fn attention([batch, heads, queries, keys]: [usize; 4]) -> Case {
    let work = Work::Compute(|x| x[0].attention(&x[1], &x[2], Attention::default()));
    let cache = &[batch, heads, keys, 64];
    let spec = CaseSpec::new(work, &[&[batch, heads, queries, 64], cache, cache]);
    CaseSpec { flops: dot_flops(batch * heads * queries * keys, 2 * 64), batched: 3, ..spec }
        .named(format!("attention {batch}x{heads}x{queries}x64, {keys} keys"))
}

/// The FLOPs of `outputs` dot products of length `inner`. A multiply-add counts as two operations.
fn dot_flops(outputs: usize, inner: usize) -> Option<f64> {
    Some(2.0 * outputs as f64 * inner as f64)
}

impl CaseSpec {
    fn new(work: Work, shapes: &[&[usize]]) -> Self {
        Self { work, inputs: shapes.iter().map(|shape| (shape.to_vec(), F32)).collect(), flops: None, batched: 0 }
    }

    fn named(self, name: impl Into<String>) -> Case {
        let (flops, dtype) = (self.flops, self.inputs[0].1);
        Case { name: name.into(), flops, dtype, prepare: Box::new(move || Ok(Box::new(self.prepare()?))) }
    }

    /// Makes the inputs and the expected result. The reference is the ops' WGSL in the interpreter, so that the CPU's
    /// tuned code is verified too. For a large case the interpreter checks the last rows, and the tuned CPU the rest.
    fn prepare(self) -> Result<OpWorkload> {
        let (cpu, untuned) = (Device::builder().open("cpu")?, Device::builder().tuned(false).open("cpu")?);
        let random = |((shape, dtype), seed): (&(Vec<usize>, DType), u64)| {
            Tensor::rand(shape, seed, &cpu)?.mul(2)?.sub(1)?.cast(*dtype)?.eval()
        };
        let inputs = self.inputs.iter().zip(1..).map(random).collect::<Result<Vec<_>>>()?;
        let function = match self.work {
            Work::Compute(function) | Work::Launch(function) => function,
            Work::Upload | Work::Download => {
                let whole = Reference::new(inputs[0].clone(), 0.0)?;
                return Ok(OpWorkload { work: self.work, inputs, whole, last_rows: None });
            }
        };
        let for_interpreter = |(position, x): (usize, &Tensor)| {
            if position < self.batched { last_rows(x)?.to_device(&untuned) } else { x.to_device(&untuned) }
        };
        let interpreter_inputs = inputs.iter().enumerate().map(for_interpreter).collect::<Result<Vec<_>>>()?;
        let by_shaders = Reference::by_dtype(function(&interpreter_inputs)?, TOLERANCE)?;
        let (whole, last_rows) = match self.batched {
            0 => (by_shaders, None),
            _ => {
                // Computed in F32, for which the CPU is sure to have a tuned path.
                let widened = inputs.iter().map(|x| x.cast(F32)).collect::<Result<Vec<_>>>()?;
                let whole = function(&widened)?.cast(inputs[0].dtype())?;
                (Reference::by_dtype(whole, TOLERANCE)?, Some(by_shaders))
            }
        };
        Ok(OpWorkload { work: self.work, inputs, whole, last_rows })
    }
}

/// The last 512th of `x` along its first axis, rounded up.
fn last_rows(x: &Tensor) -> Result<Tensor> {
    let (size, len) = (x.shape()[0], x.shape()[0].div_ceil(512));
    x.narrow(0, size - len, len)
}

struct OpWorkload {
    work: Work,
    inputs: Vec<Tensor>,
    whole: Reference,
    last_rows: Option<Reference>,
}

impl Workload for OpWorkload {
    fn bytes(&self) -> Option<f64> {
        let bytes = |x: &Tensor| x.len() as f64 * x.dtype().size() as f64;
        match self.work {
            Work::Compute(_) => Some(self.inputs.iter().chain([&self.whole.tensor]).map(bytes).sum()),
            Work::Upload | Work::Download => Some(bytes(&self.inputs[0])),
            Work::Launch(_) => None,
        }
    }

    fn load(&self, device: &Device, _: Duration) -> Result<Run<'_>> {
        let placed = || self.inputs.iter().map(|input| input.to_device(device)).collect::<Result<Vec<_>>>();
        Ok(match self.work {
            Work::Compute(function) | Work::Launch(function) => {
                let inputs = placed()?;
                Box::new(move || Ok(Output::Device(vec![function(&inputs)?.eval()?])))
            }
            Work::Upload => {
                let (values, device) = (self.inputs[0].to_vec::<f32>()?, device.clone());
                Box::new(move || Ok(Output::Device(vec![Tensor::from_slice(&values, [values.len()], &device)?])))
            }
            Work::Download => {
                let inputs = placed()?;
                Box::new(move || inputs[0].to_vec().map(Output::Host))
            }
        })
    }

    fn verify(&self, results: &[Tensor]) -> Result<(), String> {
        self.whole.check(&results[0])?;
        match &self.last_rows {
            Some(reference) => reference.check(&last_rows(&results[0]).map_err(|error| error.to_string())?),
            None => Ok(()),
        }
    }
}
