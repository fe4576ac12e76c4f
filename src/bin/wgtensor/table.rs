//! Text in aligned columns.

use std::fmt;

use crate::output::escape_controls;

pub struct Table {
    /// The first row holds the headings.
    rows: Vec<Vec<String>>,
    right_aligned: Vec<usize>,
}

impl Table {
    pub fn new(headings: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut table = Self { rows: Vec::new(), right_aligned: Vec::new() };
        table.push(headings);
        table
    }

    /// Aligns these columns, counted from 0, to the right, as suits numbers.
    pub fn right_aligned(mut self, columns: impl IntoIterator<Item = usize>) -> Self {
        self.right_aligned.extend(columns);
        self
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        self.rows.push(cells.into_iter().map(|cell| escape_controls(cell.as_ref())).collect());
    }

    fn width(&self, column: usize) -> usize {
        self.rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let widths: Vec<usize> = (0..columns).map(|column| self.width(column)).collect();
        // Cells are padded by hand, because `format!` panics at a width above `u16::MAX`, and a model chooses its own
        // names.
        let padded = |(column, (cell, &width)): (usize, (&String, &usize))| {
            let gap = " ".repeat(width - cell.chars().count());
            if self.right_aligned.contains(&column) { gap + cell } else { format!("{cell}{gap}") }
        };
        let line = |row: &Vec<String>| {
            let cells: Vec<String> = row.iter().zip(&widths).enumerate().map(padded).collect();
            cells.join("  ").trim_end().to_owned()
        };
        f.write_str(&self.rows.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}
