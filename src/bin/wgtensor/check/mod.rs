//! `wgtensor check`: runs the cases of the library's `check` module on each device, on several threads, and reports them.

mod report;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use wgtensor::check::{self as suite, Case, Expected, Finding};
use wgtensor::{DeviceBuilder, DeviceInfo};

use self::report::Report;
use crate::failure::Result;
use crate::filter::Filter;
use crate::options::DeviceOptions;
use crate::{open, output};

/// Most of the time goes to compiling shaders, which drivers do on the calling thread, so cases run in parallel.
/// The limit was chosen by reasoning, and not measured.
const MAX_THREADS: usize = 8;

const EXAMPLES: &str = "\
Each result is held to the op's documented tolerance. The exit code is 1 if one is wrong, an op fails or a GPU
does not open.

Examples:
  wgtensor check                      every device
  wgtensor check --device gpu         the first GPU, and an error if there is none
  wgtensor check -d 0 -f matmul       one op
  wgtensor check --json > check.json  to attach to a bug report";

/// Run every op on each device, and compare the results with the CPU's
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    devices: open::Devices,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    options: DeviceOptions,
    /// Run only the ops' WGSL definitions, which tells a fault in a tuned kernel from one in a shader
    #[arg(long)]
    no_tuned: bool,
    /// Hold a GPU to WebGPU's default limits, with no optional feature
    #[arg(long)]
    portable: bool,
    /// For this crate's tests: give the CPU arithmetic as loose as WGSL allows
    #[arg(long, hide = true)]
    loose: bool,
}

pub fn run(arguments: &Arguments, json: bool) -> Result {
    let cases = arguments.filter.apply(suite::cases(), Case::name)?;
    let precision = arguments.options.precision();
    let cases = Vec::from_iter(cases.into_iter().map(|case| case.with_input_error(precision.input_error())));
    precision.remark().into_iter().for_each(output::note);
    let options = arguments
        .options
        .builder()
        .tuned(!arguments.no_tuned)
        .portable(arguments.portable)
        .loose_for_tests(arguments.loose);
    let devices = arguments.devices.open(&options)?;
    let devices: Vec<DeviceInfo> = devices.iter().map(|device| device.info().clone()).collect();
    let mut unopened = if arguments.devices.are_all() { wgtensor::devices() } else { Vec::new() };
    unopened.retain(|info| info.index.is_some() && devices.iter().all(|opened| opened.id != info.id));
    let report = Report { findings: judge_all(&cases, &devices, &options)?, cases, devices, unopened };
    if json {
        output::print_json(&report.to_json())?;
    } else {
        output::print(&report)?;
    }
    report.outcome()
}

/// Runs every case on every device. The result is indexed by case, and then by device.
fn judge_all(cases: &[Case], devices: &[DeviceInfo], options: &DeviceBuilder) -> Result<Vec<Vec<Finding>>> {
    let reference = suite::reference_device()?;
    let (next, progress) = (AtomicUsize::new(0), output::progress(cases.len()));
    let work = || -> Result<Vec<(usize, Vec<Finding>)>> {
        // Each thread opens its own handles, so that the fallbacks in their stats come from its cases alone.
        let own = devices.iter().map(|info| open::one(options, Some(&info.id)));
        let own = own.collect::<Result<Vec<_>>>()?;
        let mut done = Vec::new();
        loop {
            let position = next.fetch_add(1, Ordering::Relaxed);
            let Some(case) = cases.get(position) else {
                return Ok(done);
            };
            progress.set_message(case.name());
            let findings = match Expected::of(case, &reference) {
                Ok(expected) => own.iter().map(|device| expected.judge(device)).collect(),
                Err(fault) => vec![Finding::of_error(format_args!("the CPU gave no reference: {fault}")); own.len()],
            };
            done.push((position, findings));
            progress.inc(1);
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(cases.len());
    let shares = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        let ended = workers.into_iter().map(|worker| worker.join());
        ended.map(|share| share.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect::<Result<Vec<_>>>()
    })?;
    let mut done = shares.concat();
    done.sort_by_key(|&(position, _)| position);
    Ok(done.into_iter().map(|(_, findings)| findings).collect())
}
