//! Where `Resize` samples along one axis, and with what weights.

use crate::Result;
use crate::error::ensure;
use crate::onnx::attributes::Attributes;

/// What happens to one axis.
pub(super) struct Stretch {
    pub axis: usize,
    pub from: usize,
    pub to: usize,
    /// `to` before it was made a whole number. ONNX's own cases place the samples by this.
    length: f64,
    /// The part of the input that is sampled, from 0 to 1.
    pub region: [f64; 2],
}

impl Stretch {
    pub fn new(axis: usize, from: usize, length: f64, to: usize) -> Self {
        Self { axis, from, to, length, region: [0.0, 1.0] }
    }

    pub fn scale(&self) -> f64 {
        self.length / self.from as f64
    }

    pub fn changes_nothing(&self) -> bool {
        self.length == self.from as f64 && self.region == [0.0, 1.0]
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transform {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    HalfPixelForNearest,
    AlignCorners,
    Asymmetric,
    Crop,
}

impl Transform {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let transforms = [
            ("half_pixel", Self::HalfPixel),
            ("half_pixel_symmetric", Self::HalfPixelSymmetric),
            ("pytorch_half_pixel", Self::PytorchHalfPixel),
            ("tf_half_pixel_for_nn", Self::HalfPixelForNearest),
            ("align_corners", Self::AlignCorners),
            ("asymmetric", Self::Asymmetric),
            ("tf_crop_and_resize", Self::Crop),
        ];
        attributes.choice("coordinate_transformation_mode", &transforms)
    }

    /// Where a position of the output lies in the input. Division comes last, so that a whole result is exact.
    pub fn source(self, stretch: &Stretch, position: usize) -> f64 {
        let (at, from, length, [start, end]) = (position as f64, stretch.from as f64, stretch.length, stretch.region);
        let centre = (at + 0.5) * from / length;
        match self {
            Self::PytorchHalfPixel | Self::AlignCorners if stretch.to == 1 => 0.0,
            Self::Crop if stretch.to == 1 => (start + end) / 2.0 * (from - 1.0),
            Self::HalfPixel | Self::PytorchHalfPixel => centre - 0.5,
            Self::HalfPixelSymmetric => from / 2.0 * (1.0 - stretch.to as f64 / length) + centre - 0.5,
            Self::HalfPixelForNearest => centre,
            Self::Asymmetric => at * from / length,
            Self::AlignCorners => at * (from - 1.0) / (length - 1.0),
            Self::Crop => start * (from - 1.0) + at * (end - start) * (from - 1.0) / (stretch.to - 1) as f64,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Filter {
    Nearest(Rounding),
    Weighted { kernel: Kernel, antialias: bool, exclude_outside: bool },
}

impl Filter {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let roundings = [
            ("round_prefer_floor", Rounding::HalfDown),
            ("round_prefer_ceil", Rounding::HalfUp),
            ("floor", Rounding::Down),
            ("ceil", Rounding::Up),
        ];
        let rounding = attributes.choice("nearest_mode", &roundings)?;
        let cubic = Kernel::Cubic(attributes.float_or("cubic_coeff_a", -0.75)?.into());
        let kernel = attributes
            .choice("mode", &[("nearest", None), ("linear", Some(Kernel::Linear)), ("cubic", Some(cubic))])?;
        let antialias = attributes.flag_or("antialias", false)?;
        let exclude_outside = attributes.flag_or("exclude_outside", false)?;
        ensure!(kernel.is_some() || !antialias, Unsupported, "`antialias` needs the mode linear or cubic");
        Ok(kernel.map_or(Self::Nearest(rounding), |kernel| Self::Weighted { kernel, antialias, exclude_outside }))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Before opset 11: up to shrink, and down to grow.
    ByScale,
}

impl Rounding {
    pub fn nearest(self, stretch: &Stretch, source: f64) -> u32 {
        // A scale is an F32, so a position within that precision of a boundary is meant to be on it.
        let boundary = (2.0 * source).round() / 2.0;
        let source = if source as f32 == boundary as f32 { boundary } else { source };
        let position = match self {
            Self::HalfDown => (source - 0.5).ceil(),
            Self::HalfUp => (source + 0.5).floor(),
            Self::ByScale if stretch.scale() < 1.0 => source.ceil(),
            Self::Down | Self::ByScale => source.floor(),
            Self::Up => source.ceil(),
        };
        (position as u32).min(stretch.from as u32 - 1)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Linear,
    /// With its coefficient.
    Cubic(f64),
}

impl Kernel {
    fn reach(self, width: f64) -> f64 {
        if matches!(self, Self::Linear) { width } else { 2.0 * width }
    }

    /// The most inputs behind one output, for a kernel that is `width` times as wide as usual.
    pub fn taps(self, width: f64) -> usize {
        ((2.0 * self.reach(width)).ceil() as usize).saturating_add(1)
    }

    fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (Self::Linear, x) => (1.0 - x).max(0.0),
            (Self::Cubic(a), x) if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            (Self::Cubic(a), x) if x < 2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
            _ => 0.0,
        }
    }

    /// Fills in the weights of the inputs around `source`, and gives the start and length of their run.
    /// A tap outside the axis reads its edge, unless it is excluded.
    pub fn run(self, source: f64, width: f64, size: usize, exclude_outside: bool, weights: &mut [f64]) -> [usize; 2] {
        let (reach, last) = (self.reach(width), size as i64 - 1);
        let source = source.clamp(-reach, last as f64 + reach);
        let taps = (source - reach).floor() as i64 + 1..(source + reach).ceil() as i64;
        let inside = |tap: i64| tap.clamp(0, last) as usize;
        let (first, end) = (inside(taps.start), inside(taps.end - 1) + 1);
        for tap in taps.filter(|tap| !exclude_outside || (0..=last).contains(tap)) {
            weights[inside(tap) - first] += self.weight((tap as f64 - source) / width);
        }
        let sum: f64 = weights.iter().sum();
        weights.iter_mut().filter(|_| sum != 0.0).for_each(|weight| *weight /= sum);
        [first, end - first]
    }
}
