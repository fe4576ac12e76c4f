//! Attention for many queries, with a query in each lane.
//!
//! It computes the transposes, `K × Qᵀ` and then `Vᵀ × weights`. So the keys and values are left operands, which
//! are read in place, the weights come out already packed, and the softmax never has to look across lanes.

use std::ops::Range;

use super::{Attention, Head, LEAST_SCORE, MaskBlock, normalized};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, part, parts};
use crate::backend::cpu::tuned::math::exp_weight;
use crate::backend::cpu::tuned::matmul::tile::multiply_panel;
use crate::backend::cpu::tuned::matrix::{Matrix, Target, copy_block, deliver};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// The keys of a block. Its scores are at most 32 KiB, and stay in L1 between the two products.
const KEY_BLOCK: usize = 128;

/// # Safety
/// As for [`Attention::compute`].
pub(super) unsafe fn compute(engine: Engine, attention: &Attention) -> Result<()> {
    let width = engine.panel_width();
    let blocks = attention.queries.div_ceil(width);
    let padded_value_size = attention.value_size.next_multiple_of(MAX_LANES);
    // The rows of each of the panels.
    let heights = [attention.size, KEY_BLOCK, attention.value_size, 2, KEY_BLOCK, KEY_BLOCK.max(padded_value_size)];
    let load = Workload {
        op: attention.op,
        units: attention.heads * blocks,
        unit_cost: (width * (attention.size + attention.value_size + MAX_LANES)).saturating_mul(attention.keys),
        scratch: width * heights.iter().sum::<usize>(),
    };
    engine.spread(load, &|units, scratch| {
        let mut rest = Target::new(scratch, width);
        let [q, scores, results, running, mask, spare] = heights.map(|height| {
            let after = rest.at(height, 0);
            std::mem::replace(&mut rest, after)
        });
        let panels = Panels { isa: engine.isa, attention, q, scores, results, running, mask, spare: spare.start };
        for unit in units.flatten() {
            let (head, queries) = (unit / blocks, part(unit % blocks, width, attention.queries));
            let output = attention.output.at(head * attention.queries + queries.start, 0);
            // SAFETY: the queries exist and fit the panels, and no other unit has their rows of the output.
            unsafe { panels.attend((attention.head)(head), queries, output) }
        }
    })
}

/// One thread's scratch. Each panel has a column for each query.
struct Panels<'a> {
    isa: Isa,
    attention: &'a Attention<'a>,
    q: Target,
    /// A row for each key of the block: the scores, and then their weights.
    scores: Target,
    results: Target,
    /// The greatest score so far, and the sum of the weights so far.
    running: Target,
    mask: Target,
    /// For the mask or the results, with a row for each query.
    spare: *mut f32,
}

impl Panels<'_> {
    unsafe fn attend(&self, head: Head, queries: Range<usize>, output: Target) {
        let (isa, Attention { size, value_size, .. }) = (self.isa, *self.attention);
        // SAFETY: the blocks lie within the head's matrices, and the panels have room for them.
        with_vector!(isa, V => unsafe {
            let width = queries.len().next_multiple_of(V::LANES);
            copy_block(isa, head.q.at(queries.start, 0).transposed(), [size, queries.len()], self.q);
            for lane in (0..width).step_by(V::LANES) {
                V::splat(LEAST_SCORE).store(self.running.at(0, lane).start);
                V::splat(0.0).store(self.running.at(1, lane).start);
            }
            for keys in parts(KEY_BLOCK, self.attention.keys_seen(queries.end - 1)) {
                multiply_panel(isa, head.k.at(keys.start, 0), self.q, [keys.len(), size, width], self.scores, false);
                let mask = self.mask_by_key(head, &queries, &keys);
                for lane in (0..width).step_by(V::LANES) {
                    self.weigh::<V>(queries.start, lane, &keys, mask);
                }
                let values = head.v.at(keys.start, 0).transposed();
                multiply_panel(isa, values, self.scores, [value_size, keys.len(), width], self.results, keys.start > 0);
            }
            for lane in (0..width).step_by(V::LANES) {
                let sum = V::load(self.running.at(1, lane).start);
                for row in 0..value_size {
                    let result = self.results.at(row, lane).start;
                    normalized(V::load(result), sum).store(result);
                }
            }
            let by_query = Target::new(self.spare, value_size.next_multiple_of(MAX_LANES));
            copy_block(isa, self.results.matrix().transposed(), [queries.len(), value_size], by_query);
            deliver(isa, by_query, [queries.len(), value_size], output, false);
        })
    }

    /// The mask's block, laid out like the scores.
    #[inline(always)]
    unsafe fn mask_by_key(&self, head: Head, queries: &Range<usize>, keys: &Range<usize>) -> Option<MaskBlock> {
        // SAFETY: the mask has the block, and both panels have room for it.
        unsafe {
            let block = head.mask?.block(queries.clone(), keys.clone(), self.spare);
            let mut values: Matrix = block.values.transposed();
            if values.column_step != 0 {
                copy_block(self.isa, values, [keys.len(), queries.len()], self.mask);
                values = self.mask.matrix();
            }
            Some(MaskBlock { values, ..block })
        }
    }

    /// Turns one vector of queries' products into weights, and fades what earlier blocks gave to match.
    #[inline(always)]
    unsafe fn weigh<V: Vector>(&self, first_query: usize, lane: usize, keys: &Range<usize>, mask: Option<MaskBlock>) {
        let Attention { scale, causal, value_size, .. } = *self.attention;
        let (scores, results) = (self.scores.at(0, lane), self.results.at(0, lane));
        let (running_greatest, running_sum) = (self.running.at(0, lane).start, self.running.at(1, lane).start);
        // The first lane that sees the block's first key. Each later key is seen from one lane further on.
        let first_seeing =
            (keys.start + self.attention.queries) as i64 - (first_query + lane + self.attention.keys) as i64;
        let is_cut = causal && first_seeing + keys.len() as i64 > 1;
        // SAFETY: every vector is within its panel, and the mask's block is laid out like the scores.
        unsafe {
            let before = V::load(running_greatest);
            let mut greatest = before;
            let mut seeing = V::splat(first_seeing as f32);
            for key in 0..keys.len() {
                let at = scores.at(key, 0).start;
                let mut score = V::load(at) * V::splat(scale);
                if let Some(mask) = mask {
                    score = mask.apply(score, key, lane, V::LANES);
                }
                if is_cut {
                    score = V::select(V::lane_numbers().less_than(seeing), V::splat(f32::NEG_INFINITY), score);
                    seeing = seeing + V::splat(1.0);
                }
                score.store(at);
                greatest = greatest.at_least(score);
            }

            let mut sum = V::splat(0.0);
            for key in 0..keys.len() {
                let at = scores.at(key, 0).start;
                let weight = exp_weight(V::load(at) - greatest);
                weight.store(at);
                sum = sum + weight;
            }

            let fade = exp_weight(before - greatest);
            greatest.store(running_greatest);
            V::load(running_sum).mul_add(fade, sum).store(running_sum);
            if keys.start > 0 {
                for row in 0..value_size {
                    let at = results.at(row, 0).start;
                    (V::load(at) * fade).store(at);
                }
            }
        }
    }
}
