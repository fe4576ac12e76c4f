//! Records which ops ran, where and for how long.
//!
//! The host times each op. If the backend has a clock, it also times each launch, and those times replace the host's
//! when the trace ends. Several traces may be taken at once, from different threads.

mod report;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

pub use self::report::{DeclinedFusion, Event, Trace};
use super::run::Route;
use super::{Api, Device};
use crate::Result;
use crate::backend::clock::{Clock, Lap};
use crate::sync::lock;

/// One trace that is being taken.
struct Recorder {
    start: Instant,
    entries: Mutex<Vec<RecordedOp>>,
    declined_fusions: Mutex<Vec<DeclinedFusion>>,
}

/// An op as the host timed it, with what is needed to find the device's own times for it.
struct RecordedOp {
    event: Event,
    thread: ThreadId,
    /// The laps that were recorded during the op. The op's own launches are those that `thread` made.
    laps: Range<usize>,
}

/// The traces that are being taken. The device's clock runs while there is one.
#[derive(Default)]
pub(super) struct Recorders {
    any: AtomicBool,
    active: Mutex<Vec<Arc<Recorder>>>,
}

/// A guard that ends a trace when it is dropped, even if the traced work fails or panics.
struct Recording<'a>(&'a Device, Arc<Recorder>);

impl<'a> Recording<'a> {
    fn start(device: &'a Device) -> Result<Self> {
        let recorders = &device.core.recorders;
        let mut active = lock(&recorders.active);
        if active.is_empty() {
            device.with_room("trace", || device.clock().map_or(Ok(()), Clock::start))?;
        }
        let (entries, declined_fusions) = Default::default();
        let recorder = Arc::new(Recorder { start: Instant::now(), entries, declined_fusions });
        active.push(recorder.clone());
        recorders.any.store(true, Ordering::Relaxed);
        Ok(Self(device, recorder))
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        let recorders = &self.0.core.recorders;
        let mut active = lock(&recorders.active);
        active.retain(|recorder| !Arc::ptr_eq(recorder, &self.1));
        if active.is_empty() {
            recorders.any.store(false, Ordering::Relaxed);
            self.0.clock().into_iter().for_each(Clock::stop);
        }
    }
}

impl Device {
    /// Runs `work`, and records every thread's ops on this device meanwhile.
    ///
    /// A GPU times its own launches where it can. Otherwise the host waits for each op in order to time it. An
    /// elementwise op is recorded when it is evaluated: end `work` with [`Tensor::eval`](crate::Tensor::eval) or a read.
    ///
    /// ```
    /// let device = wgtensor::Device::auto()?;
    /// let x = wgtensor::Tensor::randn([64, 64], 1, &device)?;
    /// let (_, trace) = device.trace(|| x.matmul(&x)?.relu()?.sum(..))?;
    /// println!("{trace}");
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn trace<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<(R, Trace)> {
        self.synchronize()?;
        let recording = Recording::start(self)?;
        let result = work()?;
        let entries = std::mem::take(&mut *lock(&recording.1.entries));
        let declined_fusions = std::mem::take(&mut *lock(&recording.1.declined_fusions));
        let laps = self.with_room("trace", || self.clock().map(Clock::read).transpose())?;
        let events = timeline(entries, laps.as_deref().unwrap_or_default());
        Ok((result, Trace { events, declined_fusions, device_clock: laps.is_some() }))
    }

    /// Runs an op, and records it in each trace that is being taken.
    pub(super) fn traced(&self, op: &str, run: impl FnOnce() -> Result<Route>) -> Result<()> {
        let recorders = &self.core.recorders;
        if !self.is_traced() {
            return run().map(drop);
        }
        // A trace that begins during this op does not record it, because that trace may have restarted the count of
        // laps.
        let listening = lock(&recorders.active).clone();
        let checkpoint = || self.clock().map_or_else(|| self.synchronize().map(|()| 0), |clock| Ok(clock.laps()));
        let (first_lap, start) = (checkpoint()?, Instant::now());
        let (api, tuned, fallback) = match run()? {
            Route::Shaders => (self.info().api, false, None),
            Route::Tuned => (self.info().api, true, None),
            Route::Fallback { reason, tuned } => (Api::Cpu, tuned, Some(reason)),
        };
        let (laps, duration) = (first_lap..checkpoint()?, start.elapsed());
        for recorder in listening {
            let start = start.saturating_duration_since(recorder.start);
            let event = Event { op: op.into(), api, tuned, fallback: fallback.clone(), start, duration };
            lock(&recorder.entries).push(RecordedOp { event, thread: thread::current().id(), laps: laps.clone() });
        }
        Ok(())
    }

    /// Counts a fused node that runs unfused, and adds it to the traces that are being taken.
    pub(crate) fn record_declined_fusion(&self, node: &str, reason: &str) {
        self.count(|counters| &counters.declined_fusions, 1);
        if self.is_traced() {
            for recorder in lock(&self.core.recorders.active).iter() {
                let declined =
                    DeclinedFusion { node: node.into(), reason: reason.into(), start: recorder.start.elapsed() };
                lock(&recorder.declined_fusions).push(declined);
            }
        }
    }

    /// Whether a trace is making the host wait for each op on a GPU.
    pub(crate) fn waits_for_trace(&self) -> bool {
        self.is_traced() && self.clock().is_none() && self.info().api != Api::Cpu
    }

    #[inline]
    fn is_traced(&self) -> bool {
        self.core.recorders.any.load(Ordering::Relaxed) && self.dry_run().is_none()
    }

    fn clock(&self) -> Option<&dyn Clock> {
        self.core.backend.clock()
    }
}

/// The events in order of their starts. An op that made launches gets the device's times in place of the host's.
fn timeline(entries: Vec<RecordedOp>, laps: &[Lap]) -> Vec<Event> {
    let on_device = |entry: &RecordedOp| {
        let own = || laps.get(entry.laps.clone()).into_iter().flatten().filter(|lap| lap.thread == entry.thread);
        let duration: Duration = own().map(|lap| lap.span.end.saturating_sub(lap.span.start)).sum();
        own().next().map(|first| (first.span.start, duration))
    };
    // The two clocks share no origin. Shift the device's times to be as early as possible without any op starting
    // before the host called it.
    let nanoseconds = |time: Duration| time.as_nanos() as i128;
    let lead =
        |entry: &RecordedOp| on_device(entry).map(|(start, _)| nanoseconds(entry.event.start) - nanoseconds(start));
    let shift = entries.iter().filter_map(lead).max().unwrap_or(0);
    let event = |entry: RecordedOp| match on_device(&entry) {
        Some((start, duration)) => {
            Event { start: Duration::from_nanos((nanoseconds(start) + shift) as u64), duration, ..entry.event }
        }
        None => entry.event,
    };
    let mut events: Vec<Event> = entries.into_iter().map(event).collect();
    events.sort_by_key(|event| event.start);
    events
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_op_gets_the_sum_of_its_own_threads_laps_and_never_starts_before_its_call() {
        let ms = Duration::from_millis;
        let (me, other) = (thread::current().id(), thread::spawn(|| thread::current().id()).join().unwrap());
        let laps = [(me, 100, 102), (other, 102, 109), (me, 110, 113)];
        let laps = laps.map(|(thread, start, end)| Lap { thread, span: ms(start)..ms(end) });
        let entry = |op: &str, thread, called, laps| {
            let (start, duration) = (ms(called), ms(50));
            RecordedOp {
                event: Event { op: op.into(), api: Api::Cuda, tuned: false, fallback: None, start, duration },
                thread,
                laps,
            }
        };
        let entries = vec![entry("between", other, 5, 1..2), entry("split", me, 1, 0..3), entry("host", me, 20, 3..3)];
        let events = timeline(entries, &laps);
        let times = Vec::from_iter(events.iter().map(|event| (event.op.as_str(), event.start, event.duration)));
        assert_eq!(times, [("split", ms(3), ms(5)), ("between", ms(5), ms(7)), ("host", ms(20), ms(50))]);
    }
}
