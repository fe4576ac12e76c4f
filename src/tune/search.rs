//! Searches for a device's row, one column at a time. Each column is timed with the earlier columns' winners in place.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use super::Options;
use super::bench::{self, Bench, Deadline};
use super::ranking::{self, Samples};
use super::report::{Candidate, Column, Outcome, Report};
use super::workload::{self, Inputs};
use crate::error::ensure;
use crate::op::tuning::workloads::{Task, Workload};
use crate::op::tuning::{self, ColumnSpec, Tuning};
use crate::sync::in_parallel;
use crate::{DType, Device, ErrorKind, Result, Tensor};

/// A workload is shrunk until one run should take no more seconds than this.
const RUN_SECONDS: f64 = 0.02;
/// One that cannot shrink so far is left out if it would take more than this many times as long.
const MAX_OVERRUN: f64 = 5.0;
/// A tensor takes at most this share of the device's memory. Checking a result takes several of its size.
const MEMORY_SHARE: u64 = 16;

/// The columns that `names` stand for, or all if there are no names. Their values are those of the default row.
pub(super) fn select(device: &Device, names: &[String]) -> Result<Vec<ColumnSpec>> {
    let mut columns = device.limits_with("").map_or_else(|_| Vec::new(), |limits| limits.tuning.columns());
    let matches = |name: &str, column: &ColumnSpec| match name.strip_suffix('*') {
        Some(start) => column.name.starts_with(start),
        None => column.name == name,
    };
    for name in names {
        let all = || Vec::from_iter(columns.iter().map(|column| column.name)).join(", ");
        let exists = columns.iter().any(|column| matches(name, column));
        ensure!(exists, InvalidArgument, "{device} has no column {name:?}; name one of {}", all());
    }
    columns.retain(|column| names.is_empty() || names.iter().any(|name| matches(name, column)));
    // On CUDA the tuned paths do most of the work, so their columns come before those of the shaders.
    columns.sort_by_key(|column| !column.name.starts_with("cuda-"));
    Ok(columns)
}

pub(super) fn run(device: &Device, specs: Vec<ColumnSpec>, options: &Options) -> Result<Report> {
    let (start, deadline) = (Instant::now(), Deadline::after(options.budget));
    let steps = specs.len() + 1;
    (options.progress)(0, steps, "compiling");
    let cells = tuning::cells_of(device.tuned_cells()).map(|(name, value)| (name.into(), value.into())).collect();
    let speed = if options.is_quick { None } else { Some(measure_speed(device)?) };
    let search = &mut Search { device, deadline, speed, cells };
    let weights = search.compile_ahead(&specs, Deadline::after(deadline.left() / 2));
    let mut columns = Vec::new();
    for (position, spec) in specs.iter().enumerate() {
        (options.progress)(position + 1, steps, spec.name);
        // Many columns end early, so each may start workloads for more than its even share of the time that is left.
        let share = (1.5 * weights[position] as f64 / weights[position..].iter().sum::<usize>().max(1) as f64).min(1.0);
        columns.push(search.settle(
            spec,
            Duration::try_from_secs_f64(deadline.left().as_secs_f64() * share).unwrap_or(Duration::MAX),
        )?);
    }
    Ok(Report { device: device.info().clone(), columns, cells: search.text(), file: None, elapsed: start.elapsed() })
}

/// The device's multiply-adds per second, from ever larger products, until one outlasts the cost of its launch.
fn measure_speed(device: &Device) -> Result<f64> {
    let mut speed: f64 = 0.0;
    for side in [64, 128, 256, 512, 1024, 2048] {
        let task = Task::Matmul([1, side, side, side]);
        let time = || {
            let inputs = Inputs::new((task, DType::F32), device, |_, shape, dtype| {
                Tensor::zeros(shape, dtype, device)?.contiguous()?.eval()
            })?;
            (0..3).try_fold(f64::INFINITY, |best, _| bench::time(device, &inputs, 1).map(|time| best.min(time)))
        };
        let seconds = match time() {
            Err(error) if error.is_out_of_memory() && speed > 0.0 => break,
            seconds => seconds?,
        };
        speed = speed.max(task.work() / seconds);
        if seconds > RUN_SECONDS / 4.0 {
            break;
        }
    }
    Ok(speed)
}

struct Search<'a> {
    device: &'a Device,
    deadline: Deadline,
    /// In multiply-adds per second. Without it, each workload takes its smallest form.
    speed: Option<f64>,
    /// The value of each column that differs from the default row's.
    cells: BTreeMap<String, String>,
}

impl Search<'_> {
    fn text(&self) -> String {
        Vec::from_iter(self.cells.iter().map(|(name, value)| format!("{name}={value}"))).join(",")
    }

    /// The row so far with each of a column's candidates in it, or `None` where the device cannot run that.
    fn rows(&self, spec: &ColumnSpec) -> Vec<Option<Tuning>> {
        let row = |value| self.device.limits_with(&format!("{},{}={value}", self.text(), spec.name)).ok();
        spec.candidates.iter().map(|value| Some(row(value)?.tuning)).collect()
    }

    fn is_pinned(&self, spec: &ColumnSpec) -> bool {
        tuning::cells_of(&self.device.row_options().pinned).any(|(name, _)| name == spec.name)
    }

    /// The largest form of a workload that suits the device's speed and memory, if any does.
    fn fitted(&self, (task, dtype): Workload) -> Option<Workload> {
        let forms = Vec::from_iter(std::iter::successors(Some(task), |task| task.halved()));
        let Some(speed) = self.speed else { return Some((*forms.last()?, dtype)) };
        let memory = [self.device.info().memory, self.device.memory_limit()].into_iter().flatten().min();
        let max_bytes = self.device.max_binding_bytes().min(memory.unwrap_or(u64::MAX) / MEMORY_SHARE);
        let fits =
            |task: &Task, seconds: f64| task.work() <= seconds * speed && 4 * task.largest_tensor() as u64 <= max_bytes;
        let smallest = forms.last().filter(|task| fits(task, MAX_OVERRUN * RUN_SECONDS));
        Some((*forms.iter().find(|task| fits(task, RUN_SECONDS)).or(smallest)?, dtype))
    }

    /// Compiles the kernels of all the columns at once, since one column has too few to keep every core busy. The
    /// columns' first workloads come first. An error is ignored here, and is met again when its column is timed.
    ///
    /// Returns the number of measurements that each column needs. One that has no effect on this device needs none.
    fn compile_ahead(&self, specs: &[ColumnSpec], deadline: Deadline) -> Vec<usize> {
        let (mut dry_runs, mut seen) = (Vec::new(), HashSet::new());
        let mut measurements = vec![0; specs.len()];
        for (spec, count) in specs.iter().zip(&mut measurements).filter(|(spec, _)| !self.is_pinned(spec)) {
            let rows = Vec::from_iter(self.rows(spec).into_iter().flatten());
            for (rank, workload) in spec.workloads.iter().filter_map(|&workload| self.fitted(workload)).enumerate() {
                let Ok(inputs) = deadline.check().and_then(|()| Inputs::unwritten(workload, self.device)) else {
                    *count += rows.len();
                    continue;
                };
                let handles = Vec::from_iter(rows.iter().filter_map(|&row| inputs.dry_run(self.device, row).ok()));
                if handles.iter().any(|handle| handle.footprint() != handles[0].footprint()) {
                    *count += handles.len();
                    let all = handles.into_iter().chain(inputs.dry_run(&self.device.plain(), Tuning::PLAIN));
                    dry_runs.extend(all.filter(|handle| seen.insert(handle.footprint())).map(|handle| (rank, handle)));
                }
            }
        }
        dry_runs.sort_by_key(|&(rank, _)| rank);
        in_parallel(&dry_runs, |(_, handle)| handle.compile_noted(|| deadline.check()));
        measurements
    }

    /// Times a column's candidates, and puts the winner in the row. No workload but the first starts after `share`.
    fn settle(&mut self, spec: &ColumnSpec, share: Duration) -> Result<Column> {
        let (rows, share) = (self.rows(spec), Deadline::after(share));
        let candidate = |(value, row): (&String, &Option<_>)| Candidate {
            value: value.clone(),
            times: Vec::new(),
            outcome: if row.is_some() { Outcome::Eligible } else { Outcome::Unsupported },
        };
        let mut column = Column {
            name: spec.name.into(),
            default: spec.value.clone(),
            chosen: self.cells.get(spec.name).unwrap_or(&spec.value).clone(),
            workloads: Vec::new(),
            candidates: spec.candidates.iter().zip(&rows).map(candidate).collect(),
            notes: Vec::new(),
            problems: Vec::new(),
        };
        if self.is_pinned(spec) {
            column.notes.push(format!("left out, since {} sets it", tuning::VARIABLE));
            return Ok(Column { chosen: spec.value.clone(), ..column });
        }
        if rows.iter().flatten().count() < 2 {
            column.notes.push("this device can run only one of its candidates".into());
            return Ok(column);
        }
        let mut samples = vec![Vec::new(); rows.len()];
        let mut without_effect = 0;
        for &listed in spec.workloads {
            let Some(workload) = self.fitted(listed) else {
                column.notes.push(format!("left out {}: it is too large for this device", workload::name(listed)));
                continue;
            };
            let name = workload::name(workload);
            let in_time = if column.workloads.is_empty() { self.deadline } else { share }.check();
            match in_time.and_then(|()| self.compete(workload, &rows, &mut column, &mut samples)) {
                Ok(true) if workload == listed => column.workloads.push(name),
                Ok(true) => column.workloads.push(format!("{name} (shrunk)")),
                Ok(false) => without_effect += 1,
                Err(error) => match error.kind() {
                    ErrorKind::DeviceLost => return Err(error),
                    ErrorKind::Cancelled | ErrorKind::OutOfMemory => {
                        column.notes.push(format!("left out {name}: {error}"))
                    }
                    _ => column.problems.push(format!("{name}: {error}")),
                },
            }
        }
        if without_effect > 0 && column.workloads.is_empty() {
            column.notes.push("its candidates all launch the same kernels on this device".into());
        }
        if column.has_findings() {
            self.choose(&mut column, &samples);
        }
        Ok(column)
    }

    /// Runs a column's eligible candidates on one workload, and records their outcomes and samples. Returns `false` if
    /// the column has no effect on that workload.
    fn compete(
        &self,
        workload: Workload,
        rows: &[Option<Tuning>],
        column: &mut Column,
        samples: &mut [Vec<Samples>],
    ) -> Result<bool> {
        let eligible = column.candidates.iter().zip(rows).enumerate();
        let eligible =
            eligible.filter_map(|(at, (it, row))| Some((at, row.filter(|_| it.outcome == Outcome::Eligible)?)));
        let (positions, rows): (Vec<usize>, Vec<Tuning>) = eligible.unzip();
        let default = positions.iter().position(|&at| column.candidates[at].value == column.default);
        let inputs = Inputs::random(workload, self.device)?;
        let mut bench = Bench::new(self.device, &inputs, &rows, self.deadline);
        let has_run = bench.run(default);
        for (row, &at) in positions.iter().enumerate() {
            let (entry, candidate) = (bench.entry(row), &mut column.candidates[at]);
            if let Outcome::Failed(why) = &entry.outcome {
                candidate.outcome = Outcome::Failed(format!("{why}, for {}", workload::name(workload)));
            } else if let (Ok(true), Some(new)) = (&has_run, entry.samples()) {
                candidate.outcome = entry.outcome.clone();
                candidate.times.push(Duration::from_secs_f64(new.median()));
                samples[at].push(new);
            }
        }
        has_run
    }

    fn choose(&mut self, column: &mut Column, samples: &[Vec<Samples>]) {
        let eligible = column.candidates.iter().zip(samples);
        let eligible =
            Vec::from_iter(eligible.map(|(it, samples)| (it.outcome == Outcome::Eligible).then_some(&samples[..])));
        let default = column.candidates.iter().position(|candidate| candidate.value == column.default);
        let winner = ranking::winner(&eligible, default).map(|at| &column.candidates[at].value);
        column.chosen = winner.unwrap_or(&column.default).clone();
        match column.chosen == column.default {
            true => self.cells.remove(&column.name),
            false => self.cells.insert(column.name.clone(), column.chosen.clone()),
        };
    }
}
