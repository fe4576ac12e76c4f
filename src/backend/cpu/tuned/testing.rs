//! Inputs, engines and `f64` references that the tests of the tuned kernels share.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use half::{bf16, f16};

use super::engine::Engine;
use super::matrix::Matrix;
use crate::DType;
use crate::Result;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::memory::HostBuffer;
use crate::backend::cpu::threads::Threads;
use crate::backend::{Binding, Memory, PackFormat, Workspace};
use crate::op::Op;

/// A workspace that keeps no packed copy. It holds every temporary until it is dropped, because kernels keep only raw
/// pointers to them.
#[derive(Default)]
pub(super) struct TestWorkspace(Mutex<Vec<Memory>>);

impl Workspace for TestWorkspace {
    fn tuning(&self) -> &crate::op::tuning::Tuning {
        &crate::op::tuning::Tuning::PLAIN
    }

    fn temporary(&self, bytes: u64) -> Result<Memory> {
        let memory = Memory::new(Arc::new(HostBuffer::new(bytes, false)?));
        self.0.lock().unwrap().push(memory.clone());
        Ok(memory)
    }

    fn packed(&self, _: usize, _: &PackFormat, _: u64, _: &dyn Fn(&Memory) -> Result<()>) -> Result<Option<Memory>> {
        Ok(None)
    }

    fn run(&self, op: &Op, _: &[Binding], _: &Binding) -> Result<()> {
        panic!("these tests have no device that could run the shader of `{}`", op.name)
    }
}

/// An allocator of temporaries that are full of NaN, so that a read before a write shows. They last as long as it does.
pub(super) fn nan_temporaries() -> impl Fn(usize) -> Result<*mut u8> + Sync {
    let blocks = Mutex::new(Vec::new());
    move |bytes| {
        let mut blocks = blocks.lock().unwrap();
        blocks.push(vec![f32::NAN; bytes / 4]);
        Ok(blocks.last_mut().unwrap().as_mut_ptr().cast())
    }
}

/// Numbers in -1 to 1 that depend only on the seed.
pub(super) fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(next).collect()
}

/// Runs `compute` with every instruction set, and gives each result to `check`. For each instruction set, one thread
/// and three must agree bit for bit. Different instruction sets may round differently.
pub(super) fn on_every_engine(compute: impl Fn(Engine) -> Vec<f32>, check: impl Fn(Isa, &[f32])) {
    thread_local!(static POOL: Threads = Threads::with_count(3).unwrap());
    for isa in Isa::available() {
        let alone = compute(Engine { isa, threads: &Threads::Caller });
        check(isa, &alone);
        let shared = POOL.with(|threads| compute(Engine { isa, threads }));
        let same = alone.iter().zip(&shared).all(|(a, b)| a.to_bits() == b.to_bits());
        assert!(same, "{isa:?}: the threads changed the result");
    }
}

/// Checks that with every engine, `compute` gives each `(value, tolerance)` of `expected`. `case` names a failure.
pub(super) fn check_on_every_engine(case: impl Debug, expected: &[(f64, f64)], compute: impl Fn(Engine) -> Vec<f32>) {
    on_every_engine(compute, |isa, actual| {
        assert_eq!(actual.len(), expected.len(), "{case:?}");
        for (at, (&actual, &(value, within))) in actual.iter().zip(expected).enumerate() {
            assert!(
                is_close(actual, value, within),
                "{isa:?}, {case:?}: element {at} is {actual}, not {value} ± {within}"
            );
        }
    });
}

/// Whether `actual` is within `tolerance`, or is the same infinity, or both are NaN.
pub(super) fn is_close(actual: f32, expected: f64, tolerance: f64) -> bool {
    let actual = f64::from(actual);
    if expected.is_finite() {
        (actual - expected).abs() <= tolerance
    } else {
        actual == expected || actual.is_nan() && expected.is_nan()
    }
}

/// How a test matrix is laid out in its buffer.
#[derive(Clone, Copy, Debug)]
pub(super) enum Order {
    /// Row-major, with a gap after each row.
    Rows,
    /// Column-major, with a gap after each column.
    Columns,
    /// Reversed and strided: both strides are negative, and no two elements are adjacent.
    Scattered,
    /// Every row is the same.
    Broadcast,
}

/// A batch of matrices of any element type, in a buffer with gaps.
pub(super) struct Padded<T> {
    buffer: Vec<T>,
    /// The index of the first matrix's element (0, 0).
    origin: isize,
    /// The batch, row and column strides, in elements.
    pub strides: [isize; 3],
}

impl<T: Copy> Padded<T> {
    /// `margin` elements lie between matrices and at both ends of the buffer. `fill` makes a buffer of a given length.
    pub fn new(sizes: [usize; 3], order: Order, margin: isize, fill: impl FnOnce(usize) -> Vec<T>) -> Self {
        let [batches, height, width] = sizes.map(|size| size as isize);
        // The small constants are arbitrary. They leave gaps between rows or columns, and keep a stride from being
        // equal to a size.
        let (row_stride, column_stride) = match order {
            Order::Rows => (width + 3, 1),
            Order::Columns => (1, height + 1),
            Order::Scattered => (-2 * width - 1, -2),
            Order::Broadcast => (0, 1),
        };
        let reach = (height - 1) * row_stride + (width - 1) * column_stride;
        let strides = [reach.abs() + 1 + margin, row_stride, column_stride];
        Self { buffer: fill((batches * strides[0] + margin) as usize), origin: margin - reach.min(0), strides }
    }

    fn index(&self, position: [usize; 3]) -> usize {
        let offset = |axis: usize| position[axis] as isize * self.strides[axis];
        (self.origin + offset(0) + offset(1) + offset(2)) as usize
    }

    pub fn get(&self, batch: usize, row: usize, column: usize) -> T {
        self.buffer[self.index([batch, row, column])]
    }

    /// One matrix of the batch. `dtype` has the size of `T`.
    pub fn matrix(&self, batch: usize, dtype: DType) -> Matrix {
        self.matrix_in(self.buffer.as_ptr().cast(), batch, dtype)
    }

    /// As [`Self::matrix`], in another buffer that has the same layout.
    fn matrix_in(&self, start: *const u8, batch: usize, dtype: DType) -> Matrix {
        let [_, row_stride, column_stride] = self.strides;
        Matrix { start, dtype, row_stride, column_stride }.offset(self.index([batch, 0, 0]) as isize)
    }
}

/// The batch, row and column of each element of a batch of matrices, in row-major order.
pub(super) fn positions([batches, rows, columns]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..batches * rows * columns).map(move |at| [at / columns / rows, at / columns % rows, at % columns])
}

/// A batch of random matrices in a buffer whose gaps hold NaN, so that a read outside a matrix shows in the result.
pub(super) struct TestMatrices {
    /// The buffer that kernels read, with its elements encoded as `dtype`. It is made of words for their alignment.
    words: Vec<u32>,
    /// The same elements at the same indices, as `f32`, for the reference to read.
    pub values: Padded<f32>,
    dtype: DType,
}

impl TestMatrices {
    pub fn new(sizes: [usize; 3], order: Order, dtype: DType, seed: u64) -> Self {
        let values = Padded::new(sizes, order, 1, |len| vec![f32::NAN; len]);
        let mut matrices = Self { words: Vec::new(), values, dtype };
        matrices.set(positions(sizes).zip(noise(sizes.iter().product(), seed)));
        matrices
    }

    /// Rounds `values` to `dtype` in place, so that the reference sees what the kernel sees, and rebuilds `words`.
    fn encode(&mut self) {
        self.words = vec![0; self.values.buffer.len()];
        let halves: &mut [u16] = bytemuck::cast_slice_mut(&mut self.words);
        for (value, half) in self.values.buffer.iter_mut().zip(halves) {
            (*half, *value) = match self.dtype {
                DType::F16 => (f16::from_f32(*value).to_bits(), f16::from_f32(*value).to_f32()),
                DType::BF16 => (bf16::from_f32(*value).to_bits(), bf16::from_f32(*value).to_f32()),
                _ => continue,
            };
        }
        if self.dtype == DType::F32 {
            self.words = bytemuck::cast_slice(&self.values.buffer).to_vec();
        }
    }

    pub fn get(&self, batch: usize, row: usize, column: usize) -> f64 {
        self.values.get(batch, row, column).into()
    }

    /// Overwrites the elements at each `[batch, row, column]`. This reallocates the buffer, so a [`Matrix`] that was
    /// taken earlier dangles.
    pub fn set(&mut self, elements: impl IntoIterator<Item = ([usize; 3], f32)>) {
        for (position, value) in elements {
            let index = self.values.index(position);
            self.values.buffer[index] = value;
        }
        self.encode();
    }

    /// One matrix of the batch, as a raw pointer that is valid until `self` is dropped or [`Self::set`] is called.
    pub fn matrix(&self, batch: usize) -> Matrix {
        self.values.matrix_in(self.words.as_ptr().cast(), batch, self.dtype)
    }
}

pub(super) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn gelu(x: f64) -> f64 {
    x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2) / 2.0
}

pub(super) fn gelu_tanh(x: f64) -> f64 {
    x * sigmoid((8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x))
}
