//! Wakes a future when the GPU has finished the work that it waits for.
//!
//! Drivers offer only blocking waits, and the app's executor must not block. So each GPU has one background thread,
//! which makes the blocking waits in order and calls each future's waker after its wait.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::Waker;

use crate::sync::lock;

/// The handle through which one future is woken. It holds the future's waker while a wait is pending.
#[derive(Clone, Default)]
pub(super) struct Alarm(Arc<Mutex<Option<Waker>>>);

/// The queue of the thread that waits for one GPU. The first wait starts the thread.
pub(super) struct Alarms(LazyLock<Sender<(Alarm, Wait)>>);

const THREAD_NAME: &str = "wgtensor-wait";

type Wait = Box<dyn FnOnce() + Send>;

impl Default for Alarms {
    fn default() -> Self {
        Self(LazyLock::new(|| {
            let (sender, alarms) = mpsc::channel::<(Alarm, Wait)>();
            let thread = std::thread::Builder::new().name(THREAD_NAME.into());
            let started = thread.spawn(move || {
                for (alarm, wait) in alarms {
                    wait();
                    alarm.ring();
                }
            });
            if let Err(cause) = started {
                log::warn!("no thread to wait for the device, so futures will spin: {cause}");
            }
            sender
        }))
    }
}

#[cfg(feature = "wgpu")]
impl Alarms {
    /// Blocks until the thread has finished and dropped every wait that was queued so far.
    pub fn settle(&self) {
        // A waker runs on the waiting thread and may drop the device there. That thread must not wait for itself.
        let is_elsewhere = std::thread::current().name() != Some(THREAD_NAME);
        if let Some(sender) = LazyLock::get(&self.0).filter(|_| is_elsewhere) {
            let (reached, hang_up) = mpsc::channel::<()>();
            drop(sender.send((Alarm::default(), Box::new(move || drop(reached)))));
            let _ = hang_up.recv();
        }
    }
}

impl Alarm {
    /// Runs `wait` on the thread and then wakes `waker`. If an earlier wait is still pending, only its waker is
    /// replaced.
    pub fn set(&self, alarms: &Alarms, waker: &Waker, wait: impl FnOnce() + Send + 'static) {
        let is_new = self.swap(Some(waker.clone())).is_none();
        if is_new && alarms.0.send((self.clone(), Box::new(wait))).is_err() {
            self.ring();
        }
    }

    fn ring(&self) {
        if let Some(waker) = self.swap(None) {
            waker.wake();
        }
    }

    fn swap(&self, waker: Option<Waker>) -> Option<Waker> {
        std::mem::replace(&mut lock(&self.0), waker)
    }
}
