//! Checks that the tables in `docs/ops.md` state the contracts that the tests enforce, which are in `src/check/contract.rs`.

use test_support::{Outcome, Suite, tests};
use wgtensor::DType;
use wgtensor::check::contract::{Contract, DTYPES, OTHER_UNARY};

const PAGE: &str = include_str!("../../docs/ops.md");

pub fn register(suite: &mut Suite) {
    tests!(suite; the_manual_states_every_contract, a_changed_or_missing_row_of_the_manual_is_found);
}

/// The cells Op, Dtypes and Tolerance of each row in the page's tables of ops.
fn rows(page: &str) -> impl Iterator<Item = [&str; 3]> {
    let tables = page.split("| Op | Dtypes | Tolerance |").skip(1);
    let lines = tables.flat_map(|table| table.lines().skip(2).take_while(|line| line.starts_with('|')));
    lines.map(|line| std::array::from_fn(|column| line.split('|').nth(column + 1).unwrap_or_default().trim()))
}

/// The dtypes that a cell such as `floats, Bool` lists.
fn listed_dtypes(cell: &str) -> Vec<DType> {
    let is_in = |dtype: DType, class| match class {
        "all" => true,
        "floats" => dtype.is_float(),
        "integers" => !dtype.is_float() && dtype != DType::Bool,
        name => name == dtype.to_string(),
    };
    DTYPES.into_iter().filter(|&dtype| cell.split(", ").any(|class| is_in(dtype, class))).collect()
}

/// A contract's tolerance, as the page must write it.
fn tolerance_cell(contract: &Contract) -> String {
    match (contract.tolerance, contract.counted_terms) {
        (0.0, 0) => "exact".into(),
        (constant, 0) => constant.to_string(),
        (constant, usize::MAX) => format!("{constant} + n"),
        (constant, limit) => format!("{constant} + min(n, {limit})"),
    }
}

/// The ops that the page omits, lists too often, or gives another contract.
fn disagreements(page: &str) -> Vec<&str> {
    const OTHERS: &str = "any other of one operand";
    let mut unlisted: Vec<(&str, Contract)> = Contract::ops().map(|op| (op, Contract::of(op))).collect();
    unlisted.push((OTHERS, OTHER_UNARY));
    let mut wrong = Vec::new();
    for [ops, dtypes, tolerance] in rows(page) {
        let ops: Vec<&str> = if ops == OTHERS { vec![OTHERS] } else { ops.split('`').skip(1).step_by(2).collect() };
        for op in ops {
            let contract = unlisted.iter().position(|(name, _)| *name == op).map(|at| unlisted.remove(at).1);
            if !contract.is_some_and(|it| it.dtypes == listed_dtypes(dtypes) && tolerance_cell(&it) == tolerance) {
                wrong.push(op);
            }
        }
    }
    wrong.extend(unlisted.into_iter().map(|(op, _)| op));
    wrong
}

fn the_manual_states_every_contract() -> Outcome {
    assert_eq!(disagreements(PAGE), [""; 0], "docs/ops.md and src/check/contract.rs disagree about these ops");
    Ok(())
}

fn a_changed_or_missing_row_of_the_manual_is_found() -> Outcome {
    let row = "| `linear` | floats | 8 + n |";
    for (changed, wrong) in [
        ("| `linear` | floats | 9 + n |", "linear"),
        ("| `linear` | floats | 8 + min(n, 512) |", "linear"),
        ("| `linear` | all | 8 + n |", "linear"),
        ("| | floats | 8 + n |", "linear"),
        ("| `linear` `linear` | floats | 8 + n |", "linear"),
        ("| `linear` `bilinear` | floats | 8 + n |", "bilinear"),
    ] {
        assert_eq!(disagreements(&PAGE.replace(row, changed)), [wrong], "{changed}");
    }
    Ok(())
}
