//! Transposes: copies a block whose source has contiguous columns to a target that has contiguous rows.
//!
//! Most blocks go through registers, in squares of one vector a side. Throughout this file, `lines` is the transposed
//! source, whose rows are contiguous.

use super::{StackTile, convert, convert_rows, each_tile};
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix};
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// The columns of the target that are done together. On Zen 4, a 2048² matrix takes 0.7 ms in strips of 32. It takes
/// twice that in strips of 256, which read more source rows than the hardware can prefetch.
const STRIP: usize = 32;
/// The stride, in bytes, from which rows count as [far](is_far) apart.
const FAR_BYTES: usize = 2048;

/// # Safety
/// The matrices meet the contract of [`super::move_block`] and have one dtype. The source's row stride and the target's
/// column stride are 1.
pub(super) unsafe fn block(isa: Isa, from: Matrix, to: Matrix, size: [usize; 2]) {
    // SAFETY: each arm gets the caller's block with a type of the dtype's size, and `squares` gets a narrow type only
    // if both sides have a whole square.
    unsafe {
        match (from.dtype.size(), size[0].min(size[1]) >= MAX_LANES) {
            (4, _) => words(isa, from, to, size),
            (8, _) => with_vector!(isa, V => wide::<V>(from.transposed(), to, size)),
            (1, true) => with_vector!(isa, V => squares::<V, u8>(from.transposed(), to, size)),
            (2, true) => with_vector!(isa, V => squares::<V, u16>(from.transposed(), to, size)),
            _ => narrow(isa, from, to, size),
        }
    }
}

/// Whether the rows of both matrices are too far apart for the CPU's own prefetchers.
#[inline(always)]
fn is_far(lines: Matrix, to: Matrix) -> bool {
    lines.row_stride.unsigned_abs().min(to.row_stride.unsigned_abs()) * to.dtype.size() >= FAR_BYTES
}

/// Prefetches the cache line that lies `bytes` into each of a matrix's first `rows` rows.
#[inline(always)]
fn prefetch_rows<V: Vector>(matrix: Matrix, rows: usize, bytes: usize) {
    let stride = matrix.row_stride * matrix.dtype.size() as isize;
    for row in 0..rows as isize {
        V::prefetch(matrix.start.wrapping_add(bytes).wrapping_offset(row.wrapping_mul(stride)));
    }
}

/// Moves 8-byte elements one at a time, in squares whose rows are cache lines.
///
/// # Safety
/// `to` and the transpose of `lines` meet the contract of [`block`], and their elements have 8 bytes.
#[inline(always)]
unsafe fn wide<V: Vector>(lines: Matrix, to: Matrix, [rows, columns]: [usize; 2]) {
    const SIDE: usize = LINE_BYTES / size_of::<u64>();
    let is_far = is_far(lines, to);
    for strip in parts(STRIP, columns) {
        for band in parts(SIDE, rows) {
            for column in strip.clone().step_by(SIDE) {
                let (source, target) = (lines.at(column, band.start), to.at(band.start, column));
                if is_far {
                    prefetch_rows::<V>(source, SIDE, LINE_BYTES);
                    prefetch_rows::<V>(target, SIDE, STRIP * size_of::<u64>());
                }
                for row in 0..band.len() {
                    for line in 0..SIDE.min(columns - column) {
                        // SAFETY: `row` is within the band and `column + line` is below `columns`, so both matrices
                        // have the element.
                        unsafe { *target.row_mut::<u64>(row).add(line) = *source.row::<u64>(line).add(row) };
                    }
                }
            }
        }
    }
}

/// Transposes a thin block of 1-byte or 2-byte elements by widening them to words, a tile at a time.
///
/// # Safety
/// The arguments meet the contract of [`block`], and the elements have 1 or 2 bytes.
#[inline(never)]
unsafe fn narrow(isa: Isa, from: Matrix, to: Matrix, size: [usize; 2]) {
    let [widen, narrow] = convert::to_words_and_back(from.dtype);
    let (mut before, mut after) = (StackTile::UNSET, StackTile::UNSET);
    each_tile(from, to, size, &mut |from, to, [rows, columns]| {
        let before = Matrix::row_major(before.start(), DType::U32, rows);
        let after = Matrix::row_major(after.start(), DType::U32, columns);
        // SAFETY: `each_tile` gives a piece of both matrices that fits a tile, and each step reads the tile that the
        // step before wrote.
        unsafe {
            convert_rows(isa, widen, from.transposed(), before, [columns, rows]);
            words(isa, before.transposed(), after, [rows, columns]);
            convert_rows(isa, narrow, after, to, [rows, columns]);
        }
    });
}

/// # Safety
/// The arguments meet the contract of [`block`], and the elements have 4 bytes.
unsafe fn words(isa: Isa, from: Matrix, to: Matrix, [rows, columns]: [usize; 2]) {
    let lines = from.transposed();
    // SAFETY: each guard checks that one side is `N` channels with no gaps, as its function requires. `squares` takes
    // any block of `f32`.
    unsafe {
        match (columns, rows) {
            (2, _) if to.row_stride == 2 => interleave::<2>(isa, lines, to.row_mut(0), rows),
            (3, _) if to.row_stride == 3 => interleave::<3>(isa, lines, to.row_mut(0), rows),
            (4, _) if to.row_stride == 4 => interleave::<4>(isa, lines, to.row_mut(0), rows),
            (_, 2) if lines.row_stride == 2 => deinterleave::<2>(isa, lines.row(0), to, columns),
            (_, 3) if lines.row_stride == 3 => deinterleave::<3>(isa, lines.row(0), to, columns),
            (_, 4) if lines.row_stride == 4 => deinterleave::<4>(isa, lines.row(0), to, columns),
            _ => with_vector!(isa, V => squares::<V, f32>(lines, to, [rows, columns])),
        }
    }
}

/// Copies `N` planes to `len` pixels of `N` channels.
///
/// # Safety
/// `planes` has `N` contiguous rows of `len` words, and `pixels` has `N * len` writable words.
unsafe fn interleave<const N: usize>(isa: Isa, planes: Matrix, pixels: *mut u32, len: usize) {
    let planes: [*const u32; N] = std::array::from_fn(|plane| planes.row(plane));
    isa.vectorize(
        #[inline(always)]
        move || {
            for at in 0..len {
                for (channel, plane) in planes.into_iter().enumerate() {
                    // SAFETY: `at` is below `len` and `channel` below `N`, so the plane has the word and `pixels` has
                    // its place.
                    unsafe { *pixels.add(at.wrapping_mul(N)).add(channel) = *plane.add(at) };
                }
            }
        },
    )
}

/// Copies `len` pixels of `N` channels to `N` planes.
///
/// # Safety
/// `pixels` has `N * len` words, and `planes` has `N` contiguous, writable rows of `len` words.
unsafe fn deinterleave<const N: usize>(isa: Isa, pixels: *const u32, planes: Matrix, len: usize) {
    let planes: [*mut u32; N] = std::array::from_fn(|plane| planes.row_mut(plane));
    isa.vectorize(
        #[inline(always)]
        move || {
            for at in 0..len {
                for (channel, plane) in planes.into_iter().enumerate() {
                    // SAFETY: `at` is below `len` and `channel` below `N`, so `pixels` has the word and the plane has
                    // its place.
                    unsafe { *plane.add(at) = *pixels.add(at.wrapping_mul(N)).add(channel) };
                }
            }
        },
    )
}

/// An element whose bits can be carried in a vector's lane.
trait LaneBits: Sized {
    /// # Safety
    /// `from` has `count` readable elements. `count` is at most `V::LANES`, and exactly that unless `Self` is `f32`.
    unsafe fn load<V: Vector>(from: *const Self, count: usize) -> V;
    /// # Safety
    /// `to` has `count` writable elements. `count` is at most `V::LANES`, and exactly that unless `Self` is `f32`.
    unsafe fn store<V: Vector>(lanes: V, to: *mut Self, count: usize);
}

impl LaneBits for f32 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const f32, count: usize) -> V {
        // SAFETY: the caller guarantees `count` readable elements, and at most a vector of them.
        unsafe { V::load_first(from, count) }
    }

    #[inline(always)]
    unsafe fn store<V: Vector>(lanes: V, to: *mut f32, count: usize) {
        // SAFETY: the caller guarantees `count` writable elements, and at most a vector of them.
        unsafe { lanes.store_first(to, count) }
    }
}

macro_rules! narrow_bits {
    ($($type:ty),*) => {$(
        impl LaneBits for $type {
            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self, _: usize) -> V {
                let mut words = [0_u32; MAX_LANES];
                // SAFETY: for a narrow type the caller guarantees `V::LANES` readable elements, and `words` has as
                // many.
                unsafe {
                    for (lane, word) in words[..V::LANES].iter_mut().enumerate() {
                        *word = u32::from(*from.add(lane));
                    }
                    V::load(words.as_ptr().cast())
                }
            }

            #[inline(always)]
            unsafe fn store<V: Vector>(lanes: V, to: *mut Self, _: usize) {
                let mut words = [0_u32; MAX_LANES];
                // SAFETY: for a narrow type the caller guarantees `V::LANES` writable elements, and `words` has as
                // many.
                unsafe {
                    lanes.store(words.as_mut_ptr().cast());
                    for (lane, &word) in words[..V::LANES].iter().enumerate() {
                        *to.add(lane) = word as Self;
                    }
                }
            }
        }
    )*};
}
narrow_bits!(u8, u16);

/// Transposes a block square by square.
///
/// # Safety
/// `to` and the transpose of `lines` meet the contract of [`block`], and `T` has the size of their dtype. Unless `T` is
/// `f32`, the block is at least `V::LANES` on each side.
#[inline(always)]
unsafe fn squares<V: Vector, T: LaneBits>(lines: Matrix, to: Matrix, [rows, columns]: [usize; 2]) {
    let is_far = is_far(lines, to);
    let (height, width) = (rows.min(V::LANES), columns.min(V::LANES));
    let strip_len = STRIP.max(LINE_BYTES / size_of::<T>());
    for strip in parts(strip_len, columns) {
        for row in (0..rows).step_by(V::LANES) {
            for column in strip.clone().step_by(V::LANES) {
                // The last square overlaps the one before it, and so is whole.
                let (row, column) = (row.min(rows - height), column.min(columns - width));
                let source = Matrix { start: lines.row::<T>(column).wrapping_add(row).cast(), ..lines };
                let target = Matrix { start: to.row::<T>(row).wrapping_add(column).cast(), ..to };
                if is_far {
                    prefetch_rows::<V>(source, V::LANES, LINE_BYTES);
                    prefetch_rows::<V>(target, V::LANES, strip_len * size_of::<T>());
                }
                // SAFETY: `row` and `column` were clamped so that `height` by `width` elements from them lie within the
                // block. For a narrow type, both are `V::LANES`.
                unsafe {
                    if size_of::<T>() < 4 || height == V::LANES && width == V::LANES {
                        square::<V, T>(source, target, V::LANES, V::LANES);
                    } else {
                        square::<V, T>(source, target, height, width);
                    }
                }
            }
        }
    }
}

/// Transposes one square. Its loops have constant lengths, so that the square stays in registers.
///
/// # Safety
/// `lines` has `width` rows of `height` elements, and `to` has `height` writable rows of `width`. Both are at most
/// `V::LANES`, and exactly that unless `T` is `f32`.
#[inline(always)]
unsafe fn square<V: Vector, T: LaneBits>(lines: Matrix, to: Matrix, height: usize, width: usize) {
    let mut square = [V::splat(0.0); MAX_LANES];
    for (line, values) in square[..V::LANES].iter_mut().enumerate() {
        if line < width {
            // SAFETY: each of the `width` lines has `height` elements.
            *values = unsafe { T::load(lines.row(line), height) };
        }
    }
    V::transpose(&mut square);
    for (row, &values) in square[..V::LANES].iter().enumerate() {
        if row < height {
            // SAFETY: each of the `height` rows has room for `width` elements.
            unsafe { T::store(values, to.row_mut(row), width) };
        }
    }
}
