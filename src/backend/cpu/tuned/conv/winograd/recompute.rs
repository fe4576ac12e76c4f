//! Keeps track of the rows of tiles that the direct kernel must compute again, because too many of their outputs failed
//! the guard, or because they have a value that is not finite.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::SIDE;
use crate::backend::cpu::tuned::conv::Geometry;

/// Past this many rows of tiles, neighbours share a counter.
const COUNTERS: usize = 512;
/// A row is recomputed if more than one in this many of its outputs fail. One output alone takes about four times as
/// long as it does in the direct kernel.
const OUTPUTS_PER_FAILURE: usize = 4;

/// A `band` is a row of tiles, counted over all images. It is *marked* once it is known to need recomputing.
///
/// Failures go uncounted only once a band is marked, so which bands end up marked does not depend on the threads.
pub(in crate::backend::cpu::tuned::conv) struct RowsToRecompute {
    /// For each `bands_per_counter` bands, the number of outputs that have failed the guard.
    failures: [AtomicUsize; COUNTERS],
    /// With more failures than this, a counter's bands are marked.
    limit: usize,
    /// The output's height and width.
    size: [usize; 2],
    bands: usize,
    bands_per_counter: usize,
}

impl RowsToRecompute {
    pub(super) fn none(geometry: &Geometry) -> Self {
        let [_, y, x] = geometry.axes;
        let bands = geometry.images * y.output.div_ceil(SIDE);
        let bands_per_counter = bands.div_ceil(COUNTERS);
        Self {
            failures: [const { AtomicUsize::new(0) }; COUNTERS],
            limit: bands_per_counter * SIDE * x.output * geometry.filters / OUTPUTS_PER_FAILURE,
            size: [y.output, x.output],
            bands,
            bands_per_counter,
        }
    }

    pub(super) fn add_failures(&self, band: usize, outputs: usize) {
        self.failures[band / self.bands_per_counter].fetch_add(outputs, Ordering::Relaxed);
    }

    pub(super) fn mark(&self, band: usize) {
        self.failures[band / self.bands_per_counter].fetch_max(self.limit + 1, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn is_marked(&self, band: usize) -> bool {
        self.failures[band / self.bands_per_counter].load(Ordering::Relaxed) > self.limit
    }

    /// The runs of pixels to recompute, counted over all images.
    pub fn pixels(&self) -> impl Iterator<Item = Range<usize>> {
        let [height, width] = self.size;
        let first_pixel = move |counter: usize| {
            let (band, bands) = ((counter * self.bands_per_counter).min(self.bands), height.div_ceil(SIDE));
            (band / bands * height + band % bands * SIDE) * width
        };
        let is_marked = move |failures: &AtomicUsize| failures.load(Ordering::Relaxed) > self.limit;
        let used = &self.failures[..self.bands.div_ceil(self.bands_per_counter)];
        let mut end = 0;
        used.chunk_by(move |a, b| is_marked(a) == is_marked(b)).filter_map(move |run| {
            end += run.len();
            is_marked(&run[0]).then(|| first_pixel(end - run.len())..first_pixel(end))
        })
    }
}
