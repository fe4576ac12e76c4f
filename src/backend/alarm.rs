//! Wakes a future when a GPU has got far enough, from a thread that does the waiting for it.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::Waker;

use crate::sync::lock;

/// One future's place among [`Alarms`]. It holds a waker while a wait for it is pending.
#[derive(Clone, Default)]
pub(super) struct Alarm(Arc<Mutex<Option<Waker>>>);

/// The thread that waits for one GPU on behalf of futures, started by the first of them.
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
    /// Returns once the thread has dropped every wait that was set so far.
    pub fn settle(&self) {
        // A waker may drop anything on that very thread.
        let is_elsewhere = std::thread::current().name() != Some(THREAD_NAME);
        if let Some(sender) = LazyLock::get(&self.0).filter(|_| is_elsewhere) {
            let (reached, hang_up) = mpsc::channel::<()>();
            drop(sender.send((Alarm::default(), Box::new(move || drop(reached)))));
            let _ = hang_up.recv();
        }
    }
}

impl Alarm {
    /// Has `waker` woken once `wait` returns. While an earlier wait is pending, this only changes its waker.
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
        let mut slot = lock(&self.0);
        std::mem::replace(&mut slot, waker)
    }
}
