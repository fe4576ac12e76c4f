//! An `Arc` whose allocations are recycled through a per-thread free list, so that a steady loop of ops makes no heap
//! allocation. `docs/devices.md` promises that for the CPU, and `tests/devices/steady.rs` checks it.
//!
//! It also makes small elementwise ops faster, since a recycled pending chain keeps its vectors' capacity. On 16 F32
//! elements, an evaluated add took 0.85 µs with the free list and 1.01 µs with a plain `Arc`, and a chain of 8 ops took
//! 3.9 µs and 5.8 µs. A 16×16 matmul, a softmax and a view were within 2%. These are medians of 101 interleaved rounds
//! of 3,000 calls on one thread, in one `opt-level = 2` build for x86-64 Linux with a switch to bypass the list.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;
use std::thread::LocalKey;

/// The most allocations that a thread keeps for each type.
const MAX_SPARE: usize = 256;

/// A thread's free list.
pub(super) type Spare<T> = RefCell<Vec<Arc<Option<T>>>>;

/// A type whose allocations are recycled.
pub(super) trait Reusable: Sized + 'static {
    fn spare() -> &'static LocalKey<Spare<Self>>;

    /// Releases whatever the value holds. What this leaves in `slot` is passed to the allocation's next owner.
    fn vacate(slot: &mut Option<Self>) {
        *slot = None;
    }
}

/// An `Arc` whose last holder puts the allocation on its own thread's free list. Both options are `Some` until then.
pub(super) struct Shared<T: Reusable>(Option<Arc<Option<T>>>);

impl<T: Reusable> Shared<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self::reusing(|slot| *slot = Some(value))
    }

    /// Takes an allocation from the free list, or makes one. `fill` must leave a value in the slot, which holds either
    /// nothing or what [`Reusable::vacate`] left.
    #[inline]
    pub fn reusing(fill: impl FnOnce(&mut Option<T>)) -> Self {
        let spare = T::spare().try_with(|spare| spare.borrow_mut().pop());
        let mut allocation = spare.ok().flatten().unwrap_or_default();
        fill(Arc::get_mut(&mut allocation).unwrap_or_else(|| unreachable!("a spare allocation has no other holder")));
        Self(Some(allocation))
    }

    /// The value, if nothing else holds it.
    #[inline]
    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.slot()?.as_mut()
    }

    pub fn is(&self, other: &Self) -> bool {
        std::ptr::eq::<T>(&**self, &**other)
    }

    /// A cheap check that there is no other holder. Unlike `Arc::get_mut` it is a plain load, so it does not write to a
    /// cache line that other threads read. It is only a hint, which [`Self::get_mut`] confirms.
    #[inline]
    pub fn is_alone(&self) -> bool {
        self.0.as_ref().is_some_and(|allocation| Arc::strong_count(allocation) == 1)
    }

    #[inline]
    fn slot(&mut self) -> Option<&mut Option<T>> {
        if self.is_alone() { Arc::get_mut(self.0.as_mut()?) } else { None }
    }
}

impl<T: Reusable> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Reusable> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().and_then(Option::as_ref).unwrap_or_else(|| unreachable!("only a spare allocation is empty"))
    }
}

impl<T: Reusable> Drop for Shared<T> {
    fn drop(&mut self) {
        let Some(slot) = self.slot() else {
            return;
        };
        T::vacate(slot);
        // A thread that is exiting may have no free list any more, and then the allocation is freed.
        let _ = T::spare().try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MAX_SPARE {
                spare.extend(self.0.take());
            }
        });
    }
}

/// Implements [`Reusable::spare`] for a type. It is a macro because a thread-local cannot be generic.
macro_rules! spare {
    ($type:ty) => {
        fn spare() -> &'static std::thread::LocalKey<$crate::tensor::shared::Spare<Self>> {
            thread_local! {
                static SPARE: $crate::tensor::shared::Spare<$type> = const { std::cell::RefCell::new(Vec::new()) };
            }
            &SPARE
        }
    };
}
pub(super) use spare;
