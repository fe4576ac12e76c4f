//! Times one case on several devices.
//!
//! The devices take short turns in each of several rounds, so that a noisy machine slows them all alike. Each device's
//! first and last results are verified.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use wgtensor::{DType, Device, Error, ErrorKind, Result, Tensor};

use super::report::{Measurement, Outcome};
use super::workload::{Case, Output, Run, Workload};
use crate::samples::milliseconds;

const ROUNDS: usize = 5;
/// A turn opens with untimed runs for this long, because the caches hold another device's data and an idle GPU has
/// lowered its clock.
const WARM_UP: Duration = Duration::from_millis(15);
/// How long a turn samples for, unless the budget is too small for that.
const TURN: Duration = Duration::from_millis(40);
const MAX_SAMPLES_PER_TURN: usize = 20;
/// A case is left out where the budget would not hold this many runs.
const MIN_RUNS: f64 = 4.0;
/// A model's time cannot be estimated in advance, so a run is cancelled after this many budgets. The limit is generous
/// because the first run also compiles.
const TIMEOUT_IN_BUDGETS: u32 = 15;

/// A device under test, with the matmul rate that was measured on it for each dtype.
pub struct BenchDevice {
    pub device: Device,
    flops_per_second: HashMap<DType, f64>,
}

impl BenchDevice {
    pub fn new(device: Device) -> Self {
        Self { device, flops_per_second: HashMap::new() }
    }

    /// Estimates the case's time from its FLOPs, and returns [`Outcome::LeftOut`] if it would not fit the budget.
    fn reason_to_leave_out(&mut self, case: &Case, budget: Duration) -> Option<Outcome> {
        // If the probe fails, the case is run anyway, so that it reports the error.
        let measure = || probe(&self.device, case.dtype).unwrap_or(f64::INFINITY);
        let seconds = MIN_RUNS * case.flops? / *self.flops_per_second.entry(case.dtype).or_insert_with(measure);
        let reason = || format!("{MIN_RUNS} runs would take about {}", super::text::time(seconds * 1e3));
        (seconds > budget.as_secs_f64()).then(|| Outcome::LeftOut(reason()))
    }
}

/// Measures the device's FLOP/s on ever larger matmuls, until one takes long enough for the launch cost not to matter.
fn probe(device: &Device, dtype: DType) -> Result<f64> {
    let mut best: f64 = 0.0;
    for side in [128, 256, 512, 1024, 2048] {
        let x = Tensor::from_vec(vec![1.0_f32; side * side], [side, side], device)?.cast(dtype)?;
        let mut fastest = Duration::MAX;
        for _ in 0..3 {
            let start = Instant::now();
            let _product = x.matmul(&x)?;
            device.synchronize()?;
            fastest = fastest.min(start.elapsed());
        }
        best = best.max(2.0 * (side as f64).powi(3) / fastest.as_secs_f64());
        if fastest > WARM_UP {
            break;
        }
    }
    Ok(best)
}

/// Times `case`, and returns one outcome for each device. It fails only if the CPU cannot compute the expected result.
pub fn run(case: Case, targets: &mut [BenchDevice], budget: Duration) -> Result<Vec<Outcome>> {
    let left_out: Vec<_> = targets.iter_mut().map(|target| target.reason_to_leave_out(&case, budget)).collect();
    if left_out.iter().all(Option::is_some) {
        return Ok(left_out.into_iter().flatten().collect());
    }
    let workload = (case.prepare)()?;
    let mut runners: Vec<Result<Runner, Outcome>> = Vec::new();
    for (target, left_out) in targets.iter().zip(left_out) {
        runners.push(left_out.map_or_else(|| Runner::start(&*workload, &target.device, budget), Err));
    }
    for _ in 0..ROUNDS {
        for slot in &mut runners {
            if let Ok(runner) = slot
                && let Err(error) = runner.take_turn(budget)
            {
                *slot = Err(error.into());
            }
        }
    }
    let outcomes = runners.into_iter().map(|runner| runner?.finish(&*workload, case.flops));
    let outcomes = outcomes.map(|outcome| outcome.map_or_else(|other| other, Outcome::Timed)).collect();
    targets.iter().for_each(|target| target.device.trim());
    Ok(outcomes)
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Cancelled => {
                Self::LeftOut(format!("a run took more than {TIMEOUT_IN_BUDGETS} times the budget"))
            }
            _ => Self::Failed(error.to_string()),
        }
    }
}

/// One device's progress through one case.
struct Runner<'a> {
    device: &'a Device,
    run: Run<'a>,
    /// The output and the time of the latest run.
    output: Option<Output>,
    took: Duration,
    fallbacks: u64,
    spent: Duration,
    samples_ms: Vec<f64>,
}

impl<'a> Runner<'a> {
    /// Loads the case, and runs and verifies it once. That run compiles the shaders, so it does not count against the
    /// budget.
    fn start(workload: &'a dyn Workload, device: &'a Device, budget: Duration) -> Result<Self, Outcome> {
        let run = workload.load(device, budget.saturating_mul(TIMEOUT_IN_BUDGETS))?;
        let (took, spent) = (Duration::ZERO, Duration::ZERO);
        let mut runner = Self { device, run, output: None, took, fallbacks: 0, spent, samples_ms: Vec::new() };
        runner.run_once()?;
        runner.verify(workload)?;
        Ok(Self { spent, ..runner })
    }

    fn run_once(&mut self) -> Result<()> {
        self.output = None;
        let (fallbacks, start) = (self.device.stats().fallbacks, Instant::now());
        self.output = Some((self.run)()?);
        self.device.synchronize()?;
        self.took = start.elapsed();
        self.spent += self.took;
        self.fallbacks = self.fallbacks.max(self.device.stats().fallbacks - fallbacks);
        Ok(())
    }

    fn take_turn(&mut self, budget: Duration) -> Result<()> {
        if !self.samples_ms.is_empty() && self.spent + self.took > budget {
            return Ok(());
        }
        let share = budget / (2 * ROUNDS as u32);
        let start = Instant::now();
        while self.took < share && start.elapsed() < WARM_UP.min(share) {
            self.run_once()?;
        }
        let start = Instant::now();
        for _ in 0..MAX_SAMPLES_PER_TURN {
            self.run_once()?;
            self.samples_ms.push(milliseconds(self.took));
            if start.elapsed() > TURN.min(share) {
                break;
            }
        }
        Ok(())
    }

    fn verify(&self, workload: &dyn Workload) -> Result<(), Outcome> {
        self.output.iter().try_for_each(|output| workload.verify(&output.tensors()?).map_err(Outcome::Failed))
    }

    /// Verifies the last result too, because later runs reuse dirty buffers and cached weights, which the first run
    /// does not.
    fn finish(self, workload: &dyn Workload, flops: Option<f64>) -> Result<Measurement, Outcome> {
        self.verify(workload)?;
        Ok(Measurement { samples_ms: self.samples_ms, fallbacks: self.fallbacks, flops, bytes: workload.bytes() })
    }
}
