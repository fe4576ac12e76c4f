//! Timing work on a device.

use std::time::{Duration, Instant};

use super::Tensor;
use crate::{Device, Result};

const WARM_UP: Duration = Duration::from_millis(50);
const MEASURING: Duration = Duration::from_millis(300);
const SAMPLES: std::ops::Range<usize> = 5..1000;

/// What [`Device::bench`] measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The middle sample, or the mean of the middle two.
    pub median: Duration,
    /// The fastest sample.
    pub min: Duration,
    /// The time of each run, in order.
    pub samples: Vec<Duration>,
    /// How many ops fell back to the CPU over those runs. Unless it is 0, the times are not the device's alone.
    pub fallbacks: u64,
}

impl Device {
    /// Times `work`, up to the moment when the device has finished the tensor that it returns.
    ///
    /// The first runs are not counted, since they compile and allocate. Then it takes at least 5 samples, for about 0.3 s.
    pub fn bench(&self, mut work: impl FnMut() -> Result<Tensor>) -> Result<Timing> {
        let mut sample = || {
            let start = Instant::now();
            let result = work()?;
            super::expect_device("bench", self, [&result])?;
            drop(result.eval()?);
            self.synchronize().map(|()| start.elapsed())
        };
        sample()?;
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            sample()?;
        }
        let (start, fallbacks) = (Instant::now(), self.stats().fallbacks);
        let mut samples = Vec::new();
        while samples.len() < SAMPLES.start || samples.len() < SAMPLES.end && start.elapsed() < MEASURING {
            samples.push(sample()?);
        }
        let mut sorted = samples.clone();
        sorted.sort_unstable();
        Ok(Timing {
            median: (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2,
            min: sorted[0],
            samples,
            fallbacks: self.stats().fallbacks - fallbacks,
        })
    }
}
