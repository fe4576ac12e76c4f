//! Copying a block whose source has adjacent rows to a target that has adjacent columns.

use super::{Grid, Tile, convert, convert_rows, each_tile};
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::parts;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector, with_vector};

/// The columns of the target that are done together. On Zen 4, a 2048² matrix takes 0.7 ms in strips of 32, and twice
/// that in strips of 256, whose source rows are too many streams to fetch ahead.
const STRIP: usize = 32;
/// Rows this many elements apart are beyond the CPU's own prefetchers.
const FAR: usize = 512;

/// # Safety
/// As for [`super::move_block`]. The elements have one dtype, of at most 4 bytes.
pub(super) unsafe fn block(isa: Isa, from: Grid, to: Grid, size: [usize; 2]) {
    // SAFETY: the contract is the same.
    unsafe { if from.dtype.size() == 4 { words(isa, from, to, size) } else { narrow(isa, from, to, size) } }
}

/// Elements of 1 or 2 bytes are transposed as words.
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
            _ => with_vector!(isa, V => squares::<V>(lines, to, [rows, columns])),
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

/// `lines` has the source's columns as its rows.
#[inline(always)]
unsafe fn squares<V: Vector>(lines: Grid, to: Grid, [rows, columns]: [usize; 2]) {
    let is_far = lines.steps[0].unsigned_abs().min(to.steps[0].unsigned_abs()) >= FAR;
    let (height, width) = (rows.min(V::LANES), columns.min(V::LANES));
    for strip in parts(STRIP, columns) {
        for row in (0..rows).step_by(V::LANES) {
            for column in strip.clone().step_by(V::LANES) {
                // The last square overlaps the one before it, and so is whole.
                let (row, column) = (row.min(rows - height), column.min(columns - width));
                let source = Grid { start: lines.row::<f32>(column).wrapping_add(row).cast(), ..lines };
                let target = Grid { start: to.row::<f32>(row).wrapping_add(column).cast(), ..to };
                if is_far {
                    for line in 0..V::LANES {
                        V::prefetch(source.row::<f32>(line).wrapping_add(MAX_LANES).cast());
                        V::prefetch(target.row::<f32>(line).wrapping_add(STRIP).cast());
                    }
                }
                // SAFETY: the square lies within the block.
                unsafe {
                    if height == V::LANES && width == V::LANES {
                        square::<V>(source, target, V::LANES, V::LANES);
                    } else {
                        square::<V>(source, target, height, width);
                    }
                }
            }
        }
    }
}

/// Its loops have constant lengths, so that the square stays in registers.
#[inline(always)]
unsafe fn square<V: Vector>(lines: Grid, to: Grid, height: usize, width: usize) {
    let mut square = [V::splat(0.0); MAX_LANES];
    for (line, values) in square[..V::LANES].iter_mut().enumerate() {
        if line < width {
            // SAFETY: each of the `width` lines has `height` elements.
            *values = unsafe { V::load_first(lines.row(line), height) };
        }
    }
    V::transpose(&mut square);
    for (row, values) in square[..V::LANES].iter().enumerate() {
        if row < height {
            // SAFETY: each of the `height` rows has room for `width` elements.
            unsafe { values.store_first(to.row(row), width) };
        }
    }
}
