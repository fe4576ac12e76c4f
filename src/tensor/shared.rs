//! Shared ownership whose allocations are used again, so that a steady loop of ops makes none.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;
use std::thread::LocalKey;

/// The most allocations that a thread keeps for each type.
const MAX_SPARE: usize = 256;

/// A thread's vacant allocations.
pub(super) type Spare<T> = RefCell<Vec<Arc<Option<T>>>>;

pub(super) trait Reusable: Sized + 'static {
    fn spare() -> &'static LocalKey<Spare<Self>>;

    /// Lets go of all that the value holds. What is left in `slot` goes to the allocation's next owner.
    fn vacate(slot: &mut Option<Self>) {
        *slot = None;
    }
}

/// An `Arc` that, when its last holder drops it, leaves its allocation with that thread. Until then, neither option is empty.
pub(super) struct Shared<T: Reusable>(Option<Arc<Option<T>>>);

impl<T: Reusable> Shared<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self::reusing(|slot| *slot = Some(value))
    }

    /// `fill` must leave a value in the slot, which has what [`Reusable::vacate`] left or nothing.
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

    /// Whether nothing else seems to hold it. It is a plain load, with no write to a line that other threads read.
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
        // A thread that is exiting has nowhere to keep it.
        let _ = T::spare().try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MAX_SPARE {
                spare.extend(self.0.take());
            }
        });
    }
}

/// [`Reusable::spare`], for the type that is named.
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
