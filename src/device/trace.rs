//! A record of which ops ran, where and for how long.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::run::Route;
use super::{Api, Device, lock};
use crate::Result;

/// The ops that a device ran during [`Device::trace`]. It displays as a table by op, the costliest first.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// In the order that they ended.
    pub events: Vec<Event>,
}

/// One op of a [`Trace`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The op's name. Several elementwise ops in one launch are `fused`.
    pub op: String,
    /// Where it really ran.
    pub api: Api,
    /// Whether a tuned kernel ran in place of the op's shader.
    pub tuned: bool,
    /// Why it ran on the CPU in its device's place, if it did.
    pub fallback: Option<String>,
    /// From the start of the trace.
    pub start: Duration,
    /// Until the device had finished it, by the host's clock. A first run includes compiling.
    pub duration: Duration,
}

struct Recorder {
    start: Instant,
    events: Mutex<Vec<Event>>,
}

/// The traces that are being taken.
#[derive(Default)]
pub(super) struct Recorders {
    count: AtomicUsize,
    active: Mutex<Vec<Arc<Recorder>>>,
}

/// Ends a trace, also when its work panics.
struct Recording<'a>(&'a Recorders, Arc<Recorder>);

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        lock(&self.0.active).retain(|recorder| !Arc::ptr_eq(recorder, &self.1));
        self.0.count.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Device {
    /// Runs `work`, and records every thread's ops on this device meanwhile.
    ///
    /// It waits for each op in order to time it, so a GPU is slower under a trace. An elementwise op is recorded when
    /// it is evaluated: end `work` with [`Tensor::eval`](crate::Tensor::eval) or a read.
    pub fn trace<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<(R, Trace)> {
        self.synchronize()?;
        let recorders = &self.core.recorders;
        let recording = Recording(recorders, Arc::new(Recorder { start: Instant::now(), events: Mutex::default() }));
        recorders.count.fetch_add(1, Ordering::Relaxed);
        lock(&recorders.active).push(recording.1.clone());
        let result = work()?;
        let events = std::mem::take(&mut *lock(&recording.1.events));
        Ok((result, Trace { events }))
    }

    pub(super) fn traced(&self, op: &str, run: impl FnOnce() -> Result<Route>) -> Result<()> {
        let recorders = &self.core.recorders;
        if recorders.count.load(Ordering::Relaxed) == 0 {
            return run().map(drop);
        }
        self.synchronize()?;
        let start = Instant::now();
        let (api, tuned, fallback) = match run()? {
            Route::Shaders => (self.info().api, false, None),
            Route::Tuned => (self.info().api, true, None),
            Route::Fallback { reason, tuned } => (Api::Cpu, tuned, Some(reason)),
        };
        self.synchronize()?;
        let duration = start.elapsed();
        for recorder in &*lock(&recorders.active) {
            let start = start.saturating_duration_since(recorder.start);
            lock(&recorder.events).push(Event {
                op: op.into(),
                api,
                tuned,
                fallback: fallback.clone(),
                start,
                duration,
            });
        }
        Ok(())
    }
}

impl Trace {
    /// The events in Chrome's trace format, which Perfetto opens.
    pub fn to_chrome_json(&self) -> String {
        let event = |event: &Event| {
            serde_json::json!({
                "name": event.op, "cat": event.api.to_string(), "ph": "X", "pid": 0, "tid": 0,
                "ts": event.start.as_secs_f64() * 1e6, "dur": event.duration.as_secs_f64() * 1e6,
                "args": { "tuned": event.tuned, "fallback": event.fallback },
            })
        };
        serde_json::json!({ "traceEvents": self.events.iter().map(event).collect::<Vec<_>>() }).to_string()
    }
}

impl std::fmt::Display for Trace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut totals = std::collections::BTreeMap::<(&str, String), (usize, Duration)>::new();
        for event in &self.events {
            let how = [(event.tuned, ", tuned"), (event.fallback.is_some(), ", fallback")];
            let place = event.api.to_string()
                + &how.iter().filter(|(applies, _)| *applies).map(|(_, text)| *text).collect::<String>();
            let (calls, time) = totals.entry((&event.op, place)).or_default();
            (*calls, *time) = (*calls + 1, *time + event.duration);
        }
        let mut rows: Vec<_> = totals.into_iter().collect();
        rows.sort_by_key(|&(_, (_, time))| std::cmp::Reverse(time));
        let all = self.events.iter().map(|event| event.duration).sum::<Duration>().max(Duration::from_nanos(1));
        write!(f, "{:<18}{:<22}{:>7}{:>12}{:>8}", "op", "ran on", "calls", "ms", "share")?;
        rows.into_iter().try_for_each(|((op, place), (calls, time))| {
            write!(
                f,
                "\n{op:<18}{place:<22}{calls:>7}{:>12.3}{:>7.1}%",
                time.as_secs_f64() * 1e3,
                100.0 * time.div_duration_f64(all)
            )
        })
    }
}
