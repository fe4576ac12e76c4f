//! Timing contenders side by side. They take turns, so that a noisy machine slows them all alike.

use std::time::{Duration, Instant};

/// How long the contenders of one case run in all.
const BUDGET: Duration = Duration::from_secs(3);
/// How long one keeps the machine before the next takes over.
const TURN: Duration = Duration::from_millis(20);
const MIN_ROUNDS: usize = 5;

/// One way to do a case's work.
pub struct Contender<'a> {
    name: String,
    work: Box<dyn FnMut() -> wgtensor::Result<()> + 'a>,
}

impl<'a> Contender<'a> {
    /// `work` returns once its result is complete.
    pub fn new(name: impl Into<String>, work: impl FnMut() -> wgtensor::Result<()> + 'a) -> Self {
        Self { name: name.into(), work: Box::new(work) }
    }
}

/// What one contender took.
pub struct Reading {
    pub name: String,
    pub median: Duration,
}

impl Reading {
    pub fn milliseconds(&self) -> f64 {
        self.median.as_secs_f64() * 1e3
    }
}

/// Times the contenders, and gives their readings in the same order.
pub fn race(mut contenders: Vec<Contender>) -> wgtensor::Result<Vec<Reading>> {
    let mut samples = vec![Vec::new(); contenders.len()];
    let (started, mut rounds) = (Instant::now(), 0);
    while rounds < MIN_ROUNDS || started.elapsed() < BUDGET {
        for (contender, samples) in contenders.iter_mut().zip(&mut samples) {
            // The first run of a turn finds another's data in the caches, and is not counted.
            (contender.work)()?;
            let turn = Instant::now();
            while turn.elapsed() < TURN {
                let run = Instant::now();
                (contender.work)()?;
                samples.push(run.elapsed());
            }
        }
        rounds += 1;
    }
    let readings = contenders.into_iter().zip(samples).map(|(contender, mut samples)| {
        samples.sort();
        Reading { name: contender.name, median: samples[samples.len() / 2] }
    });
    Ok(readings.collect())
}
