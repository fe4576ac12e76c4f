//! What the [worker protocol](super::protocol) needs from its surroundings, and how std and rayon provide it.
//!
//! The traits exist so that tests can run the same protocol on loom's primitives. [`Rayon`] is the only runtime
//! outside tests, and calls to it are static.

use std::any::Any;
use std::cell::Cell;
use std::ops::DerefMut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::protocol::Worker;

/// How long a thread spins before it parks or retires. Chosen to be several times the cost of waking a thread.
const SPIN: Duration = Duration::from_micros(250);
/// How long a thread spins before it starts to yield its core to other threads. Chosen by reasoning, not measured.
const SPIN_WITHOUT_YIELDING: Duration = Duration::from_micros(4);
/// How often a worker returns its thread to rayon, so that the pool's other tasks run. Chosen by reasoning too.
pub(super) const TIME_SLICE: Duration = Duration::from_millis(5);

pub(super) type Panic = Box<dyn Any + Send>;

pub(super) trait Runtime: Sized {
    type Atomic: Atomic;
    type Monitor: Monitor;
    type ThreadId: PartialEq;

    fn thread_id() -> Self::ThreadId;
    /// Polls `condition` for a short while, and returns whether it came true.
    fn spin_until(condition: impl Fn() -> bool) -> bool;
    /// Returns a function that says whether the time slice that starts now has time left.
    fn start_time_slice() -> impl FnMut() -> bool;
    /// Whether the pool has no other task for this thread. If it has one, that task may be run now.
    fn pool_is_idle() -> bool;
    /// Queues `worker` in the pool that this thread belongs to.
    fn respawn(worker: Worker<Self>);
}

/// The methods of `AtomicU64` that the protocol uses.
pub(super) trait Atomic: Default {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn fetch_add(&self, value: u64, order: Ordering) -> u64;
    fn fetch_sub(&self, value: u64, order: Ordering) -> u64;
    fn fetch_and(&self, value: u64, order: Ordering) -> u64;
    fn fetch_update(&self, order: Ordering, update: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64>;
}

/// A mutex with a condition variable.
pub(super) trait Monitor: Default {
    fn lock(&self) -> impl DerefMut<Target = Option<Panic>>;
    /// Sleeps until `condition`, which is tested with the mutex held, is true.
    fn wait_until(&self, condition: impl Fn() -> bool);
    fn notify(&self);
}

/// Implements [`Atomic`] and [`Monitor`] for the types of those names in scope, which are std's or loom's.
macro_rules! impl_primitives {
    () => {
        impl Atomic for AtomicU64 {
            impl_primitives!(load() -> u64, store(value) -> ());
            impl_primitives!(fetch_add(value) -> u64, fetch_sub(value) -> u64, fetch_and(value) -> u64);

            fn fetch_update(&self, order: Ordering, update: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64> {
                AtomicU64::fetch_update(self, order, Ordering::SeqCst, update)
            }
        }

        impl Monitor for (Mutex<Option<Panic>>, Condvar) {
            fn lock(&self) -> impl std::ops::DerefMut<Target = Option<Panic>> {
                self.0.lock().unwrap_or_else(PoisonError::into_inner)
            }

            fn wait_until(&self, condition: impl Fn() -> bool) {
                let mut guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
                while !condition() {
                    guard = self.1.wait(guard).unwrap_or_else(PoisonError::into_inner);
                }
            }

            fn notify(&self) {
                self.1.notify_one();
            }
        }
    };
    ($($method:ident($($value:ident)?) -> $result:ty),*) => {$(
        #[inline]
        fn $method(&self, $($value: u64,)? order: Ordering) -> $result {
            AtomicU64::$method(self, $($value,)? order)
        }
    )*};
}
#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
pub(super) use impl_primitives;

impl_primitives!();

/// Workers that are tasks of a rayon pool.
pub(super) struct Rayon;

impl Runtime for Rayon {
    type Atomic = AtomicU64;
    type Monitor = (Mutex<Option<Panic>>, Condvar);
    type ThreadId = thread::ThreadId;

    fn thread_id() -> thread::ThreadId {
        thread::current().id()
    }

    fn spin_until(condition: impl Fn() -> bool) -> bool {
        let mut started = None;
        loop {
            // Reading the clock costs more than a poll, so it is read only once in a while.
            for _ in 0..64 {
                if condition() {
                    return true;
                }
                std::hint::spin_loop();
            }
            match started.get_or_insert_with(Instant::now).elapsed() {
                spun if spun > SPIN => return condition(),
                spun if spun > SPIN_WITHOUT_YIELDING => thread::yield_now(),
                _ => {}
            }
        }
    }

    fn start_time_slice() -> impl FnMut() -> bool {
        let started = Instant::now();
        move || started.elapsed() < TIME_SLICE
    }

    fn pool_is_idle() -> bool {
        thread_local!(static IS_YIELDING: Cell<bool> = const { Cell::new(false) });
        // The task that rayon runs may be another worker. If that one yielded too, they could pile up on the stack.
        if IS_YIELDING.replace(true) {
            return false;
        }
        let outcome = rayon::yield_now();
        IS_YIELDING.set(false);
        outcome == Some(rayon::Yield::Idle)
    }

    fn respawn(worker: Worker<Self>) {
        rayon::spawn(|| worker.run());
    }
}
