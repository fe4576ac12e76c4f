//! Moves a matrix of elements from one strided grid to another, with a cast on the way if their dtypes differ.
//!
//! This is the kernel of copies. Most other kernels handle only contiguous F32, and use it to *stage* any other
//! operand: to copy a block of it to or from scratch memory.

mod convert;
mod transpose;

use std::mem::MaybeUninit;

use super::engine::{Floats, parts};
use crate::DType;
use crate::backend::cpu::isa::Isa;
use convert::CastFn;
pub(super) use convert::truncate;

/// The elements of a [`StackTile`]. Two or three tiles and their source fit in L1.
const TILE_ELEMENTS: usize = 1024;

/// A strided matrix of any dtype. It does not know its own size.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub start: *mut u8,
    pub dtype: DType,
    /// The stride of the rows and the stride of the columns, in elements.
    pub strides: [isize; 2],
}

// SAFETY: a grid never dereferences its pointer. Each unsafe function that does requires its caller to rule out data
// races.
unsafe impl Sync for Grid {}

impl Grid {
    /// A row-major matrix with no gaps, whose rows have `columns` elements.
    pub fn dense<T>(start: *mut T, dtype: DType, columns: usize) -> Self {
        Self { start: start.cast(), dtype, strides: [columns as isize, 1] }
    }

    /// The submatrix that starts at this element.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row as isize * self.strides[0] + column as isize * self.strides[1];
        Self { start: self.start.wrapping_offset(offset * self.dtype.size() as isize), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// The first element of a row, where `T` has the size of the dtype.
    #[inline(always)]
    pub fn row<T>(self, row: usize) -> *mut T {
        self.start.cast::<T>().wrapping_offset((row as isize).wrapping_mul(self.strides[0]))
    }

    /// Whether the rows are contiguous and of `dtype`, so that a kernel for that dtype can use them in place.
    pub fn has_rows_of(self, dtype: DType) -> bool {
        self.dtype == dtype && self.strides[1] == 1
    }
}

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
fn each_tile(from: Grid, to: Grid, [rows, columns]: [usize; 2], work: &mut dyn FnMut(Grid, Grid, [usize; 2])) {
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
/// Both grids have that many rows and columns, at least one of each. They do not overlap, nothing else uses the
/// target's elements, and [`can_move`] accepts the dtypes.
pub(super) unsafe fn move_block(isa: Isa, mut from: Grid, mut to: Grid, [mut rows, mut columns]: [usize; 2]) {
    // Make the target's smaller stride that of the columns, and then merge the rows if both grids allow it.
    if columns == 1 || rows > 1 && to.strides[0].unsigned_abs() < to.strides[1].unsigned_abs() {
        (from, to, rows, columns) = (from.transposed(), to.transposed(), columns, rows);
    }
    if [from, to].iter().all(|grid| grid.strides[0] == grid.strides[1] * columns as isize) {
        (rows, columns) = (1, rows * columns);
    }
    let size = [rows, columns];
    // SAFETY: transposing or merging both grids alike keeps the same elements, and each arm's pattern gives the strides
    // and the dtypes that its function requires.
    unsafe {
        match (convert::cast(from.dtype, to.dtype), from.strides[1], to.strides[1]) {
            (Some(cast), 1, 1) => convert_rows(isa, cast, from, to, size),
            (Some(_), ..) => cast_by_tiles(isa, from, to, size),
            (None, 1, 1) => copy_rows(isa, from, to, size),
            (None, stride, 1) if stride != 0 && rows > 1 && from.strides[0] == 1 => {
                transpose::block(isa, from, to, size)
            }
            (None, ..) => with_bits!(from.dtype, T => copy_strided::<T>(isa, from, to, size)),
        }
    }
}

/// # Safety
/// The grids meet the contract of [`move_block`] and have contiguous rows, and `cast` converts between their element
/// types.
unsafe fn convert_rows(isa: Isa, cast: CastFn, from: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    let is_dense = from.strides[0] == columns as isize && to.strides[0] == columns as isize;
    let (rows, len) = if is_dense { (1, rows * columns) } else { (rows, columns) };
    for row in 0..rows {
        // SAFETY: each row has `len` contiguous elements in both grids. Rows were merged only if neither grid has gaps.
        unsafe { cast(isa, from.at(row, 0).start, to.at(row, 0).start, len) }
    }
}

/// A cast that also rearranges takes two moves: one of the two jobs into a tile, and the other out of it.
///
/// # Safety
/// The arguments meet the contract of [`move_block`].
#[inline(never)]
unsafe fn cast_by_tiles(isa: Isa, from: Grid, to: Grid, size: [usize; 2]) {
    let mut tile = StackTile::UNSET;
    each_tile(from, to, size, &mut |from, to, [rows, columns]| {
        let between = match from.strides {
            [_, 1] => Grid::dense(tile.start(), to.dtype, columns),
            [1, _] if rows > 1 && to.dtype.size() == 4 => Grid::dense(tile.start(), to.dtype, rows).transposed(),
            _ => Grid::dense(tile.start(), from.dtype, columns),
        };
        // SAFETY: `each_tile` gives a piece of both grids with at most `TILE_ELEMENTS`, and the tile has one of their
        // dtypes.
        unsafe {
            move_block(isa, from, between, [rows, columns]);
            move_block(isa, between, to, [rows, columns]);
        }
    });
}

/// # Safety
/// The grids meet the contract of [`move_block`], and have one dtype and contiguous rows.
unsafe fn copy_rows(isa: Isa, from: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    let size = from.dtype.size();
    let [from_stride, to_stride] = [from, to].map(|grid| grid.strides[0] * size as isize);
    isa.vectorize(
        #[inline(always)]
        move || {
            let (mut source, mut target) = (from.start, to.start);
            for _ in 0..rows {
                // SAFETY: `source` and `target` are at the same row of their grids, which has `columns` contiguous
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
/// The grids meet the contract of [`move_block`], and `T` has the size of their one dtype.
unsafe fn copy_strided<T: Copy>(isa: Isa, from: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    // SAFETY: each arm visits each of the `rows` by `columns` elements once, with the grids' own strides.
    unsafe {
        match (from.strides[1], to.strides[1]) {
            (stride @ (-1 | 0 | 2), 1) if columns >= 16 => isa.vectorize(
                #[inline(always)]
                move || {
                    for row in 0..rows {
                        let (source, target) = (from.row::<T>(row), to.row::<T>(row));
                        match stride {
                            0 => std::slice::from_raw_parts_mut(target.cast(), columns).fill(MaybeUninit::new(*source)),
                            2 => copy_line(source, 2, target, 1, columns),
                            _ => copy_line(source, -1, target, 1, columns),
                        }
                    }
                },
            ),
            // A column at a time, in bands that stay in cache.
            _ if rows > 1 && (columns < 8 || from.strides[0].unsigned_abs() < from.strides[1].unsigned_abs()) => {
                for band in parts(if columns < 8 { 256 } else { 8 }, rows) {
                    for column in 0..columns {
                        let (source, target) = (from.at(band.start, column), to.at(band.start, column));
                        copy_line::<T>(source.row(0), from.strides[0], target.row(0), to.strides[0], band.len());
                    }
                }
            }
            (from_stride, to_stride) => {
                (0..rows).for_each(|row| copy_line::<T>(from.row(row), from_stride, to.row(row), to_stride, columns))
            }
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
