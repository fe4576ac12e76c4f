//! The loops that reduce a leaf to a state for each of its lines, and the choice of them for each reduction and dtype.

use super::arg_extremum;
use super::folds::{self, Fold, State};
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::lanes::{Integer, Lanes, Real};
use crate::backend::cpu::tuned::matrix::Matrix;
use crate::backend::cpu::tuned::simd::{each_vector, with_vector};
use crate::op::{Reduction, Statistic};

/// The rows that are read together when lines lie side by side.
const GROUP: usize = 8;

/// A stretch of some lines, in the dtype that they are computed in.
#[derive(Clone, Copy)]
pub(super) struct Leaf {
    /// The elements, in contiguous rows.
    pub elements: Matrix,
    pub lines: usize,
    pub len: usize,
    /// The position of the leaf's first element within each line.
    pub first: usize,
}

/// A state for each line, as two arrays. Each array is padded to whole vectors.
#[derive(Clone, Copy)]
pub(super) struct States(pub [*mut u8; 2]);

impl States {
    /// # Safety
    /// Both arrays have `count` states from `at` on, from 1 to `L::COUNT` of them.
    #[inline(always)]
    unsafe fn read<L: Lanes, F: Fold<L>>(self, at: usize, count: usize) -> State<L> {
        // SAFETY: the caller guarantees `count` readable elements from `at` in each array.
        unsafe {
            let first = L::read(self.0[0].cast::<L::Item>().add(at), count);
            [first, if F::IS_PAIR { L::read(self.0[1].cast::<L::Item>().add(at), count) } else { first }]
        }
    }

    /// # Safety
    /// Both arrays have room for `count` states from `at` on, from 1 to `L::COUNT` of them.
    #[inline(always)]
    unsafe fn write<L: Lanes, F: Fold<L>>(self, at: usize, count: usize, state: State<L>) {
        // SAFETY: the caller guarantees `count` writable elements from `at` in each array.
        unsafe {
            state[0].write(self.0[0].cast::<L::Item>().add(at), count);
            if F::IS_PAIR {
                state[1].write(self.0[1].cast::<L::Item>().add(at), count);
            }
        }
    }
}

/// The functions of one reduction for one dtype. Each requires that its leaf has the stated size and dtype, and that
/// its [`States`] have room for every line and no other user.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct ReduceKernels {
    /// The dtype that the elements are computed in.
    pub(super) dtype: DType,
    /// The most elements of a line that `along` sums accurately, or that stay in cache if it makes two passes.
    pub(super) leaf_len: usize,
    /// The cost of an element, as the number of multiply-adds that take as long.
    pub(super) cost: usize,
    /// Reduces a leaf whose rows are its lines.
    pub(super) along: unsafe fn(Leaf, States),
    /// Reduces a leaf whose columns are its lines.
    pub(super) across: unsafe fn(Leaf, States),
    /// Merges the second states of this many lines into the first, given how many elements each of the two covers.
    pub(super) merge: unsafe fn([States; 2], usize, [f64; 2]),
    /// Leaves the results of this many lines in the first array of their states, divided by the divisor if there is
    /// one.
    pub(super) finish: unsafe fn(States, usize, Option<f64>),
    /// The dtype of those results.
    pub(super) results: DType,
}

impl ReduceKernels {
    pub fn for_reduction(isa: Isa, reduction: Reduction, dtype: DType) -> Self {
        let is_arithmetic = matches!(reduction, Reduction::Sum | Reduction::Prod);
        match dtype {
            DType::F64 => Self::reduction::<f64>(reduction, DType::F64),
            _ if dtype.is_float() || dtype.size() == 1 && !is_arithmetic => {
                with_vector!(isa, V => Self::reduction::<V>(reduction, DType::F32))
            }
            _ => Self::reduction::<Integer>(reduction, DType::I64),
        }
    }

    pub fn for_statistic(isa: Isa, statistic: Statistic, dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::statistic::<f64>(statistic, DType::F64),
            _ => with_vector!(isa, V => Self::statistic::<V>(statistic, DType::F32)),
        }
    }

    fn reduction<L: Lanes>(reduction: Reduction, dtype: DType) -> Self {
        match reduction {
            Reduction::Sum | Reduction::Mean => Self::new::<L, folds::Sum>(dtype),
            Reduction::Prod => Self::new::<L, folds::Product>(dtype),
            Reduction::Min => Self::new::<L, folds::Minimum>(dtype),
            Reduction::Max => Self::new::<L, folds::Maximum>(dtype),
            Reduction::Any => Self::new::<L, folds::Any>(dtype),
            Reduction::All => Self::new::<L, folds::All>(dtype),
            Reduction::ArgMin => arg_extremum::kernels::<L, false>(dtype),
            Reduction::ArgMax => arg_extremum::kernels::<L, true>(dtype),
        }
    }

    fn statistic<L: Real>(statistic: Statistic, dtype: DType) -> Self {
        match statistic {
            Statistic::Variance { .. } => Self { cost: 8, ..Self::new::<L, folds::Variance>(dtype) },
            Statistic::LogSumExp => Self { cost: 16, ..Self::new::<L, folds::LogSumExp>(dtype) },
        }
    }

    fn new<L: Lanes, F: Fold<L>>(dtype: DType) -> Self {
        Self {
            dtype,
            leaf_len: if F::IS_PAIR { 4096 } else { (2048 * L::COUNT).max(4096) },
            cost: 64 / L::COUNT,
            along: along::<L, F>,
            across: across::<L, F>,
            merge: merge::<L, F>,
            finish: finish::<L, F>,
            results: dtype,
        }
    }
}

/// # Safety
/// The leaf has `lines` rows of `len` elements of `L::Item`, and `states` has room for each line.
unsafe fn along<L: Lanes, F: Fold<L>>(leaf: Leaf, states: States) {
    L::compiled(
        #[inline(always)]
        move || {
            for line in 0..leaf.lines {
                // SAFETY: `line` is below `leaf.lines`, so it is a row of `leaf.len` elements and has a state.
                unsafe { states.write::<L, F>(line, 1, F::line(leaf.elements.row(line), leaf.len)) };
            }
        },
    )
}

/// # Safety
/// The leaf has `len` rows of `lines` elements of `L::Item`, and `states` has room for each line.
unsafe fn across<L: Lanes, F: Fold<L>>(leaf: Leaf, states: States) {
    L::compiled(
        #[inline(always)]
        move || {
            let whole = leaf.len - leaf.len % GROUP;
            // SAFETY: the groups end at `whole`, and the single rows at `leaf.len`. They go in order from row 0.
            unsafe {
                for row in (0..whole).step_by(GROUP) {
                    take_rows::<L, F, GROUP>(leaf, row, states);
                }
                for row in whole..leaf.len {
                    take_rows::<L, F, 1>(leaf, row, states);
                }
            }
        },
    )
}

/// Merges the `N` rows from `row` on into the states of the rows before them.
///
/// # Safety
/// The contract of [`across`] holds, the leaf has those rows, and `states` holds the rows before them.
#[inline(always)]
unsafe fn take_rows<L: Lanes, F: Fold<L>, const N: usize>(leaf: Leaf, row: usize, states: States) {
    each_vector::<L>(
        leaf.lines,
        #[inline(always)]
        |at, count| {
            let mut values = [L::of(0.0); N];
            // SAFETY: only `count` elements of each row are read, which stay below `leaf.lines`, and the states are
            // padded to whole vectors.
            unsafe {
                for (index, value) in values.iter_mut().enumerate() {
                    *value = L::read(leaf.elements.row::<L::Item>(row.wrapping_add(index)).add(at), count);
                }
                let mut state = F::group(values);
                // The states are stored as whole vectors, because a load right after a masked store would stall.
                if row > 0 {
                    state = F::merge(states.read::<L, F>(at, L::COUNT), state, [row as f64, N as f64]);
                }
                states.write::<L, F>(at, L::COUNT, state);
            }
        },
    );
}

/// # Safety
/// Both arguments hold a state of `F` for each of `lines`.
unsafe fn merge<L: Lanes, F: Fold<L>>([earlier, later]: [States; 2], lines: usize, counts: [f64; 2]) {
    L::compiled(
        #[inline(always)]
        move || {
            for at in (0..lines).step_by(L::COUNT) {
                // SAFETY: `at` is below `lines`, and both sets of states are padded to whole vectors.
                unsafe {
                    let (first, second) = (earlier.read::<L, F>(at, L::COUNT), later.read::<L, F>(at, L::COUNT));
                    earlier.write::<L, F>(at, L::COUNT, F::merge(first, second, counts));
                }
            }
        },
    )
}

/// # Safety
/// `states` holds a state of `F` for each of `lines`.
unsafe fn finish<L: Lanes, F: Fold<L>>(states: States, lines: usize, divisor: Option<f64>) {
    if !F::IS_PAIR && divisor.is_none() {
        return;
    }
    L::compiled(
        #[inline(always)]
        move || {
            for at in (0..lines).step_by(L::COUNT) {
                // SAFETY: `at` is below `lines`, and the states are padded to whole vectors.
                unsafe {
                    let mut result = F::finish(states.read::<L, F>(at, L::COUNT), lines - at);
                    if let Some(divisor) = divisor {
                        result = result / L::of(divisor);
                    }
                    result.write(states.0[0].cast::<L::Item>().add(at), L::COUNT);
                }
            }
        },
    )
}
