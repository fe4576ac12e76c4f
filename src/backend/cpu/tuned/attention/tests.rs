//! Tests both attention kernels with every instruction set, against a softmax in `f64`.

use super::super::matrix::{Matrix, Target};
use super::super::testing::{Order, TestMatrices, check_on_every_engine, nan_temporaries, noise};
use super::*;
use crate::DType;

const HEADS: usize = 6;

#[derive(Clone, Copy, Debug)]
enum Masking {
    None,
    /// A Bool mask, with a row for each query (1) or one row that is broadcast to all (0).
    Keep(usize),
    Added(Order),
}

struct Case {
    /// The numbers of queries and of keys, and the sizes of a key and of a value.
    sizes: [usize; 4],
    group: usize,
    causal: bool,
    scale: f32,
    masking: Masking,
    q: TestMatrices,
    k: TestMatrices,
    v: TestMatrices,
    keep: Vec<u8>,
    added: TestMatrices,
}

impl Case {
    fn new(sizes: [usize; 4], order: Order, masking: Masking, causal: bool) -> Self {
        Self::stored_as(DType::F32, sizes, order, masking, causal)
    }

    fn stored_as(dtype: DType, sizes: [usize; 4], order: Order, masking: Masking, causal: bool) -> Self {
        let [queries, keys, size, value_size] = sizes;
        let stored = |sizes, order, seed| TestMatrices::new(sizes, order, dtype, seed);
        let mask_order = if let Masking::Added(order) = masking { order } else { Order::Rows };
        Self {
            sizes,
            group: 3,
            causal,
            scale: 0.7,
            masking,
            q: stored([HEADS, queries, size], order, 1),
            k: stored([HEADS, keys, size], order, 2),
            v: stored([HEADS, keys, value_size], order, 3),
            keep: noise(queries * keys, 4).iter().map(|&x| u8::from(x > 0.0)).collect(),
            added: stored([HEADS, queries, keys], mask_order, 5),
        }
    }

    fn compute(&self, engine: Engine) -> Vec<f32> {
        let [queries, keys, size, value_size] = self.sizes;
        let mut output = vec![7.0; HEADS * queries * value_size];
        let rows = Target::new(output.as_mut_ptr(), value_size).matrix();
        let group = |group| {
            let (rows, head) = (&rows, group * self.group);
            let by_head = |stored: &TestMatrices| ByHead(stored.matrix(head), stored.values.strides[0]);
            Group {
                q: by_head(&self.q),
                k: self.k.matrix(group),
                v: self.v.matrix(group),
                earlier_mask: None,
                mask: match self.masking {
                    Masking::None => None,
                    Masking::Keep(rows) => {
                        let keep = Matrix::row_major(self.keep.as_ptr(), DType::Bool, rows * keys);
                        Some(Mask { values: ByHead(keep, 0), fill: Some(f32::NEG_INFINITY) })
                    }
                    Masking::Added(_) => Some(Mask { values: by_head(&self.added), fill: None }),
                },
                output: ByHead(rows.at(head * queries, 0), (queries * value_size) as isize),
            }
        };
        let attention = Attention {
            op: "attention",
            groups: HEADS / self.group,
            heads: self.group,
            queries,
            keys,
            size,
            value_size,
            scale: self.scale,
            query_scale: 1.0,
            causal: self.causal,
            undefined_rows: UndefinedRows::ZerosIfHidden,
            skips_hidden_values: true,
            group: &group,
            temporary: &nan_temporaries(),
        };
        // SAFETY: `stored_as` made the operands with these sizes, and each group has its own rows of the local
        // `output`.
        unsafe { attention.compute(engine) }.unwrap();
        output
    }

    fn score(&self, head: usize, query: usize, key: usize) -> f64 {
        let [queries, keys, size, _] = self.sizes;
        let terms = (0..size).map(|at| self.q.get(head, query, at) * self.k.get(head / self.group, key, at));
        let score = terms.sum::<f64>() * f64::from(self.scale);
        match self.masking {
            _ if self.causal && key + queries > query + keys => f64::NEG_INFINITY,
            Masking::Keep(rows) if self.keep[query * rows * keys + key] == 0 => f64::NEG_INFINITY,
            Masking::Added(_) => score + self.added.get(head, query, key),
            _ => score,
        }
    }

    fn expected_row(&self, head: usize, query: usize) -> Vec<f64> {
        let scores: Vec<_> = (0..self.sizes[1]).map(|key| self.score(head, query, key)).collect();
        if scores.iter().all(|&score| score == f64::NEG_INFINITY) {
            return vec![0.0; self.sizes[3]];
        }
        let greatest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let weights: Vec<_> = scores.iter().map(|score| (score - greatest).exp()).collect();
        let value = |column| {
            let seen = weights.iter().enumerate().filter(|&(key, _)| scores[key] != f64::NEG_INFINITY);
            let terms = seen.map(|(key, weight)| weight * self.v.get(head / self.group, key, column));
            terms.sum::<f64>() / weights.iter().sum::<f64>()
        };
        (0..self.sizes[3]).map(value).collect()
    }

    fn check(&self) {
        let (queries, name) = (self.sizes[0], (self.sizes, self.masking, self.causal));
        let rows = (0..HEADS * queries).flat_map(|row| self.expected_row(row / queries, row % queries));
        let expected: Vec<_> = rows.map(|value| (value, 3e-6)).collect();
        check_on_every_engine(name, &expected, |engine| self.compute(engine));
    }
}

#[test]
fn every_size_and_mask_is_right() {
    let sizes = [
        [1, 1, 1, 1],
        [1, 600, 64, 64],
        [2, 259, 20, 7],
        [3, 259, 20, 7],
        [4, 2, 5, 17],
        [5, 130, 16, 33],
        [70, 300, 9, 20],
        [131, 40, 32, 3],
    ];
    let masks = [
        Masking::None,
        Masking::Keep(0),
        Masking::Keep(1),
        Masking::Added(Order::Rows),
        Masking::Added(Order::Broadcast),
    ];
    for sizes in sizes {
        for masking in masks {
            for causal in [false, true] {
                Case::new(sizes, Order::Rows, masking, causal).check();
            }
        }
    }
}

#[test]
fn every_layout_and_grouping_is_right() {
    for queries in [2, 21] {
        for order in [Order::Rows, Order::Columns, Order::Scattered, Order::Broadcast] {
            for group in [1, 2, HEADS] {
                Case { group, ..Case::new([queries, 37, 19, 18], order, Masking::Added(order), false) }.check();
            }
        }
    }
}

#[test]
fn half_formats_are_widened() {
    for dtype in [DType::F16, DType::BF16] {
        for queries in [1, 21] {
            Case::stored_as(dtype, [queries, 200, 24, 19], Order::Rows, Masking::Added(Order::Rows), true).check();
        }
    }
}

#[test]
fn large_heads_are_right() {
    Case { scale: 0.05, ..Case::new([3, 20, 509, 509], Order::Rows, Masking::None, false) }.check();
}

#[test]
fn a_split_of_the_keys_that_some_queries_cannot_see_has_no_weight() {
    // The last split is one key, which only the last query sees.
    for queries in [2, 16] {
        Case::new([queries, 785, 8, 8], Order::Rows, Masking::None, true).check();
    }
}

#[test]
fn a_fully_masked_row_gives_zeros_and_a_masked_block_weighs_nothing() {
    for queries in [2, 20] {
        for masking in [Masking::Keep(1), Masking::Added(Order::Rows)] {
            let mut case = Case::new([queries, 300, 8, 8], Order::Rows, masking, false);
            case.keep[..590].fill(0);
            case.added.set((0..590).map(|at| ([0, at / 300, at % 300], f32::NEG_INFINITY)));
            case.check();
        }
    }
}

#[test]
fn a_nan_key_affects_only_the_queries_that_see_it() {
    for queries in [2, 20] {
        for (masking, causal) in [(Masking::Keep(1), false), (Masking::None, true)] {
            let mut case = Case::new([queries, 30, 8, 8], Order::Rows, masking, causal);
            case.k.set([([0, 29, 3], f32::NAN)]);
            case.check();
        }
    }
}

#[test]
fn a_value_that_is_not_finite_affects_only_the_queries_that_see_it() {
    for (queries, keys, order) in [(2, 30, Order::Rows), (2, 300, Order::Rows), (20, 300, Order::Scattered)] {
        for (masking, causal) in [(Masking::Keep(1), false), (Masking::Added(order), false), (Masking::None, true)] {
            let mut case = Case::new([queries, keys, 19, 21], order, masking, causal);
            case.v.set([([0, keys - 1, 3], f32::NAN), ([0, 7, 20], f32::INFINITY)]);
            case.added.set([([0, 0, keys - 1], f32::NEG_INFINITY), ([1, 1, 7], f32::NEG_INFINITY)]);
            case.check();
        }
    }
}

#[test]
fn very_low_scores_are_not_taken_for_hidden_ones() {
    for queries in [1, 20] {
        let mut case = Case { scale: 1.0, ..Case::new([queries, 2, 1, 1], Order::Broadcast, Masking::None, false) };
        case.q.set([([0, 0, 0], 1.0)]);
        case.k.set([([0, 0, 0], f32::MIN)]);
        case.check();
    }
}
