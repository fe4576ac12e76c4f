//! The microkernel for products whose operands and sums have one dtype: F64, I32, U32 or I64. Integer sums wrap.

#[cfg(target_arch = "aarch64")]
use super::neon;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{Accumulator, portable};
use crate::backend::cpu::isa::{Isa, Level};
use crate::backend::cpu::tuned::engine::{Engine, parts};
use crate::backend::cpu::tuned::matmul::driver::{Block, Microkernel};
use crate::backend::cpu::tuned::matmul::epilogue::store_sums;
use crate::backend::cpu::tuned::matmul::{Operands, Panels, Product};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::backend::cpu::tuned::simd::{Vector, each_vector, with_vector};
use crate::{DType, Result};

/// The contiguous rows of the right operand that are copied to all of a block's panels before the next ones are.
const PACKED_ROWS: usize = 8;

/// # Safety
/// The product is [valid](Product), and all its matrices have one of the four dtypes.
pub(in crate::backend::cpu::tuned::matmul) unsafe fn multiply(engine: Engine, product: &Product) -> Result<()> {
    let [f64, i32, i64] = match engine.isa.level() {
        Level::Portable => [&portable::F64, &portable::I32, &portable::I64],
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => [&x86::AVX2_F64, &x86::AVX2_I32, &portable::I64],
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => [&x86::AVX512_F64, &x86::AVX512_I32, &x86::AVX512_I64],
        #[cfg(target_arch = "aarch64")]
        Level::Neon => [&neon::F64, &neon::I32, &portable::I64],
    };
    let kernel = match (product.operands)(0).output.dtype {
        DType::F64 => f64,
        DType::I64 => i64,
        _ => i32,
    };
    // SAFETY: the caller vouches for the product, and this kernel's words and cells are single elements of its dtype.
    unsafe { kernel.run(engine, product, None, |accumulator| PlainKernel { isa: engine.isa, accumulator }) }
}

struct PlainKernel {
    isa: Isa,
    accumulator: Accumulator,
}

impl Microkernel for PlainKernel {
    unsafe fn pack_right(&mut self, operands: &Operands, block: &Block, panels: Panels) {
        let (right, k, width) =
            (operands.right.at(block.k.start, block.columns.start), block.k.len(), panels.layout.width);
        for columns in parts(width, panels.n) {
            let panel = panels.cells(0, columns.start);
            // SAFETY: the right operand has these columns of the block, and the panel has `k` rows of `width` cells.
            unsafe {
                if columns.len() < width {
                    panel.start.cast_mut().write_bytes(0, k * width * panels.layout.cell_bytes);
                }
                if right.column_stride != 1 {
                    right.at(0, columns.start).copy_to(self.isa, panel, [k, columns.len()]);
                }
            }
        }
        if right.column_stride != 1 {
            return;
        }
        // The elements are moved as the bits of floats. Short runs that are far apart defeat the CPU's own prefetcher.
        let floats = right.dtype.size() / size_of::<f32>();
        let in_floats = |matrix: Matrix| Matrix { row_stride: matrix.row_stride * floats as isize, ..matrix };
        with_vector!(self.isa, V => for rows in parts(PACKED_ROWS, k) {
            for columns in parts(width, panels.n) {
                let (from, to) = (in_floats(right.at(0, columns.start)), in_floats(panels.cells(0, columns.start)));
                for row in rows.clone() {
                    let [from, ahead, to] = [from.row::<f32>(row), from.row(row + PACKED_ROWS), to.row(row)];
                    each_vector::<V>(columns.len() * floats, #[inline(always)] |at, count| {
                        V::prefetch(ahead.wrapping_add(at).cast());
                        // SAFETY: both the right operand and the panel have these columns of this row.
                        unsafe { V::load_first(from.add(at), count).store_first(to.add(at).cast_mut(), count) };
                    });
                }
            }
        })
    }

    unsafe fn pack_left(&mut self, operands: &Operands, block: &Block) -> Matrix {
        let left = operands.left.at(block.rows.start, block.k.start);
        if left.column_stride == 1 {
            return left;
        }
        let copy = self.accumulator.left_copy(left.dtype);
        // SAFETY: the left operand has the block, which is one strip, and this thread's copy has room for a strip.
        unsafe { left.copy_to(self.isa, copy, [block.rows.len(), block.k.len()]) };
        copy
    }

    unsafe fn multiply(&mut self, operands: &Operands, strip: &Block, left: Matrix, panels: Panels) {
        let Operands { epilogue, output, .. } = operands;
        // SAFETY: `pack_left` gave rows of adjacent elements, which are words. The sums have the output's dtype, and
        // no other thread has this strip of the output.
        unsafe {
            let Some(sums) = self.accumulator.add_strip(strip, left, panels) else { return };
            let sums = Matrix::row_major(sums, output.dtype, self.accumulator.row_bytes / output.dtype.size());
            store_sums(self.isa, sums, strip.size(), output.at(strip.rows.start, strip.columns.start), false);
            epilogue.apply(self.isa, *output, strip.corner(), strip.size());
        }
    }
}
