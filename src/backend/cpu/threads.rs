//! Spreading independent tasks over rayon's threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Result;
use crate::error::error;

/// The threads that a CPU device computes on.
#[derive(Clone)]
pub(crate) enum Threads {
    /// The rayon pool that the caller is in, or else the global one.
    Current,
    /// Only the calling thread.
    Caller,
    Pool(Arc<rayon::ThreadPool>),
}

impl Threads {
    /// At least one thread.
    pub fn with_count(count: usize) -> Result<Self> {
        if count <= 1 {
            return Ok(Self::Caller);
        }
        let builder = rayon::ThreadPoolBuilder::new()
            .num_threads(count)
            .thread_name(|index| format!("wgtensor-{index}"));
        let pool = builder.build().map_err(|cause| {
            error!(
                DeviceUnavailable,
                "cpu: cannot start {count} threads: {cause}; ask for fewer"
            )
            .caused_by(cause)
        })?;
        Ok(Self::Pool(Arc::new(pool)))
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Current => rayon::current_num_threads(),
            Self::Caller => 1,
            Self::Pool(pool) => pool.current_num_threads(),
        }
    }

    /// Runs `worker` on as many threads as `count` tasks can use. Each takes task numbers until none is left.
    pub fn share(&self, count: usize, worker: impl Fn(&Tasks) + Sync) {
        let tasks = Tasks {
            next: AtomicUsize::new(0),
            count,
        };
        let helpers = if count > 1 {
            self.count().min(count) - 1
        } else {
            0
        };
        let work = || worker(&tasks);
        match self {
            _ if helpers == 0 => work(),
            Self::Pool(pool) => pool.in_place_scope(|scope| join_in(scope, helpers, &work)),
            _ => rayon::in_place_scope(|scope| join_in(scope, helpers, &work)),
        }
    }
}

/// The caller works too, so nothing waits for a sleeping thread to wake.
fn join_in<'a>(scope: &rayon::Scope<'a>, helpers: usize, work: &'a (dyn Fn() + Sync)) {
    for _ in 0..helpers {
        scope.spawn(move |_| work());
    }
    work();
}

/// The task numbers that no thread has taken yet.
pub(crate) struct Tasks {
    next: AtomicUsize,
    count: usize,
}

impl Iterator for &Tasks {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&task| task < self.count)
    }
}
