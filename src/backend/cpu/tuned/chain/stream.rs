//! A view's elements in the order in which a chain visits them, and their conversion to and from arrays of `f32`.

use arrayvec::ArrayVec;
use half::{bf16, f16};

use crate::DType;
use crate::backend::cpu::interp::to_half;
use crate::backend::cpu::tuned::block::truncate;
use crate::backend::cpu::tuned::simd::{Float, Vector, each_vector};
use crate::layout::{Layout, MAX_RANK};

/// A view whose axes are in the output's memory order, and merged where they can be. A *position* counts its elements
/// in that order.
pub(in crate::backend::cpu::tuned) struct Stream {
    first: *mut u8,
    pub(super) dtype: DType,
    /// The size of the innermost axis, and below it that axis's stride in elements.
    pub(super) row: usize,
    pub(super) stride: isize,
    /// The size and the stride of each other axis, from the inside out. A tensor's sizes and strides fit 32 bits.
    outer: ArrayVec<(u32, i32), { MAX_RANK - 1 }>,
}

// SAFETY: only `read` and `write` dereference the pointer, and their callers rule out data races.
unsafe impl Sync for Stream {}

impl Stream {
    /// `order` lists the axes from the outermost.
    #[inline]
    pub fn new(buffer: *mut u8, dtype: DType, layout: &Layout, order: &[usize]) -> Self {
        let first = buffer.wrapping_add(layout.offset * dtype.size());
        let mut stream = Self { first, dtype, row: 1, stride: 1, outer: ArrayVec::new() };
        for (size, axis_stride) in order.iter().rev().map(|&axis| (layout.shape[axis], layout.strides[axis])) {
            match stream.outer.last_mut() {
                _ if size == 1 => {}
                None if stream.row == 1 => (stream.row, stream.stride) = (size, axis_stride),
                None if axis_stride == stream.stride * stream.row as isize => stream.row *= size,
                Some(inner) if axis_stride == inner.1 as isize * inner.0 as isize => inner.0 *= size as u32,
                _ => stream.outer.push((size as u32, axis_stride as i32)),
            }
        }
        stream
    }

    pub(super) fn is_one_row(&self) -> bool {
        self.outer.is_empty()
    }

    pub(super) fn starts_with(&self, other: &Self) -> bool {
        self.first == other.first
    }

    /// Whether any axis is broadcast.
    pub(super) fn repeats(&self) -> bool {
        self.stride == 0 || self.outer.iter().any(|&(_, axis_stride)| axis_stride == 0)
    }

    /// The number of positions after which the elements repeat, if the outermost axis is broadcast.
    pub(super) fn period(&self) -> Option<usize> {
        let (&(_, axis_stride), within) = self.outer.split_last()?;
        (axis_stride == 0).then(|| within.iter().fold(self.row, |len, &(size, _)| len * size as usize))
    }

    /// The address of the element at a position, and the number of elements from there to the end of its row.
    #[inline(always)]
    pub(super) fn locate(&self, position: usize) -> (*mut u8, usize) {
        let (mut rest, column) = if self.is_one_row() { (0, position) } else { split(position, self.row) };
        let mut element = column as isize * self.stride;
        for &(size, axis_stride) in &self.outer {
            let (above, index) = split(rest, size as usize);
            (rest, element) = (above, element + index as isize * axis_stride as isize);
        }
        (self.first.wrapping_offset(element * self.dtype.size() as isize), self.row - column)
    }

    /// Calls `visit` for each row, or piece of a row, among the `len` positions from `start`. Its arguments are the
    /// piece's first element, the number of positions visited before it, and its length.
    #[inline(always)]
    fn each_row<T>(&self, start: usize, len: usize, mut visit: impl FnMut(*mut T, usize, usize)) {
        let (rows, row_stride) =
            self.outer.first().map_or((1, 0), |&(size, axis_stride)| (size as usize, axis_stride as isize));
        let mut done = 0;
        while done < len {
            let (first, left) = self.locate(start + done);
            let (mut first, mut count) = (first.cast::<T>(), left);
            // The remaining rows of the next axis are reached by adding its stride, which avoids the divisions of
            // `locate`.
            let whole_rows = if left == self.row { rows - split(split(start + done, left).0, rows).1 } else { 1 };
            for _ in 0..whole_rows {
                count = count.min(len - done);
                visit(first, done, count);
                (first, done) = (first.wrapping_offset(row_stride), done + count);
                if done == len {
                    break;
                }
            }
        }
    }

    /// Converts the `len` elements from position `start` to `f32`.
    ///
    /// # Safety
    /// The stream has those positions, its dtype is not F64 or I64, and `to` has room for `len` floats and one more
    /// vector.
    #[inline(always)]
    pub(super) unsafe fn read<V: Vector>(&self, start: usize, len: usize, to: *mut f32) {
        V::enabled(
            #[inline(always)]
            // SAFETY: the caller guarantees the positions and the room, and each arm reads the type of its dtype.
            move || unsafe {
                match self.dtype {
                    DType::F16 => self.read_floats::<V, f16>(start, len, to),
                    DType::BF16 => self.read_floats::<V, bf16>(start, len, to),
                    DType::I32 => self.read_each(start, len, to, |x: i32| x as f32),
                    DType::U32 => self.read_each(start, len, to, |x: u32| x as f32),
                    DType::I8 => self.read_each(start, len, to, |x: i8| x.into()),
                    DType::U8 | DType::Bool => self.read_each(start, len, to, |x: u8| x.into()),
                    _ => self.read_floats::<V, f32>(start, len, to),
                }
            },
        );
    }

    /// # Safety
    /// The contract of [`Self::read`] holds, and `T` is the stream's element type.
    #[inline(always)]
    unsafe fn read_floats<V: Vector, T: Float>(&self, start: usize, len: usize, to: *mut f32) {
        let stride = self.stride;
        self.each_row(
            start,
            len,
            #[inline(always)]
            // SAFETY: `each_row` gives `count` elements of one row, and `done + count` is at most `len`. A whole vector
            // may be stored past them, into the next row's floats or the spare vector of `to`.
            |from: *mut T, done, count| unsafe {
                let to = to.add(done);
                match stride {
                    0 => (0..count.div_ceil(V::LANES))
                        .for_each(|index| V::splat((*from).widen()).store(to.add(index * V::LANES))),
                    1 => each_vector::<V>(
                        count,
                        #[inline(always)]
                        |at, count| T::load_first::<V>(from.add(at), count).store(to.add(at)),
                    ),
                    _ => (0..count).for_each(|at| *to.add(at) = (*from.offset(at as isize * stride)).widen()),
                }
            },
        );
    }

    /// The compiler vectorises this loop where the stride is 1.
    ///
    /// # Safety
    /// The contract of [`Self::read`] holds, and `T` is the stream's element type.
    #[inline(always)]
    unsafe fn read_each<T: Copy>(&self, start: usize, len: usize, to: *mut f32, widen: impl Fn(T) -> f32) {
        let stride = self.stride;
        self.each_row(
            start,
            len,
            #[inline(always)]
            // SAFETY: `each_row` gives `count` elements of one row, and `done + count` is at most the `len` that `to`
            // has.
            |from: *mut T, done, count| unsafe {
                for at in 0..count {
                    *to.add(done + at) = widen(*from.offset(at as isize * stride));
                }
            },
        );
    }

    /// Stores `len` values from position `start` on. For a float dtype, they have already been rounded to it.
    ///
    /// # Safety
    /// The stream has those positions, nothing else uses their elements, and `from` has `len` floats. The dtype is F32,
    /// F16, BF16, Bool, U8 or I8.
    #[inline(always)]
    pub(super) unsafe fn write<V: Vector>(&self, start: usize, len: usize, from: *const f32) {
        V::enabled(
            #[inline(always)]
            // SAFETY: the caller guarantees the positions and the values, and each arm writes a type of its dtype's
            // size.
            move || unsafe {
                match self.dtype {
                    DType::F16 => self.write_each(start, len, from, |x| to_half(x) as u16),
                    DType::BF16 => self.write_each(start, len, from, |x| (x.to_bits() >> 16) as u16),
                    DType::Bool => self.write_each(start, len, from, |x| u8::from(x != 0.0)),
                    DType::U8 => self.write_each(start, len, from, |x| truncate(x, 0.0, 255.0) as u8),
                    DType::I8 => self.write_each(start, len, from, |x| truncate(x, -128.0, 127.0) as i8),
                    _ => self.write_each(start, len, from, |x| x),
                }
            },
        );
    }

    /// The compiler vectorises this loop where the stride is 1.
    ///
    /// # Safety
    /// The contract of [`Self::write`] holds, and `T` has the size of the stream's elements.
    #[inline(always)]
    unsafe fn write_each<T>(&self, start: usize, len: usize, from: *const f32, narrow: impl Fn(f32) -> T) {
        let stride = self.stride;
        self.each_row(
            start,
            len,
            #[inline(always)]
            // SAFETY: `each_row` gives `count` elements of one row, and `done + count` is at most the `len` that `from`
            // has.
            |to: *mut T, done, count| unsafe {
                for at in 0..count {
                    to.offset(at as isize * stride).write(narrow(*from.add(done + at)));
                }
            },
        );
    }
}

/// The quotient and the remainder. A tensor's positions fit 32 bits, which divide faster.
#[inline(always)]
fn split(position: usize, size: usize) -> (usize, usize) {
    ((position as u32 / size as u32) as usize, (position as u32 % size as u32) as usize)
}
