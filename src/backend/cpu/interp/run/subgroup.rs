//! The instructions that look across lanes. A subgroup is a run of [`SUBGROUP_LANES`] of them.

use naga::CollectiveOperation as Extent;

use super::mask::Mask;
use super::value::{Lanes, Value};
use crate::backend::cpu::interp::SUBGROUP_LANES;
use crate::backend::cpu::interp::lane_op::LaneOp;

impl Lanes {
    /// Folds `op` over the lanes of each subgroup that are on, in order.
    pub fn combine(
        &mut self,
        op: &LaneOp,
        extent: Extent,
        [value, nothing]: [&Value; 2],
        mask: &Mask,
        wide: bool,
    ) -> Value {
        let (count, nothing) = (self.count, nothing.lane(0, wide));
        let mut results = [0; SUBGROUP_LANES];
        self.collect(wide, |lane| {
            if lane % SUBGROUP_LANES == 0 {
                let mut total = None;
                for (member, result) in (lane..count).zip(&mut results) {
                    let before = total;
                    if mask.lanes.lane(member, false) != 0 {
                        let own = value.lane(member, wide);
                        total = Some(total.map_or(own, |total| (op.one)([total, own, 0])));
                    }
                    *result = if extent == Extent::ExclusiveScan { before } else { total }.unwrap_or(nothing);
                }
                if extent == Extent::Reduce {
                    results.fill(total.unwrap_or(nothing));
                }
            }
            results[lane % SUBGROUP_LANES]
        })
    }

    /// For each lane, the value in the lane of its subgroup that `source` names, or zero if that one is off.
    pub fn shuffle(&mut self, value: &Value, source: &Value, mask: &Mask, wide: bool) -> Value {
        let count = self.count;
        self.collect(wide, |lane| {
            let member = lane - lane % SUBGROUP_LANES + source.lane(lane, false) as usize % SUBGROUP_LANES;
            if member < count && mask.lanes.lane(member, false) != 0 { value.lane(member, wide) } else { 0 }
        })
    }
}
