//! Renders the report as text, and formats the numbers that the HTML page shares.

use wgtensor::{DeviceInfo, DeviceKind};

use super::report::{Outcome, Report, Row};
use crate::output::escape_controls;
use crate::table::Table;

/// The full text report: a line for each device, and then the table.
pub fn whole(report: &Report) -> String {
    let devices = report.devices.iter().map(|device| escape_controls(&format!("{device}, {}", device.driver)) + "\n");
    let precision = report.precision.remark().map(|remark| remark + "\n");
    format!("{}\n{}", devices.chain(precision).collect::<String>(), table(report))
}

pub fn table(report: &Report) -> Table {
    let mut headings = vec!["CASE", "DEVICE", "MEDIAN", "SPREAD", "GFLOP/S", "GB/S", "FALLBACKS"];
    headings.extend(report.has_baseline().then_some("BASELINE"));
    let mut table = Table::new(headings).right_aligned(2..7);
    let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
    for (position, row) in report.cases().flat_map(|rows| rows.iter().enumerate()) {
        let mut cells = vec![if position == 0 { row.case.clone() } else { String::new() }, label(&row.device)];
        match &row.outcome {
            Outcome::LeftOut(_) => cells.push("left out".into()),
            Outcome::Failed(_) => cells.push("FAILED".into()),
            Outcome::Timed(measurement) => cells.extend([
                time(measurement.median_ms()),
                or_dash(measurement.spread().map(spread)),
                or_dash(measurement.gflops().map(figure)),
                or_dash(measurement.gb_per_s().map(figure)),
                measurement.fallbacks.to_string(),
            ]),
        }
        cells.extend(change(row));
        table.push(cells);
    }
    table
}

/// Caveats that a reader needs before quoting a figure. They go to stderr, so they are shown with `--json` too.
pub fn remarks(report: &Report) -> impl Iterator<Item = String> {
    let software = report.devices.iter().filter(|device| device.kind == DeviceKind::Software);
    let software =
        software.map(|device| format!("{} is a software adapter: its figures are no GPU's", device.selector));
    software.chain(report.rows.iter().filter_map(|row| {
        let remark = match &row.outcome {
            Outcome::LeftOut(reason) => format!("left out, as {reason}; a larger --budget takes it in"),
            Outcome::Timed(measurement) if measurement.fallbacks > 0 => {
                "some ops fell back to the CPU, so the time is not this device's alone".into()
            }
            _ => return None,
        };
        Some(format!("{} on {}: {remark}", escape_controls(&row.case), row.device.selector))
    }))
}

pub fn label(device: &DeviceInfo) -> String {
    let kind = if device.kind == DeviceKind::Software { " (software)" } else { "" };
    format!("{}{kind}", device.selector)
}

/// Describes the change from the baseline, as in `was 1.50 ms (time +12%)`.
pub fn change(row: &Row) -> Option<String> {
    let (slowdown, before) = (row.slowdown()?, time(row.baseline_ms?));
    Some(format!("was {before} (time {slowdown:+.0}%)"))
}

pub fn time(milliseconds: f64) -> String {
    match milliseconds {
        ..1.0 => format!("{} µs", figure(milliseconds * 1e3)),
        1.0..1e3 => format!("{} ms", figure(milliseconds)),
        _ => format!("{} s", figure(milliseconds / 1e3)),
    }
}

pub fn spread(percent: f64) -> String {
    format!("±{percent:.1}%")
}

/// Formats a value to three significant digits, or with its whole integer part if that is longer.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - (value * 1.0005).log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}
