//! Attention for many rows: they are packed into panels, which take turns with each block of keys.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::operands::{ByHead, Mask, Place, Totals};
use super::tile::{Masking, PANEL_VECTORS, Step, TILE_ROWS};
use super::{Attention, Job, Jobs, LEAST_SCORE};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::matrix::{Matrix, Target, copy_block};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// The keys of a block.
const KEY_BLOCK: usize = 128;
/// Enough units of work that the threads end together.
const UNITS_PER_THREAD: usize = 4;
/// The rows of a unit's panels of queries and of results, which with AVX-512 are then 192 KiB and stay in L2.
const UNIT_HEIGHT: usize = 1024;

/// # Safety
/// As for [`Attention::compute`].
pub(super) unsafe fn compute(engine: Engine, jobs: Jobs) -> Result<()> {
    let (attention, rows) = (jobs.attention, jobs.attention.rows());
    let width = with_vector!(engine.isa, V => PANEL_VECTORS * V::LANES);
    let [size, value_size] = [attention.size, attention.value_size].map(|size| size.next_multiple_of(MAX_LANES));
    let row_cost = (size + value_size + MAX_LANES).saturating_mul(jobs.keys);
    let threads = engine.threads_for(row_cost.saturating_mul(rows * jobs.count));
    let wanted = if threads > 1 { (UNITS_PER_THREAD * threads).div_ceil(jobs.count) } else { 1 };
    let panels = rows.div_ceil(width);
    let panels = even_size(panels, panels.div_ceil(wanted).min(UNIT_HEIGHT / (size + value_size)), 1);
    let (height, blocks) = (panels * width, rows.div_ceil(panels * width));

    // The extra line keeps the rows of a copy in different cache sets.
    let (key_step, value_step) = (size + MAX_LANES, value_size + MAX_LANES);
    let panel_len = (width * (size + 2 + value_size)).next_multiple_of(MAX_LANES);
    let lens = [
        width * KEY_BLOCK,
        width * KEY_BLOCK,
        PANEL_VECTORS * MAX_LANES,
        width * KEY_BLOCK.max(size).max(value_size),
        KEY_BLOCK * key_step,
        KEY_BLOCK * value_step,
        panels * panel_len,
        if (attention.group)(0).earlier_mask.is_some() { width * KEY_BLOCK } else { 0 },
    ];
    let load = Workload {
        op: attention.op,
        units: jobs.count * blocks,
        unit_cost: row_cost.saturating_mul(height.min(rows.next_multiple_of(MAX_LANES))),
        scratch: lens.iter().sum(),
    };
    engine.spread(load, &|units, mut scratch| {
        let [scores, mask, seen, spare, keys, values, panels, earlier_mask] = lens.map(|len| {
            let after = scratch.wrapping_add(len);
            std::mem::replace(&mut scratch, after)
        });
        let (keys, values) = (Target::new(keys, key_step), Target::new(values, value_step));
        let scratch = Scratch {
            isa: engine.isa,
            width,
            scores,
            earlier_mask,
            mask,
            seen,
            spare,
            keys,
            values,
            panels,
            panel_len,
        };
        for unit in units.flatten() {
            // Later queries see more keys, so they go first, and the threads end together.
            let rows = part(blocks - 1 - unit % blocks, height, rows);
            // SAFETY: the rows exist and fit the panels, and no other unit has their output.
            unsafe { scratch.attend(&(jobs.get)(unit / blocks), rows) }
        }
    })
}

/// One thread's memory.
struct Scratch {
    isa: Isa,
    /// The columns of a panel.
    width: usize,
    scores: *mut f32,
    /// It has no room unless there are two masks.
    earlier_mask: *mut f32,
    mask: *mut f32,
    seen: *mut f32,
    /// For a panel's transpose.
    spare: *mut f32,
    /// For a block that is not read in place.
    keys: Target,
    values: Target,
    panels: *mut f32,
    panel_len: usize,
}

/// Some rows of a group, each as a column of three panels.
struct Panel {
    rows: Range<usize>,
    q: Target,
    totals: Target,
    results: Target,
}

impl Scratch {
    unsafe fn attend(&self, job: &Job, rows: Range<usize>) {
        let Attention { heads, size, value_size, scale, .. } = *job.attention;
        let panels = || {
            parts(self.width, rows.len()).enumerate().map(|(index, within)| {
                let q = Target::new(self.panels.wrapping_add(index * self.panel_len), self.width);
                let rows = rows.start + within.start..rows.start + within.end;
                Panel { rows, q, totals: q.at(size, 0), results: q.at(size + 2, 0) }
            })
        };
        // SAFETY: the blocks lie within the group's matrices, and the scratch has room for them.
        with_vector!(self.isa, V => unsafe {
            // A panel is started at its first block, unless there is none.
            let blocks_start = job.keys.start;
            if job.key_blocks(1, rows.end - 1).next().is_none() {
                panels().for_each(|panel| self.start(job, &panel));
            }
            let block = even_size(job.keys.len(), KEY_BLOCK, TILE_ROWS);
            for keys in job.key_blocks(block, rows.end - 1) {
                let k = self.readable(job.group.k.at(keys.start, 0), [keys.len(), size], 1, self.keys);
                let v = self.readable(job.group.v.at(keys.start, 0), [keys.len(), value_size], TILE_ROWS, self.values);
                for panel in panels() {
                    let end = job.attention.keys_seen((panel.rows.end - 1) / heads).min(job.keys.end);
                    let mut upcoming = ArrayVec::<_, { 2 * PANEL_VECTORS * MAX_LANES }>::new();
                    let mut expect = |matrix: ByHead, rows| {
                        upcoming.extend(job.attention.places(&rows).map(|place| matrix.row(place).start))
                    };
                    if keys.start == blocks_start {
                        self.start(job, &panel);
                        expect(job.group.q, panel.rows.end..job.attention.rows().min(panel.rows.end + self.width));
                    }
                    let keys = keys.start..keys.end.min(end);
                    if keys.is_empty() {
                        continue;
                    } else if keys.end == end {
                        expect(job.group.output, panel.rows.clone());
                    }
                    let step = Step {
                        vectors: panel.rows.len().div_ceil(V::LANES),
                        keys: keys.len(),
                        size,
                        value_size,
                        scale,
                        k,
                        v,
                        maskings: [
                            Masking {
                                mask: self.widen(job, job.group.earlier_mask, &panel.rows, &keys, self.earlier_mask),
                                seen: None,
                            },
                            Masking {
                                mask: self.widen(job, job.group.mask, &panel.rows, &keys, self.mask),
                                seen: self.seen(job, &panel.rows, &keys),
                            },
                        ],
                        q: panel.q.start,
                        scores: self.scores,
                        totals: panel.totals.start,
                        results: panel.results.start,
                        upcoming: (&upcoming, size.max(value_size) * job.group.k.format.size()),
                    };
                    step.take::<V>();
                }
            }
            for panel in panels() {
                let by_row = Target::new(self.spare, value_size.next_multiple_of(MAX_LANES));
                copy_block(self.isa, panel.results.matrix().transposed(), [panel.rows.len(), value_size], by_row);
                for (lane, place) in job.attention.places(&panel.rows).enumerate() {
                    let (greatest, sum) = (*panel.totals.at(0, lane).start, *panel.totals.at(1, lane).start);
                    job.deliver::<V>(self.isa, place, by_row.at(lane, 0).start, Totals { greatest, sum });
                }
            }
        })
    }

    /// Packs the queries, and clears the rest.
    unsafe fn start(&self, job: &Job, panel: &Panel) {
        let (Attention { heads, size, value_size, .. }, q) = (*job.attention, job.group.q);
        let mut by_row = q.0.at(panel.rows.start / heads, 0);
        // SAFETY: the group has the rows, and the scratch has room for them.
        unsafe {
            if heads > 1 {
                let gathered = Target::new(self.spare, size.next_multiple_of(MAX_LANES));
                for (row, place) in job.attention.places(&panel.rows).enumerate() {
                    copy_block(self.isa, q.row(place), [1, size], gathered.at(row, 0));
                }
                by_row = gathered.matrix();
            }
            copy_block(self.isa, by_row.transposed(), [size, panel.rows.len()], panel.q);
            (0..size).for_each(|inner| job.attention.scale_queries(panel.q.at(inner, 0).start, panel.rows.len()));
            std::slice::from_raw_parts_mut(panel.totals.start, self.width).fill(LEAST_SCORE);
            panel.totals.at(1, 0).start.write_bytes(0, self.width * (1 + value_size.next_multiple_of(TILE_ROWS)));
        }
    }

    /// A block with F32 rows that are a multiple of `unit` long: itself, or else a copy.
    unsafe fn readable(&self, block: Matrix, [rows, columns]: [usize; 2], unit: usize, copy: Target) -> Matrix {
        if block.has_f32_rows() && columns.is_multiple_of(unit) {
            return block;
        }
        // SAFETY: the caller has the block, and room for it.
        unsafe {
            copy_block(self.isa, block, [rows, columns], copy);
            for row in (0..rows).filter(|_| !columns.is_multiple_of(unit)) {
                copy.at(row, columns).start.write_bytes(0, unit - columns % unit);
            }
        }
        copy.matrix()
    }

    /// The block of the mask as [`Masking`] has it, written to the panel `to`, unless it changes nothing.
    #[inline(always)]
    unsafe fn widen(
        &self,
        job: &Job,
        mask: Option<Mask>,
        rows: &Range<usize>,
        keys: &Range<usize>,
        to: *mut f32,
    ) -> Option<(Mask, *const f32, bool)> {
        let mask = mask?;
        let [head_step, query_step] = mask.row_steps();
        let is_by_key = (head_step == 0 || job.attention.heads == 1) && (query_step == 0 || job.attention.queries == 1);
        // SAFETY: the mask has the block, and the scratch has room for it.
        unsafe {
            if is_by_key {
                mask.widen(self.isa, Place { head: 0, query: 0 }, keys, to);
                let widened = std::slice::from_raw_parts(to, keys.len());
                let changes = widened.iter().fold(false, |changes, &added| changes | (added != 0.0));
                return changes.then_some((mask, to, true));
            }
            let by_row = Target::new(self.spare, KEY_BLOCK);
            for (row, place) in job.attention.places(rows).enumerate() {
                mask.widen(self.isa, place, keys, by_row.at(row, 0).start);
            }
            let by_key = Target::new(to, self.width);
            copy_block(self.isa, by_row.matrix().transposed(), [keys.len(), rows.len()], by_key);
        }
        Some((mask, to, false))
    }

    /// How many of the keys each row sees, unless all see all.
    #[inline(always)]
    unsafe fn seen(&self, job: &Job, rows: &Range<usize>, keys: &Range<usize>) -> Option<*const f32> {
        let attention = job.attention;
        if attention.keys_seen(rows.start / attention.heads) >= keys.end {
            return None;
        }
        // SAFETY: the scratch has a panel's row for them.
        let counts = unsafe { std::slice::from_raw_parts_mut(self.seen, self.width) };
        counts.fill(0.0);
        for (count, place) in counts.iter_mut().zip(attention.places(rows)) {
            *count = f32::from((attention.keys_seen(place.query).clamp(keys.start, keys.end) - keys.start) as u16);
        }
        Some(self.seen)
    }
}
