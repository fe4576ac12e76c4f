//! The float microkernels on every instruction set, against sums in f64.

use super::super::testing::{self, Order, TestMatrices, check_on_every_engine, positions};
use super::*;
use crate::backend::cpu::tuned::matrix::Target;
use crate::layout::Layout;

const ORDERS: [Order; 4] = [Order::Rows, Order::Columns, Order::Scattered, Order::Broadcast];
/// This value surrounds the output, where a write out of bounds would change it.
const GUARD: f32 = 12345.0;

struct Case {
    /// The batches, m, k and n.
    sizes: [usize; 4],
    name: String,
    left: TestMatrices,
    right: TestMatrices,
    bias: Option<TestMatrices>,
    activation: Option<Activation>,
    residual: Option<TestMatrices>,
    activates_last: bool,
    /// Whether the first right operand serves every batch, from panels of its own dtype.
    is_prepacked: bool,
}

impl Case {
    fn new(sizes: [usize; 4], left: Order, right: Order, dtype: DType) -> Self {
        let [batches, rows, inner, columns] = sizes;
        Self {
            sizes,
            name: format!("{sizes:?}, {left:?} by {dtype:?} {right:?}"),
            left: TestMatrices::new([batches, rows, inner], left, DType::F32, 1),
            right: TestMatrices::new([batches, inner, columns], right, dtype, 2),
            bias: None,
            activation: None,
            residual: None,
            activates_last: false,
            is_prepacked: false,
        }
    }

    fn compute(&self, engine: Engine) -> Vec<f32> {
        let [batches, rows, inner, columns] = self.sizes;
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
                activates_last: self.activates_last,
            },
            output: output.at(batch * rows, 0).matrix(),
        };
        let product = Product { op: "matmul", batches, m: rows, n: columns, k: inner, operands: &operands };
        if self.is_prepacked {
            let (panels, _memory) = self.panels(engine);
            // SAFETY: the matrices and the panels were made with these sizes.
            unsafe { float::multiply(engine, &product, float::Right::Panels(panels)) }.unwrap();
        } else {
            // SAFETY: the matrices were made with these sizes.
            unsafe { multiply(engine, &product) }.unwrap();
        }
        let values = buffer.drain(16..16 + len).collect();
        assert_eq!(buffer, [GUARD; 32], "{}", self.name);
        values
    }

    /// Packs the first right operand, and checks that unpacking gives it back. The panels lie in the returned memory.
    fn panels(&self, engine: Engine) -> (Panels, Vec<f32>) {
        let (right, [_, _, k, n]) = (self.right.matrix(0), self.sizes);
        let (dense, size) = (Layout::dense([1, k, n].into_iter().collect()), right.dtype.size());
        let view =
            Layout { strides: [0, right.row_stride, right.column_stride].into_iter().collect(), ..dense.clone() };
        let panels = Panels::of(&view, engine, right.dtype);
        assert_eq!(panels.bytes(), k * n.next_multiple_of(16) * size);
        let (mut memory, mut plain) = (vec![f32::NAN; panels.bytes() / 4], vec![0_u32; k * n]);
        let panels = panels.at(memory.as_mut_ptr().cast());
        // SAFETY: the view is that of the right operand, and the panels and the dense copy have their memory.
        unsafe {
            panels.pack(engine, "matmul", (right.start, right.dtype), &view).unwrap();
            panels.unpack(&dense, plain.as_mut_ptr().cast());
            for (at, bytes) in bytemuck::cast_slice::<_, u8>(&plain).chunks(size).take(k * n).enumerate() {
                assert_eq!(bytes, std::slice::from_raw_parts(right.at(at / n, at % n).start, size), "{}", self.name);
            }
        }
        (panels, memory)
    }

    fn expected(&self, batch: usize, row: usize, column: usize) -> f64 {
        let right_batch = if self.is_prepacked { 0 } else { batch };
        let terms = (0..self.sizes[2]).map(|k| self.left.get(batch, row, k) * self.right.get(right_batch, k, column));
        let residual = self.residual.as_ref().map_or(0.0, |residual| residual.get(batch, row, column));
        let (before, after) = if self.activates_last { (residual, 0.0) } else { (0.0, residual) };
        let x = terms.sum::<f64>() + self.bias.as_ref().map_or(0.0, |bias| bias.get(0, row, column)) + before;
        let activated = match self.activation {
            Some(Activation::Relu) if x < 0.0 => 0.0,
            None | Some(Activation::Relu) => x,
            Some(Activation::Gelu) => testing::gelu(x),
            Some(Activation::GeluTanh) => testing::gelu_tanh(x),
            Some(Activation::Silu) => x * testing::sigmoid(x),
        };
        activated + after
    }

    fn check(&self) {
        let [batches, rows, inner, columns] = self.sizes;
        let values = positions([batches, rows, columns]).map(|[batch, row, column]| self.expected(batch, row, column));
        let expected: Vec<_> = values.map(|value| (value, 1e-6 * (inner as f64).sqrt() + 1e-6 * value.abs())).collect();
        check_on_every_engine(&self.name, &expected, |engine| self.compute(engine));
    }
}

#[test]
fn every_tile_edge_is_right() {
    for rows in 1..=14 {
        for columns in [1, 2, 3, 5, 8, 11, 15, 16, 17, 33, 48, 63, 64, 65] {
            for inner in [1, 7, 16, 35, 200] {
                for right in [Order::Rows, Order::Columns] {
                    Case::new([1, rows, inner, columns], Order::Rows, right, DType::F32).check();
                }
            }
        }
    }
}

#[test]
fn every_layout_and_dtype_is_right() {
    for sizes in [[2, 1, 37, 41], [2, 4, 70, 35], [3, 53, 37, 70], [2, 37, 41, 1]] {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for left in ORDERS {
                for right in ORDERS {
                    Case::new(sizes, left, right, dtype).check();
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
            Case::new(sizes, order, order, DType::F32).check();
        }
    }
}

#[test]
fn weights_of_every_dtype_are_multiplied_from_their_panels() {
    for sizes @ [batches, m, k, n] in [[1, 1, 300, 150], [2, 5, 37, 16], [1, 13, 2100, 70], [2, 101, 530, 83]] {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for (order, left_dtype) in ORDERS.into_iter().zip([DType::F32, DType::F32, dtype, dtype]) {
                let mut case = Case::new(sizes, order, order, dtype);
                case.left = TestMatrices::new([batches, m, k], order, left_dtype, 1);
                case.bias = Some(TestMatrices::new([1, m, n], Order::Broadcast, left_dtype, 3));
                case.is_prepacked = true;
                case.check();
            }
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
                let mut case = Case::new(sizes, Order::Rows, order, DType::F32);
                case.bias = Some(TestMatrices::new([1, rows, columns], Order::Broadcast, DType::BF16, 3));
                case.activation = activation;
                case.residual = Some(TestMatrices::new([batches, rows, columns], order, DType::F32, 4));
                case.check();
                case.activates_last = true;
                case.check();
            }
        }
    }
}

#[test]
fn nan_and_infinity_reach_only_their_row_and_column_and_pass_relu() {
    for rows in [2, 20] {
        for right in [Order::Rows, Order::Columns] {
            let mut case = Case::new([1, rows, 37, 21], Order::Rows, right, DType::F32);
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
    let inner = 200_000;
    for rows in [1, 13] {
        for right in [Order::Rows, Order::Columns] {
            let mut case = Case::new([1, rows, inner, 2], Order::Broadcast, right, DType::F32);
            case.left.set((0..inner).map(|k| ([0, 0, k], 0.1)));
            case.right.set((0..2 * inner).map(|at| ([0, at / 2, at % 2], 1.0)));
            check_on_every_engine(&case.name, &vec![(20_000.0, 0.4); 2 * rows], |engine| case.compute(engine));
        }
    }
}
