//! A strided matrix of any type behind a raw pointer.

/// Its user knows the sizes. The steps count elements.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu::tuned) struct Grid<T> {
    pub start: *const T,
    pub row_step: isize,
    pub column_step: isize,
}

// SAFETY: it is only an address; whoever goes through it vouches that no write meets another access.
unsafe impl<T> Sync for Grid<T> {}

impl<T: Copy> Grid<T> {
    /// The part from this element on.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset =
            (row as isize).wrapping_mul(self.row_step).wrapping_add((column as isize).wrapping_mul(self.column_step));
        Self { start: self.start.wrapping_offset(offset), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { row_step: self.column_step, column_step: self.row_step, ..self }
    }

    /// # Safety
    /// The element exists.
    #[inline(always)]
    pub unsafe fn get(self, row: usize, column: usize) -> T {
        // SAFETY: the contract is the same.
        unsafe { *self.at(row, column).start }
    }

    /// The start of a row.
    ///
    /// # Safety
    /// The columns are adjacent, and those elements exist.
    #[inline(always)]
    pub unsafe fn row<'a>(self, row: usize, len: usize) -> &'a [T] {
        // SAFETY: the contract is the same.
        unsafe { std::slice::from_raw_parts(self.at(row, 0).start, len) }
    }

    /// # Safety
    /// As for [`Self::row`], and the memory may be written and has no other user.
    #[inline(always)]
    pub unsafe fn row_mut<'a>(self, row: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the contract is the same.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0).start.cast_mut(), len) }
    }

    /// Calls `visit` with each of `others` and the element beside it in the first row, in a loop that can be
    /// vectorised where the columns are adjacent or broadcast.
    ///
    /// # Safety
    /// The row is as long, and not empty.
    #[inline(always)]
    pub unsafe fn beside<Other>(self, others: &mut [Other], mut visit: impl FnMut(&mut Other, T)) {
        // SAFETY: the contract is the same.
        unsafe {
            if self.column_step == 1 {
                for (&element, other) in self.row(0, others.len()).iter().zip(others) {
                    visit(other, element);
                }
            } else if self.column_step == 0 {
                let element = *self.start;
                others.iter_mut().for_each(|other| visit(other, element));
            } else {
                for (column, other) in others.iter_mut().enumerate() {
                    visit(other, self.get(0, column));
                }
            }
        }
    }
}
