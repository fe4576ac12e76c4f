//! A view's elements in the order in which a chain visits them, and their copies to and from runs of `f32`.

use arrayvec::ArrayVec;
use half::{bf16, f16};

use crate::DType;
use crate::backend::cpu::interp::to_half;
use crate::backend::cpu::tuned::simd::{Float, Vector, each_vector};
use crate::layout::{Layout, MAX_RANK};

pub(in crate::backend::cpu::tuned) struct Stream {
    first: *mut u8,
    pub(super) dtype: DType,
    /// The innermost axis, once neighbours have merged: its size, and its stride in elements.
    pub(super) row: usize,
    pub(super) step: isize,
    /// The other axes, from the inside out. A tensor's sizes and strides fit 32 bits.
    outer: ArrayVec<(u32, i32), { MAX_RANK - 1 }>,
}

// SAFETY: it only hands out addresses, and its copies are unsafe.
unsafe impl Sync for Stream {}

impl Stream {
    /// `order` lists the axes from the outermost.
    #[inline]
    pub fn new(buffer: *mut u8, dtype: DType, layout: &Layout, order: &[usize]) -> Self {
        let first = buffer.wrapping_add(layout.offset * dtype.size());
        let mut stream = Self { first, dtype, row: 1, step: 1, outer: ArrayVec::new() };
        for (size, stride) in order.iter().rev().map(|&axis| (layout.shape[axis], layout.strides[axis])) {
            match stream.outer.last_mut() {
                _ if size == 1 => {}
                None if stream.row == 1 => (stream.row, stream.step) = (size, stride),
                None if stride == stream.step * stream.row as isize => stream.row *= size,
                Some(inner) if stride == inner.1 as isize * inner.0 as isize => inner.0 *= size as u32,
                _ => stream.outer.push((size as u32, stride as i32)),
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

    pub(super) fn repeats(&self) -> bool {
        self.step == 0 || self.outer.iter().any(|&(_, stride)| stride == 0)
    }

    /// After how many elements they repeat, if they do.
    pub(super) fn period(&self) -> Option<usize> {
        let (&(_, stride), within) = self.outer.split_last()?;
        (stride == 0).then(|| within.iter().fold(self.row, |len, &(size, _)| len * size as usize))
    }

    /// The element at a position, and how many its row has from there on.
    #[inline(always)]
    pub(super) fn locate(&self, position: usize) -> (*mut u8, usize) {
        let (mut rest, column) = if self.is_one_row() { (0, position) } else { split(position, self.row) };
        let mut element = column as isize * self.step;
        for &(size, stride) in &self.outer {
            let (above, index) = split(rest, size as usize);
            (rest, element) = (above, element + index as isize * stride as isize);
        }
        (self.first.wrapping_offset(element * self.dtype.size() as isize), self.row - column)
    }

    /// Calls `visit` with each part of a row among `len` positions from `start`: its first element, how many
    /// positions came before it, and its length.
    #[inline(always)]
    fn each_row<T>(&self, start: usize, len: usize, mut visit: impl FnMut(*mut T, usize, usize)) {
        let (rows, row_stride) = self.outer.first().map_or((1, 0), |&(size, stride)| (size as usize, stride as isize));
        let mut done = 0;
        while done < len {
            let (first, left) = self.locate(start + done);
            let (mut first, mut count) = (first.cast::<T>(), left);
            // The rest of the next axis needs no division.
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

    /// Converts `len` elements from a position on.
    ///
    /// # Safety
    /// The stream has them, and `to` has room for them and a vector more.
    #[inline(always)]
    pub(super) unsafe fn read<V: Vector>(&self, start: usize, len: usize, to: *mut f32) {
        V::enabled(
            #[inline(always)]
            // SAFETY: the contracts are the same, and each type is the dtype's.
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

    #[inline(always)]
    unsafe fn read_floats<V: Vector, T: Float>(&self, start: usize, len: usize, to: *mut f32) {
        let step = self.step;
        self.each_row(
            start,
            len,
            #[inline(always)]
            // SAFETY: the row has `count` elements. What a vector writes past them, the next row writes again.
            |from: *mut T, done, count| unsafe {
                let to = to.add(done);
                match step {
                    0 => (0..count.div_ceil(V::LANES))
                        .for_each(|index| V::splat((*from).widen()).store(to.add(index * V::LANES))),
                    1 => each_vector::<V>(
                        count,
                        #[inline(always)]
                        |at, count| T::load_first::<V>(from.add(at), count).store(to.add(at)),
                    ),
                    _ => (0..count).for_each(|at| *to.add(at) = (*from.offset(at as isize * step)).widen()),
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn read_each<T: Copy>(&self, start: usize, len: usize, to: *mut f32, widen: impl Fn(T) -> f32) {
        let step = self.step;
        self.each_row(
            start,
            len,
            #[inline(always)]
            // SAFETY: the row has `count` elements. The compiler makes a vector loop for a step of 1.
            |from: *mut T, done, count| unsafe {
                for at in 0..count {
                    *to.add(done + at) = widen(*from.offset(at as isize * step));
                }
            },
        );
    }

    /// Stores `len` values, which a float dtype holds exactly, from a position on.
    ///
    /// # Safety
    /// The stream has those elements, and nothing else uses them.
    #[inline(always)]
    pub(super) unsafe fn write<V: Vector>(&self, start: usize, len: usize, from: *const f32) {
        V::enabled(
            #[inline(always)]
            // SAFETY: the contracts are the same, and each type has the dtype's size.
            move || unsafe {
                match self.dtype {
                    DType::F16 => self.write_each(start, len, from, |x| to_half(x) as u16),
                    DType::BF16 => self.write_each(start, len, from, |x| (x.to_bits() >> 16) as u16),
                    DType::Bool => self.write_each(start, len, from, |x| u8::from(x != 0.0)),
                    DType::U8 => self.write_each(start, len, from, |x| saturated(x, 0.0, 255.0)),
                    DType::I8 => self.write_each(start, len, from, |x| saturated(x, -128.0, 127.0)),
                    _ => self.write_each(start, len, from, |x| x),
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn write_each<T>(&self, start: usize, len: usize, from: *const f32, narrow: impl Fn(f32) -> T) {
        let step = self.step;
        self.each_row(
            start,
            len,
            #[inline(always)]
            // SAFETY: the row has `count` elements. The compiler makes a vector loop for a step of 1.
            |to: *mut T, done, count| unsafe {
                for at in 0..count {
                    to.offset(at as isize * step).write(narrow(*from.add(done + at)));
                }
            },
        );
    }
}

/// The bits of a cast to a byte with this range, in a form that the compiler vectorises.
#[inline(always)]
fn saturated(x: f32, least: f32, greatest: f32) -> u8 {
    let within = if x.is_nan() { 0.0 } else { x.clamp(least, greatest) };
    // SAFETY: it is a small number.
    unsafe { within.to_int_unchecked::<i32>() as u8 }
}

/// The quotient and the remainder. A tensor's positions fit 32 bits, which divide faster.
#[inline(always)]
fn split(position: usize, size: usize) -> (usize, usize) {
    ((position as u32 / size as u32) as usize, (position as u32 % size as u32) as usize)
}
