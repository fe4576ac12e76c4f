//! Products whose operands and sums have one type: F64, or integers of 32 or 64 bits, where the sign does not matter.

use std::ops::Range;

#[cfg(target_arch = "aarch64")]
use super::neon;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{Factors, Grid, Kernel, LINE_BYTES, Sizes, Sums, portable, thin};
use crate::Result;
use crate::backend::cpu::isa::{Isa, Level};
use crate::backend::cpu::tuned::engine::{Engine, parts};
use crate::backend::cpu::tuned::simd::{Vector, each_vector, with_vector};

/// The rows that are packed together: a cache line of each column, where the operand lies by columns.
const PACKED_ROWS: usize = 8;

pub(in crate::backend::cpu::tuned) trait Number:
    Copy + Default + PartialOrd + 'static
{
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn kernel(isa: Isa) -> &'static Kernel;
}

macro_rules! number {
    ($number:ty: $plus:path, $times:path; $portable:expr, $avx2:expr, $avx512:expr, $neon:expr) => {
        impl Number for $number {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            fn kernel(isa: Isa) -> &'static Kernel {
                match isa.level() {
                    Level::Portable => &$portable,
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx2 => &$avx2,
                    #[cfg(target_arch = "x86_64")]
                    Level::Avx512 => &$avx512,
                    #[cfg(target_arch = "aarch64")]
                    Level::Neon => &$neon,
                }
            }
        }
    };
}
number!(f64: std::ops::Add::add, std::ops::Mul::mul; portable::F64, x86::AVX2_F64, x86::AVX512_F64, neon::F64);
number!(i32: i32::wrapping_add, i32::wrapping_mul; portable::I32, x86::AVX2_I32, x86::AVX512_I32, neon::I32);
number!(i64: i64::wrapping_add, i64::wrapping_mul; portable::I64, portable::I64, x86::AVX512_I64, portable::I64);

/// The matrices of `relu(left × right + bias) + residual`. The last three have the product's shape.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Operands<T> {
    pub left: Grid<T>,
    pub right: Grid<T>,
    pub bias: Option<Grid<T>>,
    pub relu: bool,
    pub residual: Option<Grid<T>>,
    /// It is written, and is dense.
    pub output: Grid<T>,
}

/// Computes the products. The order of each sum depends only on the sizes and the strides.
///
/// # Safety
/// Every matrix has its sizes, and batches differ only in where those start. Nothing else uses the outputs or writes
/// the operands meanwhile.
pub(in crate::backend::cpu::tuned) unsafe fn multiply<T: Number>(
    engine: Engine,
    sizes: Sizes,
    operands: &(dyn Fn(usize) -> Operands<T> + Sync),
) -> Result<()> {
    // SAFETY: the contract is the same, and a dense column is also a dense row.
    unsafe {
        if sizes.columns == 1 && sizes.rows > 1 {
            // A single column would fill one lane, so compute the transpose, which is a single row.
            let transposed = |batch| operands(batch).transposed();
            return multiply(engine, Sizes { rows: 1, columns: sizes.rows, ..sizes }, &transposed);
        }
        if thin::suits(sizes, operands(0).right) {
            return thin::multiply(engine, sizes, operands);
        }
        let (isa, kernel) = (engine.isa, T::kernel(engine.isa));
        super::multiply(engine, sizes, kernel, None, &|batch| Plain { isa, kernel, operands: operands(batch) })
    }
}

impl<T: Number> Operands<T> {
    fn transposed(self) -> Self {
        Self {
            left: self.right.transposed(),
            right: self.left.transposed(),
            bias: self.bias.map(Grid::transposed),
            residual: self.residual.map(Grid::transposed),
            output: self.output.transposed(),
            ..self
        }
    }

    /// Writes the part of a row that starts at this element.
    ///
    /// # Safety
    /// The product has that part, and nothing else uses it.
    #[inline(always)]
    pub(super) unsafe fn finish(&self, row: usize, column: usize, sums: &[T]) {
        let add = |value: &mut T, added: T| *value = value.plus(added);
        // SAFETY: the contract is the same.
        unsafe {
            let output = self.output.at(row, column).row_mut(0, sums.len());
            output.copy_from_slice(sums);
            if let Some(bias) = self.bias {
                bias.at(row, column).beside(output, add);
            }
            if self.relu {
                // NaN stays.
                output.iter_mut().for_each(|value| *value = if *value <= T::default() { T::default() } else { *value });
            }
            if let Some(residual) = self.residual {
                residual.at(row, column).beside(output, add);
            }
        }
    }
}

struct Plain<T> {
    isa: Isa,
    kernel: &'static Kernel,
    operands: Operands<T>,
}

impl<T: Number> Factors for Plain<T> {
    type Columns = Range<usize>;

    unsafe fn words(&self, rows: &Range<usize>, depth: &Range<usize>, room: *mut u8) -> (*const u8, isize) {
        let left = self.operands.left.at(rows.start, depth.start);
        if left.column_step == 1 {
            return (left.start.cast(), left.row_step * size_of::<T>() as isize);
        }
        for inner in 0..depth.len() {
            for row in 0..rows.len() {
                // SAFETY: both have the element.
                unsafe { *room.add(row * LINE_BYTES).cast::<T>().add(inner) = left.get(row, inner) }
            }
        }
        (room, LINE_BYTES as isize)
    }

    unsafe fn pack(&self, depth: &Range<usize>, columns: &Range<usize>, panels: *mut u8, panel_step: usize) {
        let (right, width) = (self.operands.right.at(depth.start, columns.start), self.kernel.width());
        with_vector!(self.isa, V => for rows in parts(PACKED_ROWS, depth.len()) {
            for (index, within) in parts(width, columns.len()).enumerate() {
                let panel = panels.wrapping_add(index * panel_step).cast::<T>().wrapping_add(rows.start * width);
                let right = right.at(rows.start, within.start);
                // SAFETY: the operand has these elements, and the panel has whole rows for them.
                unsafe {
                    if within.len() < width {
                        panel.write_bytes(0, rows.len() * width);
                    }
                    if right.column_step == 1 {
                        for row in 0..rows.len() {
                            let (from, to) = (right.at(row, 0), panel.add(row * width));
                            let (from, ahead, to) = (from.start.cast::<f32>(), from.at(PACKED_ROWS, 0).start.cast::<f32>(), to.cast::<f32>());
                            // It only moves bits. Short runs far apart defeat the CPU's own prefetcher.
                            each_vector::<V>(within.len() * size_of::<T>() / size_of::<f32>(), #[inline(always)] |at, count| {
                                V::prefetch(ahead.wrapping_add(at).cast());
                                V::load_first(from.add(at), count).store_first(to.add(at), count);
                            });
                        }
                        continue;
                    }
                    for column in 0..within.len() {
                        V::prefetch(right.at(2 * PACKED_ROWS, column).start.cast());
                        for row in 0..rows.len() {
                            *panel.add(row * width + column) = right.get(row, column);
                        }
                    }
                }
            }
        })
    }

    unsafe fn prepare(&self, columns: &Range<usize>) -> Range<usize> {
        columns.clone()
    }

    unsafe fn finish(&self, rows: &Range<usize>, columns: &Range<usize>, sums: Sums) {
        self.isa.vectorize(
            #[inline(always)]
            || {
                for (index, row) in rows.clone().enumerate() {
                    // SAFETY: the contract is the same.
                    unsafe { self.operands.finish(row, columns.start, sums.row(index, columns.len())) }
                }
            },
        )
    }
}
