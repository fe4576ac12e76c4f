//! Keeps a NaN or an infinity in the value of a hidden key out of the result.
//!
//! The kernels give a hidden key the weight 0, and 0 times such a value is NaN. So a row that comes out with a NaN is
//! computed again here, key by key, from only the keys that it sees. Finite values never take this path.

use super::operands::{RowIndex, SoftmaxState};
use super::{Attention, GroupTask, LEAST_SCORE, MAX_HEAD_SIZE};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::lanes::{Lanes, fold_line};
use crate::backend::cpu::tuned::matrix::{Matrix, Target, copy_block};
use crate::backend::cpu::tuned::simd::{Vector, each_vector, with_vector};

/// The keys whose mask is widened at once.
const KEY_BLOCK: usize = 64;

impl GroupTask<'_> {
    /// Whether a row must be recomputed, because a hidden key may have put a NaN in its weighted sum of values.
    ///
    /// # Safety
    /// `weighted` has `value_size` readable floats.
    #[inline(always)]
    pub(super) unsafe fn needs_recompute<V: Vector>(&self, weighted: *const f32, state: SoftmaxState) -> bool {
        let hides_keys = self.group.mask.is_some() || self.attention.causal;
        // With a NaN among the weights, the whole row is rightly NaN.
        if !hides_keys || !self.attention.skips_hidden_values || state.sum.is_nan() {
            return false;
        }
        let mut total = V::splat(0.0);
        each_vector::<V>(
            self.attention.value_size,
            #[inline(always)]
            // SAFETY: `each_vector` keeps `column + count` within the `value_size` floats of `weighted`.
            |column, count| total = total + unsafe { V::read(weighted.add(column), count) },
        );
        total.sum().is_nan()
    }

    /// Recomputes a row's weighted sum of values from only the keys that it sees, and returns the matching state.
    ///
    /// # Safety
    /// The group has that row, and `weighted` has `value_size` writable floats that nothing else uses.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn attend_to_seen_keys(&self, isa: Isa, place: RowIndex, weighted: *mut f32) -> SoftmaxState {
        let Attention { heads, size, value_size, scale, .. } = *self.attention;
        let widen = |row: Matrix, len: usize, to: &mut [f32; MAX_HEAD_SIZE]| {
            // SAFETY: each call passes a row of the group with its head size as `len`. That is at most `MAX_HEAD_SIZE`,
            // which is whole vectors.
            unsafe { copy_block(isa, row, [1, len], Target::new(to.as_mut_ptr(), 0)) }
        };
        let ([mut query, mut row], mut added) = ([[0.0; MAX_HEAD_SIZE]; 2], [0.0; KEY_BLOCK]);
        // One running sum over all the keys stays accurate in f64.
        let (mut sums, mut sum, mut greatest) = ([0.0; MAX_HEAD_SIZE], 0.0, LEAST_SCORE);
        widen(self.group.q.row(place), size, &mut query);
        with_vector!(isa, V => for keys in self.key_blocks(KEY_BLOCK, place.query * heads) {
            if let Some(mask) = self.group.mask {
                // SAFETY: the mask has this row and the task's keys, and `added` holds a block, which is whole vectors.
                unsafe { mask.widen(isa, place, &keys, added.as_mut_ptr()) };
            }
            for (key, added) in keys.zip(added).filter(|&(_, added)| added != f32::NEG_INFINITY) {
                widen(self.group.k.at(key, 0), size, &mut row);
                let [product] = fold_line(size, 0.0, std::ops::Add::add, #[inline(always)] |at, count| {
                    // SAFETY: `at + count` is at most `size`, and both arrays have `MAX_HEAD_SIZE` floats.
                    unsafe { [V::read(query.as_ptr().add(at), count) * V::read(row.as_ptr().add(at), count)] }
                });
                let (score, before) = (product.first_lane() * scale + added, greatest);
                greatest = greatest.max(score);
                let [rescale, weight] = [before, score].map(|score| (f64::from(score) - f64::from(greatest)).exp());
                sum = sum * rescale + weight;
                widen(self.group.v.at(key, 0), value_size, &mut row);
                for (total, &value) in sums[..value_size].iter_mut().zip(&row) {
                    *total = *total * rescale + weight * f64::from(value);
                }
            }
        });
        for (column, &total) in sums[..value_size].iter().enumerate() {
            // SAFETY: `weighted` has `value_size` elements.
            unsafe { *weighted.add(column) = total as f32 };
        }
        SoftmaxState { greatest, sum: sum as f32 }
    }
}
