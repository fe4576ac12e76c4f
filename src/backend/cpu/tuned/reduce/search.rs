//! argmax and argmin. A line's state is the position of its best element so far, and that element.

use std::convert::identity;

use super::kernels::{Kernels, Leaf, States};
use crate::DType;
use crate::backend::cpu::tuned::lanes::{Lanes, each_group};

/// The rows, or the groups of lanes, that are compared with the best so far together.
const ROUND: usize = 4;

pub(super) fn kernels<L: Lanes, const GREATEST: bool>(dtype: DType) -> Kernels {
    Kernels {
        dtype,
        // Positions within a leaf are exact as F32.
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

/// Whether a later element takes the place of the best. NaN wins, and a tie does not.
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

/// The position of the best of `len` adjacent elements. Each lane notes the round in which its best came, and only the
/// first round that has the line's best is looked at again.
#[inline(always)]
unsafe fn best_of_line<L: Lanes, const GREATEST: bool>(from: *const L::Item, len: usize) -> usize {
    let (worst, nowhere) = (if GREATEST { f64::NEG_INFINITY } else { f64::INFINITY }, L::of(f64::INFINITY));
    let round = ROUND * L::COUNT;
    let (mut best, mut best_start, mut start) = (L::of(worst), L::of(0.0), L::of(0.0));
    let mut note = identity(
        #[inline(always)]
        |value: L, step: usize| {
            best_start = if_worse::<L, GREATEST>(best, value, start, best_start);
            best = better::<L, GREATEST>(best, value);
            start = start + L::of(step as f64);
        },
    );
    // SAFETY: every read stays within the line.
    unsafe {
        for index in 0..len / round {
            let at = from.add(index.wrapping_mul(round));
            let first = better::<L, GREATEST>(L::read(at, L::COUNT), L::read(at.add(L::COUNT), L::COUNT));
            let at = at.add(2 * L::COUNT);
            let second = better::<L, GREATEST>(L::read(at, L::COUNT), L::read(at.add(L::COUNT), L::COUNT));
            note(better::<L, GREATEST>(first, second), round);
        }
        let rest = from.add(len - len % round);
        each_group::<L>(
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
        each_group::<L>(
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

unsafe fn along<L: Lanes, const GREATEST: bool>(leaf: Leaf, States([positions, values]): States) {
    L::compiled(
        #[inline(always)]
        move || {
            for line in 0..leaf.lines {
                let from = leaf.elements.row::<L::Item>(line);
                // SAFETY: the leaf has the line, and there is room for its state.
                unsafe {
                    let at = best_of_line::<L, GREATEST>(from, leaf.len);
                    *positions.cast::<u32>().add(line) = (leaf.first + at) as u32;
                    *values.cast::<L::Item>().add(line) = *from.add(at);
                }
            }
        },
    )
}

unsafe fn across<L: Lanes, const GREATEST: bool>(leaf: Leaf, States([positions, values]): States) {
    // SAFETY: the leaf has these rows, and there is room for a state for each line.
    unsafe {
        let positions = std::slice::from_raw_parts_mut(positions.cast::<u32>(), leaf.lines);
        let values = std::slice::from_raw_parts_mut(values.cast::<L::Item>(), leaf.lines);
        positions.fill(leaf.first as u32);
        values.as_mut_ptr().copy_from_nonoverlapping(leaf.elements.row(0), leaf.lines);
        L::compiled(
            #[inline(always)]
            move || {
                for first in (1..leaf.len).step_by(ROUND) {
                    // Past the end the last row comes again, and ties with itself.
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

unsafe fn merge<L: Lanes, const GREATEST: bool>(both: [States; 2], lines: usize, _: [f64; 2]) {
    let [earlier, later] = both.map(|States([positions, values])| (positions.cast::<u32>(), values.cast::<L::Item>()));
    L::compiled(
        #[inline(always)]
        move || {
            for line in 0..lines {
                // SAFETY: both have a state for each line.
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
