//! Reads the output of an earlier `bench --json` as a baseline. Only the keys that are needed are read, so a file from
//! any release works.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::Value;
use wgtensor::DeviceInfo;

use super::report::Report;
use crate::failure::{Failure, Result};
use crate::options::Precision;

/// The most that is read. It is far above any report's size, and keeps a model that is given by mistake out of memory.
const MAX_BYTES: u64 = 64 << 20;

pub struct Baseline {
    devices: Vec<Value>,
    /// As `Precision` prints it. A report with no such key is from a release that had only F32.
    precision: String,
    /// Each has a `case`, a `device` and a positive `median_ms`.
    results: Vec<Value>,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
        read.map_err(|error| Failure::of_file("read the baseline", path, error))?;
        // PowerShell's `>` writes a byte order mark, and often UTF-16.
        Self::parse(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|error| {
            let way_out = "make one with `wgtensor bench --json > FILE`";
            Failure::Failed(format!("{} is no baseline: {error}; {way_out}", path.display()))
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Err("it is empty".into());
        }
        let report: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON ({error})"))?;
        let results = report["results"].as_array().ok_or("it has no list of `results`")?.clone();
        for (position, result) in results.iter().enumerate() {
            let lacks = |what: &str| format!("results[{position}] has no {what}");
            result["median_ms"].as_f64().filter(|&median| median > 0.0).ok_or_else(|| lacks("`median_ms` above 0"))?;
            result["case"].as_str().ok_or_else(|| lacks("`case`"))?;
            result["device"].as_str().ok_or_else(|| lacks("`device`"))?;
        }
        let precision = report["precision"].as_str().unwrap_or("f32").into();
        Ok(Self { devices: report["devices"].as_array().cloned().unwrap_or_default(), precision, results })
    }

    /// The baseline's entry for `device`: the one with the same id, or failing that the one with the same selector.
    fn counterpart(&self, device: &DeviceInfo) -> Option<&Value> {
        let with = |key: &str, value: &str| self.devices.iter().find(|stored| stored[key] == value);
        with("id", &device.id).or_else(|| with("selector", &device.selector))
    }

    pub fn median_ms(&self, case: &str, device: &DeviceInfo) -> Option<f64> {
        let selector = self.counterpart(device).and_then(|stored| stored["selector"].as_str());
        let selector = selector.unwrap_or(&device.selector);
        self.results.iter().find(|stored| stored["case"] == case && stored["device"] == selector)?["median_ms"].as_f64()
    }

    /// Describes the difference, if the baseline was made under other precision flags.
    pub fn other_precision(&self, now: Precision) -> Option<String> {
        let (before, now) = (&self.precision, now.to_string());
        let flags = |name: &str| if name == "f32" { "neither --tf32 nor --bf16".into() } else { format!("--{name}") };
        (*before != now)
            .then(|| format!("the baseline was made with {}, and this run has {}", flags(before), flags(&now)))
    }

    /// The selectors of the baseline's devices that are missing from this run.
    pub fn absent(&self, report: &Report) -> impl Iterator<Item = &str> {
        let is_absent = |stored: &&Value| report.devices.iter().all(|device| self.counterpart(device) != Some(stored));
        self.devices.iter().filter(is_absent).filter_map(|stored| stored["selector"].as_str())
    }

    /// Warnings about the comparison: different hardware or precision, a missing device, or results that have no
    /// baseline.
    pub fn remarks(&self, report: &Report) -> Vec<String> {
        let other_hardware = |device: &DeviceInfo| {
            let before = self.counterpart(device)?["name"].as_str().filter(|&name| name != device.name)?;
            Some(format!("{} was {before:?} in the baseline, and is now {:?}", device.selector, device.name))
        };
        let mut remarks: Vec<String> = report.devices.iter().filter_map(other_hardware).collect();
        remarks.extend(self.other_precision(report.precision));
        remarks.extend(self.absent(report).map(|selector| format!("the baseline's {selector:?} is not in this run")));
        let unmatched = report.rows.iter().filter(|row| row.measurement().is_some() && row.baseline_ms.is_none());
        match unmatched.count() {
            0 => {}
            count => remarks.push(format!("the baseline has no time for {count} of these results")),
        }
        remarks
    }
}
