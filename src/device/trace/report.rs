//! A finished trace, and its output as a table or as Chrome's JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Api;

/// The ops that a device ran during [`Device::trace`](crate::Device::trace).
///
/// It displays as a table by op, the costliest first, and then a line for each reason that a fusion was declined.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// In the order that they started.
    pub events: Vec<Event>,
    /// The fused nodes of ONNX models that ran unfused. The ops that ran in their place are among the events.
    pub declined_fusions: Vec<DeclinedFusion>,
    /// Whether the GPU timed its own launches, by timestamp queries or CUDA events.
    ///
    /// If not, and for an op that fell back, a duration is the host's and includes any compiling.
    pub device_clock: bool,
}

/// One op of a [`Trace`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The op's name. Several elementwise ops in one launch are `fused`.
    pub op: String,
    /// The API that the op ran on, which is the CPU if it fell back.
    pub api: Api,
    /// Whether a tuned kernel ran in place of the op's shader.
    pub tuned: bool,
    /// Why the op fell back to the CPU, if it did.
    pub fallback: Option<String>,
    /// From the start of the trace.
    pub start: Duration,
    /// How long it ran: see [`Trace::device_clock`].
    pub duration: Duration,
}

/// A fused node of an ONNX model that ran unfused, in whole or in part. That costs time, and gives the same answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeclinedFusion {
    /// The operators that were fused, and the name of the last node or of its output.
    pub node: String,
    /// Why the fused op could not run.
    pub reason: String,
    /// From the start of the trace.
    pub start: Duration,
}

impl Trace {
    /// The events in Chrome's trace format, which Perfetto opens.
    pub fn to_chrome_json(&self) -> String {
        // A viewer shows events that overlap on one track as nested calls, so each event goes on the first free track.
        let mut busy_until: Vec<Duration> = Vec::new();
        let event = |event: &Event| {
            let track = busy_until.iter().position(|&end| end <= event.start).unwrap_or(busy_until.len());
            busy_until.resize(busy_until.len().max(track + 1), Duration::ZERO);
            busy_until[track] = event.start.saturating_add(event.duration);
            serde_json::json!({
                "name": event.op, "cat": event.api.to_string(), "ph": "X", "pid": 0, "tid": track,
                "ts": event.start.as_secs_f64() * 1e6, "dur": event.duration.as_secs_f64() * 1e6,
                "args": { "tuned": event.tuned, "fallback": event.fallback },
            })
        };
        let instant = |declined: &DeclinedFusion| {
            serde_json::json!({
                "name": "declined fusion", "ph": "i", "pid": 0, "tid": 0, "ts": declined.start.as_secs_f64() * 1e6,
                "args": { "node": declined.node, "reason": declined.reason },
            })
        };
        let events = self.events.iter().map(event).chain(self.declined_fusions.iter().map(instant));
        serde_json::json!({ "traceEvents": events.collect::<Vec<_>>() }).to_string()
    }
}

impl std::fmt::Display for Trace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut totals = BTreeMap::<(&str, String), (usize, Duration)>::new();
        for event in &self.events {
            let tuned = if event.tuned { ", tuned" } else { "" };
            let fallback = if event.fallback.is_some() { ", fallback" } else { "" };
            let place = format!("{}{tuned}{fallback}", event.api);
            let (calls, time) = totals.entry((&event.op, place)).or_default();
            (*calls, *time) = (*calls + 1, *time + event.duration);
        }
        let mut rows: Vec<_> = totals.into_iter().collect();
        rows.sort_by_key(|&(_, (_, time))| std::cmp::Reverse(time));
        let all = self.events.iter().map(|event| event.duration).sum::<Duration>().max(Duration::from_nanos(1));
        let width = self.events.iter().map(|event| event.op.chars().count()).fold(16, usize::max);
        // A user's kernel may have any name, and `format!` panics at a width past `u16::MAX`.
        let width = width.min(80);
        let unit = if self.device_clock { "device ms" } else { "ms" };
        write!(f, "{:<width$}  {:<22}{:>7}{unit:>12}{:>8}", "op", "ran on", "calls", "share")?;
        rows.into_iter().try_for_each(|((op, place), (calls, time))| {
            write!(
                f,
                "\n{op:<width$}  {place:<22}{calls:>7}{:>12.3}{:>7.1}%",
                time.as_secs_f64() * 1e3,
                100.0 * time.div_duration_f64(all)
            )
        })?;
        let mut by_reason = BTreeMap::<&str, (usize, &str)>::new();
        for declined in &self.declined_fusions {
            by_reason.entry(&declined.reason).or_insert((0, &declined.node)).0 += 1;
        }
        by_reason
            .into_iter()
            .try_for_each(|(reason, (count, first))| write!(f, "\nnot fused ({count}): {reason}; the first is {first}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trace(events: &[(&str, u64, u64)]) -> Trace {
        let event = |&(op, start, length): &(&str, u64, u64)| Event {
            op: op.into(),
            api: Api::Cpu,
            tuned: op == "matmul",
            fallback: None,
            start: Duration::from_millis(start),
            duration: Duration::from_millis(length),
        };
        Trace { events: events.iter().map(event).collect(), ..Trace::default() }
    }

    #[test]
    fn the_table_sums_each_op_and_puts_the_costliest_first() {
        let table = trace(&[("add", 0, 1), ("matmul", 1, 2), ("matmul", 3, 1)]).to_string();
        let rows: Vec<String> = table.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect();
        assert_eq!(rows, ["op ran on calls ms share", "matmul CPU, tuned 2 3.000 75.0%", "add CPU 1 1.000 25.0%"]);
    }

    #[test]
    fn the_table_takes_a_name_of_any_length() {
        let name = "k".repeat(70_000);
        assert!(trace(&[(&name, 0, 1)]).to_string().contains(&format!("\n{name}  CPU ")));
    }

    #[test]
    fn events_that_overlap_get_tracks_of_their_own() {
        let json = trace(&[("a", 0, 5), ("b", 1, 1), ("c", 2, 9), ("d", 5, 1)]).to_chrome_json();
        let json: serde_json::Value = serde_json::from_str(&json).unwrap();
        let events = json["traceEvents"].as_array().unwrap();
        assert_eq!(Vec::from_iter(events.iter().map(|event| event["tid"].as_u64().unwrap())), [0, 1, 1, 0]);
        assert_eq!([&events[2]["ts"], &events[2]["dur"]], [2000.0, 9000.0]);
    }
}
