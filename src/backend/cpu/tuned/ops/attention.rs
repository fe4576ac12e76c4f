//! Runs an attention op: finds each group's matrices in the operands' views, and calls the kernels.

use super::call::{TunedOp, View};
use crate::backend::cpu::tuned::attention::{self, Attention, ByHead, Group, Mask};
use crate::layout::Walk;
use crate::{Result, op};

impl TunedOp<'_> {
    pub fn attention(&self, family: &op::Attention) -> Option<Result<()>> {
        let (q, k, v, masks) = (self.inputs[0], self.inputs[1], self.inputs[2], &self.inputs[3..]);
        let (size, value_size) = (q.inner_axis(0).0, v.inner_axis(0).0);
        let (key_heads, (heads, head_stride)) = (q.inner_axis(3).0, q.inner_axis(2));
        let (matrices, output) = ([q.base_matrix()?, k.base_matrix()?, v.base_matrix()?], self.output.first_matrix()?);
        if size.max(value_size) > attention::MAX_HEAD_SIZE || output.column_stride != 1 {
            return None;
        }
        let [output_head_stride, output_batch_stride] = [2, 3].map(|depth| self.output.inner_axis(depth).1);
        let groups = [q, k, v, *masks.first().unwrap_or(&q)].map(|view: View| view.layout.select(0..2));
        let groups = Walk::new(&groups.each_ref());
        let group = |group| {
            let at = groups.locate(group);
            let [q, k, v] = [0, 1, 2].map(|view| matrices[view].offset(at[view] as isize));
            let mut masks_from_last = masks.iter().rev().map(|mask| {
                // All masks have the same strides, so the walk over the first one locates the others too.
                let start = at[3].wrapping_sub(masks[0].layout.offset).wrapping_add(mask.layout.offset);
                let fill = (!mask.dtype.is_float()).then_some(family.fill as f32);
                Mask { values: ByHead(mask.matrix_at(start), mask.inner_axis(2).1), fill }
            });
            let (mask, earlier_mask) = (masks_from_last.next(), masks_from_last.next());
            let (batch, head) = ((group / key_heads) as isize, (group % key_heads * heads) as isize);
            let output = output.offset(batch * output_batch_stride + head * output_head_stride);
            Group { q: ByHead(q, head_stride), k, v, earlier_mask, mask, output: ByHead(output, output_head_stride) }
        };
        let attention = Attention {
            op: self.name,
            groups: groups.len(),
            heads,
            queries: q.inner_axis(1).0,
            keys: k.inner_axis(1).0,
            size,
            value_size,
            scale: family.scale as f32,
            query_scale: family.query_scale as f32,
            causal: family.causal,
            undefined_rows: family.undefined_rows,
            skips_hidden_values: family.skips_hidden_values(),
            group: &group,
            temporary: &|bytes| self.temporary(bytes),
        };
        // SAFETY: every size and stride comes from a view that lies within its buffer, and the op's constructor has
        // checked that the shapes agree. Groups have disjoint rows of the output, which has no other user.
        Some(unsafe { attention.compute(self.engine) })
    }
}
