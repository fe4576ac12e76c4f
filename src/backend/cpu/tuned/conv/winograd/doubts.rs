//! The rows of tiles whose results cannot be trusted, and are computed again directly.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::SIDE;
use crate::backend::cpu::tuned::conv::Geometry;

/// Past this many rows of tiles, neighbours share a flag.
const FLAGS: usize = 1024;

pub(in crate::backend::cpu::tuned::conv) struct Doubts {
    flags: [AtomicBool; FLAGS],
    /// The output's height and width.
    size: [usize; 2],
    /// The rows of tiles in all images, and for each flag.
    bands: usize,
    bands_per_flag: usize,
}

impl Doubts {
    pub(super) fn none(geometry: &Geometry) -> Self {
        let [_, y, x] = geometry.axes;
        let bands = geometry.images * y.output.div_ceil(SIDE);
        let flags = [const { AtomicBool::new(false) }; FLAGS];
        Self { flags, size: [y.output, x.output], bands, bands_per_flag: bands.div_ceil(FLAGS) }
    }

    /// `band` is a row of tiles, counted over all images.
    pub(super) fn raise(&self, band: usize) {
        self.flags[band / self.bands_per_flag].store(true, Ordering::Relaxed);
    }

    /// The runs of doubtful pixels, counted over all images.
    pub fn pixels(&self) -> impl Iterator<Item = Range<usize>> {
        let [height, width] = self.size;
        let first_pixel = move |flag: usize| {
            let (band, bands) = ((flag * self.bands_per_flag).min(self.bands), height.div_ceil(SIDE));
            (band / bands * height + band % bands * SIDE) * width
        };
        let is_raised = |flag: &AtomicBool| flag.load(Ordering::Relaxed);
        let used = &self.flags[..self.bands.div_ceil(self.bands_per_flag)];
        let mut end = 0;
        used.chunk_by(move |a, b| is_raised(a) == is_raised(b)).filter_map(move |run| {
            end += run.len();
            is_raised(&run[0]).then(|| first_pixel(end - run.len())..first_pixel(end))
        })
    }
}
