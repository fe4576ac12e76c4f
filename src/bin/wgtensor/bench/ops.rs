//! The built-in cases. Stored results are matched by name, so a case that changes its work must change its name.

use std::time::Duration;

use wgtensor::DType::{self, BF16, F16, F32};
use wgtensor::{Attention, Conv, Device, Result, Tensor};

use super::workload::{Case, Output, Reference, Run, Workload};
use crate::options::Precision;

/// The allowed error, as a fraction of the result's largest magnitude.
const TOLERANCE: f64 = 1e-4;
const FLOATS: [DType; 3] = [F32, F16, BF16];
const HALVES: [DType; 2] = [F16, BF16];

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
    name: String,
    work: Work,
    inputs: Vec<(Vec<usize>, DType)>,
    flops: Option<f64>,
    interpreted: Part,
}

pub fn cases(precision: Precision) -> Vec<Case> {
    let mut specs = Vec::from([128, 256, 512, 1024, 2048, 4096].map(|side| matmul([side; 3], F32)));
    specs.extend([matmul([128, 384, 1536], F32), matmul([2048; 3], F16)]);
    specs.extend(HALVES.map(|dtype| matmul([4096; 3], dtype)));
    specs.extend(FLOATS.map(gemv));
    specs.push(conv([4, 64, 56], F32));
    specs.extend(FLOATS.map(|dtype| conv([64, 64, 56], dtype)));
    specs.extend(FLOATS.map(|dtype| conv([64, 256, 14], dtype)));
    specs.extend(FLOATS.map(depthwise));
    specs.push(attention([4, 4, 512, 512, 64], F32));
    specs.extend(FLOATS.map(|dtype| attention([32, 2, 1024, 1024, 64], dtype)));
    specs.extend(HALVES.map(|dtype| attention([8, 2, 4096, 4096, 128], dtype)));
    specs.extend(FLOATS.map(|dtype| attention([4, 8, 1, 4096, 64], dtype)));
    specs.extend(FLOATS.into_iter().flat_map(memory_bound));
    let launch = |name, function| CaseSpec::new(name, Work::Launch(function), &[&[1]], F32);
    specs.extend([
        CaseSpec::new("transfer upload 64 MiB", Work::Upload, &[&[1 << 24]], F32),
        CaseSpec::new("transfer download 64 MiB", Work::Download, &[&[1 << 24]], F32),
        launch("launch one and wait", |x| x[0].add(1)),
        launch("launch 100 and wait", |x| (0..100).try_fold(x[0].clone(), |x, _| x.add(1)?.eval())),
    ]);
    specs.into_iter().map(|spec| spec.into_case(precision)).collect()
}

/// The start of a case's name. F32 is not stated, so that these cases keep the names that stored results have.
fn family(name: &str, dtype: DType) -> String {
    if dtype == F32 { name.into() } else { format!("{name} {dtype}") }
}

fn memory_bound(dtype: DType) -> [CaseSpec; 7] {
    let (rows, square) = (&[4096, 1024][..], &[4096, 4096][..]);
    let spec = |name, details, shapes: &[&[usize]], function| {
        CaseSpec::new(format!("{} {details}", family(name, dtype)), Work::Compute(function), shapes, dtype)
    };
    [
        spec("softmax", "4096x1024", &[rows], |x| x[0].softmax(-1)),
        spec("layer_norm", "4096x1024", &[rows, &[1024], &[1024]], |x| x[0].layer_norm(&x[1], Some(&x[2]), 1e-5)),
        spec("reduce", "sum all 4096x4096", &[square], |x| x[0].sum(..)),
        spec("reduce", "sum rows 4096x4096", &[square], |x| x[0].sum(1)),
        spec("reduce", "sum columns 4096x4096", &[square], |x| x[0].sum(0)),
        spec("reduce", "argmax rows 4096x1024", &[rows], |x| x[0].argmax(1)),
        spec("fused", "chain mul add relu 4096x1024", &[rows; 3], |x| x[0].mul(&x[1])?.add(&x[2])?.relu()),
    ]
}

fn matmul([m, k, n]: [usize; 3], dtype: DType) -> CaseSpec {
    let work = Work::Compute(|x| x[0].matmul(&x[1]));
    let spec = CaseSpec::new(format!("matmul {dtype} {m}x{k}x{n}"), work, &[&[m, k], &[k, n]], dtype);
    CaseSpec { flops: dot_flops(m * n, k), interpreted: Part::LastRows, ..spec }
}

/// A GEMV, as in one decoding step of a language model's layer.
fn gemv(weights: DType) -> CaseSpec {
    CaseSpec {
        name: format!("gemv {weights} 4096x4096"),
        work: Work::Compute(|x| x[0].linear(&x[1], None)),
        inputs: vec![(vec![1, 4096], F32), (vec![4096, 4096], weights)],
        flops: dot_flops(4096, 4096),
        interpreted: Part::Whole,
    }
}

/// A 3×3 convolution that keeps the number of channels, as in ResNet.
fn conv([batch, channels, side]: [usize; 3], dtype: DType) -> CaseSpec {
    let name = format!("{} 3x3 {batch}x{channels}x{side}x{side}", family("conv", dtype));
    let work = Work::Compute(|x| x[0].conv2d(&x[1], None, Conv::default().padding(1)));
    let spec = CaseSpec::new(name, work, &[&[batch, channels, side, side], &[channels, channels, 3, 3]], dtype);
    CaseSpec { flops: dot_flops(batch * channels * side * side, channels * 9), interpreted: Part::LastRows, ..spec }
}

fn depthwise(dtype: DType) -> CaseSpec {
    let name = format!("{} depthwise 4x128x56x56", family("conv", dtype));
    let work = Work::Compute(|x| x[0].conv2d(&x[1], None, Conv::default().padding(1).groups(128)));
    let spec = CaseSpec::new(name, work, &[&[4, 128, 56, 56], &[128, 1, 3, 3]], dtype);
    CaseSpec { flops: dot_flops(4 * 128 * 56 * 56, 9), interpreted: Part::LastRows, ..spec }
}

fn attention([batch, heads, queries, keys, size]: [usize; 5], dtype: DType) -> CaseSpec {
    let name = format!("{} {batch}x{heads}x{queries}x{size}, {keys} keys", family("attention", dtype));
    let work = Work::Compute(|x| x[0].attention(&x[1], &x[2], Attention::default()));
    let cache = &[batch, heads, keys, size];
    let spec = CaseSpec::new(name, work, &[&[batch, heads, queries, size], cache, cache], dtype);
    CaseSpec { flops: dot_flops(batch * heads * queries * keys, 2 * size), interpreted: Part::LastQueries, ..spec }
}

/// The FLOPs of `outputs` dot products of length `inner`. A multiply-add counts as two operations.
fn dot_flops(outputs: usize, inner: usize) -> Option<f64> {
    Some(2.0 * outputs as f64 * inner as f64)
}

impl CaseSpec {
    fn new(name: impl Into<String>, work: Work, shapes: &[&[usize]], dtype: DType) -> Self {
        let inputs = shapes.iter().map(|shape| (shape.to_vec(), dtype)).collect();
        Self { name: name.into(), work, inputs, flops: None, interpreted: Part::Whole }
    }

    fn into_case(self, precision: Precision) -> Case {
        let (name, flops, dtype) = (self.name.clone(), self.flops, self.inputs[0].1);
        // The cases that count FLOPs are the products, convolutions and attention. Each term has two rounded factors.
        let rounding = if flops.is_some() && dtype == F32 { 2.0 * precision.input_error() } else { 0.0 };
        Case { name, flops, dtype, prepare: Box::new(move || Ok(Box::new(self.prepare(TOLERANCE + rounding)?))) }
    }

    /// Makes the inputs and the expected result. The reference is the ops' WGSL in the interpreter, so that the CPU's
    /// tuned code is verified too. For a large case the interpreter checks the last rows, and the tuned CPU the rest.
    fn prepare(self, tolerance: f64) -> Result<OpWorkload> {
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
        let for_interpreter = |(position, x)| self.interpreted.of(position, x)?.to_device(&untuned);
        let interpreter_inputs = inputs.iter().enumerate().map(for_interpreter).collect::<Result<Vec<_>>>()?;
        let by_shaders = Reference::by_dtype(function(&interpreter_inputs)?, tolerance)?;
        let (whole, last_rows) = match self.interpreted {
            Part::Whole => (by_shaders, None),
            _ => {
                // Computed in F32, for which the CPU is sure to have a tuned path.
                let widened = inputs.iter().map(|x| x.cast(F32)).collect::<Result<Vec<_>>>()?;
                let whole = function(&widened)?.cast(inputs[0].dtype())?;
                (Reference::by_dtype(whole, tolerance)?, Some((self.interpreted, by_shaders)))
            }
        };
        Ok(OpWorkload { work: self.work, inputs, whole, last_rows })
    }
}

/// How much of a case the interpreter computes, since it is too slow for all of a large one.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Whole,
    /// The last 512th along the first axis, rounded up, which the result shares with the first input.
    LastRows,
    /// For attention: the last 64 queries of the last sequence.
    LastQueries,
}

impl Part {
    /// This part of the input at `position`. A result is cut as the first input is.
    fn of(self, position: usize, x: &Tensor) -> Result<Tensor> {
        let last = |x: &Tensor, axis: usize, len: usize| {
            let size = x.shape()[axis];
            x.narrow(axis as isize, size.saturating_sub(len), len.min(size))
        };
        match (self, position) {
            (Self::LastRows, 0) => last(x, 0, x.shape()[0].div_ceil(512)),
            (Self::LastQueries, 0) => last(&last(x, 0, 1)?, 2, 64),
            (Self::LastQueries, _) => last(x, 0, 1),
            _ => Ok(x.clone()),
        }
    }
}

struct OpWorkload {
    work: Work,
    inputs: Vec<Tensor>,
    whole: Reference,
    last_rows: Option<(Part, Reference)>,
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
            Some((part, reference)) => reference.check(&part.of(0, &results[0]).map_err(|error| error.to_string())?),
            None => Ok(()),
        }
    }
}
