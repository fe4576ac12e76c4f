//! A seeded search for filters and images on which an output of Winograd's method passes the guard, yet is too far off.

use super::tests::{Case, FLAT, same};
use super::winograd;
use crate::backend::cpu::tuned::testing::noise;
use crate::tests::is_full_run;

const SIDE: usize = 12;

/// Draws from [`noise`], as numbers in -1 to 1.
struct Dice(u64);

impl Dice {
    fn many(&mut self, len: usize) -> Vec<f32> {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        noise(len + 2, self.0 ^ self.0 >> 29).split_off(2)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[((self.many(1)[0] + 1.0) / 2.0 * choices.len() as f32) as usize]
    }

    /// `[count, channels, positions]`, of one kind and with some of the traits that are hard on the method. If the
    /// first channel is made to dominate, the last may be that times `mirror`.
    fn array(&mut self, [count, channels, positions]: [usize; 3], mirror: f32) -> Vec<f32> {
        let len = count * channels * positions;
        let channel_of = |at: usize| at / positions % channels;
        let position_of = |at: usize| at / positions / channels * positions + at % positions;
        let (random, by_position) = (self.many(len), self.many(count * positions));
        let (kind, jitter) = (self.pick(&[0, 1, 2, 3, 4, 5, 6, 7]), self.pick(&[1e-3, 1e-2, 0.1]));
        let value = |at: usize| match kind {
            0 => random[at],
            1 => random[at].abs(),
            2 => (random[at] - 0.7).max(0.0),
            3 => 0.1,
            4 => 0.1_f32.copysign(random[at]),
            5 => (1.5 * random[at] + 1.5).floor() * 0.3,
            6 => by_position[position_of(at)],
            _ => by_position[position_of(at)] * (1.0 + jitter * random[at]),
        };
        let mut values: Vec<f32> = (0..len).map(value).collect();

        for change in 0..6 {
            if self.pick(&[0, 1, 2, 3]) > 0 {
                continue;
            }
            let (random, spread) = (self.many(len), self.pick(&[1.0, 2.0, 4.0, 8.0]));
            let (kept, negated) = (self.pick(&[0.5, 0.1, 0.02]), self.pick(&[-1.0, -1.01]));
            let factor = |at: usize| match change {
                0 => (spread * random[channel_of(at)]).exp(),
                1 => (spread * random[position_of(at)]).exp(),
                2 => (spread * random[at]).exp(),
                3 => f32::from(random[at].abs() < kept),
                4 if channel_of(at) >= channels / 2 => negated,
                5 if channel_of(at) % 2 == 1 => negated,
                _ => 1.0,
            };
            values.iter_mut().enumerate().for_each(|(at, value)| *value *= factor(at));
        }
        if self.pick(&[true, false, false]) {
            let (gain, last) = (self.pick(&[3.0, 10.0, 30.0, 100.0, 1e3, 1e5]), self.pick(&[0.0, mirror, mirror]));
            for first in (0..len).filter(|&at| channel_of(at) == 0) {
                values[first] *= gain;
                values[first + (channels - 1) * positions] = values[first] * last;
            }
        }
        values
    }
}

#[test]
fn winograd_keeps_within_its_bound_on_hostile_data() {
    for seed in 0..if is_full_run() { 2000 } else { 60 } {
        let mut dice = Dice(seed << 32);
        let (channels, filters) = (dice.pick(&[32, 45, 64, 128, 256]), dice.pick(&[16, 20]));
        // The input is channels-first, and there is no epilogue.
        let mut case = Case::new([1, channels, filters], [FLAT, same(SIDE), same(SIDE)], false, 0);
        assert!(winograd::suits(&case.geometry), "{:?}", case.geometry);
        case.weight = dice.array([filters, channels, 9], -1.0);
        case.input = dice.array([case.geometry.images, channels, SIDE * SIDE], 1.0);
        case.check_within(winograd::MAX_ERROR.into(), &format!("seed {seed}"));
    }
}

/// The guard looks for repeats only one and two channels back. Here the weights repeat every three and cancel in the
/// second half, and the pixels that lie just outside some windows are far larger than the rest.
#[test]
fn winograd_keeps_within_its_bound_on_many_channels_that_repeat() {
    for channels in [1024, 2688] {
        let mut dice = Dice(channels as u64);
        for gain in [100.0, 300.0, 500.0, 800.0] {
            let mut case = Case::new([1, channels, 16], [FLAT, same(SIDE), same(SIDE)], false, 0);
            assert_eq!(winograd::suits(&case.geometry), channels == 1024, "{:?}", case.geometry);
            let (periods, pixels, half) = (dice.many(16 * 3), dice.many(SIDE * SIDE), channels / 2);
            for (at, weight) in case.weight.iter_mut().enumerate() {
                let (filter, channel) = (at / 9 / channels, at / 9 % channels);
                let sign = if channel < half { 1.0 } else { -1.0 };
                *weight = sign * (0.9 + 0.1 * periods[3 * filter + channel % half % 3]);
            }
            for (at, input) in case.input.iter_mut().enumerate() {
                let is_large = at % 4 == 3 && at / SIDE % 4 == 3;
                *input = (0.75 + 0.25 * pixels[at % (SIDE * SIDE)]) * if is_large { gain } else { 1.0 };
            }
            case.check_within(winograd::MAX_ERROR.into(), &format!("{channels} channels, a gain of {gain}"));
        }
    }
}
