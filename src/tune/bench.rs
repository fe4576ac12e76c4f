//! Compiles, checks and times several rows of the tuning table on one workload.

use std::time::{Duration, Instant};

use super::ranking::Samples;
use super::report::Outcome;
use super::workload::{Expected, Inputs};
use crate::device::Purpose;
use crate::error::{ensure, error};
use crate::op::tuning::Tuning;
use crate::sync::in_parallel;
use crate::{Device, Error, ErrorKind, Result};

/// The rows take turns for this many rounds, so that a change of clock speed or of load affects them all alike.
const ROUNDS: usize = 7;
/// When time is up, this many rounds are enough to go by.
const MIN_ROUNDS: usize = 3;
/// A sample queues runs for about this many seconds before it waits, so that the wait's own cost does not count.
const SAMPLE_SECONDS: f64 = 2e-3;
const MAX_RUNS_PER_SAMPLE: f64 = 64.0;
/// Short samples are first taken this often and thrown away, since CUDA makes a graph of work at its third repeat.
const WARM_UP_SAMPLES: usize = 3;
/// A row that takes more than this many times the default's time, in its first run or in the better of its first two, is
/// timed no further.
const HOPELESS: [f64; 2] = [10.0, 2.0];

/// The moment after which no more work is started.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    budget: Duration,
}

impl Deadline {
    pub fn after(budget: Duration) -> Self {
        Self { start: Instant::now(), budget }
    }

    pub fn left(self) -> Duration {
        self.budget.saturating_sub(self.start.elapsed())
    }

    /// Fails with `Cancelled` once it has passed.
    pub fn check(self) -> Result<()> {
        ensure!(!self.left().is_zero(), Cancelled, "time ran out");
        Ok(())
    }
}

/// Queues `runs` runs, waits for them, and returns the seconds that each took.
pub(super) fn time(device: &Device, inputs: &Inputs, runs: usize) -> Result<f64> {
    let start = Instant::now();
    (0..runs).try_for_each(|_| inputs.run().map(drop))?;
    device.synchronize()?;
    Ok(start.elapsed().as_secs_f64().max(1e-9) / runs as f64)
}

/// What became of one row. Rows that launch exactly the same are run once, and share an entry.
#[derive(Clone)]
pub(super) struct Entry {
    /// It is empty for a row that failed.
    seconds: Vec<f64>,
    pub outcome: Outcome,
}

impl Entry {
    pub fn samples(&self) -> Option<Samples> {
        (!self.seconds.is_empty()).then(|| Samples::new(self.seconds.clone()))
    }

    /// Records an error that is the row's own fault. Any other error is returned.
    fn blame(&mut self, error: Error) -> Result<()> {
        if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::DeviceLost | ErrorKind::Cancelled) {
            return Err(error);
        }
        *self = Self { seconds: Vec::new(), outcome: Outcome::Failed(error.to_string()) };
        Ok(())
    }
}

/// Some rows that compete on one workload.
pub(super) struct Bench<'a> {
    device: &'a Device,
    inputs: &'a Inputs,
    rows: &'a [Tuning],
    deadline: Deadline,
    entries: Vec<Entry>,
    /// For each row, the first row that launches the same.
    twins: Vec<usize>,
}

impl<'a> Bench<'a> {
    pub fn new(device: &'a Device, inputs: &'a Inputs, rows: &'a [Tuning], deadline: Deadline) -> Self {
        let entries = vec![Entry { seconds: Vec::new(), outcome: Outcome::Eligible }; rows.len()];
        Self { device, inputs, rows, deadline, entries, twins: (0..rows.len()).collect() }
    }

    pub fn entry(&self, row: usize) -> &Entry {
        &self.entries[self.twins[row]]
    }

    /// Fills in the entries, and returns `true`. It returns `false` at once if all the rows launch the same.
    /// `default` is the index of the row that the others have to beat. After an error, only the failures are valid.
    pub fn run(&mut self, default: Option<usize>) -> Result<bool> {
        if !self.compile()? {
            return Ok(false);
        }
        let expected = Expected::of(self.inputs)?;
        let (device, inputs, rows) = (self.device, self.inputs, self.rows);
        self.for_each_eligible(self.deadline, |row, _| {
            let result = inputs.on(&device.forcing(rows[row], Purpose::Check))?.run()?;
            expected.accepts(&result)?.then_some(()).ok_or_else(|| error!(Mismatch, "a wrong result"))
        })?;
        drop(expected);
        self.sample(default.map(|default| self.twins[default]))?;
        Ok(true)
    }

    /// Finds the rows that launch the same, and compiles the kernels of the others. Returns whether any two differ.
    fn compile(&mut self) -> Result<bool> {
        let dry_runs = Vec::from_iter(self.rows.iter().map(|&row| self.inputs.dry_run(self.device, row)));
        let footprints = Vec::from_iter(dry_runs.iter().map(|handle| handle.as_ref().ok().map(Device::footprint)));
        for (row, own) in footprints.iter().enumerate().filter(|(_, own)| own.is_some()) {
            self.twins[row] = footprints.iter().position(|other| other == own).unwrap_or(row);
        }
        if self.rows.len() > 1 && self.twins.iter().all(|&twin| twin == 0) {
            return Ok(false);
        }
        let distinct = Vec::from_iter((0..self.rows.len()).filter(|&row| self.twins[row] == row));
        let compile = |&row: &usize| dry_runs[row].clone()?.compile_noted(|| self.deadline.check());
        for (&row, outcome) in distinct.iter().zip(in_parallel(&distinct, compile)) {
            outcome.or_else(|error| self.entries[row].blame(error))?;
        }
        Ok(true)
    }

    fn for_each_eligible(
        &mut self,
        deadline: Deadline,
        mut step: impl FnMut(usize, &mut Entry) -> Result<()>,
    ) -> Result<()> {
        for (row, entry) in self.entries.iter_mut().enumerate() {
            if self.twins[row] == row && entry.outcome == Outcome::Eligible {
                deadline.check()?;
                step(row, entry).or_else(|error| entry.blame(error))?;
            }
        }
        Ok(())
    }

    fn sample(&mut self, default: Option<usize>) -> Result<()> {
        let device = self.device;
        let handles = self.rows.iter().map(|&row| self.inputs.on(&device.forcing(row, Purpose::Run)));
        let inputs = handles.collect::<Result<Vec<_>>>()?;
        // The first runs pack weights and fill caches. They also find the hopeless rows, and how many runs make a sample.
        let mut estimates = vec![f64::INFINITY; inputs.len()];
        for ratio in HOPELESS {
            self.for_each_eligible(self.deadline, |row, _| {
                estimates[row] = estimates[row].min(time(device, &inputs[row], 1)?);
                Ok(())
            })?;
            let limit = default.map_or(f64::INFINITY, |default| ratio * estimates[default]);
            for (entry, &estimate) in self.entries.iter_mut().zip(&estimates) {
                if entry.outcome == Outcome::Eligible && estimate.is_finite() && estimate > limit {
                    *entry = Entry { seconds: vec![estimate], outcome: Outcome::Slow };
                }
            }
        }
        let fastest = estimates.iter().copied().fold(f64::INFINITY, f64::min);
        let runs = (SAMPLE_SECONDS / fastest).clamp(1.0, MAX_RUNS_PER_SAMPLE).ceil() as usize;
        if runs > 1 {
            self.for_each_eligible(self.deadline, |row, _| {
                (0..WARM_UP_SAMPLES).try_for_each(|_| time(device, &inputs[row], runs).map(drop))
            })?;
        }
        for round in 0..ROUNDS {
            if round >= MIN_ROUNDS && self.deadline.check().is_err() {
                break;
            }
            // A round that has been started after the minimum is finished, so that all rows have the same rounds.
            let deadline = if round < MIN_ROUNDS { self.deadline } else { Deadline::after(Duration::MAX) };
            self.for_each_eligible(deadline, |row, entry| {
                entry.seconds.push(time(device, &inputs[row], runs)?);
                Ok(())
            })?;
        }
        Ok(())
    }
}
