//! Spreads a list of items over a model's copies, with one thread for each device.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use super::Replicas;
use super::slots::{Method, Request};
use crate::{Device, ErrorKind, Result};

impl<M: Send + Sync> Replicas<M> {
    /// Calls `work` for each item, on whichever device is free, and gives the results in the items' order.
    ///
    /// An item whose device is lost or out of memory is tried on each other device, so `work` may see it more than
    /// once. A lost device gets no more items, and the tensors on it are gone: return values, not tensors.
    ///
    /// It uses the calling thread and, until it returns, one more for each further device. On a deadlock, as described
    /// at [`Self::lease`], each item that is left fails with [`Deadlock`](ErrorKind::Deadlock).
    pub fn map<T: Sync, R: Send>(
        &self,
        items: &[T],
        work: impl Fn(&M, &Device, &T) -> Result<R> + Sync,
    ) -> Vec<Result<R>> {
        let (next, request) = (AtomicUsize::new(0), self.slots().start_request(Method::Map));
        let serve = || {
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let result = |number| Some((number, self.attempt(&request, items.get(number)?, &work)));
            numbers.map_while(result).collect::<Vec<_>>()
        };
        let mut results = thread::scope(|scope| {
            // If a thread cannot start, the others do its share.
            let start = |_| {
                let builder = thread::Builder::new().name("wgtensor-map".into());
                builder.spawn_scoped(scope, serve).ok()
            };
            let helpers: Vec<_> = (1..self.devices().len().min(items.len())).filter_map(start).collect();
            let mut results = serve();
            for helper in helpers {
                results.extend(helper.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
            }
            results
        });
        results.sort_unstable_by_key(|(number, _)| *number);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Runs one item. While it fails because its device is lost or out of memory, it is retried on another device.
    fn attempt<T, R>(&self, request: &Request, item: &T, work: impl Fn(&M, &Device, &T) -> Result<R>) -> Result<R> {
        let (mut tried, mut last_fault) = (Vec::new(), None);
        loop {
            let lease = self.lease_in(request, &tried).map_err(|none_left| last_fault.take().unwrap_or(none_left))?;
            let device = lease.device();
            // GPU ops return before they have run, so wait: only then is the device free, and known not to have failed.
            match work(&lease, device, item).and_then(|result| device.synchronize().map(|()| result)) {
                Err(fault) if matches!(fault.kind(), ErrorKind::DeviceLost | ErrorKind::OutOfMemory) => {
                    log::debug!("an item failed on {device}, and goes to another device if there is one: {fault}");
                    last_fault = Some(fault);
                }
                outcome => return outcome,
            }
            tried.push(lease.slot);
        }
    }
}
