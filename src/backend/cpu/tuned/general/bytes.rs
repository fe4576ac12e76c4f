//! Products of U8 and I8, less their zero points, with exact sums in I32.
//!
//! A kernel takes each side with one sign. Flipping the top bit of a byte of the other sign moves it by 128, and its
//! zero point with it. The zero points come in last: `Σ(a - p)(b - q) = Σab - pΣb - qΣ(a - p)`.

use std::ops::Range;

#[cfg(target_arch = "aarch64")]
use super::neon;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{BLOCK_COLUMNS, Factors, Grid, Kernel, LINE_BYTES, Packed, Sizes, Sums, portable};
use crate::Result;
use crate::backend::cpu::isa::{Isa, Level};
use crate::backend::cpu::tuned::engine::{Engine, Workload, part, parts};
use crate::backend::cpu::tuned::matmul::Epilogue;
use crate::backend::cpu::tuned::matrix::Target;

const SIGN: u8 = 0x80;

/// A kernel, whose cells are signed bytes, and what its words hold.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Method {
    pub kernel: &'static Kernel,
    words: Words,
}

#[derive(Clone, Copy, PartialEq)]
enum Words {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only VNNI takes them"))]
    Unsigned,
    Signed,
    /// Unsigned, in 16 bits each.
    Widened,
}

/// U8 or I8.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Side {
    pub values: Grid<u8>,
    /// One for each row of the left side, or each column of the right.
    pub zeros: Option<Grid<u8>>,
    pub is_signed: bool,
}

/// Dense matrices to write.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) enum Output {
    /// The lowest byte of each sum.
    Wrapped(Grid<u8>),
    Sums(Grid<i32>),
    /// Each sum as F32, times its column's scale, and then the epilogue.
    Scaled(Target, Grid<f32>, Epilogue),
}

#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Operands {
    pub left: Side,
    pub right: Side,
    pub output: Output,
}

impl Method {
    /// Those that this CPU runs at this level, the slowest first.
    pub(super) fn available(isa: Isa) -> impl Iterator<Item = Self> {
        let method = |kernel, words| Self { kernel, words };
        let (plain, special) = match isa.level() {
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
        std::iter::once(plain).chain(special)
    }

    pub fn best(isa: Isa) -> Self {
        Self::available(isa).last().unwrap_or(Self { kernel: &portable::BYTES, words: Words::Widened })
    }

    /// Computes the products.
    ///
    /// # Safety
    /// Every matrix has its sizes, and nothing else uses the outputs or writes the operands meanwhile. `packed` is
    /// what [`Self::pack`] made of every batch's right side.
    pub unsafe fn multiply(
        self,
        engine: Engine,
        sizes: Sizes,
        packed: Option<Packed>,
        operands: &(dyn Fn(usize) -> Operands + Sync),
    ) -> Result<()> {
        let factors = |batch| Bytes { isa: engine.isa, method: self, depth: sizes.depth, operands: operands(batch) };
        // SAFETY: the contract is the same.
        unsafe { super::multiply(engine, sizes, self.kernel, packed, &factors) }
    }

    /// Packs a whole right side.
    ///
    /// # Safety
    /// It has its sizes, and `to` has [`Kernel::packed_bytes`] that nothing else uses.
    pub unsafe fn pack(self, engine: Engine, sizes: Sizes, right: Side, to: *mut u8) -> Result<()> {
        let (width, step, to) = (self.kernel.width(), self.kernel.panel_bytes(sizes.depth), Packed(to));
        let unit_cost = self.kernel.cost(0, width, sizes.depth);
        let load = Workload { op: sizes.op, units: sizes.columns.div_ceil(width), unit_cost, scratch: 0 };
        engine.spread(load, &|units, _| {
            for panel in units.flatten() {
                let (columns, to) = (part(panel, width, sizes.columns), &to);
                // SAFETY: each unit has a panel of its own.
                unsafe {
                    self.pack_panel(engine.isa, right, &(0..sizes.depth), &columns, to.0.cast_mut().add(panel * step))
                }
            }
        })
    }

    unsafe fn pack_panel(self, isa: Isa, right: Side, depth: &Range<usize>, columns: &Range<usize>, to: *mut u8) {
        let (block, flip) = (right.values.at(depth.start, columns.start), right.flip(true));
        let sizes = [depth.len(), columns.len(), self.kernel.width()];
        isa.vectorize(
            #[inline(always)]
            // SAFETY: the caller has the block, and room for its panel.
            || unsafe {
                match self.kernel.group {
                    2 => pack_cells::<2>(block, sizes, flip, to.cast()),
                    _ => pack_cells::<4>(block, sizes, flip, to.cast()),
                }
            },
        )
    }
}

/// Writes a panel that is `width` cells wide, with zeros past the block's edges.
#[inline(always)]
unsafe fn pack_cells<const GROUP: usize>(
    block: Grid<u8>,
    [depth, columns, width]: [usize; 3],
    flip: u8,
    to: *mut [u8; GROUP],
) {
    for (step, rows) in parts(GROUP, depth).enumerate() {
        let block = block.at(rows.start, 0);
        // SAFETY: the block has these rows, and the panel has a row of cells for them.
        unsafe {
            let (cells, padding) = std::slice::from_raw_parts_mut(to.add(step * width), width).split_at_mut(columns);
            padding.fill([0; GROUP]);
            let cells = cells.iter_mut().enumerate();
            if rows.len() == GROUP && block.column_step == 1 {
                let lines: [*const u8; GROUP] = std::array::from_fn(|row| block.at(row, 0).start);
                cells.for_each(|(column, cell)| *cell = std::array::from_fn(|row| *lines[row].add(column) ^ flip));
            } else if rows.len() == GROUP && block.row_step == 1 {
                cells.for_each(|(column, cell)| {
                    *cell = (*block.at(0, column).start.cast::<[u8; GROUP]>()).map(|byte| byte ^ flip)
                });
            } else {
                let byte = |row, column| if row < rows.len() { block.get(row, column) ^ flip } else { 0 };
                cells.for_each(|(column, cell)| *cell = std::array::from_fn(|row| byte(row, column)));
            }
        }
    }
}

impl Side {
    /// What to xor its bytes with, for a kernel that takes them with this sign.
    fn flip(self, as_signed: bool) -> u8 {
        if self.is_signed == as_signed { 0 } else { SIGN }
    }

    /// The number that a byte of this side is to such a kernel.
    #[inline(always)]
    fn seen(self, byte: u8, as_signed: bool) -> i32 {
        i32::from(byte ^ self.flip(false)) - if as_signed { i32::from(SIGN) } else { 0 }
    }
}

struct Bytes {
    isa: Isa,
    method: Method,
    depth: usize,
    operands: Operands,
}

struct Columns {
    range: Range<usize>,
    /// As the kernel sees them, unless that is all 0.
    zeros: Option<[i16; BLOCK_COLUMNS]>,
}

impl Factors for Bytes {
    type Columns = Columns;

    unsafe fn words(&self, rows: &Range<usize>, depth: &Range<usize>, room: *mut u8) -> (*const u8, isize) {
        let (Method { kernel, words }, left) = (self.method, self.operands.left);
        let (block, flip) = (left.values.at(rows.start, depth.start), left.flip(words == Words::Signed));
        let padded = depth.len().next_multiple_of(kernel.group);
        if words != Words::Widened && flip == 0 && block.column_step == 1 && padded == depth.len() {
            return (block.start, block.row_step);
        }
        self.isa.vectorize(
            #[inline(always)]
            || {
                for row in 0..rows.len() {
                    // The padding meets the panel's zeros, so it may hold anything.
                    let (from, to) = (block.at(row, 0), room.wrapping_add(row * LINE_BYTES));
                    // SAFETY: the block has the row, and there is room for its words.
                    unsafe {
                        if words == Words::Widened {
                            let to = std::slice::from_raw_parts_mut(to.cast::<i16>(), depth.len());
                            from.beside(to, |to, byte| *to = (byte ^ flip).into());
                        } else {
                            from.beside(std::slice::from_raw_parts_mut(to, depth.len()), |to, byte| *to = byte ^ flip);
                        }
                    }
                }
            },
        );
        (room, LINE_BYTES as isize)
    }

    unsafe fn pack(&self, depth: &Range<usize>, columns: &Range<usize>, panels: *mut u8, panel_step: usize) {
        for (panel, within) in parts(self.method.kernel.width(), columns.len()).enumerate() {
            let columns = columns.start + within.start..columns.start + within.end;
            // SAFETY: the contract is the same.
            unsafe {
                self.method.pack_panel(self.isa, self.operands.right, depth, &columns, panels.add(panel * panel_step))
            }
        }
    }

    fn ones(&self) -> Option<*const u8> {
        static BYTES: [u8; LINE_BYTES] = [1; LINE_BYTES];
        static WIDENED: [i16; LINE_BYTES / 2] = [1; LINE_BYTES / 2];
        let (left, words) = (self.operands.left, self.method.words);
        let has_zeros = left.zeros.is_some() || left.seen(0, words == Words::Signed) != 0;
        has_zeros.then(|| if words == Words::Widened { WIDENED.as_ptr().cast() } else { BYTES.as_ptr() })
    }

    unsafe fn prepare(&self, columns: &Range<usize>) -> Columns {
        let right = self.operands.right;
        let mut zeros = [right.seen(0, true) as i16; BLOCK_COLUMNS];
        let used = &mut zeros[..columns.len()];
        if let Some(given) = right.zeros {
            // SAFETY: the caller has these columns.
            unsafe { given.at(0, columns.start).beside(used, |zero, byte| *zero = right.seen(byte, true) as i16) }
        }
        let has_zeros = used.iter().fold(0, |bits, zero| bits | zero) != 0;
        Columns { range: columns.clone(), zeros: has_zeros.then_some(zeros) }
    }

    unsafe fn finish(&self, rows: &Range<usize>, columns: &Columns, sums: Sums) {
        let (first, len) = (columns.range.start, columns.range.len());
        // SAFETY: the product has the block, and nothing else uses its sums or its part of the output.
        unsafe {
            self.isa.vectorize(
                #[inline(always)]
                || {
                    for (index, row) in rows.clone().enumerate() {
                        let (line, of_columns) = (sums.row::<i32>(index, len), sums.of_columns.cast());
                        let of_columns = std::slice::from_raw_parts(of_columns, len);
                        self.finish_row(row, columns, line, of_columns);
                    }
                },
            );
            if let Output::Scaled(target, _, epilogue) = self.operands.output {
                epilogue.apply(self.isa, target, [rows.start, first], [rows.len(), len]);
            }
        }
    }
}

impl Bytes {
    /// Takes the zero points from one row's sums, and writes them.
    #[inline(always)]
    unsafe fn finish_row(&self, row: usize, columns: &Columns, sums: &mut [i32], of_columns: &[i32]) {
        let (left, as_signed) = (self.operands.left, self.method.words == Words::Signed);
        let (first, len) = (columns.range.start, sums.len());
        // SAFETY: the product has these elements, and nothing else uses the output's.
        unsafe {
            let zero_byte = left.zeros.map_or(0, |zeros| zeros.get(row, 0));
            if let Some(zeros) = &columns.zeros {
                let line = left.values.at(row, 0);
                let term = |byte: u8| left.seen(byte, false) - left.seen(zero_byte, false);
                let total = match line.column_step {
                    1 => line.row(0, self.depth).iter().map(|&byte| term(byte)).fold(0, i32::wrapping_add),
                    _ => (0..self.depth).map(|inner| term(line.get(0, inner))).fold(0, i32::wrapping_add),
                };
                for (sum, &zero) in sums.iter_mut().zip(zeros) {
                    *sum = sum.wrapping_sub(total.wrapping_mul(zero.into()));
                }
            }
            // Where there are no sums of columns, this is 0.
            let zero = left.seen(zero_byte, as_signed);
            let exact = sums.iter().zip(of_columns).map(|(sum, column)| sum.wrapping_sub(zero.wrapping_mul(*column)));
            match self.operands.output {
                Output::Wrapped(to) => {
                    exact.zip(to.at(row, first).row_mut(0, len)).for_each(|(sum, to)| *to = sum as u8)
                }
                Output::Sums(to) => exact.zip(to.at(row, first).row_mut(0, len)).for_each(|(sum, to)| *to = sum),
                Output::Scaled(to, scales, _) => {
                    let to = std::slice::from_raw_parts_mut(to.at(row, first).start, len);
                    if scales.column_step == 1 {
                        let scaled = exact.zip(scales.at(0, first).row(0, len)).map(|(sum, scale)| sum as f32 * scale);
                        scaled.zip(to).for_each(|(value, to)| *to = value);
                    } else {
                        exact.zip(&mut *to).for_each(|(sum, to)| *to = sum as f32);
                        scales.at(0, first).beside(to, |to, scale| *to *= scale);
                    }
                }
            }
        }
    }
}
