//! What `bench` measured, as data, as JSON and as an exit code.

use serde_json::{Value, json};
use wgtensor::DeviceInfo;

use crate::devices;
use crate::failure::{Failure, Result};
use crate::options::Precision;
use crate::samples::{median, quantile};

pub struct Report {
    /// When the run started, in RFC 3339 form.
    pub date: String,
    pub devices: Vec<DeviceInfo>,
    pub precision: Precision,
    /// One row for each case and device, grouped by case.
    pub rows: Vec<Row>,
}

pub struct Row {
    pub case: String,
    pub device: DeviceInfo,
    pub outcome: Outcome,
    pub baseline_ms: Option<f64>,
}

pub enum Outcome {
    Timed(Measurement),
    /// The device is too slow for the budget.
    LeftOut(String),
    Failed(String),
}

/// The times of a result that was verified.
pub struct Measurement {
    /// The samples, in the order in which they were taken. There is at least one.
    pub samples_ms: Vec<f64>,
    /// `fallbacks`, `flops` and `bytes` are each counted for a single run.
    pub fallbacks: u64,
    pub flops: Option<f64>,
    pub bytes: Option<f64>,
}

impl Measurement {
    pub fn quantile_ms(&self, share: f64) -> f64 {
        quantile(&self.samples_ms, share)
    }

    pub fn median_ms(&self) -> f64 {
        median(&self.samples_ms)
    }

    /// Half the distance between the quartiles, in percent of the median.
    pub fn spread(&self) -> Option<f64> {
        (self.samples_ms.len() > 1).then(|| 50.0 * (self.quantile_ms(0.75) - self.quantile_ms(0.25)) / self.median_ms())
    }

    pub fn gflops(&self) -> Option<f64> {
        Some(self.flops? / self.median_ms() / 1e6)
    }

    pub fn gb_per_s(&self) -> Option<f64> {
        Some(self.bytes? / self.median_ms() / 1e6)
    }
}

impl Row {
    pub fn measurement(&self) -> Option<&Measurement> {
        match &self.outcome {
            Outcome::Timed(measurement) => Some(measurement),
            _ => None,
        }
    }

    /// By how many percent the median is above the baseline's.
    pub fn slowdown(&self) -> Option<f64> {
        Some(100.0 * (self.measurement()?.median_ms() / self.baseline_ms? - 1.0))
    }

    fn problem(&self, fail_slower: Option<f64>) -> Option<String> {
        match &self.outcome {
            Outcome::Failed(problem) => Some(problem.clone()),
            Outcome::LeftOut(reason) => {
                fail_slower.and(self.baseline_ms).map(|_| format!("the baseline has a time, and now {reason}"))
            }
            Outcome::Timed(_) => {
                let (slowdown, limit) = (self.slowdown()?, fail_slower?);
                (slowdown > limit).then(|| format!("{slowdown:.1}% slower than the baseline, and {limit}% is allowed"))
            }
        }
    }

    fn to_json(&self) -> Option<Value> {
        let measurement = self.measurement()?;
        Some(json!({
            "case": self.case,
            "device": self.device.selector,
            "median_ms": measurement.median_ms(),
            "samples_ms": measurement.samples_ms,
            "gflops": measurement.gflops(),
            "gb_per_s": measurement.gb_per_s(),
            "fallbacks": measurement.fallbacks,
        }))
    }
}

impl Report {
    /// Whether any result has a baseline time to compare with.
    pub fn has_baseline(&self) -> bool {
        self.rows.iter().any(|row| row.baseline_ms.is_some())
    }

    /// The rows of each case.
    pub fn cases(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunks(self.devices.len())
    }

    /// Every later release must accept this JSON as a baseline, so keys may be added but not changed.
    pub fn to_json(&self) -> Value {
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "date": self.date,
            "precision": self.precision.to_string(),
            "devices": self.devices.iter().map(devices::to_json).collect::<Vec<_>>(),
            "results": self.rows.iter().filter_map(Row::to_json).collect::<Vec<_>>(),
        })
    }

    /// Fails if a measurement failed, if nothing was timed, or if `--fail-slower` was exceeded or had nothing to
    /// compare.
    pub fn to_result(&self, fail_slower: Option<f64>) -> Result {
        let line =
            |row: &Row| Some(format!("\n  {} on {}: {}", row.case, row.device.selector, row.problem(fail_slower)?));
        let lines: Vec<String> = self.rows.iter().filter_map(line).collect();
        let message = if !lines.is_empty() {
            format!("{} of {} measurements failed:{}", lines.len(), self.rows.len(), lines.concat())
        } else if self.rows.iter().all(|row| row.measurement().is_none()) {
            "nothing was timed; give a larger --budget".into()
        } else if fail_slower.is_some() && !self.has_baseline() {
            "--fail-slower has nothing to compare: the baseline has none of these cases on these devices".into()
        } else {
            return Ok(());
        };
        Err(Failure::Failed(message))
    }
}
