//! What tuning found, as data and as text.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::{DeviceInfo, DeviceKind, escape_controls};

/// The result of [`Device::tune`](crate::Device::tune). It displays as the report of `wgtensor tune`.
///
/// The names of columns, values and workloads follow the kernels, and may change in any release.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The device that was tuned.
    pub device: DeviceInfo,
    /// The columns that were asked for, in the order in which they were tuned.
    pub columns: Vec<Column>,
    /// The cells that differ from the default row, in the form of `WGTENSOR_TUNING`.
    pub cells: String,
    /// Where the row was stored, if it was.
    pub file: Option<PathBuf>,
    /// How long tuning took.
    pub elapsed: Duration,
}

/// One column of the tuning table, in a [`Report`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Column {
    /// Its name, as `WGTENSOR_TUNING` takes it.
    pub name: String,
    /// The value that an untuned device has.
    pub default: String,
    /// The value that the tuned row has.
    pub chosen: String,
    /// The workloads that were timed, at the sizes that they ran at.
    pub workloads: Vec<String>,
    /// Every value that the column can take.
    pub candidates: Vec<Candidate>,
    /// What was shrunk or left out, and why.
    pub notes: Vec<String>,
    /// The workloads that could not be used because the device failed on them even with its plain shaders.
    pub problems: Vec<String>,
}

/// One value of a [`Column`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The value, as `WGTENSOR_TUNING` takes it.
    pub value: String,
    /// The median time of one run of each of the column's workloads, up to the one at which it dropped out.
    pub times: Vec<Duration>,
    /// Whether it stayed in to the end.
    pub outcome: Outcome,
}

/// What became of a [`Candidate`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// Nothing ruled it out. It has a time for each of the column's workloads.
    Eligible,
    /// It took over twice the default's time for a workload, and was timed no further.
    Slow,
    /// It needs a feature that the device lacks.
    Unsupported,
    /// It gave a wrong result or an error, as the text says.
    Failed(String),
}

impl Report {
    /// A line for each wrong result and each error. These are faults of this library or of the driver.
    pub fn failures(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for column in &self.columns {
            lines.extend(column.problems.iter().map(|problem| format!("{}: {problem}", column.name)));
            lines.extend(column.candidates.iter().filter_map(|candidate| match &candidate.outcome {
                Outcome::Failed(why) => Some(format!("{}={}: {why}", column.name, candidate.value)),
                _ => None,
            }));
        }
        lines
    }
}

impl Column {
    /// Whether anything was learnt that bears on the choice.
    pub(super) fn has_findings(&self) -> bool {
        !self.workloads.is_empty() || self.candidates.iter().any(|it| matches!(it.outcome, Outcome::Failed(_)))
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.chosen == self.default {
            true => writeln!(f, "{}: {}", self.name, self.chosen)?,
            false => writeln!(f, "{}: {}, in place of {}", self.name, self.chosen, self.default)?,
        }
        if !self.workloads.is_empty() {
            writeln!(f, "  µs for {}", self.workloads.join("; "))?;
        }
        for candidate in self.candidates.iter().filter(|_| self.has_findings()) {
            let times = String::from_iter(candidate.times.iter().map(|it| format!("{:10.1}", it.as_secs_f64() * 1e6)));
            let remark = match &candidate.outcome {
                Outcome::Eligible => "",
                Outcome::Slow => "  too slow",
                Outcome::Unsupported => "  needs what this device lacks",
                Outcome::Failed(_) => "  FAILED",
            };
            let mark = if candidate.value == self.chosen { '*' } else { ' ' };
            writeln!(f, "  {mark} {:<16}{times}{remark}", candidate.value)?;
        }
        self.notes.iter().chain(&self.problems).try_for_each(|note| writeln!(f, "  {}", escape_controls(note)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.device.kind == DeviceKind::Software { " (a software adapter, not a GPU)" } else { "" };
        writeln!(f, "{}{kind}\n", escape_controls(&format!("{}, {}", self.device, self.device.driver)))?;
        self.columns.iter().try_for_each(|column| column.fmt(f))?;
        let timed = self.columns.iter().filter(|column| !column.workloads.is_empty()).count();
        writeln!(f, "\nTimed {timed} of {} columns in {:.1} s.", self.columns.len(), self.elapsed.as_secs_f64())?;
        writeln!(f, "Changes to the default row: {}", if self.cells.is_empty() { "none" } else { &self.cells })?;
        match &self.file {
            Some(file) => write!(f, "Stored in {}", escape_controls(&file.display().to_string())),
            None => write!(f, "Nothing was stored."),
        }
    }
}
