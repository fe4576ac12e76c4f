//! Decides from noisy samples whether any candidate beats the default.

/// A challenger must be faster by this fraction, beyond the spread of the samples.
const MARGIN: f64 = 0.03;
/// A challenger may take at most this many times the default's time on any one workload, since some users run little
/// else than that one.
const WORST_RATIO: f64 = 1.25;

/// The seconds that one run of a workload took in each round, in ascending order. There is at least one.
#[derive(Clone)]
pub(super) struct Samples(Vec<f64>);

impl Samples {
    pub fn new(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        Self(seconds)
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    /// How many samples at each end count as outliers.
    fn outliers(&self) -> usize {
        self.0.len() / 6
    }

    fn low(&self) -> f64 {
        self.0[self.outliers()]
    }

    fn high(&self) -> f64 {
        self.0[self.0.len() - 1 - self.outliers()]
    }
}

/// The geometric mean over the workloads, so that each counts alike whatever its size.
fn mean(workloads: &[Samples], statistic: fn(&Samples) -> f64) -> f64 {
    (workloads.iter().map(|samples| statistic(samples).ln()).sum::<f64>() / workloads.len() as f64).exp()
}

/// The index of the candidate to choose. Each has its samples for every workload, or `None` if it is ruled out.
///
/// The default stays unless another's slow rounds beat the default's fast ones. If the default is ruled out, the fastest
/// of the others is chosen.
pub(super) fn winner(candidates: &[Option<&[Samples]>], default: Option<usize>) -> Option<usize> {
    let incumbent = default.and_then(|default| candidates[default]);
    let beats_the_default = |challenger: &[Samples]| {
        incumbent.is_none_or(|incumbent| {
            mean(challenger, Samples::high) < (1.0 - MARGIN) * mean(incumbent, Samples::low)
                && challenger.iter().zip(incumbent).all(|(new, old)| new.median() <= WORST_RATIO * old.median())
        })
    };
    let timed =
        candidates.iter().enumerate().filter_map(|(at, samples)| Some((at, samples.filter(|it| !it.is_empty())?)));
    let better = timed.filter(|(_, samples)| beats_the_default(samples));
    let fastest = better.min_by(|a, b| mean(a.1, Samples::median).total_cmp(&mean(b.1, Samples::median)));
    fastest.map(|(at, _)| at).or(incumbent.and(default))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The winner, when the first candidate is the default. A candidate with no workloads is ruled out.
    fn choice(candidates: &[&[[f64; 7]]]) -> Option<usize> {
        let samples = |workloads: &&[[f64; 7]]| Vec::from_iter(workloads.iter().map(|it| Samples::new(it.to_vec())));
        let all = Vec::from_iter(candidates.iter().map(samples));
        winner(&Vec::from_iter(all.iter().map(|it| (!it.is_empty()).then_some(&it[..]))), Some(0))
    }

    #[test]
    fn the_default_stays_unless_it_is_beaten_by_more_than_the_noise() {
        assert_eq!(choice(&[&[[100.0; 7]], &[[98.0; 7]]]), Some(0));
        assert_eq!(choice(&[&[[100.0; 7]], &[[95.0; 7]], &[[90.0; 7]]]), Some(2));
        assert_eq!(choice(&[&[[100.0; 7]], &[[70.0, 70.0, 70.0, 70.0, 70.0, 99.0, 110.0]]]), Some(0));
        assert_eq!(choice(&[&[[60.0, 70.0, 100.0, 100.0, 100.0, 100.0, 100.0]], &[[80.0; 7]]]), Some(0));
        // One disturbed round decides nothing.
        assert_eq!(choice(&[&[[100.0; 7]], &[[70.0, 70.0, 70.0, 70.0, 70.0, 70.0, 500.0]]]), Some(1));
    }

    #[test]
    fn a_gain_on_one_workload_does_not_buy_a_large_loss_on_another() {
        assert_eq!(choice(&[&[[100.0; 7], [1.0; 7]], &[[10.0; 7], [1.5; 7]]]), Some(0));
        assert_eq!(choice(&[&[[100.0; 7], [1.0; 7]], &[[105.0; 7], [0.5; 7]]]), Some(1));
    }

    #[test]
    fn a_default_that_is_ruled_out_gives_way_to_the_fastest_of_the_rest() {
        assert_eq!(choice(&[&[], &[[300.0; 7]], &[[200.0; 7]]]), Some(2));
        assert_eq!(choice(&[&[], &[]]), None);
    }
}
