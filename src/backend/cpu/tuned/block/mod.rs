//! Moving a block of elements from one strided grid to another, with a cast on the way if their dtypes differ.
//!
//! It is the kernel of copies. Other kernels handle only adjacent F32 elements, and stage the rest through it.

mod convert;
mod transpose;

use std::mem::MaybeUninit;

use super::engine::parts;
use crate::DType;
use crate::backend::cpu::isa::Isa;
use convert::Line;

/// The elements of a tile on the stack. Two or three tiles and their source fit in L1.
const TILE_ELEMENTS: usize = 1024;

/// A matrix of any dtype, whose sizes its user knows.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub start: *mut u8,
    pub dtype: DType,
    /// From row to row and from column to column, in elements.
    pub steps: [isize; 2],
}

// SAFETY: it is only an address; whoever uses it vouches that there is no race.
unsafe impl Sync for Grid {}

impl Grid {
    /// Rows of `columns` elements, one after another.
    pub fn dense<T>(start: *mut T, dtype: DType, columns: usize) -> Self {
        Self { start: start.cast(), dtype, steps: [columns as isize, 1] }
    }

    /// The part from this element on.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row as isize * self.steps[0] + column as isize * self.steps[1];
        Self { start: self.start.wrapping_offset(offset * self.dtype.size() as isize), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { steps: [self.steps[1], self.steps[0]], ..self }
    }

    /// The first element of a row, where `T` has the size of the dtype.
    #[inline(always)]
    pub fn row<T>(self, row: usize) -> *mut T {
        self.start.cast::<T>().wrapping_offset((row as isize).wrapping_mul(self.steps[0]))
    }

    /// Whether a kernel for `dtype` can use its rows in place.
    pub fn has_rows_of(self, dtype: DType) -> bool {
        self.dtype == dtype && self.steps[1] == 1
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

#[repr(align(64))]
struct Tile(MaybeUninit<[u64; TILE_ELEMENTS]>);

impl Tile {
    #[inline(always)]
    fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    fn grid(&mut self, dtype: DType, columns: usize) -> Grid {
        Grid::dense(self.0.as_mut_ptr(), dtype, columns)
    }
}

/// Calls `work` on each part of a block that fits a [`Tile`], with its size.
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
/// Both grids have the block, they do not overlap, and nothing else uses the target's. [`can_move`] accepts the dtypes.
pub(super) unsafe fn move_block(isa: Isa, mut from: Grid, mut to: Grid, [mut rows, mut columns]: [usize; 2]) {
    if columns == 1 || rows > 1 && to.steps[0].unsigned_abs() < to.steps[1].unsigned_abs() {
        (from, to, rows, columns) = (from.transposed(), to.transposed(), columns, rows);
    }
    if [from, to].iter().all(|grid| grid.steps[0] == grid.steps[1] * columns as isize) {
        (rows, columns) = (1, rows * columns);
    }
    let size = [rows, columns];
    // SAFETY: the contract is the same.
    unsafe {
        match (convert::cast(from.dtype, to.dtype), from.steps[1], to.steps[1]) {
            (Some(line), 1, 1) => convert_rows(isa, line, from, to, size),
            (Some(_), ..) => cast_by_tiles(isa, from, to, size),
            (None, 1, 1) => copy_rows(isa, from, to, size),
            (None, step, 1) if step != 0 && rows > 1 && from.steps[0] == 1 => transpose::block(isa, from, to, size),
            (None, ..) => with_bits!(from.dtype, T => copy_strided::<T>(isa, from, to, size)),
        }
    }
}

/// Both grids have adjacent columns.
unsafe fn convert_rows(isa: Isa, line: Line, from: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    let is_dense = from.steps[0] == columns as isize && to.steps[0] == columns as isize;
    let (rows, len) = if is_dense { (1, rows * columns) } else { (rows, columns) };
    for row in 0..rows {
        // SAFETY: both have the row.
        unsafe { line(isa, from.at(row, 0).start, to.at(row, 0).start, len) }
    }
}

/// A cast that also rearranges does one of the two into a tile, and the other from there.
#[inline(never)]
unsafe fn cast_by_tiles(isa: Isa, from: Grid, to: Grid, size: [usize; 2]) {
    let mut tile = Tile::new();
    each_tile(from, to, size, &mut |from, to, [rows, columns]| {
        let between = match from.steps {
            [_, 1] => tile.grid(to.dtype, columns),
            [1, _] if rows > 1 && to.dtype.size() == 4 => tile.grid(to.dtype, rows).transposed(),
            _ => tile.grid(from.dtype, columns),
        };
        // SAFETY: the tile has room for the part.
        unsafe {
            move_block(isa, from, between, [rows, columns]);
            move_block(isa, between, to, [rows, columns]);
        }
    });
}

unsafe fn copy_rows(isa: Isa, from: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    let size = from.dtype.size();
    let [from_step, to_step] = [from, to].map(|grid| grid.steps[0] * size as isize);
    isa.vectorize(
        #[inline(always)]
        move || {
            let (mut source, mut target) = (from.start, to.start);
            for _ in 0..rows {
                // SAFETY: both have the row.
                unsafe { copy_bytes(source, target, columns * size) };
                (source, target) = (source.wrapping_offset(from_step), target.wrapping_offset(to_step));
            }
        },
    )
}

/// `memcpy` of at least a byte, with no call for a short run. Pieces overlap, so that no tail is left.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(super) unsafe fn copy_bytes(from: *const u8, to: *mut u8, len: usize) {
    macro_rules! pieces {
        ($size:literal at $($at:expr),*) => {{
            $(to.add($at).copy_from_nonoverlapping(from.add($at), $size);)*
        }};
    }
    // SAFETY: each piece lies within the run.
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

/// Steps that the compiler knows give vector loops.
unsafe fn copy_strided<T: Copy>(isa: Isa, from: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    // SAFETY: every loop stays within the block.
    unsafe {
        match (from.steps[1], to.steps[1]) {
            (step @ (-1 | 0 | 2), 1) if columns >= 16 => isa.vectorize(
                #[inline(always)]
                move || {
                    for row in 0..rows {
                        let (source, target) = (from.row::<T>(row), to.row::<T>(row));
                        match step {
                            0 => std::slice::from_raw_parts_mut(target.cast(), columns).fill(MaybeUninit::new(*source)),
                            2 => copy_line(source, 2, target, 1, columns),
                            _ => copy_line(source, -1, target, 1, columns),
                        }
                    }
                },
            ),
            // A column at a time, in bands that stay in cache.
            _ if rows > 1 && (columns < 8 || from.steps[0].unsigned_abs() < from.steps[1].unsigned_abs()) => {
                for band in parts(if columns < 8 { 256 } else { 8 }, rows) {
                    for column in 0..columns {
                        let (source, target) = (from.at(band.start, column), to.at(band.start, column));
                        copy_line::<T>(source.row(0), from.steps[0], target.row(0), to.steps[0], band.len());
                    }
                }
            }
            (from_step, to_step) => {
                (0..rows).for_each(|row| copy_line::<T>(from.row(row), from_step, to.row(row), to_step, columns))
            }
        }
    }
}

#[inline(always)]
unsafe fn copy_line<T: Copy>(from: *const T, from_step: isize, to: *mut T, to_step: isize, len: usize) {
    for at in 0..len as isize {
        // SAFETY: the caller has both lines.
        unsafe { *to.offset(at.wrapping_mul(to_step)) = *from.offset(at.wrapping_mul(from_step)) };
    }
}
