//! `wgtensor bench`: times ops, or a model, on several devices side by side.

mod baseline;
mod html;
mod interleave;
mod model;
mod ops;
mod report;
mod text;
mod workload;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use wgtensor::Device;

use self::baseline::Baseline;
use self::interleave::BenchDevice;
use self::report::{Report, Row};
use crate::destination::{Destination, FileKind};
use crate::failure::{Failure, Result};
use crate::filter::Filter;
use crate::inputs::Inputs;
use crate::model::LoadedModel;
use crate::options::DeviceOptions;
use crate::samples::seconds;
use crate::{open, output};

const EXAMPLES: &str = "\
A time is that of finished work, without compilation. Each result is verified, and a wrong one fails the run.
A model is held to its first run on the CPU, so on the CPU that shows only that it repeats.

Examples:
  wgtensor bench                                       every case on every device
  wgtensor bench -d gpu -d cpu -f matmul --html m.html
  wgtensor bench -d cuda -f conv -f attention --tf32
  wgtensor bench model.onnx --input pixels=cat.npy
  wgtensor bench --json > old.json                     and later:
  wgtensor bench --baseline old.json --fail-slower 20";

/// Time common ops, or an ONNX model, on each device
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The model to time, in place of the built-in cases
    #[arg(value_name = "MODEL.onnx")]
    model: Option<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
    /// How far a model's output may be from the CPU's, as a share of its largest value [default: 1e-3; halves: 1e-2]
    #[arg(long, value_name = "SHARE", requires = "model", value_parser = non_negative)]
    tolerance: Option<f64>,
    #[command(flatten)]
    devices: open::Devices,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    options: DeviceOptions,
    /// The most time to spend on a case's samples on one device; a case that cannot fit is left out there
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    budget: Duration,
    /// Also write the report as one self-contained page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Compare with what an earlier `bench --json` printed
    #[arg(long, value_name = "OLD.json")]
    baseline: Option<PathBuf>,
    /// Fail if a median is more than this much above the baseline's
    #[arg(long, value_name = "PERCENT", requires = "baseline", value_parser = percent)]
    fail_slower: Option<f64>,
}

pub fn run(arguments: &Arguments, json: bool) -> Result {
    // Check the paths and read the baseline first, so that a mistake does not surface after a long run.
    let in_use: Vec<PathBuf> = arguments.model.iter().chain(&arguments.baseline).cloned().collect();
    let page = arguments.html.as_deref().map(|path| Destination::new(path, FileKind::HTML, &in_use)).transpose()?;
    page.iter().try_for_each(Destination::expect_writable)?;
    let baseline = arguments.baseline.as_deref().map(Baseline::read).transpose()?;
    let precision = arguments.options.precision();
    let gate = baseline.as_ref().filter(|_| arguments.fail_slower.is_some());
    if let Some(difference) = gate.and_then(|baseline| baseline.other_precision(precision)) {
        return Err(Failure::Misuse(format!(
            "--fail-slower needs equal precision, but {difference}; use the same flags"
        )));
    }
    let cases = match &arguments.model {
        Some(file) => {
            let on_cpu = LoadedModel::new(file, &arguments.inputs, &Device::builder().open("cpu")?, json)?;
            vec![model::case(file, on_cpu, arguments.tolerance, precision)]
        }
        None if arguments.inputs.is_empty() => ops::cases(precision),
        None => return Err(Failure::Misuse("--input needs a model, as in `wgtensor bench MODEL.onnx -i ...`".into())),
    };
    let cases = arguments.filter.apply(cases, |case| case.name.clone())?;
    let mut targets: Vec<BenchDevice> =
        arguments.devices.open(&arguments.options.builder())?.into_iter().map(BenchDevice::new).collect();

    let mut report = Report {
        date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        devices: targets.iter().map(|target| target.device.info().clone()).collect(),
        precision,
        rows: Vec::new(),
    };
    let progress = output::progress(cases.len());
    for case in cases {
        progress.set_message(output::escape_controls(&case.name));
        let name = case.name.clone();
        let outcomes = interleave::run(case, &mut targets, arguments.budget)?;
        report.rows.extend(report.devices.iter().zip(outcomes).map(|(device, outcome)| Row {
            baseline_ms: baseline.as_ref().and_then(|baseline| baseline.median_ms(&name, device)),
            case: name.clone(),
            device: device.clone(),
            outcome,
        }));
        progress.inc(1);
    }
    drop(progress);

    if json {
        output::print_json(&report.to_json())?;
    }
    match (json, &baseline) {
        (false, _) => output::print(text::whole(&report))?,
        (true, Some(_)) => output::note(text::table(&report)),
        (true, None) => {}
    }
    text::remarks(&report).chain(baseline.iter().flat_map(|it| it.remarks(&report))).for_each(output::note);
    if let Some(page) = page {
        page.write(&html::page(&report))?;
    }
    report.to_result(arguments.fail_slower)?;
    match gate.filter(|_| arguments.devices.are_all()).and_then(|baseline| baseline.absent(&report).next()) {
        Some(gone) => Err(Failure::Failed(format!(
            "the baseline's {gone:?} is gone: see `wgtensor doctor`, or name the others with --device"
        ))),
        None => Ok(()),
    }
}

fn non_negative(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or_else(|| "give a number from 0 up, such as 10 or 0.5".into())
}

fn percent(text: &str) -> Result<f64, String> {
    non_negative(text.trim().trim_end_matches('%'))
}
