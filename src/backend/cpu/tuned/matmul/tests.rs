//! Every kernel on every instruction set, against sums in f64.

use super::super::matrix::Format;
use super::super::testing::{self, Order, Stored, is_close, on_every_engine};
use super::*;

const ORDERS: [Order; 4] = [Order::Rows, Order::Columns, Order::Scattered, Order::Broadcast];
/// Surrounds the output, and must survive.
const GUARD: f32 = 12345.0;

struct Case {
    /// Batches, rows, depth and columns.
    sizes: [usize; 4],
    name: String,
    left: Stored,
    right: Stored,
    bias: Option<Stored>,
    activation: Option<Activation>,
    residual: Option<Stored>,
}

impl Case {
    fn new(sizes: [usize; 4], left: Order, right: Order, format: Format) -> Self {
        let [batches, rows, depth, columns] = sizes;
        Self {
            sizes,
            name: format!("{sizes:?}, {left:?} by {format:?} {right:?}"),
            left: Stored::new([batches, rows, depth], left, Format::F32, 1),
            right: Stored::new([batches, depth, columns], right, format, 2),
            bias: None,
            activation: None,
            residual: None,
        }
    }

    fn compute(&self, engine: Engine) -> Vec<f32> {
        let [batches, rows, depth, columns] = self.sizes;
        let len = batches * rows * columns;
        let mut buffer = vec![GUARD; len + 32];
        let output = Target::new(buffer[16..].as_mut_ptr(), columns);
        let operands = |batch| Operands {
            left: self.left.matrix(batch),
            right: self.right.matrix(batch),
            epilogue: Epilogue {
                bias: self.bias.as_ref().map(|bias| bias.matrix(0)),
                activation: self.activation,
                residual: self.residual.as_ref().map(|residual| residual.matrix(batch)),
                activates_last: false,
            },
            output: output.at(batch * rows, 0),
        };
        let product = Product { op: "matmul", batches, rows, columns, depth, operands: &operands };
        // SAFETY: the matrices were made with these sizes.
        unsafe { multiply(engine, &product) }.unwrap();
        let values = buffer.drain(16..16 + len).collect();
        assert_eq!(buffer, [GUARD; 32], "{}", self.name);
        values
    }

    fn expected(&self, batch: usize, row: usize, column: usize) -> f64 {
        let terms = (0..self.sizes[2]).map(|k| self.left.get(batch, row, k) * self.right.get(batch, k, column));
        let x = terms.sum::<f64>() + self.bias.as_ref().map_or(0.0, |bias| bias.get(0, row, column));
        let activated = match self.activation {
            Some(Activation::Relu) if x < 0.0 => 0.0,
            None | Some(Activation::Relu) => x,
            Some(Activation::Gelu) => testing::gelu(x),
            Some(Activation::GeluTanh) => testing::gelu_tanh(x),
            Some(Activation::Silu) => x * testing::sigmoid(x),
        };
        activated + self.residual.as_ref().map_or(0.0, |residual| residual.get(batch, row, column))
    }

    fn check(&self) {
        let [batches, rows, depth, columns] = self.sizes;
        let expected: Vec<_> = (0..batches * rows * columns)
            .map(|at| self.expected(at / columns / rows, at / columns % rows, at % columns))
            .collect();
        let tolerance = 1e-6 * (depth as f64).sqrt();
        on_every_engine(
            |engine| self.compute(engine),
            |isa, actual| {
                for (at, (&actual, &expected)) in actual.iter().zip(&expected).enumerate() {
                    assert!(
                        is_close(actual, expected, tolerance + 1e-6 * expected.abs()),
                        "{isa:?}, {}: element {at} is {actual}, not {expected}",
                        self.name
                    );
                }
            },
        );
    }
}

#[test]
fn every_tile_edge_is_right() {
    for rows in 1..=14 {
        for columns in [1, 2, 3, 5, 8, 11, 15, 16, 17, 33, 48, 63, 64, 65] {
            for depth in [1, 7, 16, 35, 200] {
                for right in [Order::Rows, Order::Columns] {
                    Case::new([1, rows, depth, columns], Order::Rows, right, Format::F32).check();
                }
            }
        }
    }
}

#[test]
fn every_layout_and_format_is_right() {
    for sizes in [[2, 1, 37, 41], [2, 4, 70, 35], [3, 53, 37, 70], [2, 37, 41, 1]] {
        for format in [Format::F32, Format::F16, Format::BF16] {
            for left in ORDERS {
                for right in ORDERS {
                    Case::new(sizes, left, right, format).check();
                }
            }
        }
    }
}

#[test]
fn products_of_many_blocks_are_right() {
    let many_blocks = [
        [1, 101, 530, 300],
        [1, 110, 2100, 70],
        [2, 2, 4200, 70],
        [1, 3, 300, 4200],
        [2, 1, 3, 2100],
        [1, 2, 33, 1030],
        [5000, 3, 2, 5],
        [9, 50, 64, 50],
        [2, 41, 4200, 7],
    ];
    for sizes in many_blocks {
        for order in [Order::Rows, Order::Columns] {
            Case::new(sizes, order, order, Format::F32).check();
        }
    }
}

#[test]
fn the_epilogue_adds_the_bias_activates_and_adds_the_residual() {
    use Activation::*;
    for sizes @ [batches, rows, _, columns] in
        [[2, 1, 40, 70], [2, 20, 40, 70], [2, 20, 40, 1], [2, 29, 70, 3], [1, 13, 2100, 20]]
    {
        for activation in [None, Some(Relu), Some(Gelu), Some(GeluTanh), Some(Silu)] {
            for order in ORDERS {
                let mut case = Case::new(sizes, Order::Rows, order, Format::F32);
                case.bias = Some(Stored::new([1, rows, columns], Order::Broadcast, Format::BF16, 3));
                case.activation = activation;
                case.residual = Some(Stored::new([batches, rows, columns], order, Format::F32, 4));
                case.check();
            }
        }
    }
}

#[test]
fn nan_and_infinity_reach_only_their_row_and_column_and_pass_relu() {
    for rows in [2, 20] {
        for right in [Order::Rows, Order::Columns] {
            let mut case = Case::new([1, rows, 37, 21], Order::Rows, right, Format::F32);
            case.left.set([([0, 1, 36], f32::NAN)]);
            case.right.set([([0, 36, 20], f32::INFINITY)]);
            case.activation = Some(Activation::Relu);
            case.check();
        }
    }
}

#[test]
fn long_sums_do_not_drift() {
    // One running sum of these terms is off by tens.
    let depth = 200_000;
    for rows in [1, 13] {
        for right in [Order::Rows, Order::Columns] {
            let mut case = Case::new([1, rows, depth, 2], Order::Broadcast, right, Format::F32);
            case.left.set((0..depth).map(|k| ([0, 0, k], 0.1)));
            case.right.set((0..2 * depth).map(|at| ([0, at / 2, at % 2], 1.0)));
            on_every_engine(
                |engine| case.compute(engine),
                |isa, sums| assert!(sums.iter().all(|&sum| is_close(sum, 20_000.0, 0.4)), "{isa:?}: {sums:?}"),
            );
        }
    }
}
