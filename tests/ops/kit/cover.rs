//! Pairwise (all-pairs) testing: picks a small subset of a matrix of cases in which every pair of choices occurs.

use std::collections::HashSet;

use super::{Rng, for_each_index};

/// Returns rows that have one choice for each factor, where factor `i` has `counts[i]` choices. The rows include
/// `required`, and every pair of choices from two different factors is in some row.
pub fn pairwise(counts: &[usize], required: Vec<Vec<usize>>, rng: &mut Rng) -> Vec<Vec<usize>> {
    let mut seen: HashSet<Pair> = required.iter().flat_map(|row| pairs(row)).collect();
    let mut rows = required;
    let candidates = every_row(counts);
    let order = rng.permutation(candidates.len());
    // Greedily take the rows that cover the most new pairs first, which keeps the result small.
    for wanted in (1..=pairs(counts).count()).rev() {
        for row in order.iter().map(|&i| &candidates[i]) {
            if pairs(row).filter(|pair| !seen.contains(pair)).count() >= wanted {
                seen.extend(pairs(row));
                rows.push(row.clone());
            }
        }
    }
    rows
}

/// The full Cartesian product of the factors.
pub fn every_row(counts: &[usize]) -> Vec<Vec<usize>> {
    let mut rows = Vec::new();
    for_each_index(counts, &mut |row| rows.push(row.to_vec()));
    rows
}

/// The numbers of two factors and their two choices, packed as one byte each.
type Pair = u32;

fn pairs(row: &[usize]) -> impl Iterator<Item = Pair> {
    let pair = |a: usize, b: usize| u32::from_le_bytes([a, row[a], b, row[b]].map(|n| n as u8));
    (0..row.len()).flat_map(move |a| (0..a).map(move |b| pair(a, b)))
}
