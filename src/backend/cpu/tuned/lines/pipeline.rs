//! Three sweeps over each row of a batch, with those of different rows in one loop.
//!
//! The first sweep waits for memory, the second computes and the third stores, so together they take little longer
//! than the slowest. The scalar work between a row's sweeps hides behind the other rows too.

use super::Batch;

/// More than the rows that are under way at once.
const RING: usize = 8;

pub(super) trait Stages: Copy {
    /// What a row's sweeps hand on.
    type Summary: Copy + Default;

    /// Makes the sweeps that are switched on, each over its own row.
    unsafe fn sweep<const FIRST: bool, const SECOND: bool, const THIRD: bool>(
        self,
        batch: Batch,
        rows: [usize; 3],
        summaries: &mut Summaries<Self::Summary>,
    );
}

/// Of the rows that are under way.
pub(super) struct Summaries<T>([T; RING]);

impl<T> Summaries<T> {
    #[inline(always)]
    pub fn of(&mut self, row: usize) -> &mut T {
        &mut self.0[row % RING]
    }
}

/// # Safety
/// The batch's rows are its lines.
#[inline(always)]
pub(super) unsafe fn run<S: Stages>(stages: S, batch: Batch) {
    // Long rows follow each other closely, to stay in L1.
    let lag = (1024 / batch.len).clamp(1, (RING - 1) / 2).min(batch.lines);
    let mut summaries = Summaries([S::Summary::default(); RING]);
    for step in 0..batch.lines + 2 * lag {
        let rows = [step, step.wrapping_sub(lag), step.wrapping_sub(2 * lag)];
        let [first, second, third] = rows.map(|row| row < batch.lines);
        // SAFETY: only rows of the batch are swept.
        unsafe {
            if first && third {
                stages.sweep::<true, true, true>(batch, rows, &mut summaries);
                continue;
            }
            if first {
                stages.sweep::<true, false, false>(batch, rows, &mut summaries);
            }
            if second {
                stages.sweep::<false, true, false>(batch, rows, &mut summaries);
            }
            if third {
                stages.sweep::<false, false, true>(batch, rows, &mut summaries);
            }
        }
    }
}
