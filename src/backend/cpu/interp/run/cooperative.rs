//! Multiplies cooperative matrices, whose elements are spread over the lanes as [`MATRIX_LANE_XOR`] describes.

use super::mask::Mask;
use super::value::{LaneExecutor, Value};
use crate::backend::cpu::interp::{MATRIX_LANE_XOR, SUBGROUP_LANES};

const MAX_SIDE: usize = 16;

/// The elements of a matrix by rows. Those past its side are unused. A product of two `f32`s is exact in an `f64`.
type Matrix = [[f64; MAX_SIDE]; MAX_SIDE];

impl LaneExecutor {
    /// The fragments of `a * b + c`, given those of `a`, `b` and `c`. Each sum is rounded once, toward zero if
    /// `truncates`. Subgroups whose first lane is inactive get unspecified values.
    pub fn multiply_matrices(&mut self, operands: &[&Value], mask: &Mask, truncates: bool) -> Vec<Value> {
        let fragments = operands.len() / 3;
        let side = (fragments * SUBGROUP_LANES).isqrt();
        let position = |fragment: usize, lane: usize| {
            let element = fragment * SUBGROUP_LANES + ((lane % SUBGROUP_LANES) ^ MATRIX_LANE_XOR);
            (element >> side.ilog2(), element & (side - 1))
        };
        let gather = |operand: usize, first_lane: usize| {
            let mut matrix = Matrix::default();
            for (fragment, value) in operands[operand * fragments..][..fragments].iter().enumerate() {
                for lane in first_lane..first_lane + SUBGROUP_LANES {
                    let (row, column) = position(fragment, lane);
                    matrix[row][column] = f32::from_bits(value.lane(lane, false) as u32).into();
                }
            }
            matrix
        };
        let product = |first_lane: usize| match mask.lanes.lane(first_lane, false) {
            0 => Matrix::default(),
            _ => multiply_add([0, 1, 2].map(|operand| gather(operand, first_lane)), side),
        };
        let sums = Vec::from_iter((0..self.count).step_by(SUBGROUP_LANES).map(product));
        let result = |fragment: usize| {
            self.collect(false, |lane| {
                let (row, column) = position(fragment, lane);
                let sum = sums[lane / SUBGROUP_LANES][row][column];
                if truncates { toward_zero(sum) } else { sum as f32 }.to_bits().into()
            })
        };
        (0..fragments).map(result).collect()
    }
}

fn multiply_add([a, b, mut sums]: [Matrix; 3], side: usize) -> Matrix {
    for (sums, a) in sums.iter_mut().zip(&a).take(side) {
        for (factor, b) in a.iter().zip(&b).take(side) {
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += factor * b);
        }
    }
    sums
}

/// Rounds toward zero, except that a sum too large for an `f32` still overflows.
fn toward_zero(sum: f64) -> f32 {
    let nearest = sum as f32;
    let overshoots = nearest.is_finite() && f64::from(nearest).abs() > sum.abs();
    f32::from_bits(nearest.to_bits() - u32::from(overshoots))
}
