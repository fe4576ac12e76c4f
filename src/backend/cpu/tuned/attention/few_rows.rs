//! Attention for a group of few rows, as in decoding. Keys and values are read in place, once, and the softmax has a
//! key in each lane.

use std::ops::Range;

use super::operands::{RowIndex, SoftmaxState};
use super::streaming::KeyBlock;
use super::{Attention, GroupTask, GroupTasks, LEAST_SCORE, weight};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload};
use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::matrix::{Target, copy_block};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// The most rows for this kernel. With more, the tiled kernel fills enough of its lanes to be faster.
pub(super) const MAX_ROWS: usize = 6;
/// The keys of a block, which is also the length of an unblocked sum.
const KEY_BLOCK: usize = 64;
/// A multiply-add here takes about as long as this many of the tiled kernel's.
const PRODUCT_COST: usize = 4;
/// The KV cache is seldom in the CPU's caches, so reading an element takes about as long as this many multiply-adds.
const READING_COST: usize = 16;

/// # Safety
/// The contract of [`GroupTasks::compute`] holds, a group has at most [`MAX_ROWS`] rows, and the keys and values have
/// contiguous rows.
pub(super) unsafe fn compute(engine: Engine, tasks: GroupTasks) -> Result<()> {
    let (attention, rows) = (tasks.attention, tasks.attention.rows());
    let [size, value_size] = [attention.size, attention.value_size].map(|size| size.next_multiple_of(MAX_LANES));
    let widths = [size, KEY_BLOCK, value_size, KEY_BLOCK];
    let load = Workload {
        op: attention.op,
        units: tasks.count,
        unit_cost: ((PRODUCT_COST * rows + READING_COST) * (size + value_size)).saturating_mul(tasks.keys),
        scratch: rows * widths.iter().sum::<usize>(),
    };
    engine.spread(load, &|units, mut scratch| {
        let [q, scores, results, mask] = widths.map(|width| {
            let panel = Target::new(scratch, width);
            scratch = panel.at(rows, 0).start;
            panel
        });
        let panels = RowPanels { isa: engine.isa, q, scores, results, mask: mask.start };
        for unit in units.flatten() {
            // SAFETY: the panels were cut from this thread's scratch with a padded row for each row of a group, and no
            // other thread has this task.
            unsafe { panels.attend(&(tasks.get)(unit)) }
        }
    })
}

/// One thread's scratch memory. Each panel has a row for each row of the group, padded to whole vectors.
struct RowPanels {
    isa: Isa,
    q: Target,
    /// A column for each key of the block: the scores, and then their weights.
    scores: Target,
    results: Target,
    /// One row of a mask for the block's keys, as floats.
    mask: *mut f32,
}

impl RowPanels {
    /// # Safety
    /// The task meets the contract of [`compute`], and the panels are sized for it and have no other user.
    unsafe fn attend(&self, task: &GroupTask) {
        let (isa, Attention { size, value_size, .. }, rows) = (self.isa, *task.attention, task.attention.rows());
        let places = || task.attention.places(&(0..rows)).enumerate();
        let mut state = [SoftmaxState { greatest: LEAST_SCORE, sum: 0.0 }; MAX_ROWS];
        let mut rescales = [0.0; MAX_ROWS];
        // SAFETY: `key_blocks` gives at most `KEY_BLOCK` of the task's keys at a time, and `places` only the group's
        // rows, for each of which every panel has a padded row.
        with_vector!(isa, V => unsafe {
            for (row, place) in places() {
                copy_block(isa, task.group.q.row(place), [1, size], self.q.at(row, 0));
                task.attention.scale_queries(self.q.at(row, 0).start, size);
            }
            self.results.start.write_bytes(0, rows * self.results.row_stride);
            for keys in task.key_blocks(KEY_BLOCK, rows - 1) {
                let [k, v] = [task.group.k, task.group.v].map(|matrix| matrix.at(keys.start, 0));
                let block = KeyBlock { k, v, keys: keys.len(), size, value_size };
                block.score(isa, rows, self.q, self.scores);
                for (row, place) in places() {
                    rescales[row] = self.weigh::<V>(task, self.scores.at(row, 0).start, place, &keys, &mut state[row]);
                }
                block.add_values(isa, self.scores, &rescales[..rows], self.results);
            }
            for (row, place) in places() {
                task.finish_row::<V>(isa, place, self.results.at(row, 0).start, state[row]);
            }
        })
    }

    /// Turns one row's dot products into softmax weights, in place, and updates `state`. Returns the factor that
    /// rescales the sums of earlier blocks to the new maximum.
    ///
    /// # Safety
    /// `scores` is a row of the scores' panel, `keys` is a block of the task's keys, and the group has the row `place`.
    #[inline(always)]
    unsafe fn weigh<V: Vector>(
        &self,
        task: &GroupTask,
        scores: *mut f32,
        place: RowIndex,
        keys: &Range<usize>,
        state: &mut SoftmaxState,
    ) -> f32 {
        let seen = task.attention.keys_seen(place.query).min(keys.end);
        // SAFETY: `keys` has at most `KEY_BLOCK` keys, which is whole vectors and the length of both `scores` and
        // `self.mask`. The group's masks have this row and these keys.
        unsafe {
            let mut scale = V::splat(task.attention.scale);
            if let Some(mask) = task.group.earlier_mask {
                mask.widen(self.isa, place, keys, self.mask);
                for key in (0..keys.len()).step_by(V::LANES) {
                    mask.apply(V::load(scores.add(key)) * scale, V::load(self.mask.add(key))).store(scores.add(key));
                }
                scale = V::splat(1.0);
            }
            if let Some(mask) = task.group.mask {
                mask.widen(self.isa, place, keys, self.mask);
            }
            let mut greatest = V::splat(state.greatest);
            for key in (0..keys.len()).step_by(V::LANES) {
                let mut score = V::load(scores.add(key)) * scale;
                if let Some(mask) = task.group.mask {
                    score = mask.apply(score, V::load(self.mask.add(key)));
                }
                score = score.first_or(seen.saturating_sub(keys.start + key), f32::NEG_INFINITY);
                score.store(scores.add(key));
                greatest = greatest.at_least(score);
            }
            let before = std::mem::replace(&mut state.greatest, greatest.folded(V::at_least).first_lane());
            let greatest = V::splat(state.greatest);

            let mut sum = V::splat(0.0);
            for key in (0..keys.len()).step_by(V::LANES) {
                let weight = weight(V::load(scores.add(key)), greatest);
                weight.store(scores.add(key));
                sum = sum + weight;
            }
            let rescale = weight(V::splat(before), greatest).first_lane();
            state.sum = state.sum * rescale + sum.sum();
            rescale
        }
    }
}
