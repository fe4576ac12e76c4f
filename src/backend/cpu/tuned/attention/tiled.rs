//! Attention for many rows, as in a prompt or an encoder.
//!
//! A unit of work packs some rows of a group into transposed panels. It then takes the keys and values a block at a
//! time, and runs the microkernel of `tile` on each panel in turn, so that a block is reused while it is in cache.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::operands::{ByHead, Mask, RowIndex, SoftmaxState};
use super::tile::{Masking, PANEL_VECTORS, PanelUpdate, TILE_ROWS};
use super::{Attention, GroupTask, GroupTasks, LEAST_SCORE};
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, Workload, even_size, part, parts};
use crate::backend::cpu::tuned::matrix::{Matrix, Target, copy_block};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// The keys of a block.
const KEY_BLOCK: usize = 128;
/// Enough units of work for the threads to finish at about the same time.
const UNITS_PER_THREAD: usize = 4;
/// The most rows that a unit's panels of queries and of results have in all. With AVX-512 that is 192 KiB, which stays
/// in L2.
const UNIT_HEIGHT: usize = 1024;

/// # Safety
/// The tasks meet the contract of [`GroupTasks::compute`].
pub(super) unsafe fn compute(engine: Engine, tasks: GroupTasks) -> Result<()> {
    let (attention, rows) = (tasks.attention, tasks.attention.rows());
    let width = with_vector!(engine.isa, V => PANEL_VECTORS * V::LANES);
    let [size, value_size] = [attention.size, attention.value_size].map(|size| size.next_multiple_of(MAX_LANES));
    let row_cost = (size + value_size + MAX_LANES).saturating_mul(tasks.keys);
    let threads = engine.threads_for(row_cost.saturating_mul(rows * tasks.count));
    let wanted = if threads > 1 { (UNITS_PER_THREAD * threads).div_ceil(tasks.count) } else { 1 };
    let panels = rows.div_ceil(width);
    let panels = even_size(panels, panels.div_ceil(wanted).min(UNIT_HEIGHT / (size + value_size)), 1);
    let (height, blocks) = (panels * width, rows.div_ceil(panels * width));

    // An extra cache line in each row keeps the rows of a copied block in different cache sets.
    let (key_stride, value_stride) = (size + MAX_LANES, value_size + MAX_LANES);
    let panel_len = (width * (size + 2 + value_size)).next_multiple_of(MAX_LANES);
    let lens = [
        width * KEY_BLOCK,
        width * KEY_BLOCK,
        PANEL_VECTORS * MAX_LANES,
        width * KEY_BLOCK.max(size).max(value_size),
        KEY_BLOCK * key_stride,
        KEY_BLOCK * value_stride,
        panels * panel_len,
        if (attention.group)(0).earlier_mask.is_some() { width * KEY_BLOCK } else { 0 },
    ];
    let load = Workload {
        op: attention.op,
        units: tasks.count * blocks,
        unit_cost: row_cost.saturating_mul(height.min(rows.next_multiple_of(MAX_LANES))),
        scratch: lens.iter().sum(),
    };
    engine.spread(load, &|units, mut scratch| {
        let [scores, mask, seen, spare, keys, values, panels, earlier_mask] = lens.map(|len| {
            let after = scratch.wrapping_add(len);
            std::mem::replace(&mut scratch, after)
        });
        let (keys, values) = (Target::new(keys, key_stride), Target::new(values, value_stride));
        let scratch = TiledScratch {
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
            // Under a causal mask later queries see more keys. They go first, so that the threads finish together.
            let rows = part(blocks - 1 - unit % blocks, height, rows);
            // SAFETY: `rows` are at most `height` rows of the group, which is what this thread's scratch was sized for,
            // and no other unit has them.
            unsafe { scratch.attend(&(tasks.get)(unit / blocks), rows) }
        }
    })
}

/// One thread's scratch memory.
struct TiledScratch {
    isa: Isa,
    /// The columns of a panel.
    width: usize,
    scores: *mut f32,
    /// The panel of the first of two masks. It has no room if there are fewer.
    earlier_mask: *mut f32,
    mask: *mut f32,
    seen: *mut f32,
    /// Room for a panel's values in row-major order, before or after they are transposed.
    spare: *mut f32,
    /// Room for a block of keys, and below it of values, that cannot be read in place.
    keys: Target,
    values: Target,
    panels: *mut f32,
    panel_len: usize,
}

/// Some rows of a group. Each is one column of the queries, the softmax's state and the results.
struct QueryPanel {
    rows: Range<usize>,
    q: Target,
    state: Target,
    results: Target,
}

impl TiledScratch {
    /// # Safety
    /// The task meets the contract of [`compute`], whose sizes the scratch has. `rows` are rows of its group that fit
    /// the panels, and nothing else uses their output.
    unsafe fn attend(&self, task: &GroupTask, rows: Range<usize>) {
        let Attention { heads, size, value_size, scale, .. } = *task.attention;
        let panels = || {
            parts(self.width, rows.len()).enumerate().map(|(index, within)| {
                let q = Target::new(self.panels.wrapping_add(index * self.panel_len), self.width);
                let rows = rows.start + within.start..rows.start + within.end;
                QueryPanel { rows, q, state: q.at(size, 0), results: q.at(size + 2, 0) }
            })
        };
        // SAFETY: `key_blocks` gives at most `KEY_BLOCK` of the task's keys at a time, and `panels` at most `width` of
        // the rows. The scratch has room for one such block, and a padded panel for each. A panel is started before it
        // is read.
        with_vector!(self.isa, V => unsafe {
            // A panel is started just before its first block, so that it is still in cache. With no block, that is
            // here.
            let blocks_start = task.keys.start;
            if task.key_blocks(1, rows.end - 1).next().is_none() {
                panels().for_each(|panel| self.start(task, &panel));
            }
            let block = even_size(task.keys.len(), KEY_BLOCK, TILE_ROWS);
            for keys in task.key_blocks(block, rows.end - 1) {
                let k = self.readable(task.group.k.at(keys.start, 0), [keys.len(), size], 1, self.keys);
                let v = self.readable(task.group.v.at(keys.start, 0), [keys.len(), value_size], TILE_ROWS, self.values);
                for panel in panels() {
                    let end = task.attention.keys_seen((panel.rows.end - 1) / heads).min(task.keys.end);
                    let mut upcoming = ArrayVec::<_, { 2 * PANEL_VECTORS * MAX_LANES }>::new();
                    let mut expect = |matrix: ByHead, rows| {
                        upcoming.extend(task.attention.places(&rows).map(|place| matrix.row(place).start))
                    };
                    if keys.start == blocks_start {
                        self.start(task, &panel);
                        expect(task.group.q, panel.rows.end..task.attention.rows().min(panel.rows.end + self.width));
                    }
                    let keys = keys.start..keys.end.min(end);
                    if keys.is_empty() {
                        continue;
                    } else if keys.end == end {
                        expect(task.group.output, panel.rows.clone());
                    }
                    let update = PanelUpdate {
                        vectors: panel.rows.len().div_ceil(V::LANES),
                        keys: keys.len(),
                        size,
                        value_size,
                        scale,
                        k,
                        v,
                        maskings: [
                            Masking {
                                mask: self.widen(task, task.group.earlier_mask, &panel.rows, &keys, self.earlier_mask),
                                seen: None,
                            },
                            Masking {
                                mask: self.widen(task, task.group.mask, &panel.rows, &keys, self.mask),
                                seen: self.seen(task, &panel.rows, &keys),
                            },
                        ],
                        q: panel.q.start,
                        scores: self.scores,
                        state: panel.state.start,
                        results: panel.results.start,
                        upcoming: (&upcoming, size.max(value_size) * task.group.k.dtype.size()),
                    };
                    update.run::<V>();
                }
            }
            for panel in panels() {
                let by_row = Target::new(self.spare, value_size.next_multiple_of(MAX_LANES));
                copy_block(self.isa, panel.results.matrix().transposed(), [panel.rows.len(), value_size], by_row);
                for (lane, place) in task.attention.places(&panel.rows).enumerate() {
                    let (greatest, sum) = (*panel.state.at(0, lane).start, *panel.state.at(1, lane).start);
                    task.finish_row::<V>(self.isa, place, by_row.at(lane, 0).start, SoftmaxState { greatest, sum });
                }
            }
        })
    }

    /// Packs a panel's queries, and resets its state and its results.
    ///
    /// # Safety
    /// The panel is one of this scratch's, and the task's group has its rows.
    unsafe fn start(&self, task: &GroupTask, panel: &QueryPanel) {
        let (Attention { heads, size, value_size, .. }, q) = (*task.attention, task.group.q);
        let mut by_row = q.0.at(panel.rows.start / heads, 0);
        // SAFETY: the caller guarantees the rows, `spare` holds `width` padded queries, and the panel has `size` rows
        // of queries, 2 of state and `value_size` of results, padded to `TILE_ROWS`.
        unsafe {
            if heads > 1 {
                let gathered = Target::new(self.spare, size.next_multiple_of(MAX_LANES));
                for (row, place) in task.attention.places(&panel.rows).enumerate() {
                    copy_block(self.isa, q.row(place), [1, size], gathered.at(row, 0));
                }
                by_row = gathered.matrix();
            }
            copy_block(self.isa, by_row.transposed(), [size, panel.rows.len()], panel.q);
            (0..size).for_each(|inner| task.attention.scale_queries(panel.q.at(inner, 0).start, panel.rows.len()));
            std::slice::from_raw_parts_mut(panel.state.start, self.width).fill(LEAST_SCORE);
            panel.state.at(1, 0).start.write_bytes(0, self.width * (1 + value_size.next_multiple_of(TILE_ROWS)));
        }
    }

    /// Gives a block as contiguous F32 rows whose length is a multiple of `unit`: the block itself, or a copy padded
    /// with zeros.
    ///
    /// # Safety
    /// `block` has this size, and `copy` has as many writable rows, padded to whole vectors and to `unit`.
    unsafe fn readable(&self, block: Matrix, [rows, columns]: [usize; 2], unit: usize, copy: Target) -> Matrix {
        if block.has_f32_rows() && columns.is_multiple_of(unit) {
            return block;
        }
        // SAFETY: the caller guarantees the block, and rows of `copy` that reach the next multiple of `unit`.
        unsafe {
            copy_block(self.isa, block, [rows, columns], copy);
            for row in (0..rows).filter(|_| !columns.is_multiple_of(unit)) {
                copy.at(row, columns).start.write_bytes(0, unit - columns % unit);
            }
        }
        copy.matrix()
    }

    /// Converts a block of a mask to the form that [`Masking`] takes, in the panel `to`. Gives `None` if there is no
    /// mask, or if it is the same for every row and changes no score.
    ///
    /// # Safety
    /// The mask has these rows and keys, which are at most a panel and a block, and `to` is a mask's panel of this
    /// scratch.
    #[inline(always)]
    unsafe fn widen(
        &self,
        task: &GroupTask,
        mask: Option<Mask>,
        rows: &Range<usize>,
        keys: &Range<usize>,
        to: *mut f32,
    ) -> Option<(Mask, *const f32, bool)> {
        let mask = mask?;
        let ByHead(Matrix { row_stride: query_stride, .. }, head_stride) = mask.values;
        let is_by_key =
            (head_stride == 0 || task.attention.heads == 1) && (query_stride == 0 || task.attention.queries == 1);
        // SAFETY: the caller guarantees the mask's block, and both `spare` and `to` hold `width` by `KEY_BLOCK` floats.
        unsafe {
            if is_by_key {
                mask.widen(self.isa, RowIndex { head: 0, query: 0 }, keys, to);
                let widened = std::slice::from_raw_parts(to, keys.len());
                let changes = widened.iter().fold(false, |changes, &added| changes | (added != 0.0));
                return changes.then_some((mask, to, true));
            }
            let by_row = Target::new(self.spare, KEY_BLOCK);
            for (row, place) in task.attention.places(rows).enumerate() {
                mask.widen(self.isa, place, keys, by_row.at(row, 0).start);
            }
            let by_key = Target::new(to, self.width);
            copy_block(self.isa, by_row.matrix().transposed(), [keys.len(), rows.len()], by_key);
        }
        Some((mask, to, false))
    }

    /// Counts how many of `keys` each row sees under the causal mask. Gives `None` if every row sees them all.
    ///
    /// # Safety
    /// The scratch memory is still this thread's, and no pointer from an earlier call is in use.
    #[inline(always)]
    unsafe fn seen(&self, task: &GroupTask, rows: &Range<usize>, keys: &Range<usize>) -> Option<*const f32> {
        let attention = task.attention;
        if attention.keys_seen(rows.start / attention.heads) >= keys.end {
            return None;
        }
        // SAFETY: `self.seen` has `PANEL_VECTORS * MAX_LANES` floats, which is at least `width`, and only this thread
        // uses it.
        let counts = unsafe { std::slice::from_raw_parts_mut(self.seen, self.width) };
        counts.fill(0.0);
        for (count, place) in counts.iter_mut().zip(attention.places(rows)) {
            *count = f32::from((attention.keys_seen(place.query).clamp(keys.start, keys.end) - keys.start) as u16);
        }
        Some(self.seen)
    }
}
