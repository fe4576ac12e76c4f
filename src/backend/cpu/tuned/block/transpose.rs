//! Copying a block whose source has adjacent rows to a target that has adjacent columns.

use super::{Grid, Tile, convert, convert_rows, each_tile};
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// The columns of the target that are done together. On Zen 4, a 2048² matrix takes 0.7 ms in strips of 32, and twice
/// that in strips of 256, whose source rows are too many streams to fetch ahead.
const STRIP: usize = 32;
/// The distance from which rows count as [far](is_far).
const FAR_BYTES: usize = 2048;
/// The bytes of a cache line.
const LINE: usize = 64;

/// # Safety
/// As for [`super::move_block`]. The elements have one dtype.
pub(super) unsafe fn block(isa: Isa, from: Grid, to: Grid, size: [usize; 2]) {
    // SAFETY: the contract is the same.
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

/// Whether both the source's `lines` and the target's rows are beyond the CPU's own prefetchers.
#[inline(always)]
fn is_far(lines: Grid, to: Grid) -> bool {
    lines.steps[0].unsigned_abs().min(to.steps[0].unsigned_abs()) * to.dtype.size() >= FAR_BYTES
}

/// Asks for what lies `bytes` along each of a grid's first rows.
#[inline(always)]
fn fetch_rows<V: Vector>(grid: Grid, rows: usize, bytes: usize) {
    let step = grid.steps[0] * grid.dtype.size() as isize;
    for row in 0..rows as isize {
        V::prefetch(grid.start.wrapping_add(bytes).wrapping_offset(row.wrapping_mul(step)));
    }
}

/// Elements of 8 bytes go one by one, in squares whose rows are cache lines.
#[inline(always)]
unsafe fn wide<V: Vector>(lines: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    const SIDE: usize = LINE / size_of::<u64>();
    let is_far = is_far(lines, to);
    for strip in parts(STRIP, columns) {
        for band in parts(SIDE, rows) {
            for column in strip.clone().step_by(SIDE) {
                let (source, target) = (lines.at(column, band.start), to.at(band.start, column));
                if is_far {
                    fetch_rows::<V>(source, SIDE, LINE);
                    fetch_rows::<V>(target, SIDE, STRIP * size_of::<u64>());
                }
                for row in 0..band.len() {
                    for line in 0..SIDE.min(columns - column) {
                        // SAFETY: the element lies within the block.
                        unsafe { *target.row::<u64>(row).add(line) = *source.row::<u64>(line).add(row) };
                    }
                }
            }
        }
    }
}

/// A thin block of elements of 1 or 2 bytes is transposed as words.
#[inline(never)]
unsafe fn narrow(isa: Isa, from: Grid, to: Grid, size: [usize; 2]) {
    let [widen, narrow] = convert::to_words_and_back(from.dtype);
    let (mut before, mut after) = (Tile::new(), Tile::new());
    each_tile(from, to, size, &mut |from, to, [rows, columns]| {
        let (before, after) = (before.grid(DType::U32, rows), after.grid(DType::U32, columns));
        // SAFETY: the tiles have room for the part.
        unsafe {
            convert_rows(isa, widen, from.transposed(), before, [columns, rows]);
            words(isa, before.transposed(), after, [rows, columns]);
            convert_rows(isa, narrow, after, to, [rows, columns]);
        }
    });
}

unsafe fn words(isa: Isa, from: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    let lines = from.transposed();
    // SAFETY: each arm stays within the block.
    unsafe {
        match (columns, rows) {
            (2, _) if to.steps[0] == 2 => interleave::<2>(isa, lines, to.row(0), rows),
            (3, _) if to.steps[0] == 3 => interleave::<3>(isa, lines, to.row(0), rows),
            (4, _) if to.steps[0] == 4 => interleave::<4>(isa, lines, to.row(0), rows),
            (_, 2) if lines.steps[0] == 2 => deinterleave::<2>(isa, lines.row(0), to, columns),
            (_, 3) if lines.steps[0] == 3 => deinterleave::<3>(isa, lines.row(0), to, columns),
            (_, 4) if lines.steps[0] == 4 => deinterleave::<4>(isa, lines.row(0), to, columns),
            _ => with_vector!(isa, V => squares::<V, f32>(lines, to, [rows, columns])),
        }
    }
}

/// From `N` planes to `len` pixels of `N` channels.
unsafe fn interleave<const N: usize>(isa: Isa, planes: Grid, pixels: *mut u32, len: usize) {
    let planes: [*mut u32; N] = std::array::from_fn(|plane| planes.row(plane));
    isa.vectorize(
        #[inline(always)]
        move || {
            for at in 0..len {
                for (channel, plane) in planes.into_iter().enumerate() {
                    // SAFETY: the caller has the planes and the pixels.
                    unsafe { *pixels.add(at.wrapping_mul(N)).add(channel) = *plane.add(at) };
                }
            }
        },
    )
}

/// From `len` pixels of `N` channels to `N` planes.
unsafe fn deinterleave<const N: usize>(isa: Isa, pixels: *const u32, planes: Grid, len: usize) {
    let planes: [*mut u32; N] = std::array::from_fn(|plane| planes.row(plane));
    isa.vectorize(
        #[inline(always)]
        move || {
            for at in 0..len {
                for (channel, plane) in planes.into_iter().enumerate() {
                    // SAFETY: the caller has the planes and the pixels.
                    unsafe { *plane.add(at) = *pixels.add(at.wrapping_mul(N)).add(channel) };
                }
            }
        },
    )
}

/// An element whose bits go through a lane. Only `f32` takes less than a whole vector.
trait Bits: Sized {
    unsafe fn load<V: Vector>(from: *const Self, count: usize) -> V;
    unsafe fn store<V: Vector>(lanes: V, to: *mut Self, count: usize);
}

impl Bits for f32 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const f32, count: usize) -> V {
        // SAFETY: the caller has the elements.
        unsafe { V::load_first(from, count) }
    }

    #[inline(always)]
    unsafe fn store<V: Vector>(lanes: V, to: *mut f32, count: usize) {
        // SAFETY: the caller has room for the elements.
        unsafe { lanes.store_first(to, count) }
    }
}

macro_rules! narrow_bits {
    ($($type:ty),*) => {$(
        impl Bits for $type {
            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self, _: usize) -> V {
                let mut words = [0_u32; MAX_LANES];
                // SAFETY: the caller has a vector's worth.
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
                // SAFETY: the caller has room for a vector's worth.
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

/// `lines` has the source's columns as its rows. Unless `T` is `f32`, the block has at least a whole square.
#[inline(always)]
unsafe fn squares<V: Vector, T: Bits>(lines: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    let is_far = is_far(lines, to);
    let (height, width) = (rows.min(V::LANES), columns.min(V::LANES));
    let strip_len = STRIP.max(LINE / size_of::<T>());
    for strip in parts(strip_len, columns) {
        for row in (0..rows).step_by(V::LANES) {
            for column in strip.clone().step_by(V::LANES) {
                // The last square overlaps the one before it, and so is whole.
                let (row, column) = (row.min(rows - height), column.min(columns - width));
                let source = Grid { start: lines.row::<T>(column).wrapping_add(row).cast(), ..lines };
                let target = Grid { start: to.row::<T>(row).wrapping_add(column).cast(), ..to };
                if is_far {
                    fetch_rows::<V>(source, V::LANES, LINE);
                    fetch_rows::<V>(target, V::LANES, strip_len * size_of::<T>());
                }
                // SAFETY: the square lies within the block.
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

/// Its loops have constant lengths, so that the square stays in registers.
#[inline(always)]
unsafe fn square<V: Vector, T: Bits>(lines: Grid, to: Grid, height: usize, width: usize) {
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
            unsafe { T::store(values, to.row(row), width) };
        }
    }
}
