//! Measures how fast the adapter runs each pipeline, so that a fast GPU gets dispatches that are large enough to fill it.
//!
//! Nothing is launched for the measurement. When the host sees that some submissions have finished, it knows that the
//! adapter did each pipeline's part of their work in at most the time since the first was submitted. That is a lower
//! bound on the pipeline's speed, whatever else ran and however late the host looked.
//!
//! Speeds are kept for each pipeline, because on one GPU they differ a thousandfold, from matrix units to F64. So a
//! slow shader never gets the budget that a fast one has earned. A budget only decides where a launch is cut between
//! its workgroups, so it has no effect on a result.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::driver::Submission;
use crate::sync::lock;

/// How long a measured budget of work takes. The same shader may be 125 times slower on other operands before it meets
/// the drivers' 2 s watchdog.
const TARGET: Duration = Duration::from_millis(16);
/// The same on an app's device, whose frames wait behind our submissions.
const SHARED_TARGET: Duration = Duration::from_millis(4);
/// A budget is at most this many times the work that was measured, since a short run says little about a long one.
pub(super) const MAX_GROWTH: u64 = 16;
/// If the host waits this many times longer than the budgets promised, their pipelines are measured anew.
const MAX_OVERRUN: u32 = 4;
/// The most submissions that are remembered while nobody waits for them.
const MAX_PENDING: usize = 256;

/// The work that one pipeline is known to do within the target time. It is 0 until that has been measured.
#[derive(Default)]
pub(super) struct MeasuredBudget(AtomicU64);

impl MeasuredBudget {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// The total work of each pipeline in some launches.
#[derive(Default)]
pub(super) struct Workload(Vec<(Arc<MeasuredBudget>, u64)>);

impl Workload {
    /// Adds to a pipeline's work, and returns its new total.
    pub fn add(&mut self, budget: &Arc<MeasuredBudget>, work: u64) -> u64 {
        let position = self.0.iter().position(|(known, _)| Arc::ptr_eq(known, budget)).unwrap_or_else(|| {
            self.0.push((Arc::clone(budget), 0));
            self.0.len() - 1
        });
        let total = &mut self.0[position].1;
        *total = total.saturating_add(work);
        *total
    }

    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |total, &(_, work)| total.saturating_add(work))
    }
}

struct Pending {
    submission: Submission,
    submitted: Instant,
    workload: Workload,
}

/// Turns the times at which one driver's submissions start and finish into the budgets of their pipelines.
pub(super) struct SpeedMeter {
    target: Duration,
    pending: Mutex<VecDeque<Pending>>,
}

impl SpeedMeter {
    pub fn new(is_app_owned: bool) -> Self {
        Self { target: if is_app_owned { SHARED_TARGET } else { TARGET }, pending: Mutex::default() }
    }

    /// Notes a submission. `submitted` is a time before the driver got it.
    pub fn start(&self, submission: Submission, submitted: Instant, workload: Workload) {
        let mut pending = lock(&self.pending);
        if pending.len() == MAX_PENDING {
            pending.pop_front();
        }
        pending.push_back(Pending { submission, submitted, workload });
    }

    /// Notes that all submissions up to `submission` had finished by `now`, after the host had waited for `waited`.
    pub fn finish(&self, submission: Submission, now: Instant, waited: Duration) {
        let mut pending = lock(&self.pending);
        let count = pending.iter().take_while(|it| it.submission <= submission).count();
        if waited > self.target * MAX_OVERRUN * count as u32 {
            let budgets = pending.range(..count).flat_map(|it| &it.workload.0);
            budgets.for_each(|(budget, _)| budget.0.store(0, Ordering::Relaxed));
        }
        // Each run of submissions that ends with the last one gives a bound, and the best bound is kept.
        let (mut since, mut elapsed) = (Workload::default(), Duration::ZERO);
        for Pending { submitted, workload, .. } in pending.drain(..count).rev() {
            elapsed = elapsed.max(now.saturating_duration_since(submitted));
            let growth = self.target.div_duration_f64(elapsed).min(MAX_GROWTH as f64);
            for (budget, work) in workload.0 {
                let work = since.add(&budget, work);
                budget.0.fetch_max((work as f64 * growth) as u64, Ordering::Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn workload(parts: &[(&Arc<MeasuredBudget>, u64)]) -> Workload {
        Workload(parts.iter().map(|&(budget, work)| (Arc::clone(budget), work)).collect())
    }

    #[test]
    fn a_pipeline_earns_only_what_its_own_finished_work_proves() {
        let (meter, zero, [fast, slow, unfinished]) = (SpeedMeter::new(false), Instant::now(), Default::default());
        meter.start(1, zero, workload(&[(&fast, 1000), (&slow, 10)]));
        meter.start(2, zero, workload(&[(&fast, 3000)]));
        meter.start(3, zero, workload(&[(&unfinished, 5000)]));
        meter.finish(2, zero + 8 * MS, 8 * MS);
        assert_eq!([fast.get(), slow.get(), unfinished.get()], [8000, 20, 0]);
    }

    #[test]
    fn a_pause_of_the_host_neither_lowers_a_budget_nor_hides_later_work() {
        let (meter, zero, budget) = (SpeedMeter::new(false), Instant::now(), Arc::default());
        meter.start(1, zero, workload(&[(&budget, 1000)]));
        meter.start(2, zero + 5000 * MS, workload(&[(&budget, 1000)]));
        meter.finish(2, zero + 5004 * MS, 4 * MS);
        assert_eq!(budget.get(), 4000);
        meter.start(3, zero + 6000 * MS, workload(&[(&budget, 4000)]));
        meter.finish(3, zero + 9000 * MS, Duration::ZERO);
        assert_eq!(budget.get(), 4000);
    }

    #[test]
    fn a_budget_grows_by_a_bounded_factor_and_shrinks_when_the_adapter_slows_down() {
        let (meter, zero, budget) = (SpeedMeter::new(false), Instant::now(), Arc::default());
        meter.start(1, zero, workload(&[(&budget, 1000)]));
        meter.finish(1, zero, Duration::ZERO);
        assert_eq!(budget.get(), 1000 * MAX_GROWTH);
        meter.start(2, zero, workload(&[(&budget, 16_000)]));
        meter.finish(2, zero + 128 * MS, 128 * MS);
        assert_eq!(budget.get(), 2000);
    }
}
