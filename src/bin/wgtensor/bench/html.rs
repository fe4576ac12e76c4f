//! Renders the report as one self-contained HTML page with charts. The page has no script and loads nothing.

use wgtensor::{DeviceInfo, DeviceKind};

use super::report::{Measurement, Outcome, Report, Row};
use super::text::{change, figure, label, spread, time};
use crate::output::escape_controls;

const STYLE: &str = include_str!("page.css");
/// How many `.device-N` classes the style has.
const COLOURS: usize = 8;

pub fn page(report: &Report) -> String {
    let (version, date) = (env!("CARGO_PKG_VERSION"), &report.date);
    let devices: String = report.devices.iter().enumerate().map(legend_entry).collect();
    let charts: String = report.cases().map(chart).collect();
    let baseline = if report.has_baseline() { " A triangle marks the baseline." } else { "" };
    let precision = report.precision.remark().map(|remark| format!(" {remark}")).unwrap_or_default();
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>wgtensor bench, {date}</title>
<style>
{STYLE}</style>
</head>
<body>
<h1>wgtensor bench</h1>
<p class="quiet">Version {version}, {date}</p>
<ul>
{devices}</ul>
<p class="quiet">Longer is faster. A bar is the median speed of a verified result, and its line spans the middle half of the
samples.{baseline} Each chart has its own scale.{precision}</p>
<main>
{charts}</main>
</body>
</html>
"#
    )
}

fn legend_entry((position, device): (usize, &DeviceInfo)) -> String {
    let kind = match device.kind {
        DeviceKind::Cpu => "the CPU".into(),
        DeviceKind::Software => "a software adapter, not a GPU".into(),
        kind => format!("{kind} GPU"),
    };
    let [selector, name, driver] = [&device.selector, &device.name, &device.driver].map(|text| escape(text));
    let colour = position % COLOURS;
    format!(
        "<li class=\"device-{colour}\"><b>{selector}</b> {name} <span class=\"quiet\">{kind}; {driver}</span></li>\n"
    )
}

fn chart(rows: &[Row]) -> String {
    let marked = |row: &Row| [row.measurement().map(|it| it.quantile_ms(0.25)), row.slowdown().and(row.baseline_ms)];
    let shortest_ms = rows.iter().flat_map(marked).flatten().fold(f64::INFINITY, f64::min);
    let entries = rows.iter().enumerate().map(|(position, row)| {
        let (headline, detail) = match &row.outcome {
            Outcome::Timed(measurement) => (
                time(measurement.median_ms()),
                format!("{}{}", bar(measurement, row.baseline_ms, shortest_ms), figures(row, measurement)),
            ),
            Outcome::LeftOut(reason) => ("left out".into(), format!("<p class=\"quiet\">{}</p>", escape(reason))),
            Outcome::Failed(problem) => ("failed".into(), format!("<p class=\"alarm\">{}</p>", escape(problem))),
        };
        let (colour, device) = (position % COLOURS, escape(&label(&row.device)));
        format!("<div class=\"device-{colour}\"><h3>{device} <b>{headline}</b></h3>{detail}</div>\n")
    });
    format!("<section>\n<h2>{}</h2>\n{}</section>\n", escape(&rows[0].case), entries.collect::<String>())
}

/// Draws one result as a bar, whose length is its speed relative to `shortest_ms`. Positions are percentages, so the
/// bar stretches with the window while the text keeps its size.
fn bar(measurement: &Measurement, baseline_ms: Option<f64>, shortest_ms: f64) -> String {
    let at = |milliseconds: f64| format!("{:.2}%", (98.0 * shortest_ms / milliseconds).max(0.5));
    let [fast, median, slow] = [0.25, 0.5, 0.75].map(|share| at(measurement.quantile_ms(share)));
    let triangle = |before| format!(r#"<svg x="{}"><path d="M0 10l-5 8h10z"/></svg>"#, at(before));
    format!(
        r#"<svg aria-hidden="true"><rect width="{median}" height="14" rx="2"/><line x1="{slow}" x2="{fast}" y1="7" y2="7"/>{}</svg>"#,
        baseline_ms.map(triangle).unwrap_or_default()
    )
}

fn figures(row: &Row, measurement: &Measurement) -> String {
    let parts = [
        measurement.gflops().map(|rate| format!("{} GFLOP/s", figure(rate))),
        measurement.gb_per_s().map(|rate| format!("{} GB/s", figure(rate))),
        measurement.spread().map(spread),
        change(row),
    ];
    let parts: Vec<String> = parts.into_iter().flatten().map(|part| format!("<span>{part}</span>")).collect();
    let fallbacks = match measurement.fallbacks {
        0 => String::new(),
        count => format!("<p class=\"alarm\">ops that fell back to the CPU in each run: {count}</p>"),
    };
    format!("<p class=\"quiet figures\">{}</p>{fallbacks}", parts.join(" "))
}

/// Escapes text for HTML. Names come from drivers and files, so they may contain anything.
fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.into_iter().fold(escape_controls(text), |text, (letter, entity)| text.replace(letter, entity))
}
