//! `wgtensor run`: one model, on one device, from NumPy files to NumPy files.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use wgtensor::onnx::Run;
use wgtensor::{DType, Device, Fallback, Stats, Tensor};

use crate::destination::{Destination, FileKind};
use crate::failure::{Failure, Result};
use crate::inputs::Inputs;
use crate::model::LoadedModel;
use crate::open;
use crate::options::DeviceOptions;
use crate::output::{self, escape_controls};
use crate::samples::{median, milliseconds};
use crate::table::Table;

/// Without `--repeat`, this many runs are timed, or as many as start within [`DEFAULT_TIME`].
const DEFAULT_RUNS: usize = 5;
const DEFAULT_TIME: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
The first run gives the outputs, and compiles what it needs. The median is of the runs after it: finished work on the
device, without compilation or transfers.

Examples:
  wgtensor run model.onnx                     describes the inputs that it needs
  wgtensor run model.onnx --input ids=ids.npy --input mask=mask.npy --output-dir out
  wgtensor run model.onnx --input x=x.npy --device cpu --threads 4 --repeat 20 --json
  wgtensor run model.onnx --input x=x.npy --trace trace.json";

/// Run an ONNX model on inputs from NumPy files
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The model's file
    #[arg(value_name = "MODEL.onnx")]
    model: PathBuf,
    #[command(flatten)]
    inputs: Inputs,
    /// Write the outputs to DIR/0.npy, DIR/1.npy and so on, in the model's order [default: print them]
    #[arg(long, short, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// The device, such as cpu, 0 or vulkan:1 [default: WGTENSOR_DEVICE, or the best]
    #[arg(long, short, value_name = "SEL")]
    device: Option<String>,
    #[command(flatten)]
    options: DeviceOptions,
    /// How many runs to time after the first [default: 5, or fewer if they take over a second]
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroUsize>,
    /// Run only the ops' WGSL definitions, and no tuned kernel
    #[arg(long)]
    no_tuned: bool,
    /// Fail where an op would run on the CPU in the GPU's place
    #[arg(long)]
    no_fallback: bool,
    /// Hold a GPU to WebGPU's default limits, with no optional feature
    #[arg(long)]
    portable: bool,
    /// Run once more, and write each op's time as Chrome trace JSON, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

struct Report {
    device: Device,
    load_time: Duration,
    first_time: Duration,
    /// The time of each run after the first.
    samples_ms: Vec<f64>,
    /// The launches and the fallbacks of the last run.
    launches: u64,
    fallbacks: u64,
    peak_bytes: u64,
    outputs: Vec<Output>,
}

struct Output {
    name: String,
    /// A copy on the CPU, so that keeping it does not raise the device's peak memory.
    tensor: Tensor,
    file: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, json: bool) -> Result {
    arguments.check_destinations(std::slice::from_ref(&arguments.model), 0)?;
    let device = arguments.open_device()?;
    let loaded = LoadedModel::new(&arguments.model, &arguments.inputs, &device, json)?;
    // The destinations are checked again, now that the input files and the number of outputs are known.
    let in_use = [std::slice::from_ref(&arguments.model), &loaded.input_files[..]].concat();
    let trace_file = arguments.check_destinations(&in_use, loaded.model.outputs().len())?;
    if let Some(folder) = &arguments.output_dir {
        fs::create_dir_all(folder).map_err(|error| Failure::of_file("make the folder", folder, error))?;
    }
    trace_file.iter().try_for_each(Destination::expect_writable)?;
    let (first_time, tensors) = run_first(&loaded)?;
    let outputs = collect_outputs(&loaded, tensors, arguments.output_dir.as_deref())?;
    let (samples_ms, before) = time_runs(&loaded, arguments.repeat)?;
    let Stats { launches, fallbacks, peak_bytes, .. } = device.stats();
    let (launches, fallbacks) = (launches - before.launches, fallbacks - before.fallbacks);
    let mut trace_table = None;
    if let Some(file) = trace_file {
        let (_, trace) = device.trace(|| loaded.run(Run::default()))?;
        file.write(&trace.to_chrome_json())?;
        trace_table = Some(trace);
    }
    let load_time = loaded.load_time;
    let report = Report { device, load_time, first_time, samples_ms, launches, fallbacks, peak_bytes, outputs };
    if json {
        return output::print_json(&report.to_json());
    }
    report.print()?;
    trace_table.map_or(Ok(()), |table| output::print(format_args!("\n{table}")))
}

impl Arguments {
    /// Fails if writing the trace or any of `outputs` output files would destroy a file, and returns the trace's
    /// destination.
    fn check_destinations(&self, inputs: &[PathBuf], outputs: usize) -> Result<Option<Destination>> {
        let mut in_use = inputs.to_vec();
        if let Some(folder) = &self.output_dir {
            if folder.exists() && !folder.is_dir() {
                let folder = folder.display();
                return Err(Failure::Misuse(format!("--output-dir {folder} is a file; give it a folder")));
            }
            for number in 0..outputs {
                in_use.push(Destination::new(&output_file(folder, number), FileKind::NPY, inputs)?.path);
            }
        }
        self.trace.as_deref().map(|path| Destination::new(path, FileKind::TRACE, &in_use)).transpose()
    }

    fn open_device(&self) -> Result<Device> {
        let fallback = if self.no_fallback { Fallback::Deny } else { Fallback::Allow };
        let options = self.options.builder().tuned(!self.no_tuned).portable(self.portable).fallback(fallback);
        open::one(&options, self.device.as_deref())
    }
}

fn output_file(folder: &Path, number: usize) -> PathBuf {
    folder.join(format!("{number}.npy"))
}

fn run_first(loaded: &LoadedModel) -> Result<(Duration, Vec<Tensor>)> {
    let bar = output::progress(0).with_message("first run");
    let show = |done: usize, total: usize| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    };
    let start = Instant::now();
    let tensors = loaded.run(if bar.is_hidden() { Run::default() } else { Run::default().progress(show) })?;
    Ok((start.elapsed(), tensors))
}

/// Copies the outputs to the CPU, and saves them if there is a `folder`. All are read before any is written, because an
/// index error from a GPU may surface only in a read.
fn collect_outputs(loaded: &LoadedModel, tensors: Vec<Tensor>, folder: Option<&Path>) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for (number, (info, tensor)) in loaded.model.outputs().iter().zip(tensors).enumerate() {
        let file = folder.map(|folder| output_file(folder, number));
        outputs.push(Output { name: info.name.clone(), tensor: tensor.to_device(&Device::cpu())?, file });
    }
    outputs.iter().try_for_each(Output::save)?;
    Ok(outputs)
}

/// Returns the time of each run, and the device's statistics from just before the last one.
fn time_runs(loaded: &LoadedModel, repeat: Option<NonZeroUsize>) -> Result<(Vec<f64>, Stats)> {
    let (device, runs) = (loaded.model.device(), repeat.map_or(DEFAULT_RUNS, NonZeroUsize::get));
    let bar = output::progress(runs).with_message("timing");
    let (mut times, began) = (Vec::new(), Instant::now());
    loop {
        let (before, start) = (device.stats(), Instant::now());
        loaded.run(Run::default())?;
        times.push(milliseconds(start.elapsed()));
        bar.inc(1);
        if times.len() == runs || repeat.is_none() && began.elapsed() > DEFAULT_TIME {
            return Ok((times, before));
        }
    }
}

impl Output {
    fn save(&self) -> Result {
        let Some(file) = &self.file else {
            return Ok(());
        };
        if self.tensor.dtype() != DType::BF16 {
            return Ok(wgtensor::io::save_npy(file, &self.tensor)?);
        }
        output::note(format_args!("NumPy has no BF16, so {} holds the same values as F32", file.display()));
        Ok(wgtensor::io::save_npy(file, &self.tensor.cast(DType::F32)?)?)
    }
}

impl Report {
    fn to_json(&self) -> Value {
        let output = |Output { name, tensor, file }: &Output| {
            let file = file.as_ref().map(|file| file.to_string_lossy());
            json!({ "name": name, "file": file, "dtype": tensor.dtype().to_string(), "shape": tensor.shape() })
        };
        json!({
            "device": self.device.info().selector,
            "reason": self.device.reason(),
            "load_ms": milliseconds(self.load_time),
            "first_ms": milliseconds(self.first_time),
            "median_ms": median(&self.samples_ms),
            "runs": self.samples_ms.len(),
            "launches": self.launches,
            "fallbacks": self.fallbacks,
            "peak_bytes": self.peak_bytes,
            "outputs": self.outputs.iter().map(output).collect::<Vec<_>>(),
        })
    }

    fn print(&self) -> Result {
        for Output { name, tensor, file } in &self.outputs {
            let heading = format!("{}: {} {:?}", escape_controls(name), tensor.dtype(), tensor.shape());
            match file {
                Some(file) => output::print(format_args!("{heading} in {}", file.display()))?,
                None => output::print(format_args!("{heading}\n{tensor}"))?,
            }
        }
        let time = |milliseconds: f64| format!("{milliseconds:.3} ms");
        let mut table = Table::new(["device", &self.device.to_string()]);
        table.push(["reason", self.device.reason()]);
        table.push(["load", &time(milliseconds(self.load_time))]);
        table.push(["first run", &time(milliseconds(self.first_time))]);
        table.push([format!("median of {}", self.samples_ms.len()), time(median(&self.samples_ms))]);
        table.push(["launches", &self.launches.to_string()]);
        table.push(["fallbacks", &self.fallbacks.to_string()]);
        table.push(["peak memory", &indicatif::BinaryBytes(self.peak_bytes).to_string()]);
        output::print(format_args!("\n{table}"))
    }
}
