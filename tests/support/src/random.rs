//! What the tests of random programs and graphs share: a seeded generator, and the choice of seeds.

use std::ops::Range;

use super::{Outcome, fail, is_full_run};

/// SplitMix64. It is written here, so that no update of a dependency changes what a seed generates.
#[derive(Default)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn word(&mut self) -> u32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as u32
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.word() as usize % count
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}

/// The seeds that `WGTENSOR_TEST_SEEDS` names, or else the first `quick` of them, or in a full run the first `full`.
pub fn seeds(quick: u64, full: u64) -> Outcome<Range<u64>> {
    let Ok(range) = std::env::var("WGTENSOR_TEST_SEEDS") else {
        return Ok(0..if is_full_run() { full } else { quick });
    };
    match range.split_once("..") {
        Some((first, end)) => Ok(first.parse()?..end.parse()?),
        None => fail(format!("WGTENSOR_TEST_SEEDS is `{range}`, not FIRST..END")),
    }
}
