//! Moves a block of elements from one strided matrix to another, with a cast on the way if their dtypes differ.
//!
//! This is the kernel of copies. Most other kernels handle only contiguous F32, and use it to *stage* any other
//! operand: to copy a block of it to or from scratch memory.

mod convert;
mod transpose;

use std::mem::MaybeUninit;

use super::engine::{Floats, parts};
use super::matrix::Matrix;
use crate::DType;
use crate::backend::cpu::isa::Isa;
use convert::CastFn;
pub(super) use convert::truncate;

/// The elements of a [`StackTile`]. Two or three tiles and their source fit in L1.
const TILE_ELEMENTS: usize = 1024;

/// Evaluates an expression with `$bits` as the unsigned integer that has the size of a dtype.
macro_rules! with_bits {
    ($dtype:expr, $bits:ident => $body:expr) => {
        match $dtype.size() {
            1 => with_bits!(@ u8, $bits, $body),
            2 => with_bits!(@ u16, $bits, $body),
            4 => with_bits!(@ u32, $bits, $body),
            _ => with_bits!(@ u64, $bits, $body),
        }
    };
    (@ $type:ty, $bits:ident, $body:expr) => {{
        type $bits = $type;
        $body
    }};
}
pub(super) use with_bits;

/// Scratch memory on the stack for [`TILE_ELEMENTS`] of any dtype.
type StackTile = Floats<{ 2 * TILE_ELEMENTS }>;

/// Cuts a block into pieces that fit a [`StackTile`], and calls `work` with each one's source, target and size.
fn each_tile(from: Matrix, to: Matrix, [rows, columns]: [usize; 2], work: &mut dyn FnMut(Matrix, Matrix, [usize; 2])) {
    let side = TILE_ELEMENTS.isqrt();
    let width = columns.min(TILE_ELEMENTS / rows.min(side).next_power_of_two());
    for band in parts(TILE_ELEMENTS / width.next_power_of_two(), rows) {
        for strip in parts(width, columns) {
            work(from.at(band.start, strip.start), to.at(band.start, strip.start), [band.len(), strip.len()]);
        }
    }
}

/// Whether [`move_block`] takes these dtypes.
pub(super) fn can_move(from: DType, to: DType) -> bool {
    from == to || convert::cast(from, to).is_some()
}

/// Copies or casts `[rows, columns]` elements.
///
/// # Safety
/// Both matrices have that many rows and columns, at least one of each. They do not overlap, nothing else uses the
/// target's elements, and [`can_move`] accepts the dtypes.
pub(super) unsafe fn move_block(isa: Isa, mut from: Matrix, mut to: Matrix, [mut rows, mut columns]: [usize; 2]) {
    // Make the target's smaller stride that of the columns, and then merge the rows if both matrices allow it.
    if columns == 1 || rows > 1 && to.row_stride.unsigned_abs() < to.column_stride.unsigned_abs() {
        (from, to, rows, columns) = (from.transposed(), to.transposed(), columns, rows);
    }
    if [from, to].iter().all(|matrix| matrix.row_stride == matrix.column_stride * columns as isize) {
        (rows, columns) = (1, rows * columns);
    }
    let size = [rows, columns];
    // SAFETY: transposing or merging both matrices alike keeps the same elements, and each arm's pattern gives the
    // strides and the dtypes that its function requires.
    unsafe {
        match (convert::cast(from.dtype, to.dtype), from.column_stride, to.column_stride) {
            (Some(cast), 1, 1) => convert_rows(isa, cast, from, to, size),
            (Some(_), ..) => cast_by_tiles(isa, from, to, size),
            (None, 1, 1) => copy_rows(isa, from, to, size),
            (None, stride, 1) if stride != 0 && rows > 1 && from.row_stride == 1 => {
                transpose::block(isa, from, to, size)
            }
            (None, ..) => with_bits!(from.dtype, T => copy_strided::<T>(isa, from, to, size)),
        }
    }
}

/// # Safety
/// The matrices meet the contract of [`move_block`] and have contiguous rows, and `cast` converts between their element
/// types.
unsafe fn convert_rows(isa: Isa, cast: CastFn, from: Matrix, to: Matrix, [rows, columns]: [usize; 2]) {
    let is_dense = from.row_stride == columns as isize && to.row_stride == columns as isize;
    let (rows, len) = if is_dense { (1, rows * columns) } else { (rows, columns) };
    for row in 0..rows {
        // SAFETY: each row has `len` contiguous elements in both matrices. Rows were merged only if neither matrix has
        // gaps.
        unsafe { cast(isa, from.at(row, 0).start, to.at(row, 0).start.cast_mut(), len) }
    }
}

/// A cast that also rearranges takes two moves: one of the two jobs into a tile, and the other out of it.
///
/// # Safety
/// The arguments meet the contract of [`move_block`].
#[inline(never)]
unsafe fn cast_by_tiles(isa: Isa, from: Matrix, to: Matrix, size: [usize; 2]) {
    let mut tile = StackTile::UNSET;
    each_tile(from, to, size, &mut |from, to, [rows, columns]| {
        let between = match [from.row_stride, from.column_stride] {
            [_, 1] => Matrix::row_major(tile.start(), to.dtype, columns),
            [1, _] if rows > 1 && to.dtype.size() == 4 => Matrix::row_major(tile.start(), to.dtype, rows).transposed(),
            _ => Matrix::row_major(tile.start(), from.dtype, columns),
        };
        // SAFETY: `each_tile` gives a piece of both matrices with at most `TILE_ELEMENTS`, and the tile has one of
        // their dtypes.
        unsafe {
            move_block(isa, from, between, [rows, columns]);
            move_block(isa, between, to, [rows, columns]);
        }
    });
}

/// # Safety
/// The matrices meet the contract of [`move_block`], and have one dtype and contiguous rows.
unsafe fn copy_rows(isa: Isa, from: Matrix, to: Matrix, [rows, columns]: [usize; 2]) {
    let size = from.dtype.size();
    let [from_stride, to_stride] = [from, to].map(|matrix| matrix.row_stride * size as isize);
    isa.vectorize(
        #[inline(always)]
        move || {
            let (mut source, mut target) = (from.start, to.start.cast_mut());
            for _ in 0..rows {
                // SAFETY: `source` and `target` are at the same row of their matrices, which has `columns` contiguous
                // elements.
                unsafe { copy_bytes(source, target, columns * size) };
                (source, target) = (source.wrapping_offset(from_stride), target.wrapping_offset(to_stride));
            }
        },
    )
}

/// A `memcpy` that makes no call for a short run. It copies pieces of a fixed size that overlap, so no tail is left.
///
/// # Safety
/// `len` is at least 1, `from` has that many readable bytes, `to` has that many writable ones, and they do not overlap.
#[inline(always)]
pub(super) unsafe fn copy_bytes(from: *const u8, to: *mut u8, len: usize) {
    macro_rules! pieces {
        ($size:literal at $($at:expr),*) => {{
            $(to.add($at).copy_from_nonoverlapping(from.add($at), $size);)*
        }};
    }
    // SAFETY: each arm's pieces are no longer than its least `len`, and start at most that size before the end.
    unsafe {
        match len {
            2048.. => to.copy_from_nonoverlapping(from, len),
            64.. => {
                pieces!(64 at 0, len - 64);
                let mut at = 64 - to.addr() % 64;
                while at + 64 < len {
                    pieces!(64 at at);
                    at += 64;
                }
            }
            32.. => pieces!(32 at 0, len - 32),
            16.. => pieces!(16 at 0, len - 16),
            8.. => pieces!(8 at 0, len - 8),
            4.. => pieces!(4 at 0, len - 4),
            _ => pieces!(1 at 0, len / 2, len - 1),
        }
    }
}

/// Copies element by element. The strides -1, 0 and 2 are made constants, so that the compiler vectorises them.
///
/// # Safety
/// The matrices meet the contract of [`move_block`], and `T` has the size of their one dtype.
unsafe fn copy_strided<T: Copy>(isa: Isa, from: Matrix, to: Matrix, [rows, columns]: [usize; 2]) {
    // SAFETY: each arm visits each of the `rows` by `columns` elements once, with the matrices' own strides.
    unsafe {
        match (from.column_stride, to.column_stride) {
            (stride @ (-1 | 0 | 2), 1) if columns >= 16 => isa.vectorize(
                #[inline(always)]
                move || {
                    for row in 0..rows {
                        let (source, target) = (from.row::<T>(row), to.row_mut::<T>(row));
                        match stride {
                            0 => std::slice::from_raw_parts_mut(target.cast(), columns).fill(MaybeUninit::new(*source)),
                            2 => copy_line(source, 2, target, 1, columns),
                            _ => copy_line(source, -1, target, 1, columns),
                        }
                    }
                },
            ),
            // A column at a time, in bands that stay in cache.
            _ if rows > 1 && (columns < 8 || from.row_stride.unsigned_abs() < from.column_stride.unsigned_abs()) => {
                for band in parts(if columns < 8 { 256 } else { 8 }, rows) {
                    for column in 0..columns {
                        let (source, target) = (from.at(band.start, column), to.at(band.start, column));
                        copy_line::<T>(source.row(0), from.row_stride, target.row_mut(0), to.row_stride, band.len());
                    }
                }
            }
            (from_stride, to_stride) => (0..rows)
                .for_each(|row| copy_line::<T>(from.row(row), from_stride, to.row_mut(row), to_stride, columns)),
        }
    }
}

/// # Safety
/// `from` has `len` readable elements and `to` has `len` writable ones, at these strides.
#[inline(always)]
unsafe fn copy_line<T: Copy>(from: *const T, from_stride: isize, to: *mut T, to_stride: isize, len: usize) {
    for at in 0..len as isize {
        // SAFETY: `at` is below `len`, and the caller guarantees that many elements at each stride.
        unsafe { *to.offset(at.wrapping_mul(to_stride)) = *from.offset(at.wrapping_mul(from_stride)) };
    }
}
