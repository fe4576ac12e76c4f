//! The microkernel for products of a few rows or a few columns, such as GEMV.
//!
//! Memory sets their pace, so it packs nothing, and reads the right operand once and in place, widening halves as it
//! loads them. It follows that operand's layout: contiguous columns give dot products, and contiguous rows are scaled
//! and added to the sums.

use super::driver::{Block, BlockLimits, Driver, Microkernel};
use super::epilogue::store_sums;
use super::panels::{PanelLayout, Panels};
use super::sums::{Sums, with_number};
use super::{Operands, Product};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::engine::{Engine, even_size};
use crate::backend::cpu::tuned::lanes::Lanes;
use crate::backend::cpu::tuned::matrix::{Matrix, Target, with_float};
use crate::backend::cpu::tuned::simd::{Float, MAX_LANES, Vector, each_vector, with_vector};
use crate::{DType, Result};

/// Up to this many rows, [`Method::Dot`] on floats beats packing the right operand in each call.
const MAX_DOT_ROWS: usize = 12;
/// Up to this many rows, it keeps up with panels that are kept between calls, as those of a single F32 matrix are.
const MAX_DOT_ROWS_IF_KEPT: usize = 6;
/// Up to this many columns, it beats a tile, which would fill only a part of one vector.
const MAX_DOT_COLUMNS: usize = 8;
/// Up to this many rows, [`Method::Axpy`] beats packing, and so does [`Method::Dot`] on F64 and the integers.
const MAX_ROWS: usize = 4;
/// A dot product ends in a sum across lanes, which takes about this many elements of k to pay for.
const K_PER_REDUCTION: usize = 16;

/// The columns that are summed together, to share the loads of the left operand and to hide the adder's latency.
const DOT_COLUMNS: usize = 4;
/// Short columns defeat the CPU's own prefetcher. From memory, this distance was 1.4 times as fast as none, on Zen 5.
const PREFETCH_COLUMNS: usize = 2 * DOT_COLUMNS;
/// The terms that are summed before they are added to the output, which bounds the rounding error. In a dot product
/// each lane sums only its share of them.
const DOT_K: usize = 4096;
const AXPY_K: usize = 256;
/// The elements of the right operand that pay for starting a unit of dot products, so short columns go many at a time.
const DOT_UNIT: usize = 16 * 1024;
/// The rows of the right operand that are added for each load and store of the sums. For F64 and the integers they are
/// fewer, since the compiler must check each against the sums for overlap before it can vectorise the loop.
const AXPY_GROUP: usize = 8;
const AXPY_NUMBER_GROUP: usize = 4;
/// The most bytes in a row of sums: 4 rows × 8 KiB fill a 32 KiB L1. Long rows suit the CPU's prefetcher.
const AXPY_BYTES: usize = 8 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// For a right operand whose columns are contiguous.
    Dot,
    /// For a right operand whose rows are contiguous.
    Axpy,
}

/// The method to use, if this microkernel is faster than a tile.
pub(super) fn choose(product: &Product) -> Option<Method> {
    let (Product { m, n, k, .. }, right) = (*product, (product.operands)(0).right);
    let reductions = k / K_PER_REDUCTION;
    let is_narrow = n.next_multiple_of(DOT_COLUMNS) <= reductions.min(MAX_DOT_COLUMNS);
    let suits_dots = match right.dtype {
        DType::F32 if product.batches == 1 => is_narrow || m <= reductions.clamp(1, MAX_DOT_ROWS_IF_KEPT),
        DType::F32 | DType::F16 | DType::BF16 => is_narrow || m <= reductions.clamp(1, MAX_DOT_ROWS),
        _ => reductions > 0 && m <= MAX_ROWS,
    };
    if right.row_stride == 1 && suits_dots {
        return Some(Method::Dot);
    }
    (right.column_stride == 1 && m <= MAX_ROWS).then_some(Method::Axpy)
}

/// # Safety
/// The conditions of [`super::multiply`] hold, and [`choose`] gave the method for this product.
pub(super) unsafe fn multiply(engine: Engine, product: &Product, method: Method) -> Result<()> {
    let dtype = (product.operands)(0).output.dtype;
    let (max_k, max_n) = match method {
        Method::Dot => (DOT_K, (DOT_UNIT / product.k).clamp(2 * MAX_LANES, DOT_UNIT / MAX_LANES)),
        Method::Axpy => (AXPY_K, AXPY_BYTES / dtype.size()),
    };
    let limits = BlockLimits {
        layout: PanelLayout { dtype, k_group: 1, cell_bytes: 0, width: MAX_LANES, column_unit: 1 },
        k: even_size(product.k, max_k, MAX_LANES),
        m: MAX_DOT_ROWS,
        n: max_n.next_multiple_of(MAX_LANES),
        packed_bytes: usize::MAX,
        left_rows: MAX_DOT_ROWS,
        strip_rows: MAX_DOT_ROWS,
        units_per_thread: 1,
        sum_bytes: dtype.size(),
    };
    let driver = Driver::new(engine, product, limits, None);
    let column_bytes = driver.rows.min(product.m) * dtype.size();
    // SAFETY: the caller vouches for the product, and both scratch areas have as many rows as a block can.
    unsafe {
        driver.run([column_bytes * limits.k, column_bytes * driver.columns], |[left_copy, sums]| Gemv {
            isa: engine.isa,
            method,
            k: product.k,
            left_copy: Matrix::row_major(left_copy, dtype, limits.k),
            copied: None,
            sums: Matrix::row_major(sums, dtype, driver.columns),
        })
    }
}

struct Gemv {
    isa: Isa,
    method: Method,
    k: usize,
    /// Room for a block of a left operand that is strided, or of a half type, and the start and size of what it holds.
    left_copy: Matrix,
    copied: Option<(*const u8, [usize; 2])>,
    /// Room for a block's sums, in rows that are padded to [`MAX_LANES`].
    sums: Matrix,
}

impl Microkernel for Gemv {
    #[inline]
    unsafe fn pack_left(&mut self, operands: &Operands, block: &Block) -> Matrix {
        let (left, size) = (operands.left.at(block.rows.start, block.k.start), [block.rows.len(), block.k.len()]);
        if left.dtype == self.sums.dtype && left.column_stride == 1 {
            return left;
        }
        if self.copied.replace((left.start, size)) != Some((left.start, size)) {
            // SAFETY: the left operand has the block, and this thread's copy was sized for the largest one.
            unsafe { left.copy_to(self.isa, self.left_copy, size) };
        }
        self.left_copy
    }

    #[inline]
    unsafe fn multiply(&mut self, operands: &Operands, strip: &Block, left: Matrix, _: Panels) {
        let (isa, sums, right) = (self.isa, self.sums, operands.right.at(strip.k.start, strip.columns.start));
        let thin = ThinProduct { left, right, m: strip.rows.len(), n: strip.columns.len(), k: strip.k.len(), sums };
        let output = operands.output.at(strip.rows.start, strip.columns.start);
        // SAFETY: the strip lies within the operands and fits the padded sums. The method was chosen for the right
        // operand's strides, and `pack_left` gave rows of the sums' dtype. No other thread has this part of the output.
        unsafe {
            match (self.method, sums.dtype) {
                (Method::Dot, DType::F32) => with_float!(right.dtype, T => with_vector!(isa, V => thin.dot::<V, T>())),
                (Method::Dot, dtype) => with_number!(isa, dtype, S => thin.dot_numbers::<S>()),
                (Method::Axpy, DType::F32) => with_float!(right.dtype, T => with_vector!(isa, V => {
                    thin.axpy::<V, T, AXPY_GROUP>(#[inline(always)] |from, count| <T as Float>::load_first(from, count))
                })),
                (Method::Axpy, dtype) => with_number!(isa, dtype, S => {
                    thin.axpy::<S, S, AXPY_NUMBER_GROUP>(#[inline(always)] |from, count| S::read(from, count))
                }),
            }
            store_sums(isa, sums, strip.size(), output, strip.k.start > 0);
            if strip.k.end == self.k {
                operands.epilogue.apply(isa, operands.output, strip.corner(), strip.size());
            }
        }
    }
}

/// `sums = left × right`.
///
/// Its methods require the matrices to have these sizes, with the rows of `sums` padded to [`MAX_LANES`]. `left` and
/// `sums` must have adjacent columns and the dtype of the sums, and `right` must have elements of type `T`.
#[derive(Clone, Copy)]
struct ThinProduct {
    left: Matrix,
    right: Matrix,
    sums: Matrix,
    m: usize,
    n: usize,
    k: usize,
}

#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
impl ThinProduct {
    /// # Safety
    /// The type's conditions hold, and the right operand's columns are contiguous.
    #[inline(always)]
    unsafe fn dot<V: Vector, T: Float>(self) {
        let (ahead, has_32_registers) = (self.right.column_stride * PREFETCH_COLUMNS as isize, V::TILE_VECTORS > 2);
        for column in (0..self.n).step_by(DOT_COLUMNS) {
            let mut columns = [std::ptr::null(); DOT_COLUMNS];
            for (index, start) in columns.iter_mut().enumerate() {
                // Past the edge, the last column is computed again, into the padding.
                *start = self.right.element::<T>(0, (column + index).min(self.n - 1));
            }
            // Three rows take 12 sums and 4 operands, which is all of 16 registers. Six take 24 and 7, of 32.
            let mut row = 0;
            while row < self.m {
                let left = Matrix { start: self.left.row::<f32>(row).cast(), ..self.left };
                let to = self.sums.target().at(row, column);
                // SAFETY: each arm takes at most the rows that are left, and the padded sums have room for the columns.
                row += unsafe {
                    match self.m - row {
                        1 => dot_rows::<V, T, 1>(left, columns, ahead, self.k, to),
                        2 => dot_rows::<V, T, 2>(left, columns, ahead, self.k, to),
                        4 | 7 | 8 if has_32_registers => dot_rows::<V, T, 4>(left, columns, ahead, self.k, to),
                        5 | 9 | 10 if has_32_registers => dot_rows::<V, T, 5>(left, columns, ahead, self.k, to),
                        6.. if has_32_registers => dot_rows::<V, T, 6>(left, columns, ahead, self.k, to),
                        _ => dot_rows::<V, T, 3>(left, columns, ahead, self.k, to),
                    }
                };
            }
        }
    }

    /// Dot products of F64 or of integers, each in [`MAX_LANES`] partial sums that the compiler keeps in vectors.
    ///
    /// # Safety
    /// The type's conditions hold, and the right operand's columns are contiguous.
    #[inline(always)]
    unsafe fn dot_numbers<T: Sums<Item = T>>(self) {
        let whole = self.k - self.k % MAX_LANES;
        for (column, row) in (0..self.n).flat_map(|column| (0..self.m).map(move |row| (column, row))) {
            let (left, right) = (self.left.row::<T>(row), self.right.element::<T>(0, column));
            let mut lanes = [T::of(0.0); MAX_LANES];
            // SAFETY: the row and the column have `k` contiguous elements, and the sums have this one.
            unsafe {
                for first in (0..whole).step_by(MAX_LANES) {
                    let (left, right) = (left.wrapping_add(first), right.wrapping_add(first));
                    for lane in 0..MAX_LANES {
                        lanes[lane] = lanes[lane] + left.wrapping_add(lane).read() * right.wrapping_add(lane).read();
                    }
                }
                // Without `black_box`, the optimiser would shape the loop's vectors to suit this reduction.
                let mut lanes = std::hint::black_box(lanes);
                for half in [8, 4, 2, 1] {
                    for lane in 0..half {
                        lanes[lane] = lanes[lane] + lanes[lane + half];
                    }
                }
                let sum = (whole..self.k).fold(lanes[0], |sum, at| sum + left.add(at).read() * right.add(at).read());
                sum.write(self.sums.element::<T>(row, column).cast_mut(), 1);
            }
        }
    }

    /// `load` reads some elements of the right operand as sums.
    ///
    /// # Safety
    /// The type's conditions hold, and the right operand's rows are contiguous.
    #[inline(always)]
    unsafe fn axpy<S: Sums, T, const GROUP: usize>(self, load: impl Fn(*const T, usize) -> S + Copy) {
        let grouped = self.k - self.k % GROUP;
        // SAFETY: the rows of the sums are padded to whole vectors, and each group of rows ends within `k`.
        unsafe {
            for row in 0..self.m {
                self.sums.row::<S::Item>(row).cast_mut().write_bytes(0, self.n.next_multiple_of(S::COUNT));
            }
            for first in (0..grouped).step_by(GROUP) {
                self.add_rows::<S, T, GROUP>(first, load);
            }
            for first in grouped..self.k {
                self.add_rows::<S, T, 1>(first, load);
            }
        }
    }

    /// Adds the terms of the right operand's `GROUP` rows from `first` on to every row of the sums.
    ///
    /// # Safety
    /// The conditions of [`Self::axpy`] hold, and the right operand has those rows.
    #[inline(always)]
    unsafe fn add_rows<S: Sums, T, const GROUP: usize>(self, first: usize, load: impl Fn(*const T, usize) -> S) {
        let right = Matrix { start: self.right.row::<T>(first).cast(), ..self.right };
        for row in 0..self.m {
            let (mut factors, sums) = ([S::of(0.0); GROUP], self.sums.row::<S::Item>(row).cast_mut());
            // SAFETY: only `count` elements of the right operand's rows are read, and the sums have whole vectors.
            unsafe {
                for index in 0..GROUP {
                    factors[index] = S::broadcast(self.left.row::<S::Item>(row).wrapping_add(first + index));
                }
                each_vector::<S>(
                    self.n,
                    #[inline(always)]
                    |column, count| {
                        let mut sum = S::read(sums.wrapping_add(column), S::COUNT);
                        for index in 0..GROUP {
                            sum = sum
                                .plus_product(factors[index], load(right.row::<T>(index).wrapping_add(column), count));
                        }
                        sum.write(sums.wrapping_add(column), S::COUNT);
                    },
                );
            }
        }
    }
}

/// Writes the dot products of the first `ROWS` rows of `left` with the `columns`, and prefetches the elements that lie
/// `ahead` of those. Returns `ROWS`.
///
/// # Safety
/// Those rows, which are F32, and the columns have `k` contiguous elements, and `to` has room for the results.
#[inline(always)]
unsafe fn dot_rows<V: Vector, T: Float, const ROWS: usize>(
    left: Matrix,
    columns: [*const T; DOT_COLUMNS],
    ahead: isize,
    k: usize,
    to: Target,
) -> usize {
    let mut sums = [[V::splat(0.0); DOT_COLUMNS]; ROWS];
    let whole = k - k % V::LANES;
    // SAFETY: the steps cover exactly `k` elements, and each row of `to` gets one result for each column.
    unsafe {
        // The short vector goes first, so that no sum is live across the call that may pad it.
        if whole < k {
            dot_step(left, columns, whole, k - whole, &mut sums);
        }
        for at in (0..whole).step_by(V::LANES) {
            for start in columns {
                V::prefetch(start.wrapping_add(at).wrapping_offset(ahead).cast());
            }
            dot_step(left, columns, at, V::LANES, &mut sums);
        }
        for (row, sums) in sums.iter().enumerate() {
            to.at(row, 0).start.copy_from_nonoverlapping(totals(*sums).to_array().as_ptr(), DOT_COLUMNS);
        }
    }
    ROWS
}

/// Adds `count` terms, from `at` on, to the lanes of each dot product.
///
/// # Safety
/// The first `ROWS` rows of `left`, and the `columns`, have those elements, and `count` is at most a vector.
#[inline(always)]
unsafe fn dot_step<V: Vector, T: Float, const ROWS: usize>(
    left: Matrix,
    columns: [*const T; DOT_COLUMNS],
    at: usize,
    count: usize,
    sums: &mut [[V; DOT_COLUMNS]; ROWS],
) {
    let mut factors = [V::splat(0.0); ROWS];
    // SAFETY: each load reads the `count` elements from `at` on.
    unsafe {
        for (row, factor) in factors.iter_mut().enumerate() {
            *factor = V::load_first(left.row::<f32>(row).wrapping_add(at), count);
        }
        for (column, start) in columns.iter().enumerate() {
            let values: V = T::load_first(start.wrapping_add(at), count);
            for row in 0..ROWS {
                sums[row][column] = factors[row].mul_add(values, sums[row][column]);
            }
        }
    }
}

/// Puts the sum of each vector's lanes in one of the first four lanes. That takes half the steps of four reductions.
#[inline(always)]
fn totals<V: Vector>([a, b, c, d]: [V; DOT_COLUMNS]) -> V {
    let mut all = add_pairs::<V, 2>(add_pairs::<V, 1>(a, b), add_pairs::<V, 1>(c, d));
    for distance in [4, 8] {
        if distance < V::LANES {
            all = all + all.exchange(distance);
        }
    }
    all
}

/// Adds lanes that are `DISTANCE` apart: those of `low` into the lower lane of each pair, and of `high` into the other.
#[inline(always)]
fn add_pairs<V: Vector, const DISTANCE: usize>(low: V, high: V) -> V {
    let is_lower = V::lane_numbers().less_than(V::lane_numbers().exchange(DISTANCE));
    V::select(is_lower, low, high) + V::select(is_lower, high, low).exchange(DISTANCE)
}
