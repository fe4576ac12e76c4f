//! Each op's contract: the dtypes that it takes, and how far its result may be from the true one.
//!
//! `wgtensor check` and the tests both hold results to this table. `docs/ops.md` states it for users, and
//! `tests/ops/contract.rs` checks that the page agrees.

use super::unary::UNARY;
use crate::DType::{self, BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U32};
use crate::half::{bf16, f16};

/// The smallest error that an inexact op is allowed in F64, relative to the scale.
const F64_TOLERANCE: f64 = 1e-14;

pub const DTYPES: [DType; 10] = [F32, F16, BF16, F64, I32, U32, I64, U8, I8, Bool];
const FLOATS: &[DType] = &[F32, F16, BF16, F64];
const INTEGERS: &[DType] = &[I32, U32, I64, U8, I8];
const NUMBERS: &[DType] = &[F32, F16, BF16, F64, I32, U32, I64, U8, I8];
const INTEGERS_AND_BOOL: &[DType] = &[I32, U32, I64, U8, I8, Bool];

/// The contract of an op in [`UNARY`] that the table does not name.
pub const OTHER_UNARY: Contract = within(FLOATS, 4.0);

/// Each row has the names of some ops, separated by spaces, and their contract.
const TABLE: &[(&str, Contract)] = &[
    // Making and moving tensors, and views.
    ("from_vec from_slice from_ndarray zeros ones full arange cast to_device contiguous eval", exact(&DTYPES)),
    ("rand", exact(&[F32])),
    ("randn", within(&[F32], 16.0)),
    ("reshape squeeze broadcast_to flip permute transpose unsqueeze narrow slice split", exact(&DTYPES)),
    // Elementwise ops.
    ("abs is_nan is_inf add mul minimum maximum eq ne lt le gt ge clamp where_cond", exact(&DTYPES)),
    ("neg sign floor ceil round trunc relu sub rem", exact(NUMBERS)),
    ("not and or xor", exact(INTEGERS_AND_BOOL)),
    ("shl shr", exact(INTEGERS)),
    ("leaky_relu", within(FLOATS, 1.0)),
    ("sqrt rsqrt", within(FLOATS, 2.0)),
    ("recip", within(FLOATS, 3.0)),
    ("exp expm1 log log2 log10 log1p erf sigmoid softplus gelu gelu_tanh silu", within(FLOATS, 4.0)),
    ("sin cos tan sinh cosh tanh asin acos atan atan2", within(FLOATS, 4.0)),
    ("div", within(NUMBERS, 3.0)),
    ("pow", within(NUMBERS, 8.0)),
    // Reductions, order and indexing.
    ("sum cumsum scatter_add", within(&DTYPES, 16.0).plus_terms(512)),
    ("mean var", within(FLOATS, 16.0).plus_terms(512)),
    ("prod", within(&DTYPES, 1.0)),
    ("logsumexp", within(FLOATS, 8.0).plus_terms(512)),
    ("min max any all argmin argmax sort topk", exact(&DTYPES)),
    ("index_select gather scatter concat stack tril triu repeat pad assign", exact(&DTYPES)),
    // Linear algebra and neural networks.
    ("matmul einsum", within(NUMBERS, 8.0).plus_terms(usize::MAX)),
    ("linear conv1d conv2d conv_transpose1d conv_transpose2d", within(FLOATS, 8.0).plus_terms(usize::MAX)),
    ("attention", Contract { rounds_terms: true, ..within(FLOATS, 8.0).plus_terms(usize::MAX) }),
    ("max_pool2d", exact(NUMBERS)),
    ("avg_pool2d resize", within(FLOATS, 16.0).plus_terms(usize::MAX)),
    ("softmax log_softmax layer_norm group_norm rms_norm", within(FLOATS, 16.0).plus_terms(512)),
    ("batch_norm", within(FLOATS, 4.0)),
    ("rope", within(FLOATS, 2.0)),
    ("fft ifft rfft irfft stft", within(FLOATS, 32.0)),
];

/// What the library promises of one op, on every device.
#[derive(Clone, Debug)]
pub struct Contract {
    pub dtypes: &'static [DType],
    /// In units of f32's epsilon times the result's scale; 0 means exact. For an op that sums, this is the constant part
    /// of the bound, which is enough when the terms' rounding errors cancel.
    pub tolerance: f64,
    /// Each term of a sum adds one unit to the bound, up to this many terms.
    pub counted_terms: usize,
    /// Whether F16 and BF16 may round the terms of a sum to their own dtype. The ulp that those dtypes are allowed is
    /// then one of the scale, and not of the result.
    pub rounds_terms: bool,
}

const fn within(dtypes: &'static [DType], tolerance: f64) -> Contract {
    Contract { dtypes, tolerance, counted_terms: 0, rounds_terms: false }
}

const fn exact(dtypes: &'static [DType]) -> Contract {
    within(dtypes, 0.0)
}

impl Contract {
    const fn plus_terms(self, counted_terms: usize) -> Self {
        Self { counted_terms, ..self }
    }

    /// Panics if there is no such op, which is a mistake in the case that names it.
    pub fn of(op: &str) -> Contract {
        let row = TABLE.iter().find(|(ops, _)| ops.split(' ').any(|name| name == op));
        assert!(row.is_some() || UNARY.iter().any(|(name, _)| *name == op), "the table of contracts lacks {op}");
        row.map_or(OTHER_UNARY, |(_, contract)| contract.clone())
    }

    /// The tolerance that holds for a sum of this many terms, whatever their values.
    pub fn bound(&self, terms: usize) -> f64 {
        self.tolerance + terms.min(self.counted_terms) as f64
    }

    /// Every op that the table names.
    pub fn ops() -> impl Iterator<Item = &'static str> {
        TABLE.iter().flat_map(|(ops, _)| ops.split(' '))
    }
}

/// Below this, a device may flush a float to zero.
pub fn smallest_normal(dtype: DType) -> f64 {
    if dtype == F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() }
}

/// How far a float may be from `exact`, the true result of an op whose `tolerance` is not 0.
pub fn allowed_error(dtype: DType, tolerance: f64, rounds_terms: bool, exact: f64, scale: f64) -> f64 {
    let rounded = if rounds_terms { exact.abs().max(scale) } else { exact };
    let power_of_two = f64::from_bits(rounded.to_bits() & f64::INFINITY.to_bits());
    let ulp = match dtype {
        F16 => power_of_two.max(f16::MIN_POSITIVE.to_f64()) * f16::EPSILON.to_f64(),
        BF16 => power_of_two.max(bf16::MIN_POSITIVE.to_f64()) * bf16::EPSILON.to_f64(),
        _ => 0.0,
    };
    let relative = match dtype {
        F64 => F64_TOLERANCE.max(tolerance * f64::EPSILON),
        _ => tolerance * f64::from(f32::EPSILON),
    };
    relative * exact.abs().max(scale) + smallest_normal(dtype) + ulp
}
