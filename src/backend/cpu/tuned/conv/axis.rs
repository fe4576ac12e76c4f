//! How a window moves along one axis of an image.

use std::ops::Range;

/// One spatial axis of a convolution. `input` and `output` are its sizes, and `taps` is the filter's.
#[derive(Clone, Copy, Debug)]
pub(in crate::backend::cpu::tuned) struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The number of zeros before the image.
    pub padding: usize,
    /// The elements in memory from one of the input's pixels to the next along this axis.
    pub input_stride: isize,
}

impl Axis {
    /// An axis that the convolution lacks, such as the height of a 1-D signal.
    pub const SINGLE: Self = Self { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, padding: 0, input_stride: 0 };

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

    /// Whether each output reads one input, and none reads the padding.
    pub fn is_pointwise(&self) -> bool {
        self.taps == 1 && self.padding == 0 && self.output <= self.input.div_ceil(self.stride)
    }
}
