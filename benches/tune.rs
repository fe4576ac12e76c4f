//! Times every candidate for each column of the tuning table, and prints the row that a wgpu device should have.
//!
//! `cargo bench --bench tune -- [SELECTOR] [COLUMN...] [--seconds=N]`. Each candidate runs in a child process that gets
//! its row from `WGTENSOR_TUNING`, so a candidate that crashes the driver does not end the sweep. Every result is checked
//! against the CPU's. With `--seconds`, the sweep ends within that time and lists the candidates that it left out.

use std::error::Error;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use wgtensor::testing::check_close;
use wgtensor::tuning::{self, Class, ShapeClass};
use wgtensor::{Api, Attention, Conv, DType, Device, DeviceKind, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The variable that tells a child process which column's cases to time.
const COLUMN_VARIABLE: &str = "TUNE_BENCH_COLUMN";
/// What a child prints in place of its times when the adapter lacks a feature that the candidate needs.
const UNSUPPORTED: &str = "unsupported";
/// A candidate that takes longer than this counts as hung. The first is for a GPU, the second for a software adapter.
const TIMEOUTS: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(300)];
/// A software adapter runs only this many of a column's cases, since the later ones would take it minutes.
const SOFTWARE_CASES: usize = 2;

#[derive(Clone, Copy, Debug)]
enum Case {
    /// Matrices, rows, inner size and columns.
    Matmul([usize; 4]),
    /// Rows, inner size and outputs, and the weight's dtype.
    Linear([usize; 3], DType),
    /// A 3 x 3 convolution with this many channels in and out, on a square of this side.
    Conv(usize, usize),
    /// One query in each head: heads, key heads, keys and head size.
    Decode([usize; 4], DType),
    Softmax([usize; 2]),
    RowSums([usize; 2]),
    LayerNorm([usize; 2]),
    /// `gelu(x + bias) + x`.
    Chain([usize; 2]),
    /// A product with F16 weights that are all subnormal, which a driver might read as zeros.
    Subnormals,
}

/// The cases that decide a column, cheapest first.
#[rustfmt::skip]
fn cases(column: &str) -> Vec<Case> {
    use Case::*;
    use DType::{F16, F32};
    match column {
        "large" => vec![Matmul([1, 1024, 256, 1024]), Linear([1025, 255, 1031], F32), Matmul([1, 2048, 2048, 2048]), Linear([512, 4096, 4096], F32), Conv(256, 64)],
        "medium" => vec![Linear([128, 384, 1536], F32), Conv(64, 56), Matmul([1, 512, 512, 512]), Matmul([12, 128, 64, 128]), Linear([77, 769, 771], F32)],
        "small" => vec![Matmul([1, 64, 64, 64]), Linear([10, 301, 200], F32), Conv(16, 14)],
        "skinny" => vec![Linear([16, 1024, 2048], F32), Matmul([1, 2047, 257, 10]), Linear([8, 4096, 4096], F32), Matmul([1, 32, 4096, 4096])],
        "batched" => vec![Matmul([4096, 8, 8, 8]), Matmul([384, 32, 64, 32]), Matmul([2048, 17, 33, 15])],
        "gemv" => vec![Linear([1, 2048, 2048], F32), Matmul([1, 1, 2048, 2048]), Linear([1, 576, 49_152], F32), Linear([4, 4096, 4096], F32), Matmul([1, 4095, 4097, 1])],
        "decode" => vec![Decode([9, 3, 257, 64], F32), Decode([8, 2, 2048, 128], F32), Decode([32, 8, 16_384, 128], F16)],
        "f16" => vec![Subnormals, Linear([1, 2048, 4096], F16), Linear([512, 2048, 2048], F16), Decode([32, 8, 4096, 128], F16)],
        "groups" | "part" => vec![Matmul([1, 64, 4096, 64]), Matmul([1, 1, 4096, 1024]), Linear([128, 1536, 384], F32), Matmul([1, 1024, 1024, 1024]), Conv(512, 7), Decode([8, 8, 8192, 64], F32)],
        "rows" => vec![Softmax([1024, 1024]), RowSums([1024, 1024]), LayerNorm([4096, 768]), Softmax([65_536, 128]), Chain([4096, 1024])],
        _ => vec![Softmax([1024, 1024]), RowSums([1024, 1024]), Linear([1, 4096, 4096], F32), Softmax([16, 4096])],
    }
}

impl Case {
    fn inputs(self, device: &Device) -> wgtensor::Result<Vec<Tensor>> {
        let random = |shape: &[usize], seed, dtype| Tensor::randn(shape, seed, device)?.cast(dtype)?.eval();
        let f32 = DType::F32;
        Ok(match self {
            Self::Matmul([batch, m, k, n]) => vec![random(&[batch, m, k], 1, f32)?, random(&[batch, k, n], 2, f32)?],
            Self::Linear([m, k, n], dtype) => vec![random(&[m, k], 1, f32)?, random(&[n, k], 2, dtype)?],
            Self::Conv(c, side) => vec![random(&[1, c, side, side], 1, f32)?, random(&[c, c, 3, 3], 2, f32)?],
            Self::Decode([heads, key_heads, keys, size], dtype) => {
                let cache = |seed| random(&[1, key_heads, keys, size], seed, dtype);
                vec![random(&[1, heads, 1, size], 1, dtype)?, cache(2)?, cache(3)?]
            }
            Self::Softmax(shape) | Self::RowSums(shape) => vec![random(&shape, 1, f32)?],
            Self::LayerNorm(shape) | Self::Chain(shape) => vec![random(&shape, 1, f32)?, random(&shape[1..], 2, f32)?],
            Self::Subnormals => {
                vec![random(&[1, 1024], 1, f32)?, random(&[1024, 1024], 2, f32)?.mul(5e-6)?.cast(DType::F16)?.eval()?]
            }
        })
    }

    fn run(self, x: &[Tensor]) -> wgtensor::Result<Tensor> {
        match self {
            Self::Matmul(_) => x[0].matmul(&x[1]),
            Self::Linear(..) | Self::Subnormals => x[0].linear(&x[1], None),
            Self::Conv(..) => x[0].conv2d(&x[1], None, Conv::default().padding(1)),
            Self::Decode(..) => x[0].attention(&x[1], &x[2], Attention::default()),
            Self::Softmax(_) => x[0].softmax(-1),
            Self::RowSums(_) => x[0].sum(-1),
            Self::Chain(_) => x[0].add(&x[1])?.gelu()?.add(&x[0])?.eval(),
            Self::LayerNorm(_) => x[0].layer_norm(&x[1], Some(&x[1]), 1e-5),
        }
    }

    /// The column that picks its kernel, if it is a product.
    fn column(self) -> Option<&'static str> {
        let class = match self {
            Self::Matmul([batch, m, k, n]) => ShapeClass::of(batch, [m, k, n]),
            Self::Linear(sizes, _) => ShapeClass::of(1, sizes),
            Self::Conv(channels, side) => ShapeClass::of(1, [channels, 9 * channels, side * side]),
            _ => return None,
        };
        Some(ShapeClass::NAMES[class as usize])
    }

    /// Checks the result, and returns the milliseconds for one run. On a GPU, eight runs are queued together to
    /// amortise the wait for the device.
    fn time(self, device: &Device) -> wgtensor::Result<f64> {
        let inputs = self.inputs(device)?;
        let on_cpu: wgtensor::Result<Vec<Tensor>> = inputs.iter().map(|x| x.to_device(&Device::cpu())).collect();
        let expected = self.run(&on_cpu?)?;
        let largest = f64::from(expected.cast(DType::F32)?.abs()?.max(..)?.to_scalar::<f32>()?);
        let rounding = if expected.dtype() == DType::F16 { 2e-3 } else { 0.0 };
        check_close(&self.run(&inputs)?, &expected, rounding, 2e-5 * largest)?;
        let runs = if device.info().kind == DeviceKind::Software { 1 } else { 8 };
        let timing = device.bench(|| (1..runs).try_fold(self.run(&inputs)?, |_, _| self.run(&inputs)))?;
        Ok(timing.median.as_secs_f64() * 1e3 / f64::from(runs))
    }
}

fn main() -> Result<()> {
    // Every class of wgpu adapter has the same columns.
    let columns = Class::Discrete.columns();
    let arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let (named, selectors): (Vec<String>, Vec<String>) =
        arguments.partition(|argument| columns.iter().any(|column| column.0 == argument));
    let mut adapters = wgtensor::devices().into_iter().filter(|info| ![Api::Cpu, Api::Cuda].contains(&info.api));
    let selector = selectors.first().cloned().or_else(|| adapters.next().map(|info| info.selector));
    let selector = selector.ok_or("name a device that wgpu drives, such as vulkan:0")?;
    let opened = Device::open(&selector);
    let cases_on = |device: &Device, column: &str| {
        let most = if device.info().kind == DeviceKind::Software { SOFTWARE_CASES } else { usize::MAX };
        Vec::from_iter(cases(column).into_iter().take(most))
    };
    if let Ok(column) = std::env::var(COLUMN_VARIABLE) {
        match opened {
            Err(error) if error.to_string().contains(tuning::VARIABLE) => println!("{UNSUPPORTED}"),
            other => {
                let device = other?;
                cases_on(&device, &column).iter().try_for_each(|case| case.time(&device).map(|ms| println!("{ms}")))?;
            }
        }
        return Ok(());
    }
    let device = opened?;
    if [Api::Cpu, Api::Cuda].contains(&device.info().api) {
        return Err(format!("{device} does not use the table; name a device that wgpu drives, such as vulkan:0").into());
    }
    println!("{device}, {}; milliseconds, and their geometric mean", device.info().kind);
    let seconds = std::env::args().find_map(|argument| Some(argument.strip_prefix("--seconds=")?.parse()));
    let deadline = seconds.transpose()?.map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let columns = Vec::from_iter(columns.iter().filter(|it| named.is_empty() || named.iter().any(|name| name == it.0)));
    let total: usize = columns.iter().map(|column| column.1.len()).sum();
    let timeout = TIMEOUTS[usize::from(device.info().kind == DeviceKind::Software)];
    let mut sweep =
        Sweep { selector, deadline, timeout, untried: total, row: Vec::new(), failures: 0, left_out: Vec::new() };
    for (column, values) in columns {
        let cases = cases_on(&device, column);
        if let Some(case) =
            cases.iter().find(|case| ShapeClass::NAMES.contains(column) && case.column() != Some(column))
        {
            return Err(format!("{case:?} is not picked by the column {column}").into());
        }
        println!("\n{column}: {cases:?}");
        sweep.settle(column, values);
    }
    let Sweep { row, failures, left_out, .. } = sweep;
    println!(
        "\nThe fastest cells, for {} or the {} row in src/op/tuning.rs:\n{}",
        tuning::VARIABLE,
        device.info().kind,
        row.join(",")
    );
    if !left_out.is_empty() {
        println!("\nLeft out for time: {}", left_out.join(", "));
    }
    let summary = format!("of {total} candidates, {failures} failed and {} were left out for time", left_out.len());
    if failures > 0 || left_out.len() == total {
        return Err(summary.into());
    }
    println!("\n{summary}");
    Ok(())
}

/// The search for one device's row, a column at a time.
struct Sweep {
    selector: String,
    deadline: Option<Instant>,
    timeout: Duration,
    /// The number of candidates in the columns that are still to be timed.
    untried: usize,
    /// The cells chosen so far. Later columns are timed with these in place.
    row: Vec<String>,
    failures: usize,
    left_out: Vec<String>,
}

/// What became of one run of a candidate.
enum Outcome {
    Times(Vec<f64>),
    Unsupported,
    OutOfTime,
}

impl Sweep {
    /// Prints the times of each value of a column, and adds the fastest to the row if none was left out.
    fn settle(&mut self, column: &str, values: &[String]) {
        let (start, left_out_before) = (Instant::now(), self.left_out.len());
        let mut timed: Vec<(&str, Vec<f64>)> = values.iter().map(|value| (value.as_str(), Vec::new())).collect();
        timed.retain_mut(|(value, best)| self.improve(column, value, best));
        // A second round reduces noise. It is run only if that leaves time for a first round of every later candidate.
        let needed = start.elapsed() / values.len() as u32 * self.untried as u32;
        self.untried -= values.len();
        if self.deadline.is_none_or(|deadline| Instant::now() + 2 * needed < deadline) {
            timed.retain_mut(|(value, best)| self.improve(column, value, best));
        }
        let mean = |times: &[f64]| (times.iter().map(|time| time.ln()).sum::<f64>() / times.len() as f64).exp();
        for (value, times) in &timed {
            let cells = String::from_iter(times.iter().map(|ms| format!("{ms:10.3}")));
            println!("  {value:<16}{cells}  |{:10.3}", mean(times));
        }
        let fastest = timed.iter().min_by(|a, b| mean(&a.1).total_cmp(&mean(&b.1)));
        if let Some((value, _)) = fastest.filter(|_| self.left_out.len() == left_out_before) {
            self.row.push(format!("{column}={value}"));
        }
    }

    /// Runs a candidate, and keeps each case's best time. Returns `false` if the candidate is out of the sweep.
    fn improve(&mut self, column: &str, value: &str, best: &mut Vec<f64>) -> bool {
        match self.run(column, value) {
            Ok(Outcome::Times(times)) => {
                best.resize(times.len(), f64::INFINITY);
                best.iter_mut().zip(times).for_each(|(best, time)| *best = best.min(time));
                return true;
            }
            Ok(Outcome::OutOfTime) if !best.is_empty() => return true,
            Ok(Outcome::OutOfTime) => self.left_out.push(format!("{column}={value}")),
            Ok(Outcome::Unsupported) => println!("  {value:<16}needs what this adapter lacks"),
            Err(error) => {
                println!("  {value:<16}FAILED: {error}");
                self.failures += 1;
            }
        }
        false
    }

    /// Times a column's cases in a child whose row has the settled cells and this value.
    fn run(&self, column: &str, value: &str) -> Result<Outcome> {
        let (start, is_late) = (Instant::now(), || self.deadline.is_some_and(|deadline| Instant::now() >= deadline));
        if is_late() {
            return Ok(Outcome::OutOfTime);
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(&self.selector).env(COLUMN_VARIABLE, column);
        command.env(tuning::VARIABLE, format!("{},{column}={value}", self.row.join(",")));
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        while child.try_wait()?.is_none() {
            if is_late() || start.elapsed() > self.timeout {
                child.kill()?;
                return if is_late() { Ok(Outcome::OutOfTime) } else { Err("it hung".into()) };
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let output = child.wait_with_output()?;
        if !output.status.success() {
            return Err(format!("{}, after the message above", output.status).into());
        }
        let printed = String::from_utf8(output.stdout)?;
        if printed.trim() == UNSUPPORTED {
            return Ok(Outcome::Unsupported);
        }
        Ok(Outcome::Times(printed.lines().map(str::parse).collect::<std::result::Result<_, _>>()?))
    }
}
