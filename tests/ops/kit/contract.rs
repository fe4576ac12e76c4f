//! Reads each op's dtypes and tolerance from `docs/ops.md`, the one place that states them.

use wgtensor::DType;

use super::{DTYPES, DTypeRules};

const PAGE: &str = include_str!("../../../docs/ops.md");

/// What the page promises of one op.
#[derive(Clone, Debug)]
pub struct Contract {
    pub dtypes: Vec<DType>,
    /// In units of f32's epsilon times the result's scale; 0 is exact.
    pub tolerance: f64,
}

impl Contract {
    pub fn of(op: &str) -> Contract {
        let row = rows().find(|(ops, ..)| names(ops).any(|name| name == op));
        let (_, dtypes, tolerance) = row.unwrap_or_else(|| panic!("docs/ops.md has no row for {op}"));
        let listed = |dtype: &DType| dtypes.split(", ").any(|class| is_in(*dtype, class));
        Contract {
            dtypes: DTYPES.into_iter().filter(listed).collect(),
            tolerance: match tolerance {
                "exact" => 0.0,
                number => number.parse().expect("a tolerance is a number or `exact`"),
            },
        }
    }

    /// Every op that the page lists.
    pub fn ops() -> impl Iterator<Item = &'static str> {
        rows().flat_map(|(ops, ..)| names(ops))
    }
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
        "floats" => dtype.holds_floats(),
        "integers" => !dtype.holds_floats() && dtype != DType::Bool,
        name => name == format!("{dtype:?}"),
    }
}
