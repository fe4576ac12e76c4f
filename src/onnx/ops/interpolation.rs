//! The geometry of `Resize` along one axis: where each output position samples the input, and with what weights. All of
//! it runs on the host, in f64.

use crate::Result;
use crate::error::ensure;
use crate::onnx::attributes::Attributes;

/// A scale as a fraction of whole numbers. With a fraction, a sample that should lie on a pixel, or halfway between
/// two, is computed to lie exactly there.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    outputs: f64,
    inputs: f64,
}

impl Scale {
    pub fn of_sizes(from: usize, to: usize) -> Self {
        Self { outputs: to as f64, inputs: from as f64 }
    }

    /// The fraction that a positive F32 stands for, such as 1/3 for 0.33333334: the first convergent of its continued
    /// fraction that rounds to it.
    pub fn of_f32(scale: f64) -> Self {
        let (mut earlier, mut latest) = (Self { outputs: 0.0, inputs: 1.0 }, Self { outputs: 1.0, inputs: 0.0 });
        // Euclid's algorithm, whose remainders are exact in floating point.
        let (mut dividend, mut divisor) = (scale, 1.0);
        loop {
            let remainder: f64 = dividend % divisor;
            let term = ((dividend - remainder) / divisor).round();
            let (outputs, inputs) = (term * latest.outputs + earlier.outputs, term * latest.inputs + earlier.inputs);
            (earlier, latest, dividend, divisor) = (latest, Self { outputs, inputs }, divisor, remainder);
            if remainder == 0.0 || latest.ratio() as f32 == scale as f32 {
                return latest;
            }
        }
    }

    pub fn ratio(self) -> f64 {
        self.outputs / self.inputs
    }

    /// Scales a length in the input to one in the output.
    pub fn apply(self, length: usize) -> f64 {
        length as f64 * self.outputs / self.inputs
    }

    /// Converts a distance in the output to one in the input. It divides last, so that a whole result is exact.
    fn undo(self, distance: f64) -> f64 {
        distance * self.inputs / self.outputs
    }
}

/// How one axis is resized, from the size `from` to the size `to`.
pub(super) struct AxisResize {
    pub axis: usize,
    pub from: usize,
    pub to: usize,
    /// This differs from `to / from` if the output size had to be rounded.
    pub scale: Scale,
    /// The start and the end of the part of the input that is sampled, as fractions of the axis.
    pub region: [f64; 2],
}

impl AxisResize {
    pub fn new(axis: usize, from: usize, to: usize, scale: Scale) -> Self {
        Self { axis, from, to, scale, region: [0.0, 1.0] }
    }

    /// Whether the whole axis is sampled, and keeps its size.
    pub fn keeps_size(&self) -> bool {
        self.to == self.from && self.region == [0.0, 1.0]
    }

    /// Where `tf_crop_and_resize` samples for the output position that is the fraction `share` of the way along the
    /// axis.
    fn cropped(&self, share: f64) -> f64 {
        let ([start, end], last) = (self.region, self.from as f64 - 1.0);
        let source = (start + share * (end - start)) * last;
        // The region is given in F32. A sample that is within that precision of a pixel, or of the midpoint of two, is
        // moved onto it.
        let (boundary, precision) = ((2.0 * source).round() / 2.0, f64::from(f32::EPSILON) / 2.0);
        if (source - boundary).abs() <= start.abs().max(end.abs()) * last * precision { boundary } else { source }
    }
}

/// The attribute `coordinate_transformation_mode`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CoordinateTransform {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    HalfPixelForNearest,
    AlignCorners,
    Asymmetric,
    Crop,
}

impl CoordinateTransform {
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

    /// The coordinate in the input at which an output position samples.
    pub fn source(self, stretch: &AxisResize, position: usize) -> f64 {
        let (at, from, to, scale) = (position as f64, stretch.from as f64, stretch.to as f64, stretch.scale);
        match self {
            Self::PytorchHalfPixel | Self::AlignCorners if stretch.to == 1 => 0.0,
            Self::HalfPixel | Self::PytorchHalfPixel => scale.undo(at + 0.5) - 0.5,
            Self::HalfPixelSymmetric => scale.undo(at + 0.5 - to / 2.0) + from / 2.0 - 0.5,
            Self::HalfPixelForNearest => scale.undo(at + 0.5),
            Self::Asymmetric => scale.undo(at),
            Self::AlignCorners => at * (from - 1.0) / (to - 1.0),
            Self::Crop => stretch.cropped(if stretch.to == 1 { 0.5 } else { at / (to - 1.0) }),
        }
    }

    /// Whether each output position samples exactly the same position of the input, so that the axis can be skipped.
    pub fn changes_nothing(self, stretch: &AxisResize) -> bool {
        stretch.keeps_size() && (stretch.scale.ratio() == 1.0 || matches!(self, Self::AlignCorners | Self::Crop))
    }
}

/// The attribute `mode`, with the attributes that go with it.
#[derive(Clone, Copy)]
pub(super) enum Filter {
    Nearest(Rounding),
    Weighted { kernel: FilterKernel, antialias: bool, exclude_outside: bool },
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
        let cubic = FilterKernel::Cubic(attributes.float_or("cubic_coeff_a", -0.75)?.into());
        let kernel = attributes
            .choice("mode", &[("nearest", None), ("linear", Some(FilterKernel::Linear)), ("cubic", Some(cubic))])?;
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
    /// The rule before opset 11: round up when shrinking, and down when enlarging.
    ByScale,
}

impl Rounding {
    pub fn nearest(self, stretch: &AxisResize, source: f64) -> u32 {
        let position = match self {
            Self::HalfDown => (source - 0.5).ceil(),
            Self::HalfUp => (source + 0.5).floor(),
            Self::ByScale if stretch.scale.ratio() < 1.0 => source.ceil(),
            Self::Down | Self::ByScale => source.floor(),
            Self::Up => source.ceil(),
        };
        (position as u32).min(stretch.from as u32 - 1)
    }
}

#[derive(Clone, Copy)]
pub(super) enum FilterKernel {
    Linear,
    /// Keys' cubic convolution kernel, with its coefficient `a`.
    Cubic(f64),
}

impl FilterKernel {
    fn reach(self, width: f64) -> f64 {
        if matches!(self, Self::Linear) { width } else { 2.0 * width }
    }

    /// The most input elements that contribute to one output. `width` is above 1 when antialiasing widens the kernel.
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

    /// Writes the normalised weights of the consecutive input elements around `source`, and returns the first element's
    /// position and their count. A tap outside the axis reads the edge, unless `exclude_outside` is set.
    pub fn fill_weights(
        self,
        source: f64,
        width: f64,
        size: usize,
        exclude_outside: bool,
        weights: &mut [f64],
    ) -> [usize; 2] {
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
