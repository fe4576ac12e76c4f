//! The microkernel for products of U8 and I8, less their zero points, with exact sums in I32.
//!
//! 1. An instruction takes each operand with one signedness. Flipping the top bit of a byte that has the other
//!    signedness moves its value by 128, so its zero point is moved by as much.
//! 2. The tile multiplies the bytes as they then are.
//! 3. The zero points `p` and `q` come in last, by `Σ(a − p)(b − q) = Σab − pΣb − qΣ(a − p)`. The tile itself gives
//!    the column sums `Σb`, as the product with a row of ones.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

#[cfg(target_arch = "aarch64")]
use super::neon;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{Accumulator, BLOCK_COLUMNS, ROW_BYTES, TileKernel, portable};
use crate::backend::cpu::isa::{Isa, Level};
use crate::backend::cpu::tuned::engine::{Engine, parts};
use crate::backend::cpu::tuned::matmul::driver::{Block, Microkernel};
use crate::backend::cpu::tuned::matmul::{Operands, Panels, Product};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::{DType, Result};

const SIGN_BIT: u8 = 0x80;

/// A tile kernel for bytes. Its cells hold I8.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct ByteMethod {
    kernel: &'static TileKernel,
    words: Words,
}

/// How a tile kernel takes the bytes of the left operand.
#[derive(Clone, Copy, PartialEq)]
enum Words {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only VNNI takes them"))]
    Unsigned,
    Signed,
    /// Unsigned, in 16 bits each.
    Widened,
}

/// The zero points and the scales of one product.
#[derive(Clone, Copy, Default)]
pub(in crate::backend::cpu::tuned) struct Dequantization {
    /// One for each row of the left operand, and one for each column of the right, in their operand's dtype.
    pub zero_points: [Option<Matrix>; 2],
    /// One F32 for each column. With scales the output is F32, and has an epilogue. Without, it is the I32 sums, or
    /// the lowest byte of each.
    pub scales: Option<Matrix>,
}

impl ByteMethod {
    /// The methods that this CPU runs with this instruction set, the slowest first.
    pub(super) fn available(isa: Isa) -> impl Iterator<Item = Self> {
        let method = |kernel, words| Self { kernel, words };
        let (basic, with_dot_products) = match isa.level() {
            Level::Portable => (method(&portable::BYTES, Words::Widened), None),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => (method(&x86::AVX2_BYTES, Words::Widened), None),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => (
                method(&x86::AVX512_BYTES, Words::Widened),
                is_x86_feature_detected!("avx512vnni").then(|| method(&x86::VNNI_BYTES, Words::Unsigned)),
            ),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => (
                method(&neon::BYTES, Words::Signed),
                std::arch::is_aarch64_feature_detected!("dotprod").then(|| method(&neon::DOT_BYTES, Words::Signed)),
            ),
        };
        std::iter::once(basic).chain(with_dot_products)
    }

    pub fn best(isa: Isa) -> Self {
        Self::available(isa).last().unwrap_or(Self { kernel: &portable::BYTES, words: Words::Widened })
    }

    /// The panels of a product's whole right operand, which have no memory yet.
    pub fn panels(self, product: &Product) -> Panels {
        Panels::new(self.kernel.layout(DType::I8), [1, product.k, product.n])
    }

    /// Packs the right operand of the product's first batch.
    ///
    /// # Safety
    /// The product is [valid](Product), and the panels are its [`Self::panels`], with memory that has no other user.
    pub unsafe fn pack(engine: Engine, product: &Product, panels: Panels) -> Result<()> {
        let right = (product.operands)(0).right;
        panels.fill(engine, product.op, [product.k, 0], |_, k, columns, _| {
            // SAFETY: the right operand has these columns, and no other call has their panel.
            unsafe { pack_panels(engine.isa, right, &k, &columns, panels.block(0, 0, &columns)) }
        })
    }

    /// Computes the product. `dequantization` gives each batch's zero points and scales.
    ///
    /// # Safety
    /// The product is [valid](Product), its operands are U8 or I8, and its output is as [`Dequantization`] describes.
    /// `prepacked` is what [`Self::pack`] made of a right operand that all batches share.
    pub unsafe fn multiply(
        self,
        engine: Engine,
        product: &Product,
        prepacked: Option<Panels>,
        dequantization: &(dyn Fn(usize) -> Dequantization + Sync),
    ) -> Result<()> {
        let Operands { left, right, .. } = (product.operands)(0);
        let new_kernel = |accumulator| ByteKernel {
            isa: engine.isa,
            words: self.words,
            dtypes: [left.dtype, right.dtype],
            accumulator,
            of_batch: dequantization,
            dequantization: Dequantization::default(),
            column_zeros: [0; BLOCK_COLUMNS],
            has_column_zeros: false,
        };
        // SAFETY: the caller vouches for the product and the panels, and `self.words` is what this kernel takes.
        unsafe { self.kernel.run(engine, product, prepacked, new_kernel) }
    }
}

/// What to xor the bytes of a dtype with, for an instruction that takes them with this signedness.
#[inline(always)]
fn flip(dtype: DType, as_signed: bool) -> u8 {
    if (dtype == DType::I8) == as_signed { 0 } else { SIGN_BIT }
}

/// The value that such an instruction sees in a byte of the dtype, once it is flipped.
#[inline(always)]
fn flipped_value(dtype: DType, byte: u8, as_signed: bool) -> i32 {
    i32::from(byte ^ flip(dtype, false)) - if as_signed { i32::from(SIGN_BIT) } else { 0 }
}

/// Calls `visit` with each of `others` and the element at the same place in the first row of `row`, in a loop that the
/// compiler can vectorise where the columns are adjacent or broadcast.
///
/// # Safety
/// The row has elements of type `T`, as many as `others` and at least one.
#[inline(always)]
unsafe fn zip_row<T: Copy, Other>(row: Matrix, others: &mut [Other], mut visit: impl FnMut(&mut Other, T)) {
    // SAFETY: each arm reads only the row's first `others.len()` elements.
    unsafe {
        match row.column_stride {
            1 => from_raw_parts(row.row(0), others.len()).iter().zip(others).for_each(|(&x, other)| visit(other, x)),
            0 => {
                let element = *row.row(0);
                others.iter_mut().for_each(|other| visit(other, element));
            }
            _ => others.iter_mut().enumerate().for_each(|(column, other)| visit(other, *row.element(0, column))),
        }
    }
}

/// Packs some rows and columns of the right operand as signed bytes.
///
/// # Safety
/// The operand has that block, and the panels have room for it and no other user.
unsafe fn pack_panels(isa: Isa, right: Matrix, k: &Range<usize>, columns: &Range<usize>, panels: Panels) {
    for within in parts(panels.layout.width, columns.len()) {
        let (block, to) = (right.at(k.start, columns.start + within.start), panels.cells(0, within.start).start);
        let sizes = [k.len(), within.len(), panels.layout.width];
        isa.vectorize(
            #[inline(always)]
            // SAFETY: these columns are one panel of the caller's block, and a cell has 2 or 4 bytes.
            || unsafe {
                match panels.layout.k_group {
                    2 => pack_cells::<2>(block, sizes, to.cast_mut().cast()),
                    _ => pack_cells::<4>(block, sizes, to.cast_mut().cast()),
                }
            },
        )
    }
}

/// Writes a panel that is `width` cells wide, with zeros past the block's edges.
///
/// # Safety
/// The block has `k` rows of `columns` bytes, and `to` has a row of cells for each `GROUP` of them.
#[inline(always)]
unsafe fn pack_cells<const GROUP: usize>(block: Matrix, [k, columns, width]: [usize; 3], to: *mut [u8; GROUP]) {
    let flip = flip(block.dtype, true);
    for (step, rows) in parts(GROUP, k).enumerate() {
        let block = Matrix { start: block.row(rows.start), ..block };
        let byte = |row: usize, column: usize| block.element::<u8>(row, column);
        // SAFETY: only the block's `rows` are read, and the panel has this row of cells.
        unsafe {
            let (cells, padding) = from_raw_parts_mut(to.add(step * width), width).split_at_mut(columns);
            padding.fill([0; GROUP]);
            let cells = cells.iter_mut().enumerate();
            if rows.len() == GROUP && block.column_stride == 1 {
                let lines: [*const u8; GROUP] = std::array::from_fn(|row| byte(row, 0));
                cells.for_each(|(column, cell)| *cell = std::array::from_fn(|row| *lines[row].add(column) ^ flip));
            } else if rows.len() == GROUP && block.row_stride == 1 {
                cells.for_each(|(column, cell)| *cell = (*byte(0, column).cast::<[u8; GROUP]>()).map(|x| x ^ flip));
            } else {
                let padded = |row, column| if row < rows.len() { *byte(row, column) ^ flip } else { 0 };
                cells.for_each(|(column, cell)| *cell = std::array::from_fn(|row| padded(row, column)));
            }
        }
    }
}

struct ByteKernel<'a> {
    isa: Isa,
    words: Words,
    /// Those of the left and the right operand.
    dtypes: [DType; 2],
    accumulator: Accumulator,
    of_batch: &'a (dyn Fn(usize) -> Dequantization + Sync),
    /// That of the current block's batch.
    dequantization: Dequantization,
    /// The zero points of the current block's columns, once flipped, and whether any of them is not 0.
    column_zeros: [i16; BLOCK_COLUMNS],
    has_column_zeros: bool,
}

impl Microkernel for ByteKernel<'_> {
    unsafe fn pack_right(&mut self, operands: &Operands, block: &Block, panels: Panels) {
        // SAFETY: the right operand has the block, and the driver's panels have room for it.
        unsafe { pack_panels(self.isa, operands.right, &block.k, &block.columns, panels) }
    }

    unsafe fn prepare(&mut self, block: &Block, panels: Panels, is_new: bool) {
        static ONES: [u8; ROW_BYTES] = [1; ROW_BYTES];
        static WIDENED_ONES: [i16; ROW_BYTES / 2] = [1; ROW_BYTES / 2];
        self.dequantization = (self.of_batch)(block.batch);
        let ([left_zeros, right_zeros], [left, right]) = (self.dequantization.zero_points, self.dtypes);
        if is_new && (left_zeros.is_some() || flipped_value(left, 0, self.words == Words::Signed) != 0) {
            let ones = if self.words == Words::Widened { WIDENED_ONES.as_ptr().cast() } else { ONES.as_ptr() };
            let (ones, column_sums) = (Matrix::row_major(ones, DType::U8, 0), self.accumulator.spare_row());
            // SAFETY: a block's row has at most `ROW_BYTES` of words, and the spare row is a row of sums.
            unsafe { self.accumulator.add_rows(block, ones, 1, panels, column_sums) };
        }
        let zeros = &mut self.column_zeros[..block.columns.len()];
        let flipped = |byte| flipped_value(right, byte, true) as i16;
        match right_zeros {
            // SAFETY: there is a zero point for each of the block's columns.
            Some(given) => unsafe { zip_row(given.at(0, block.columns.start), zeros, |zero, x| *zero = flipped(x)) },
            None => zeros.fill(flipped(0)),
        }
        self.has_column_zeros = zeros.iter().fold(0, |bits, zero| bits | zero) != 0;
    }

    unsafe fn pack_left(&mut self, operands: &Operands, block: &Block) -> Matrix {
        let (left, len, words) = (operands.left.at(block.rows.start, block.k.start), block.k.len(), self.words);
        let flip = flip(left.dtype, words == Words::Signed);
        let has_whole_words = len.is_multiple_of(self.accumulator.kernel.k_group);
        if words != Words::Widened && flip == 0 && left.column_stride == 1 && has_whole_words {
            return left;
        }
        // The end of a last word that is short meets zeros in the panel, so it may hold anything.
        let copy = self.accumulator.left_copy(DType::U8);
        self.isa.vectorize(
            #[inline(always)]
            || {
                for row in 0..block.rows.len() {
                    let (from, to) = (left.at(row, 0), copy.row::<u8>(row).cast_mut());
                    // SAFETY: the left operand has this row of the block, and the copy has room for its words.
                    unsafe {
                        if words == Words::Widened {
                            zip_row(from, from_raw_parts_mut(to.cast::<i16>(), len), |to, x: u8| {
                                *to = (x ^ flip).into()
                            });
                        } else {
                            zip_row(from, from_raw_parts_mut(to, len), |to, x: u8| *to = x ^ flip);
                        }
                    }
                }
            },
        );
        copy
    }

    unsafe fn multiply(&mut self, operands: &Operands, strip: &Block, left: Matrix, panels: Panels) {
        // SAFETY: `pack_left` gave rows of words. The finished sums are this thread's, with an I32 for each column of
        // each of the strip's rows, and no other thread has this strip of the output.
        unsafe {
            let Some(sums) = self.accumulator.add_strip(strip, left, panels) else { return };
            self.isa.vectorize(
                #[inline(always)]
                || {
                    for (index, row) in strip.rows.clone().enumerate() {
                        let sums = sums.add(index * self.accumulator.row_bytes).cast();
                        self.finish_row(operands, [row, strip.columns.start], from_raw_parts_mut(sums, panels.n));
                    }
                },
            );
            operands.epilogue.apply(self.isa, operands.output, strip.corner(), strip.size());
        }
    }
}

impl ByteKernel<'_> {
    /// Takes the zero points out of one row's sums, and writes them to the output from this element on.
    ///
    /// # Safety
    /// The sums are those of a row of the block that was last prepared, and no other thread has it in the output.
    #[inline(always)]
    unsafe fn finish_row(&self, operands: &Operands, [row, column]: [usize; 2], sums: &mut [i32]) {
        let (left, output, len) = (operands.left.at(row, 0), operands.output.at(row, column), sums.len());
        let to = output.start.cast_mut();
        // SAFETY: the left operand has `k` bytes and a zero point for this row. The spare row, the scales and the
        // output have `len` columns from here on, and the output's type is the one that each arm writes.
        unsafe {
            let zero_byte = self.dequantization.zero_points[0].map_or(0, |zeros| *zeros.row::<u8>(row));
            if self.has_column_zeros {
                let (k, flip, mut row_sum) = (self.accumulator.k, flip(left.dtype, false), 0_i32);
                let mut add = |byte: u8| row_sum = row_sum.wrapping_add((byte ^ flip).into());
                match left.column_stride {
                    1 => {
                        for &byte in from_raw_parts(left.start, k) {
                            add(byte);
                        }
                    }
                    _ => (0..k).for_each(|at| add(*left.element(0, at))),
                }
                let row_sum = row_sum.wrapping_sub((k as i32).wrapping_mul((zero_byte ^ flip).into()));
                for (sum, &zero) in sums.iter_mut().zip(&self.column_zeros) {
                    *sum = sum.wrapping_sub(row_sum.wrapping_mul(zero.into()));
                }
            }
            // Where the column sums were not computed, this is 0, so whatever the spare row holds drops out.
            let zero = flipped_value(left.dtype, zero_byte, self.words == Words::Signed);
            let column_sums = from_raw_parts(self.accumulator.spare_row().cast::<i32>(), len);
            let exact = sums.iter().zip(column_sums).map(|(sum, column)| sum.wrapping_sub(zero.wrapping_mul(*column)));
            match self.dequantization.scales.map(|scales| scales.at(0, column)) {
                Some(scales) if scales.column_stride == 1 => {
                    let scaled =
                        exact.zip(from_raw_parts(scales.row::<f32>(0), len)).map(|(x, scale)| x as f32 * scale);
                    scaled.zip(from_raw_parts_mut(to.cast(), len)).for_each(|(value, to)| *to = value);
                }
                Some(scales) => {
                    let to = from_raw_parts_mut(to.cast::<f32>(), len);
                    exact.zip(&mut *to).for_each(|(sum, to)| *to = sum as f32);
                    zip_row(scales, to, |to, scale: f32| *to *= scale);
                }
                None if output.dtype == DType::I32 => {
                    exact.zip(from_raw_parts_mut(to.cast(), len)).for_each(|(sum, to)| *to = sum)
                }
                None => exact.zip(from_raw_parts_mut(to, len)).for_each(|(sum, to)| *to = sum as u8),
            }
        }
    }
}
