//! Times: their units, how the command line gives one, and statistics of samples.

use std::time::Duration;

pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

/// Parses a time on the command line: a number of seconds, or one with a unit.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let written = || humantime::parse_duration(text).ok();
    let duration = text.trim().parse().map_or_else(|_| written(), |seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or_else(|| "give a time above 0, such as 5, 0.5 or 1min".into())
}

/// The quantile at `share`, from 0 to 1, interpolated between the two nearest samples. `samples` must not be empty.
pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = share * (sorted.len() - 1) as f64;
    let [below, above] = [position.floor(), position.ceil()].map(|position| sorted[position as usize]);
    below + (above - below) * position.fract()
}

pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}
