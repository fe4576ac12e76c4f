//! Runs work on a thread of its own and gives a future of its result, for the rare asynchronous read that cannot start
//! without waiting for the device.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use crate::sync::lock;

/// The state that the work and its future share.
struct Handoff<T> {
    outcome: Option<T>,
    waker: Option<Waker>,
}

/// Starts `work` at once. It runs on a new thread if it `may_wait` and a thread can be spawned, and otherwise on this
/// one.
pub(super) fn start<T: Send + 'static, F>(may_wait: bool, work: F) -> impl Future<Output = T> + Send + 'static
where
    F: Fn() -> T + Clone + Send + 'static,
{
    let handoff = Arc::new(Mutex::new(Handoff { outcome: None, waker: None }));
    let filled = Arc::clone(&handoff);
    let run = move || {
        let outcome = Some(work());
        // `work` holds the device, so it is dropped before the future wakes. Otherwise this thread could be the last
        // holder, and destroy the device while the process exits.
        drop(work);
        let Handoff { waker, .. } = std::mem::replace(&mut *lock(&filled), Handoff { outcome, waker: None });
        waker.into_iter().for_each(Waker::wake);
    };
    if !may_wait || std::thread::Builder::new().name("wgtensor-read".into()).spawn(run.clone()).is_err() {
        run();
    }
    std::future::poll_fn(move |context| {
        let Handoff { outcome, waker } = &mut *lock(&handoff);
        *waker = outcome.is_none().then(|| context.waker().clone());
        outcome.take().map_or(Poll::Pending, Poll::Ready)
    })
}
