//! The happens-before relation of checked mode: whether a barrier orders an earlier access before the present one.

use crate::backend::cpu::interp::SUBGROUP_LANES;

/// Identifies an access by its invocation and by the numbers of barriers that the invocation had passed. Invocations
/// are counted from 1 over the launch, and 0 means that there was no access.
#[derive(Clone, Copy, Default)]
pub(super) struct AccessStamp {
    pub invocation: u64,
    pub barriers: u32,
    pub subgroup_barriers: u32,
}

/// An access in the running batch. A batch with barriers is a single workgroup, so its barriers order only the
/// invocations from `first_invocation` on.
#[derive(Clone, Copy)]
pub(super) struct CurrentAccess {
    pub stamp: AccessStamp,
    pub first_invocation: u64,
}

impl CurrentAccess {
    pub fn races(self, earlier: AccessStamp) -> bool {
        earlier.invocation != self.stamp.invocation
            && !self.follows_workgroup_barrier(earlier)
            && !self.follows_subgroup_barrier(earlier)
    }

    /// Records this access among the two that stand for all accesses of one kind to a word.
    ///
    /// Two are enough if every later access that races with any of them races with one of the two. So they are from
    /// different subgroups where possible, and otherwise from two invocations since their subgroup's last barrier.
    pub fn record_in(self, [first, second]: &mut [AccessStamp; 2]) {
        if second.invocation != 0
            && !self.follows_workgroup_barrier(*first)
            && self.subgroup(*first) != self.subgroup(*second)
        {
            return;
        }
        if self.follows_workgroup_barrier(*first) || self.follows_subgroup_barrier(*first) {
            (*first, *second) = (self.stamp, AccessStamp::default());
        } else if first.invocation != self.stamp.invocation {
            *second = self.stamp;
        }
    }

    fn follows_workgroup_barrier(self, earlier: AccessStamp) -> bool {
        earlier.invocation == 0
            || earlier.invocation >= self.first_invocation && earlier.barriers != self.stamp.barriers
    }

    fn follows_subgroup_barrier(self, earlier: AccessStamp) -> bool {
        earlier.subgroup_barriers != self.stamp.subgroup_barriers && self.subgroup(earlier) == self.subgroup(self.stamp)
    }

    fn subgroup(self, stamp: AccessStamp) -> Option<u64> {
        stamp.invocation.checked_sub(self.first_invocation).map(|lane| lane / SUBGROUP_LANES as u64)
    }
}
