//! The kernels of `argmax` and `argmin`. A line's state is the position of its best element so far, and that element.
//! As in PyTorch, the first NaN wins, and otherwise the first of equal elements.

use std::convert::identity;

use super::kernels::{Leaf, ReduceKernels, States};
use crate::DType;
use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::simd::each_vector;

/// The rows, or the vectors of a line, that are compared with the best so far in one round.
const ROUND: usize = 4;

pub(super) fn kernels<L: Lanes, const GREATEST: bool>(dtype: DType) -> ReduceKernels {
    ReduceKernels {
        dtype,
        // Positions are carried in the lanes, so a leaf must be short enough for them to be exact in F32.
        leaf_len: 1 << 13,
        cost: 96 / L::COUNT,
        along: along::<L, GREATEST>,
        across: across::<L, GREATEST>,
        merge: merge::<L, GREATEST>,
        finish: |_, _, _| {},
        results: DType::U32,
    }
}

#[inline(always)]
fn is_nan<T: PartialOrd>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}

/// Whether a later element replaces the best so far. A NaN beats any number, and a tie keeps the earlier element.
#[inline(always)]
fn wins<T: Copy + PartialOrd, const GREATEST: bool>(later: T, best: T) -> bool {
    let holds = if GREATEST { later <= best } else { later >= best };
    !holds & !is_nan(best)
}

#[inline(always)]
fn better<L: Lanes, const GREATEST: bool>(a: L, b: L) -> L {
    if GREATEST { a.greater(b) } else { a.lesser(b) }
}

#[inline(always)]
fn if_worse<L: Lanes, const GREATEST: bool>(value: L, other: L, then: L, otherwise: L) -> L {
    if GREATEST { value.if_less(other, then, otherwise) } else { other.if_less(value, then, otherwise) }
}

/// The position of the best of `len` contiguous elements.
///
/// 1. Each lane tracks its best value, and the start of the round in which that came.
/// 2. The earliest round that holds the line's best value is read again, to find the position within it.
///
/// # Safety
/// `from` has `len` readable elements, and `len` is at least 1.
#[inline(always)]
unsafe fn best_of_line<L: Lanes, const GREATEST: bool>(from: *const L::Item, len: usize) -> usize {
    let (worst, nowhere) = (if GREATEST { f64::NEG_INFINITY } else { f64::INFINITY }, L::of(f64::INFINITY));
    let round = ROUND * L::COUNT;
    let (mut best, mut best_start, mut start) = (L::of(worst), L::of(0.0), L::of(0.0));
    let mut note = identity(
        #[inline(always)]
        |value: L, advance: usize| {
            best_start = if_worse::<L, GREATEST>(best, value, start, best_start);
            best = better::<L, GREATEST>(best, value);
            start = start + L::of(advance as f64);
        },
    );
    // SAFETY: the first loop reads only whole rounds within `len`, and the others read `count` elements that end by
    // `len`. `start` is that of a round that was read.
    unsafe {
        for index in 0..len / round {
            let at = from.add(index.wrapping_mul(round));
            let first = better::<L, GREATEST>(L::read(at, L::COUNT), L::read(at.add(L::COUNT), L::COUNT));
            let at = at.add(2 * L::COUNT);
            let second = better::<L, GREATEST>(L::read(at, L::COUNT), L::read(at.add(L::COUNT), L::COUNT));
            note(better::<L, GREATEST>(first, second), round);
        }
        let rest = from.add(len - len % round);
        each_vector::<L>(
            len % round,
            #[inline(always)]
            |at, count| note(L::read(rest.add(at), count).padded(count, worst), 0),
        );
        let top = best.folded(better::<L, GREATEST>);
        if top.first().is_nan() {
            return (0..len).position(|at| is_nan(*from.add(at))).unwrap_or(0);
        }
        let start = if_worse::<L, GREATEST>(best, top, nowhere, best_start).folded(L::lesser).first() as usize;
        let mut offset = nowhere;
        each_vector::<L>(
            round.min(len - start),
            #[inline(always)]
            |at, count| {
                let value = L::read(from.add(start + at), count).padded(count, worst);
                offset = offset.lesser(if_worse::<L, GREATEST>(value, top, nowhere, L::numbers() + L::of(at as f64)));
            },
        );
        start + offset.folded(L::lesser).first() as usize
    }
}

/// # Safety
/// The leaf has `lines` rows of `len` elements of `L::Item`, and the states have room for each line.
unsafe fn along<L: Lanes, const GREATEST: bool>(leaf: Leaf, States([positions, values]): States) {
    L::compiled(
        #[inline(always)]
        move || {
            for line in 0..leaf.lines {
                let from = leaf.elements.row::<L::Item>(line);
                // SAFETY: `line` is below `leaf.lines`, so it is a row of `leaf.len` elements and has a state, and `at`
                // is within it.
                unsafe {
                    let at = best_of_line::<L, GREATEST>(from, leaf.len);
                    *positions.cast::<u32>().add(line) = (leaf.first + at) as u32;
                    *values.cast::<L::Item>().add(line) = *from.add(at);
                }
            }
        },
    )
}

/// # Safety
/// The leaf has `len` rows of `lines` elements of `L::Item`, and the states have room for each line and no other user.
unsafe fn across<L: Lanes, const GREATEST: bool>(leaf: Leaf, States([positions, values]): States) {
    // SAFETY: the two arrays are separate and have `leaf.lines` entries each, and every row is clamped to the leaf.
    unsafe {
        let positions = std::slice::from_raw_parts_mut(positions.cast::<u32>(), leaf.lines);
        let values = std::slice::from_raw_parts_mut(values.cast::<L::Item>(), leaf.lines);
        positions.fill(leaf.first as u32);
        values.as_mut_ptr().copy_from_nonoverlapping(leaf.elements.row(0), leaf.lines);
        L::compiled(
            #[inline(always)]
            move || {
                for first in (1..leaf.len).step_by(ROUND) {
                    // Past the end of the leaf the last row is repeated, which changes nothing since a tie never wins.
                    let rows: [usize; ROUND] = std::array::from_fn(|index| (first + index).min(leaf.len - 1));
                    let rows = rows.map(|row| ((leaf.first + row) as u32, leaf.elements.row::<L::Item>(row)));
                    for (line, (position, value)) in positions.iter_mut().zip(&mut *values).enumerate() {
                        let mut best = (*position, *value);
                        for (row, elements) in rows {
                            let later = *elements.add(line);
                            best = if wins::<_, GREATEST>(later, best.1) { (row, later) } else { best };
                        }
                        (*position, *value) = best;
                    }
                }
            },
        )
    }
}

/// # Safety
/// Both arguments hold a position and a value for each of `lines`.
unsafe fn merge<L: Lanes, const GREATEST: bool>(both: [States; 2], lines: usize, _: [f64; 2]) {
    let [earlier, later] = both.map(|States([positions, values])| (positions.cast::<u32>(), values.cast::<L::Item>()));
    L::compiled(
        #[inline(always)]
        move || {
            for line in 0..lines {
                // SAFETY: `line` is below `lines`, for which the caller guarantees an entry in all four arrays.
                unsafe {
                    let (best, rival) =
                        ((*earlier.0.add(line), *earlier.1.add(line)), (*later.0.add(line), *later.1.add(line)));
                    (*earlier.0.add(line), *earlier.1.add(line)) =
                        if wins::<_, GREATEST>(rival.1, best.1) { rival } else { best };
                }
            }
        },
    )
}
