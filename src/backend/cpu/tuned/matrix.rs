//! Strided views of matrices in host memory, and a copy that widens a block of one into rows of whole vectors.
//!
//! A view is an address and its strides. It does not hold its sizes, which the kernel that uses it is given separately.

use super::block::move_block;
use super::simd::{Float, MAX_LANES, Vector, with_vector};
use crate::DType;
use crate::backend::cpu::isa::Isa;

/// The size of a cache line.
pub(super) const LINE_BYTES: usize = 64;

/// Evaluates an expression with `$float` as the Rust type of a dtype, which must be F32, F16 or BF16.
macro_rules! with_float {
    ($dtype:expr, $float:ident => $body:expr) => {
        match $dtype {
            crate::DType::F16 => {
                type $float = half::f16;
                $body
            }
            crate::DType::BF16 => {
                type $float = half::bf16;
                $body
            }
            _ => {
                type $float = f32;
                $body
            }
        }
    };
}
pub(super) use with_float;

/// A matrix of any dtype. The strides count elements, and may be negative, or 0 along an axis that is broadcast.
///
/// In the methods that take a type `T`, that type must have the size of the dtype.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub start: *const u8,
    pub dtype: DType,
    pub row_stride: isize,
    pub column_stride: isize,
}

// SAFETY: a `Matrix` is only an address. Every access through it is unsafe, and its caller rules out data races.
unsafe impl Sync for Matrix {}

impl Matrix {
    /// A matrix whose columns are adjacent in memory.
    #[inline(always)]
    pub fn row_major<T>(start: *const T, dtype: DType, row_stride: usize) -> Self {
        Self { start: start.cast(), dtype, row_stride: row_stride as isize, column_stride: 1 }
    }

    #[inline(always)]
    pub fn offset(self, elements: isize) -> Self {
        let start = self.start.wrapping_offset(elements.wrapping_mul(self.dtype.size() as isize));
        Self { start, ..self }
    }

    #[inline(always)]
    fn index(self, row: usize, column: usize) -> isize {
        (row as isize).wrapping_mul(self.row_stride).wrapping_add((column as isize).wrapping_mul(self.column_stride))
    }

    /// The submatrix whose first element is this one.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        self.offset(self.index(row, column))
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    /// The address of an element.
    #[inline(always)]
    pub fn element<T>(self, row: usize, column: usize) -> *const T {
        self.start.cast::<T>().wrapping_offset(self.index(row, column))
    }

    /// The address of a row's first element.
    #[inline(always)]
    pub fn row<T>(self, row: usize) -> *const T {
        self.element(row, 0)
    }

    /// The address of a row's first element, for a matrix in writable memory.
    #[inline(always)]
    pub fn row_mut<T>(self, row: usize) -> *mut T {
        self.row::<T>(row).cast_mut()
    }

    /// Whether F32 kernels can read the rows in place.
    #[inline(always)]
    pub fn has_f32_rows(self) -> bool {
        self.dtype == DType::F32 && self.column_stride == 1
    }

    /// The same elements as a [`Target`]. The matrix must have F32 rows.
    #[inline(always)]
    pub fn target(self) -> Target {
        Target::new(self.start.cast_mut().cast(), self.row_stride as usize)
    }

    /// Loads `count` elements of a row, at most a vector of them, widened to F32 and followed by zeros.
    ///
    /// # Safety
    /// `T` is the dtype's Rust type, and those elements are readable.
    #[inline(always)]
    pub unsafe fn load<V: Vector, T: Float>(self, row: usize, column: usize, count: usize) -> V {
        // SAFETY: each arm reads only the `count` elements that the caller vouches for.
        unsafe {
            match self.column_stride {
                1 => T::load_first(self.row::<T>(row).wrapping_add(column), count),
                0 => V::splat((*self.row::<T>(row)).widen()).first_or(count, 0.0),
                _ => V::load(self.at(row, 0).gather(column, count).as_ptr()),
            }
        }
    }

    /// Reads up to [`MAX_LANES`] elements of the first row one at a time, widened to F32 and followed by zeros.
    ///
    /// # Safety
    /// The dtype is F32, F16 or BF16, and the `count` elements from `column` on are readable.
    #[cold]
    #[inline(never)]
    pub unsafe fn gather(self, column: usize, count: usize) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        with_float!(self.dtype, T => for (index, lane) in lanes[..count].iter_mut().enumerate() {
            // SAFETY: `index` is below `count`, and `T` is the dtype's Rust type.
            *lane = unsafe { *self.element::<T>(0, column + index) }.widen();
        });
        lanes
    }

    /// Copies a block of `[rows, columns]` to `to`, which has the same dtype, or is F32 if this one is a half type.
    /// Unlike [`copy_block`], it writes no padding.
    ///
    /// # Safety
    /// Both matrices have the block, they do not overlap, and no other thread uses the block of `to`.
    pub unsafe fn copy_to(self, isa: Isa, to: Matrix, size: [usize; 2]) {
        // SAFETY: the caller vouches for both blocks, and `move_block` takes equal dtypes and widens halves.
        unsafe { move_block(isa, self, to, size) }
    }
}

/// A writable F32 matrix whose columns are adjacent in memory.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub start: *mut f32,
    pub row_stride: usize,
}

// SAFETY: a `Target` is only an address. Every write through it is unsafe, and threads write disjoint blocks.
unsafe impl Sync for Target {}

impl Target {
    #[inline(always)]
    pub fn new(start: *mut f32, row_stride: usize) -> Self {
        Self { start, row_stride }
    }

    /// The submatrix whose first element is this one.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row.wrapping_mul(self.row_stride).wrapping_add(column);
        Self::new(self.start.wrapping_add(offset), self.row_stride)
    }

    /// The same elements as a [`Matrix`].
    #[inline(always)]
    pub fn matrix(self) -> Matrix {
        Matrix::row_major(self.start, DType::F32, self.row_stride)
    }
}

/// Copies a block of F32, F16 or BF16 as F32, and pads each row with zeros to a whole number of vectors.
///
/// # Safety
/// `from` has the block, `to` has room for the padded rows, and no other thread uses those.
pub(super) unsafe fn copy_block(isa: Isa, from: Matrix, [rows, columns]: [usize; 2], to: Target) {
    // SAFETY: the caller vouches for both blocks, `T` is the source's type, and squares are used only on a source
    // whose columns are contiguous.
    unsafe {
        with_float!(from.dtype, T => with_vector!(isa, V => {
            if from.row_stride == 1 && from.column_stride != 1 && rows > 1 {
                copy_squares::<V, T>(from.transposed(), rows, columns, to)
            } else {
                copy_rows::<V, T>(from, rows, columns, to)
            }
        }))
    }
}

/// # Safety
/// The conditions of [`copy_block`] hold, and `T` is the source's type.
#[inline(always)]
unsafe fn copy_rows<V: Vector, T: Float>(from: Matrix, rows: usize, columns: usize, to: Target) {
    let whole = if from.column_stride == 1 { columns - columns % V::LANES } else { 0 };
    for row in 0..rows {
        let (source, target) = (from.row::<T>(row), to.at(row, 0).start);
        let mut column = 0;
        // SAFETY: the loads stop at the row's last element, and the stores at the end of its padding.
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

/// Copies a source whose columns are contiguous, by transposing squares of one vector a side. `lines` is the
/// source transposed, and `rows` and `columns` are the target's.
///
/// # Safety
/// The conditions of [`copy_block`] hold, `T` is the source's type, and the rows of `lines` are contiguous.
#[inline(always)]
unsafe fn copy_squares<V: Vector, T: Float>(lines: Matrix, rows: usize, columns: usize, to: Target) {
    for column in (0..columns).step_by(V::LANES) {
        let width = V::LANES.min(columns - column);
        for row in (0..rows).step_by(V::LANES) {
            let height = V::LANES.min(rows - row);
            let source = Matrix { start: lines.element::<T>(column, row).cast(), ..lines };
            // SAFETY: `height` and `width` keep the square within the block, whose target rows are padded.
            unsafe {
                // With constant sizes the square stays in registers.
                if width == V::LANES && height == V::LANES {
                    copy_square::<V, T>(source, V::LANES, V::LANES, to.at(row, column));
                } else {
                    copy_square::<V, T>(source, height, width, to.at(row, column));
                }
            }
        }
    }
}

/// # Safety
/// `lines` has `width` contiguous rows of `height` elements of type `T`, and `to` has `height` rows of one vector.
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
