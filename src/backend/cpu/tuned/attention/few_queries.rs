//! Attention for a few queries, as in decoding, with a key in each lane.
//!
//! The queries of a group's heads go together, so that their keys and values are read once.

use std::ops::Range;

use super::{Attention, Head, LEAST_SCORE, normalized};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::math::exp_weight;
use crate::backend::cpu::tuned::matmul::few_rows::Block;
use crate::backend::cpu::tuned::matrix::{Target, copy_block, deliver};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, each_vector, with_vector};

/// With more, enough of the tiled kernel's lanes are filled.
pub(super) const MAX_QUERIES: usize = 4;
/// The queries that go together.
const MAX_ROWS: usize = 6;
/// The keys of a block, which is also the length of an unblocked sum.
const KEY_BLOCK: usize = 256;
/// A product here takes about as long as this many of the tiled kernel's.
const PRODUCT_COST: usize = 4;

/// # Safety
/// As for [`Attention::compute`], and the keys and values have contiguous rows.
pub(super) unsafe fn compute(engine: Engine, attention: &Attention) -> Result<()> {
    let group_rows = attention.group * attention.queries;
    let height = even_size(group_rows, MAX_ROWS, 1);
    let blocks = group_rows.div_ceil(height);
    let [size, value_size] = [attention.size, attention.value_size].map(|size| size.next_multiple_of(MAX_LANES));
    let widths = [size, KEY_BLOCK, value_size, value_size, KEY_BLOCK];
    let load = Workload {
        op: attention.op,
        units: attention.heads / attention.group * blocks,
        unit_cost: (PRODUCT_COST * height * (size + value_size)).saturating_mul(attention.keys),
        scratch: height * widths.iter().sum::<usize>(),
    };
    engine.spread(load, &|units, mut scratch| {
        let [q, scores, results, fresh, mask] = widths.map(|width| {
            let panel = Target::new(scratch, width);
            scratch = panel.at(height, 0).start;
            panel
        });
        let panels = Panels { isa: engine.isa, attention, q, scores, results, fresh, mask: mask.start };
        for unit in units.flatten() {
            let (first, within) = (unit / blocks * group_rows, part(unit % blocks, height, group_rows));
            // SAFETY: the rows are of one group and fit the panels, and no other unit has them.
            unsafe { panels.attend(first + within.start..first + within.end) }
        }
    })
}

/// One thread's scratch. Each panel has a row for each query.
struct Panels<'a> {
    isa: Isa,
    attention: &'a Attention<'a>,
    q: Target,
    /// A column for each key of the block: the scores, and then their weights.
    scores: Target,
    results: Target,
    /// What the block adds to the results.
    fresh: Target,
    mask: *mut f32,
}

/// One query's softmax so far.
#[derive(Clone, Copy)]
struct Running {
    head: Head,
    query: usize,
    greatest: f32,
    sum: f32,
}

impl Panels<'_> {
    /// Computes these rows of the output.
    unsafe fn attend(&self, rows: Range<usize>) {
        let (isa, Attention { queries, size, value_size, .. }) = (self.isa, *self.attention);
        let start = |row: usize| Running {
            head: (self.attention.head)(row / queries),
            query: row % queries,
            greatest: LEAST_SCORE,
            sum: 0.0,
        };
        let mut running: arrayvec::ArrayVec<_, MAX_ROWS> = rows.clone().map(start).collect();
        let Head { k, v, .. } = running[0].head;
        let padded_value_size = self.results.row_step;
        // SAFETY: the blocks lie within the heads' matrices, and the panels have room for them.
        with_vector!(isa, V => unsafe {
            for (row, state) in running.iter().enumerate() {
                copy_block(isa, state.head.q.at(state.query, 0), [1, size], self.q.at(row, 0));
            }
            self.results.start.write_bytes(0, rows.len() * padded_value_size);
            for keys in parts(KEY_BLOCK, self.attention.keys) {
                let (left, right) = (self.q.matrix(), k.at(keys.start, 0).transposed());
                Block { left, right, rows: rows.len(), columns: keys.len(), depth: size }.dot_columns(isa, self.scores);
                for (row, state) in running.iter_mut().enumerate() {
                    self.weigh::<V>(row, state, &keys);
                }
                let (left, right) = (self.scores.matrix(), v.at(keys.start, 0));
                Block { left, right, rows: rows.len(), columns: value_size, depth: keys.len() }.add_rows(isa, self.fresh);
                deliver(isa, self.fresh, [rows.len(), value_size], self.results, true);
            }
            for (row, state) in running.iter().enumerate() {
                each_vector::<V>(value_size, #[inline(always)] |at, count| {
                    let result = normalized(V::load(self.results.at(row, at).start), V::splat(state.sum));
                    result.store_first(self.attention.output.at(rows.start + row, at).start, count);
                });
            }
        })
    }

    /// Turns one query's products into weights, and fades what earlier blocks gave to match.
    #[inline(always)]
    unsafe fn weigh<V: Vector>(&self, row: usize, state: &mut Running, keys: &Range<usize>) {
        let seen = self.attention.keys_seen(state.query).min(keys.end);
        // SAFETY: every vector is within its panel's padded row, and the mask has the block.
        unsafe {
            let mask = state.head.mask.map(|mask| mask.block(state.query..state.query + 1, keys.clone(), self.mask));
            let mut greatest = V::splat(state.greatest);
            for key in (0..keys.len()).step_by(V::LANES) {
                let at = self.scores.at(row, key).start;
                let mut score = V::load(at) * V::splat(self.attention.scale);
                if let Some(mask) = mask {
                    score = mask.apply(score, 0, key, V::LANES.min(keys.len() - key));
                }
                score = score.first_or(seen.saturating_sub(keys.start + key), f32::NEG_INFINITY);
                score.store(at);
                greatest = greatest.at_least(score);
            }
            let before = std::mem::replace(&mut state.greatest, greatest.greatest());
            let greatest = V::splat(state.greatest);

            let mut sum = V::splat(0.0);
            for key in (0..keys.len()).step_by(V::LANES) {
                let at = self.scores.at(row, key).start;
                let weight = exp_weight(V::load(at) - greatest);
                weight.store(at);
                sum = sum + weight;
            }

            let fade = exp_weight(V::splat(before) - greatest);
            state.sum = state.sum * fade.greatest() + sum.sum();
            for column in (0..self.attention.value_size).step_by(V::LANES) {
                let at = self.results.at(row, column).start;
                (V::load(at) * fade).store(at);
            }
        }
    }
}
