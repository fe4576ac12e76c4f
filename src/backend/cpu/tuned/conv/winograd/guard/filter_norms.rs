//! The norms of each filter that the guard needs. They are computed at the weights' first use, and kept in the spare
//! floats after their panels.

use std::sync::atomic::{AtomicU32, Ordering};

use super::{ByClass, CLASS_OF, CLASSES, NORM_FACTOR, REPEAT_FACTOR, SUM_FACTOR};
use crate::Result;
use crate::backend::cpu::tuned::conv::Convolution;
use crate::backend::cpu::tuned::conv::winograd::{POINTS, SPAN, TAPS, transforms};
use crate::backend::cpu::tuned::engine::{Engine, Workload};
use crate::backend::cpu::tuned::matrix::Target;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// The levels `t` of the lower bound, as shares of a filter's mean magnitude. The low one suits sparse inputs.
const LEVELS: [f32; 2] = [0.1, 0.3];
/// The norms of a vector of filters: one for each class of points, and two for each level.
const ROWS: usize = CLASSES * CLASSES + 2 * LEVELS.len();
/// Weights whose magnitudes differ by less than this share count as repeated.
const NEARLY_EQUAL: f32 = 1.0 / 1024.0;
/// A weight at one point takes about as long as this many multiply-adds.
const POINT_COST: usize = 12;

/// The state in the first word of the spare floats. Packing zeroes it.
const ABSENT: u32 = 0;
const BEING_STORED: u32 = 1;
const STORED: u32 = 2;

/// The norms, as [`ROWS`] cache lines for each [`MAX_LANES`] filters.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned::conv::winograd) struct FilterNorms(Target);

impl FilterNorms {
    /// The floats that the panels of this many filters need to spare: a line for the state, and then the norms.
    pub fn spare_len(filters: usize) -> usize {
        MAX_LANES + ROWS * filters.next_multiple_of(MAX_LANES)
    }

    /// Gives the norms of the weights. The first thread to use those stores the norms, and a thread that arrives
    /// meanwhile computes a copy of its own rather than wait.
    ///
    /// # Safety
    /// The conditions of [`Convolution::compute`] hold, and the panels have [`Self::spare_len`] spare floats.
    pub unsafe fn of(engine: Engine, conv: &Convolution) -> Result<Self> {
        let weights = conv.weights;
        // SAFETY: the word is aligned, and after the packing that zeroed it, it is only accessed atomically.
        let state = unsafe { AtomicU32::from_ptr(weights.spare().cast()) };
        let stored = Self(Target::new(weights.spare().wrapping_add(MAX_LANES), MAX_LANES));
        match state.compare_exchange(ABSENT, BEING_STORED, Ordering::Acquire, Ordering::Acquire) {
            Ok(_) => {
                // SAFETY: this thread won the exchange, so no other writes the norms, or reads them before `STORED`.
                let outcome = unsafe { stored.fill(engine, conv) };
                state.store(if outcome.is_ok() { STORED } else { ABSENT }, Ordering::Release);
                outcome.map(|()| stored)
            }
            Err(STORED) => Ok(stored),
            Err(_) => {
                let own =
                    Self(Target::new((conv.temporaries)(weights.spare_len * size_of::<f32>())?.cast(), MAX_LANES));
                // SAFETY: the temporary has room for the norms.
                unsafe { own.fill(engine, conv) }.map(|()| own)
            }
        }
    }

    /// # Safety
    /// `self` has room for the norms of the convolution's weights, and no other user.
    unsafe fn fill(self, engine: Engine, conv: &Convolution) -> Result<()> {
        let (weights, channels) = (conv.weights, conv.geometry.channels);
        let (units, unit_cost) = (weights.n.div_ceil(MAX_LANES), MAX_LANES * channels * POINTS * POINT_COST);
        engine.spread(Workload { op: conv.op, units, unit_cost, scratch: 0 }, &|units, _| {
            for first in units.flatten().map(|unit| unit * MAX_LANES) {
                with_vector!(engine.isa, V => for filter in (first..weights.n.min(first + MAX_LANES)).step_by(V::LANES) {
                    let within = filter % weights.layout.width;
                    // SAFETY: the panel's rows and the norms are padded to `MAX_LANES`, and no other unit has these.
                    unsafe { self.at_filter(filter).measure::<V>(weights.panel(0, filter - within).at(0, within), channels) }
                })
            }
        })
    }

    /// The norms of the vector of filters that starts at this one.
    #[inline(always)]
    pub(super) fn at_filter(self, filter: usize) -> Self {
        Self(self.0.at(filter / MAX_LANES * ROWS, filter % MAX_LANES))
    }

    /// `‖U‖₄` over a class of points, times its factor over [`SUM_FACTOR`].
    ///
    /// # Safety
    /// The norms have been filled, and `self` is at the start of a vector of filters.
    #[inline(always)]
    pub(super) unsafe fn of_class<V: Vector>(self, class: usize) -> V {
        // SAFETY: each class has a row, which is padded to whole vectors.
        unsafe { V::load(self.0.at(class, 0).start) }
    }

    /// For each level, `t` and `−‖max(t − |w|, 0)‖₂`.
    ///
    /// # Safety
    /// The norms have been filled, and `self` is at the start of a vector of filters.
    #[inline(always)]
    pub(super) unsafe fn levels<V: Vector>(self) -> [[V; 2]; LEVELS.len()] {
        let mut levels = [[V::splat(0.0); 2]; LEVELS.len()];
        for (row, value) in levels.as_flattened_mut().iter_mut().enumerate() {
            // SAFETY: each level has two rows after the classes', which are padded to whole vectors.
            *value = unsafe { V::load(self.0.at(CLASSES * CLASSES + row, 0).start) };
        }
        levels
    }

    /// Fills in one vector of filters. Their weights are divided by their mean magnitude, which keeps the powers in
    /// range.
    ///
    /// # Safety
    /// The panel has a vector for each tap of each channel, and no other thread uses this vector of the norms.
    #[inline(always)]
    unsafe fn measure<V: Vector>(self, panel: Target, channels: usize) {
        let (zero, one) = (V::splat(0.0), V::splat(1.0));
        // SAFETY: the panel has a vector for each tap of each channel, and the norms have one in each row.
        unsafe {
            let mut total = zero;
            for term in 0..TAPS * channels {
                total = total + V::load(panel.at(term, 0).start).abs();
            }
            let mean = total / V::splat((TAPS * channels) as f32);
            let inverse = one / mean.at_least(V::splat(f32::MIN_POSITIVE));

            let mut squares = [zero; LEVELS.len()];
            for term in 0..TAPS * channels {
                let size = V::load(panel.at(term, 0).start).abs() * inverse;
                for (squares, level) in squares.iter_mut().zip(LEVELS) {
                    let shortfall = (V::splat(level) - size).at_least(zero);
                    *squares = shortfall.mul_add(shortfall, *squares);
                }
            }
            for (index, level) in LEVELS.into_iter().enumerate() {
                let rows = self.0.at(CLASSES * CLASSES + 2 * index, 0);
                (V::splat(level) * mean).store(rows.start);
                (zero - squares[index].sqrt() * mean).store(rows.at(1, 0).start);
            }

            let (mut powers, mut repeats) = (ByClass::<V>::for_powers(), ByClass::<V>::splat(0.0));
            for y in 0..SPAN {
                let mut earlier = [[zero; 2]; SPAN];
                for channel in 0..channels {
                    let points = transforms::taps::<V>(panel.at(channel, 0).start, channels * panel.row_stride, y);
                    for x in 0..SPAN {
                        let (size, [last, before_last]) = (points[x].abs() * inverse, earlier[x]);
                        let gap = (size - last).abs().at_most((size - before_last).abs());
                        repeats.add([y, x], V::select(gap.less_than(size * V::splat(NEARLY_EQUAL)), one, zero));
                        powers.add_fourth_power([y, x], size);
                        earlier[x] = [size, last];
                    }
                }
            }
            let points_in = |class: usize| CLASS_OF.iter().filter(|&&other| other == class).count();
            for x in 0..CLASSES {
                for y in 0..CLASSES {
                    let repeats = repeats.0[x][y] / V::splat((points_in(x) * points_in(y)) as f32);
                    let factor =
                        (repeats * repeats).mul_add(V::splat(REPEAT_FACTOR / channels as f32), V::splat(NORM_FACTOR));
                    let norm = powers.0[x][y].sqrt().sqrt() * mean;
                    (norm * factor / V::splat(SUM_FACTOR)).store(self.0.at(x * CLASSES + y, 0).start);
                }
            }
        }
    }
}
