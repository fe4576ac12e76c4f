//! Who touched a word and when, and whether a barrier orders that before a later touch.

use crate::backend::cpu::interp::SUBGROUP_LANES;

/// An invocation, counted from 1 over the launch, and the barriers that it had passed when it touched a word.
#[derive(Clone, Copy, Default)]
pub(super) struct Visit {
    pub invocation: u64,
    pub barriers: u32,
    pub subgroup_barriers: u32,
}

/// A visit in the running batch. A batch with barriers is one workgroup, and they order no other's invocations.
#[derive(Clone, Copy)]
pub(super) struct Present {
    pub visit: Visit,
    pub first_invocation: u64,
}

impl Present {
    pub fn races(self, earlier: Visit) -> bool {
        earlier.invocation != self.visit.invocation && !self.workgroup_waited(earlier) && !self.subgroup_waited(earlier)
    }

    /// Two of those who touch a word in one way are enough, if whoever races with any races with one of them.
    /// So they are of two subgroups where they can be, and else two invocations since their subgroup last waited.
    pub fn join(self, [first, second]: &mut [Visit; 2]) {
        if second.invocation != 0 && !self.workgroup_waited(*first) && self.subgroup(*first) != self.subgroup(*second) {
            return;
        }
        if self.workgroup_waited(*first) || self.subgroup_waited(*first) {
            (*first, *second) = (self.visit, Visit::default());
        } else if first.invocation != self.visit.invocation {
            *second = self.visit;
        }
    }

    fn workgroup_waited(self, earlier: Visit) -> bool {
        earlier.invocation == 0
            || earlier.invocation >= self.first_invocation && earlier.barriers != self.visit.barriers
    }

    fn subgroup_waited(self, earlier: Visit) -> bool {
        earlier.subgroup_barriers != self.visit.subgroup_barriers && self.subgroup(earlier) == self.subgroup(self.visit)
    }

    fn subgroup(self, visit: Visit) -> Option<u64> {
        visit.invocation.checked_sub(self.first_invocation).map(|lane| lane / SUBGROUP_LANES as u64)
    }
}
