//! Times several implementations of the same work. Their runs are interleaved, so that a noisy machine slows them all
//! alike.

use std::time::{Duration, Instant};

/// How long the candidates of one case run in all.
const BUDGET: Duration = Duration::from_secs(3);
/// How long one candidate runs before the next takes over.
const TURN: Duration = Duration::from_millis(20);
const MIN_ROUNDS: usize = 5;

/// One implementation of a case's work.
pub struct Candidate<'a> {
    name: String,
    work: Box<dyn FnMut() -> wgtensor::Result<()> + 'a>,
}

impl<'a> Candidate<'a> {
    /// `work` returns once its result is complete.
    pub fn new(name: impl Into<String>, work: impl FnMut() -> wgtensor::Result<()> + 'a) -> Self {
        Self { name: name.into(), work: Box::new(work) }
    }
}

/// One candidate's median time.
pub struct Timing {
    pub name: String,
    pub median: Duration,
}

impl Timing {
    pub fn milliseconds(&self) -> f64 {
        self.median.as_secs_f64() * 1e3
    }
}

/// Times the candidates, and gives their timings in the same order.
pub fn interleave(mut candidates: Vec<Candidate>) -> wgtensor::Result<Vec<Timing>> {
    let mut samples = vec![Vec::new(); candidates.len()];
    let (started, mut rounds) = (Instant::now(), 0);
    while rounds < MIN_ROUNDS || started.elapsed() < BUDGET {
        for (candidate, samples) in candidates.iter_mut().zip(&mut samples) {
            // The first run of a turn is not counted, because the caches still hold another candidate's data.
            (candidate.work)()?;
            let turn = Instant::now();
            while turn.elapsed() < TURN {
                let run = Instant::now();
                (candidate.work)()?;
                samples.push(run.elapsed());
            }
        }
        rounds += 1;
    }
    let timings = candidates.into_iter().zip(samples).map(|(candidate, mut samples)| {
        samples.sort();
        Timing { name: candidate.name, median: samples[samples.len() / 2] }
    });
    Ok(timings.collect())
}
