//! Tells a wait for a lease that is merely long from one in which nothing can happen any more.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// How long nothing may happen before a wait that looks like a deadlock is taken for one.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// How often a waiting thread looks at the others.
pub(super) const TICK: Duration = Duration::from_secs(1);

/// What one waiting thread has seen of the others.
#[derive(Default)]
pub(super) struct Stall {
    /// The pool's count of launches and moves, and since when it has had that value.
    progress: Option<(u64, Instant)>,
    probe: Option<Probe>,
    /// Since when no probe has found a thread of this rayon pool at work.
    starved_since: Option<Instant>,
}

/// A job for each thread of the current rayon pool. A thread runs it only when it has no other work: when it is idle,
/// or waits in rayon for another thread.
struct Probe {
    answers: Arc<[AtomicBool]>,
    sent: Instant,
}

impl Stall {
    /// `waiting_workers` are the indices of the rayon threads that wait for a lease, and so cannot answer a probe.
    pub fn observe(&mut self, progress: u64, waiting_workers: &[usize]) {
        if self.progress.is_none_or(|(seen, _)| seen != progress) {
            (self.progress, self.starved_since) = (Some((progress, Instant::now())), None);
            return;
        }
        let is_due = self.probe.as_ref().map_or(self.age() >= TICK, |probe| probe.sent.elapsed() >= TICK);
        if !is_due || rayon::current_thread_index().is_none() {
            return;
        }
        match &self.probe {
            // The probe stays out, or the busy thread's queue would fill with them.
            Some(probe) if !probe.is_answered(waiting_workers) => self.starved_since = None,
            answered => {
                self.starved_since = self.starved_since.or(answered.as_ref().map(|_| Instant::now()));
                self.probe = Some(Probe::send());
            }
        }
    }

    /// Whether no lease has moved, and nothing has been launched, for the whole of [`PATIENCE`].
    pub fn has_lasted(&self) -> bool {
        self.age() >= PATIENCE
    }

    /// Whether this is a rayon thread, and no thread of its pool has been at work in that time either.
    ///
    /// Rayon runs any job on any of its threads, also on top of one that waits. So a job that waits for a lease can
    /// hold up the work that the lease's holder waits for.
    pub fn has_starved_rayon(&self) -> bool {
        // The first probe is sent after one tick, and is judged after another.
        self.has_lasted() && self.starved_since.is_some_and(|since| since.elapsed() + 2 * TICK >= PATIENCE)
    }

    fn age(&self) -> Duration {
        self.progress.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }
}

impl Probe {
    fn send() -> Self {
        let answers: Arc<[AtomicBool]> = (0..rayon::current_num_threads()).map(|_| AtomicBool::new(false)).collect();
        let shared = Arc::clone(&answers);
        rayon::spawn_broadcast(move |thread| shared[thread.index()].store(true, Ordering::Relaxed));
        Self { answers, sent: Instant::now() }
    }

    fn is_answered(&self, excused: &[usize]) -> bool {
        let mut answers = self.answers.iter().enumerate();
        answers.all(|(index, answer)| answer.load(Ordering::Relaxed) || excused.contains(&index))
    }
}
