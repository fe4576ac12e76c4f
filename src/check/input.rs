//! A case's input: its values, which are the same on every run, and its layout in a device's memory.

use std::fmt;

use crate::{DType, Device, PadMode, Result, Tensor};

/// Values at which fast math and hardware built-in functions go wrong. Cast to an integer, they include its least and greatest value.
const EDGES: [f64; 16] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    -20.0,
    100.0,
    1e-6,
    -1e-20,
    12345.678,
    1e20,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Dense,
    /// The last two axes are swapped.
    Transposed,
    ChannelsLast,
    /// Each row starts one element into a longer one, so that nothing is aligned.
    Offset,
    /// The last axis runs backwards.
    Reversed,
    /// Every other element of a buffer.
    Strided,
}

#[derive(Clone)]
pub struct Input {
    pub dtype: DType,
    shape: Vec<usize>,
    layout: Layout,
    /// The range of the random values. `None` picks one that suits the dtype.
    range: Option<(f64, f64)>,
    /// The first elements; the rest are random.
    leading: Vec<f64>,
}

/// Random F32 values.
pub fn random(shape: impl Into<Vec<usize>>) -> Input {
    Input { dtype: DType::F32, shape: shape.into(), layout: Layout::Dense, range: None, leading: Vec::new() }
}

/// An F32 vector of these values.
pub fn given(values: &[f64]) -> Input {
    Input { leading: values.into(), ..random([values.len()]) }
}

impl Input {
    pub fn of(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub fn laid(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Draws the random values from `low` up to, but not including, `high`.
    pub fn within(self, low: f64, high: f64) -> Self {
        Self { range: Some((low, high)), ..self }
    }

    /// Starts the input with the edge values, repeated once for each of them.
    pub fn edges(self) -> Self {
        Self { leading: EDGES.repeat(EDGES.len()), ..self }
    }

    /// Starts the input with a run of each edge value, so that with an operand from [`Self::edges`] every pair occurs.
    pub fn crossed_edges(self) -> Self {
        Self { leading: EDGES.into_iter().flat_map(|edge| [edge; EDGES.len()]).collect(), ..self }
    }

    /// The values as a dense tensor.
    pub fn values(&self, seed: u64, cpu: &Device) -> Result<Tensor> {
        let (low, high) = self.range.unwrap_or(match self.dtype {
            DType::I32 => (-2e9, 2e9),
            DType::U32 => (0.0, 4e9),
            DType::I64 => (-9e15, 9e15),
            DType::U8 => (0.0, 256.0),
            DType::I8 => (-128.0, 128.0),
            DType::Bool => (0.0, 2.0),
            _ => (-2.0, 2.0),
        });
        let value = |position: usize| {
            let random = low + (high - low) * fraction(seed << 32 | position as u64);
            self.leading.get(position).copied().unwrap_or(if self.dtype.is_float() { random } else { random.floor() })
        };
        let values = (0..self.shape.iter().product()).map(value).collect();
        Tensor::from_vec(values, &self.shape, cpu)?.cast(self.dtype)?.eval()
    }

    /// Uploads `values` in this input's layout. The CPU arranges the buffer, so the device under test runs no kernel for it.
    pub fn place(&self, values: &Tensor, device: &Device) -> Result<Tensor> {
        let upload = |stored: Tensor| stored.contiguous()?.to_device(device);
        let padded = |x: &Tensor, widths| {
            let mut all = vec![(0, 0); x.rank() - 1];
            all.push(widths);
            x.pad(&all, PadMode::constant(1))
        };
        match self.layout {
            Layout::Dense => upload(values.clone()),
            Layout::Transposed => upload(values.transpose(-1, -2)?)?.transpose(-1, -2),
            Layout::ChannelsLast => upload(values.permute([0, 2, 3, 1])?)?.permute([0, 3, 1, 2]),
            Layout::Offset => upload(padded(values, (1, 2))?)?.narrow(-1, 1, self.shape[self.shape.len() - 1]),
            Layout::Reversed => upload(values.flip(-1)?)?.flip(-1),
            Layout::Strided => upload(padded(&values.unsqueeze(-1)?, (0, 1))?)?.narrow(-1, 0, 1)?.squeeze(-1),
        }
    }
}

/// SplitMix64's output for this count, in `[0, 1)`.
fn fraction(count: u64) -> f64 {
    let mut bits = (count + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((bits ^ bits >> 31) >> 11) as f64 / (1_u64 << 53) as f64
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<String> = self.shape.iter().map(usize::to_string).collect();
        let layout = match self.layout {
            Layout::Dense => "",
            Layout::Transposed => " transposed",
            Layout::ChannelsLast => " channels-last",
            Layout::Offset => " offset",
            Layout::Reversed => " reversed",
            Layout::Strided => " strided",
        };
        write!(f, "{}{layout}", sizes.join("x"))
    }
}
