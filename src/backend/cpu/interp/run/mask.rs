//! The mask of active lanes, and the set operations that control flow needs.
//!
//! A lane is one shader invocation, and a batch is the lanes that run each instruction together. A lane is inactive
//! while the batch runs a branch that the lane did not take. `docs/interpreter.md` describes the whole scheme.

use super::value::{LaneExecutor, Value};
use crate::backend::cpu::interp::lane_op::CHUNK;
use crate::backend::cpu::interp::{MAX_LANES, operators};

#[derive(Clone)]
pub(super) struct Mask {
    /// The number of active lanes.
    pub active: usize,
    /// 1 in each active lane and 0 in the others. It is uniform if all lanes agree, so such a mask costs nothing.
    /// Otherwise it is an array: it is never affine.
    pub lanes: Value,
}

impl Mask {
    pub const NONE: Self = Self { active: 0, lanes: Value::Uniform(0) };

    pub fn all(active: usize) -> Self {
        Self { active, lanes: Value::Uniform(1) }
    }

    /// Returns the mask, and leaves no lane active.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::NONE)
    }

    /// The numbers of the active lanes, in a batch of `batch_len` lanes.
    pub fn iter(&self, batch_len: usize) -> impl Iterator<Item = usize> {
        let words = self.lanes.words();
        (0..batch_len).filter(move |&lane| words.map_or(self.active > 0, |words| words[lane] != 0))
    }

    /// Visits the active lanes. It is faster than [`Self::iter`]: it turns each chunk into a bit set, so there is no
    /// branch to mispredict for each lane, and it stops at the last active one.
    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(usize)) {
        let Some(words) = self.lanes.words() else {
            // The `min` here and the `% CHUNK` below change no value. They show the optimiser that a lane is below
            // `MAX_LANES`, so that it can drop the bounds checks in `visit`.
            for lane in 0..self.active.min(MAX_LANES) {
                visit(lane);
            }
            return;
        };
        let mut left = self.active;
        for first in (0..MAX_LANES / CHUNK).map(|chunk| chunk * CHUNK) {
            let mut on = 0_u32;
            for lane in 0..CHUNK {
                // Negation turns a word of 1 into all ones, of which the `&` keeps this lane's bit.
                on |= words[first + lane].wrapping_neg() & 1 << lane;
            }
            while on != 0 {
                visit(first + on.trailing_zeros() as usize % CHUNK);
                (on, left) = (on & (on - 1), left - 1);
                if left == 0 {
                    return;
                }
            }
        }
    }
}

// In these methods `self.count` is the number of lanes in the batch. `apply` always takes three arguments, so a binary
// op is given its second one again as the third, which it ignores.
impl LaneExecutor {
    /// The lanes of `mask` where `condition` holds.
    pub fn restrict(&mut self, mask: &Mask, condition: &Value) -> Mask {
        let both = self.apply(operators::AND, [&mask.lanes, condition, condition]);
        // Under a full mask, `AND` returns `condition` in whichever form it has. The other methods combine only masks,
        // so they cannot meet an affine value.
        let lanes = if matches!(both, Value::Affine(_)) { self.materialize(&both) } else { both };
        let active = match lanes.words() {
            Some(words) => self.isa.vectorize(
                #[inline(always)]
                || sum(&words[..self.count]) as usize,
            ),
            // The value is uniform, so lane 0 speaks for all. `false` says that it is not 64 bits wide.
            None => lanes.lane(0, false) as usize * self.count,
        };
        self.mask(active, lanes)
    }

    /// The difference `mask - part`, where `part` is a subset of `mask`.
    pub fn without(&mut self, mask: &Mask, part: &Mask) -> Mask {
        let lanes = self.apply(operators::SUBTRACT, [&mask.lanes, &part.lanes, &part.lanes]);
        self.mask(mask.active - part.active, lanes)
    }

    /// The union of two disjoint masks.
    #[inline]
    pub fn join(&mut self, a: Mask, b: Mask) -> Mask {
        if a.active == 0 || b.active == 0 {
            return if a.active == 0 { b } else { a };
        }
        let active = a.active + b.active;
        let joined = match active == self.count {
            true => Mask::all(active),
            false => Mask { active, lanes: self.apply(operators::OR, [&a.lanes, &b.lanes, &b.lanes]) },
        };
        self.recycle(a.lanes);
        self.recycle(b.lanes);
        joined
    }

    /// Makes a mask with `active` lanes on, in the uniform form if that is all or none of them.
    fn mask(&mut self, active: usize, lanes: Value) -> Mask {
        if active != 0 && active != self.count {
            return Mask { active, lanes };
        }
        self.recycle(lanes);
        if active == 0 { Mask::NONE } else { Mask::all(active) }
    }
}

/// This is a plain loop because `fold` is not always inlined, and would then be compiled without SIMD.
#[inline(always)]
fn sum(words: &[u32]) -> u32 {
    let mut sum = 0_u32;
    for &word in words {
        sum = sum.wrapping_add(word);
    }
    sum
}
