//! The innermost loop for any arithmetic: a tile of sums stays in registers while it steps along k.
//!
//! Each step loads a row of a panel's cells, broadcasts one word from each row of the left operand, and multiplies
//! every pair. `tile_kernel!` builds that loop from the four instructions that differ between arithmetics.

use std::hint::black_box;

use crate::backend::cpu::tuned::matmul::driver::TILE_ROWS;
use crate::backend::cpu::tuned::simd::Unaligned;

/// One arithmetic in one instruction set. It must be chosen only on a CPU that runs it.
pub(super) struct TileKernel {
    /// The elements along k in one word, and in one cell.
    pub k_group: usize,
    pub word_bytes: usize,
    pub cell_bytes: usize,
    pub sum_bytes: usize,
    /// The cells in a vector, and the vectors in a row of a panel.
    pub lanes: usize,
    pub vectors: usize,
    pub multiply: unsafe fn(&Strip),
}

/// `sums (+)= words × panels`, for up to [`TILE_ROWS`] rows. The strides count bytes.
pub(super) struct Strip {
    pub words: *const u8,
    pub word_stride: isize,
    pub rows: usize,
    pub panels: *const u8,
    pub panel_stride: usize,
    pub columns: usize,
    /// The words in each row.
    pub steps: usize,
    /// The rows of sums are padded to whole vectors.
    pub sums: *mut u8,
    pub sum_stride: usize,
    pub accumulate: bool,
}

/// The instructions of one arithmetic. All-zero bits must be a valid `Factors`, and a `Sums` of zeros.
pub(super) trait Arithmetic {
    type Word: Copy;
    /// A cell for each lane.
    type Cells: Copy;
    /// Words or cells in a register, as the multiplication takes them.
    type Factors: Copy;
    type Sums: Copy;
    const LANES: usize;

    /// # Safety
    /// The CPU has this arithmetic's instructions.
    unsafe fn splat(word: Self::Word) -> Self::Factors;
    /// # Safety
    /// The CPU has this arithmetic's instructions.
    unsafe fn widen(cells: Self::Cells) -> Self::Factors;
    /// # Safety
    /// The CPU has this arithmetic's instructions.
    unsafe fn add_product(sums: Self::Sums, left: Self::Factors, right: Self::Factors) -> Self::Sums;
    /// # Safety
    /// The CPU has this arithmetic's instructions.
    unsafe fn add(sums: Self::Sums, others: Self::Sums) -> Self::Sums;
}

/// Defines a static [`TileKernel`] from the methods of an [`Arithmetic`].
macro_rules! tile_kernel {
    (
        $(#[$features:meta])?
        $name:ident: $vectors:literal vectors of $lanes:literal lanes, k_group $k_group:literal;
        splat($word:ident: $Word:ty) -> $Factors:ty = $splat:expr;
        widen($cells:ident: $Cells:ty) = $widen:expr;
        add_product($sums:ident: $Sums:ty, $left:ident, $right:ident) = $add_product:expr;
        add = $add:expr;
    ) => {
        pub static $name: super::TileKernel = {
            use super::tile::{Arithmetic, Strip};
            struct Instructions;
            #[allow(unsafe_op_in_unsafe_fn, reason = "the intrinsics have the methods' contract")]
            impl Arithmetic for Instructions {
                type Word = $Word;
                type Cells = $Cells;
                type Factors = $Factors;
                type Sums = $Sums;
                const LANES: usize = $lanes;
                #[inline(always)]
                unsafe fn splat($word: $Word) -> $Factors {
                    $splat
                }
                #[inline(always)]
                unsafe fn widen($cells: $Cells) -> $Factors {
                    $widen
                }
                #[inline(always)]
                unsafe fn add_product($sums: $Sums, $left: $Factors, $right: $Factors) -> $Sums {
                    $add_product
                }
                #[inline(always)]
                unsafe fn add(sums: $Sums, others: $Sums) -> $Sums {
                    $add(sums, others)
                }
            }
            /// # Safety
            /// The conditions of [`Strip::multiply`] hold.
            $(#[$features])?
            unsafe fn multiply(strip: &Strip) {
                // SAFETY: the caller vouches for the strip, and for the features that this function enables.
                unsafe { strip.multiply::<Instructions, $vectors>() }
            }
            super::TileKernel {
                k_group: $k_group,
                word_bytes: size_of::<$Word>(),
                cell_bytes: size_of::<$Cells>() / $lanes,
                sum_bytes: size_of::<$Sums>() / $lanes,
                lanes: $lanes,
                vectors: $vectors,
                multiply,
            }
        };
    };
}
pub(super) use tile_kernel;

impl Strip {
    /// # Safety
    /// The three matrices have their sizes, no other thread uses the sums, and the CPU runs the arithmetic. A row of a
    /// panel has `PANEL` vectors.
    #[inline(always)]
    pub unsafe fn multiply<A: Arithmetic, const PANEL: usize>(&self) {
        let (mut vector, vectors) = (0, self.columns.div_ceil(A::LANES));
        while vector < vectors {
            // SAFETY: each arm takes at most the vectors that are left, and stays within one panel.
            vector += unsafe {
                if vectors - vector >= PANEL {
                    self.column::<A, PANEL, PANEL>(vector)
                } else {
                    self.column::<A, PANEL, 1>(vector)
                }
            };
        }
    }

    /// Computes `N` vectors of each row, from this one on. Returns `N`.
    ///
    /// # Safety
    /// The conditions of [`Self::multiply`] hold, and those vectors are in one of the strip's panels.
    #[inline(always)]
    unsafe fn column<A: Arithmetic, const PANEL: usize, const N: usize>(&self, vector: usize) -> usize {
        let mut row = 0;
        while row < self.rows {
            // SAFETY: each arm takes at most the rows that are left.
            row += unsafe {
                match self.rows - row {
                    1 => self.tile::<A, PANEL, 1, N>(row, vector),
                    4 | 5 => self.tile::<A, PANEL, 4, N>(row, vector),
                    TILE_ROWS => self.tile::<A, PANEL, TILE_ROWS, N>(row, vector),
                    _ => self.tile::<A, PANEL, 2, N>(row, vector),
                }
            };
        }
        N
    }

    /// Computes `N` vectors of `ROWS` rows. Returns `ROWS`.
    ///
    /// # Safety
    /// The conditions of [`Self::column`] hold, and the strip has those rows.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn tile<A: Arithmetic, const PANEL: usize, const ROWS: usize, const N: usize>(
        &self,
        first_row: usize,
        first_vector: usize,
    ) -> usize {
        let line = |row: usize| self.words.wrapping_offset((first_row + row) as isize * self.word_stride).cast();
        // Without `black_box`, the optimiser would derive each row's address from the last, in a chain of additions.
        let lines: [*const Unaligned<A::Word>; ROWS] = black_box(std::array::from_fn(line));
        let panel = self.panels.wrapping_add(first_vector / PANEL * self.panel_stride);
        let mut cells = panel.cast::<Unaligned<A::Cells>>().wrapping_add(first_vector % PANEL);
        // SAFETY: the tile lies within the strip, and zeros are valid numbers.
        unsafe {
            let mut sums = [[std::mem::zeroed::<A::Sums>(); N]; ROWS];
            for step in 0..self.steps {
                let mut right = [std::mem::zeroed::<A::Factors>(); N];
                for vector in 0..N {
                    right[vector] = A::widen(cells.wrapping_add(vector).read().0);
                }
                for row in 0..ROWS {
                    let left = A::splat(lines[row].wrapping_add(step).read().0);
                    for vector in 0..N {
                        sums[row][vector] = A::add_product(sums[row][vector], left, right[vector]);
                    }
                }
                cells = cells.wrapping_add(PANEL);
            }
            let (first, sum_stride, accumulate) = (self.sums, self.sum_stride, self.accumulate);
            for row in 0..ROWS {
                let line = first.wrapping_add((first_row + row) * sum_stride).cast::<Unaligned<A::Sums>>();
                for vector in 0..N {
                    let at = line.wrapping_add(first_vector + vector);
                    let sum = sums[row][vector];
                    at.write(Unaligned(if accumulate { A::add(at.read().0, sum) } else { sum }));
                }
            }
        }
        ROWS
    }
}
