//! How a window moves along one axis of an image.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub(in crate::backend::cpu::tuned) struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The zeros before the image.
    pub padding: usize,
    /// From one of the image's elements to the next.
    pub step: isize,
}

impl Axis {
    /// The height of a signal that has only a width.
    pub const SINGLE: Self = Self { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, padding: 0, step: 0 };

    /// The input position that an output reads at a tap, which may be in the padding.
    #[inline(always)]
    pub fn source(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.padding as isize
    }

    /// The outputs that read the image, and not its padding, at a tap.
    pub fn inside(&self, tap: usize) -> Range<usize> {
        let first_at =
            |position: usize| (position + self.padding).saturating_sub(tap * self.dilation).div_ceil(self.stride);
        first_at(0)..first_at(self.input)
    }

    pub fn is_pointwise(&self) -> bool {
        self.taps == 1 && self.padding == 0 && self.output <= self.input.div_ceil(self.stride)
    }
}
