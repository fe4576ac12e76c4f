//! Reads each op's dtypes and tolerance from `docs/ops.md`, the one place that states them.

use super::unary::UNARY;
use crate::DType::{self, BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U32};
use crate::half::{bf16, f16};

/// The row for a unary op that no other row names.
const OTHER_UNARY: &str = "any other of one operand";
const PAGE: &str = include_str!("../../docs/ops.md");
/// The least that an op which is not exact may be off by in F64, relative to the scale.
const F64_TOLERANCE: f64 = 1e-14;

pub const DTYPES: [DType; 10] = [F32, F16, BF16, F64, I32, U32, I64, U8, I8, Bool];

/// What the page promises of one op.
#[derive(Clone, Debug)]
pub struct Contract {
    pub dtypes: Vec<DType>,
    /// In units of f32's epsilon times the result's scale; 0 is exact. For an op that sums, this is the constant part,
    /// which holds where the terms' rounding errors cancel.
    pub tolerance: f64,
    /// Up to this many terms each add one unit.
    counted_terms: usize,
}

impl Contract {
    pub fn of(op: &str) -> Contract {
        let row = rows().find(|(ops, ..)| names(ops).any(|name| name == op));
        let is_unary = || UNARY.iter().any(|(name, _)| *name == op);
        let row = row.or_else(|| rows().find(|(ops, ..)| *ops == OTHER_UNARY && is_unary()));
        let (_, dtypes, tolerance) = row.unwrap_or_else(|| panic!("docs/ops.md has no row for {op}"));
        let listed = |dtype: &DType| dtypes.split(", ").any(|class| is_in(*dtype, class));
        let (tolerance, growth) = tolerance.split_once(" + ").unwrap_or((tolerance, ""));
        Contract {
            dtypes: DTYPES.into_iter().filter(listed).collect(),
            tolerance: match tolerance {
                "exact" => 0.0,
                number => number.parse().expect("a tolerance is a number or `exact`"),
            },
            counted_terms: match growth {
                "" => 0,
                "n" => usize::MAX,
                capped => {
                    let cap = capped.strip_prefix("min(n, ").and_then(|rest| rest.strip_suffix(')')?.parse().ok());
                    cap.expect("a tolerance grows by `n` or by `min(n, NUMBER)`")
                }
            },
        }
    }

    /// The tolerance that holds for any values of this many terms.
    pub fn bound(&self, terms: usize) -> f64 {
        self.tolerance + terms.min(self.counted_terms) as f64
    }

    /// Every op that the page lists.
    pub fn ops() -> impl Iterator<Item = &'static str> {
        rows().flat_map(|(ops, ..)| names(ops))
    }
}

/// Below this, a device may flush a float to zero.
pub fn smallest_normal(dtype: DType) -> f64 {
    if dtype == F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() }
}

/// How far a float may be from `exact`, the true result of an op whose `tolerance` is not 0.
pub fn allowed_error(dtype: DType, tolerance: f64, exact: f64, scale: f64) -> f64 {
    let power_of_two = f64::from_bits(exact.to_bits() & f64::INFINITY.to_bits());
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

/// The first three cells of each row in the tables of ops.
fn rows() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    let tables = PAGE.split("| Op | Dtypes | Tolerance |").skip(1);
    let lines = tables.flat_map(|table| table.lines().skip(2).take_while(|l| l.starts_with('|')));
    lines.map(|line| {
        let cells: Vec<&str> = line.split('|').map(str::trim).collect();
        (cells[1], cells[2], cells[3])
    })
}

fn names(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

fn is_in(dtype: DType, class: &str) -> bool {
    match class {
        "all" => true,
        "floats" => dtype.is_float(),
        "integers" => !dtype.is_float() && dtype != Bool,
        name => name == format!("{dtype:?}"),
    }
}
