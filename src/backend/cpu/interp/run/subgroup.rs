//! The instructions that read other lanes. A subgroup is [`SUBGROUP_LANES`] adjacent lanes.

use naga::CollectiveOperation as Extent;

use super::mask::Mask;
use super::value::{LaneExecutor, Value};
use crate::backend::cpu::interp::SUBGROUP_LANES;
use crate::backend::cpu::interp::lane_op::LaneOp;

impl LaneExecutor {
    /// Reduces or scans `value` with `op`, over the active lanes of each subgroup in order.
    pub fn subgroup_fold(
        &mut self,
        op: &LaneOp,
        extent: Extent,
        [value, identity]: [&Value; 2],
        mask: &Mask,
        wide: bool,
    ) -> Value {
        let (count, identity) = (self.count, identity.lane(0, wide));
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
                    *result = if extent == Extent::ExclusiveScan { before } else { total }.unwrap_or(identity);
                }
                if extent == Extent::Reduce {
                    results.fill(total.unwrap_or(identity));
                }
            }
            results[lane % SUBGROUP_LANES]
        })
    }

    /// Gives each lane the value in the lane of its subgroup that `source` names, or zero if that lane is inactive.
    pub fn shuffle(&mut self, value: &Value, source: &Value, mask: &Mask, wide: bool) -> Value {
        let count = self.count;
        self.collect(wide, |lane| {
            let member = lane - lane % SUBGROUP_LANES + source.lane(lane, false) as usize % SUBGROUP_LANES;
            if member < count && mask.lanes.lane(member, false) != 0 { value.lane(member, wide) } else { 0 }
        })
    }
}
