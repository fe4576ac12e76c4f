//! The innermost loops, which hold a tile of sums in registers while the depth goes by, for any arithmetic.

use std::hint::black_box;

use super::PACKING_COST;
use crate::backend::cpu::tuned::simd::MAX_LANES;

/// Six rows of four vectors are 24 sums, which leaves 8 of 32 registers for the operands; of two, 12 and 4 of 16.
pub(super) const STRIP_ROWS: usize = 6;

/// One arithmetic in one instruction set. It is only handed out on a CPU that runs it.
pub(in crate::backend::cpu::tuned) struct Kernel {
    /// The elements of the depth in a step.
    pub(super) group: usize,
    pub(super) word_bytes: usize,
    pub(super) cell_bytes: usize,
    pub(super) sum_bytes: usize,
    pub(super) lanes: usize,
    /// In a row of a panel.
    pub(super) vectors: usize,
    pub(super) multiply: unsafe fn(&Strip),
}

impl Kernel {
    /// The columns of a panel.
    pub(super) fn width(&self) -> usize {
        self.lanes * self.vectors
    }

    pub(super) fn panel_bytes(&self, depth: usize) -> usize {
        depth.div_ceil(self.group) * self.width() * self.cell_bytes
    }

    /// The size of a whole right operand, once packed.
    pub fn packed_bytes(&self, depth: usize, columns: usize) -> usize {
        columns.div_ceil(self.width()) * self.panel_bytes(depth)
    }

    /// The F32 multiply-adds that take as long as a product.
    pub(super) fn cost(&self, rows: usize, columns: usize, depth: usize) -> usize {
        let words = columns.next_multiple_of(self.lanes) * self.sum_bytes / size_of::<f32>();
        (rows + PACKING_COST).saturating_mul(words).saturating_mul(depth / self.group + MAX_LANES)
    }
}

/// `sums (+)= words × panels`, for up to [`STRIP_ROWS`] rows. The steps between things count bytes.
pub(super) struct Strip {
    pub words: *const u8,
    pub word_step: isize,
    pub rows: usize,
    pub panels: *const u8,
    pub panel_step: usize,
    pub columns: usize,
    pub steps: usize,
    /// Its rows are padded to whole vectors.
    pub sums: *mut u8,
    pub row_step: usize,
    pub accumulate: bool,
}

/// What a kernel does with registers. All-zero bits are a `Sums` of zeros.
pub(super) trait Arithmetic {
    type Word: Copy;
    /// A cell for each lane.
    type Cells: Copy;
    type Factors: Copy;
    type Sums: Copy;
    const LANES: usize;

    /// The methods need a CPU that runs the kernel.
    unsafe fn splat(word: Self::Word) -> Self::Factors;
    unsafe fn widen(cells: Self::Cells) -> Self::Factors;
    unsafe fn add_product(sums: Self::Sums, left: Self::Factors, right: Self::Factors) -> Self::Sums;
    unsafe fn add(sums: Self::Sums, others: Self::Sums) -> Self::Sums;
}

/// Defines a static [`Kernel`] from the parts of an [`Arithmetic`].
macro_rules! kernel {
    (
        $(#[$features:meta])?
        $name:ident: $vectors:literal vectors of $lanes:literal lanes, $group:literal deep;
        splat($word:ident: $Word:ty) -> $Factors:ty = $splat:expr;
        widen($cells:ident: $Cells:ty) = $widen:expr;
        add_product($sums:ident: $Sums:ty, $left:ident, $right:ident) = $add_product:expr;
        add = $add:expr;
    ) => {
        pub(super) static $name: super::Kernel = {
            use super::kernel::{Arithmetic, Strip};
            struct Parts;
            #[allow(unsafe_op_in_unsafe_fn, reason = "the intrinsics have the methods' contract")]
            impl Arithmetic for Parts {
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
            $(#[$features])?
            unsafe fn multiply(strip: &Strip) {
                // SAFETY: the contract is the same.
                unsafe { strip.multiply::<Parts, $vectors>() }
            }
            super::Kernel {
                group: $group,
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
pub(super) use kernel;

/// Unlike `read_unaligned`, access through this has no checks that slow a kernel down under debug assertions.
#[repr(C, packed)]
struct Unaligned<T>(T);

impl Strip {
    /// # Safety
    /// The three matrices have their sizes, nothing else uses the sums, and the CPU runs the arithmetic.
    #[inline(always)]
    pub unsafe fn multiply<A: Arithmetic, const PANEL: usize>(&self) {
        let (mut vector, vectors) = (0, self.columns.div_ceil(A::LANES));
        while vector < vectors {
            // SAFETY: the contract is the same.
            vector += unsafe {
                if vectors - vector >= PANEL {
                    self.column::<A, PANEL, PANEL>(vector)
                } else {
                    self.column::<A, PANEL, 1>(vector)
                }
            };
        }
    }

    /// Computes `N` vectors of each row, and gives that number.
    #[inline(always)]
    unsafe fn column<A: Arithmetic, const PANEL: usize, const N: usize>(&self, vector: usize) -> usize {
        let mut row = 0;
        while row < self.rows {
            // SAFETY: the strip has these rows.
            row += unsafe {
                match self.rows - row {
                    1 => self.tile::<A, PANEL, 1, N>(row, vector),
                    STRIP_ROWS => self.tile::<A, PANEL, STRIP_ROWS, N>(row, vector),
                    _ => self.tile::<A, PANEL, 2, N>(row, vector),
                }
            };
        }
        N
    }

    /// Computes `N` vectors of `ROWS` rows, and gives the number of rows.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn tile<A: Arithmetic, const PANEL: usize, const ROWS: usize, const N: usize>(
        &self,
        first_row: usize,
        first_vector: usize,
    ) -> usize {
        let line = |row: usize| self.words.wrapping_offset((first_row + row) as isize * self.word_step).cast();
        // Hidden from the optimiser, which would otherwise derive each row from the last, in a chain of additions.
        let lines: [*const Unaligned<A::Word>; ROWS] = black_box(std::array::from_fn(line));
        let panel = self.panels.wrapping_add(first_vector / PANEL * self.panel_step);
        let mut cells = panel.cast::<Unaligned<A::Cells>>().wrapping_add(first_vector % PANEL);
        // SAFETY: the tile lies within the strip, and zeros are valid numbers.
        unsafe {
            let mut sums = [[std::mem::zeroed::<A::Sums>(); N]; ROWS];
            for step in 0..self.steps {
                let mut right = [std::mem::zeroed::<A::Factors>(); N];
                for vector in 0..N {
                    right[vector] = A::widen((*cells.wrapping_add(vector)).0);
                }
                for row in 0..ROWS {
                    let left = A::splat((*lines[row].wrapping_add(step)).0);
                    for vector in 0..N {
                        sums[row][vector] = A::add_product(sums[row][vector], left, right[vector]);
                    }
                }
                cells = cells.wrapping_add(PANEL);
            }
            let (first, row_step, accumulate) = (self.sums, self.row_step, self.accumulate);
            for row in 0..ROWS {
                let line = first.wrapping_add((first_row + row) * row_step).cast::<Unaligned<A::Sums>>();
                for vector in 0..N {
                    let at = line.wrapping_add(first_vector + vector);
                    (*at).0 = if accumulate { A::add((*at).0, sums[row][vector]) } else { sums[row][vector] };
                }
            }
        }
        ROWS
    }
}
