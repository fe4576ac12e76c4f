//! Strided matrices behind raw pointers, and copying a block of one into rows of whole vectors.

use super::simd::{Float, MAX_LANES, Vector, with_vector};
use crate::backend::cpu::isa::Isa;

pub(super) const LINE_BYTES: usize = 64;

/// How a matrix stores its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    F32,
    F16,
    BF16,
}

impl Format {
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// Evaluates an expression with `$float` as the Rust type of a [`Format`].
macro_rules! with_float {
    ($format:expr, $float:ident => $body:expr) => {
        match $format {
            Format::F32 => {
                type $float = f32;
                $body
            }
            Format::F16 => {
                type $float = half::f16;
                $body
            }
            Format::BF16 => {
                type $float = half::bf16;
                $body
            }
        }
    };
}
pub(super) use with_float;

/// A matrix to read, whose sizes its user knows. The steps count elements.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub start: *const u8,
    pub format: Format,
    pub row_step: isize,
    pub column_step: isize,
}

// SAFETY: it is only an address; whoever reads through it vouches that nothing writes there meanwhile.
unsafe impl Sync for Matrix {}

impl Matrix {
    #[inline(always)]
    pub fn offset(self, elements: isize) -> Self {
        let start = self.start.wrapping_offset(elements * self.format.size() as isize);
        Self { start, ..self }
    }

    /// The part from this element on.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        self.offset(row as isize * self.row_step + column as isize * self.column_step)
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { row_step: self.column_step, column_step: self.row_step, ..self }
    }

    /// The first element of a row, where `T` is the format's type.
    #[inline(always)]
    pub fn row<T>(self, row: usize) -> *const T {
        self.start.cast::<T>().wrapping_offset((row as isize).wrapping_mul(self.row_step))
    }

    /// Whether kernels can read its rows in place.
    pub fn has_f32_rows(self) -> bool {
        self.format == Format::F32 && self.column_step == 1
    }

    /// Up to a vector of a row, with zeros after them.
    ///
    /// # Safety
    /// `T` is the format's type, and the elements exist.
    #[inline(always)]
    pub unsafe fn load<V: Vector, T: Float>(self, row: usize, column: usize, count: usize) -> V {
        // SAFETY: each arm reads only those elements.
        unsafe {
            match self.column_step {
                1 => T::load_first(self.row::<T>(row).wrapping_add(column), count),
                0 => V::splat((*self.row::<T>(row)).widen()).first_or(count, 0.0),
                _ => V::load(self.at(row, 0).gather(column, count).as_ptr()),
            }
        }
    }

    /// Up to [`MAX_LANES`] elements of the first row, one at a time, with zeros after them.
    ///
    /// # Safety
    /// The elements exist.
    #[cold]
    #[inline(never)]
    pub unsafe fn gather(self, column: usize, count: usize) -> [f32; MAX_LANES] {
        let (mut lanes, line) = ([0.0; MAX_LANES], self.at(0, column).transposed());
        with_float!(self.format, T => for (index, lane) in lanes[..count].iter_mut().enumerate() {
            // SAFETY: the caller has the element, and `T` is the format's type.
            *lane = unsafe { *line.row::<T>(index) }.widen();
        });
        lanes
    }
}

/// A matrix of `f32` to write, with adjacent columns.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub start: *mut f32,
    pub row_step: usize,
}

// SAFETY: it is only an address; the threads that write through it vouch that their parts are disjoint.
unsafe impl Sync for Target {}

impl Target {
    #[inline(always)]
    pub fn new(start: *mut f32, row_step: usize) -> Self {
        Self { start, row_step }
    }

    /// The part from this element on.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row.wrapping_mul(self.row_step).wrapping_add(column);
        Self::new(self.start.wrapping_add(offset), self.row_step)
    }

    /// The same elements, to read.
    #[inline(always)]
    pub fn matrix(self) -> Matrix {
        Matrix { start: self.start.cast(), format: Format::F32, row_step: self.row_step as isize, column_step: 1 }
    }
}

/// Copies a block, widened, and fills each row up to a whole vector with zeros.
///
/// # Safety
/// `from` has the block, and `to` has room for it and the padding.
pub(super) unsafe fn copy_block(isa: Isa, from: Matrix, [rows, columns]: [usize; 2], to: Target) {
    // SAFETY: the contract is the same, and `T` is the format's type.
    unsafe {
        with_float!(from.format, T => with_vector!(isa, V => {
            if from.row_step == 1 && from.column_step != 1 && rows > 1 {
                copy_squares::<V, T>(from.transposed(), rows, columns, to)
            } else {
                copy_rows::<V, T>(from, rows, columns, to)
            }
        }))
    }
}

#[inline(always)]
unsafe fn copy_rows<V: Vector, T: Float>(from: Matrix, rows: usize, columns: usize, to: Target) {
    let whole = if from.column_step == 1 { columns - columns % V::LANES } else { 0 };
    for row in 0..rows {
        let (source, target) = (from.row::<T>(row), to.at(row, 0).start);
        let mut column = 0;
        // SAFETY: only the block is read, and only its padded rows are written.
        unsafe {
            while column < whole {
                T::load::<V>(source.wrapping_add(column)).store(target.wrapping_add(column));
                column += V::LANES;
            }
            while column < columns {
                let values: V = from.load::<V, T>(row, column, V::LANES.min(columns - column));
                values.store(target.wrapping_add(column));
                column += V::LANES;
            }
        }
    }
}

/// The copy for a source whose columns are contiguous: `lines` has them as its rows.
#[inline(always)]
unsafe fn copy_squares<V: Vector, T: Float>(lines: Matrix, rows: usize, columns: usize, to: Target) {
    for column in (0..columns).step_by(V::LANES) {
        let width = V::LANES.min(columns - column);
        for row in (0..rows).step_by(V::LANES) {
            let height = V::LANES.min(rows - row);
            let (source, target) = (lines.at(column, row), to.at(row, column));
            // SAFETY: only the block is read, and only its padded rows are written.
            unsafe {
                // With constant sizes the square stays in registers.
                if width == V::LANES && height == V::LANES {
                    copy_square::<V, T>(source, V::LANES, V::LANES, target);
                } else {
                    copy_square::<V, T>(source, height, width, target);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn copy_square<V: Vector, T: Float>(lines: Matrix, height: usize, width: usize, to: Target) {
    let mut square = [V::splat(0.0); MAX_LANES];
    for (line, values) in square[..width].iter_mut().enumerate() {
        // SAFETY: each of the `width` lines has `height` elements.
        *values = unsafe { T::load_first(lines.row::<T>(line), height) };
    }
    V::transpose(&mut square);
    for (row, values) in square[..height].iter().enumerate() {
        // SAFETY: each of the `height` rows has room for a vector.
        unsafe { values.store(to.at(row, 0).start) }
    }
}

/// Copies or adds padded rows of sums to the output, which has no padding.
///
/// # Safety
/// Both have the block, and nothing else uses the output's.
pub(super) unsafe fn deliver(isa: Isa, sums: Target, [rows, columns]: [usize; 2], output: Target, accumulate: bool) {
    with_vector!(isa, V => for row in 0..rows {
        for column in (0..columns).step_by(V::LANES) {
            let (to, count) = (output.at(row, column).start, V::LANES.min(columns - column));
            // SAFETY: both have these elements.
            unsafe {
                let mut sum = V::load(sums.at(row, column).start);
                if accumulate {
                    sum = sum + V::load_first(to, count);
                }
                sum.store_first(to, count);
            }
        }
    })
}
