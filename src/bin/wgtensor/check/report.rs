//! What `check` found, as tables, as JSON and as an exit code.

use std::fmt;

use serde_json::{Value, json};
use wgtensor::check::{Case, Finding, Status};
use wgtensor::{DeviceInfo, DeviceKind};

use crate::devices;
use crate::failure::{Failure, Result};
use crate::output::escape_controls;
use crate::table::Table;

pub struct Report {
    pub cases: Vec<Case>,
    pub devices: Vec<DeviceInfo>,
    /// GPUs that should have been checked but did not open, such as one that failed the self-test that opening runs.
    pub unopened: Vec<DeviceInfo>,
    /// Indexed by case, and then by device.
    pub findings: Vec<Vec<Finding>>,
}

impl Report {
    fn on(&self, device: usize) -> impl Iterator<Item = (&Case, &Finding)> {
        self.cases.iter().zip(self.findings.iter().map(move |findings| &findings[device]))
    }

    /// The error has a line for each case that failed, and each GPU that did not open.
    pub fn outcome(&self) -> Result {
        let mut lines = Vec::new();
        for (position, device) in self.devices.iter().enumerate() {
            lines.extend(self.on(position).filter_map(|(case, finding)| {
                Some(format!("\n  {} on {}: {}", case.name(), device.selector, finding.problem.as_ref()?))
            }));
        }
        let all = self.cases.len() * self.devices.len();
        let failed = (!lines.is_empty()).then(|| format!("{} of {all} checks failed:{}", lines.len(), lines.concat()));
        let unopened = self.unopened.iter().map(|info| format!("{info} did not open; `wgtensor doctor` tells more"));
        let problems: Vec<String> = failed.into_iter().chain(unopened).collect();
        if problems.is_empty() { Ok(()) } else { Err(Failure::Failed(problems.join("\n"))) }
    }

    pub fn to_json(&self) -> Value {
        let mut results = Vec::new();
        for (position, device) in self.devices.iter().enumerate() {
            results.extend(self.on(position).map(|(case, finding)| {
                json!({
                    "case": case.name(),
                    "op": case.op,
                    "device": device.selector,
                    "status": name_of(finding.status),
                    "error": finding.worst.map(|worst| worst.error),
                    "allowed": finding.worst.map(|worst| worst.allowed),
                    "problem": finding.problem,
                })
            }));
        }
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "passed": self.outcome().is_ok(),
            "devices": self.devices.iter().map(devices::to_json).collect::<Vec<_>>(),
            "unopened": self.unopened.iter().map(devices::to_json).collect::<Vec<_>>(),
            "results": results,
        })
    }

    fn table(&self, device: usize) -> Table {
        let mut table = Table::new(["CASE", "WORST ERROR", "ALLOWED", "RESULT"]).right_aligned([1, 2]);
        let number = |value: f64| if value == 0.0 { "0".into() } else { format!("{value:.1e}") };
        for (case, finding) in self.on(device) {
            let [error, allowed] = match finding.worst {
                Some(worst) => [worst.error, worst.allowed].map(number),
                None => ["-", "-"].map(String::from),
            };
            let result = match finding.problem {
                Some(_) => name_of(finding.status).to_uppercase(),
                None => name_of(finding.status).into(),
            };
            table.push([case.name(), error, allowed, result]);
        }
        table
    }

    fn summary(&self, device: usize) -> String {
        let count = |status| self.on(device).filter(|(_, finding)| finding.status == status).count();
        let info = &self.devices[device];
        let mut line = format!("{}: {} of {} passed", info.selector, count(Status::Passed), self.cases.len());
        let others = [
            (Status::Mismatch, "gave a wrong result"),
            (Status::Error, "ended in an error"),
            (Status::FellBack, "fell back to the CPU, which proves nothing about this device"),
            (Status::Unsupported, "need F64, which it lacks"),
        ];
        for (status, words) in others.into_iter().filter(|&(status, _)| count(status) > 0) {
            line += &format!("; {} {words}", count(status));
        }
        if info.kind == DeviceKind::Software {
            line += " (a software adapter, not a GPU)";
        }
        line
    }
}

fn name_of(status: Status) -> &'static str {
    match status {
        Status::Passed => "ok",
        Status::FellBack => "fallback",
        Status::Unsupported => "unsupported",
        Status::Mismatch => "mismatch",
        Status::Error => "error",
    }
}

/// The summaries come last, where a terminal leaves them in view.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, device) in self.devices.iter().enumerate() {
            writeln!(f, "{}\n{}\n", escape_controls(&format!("{device}, {}", device.driver)), self.table(position))?;
        }
        let summaries: Vec<String> = (0..self.devices.len()).map(|device| self.summary(device)).collect();
        f.write_str(&summaries.join("\n"))
    }
}
