//! The loops that take a block of lines to a state for each, and the table of them for each reduction and dtype.

use super::folds::{self, Fold, State};
use super::search;
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::block::Grid;
use crate::backend::cpu::tuned::lanes::{Integer, Lanes, Real, each_group};
use crate::backend::cpu::tuned::simd::with_vector;
use crate::op::{Reduction, Statistic};

/// The rows that are read together when lines lie side by side.
const GROUP: usize = 8;

/// Part of some lines, in the dtype that they are computed in.
#[derive(Clone, Copy)]
pub(super) struct Leaf {
    /// It has adjacent columns.
    pub elements: Grid,
    pub lines: usize,
    pub len: usize,
    /// The position in each line of the first element.
    pub first: usize,
}

/// A state for each line, as two arrays.
#[derive(Clone, Copy)]
pub(super) struct States(pub [*mut u8; 2]);

impl States {
    #[inline(always)]
    unsafe fn read<L: Lanes, F: Fold<L>>(self, at: usize, count: usize) -> State<L> {
        // SAFETY: the caller has these states.
        unsafe {
            let first = L::read(self.0[0].cast::<L::Item>().add(at), count);
            [first, if F::IS_PAIR { L::read(self.0[1].cast::<L::Item>().add(at), count) } else { first }]
        }
    }

    #[inline(always)]
    unsafe fn write<L: Lanes, F: Fold<L>>(self, at: usize, count: usize, state: State<L>) {
        // SAFETY: the caller has room for these states.
        unsafe {
            state[0].write(self.0[0].cast::<L::Item>().add(at), count);
            if F::IS_PAIR {
                state[1].write(self.0[1].cast::<L::Item>().add(at), count);
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Kernels {
    /// What the elements are computed in.
    pub(super) dtype: DType,
    /// The most elements of a line that `along` sums accurately, or that stay in cache if it sweeps them twice.
    pub(super) leaf_len: usize,
    /// The multiply-adds that take as long as an element.
    pub(super) cost: usize,
    /// For a leaf whose rows are its lines.
    pub(super) along: unsafe fn(Leaf, States),
    /// For a leaf whose columns are its lines.
    pub(super) across: unsafe fn(Leaf, States),
    /// Takes the later states of this many lines into the earlier ones, given the elements behind each.
    pub(super) merge: unsafe fn([States; 2], usize, [f64; 2]),
    /// Puts the results of this many lines in the first array of their states, over a divisor if there is one.
    pub(super) finish: unsafe fn(States, usize, Option<f64>),
    /// The dtype of those results.
    pub(super) results: DType,
}

impl Kernels {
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
            Reduction::Min => Self::new::<L, folds::Least>(dtype),
            Reduction::Max => Self::new::<L, folds::Greatest>(dtype),
            Reduction::Any => Self::new::<L, folds::Any>(dtype),
            Reduction::All => Self::new::<L, folds::All>(dtype),
            Reduction::ArgMin => search::kernels::<L, false>(dtype),
            Reduction::ArgMax => search::kernels::<L, true>(dtype),
        }
    }

    fn statistic<L: Real>(statistic: Statistic, dtype: DType) -> Self {
        match statistic {
            Statistic::Variance { .. } => Self { cost: 8, ..Self::new::<L, folds::Spread>(dtype) },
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

unsafe fn along<L: Lanes, F: Fold<L>>(leaf: Leaf, states: States) {
    L::compiled(
        #[inline(always)]
        move || {
            for line in 0..leaf.lines {
                // SAFETY: the leaf has the line, and there is room for its state.
                unsafe { states.write::<L, F>(line, 1, F::line(leaf.elements.row(line), leaf.len)) };
            }
        },
    )
}

unsafe fn across<L: Lanes, F: Fold<L>>(leaf: Leaf, states: States) {
    L::compiled(
        #[inline(always)]
        move || {
            let whole = leaf.len - leaf.len % GROUP;
            // SAFETY: the leaf has these rows.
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

/// Takes `N` rows into the states of the rows before them.
#[inline(always)]
unsafe fn take_rows<L: Lanes, F: Fold<L>, const N: usize>(leaf: Leaf, row: usize, states: States) {
    each_group::<L>(
        leaf.lines,
        #[inline(always)]
        |at, count| {
            let mut values = [L::of(0.0); N];
            // SAFETY: the leaf has these elements, and there is room for their states.
            unsafe {
                for (index, value) in values.iter_mut().enumerate() {
                    *value = L::read(leaf.elements.row::<L::Item>(row.wrapping_add(index)).add(at), count);
                }
                let mut state = F::group(values);
                // The states are padded to whole groups, which spares a narrow leaf the wait for a masked store.
                if row > 0 {
                    state = F::merge(states.read::<L, F>(at, L::COUNT), state, [row as f64, N as f64]);
                }
                states.write::<L, F>(at, L::COUNT, state);
            }
        },
    );
}

unsafe fn merge<L: Lanes, F: Fold<L>>([earlier, later]: [States; 2], lines: usize, counts: [f64; 2]) {
    L::compiled(
        #[inline(always)]
        move || {
            for at in (0..lines).step_by(L::COUNT) {
                // SAFETY: both have these states, padded to whole groups.
                unsafe {
                    let (first, second) = (earlier.read::<L, F>(at, L::COUNT), later.read::<L, F>(at, L::COUNT));
                    earlier.write::<L, F>(at, L::COUNT, F::merge(first, second, counts));
                }
            }
        },
    )
}

unsafe fn finish<L: Lanes, F: Fold<L>>(states: States, lines: usize, divisor: Option<f64>) {
    if !F::IS_PAIR && divisor.is_none() {
        return;
    }
    L::compiled(
        #[inline(always)]
        move || {
            for at in (0..lines).step_by(L::COUNT) {
                // SAFETY: it has these states, padded to whole groups.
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
