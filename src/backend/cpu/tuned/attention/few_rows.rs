//! Attention for a group of few rows, as in decoding, with a key in each lane. Keys and values are read in place.

use std::ops::Range;

use super::operands::{Place, Totals};
use super::streaming::Block;
use super::{Attention, Job, Jobs, LEAST_SCORE, weight};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload};
use crate::backend::cpu::tuned::matrix::{Target, copy_block};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// With more, enough of the tiled kernel's lanes are filled.
pub(super) const MAX_ROWS: usize = 6;
/// The keys of a block, which is also the length of an unblocked sum.
const KEY_BLOCK: usize = 64;
/// A product here takes about as long as this many of the tiled kernel's.
const PRODUCT_COST: usize = 4;
/// A cache is seldom in cache, and reading an element of it takes about as long as this many multiply-adds.
const READING_COST: usize = 16;

/// # Safety
/// As for [`Attention::compute`], and the keys and values have contiguous rows.
pub(super) unsafe fn compute(engine: Engine, jobs: Jobs) -> Result<()> {
    let (attention, rows) = (jobs.attention, jobs.attention.rows());
    let [size, value_size] = [attention.size, attention.value_size].map(|size| size.next_multiple_of(MAX_LANES));
    let widths = [size, KEY_BLOCK, value_size, KEY_BLOCK];
    let load = Workload {
        op: attention.op,
        units: jobs.count,
        unit_cost: ((PRODUCT_COST * rows + READING_COST) * (size + value_size)).saturating_mul(jobs.keys),
        scratch: rows * widths.iter().sum::<usize>(),
    };
    engine.spread(load, &|units, mut scratch| {
        let [q, scores, results, mask] = widths.map(|width| {
            let panel = Target::new(scratch, width);
            scratch = panel.at(rows, 0).start;
            panel
        });
        let panels = Panels { isa: engine.isa, q, scores, results, mask: mask.start };
        for unit in units.flatten() {
            // SAFETY: the rows fit the panels, and no other job has their output.
            unsafe { panels.attend(&(jobs.get)(unit)) }
        }
    })
}

/// One thread's scratch. Each panel has the group's rows.
struct Panels {
    isa: Isa,
    q: Target,
    /// A column for each key of the block: the scores, and then their weights.
    scores: Target,
    results: Target,
    mask: *mut f32,
}

impl Panels {
    unsafe fn attend(&self, job: &Job) {
        let (isa, Attention { size, value_size, .. }, rows) = (self.isa, *job.attention, job.attention.rows());
        let places = || job.attention.places(&(0..rows)).enumerate();
        let mut totals = [Totals { greatest: LEAST_SCORE, sum: 0.0 }; MAX_ROWS];
        let mut fades = [0.0; MAX_ROWS];
        // SAFETY: the blocks lie within the group's matrices, and the panels have room for them.
        with_vector!(isa, V => unsafe {
            for (row, place) in places() {
                copy_block(isa, job.group.q.row(place), [1, size], self.q.at(row, 0));
                job.attention.scale_queries(self.q.at(row, 0).start, size);
            }
            self.results.start.write_bytes(0, rows * self.results.row_step);
            for keys in job.key_blocks(KEY_BLOCK, rows - 1) {
                let [k, v] = [job.group.k, job.group.v].map(|matrix| matrix.at(keys.start, 0));
                let block = Block { k, v, keys: keys.len(), size, value_size };
                block.score(isa, rows, self.q, self.scores);
                for (row, place) in places() {
                    fades[row] = self.weigh::<V>(job, self.scores.at(row, 0).start, place, &keys, &mut totals[row]);
                }
                block.add_values(isa, self.scores, &fades[..rows], self.results);
            }
            for (row, place) in places() {
                job.deliver::<V>(isa, place, self.results.at(row, 0).start, totals[row]);
            }
        })
    }

    /// Turns one row's products into weights, and gives the factor that makes earlier blocks' weights match them.
    #[inline(always)]
    unsafe fn weigh<V: Vector>(
        &self,
        job: &Job,
        scores: *mut f32,
        place: Place,
        keys: &Range<usize>,
        totals: &mut Totals,
    ) -> f32 {
        let seen = job.attention.keys_seen(place.query).min(keys.end);
        // SAFETY: every vector is within its panel's padded row, and the mask has the block.
        unsafe {
            let mut scale = V::splat(job.attention.scale);
            if let Some(mask) = job.group.earlier_mask {
                mask.widen(self.isa, place, keys, self.mask);
                for key in (0..keys.len()).step_by(V::LANES) {
                    mask.apply(V::load(scores.add(key)) * scale, V::load(self.mask.add(key))).store(scores.add(key));
                }
                scale = V::splat(1.0);
            }
            if let Some(mask) = job.group.mask {
                mask.widen(self.isa, place, keys, self.mask);
            }
            let mut greatest = V::splat(totals.greatest);
            for key in (0..keys.len()).step_by(V::LANES) {
                let mut score = V::load(scores.add(key)) * scale;
                if let Some(mask) = job.group.mask {
                    score = mask.apply(score, V::load(self.mask.add(key)));
                }
                score = score.first_or(seen.saturating_sub(keys.start + key), f32::NEG_INFINITY);
                score.store(scores.add(key));
                greatest = greatest.at_least(score);
            }
            let before = std::mem::replace(&mut totals.greatest, greatest.greatest());
            let greatest = V::splat(totals.greatest);

            let mut sum = V::splat(0.0);
            for key in (0..keys.len()).step_by(V::LANES) {
                let weight = weight(V::load(scores.add(key)), greatest);
                weight.store(scores.add(key));
                sum = sum + weight;
            }
            let fade = weight(V::splat(before), greatest).greatest();
            totals.sum = totals.sum * fade + sum.sum();
            fade
        }
    }
}
