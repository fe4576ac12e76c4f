//! The text form of a row's fields, by which they are parsed, printed and tuned.

use super::workloads::Workload;

/// The column and the value of each cell in a list such as `large=wide64,f16=off`.
pub fn cells_of(list: &str) -> impl Iterator<Item = (&str, &str)> {
    let cells = list.split(',').map(str::trim).filter(|cell| !cell.is_empty());
    cells.map(|cell| cell.split_once('=').unwrap_or((cell, "")))
}

/// A column of the table, and its value in one row.
pub struct ColumnSpec {
    pub name: &'static str,
    pub value: String,
    pub candidates: Vec<String>,
    pub workloads: &'static [Workload],
}

/// One field of a row, seen as text.
pub(super) struct Cell<'a> {
    pub column: &'static str,
    pub value: String,
    pub candidates: Vec<String>,
    /// What the candidates are timed on.
    pub workloads: &'static [Workload],
    /// Sets the field to the candidate at an index.
    pub choose: Box<dyn FnMut(usize) + 'a>,
}

impl<'a> Cell<'a> {
    pub fn new<T: Copy + PartialEq, const N: usize>(
        column: &'static str,
        field: &'a mut T,
        candidates: [(impl ToString, T); N],
        workloads: &'static [Workload],
    ) -> Self {
        let (candidates, values): (Vec<_>, Vec<_>) =
            candidates.map(|(name, it)| (name.to_string(), it)).into_iter().unzip();
        let value = values.iter().position(|it| it == field).map(|at| candidates[at].clone()).unwrap_or_default();
        Self { column, value, candidates, workloads, choose: Box::new(move |at| *field = values[at]) }
    }

    pub fn number<const N: usize>(
        column: &'static str,
        field: &'a mut usize,
        candidates: [usize; N],
        workloads: &'static [Workload],
    ) -> Self {
        Self::new(column, field, candidates.map(|number| (number, number)), workloads)
    }
}
