//! A future for the rare work that cannot be started without waiting for the device.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use crate::sync::lock;

/// Where the work leaves its outcome, and the future says whom to wake.
struct Slot<T> {
    outcome: Option<T>,
    waker: Option<Waker>,
}

/// Starts `work` at once: on a thread of its own if it `may_wait` and one can be had, and otherwise on this one.
pub(super) fn start<T: Send + 'static, F>(may_wait: bool, work: F) -> impl Future<Output = T> + Send + 'static
where
    F: Fn() -> T + Clone + Send + 'static,
{
    let slot = Arc::new(Mutex::new(Slot { outcome: None, waker: None }));
    let filled = Arc::clone(&slot);
    let run = move || {
        let outcome = Some(work());
        // Before anyone is woken, or this thread could be left to destroy the device while the process exits.
        drop(work);
        let Slot { waker, .. } = std::mem::replace(&mut *lock(&filled), Slot { outcome, waker: None });
        waker.into_iter().for_each(Waker::wake);
    };
    if !may_wait || std::thread::Builder::new().name("wgtensor-read".into()).spawn(run.clone()).is_err() {
        run();
    }
    std::future::poll_fn(move |context| {
        let Slot { outcome, waker } = &mut *lock(&slot);
        *waker = outcome.is_none().then(|| context.waker().clone());
        outcome.take().map_or(Poll::Pending, Poll::Ready)
    })
}
