//! Calls the kernels of attention.

use super::call::{Call, View};
use crate::backend::cpu::tuned::attention::{self, Attention, Head, Mask};
use crate::layout::Walk;
use crate::{Result, op};

impl Call<'_> {
    pub fn attention(&self, family: &op::Attention) -> Option<Result<()>> {
        let (q, k, v, mask) = (self.inputs[0], self.inputs[1], self.inputs[2], self.inputs.get(3).copied());
        let (size, value_size) = (q.inner_axis(0).0, v.inner_axis(0).0);
        if size.max(value_size) > attention::MAX_HEAD_SIZE {
            return None;
        }
        let matrices = [q.matrices()?, k.matrices()?, v.matrices()?];
        let heads = Walk::new(&[q, k, v, mask.unwrap_or(q)].map(View::batch).each_ref());
        let head = |head| {
            let at = heads.locate(head);
            let [q, k, v] = [0, 1, 2].map(|view| matrices[view].offset(at[view] as isize));
            let mask = mask.map(|mask| match mask.matrices() {
                Some(added) => Mask::Added(added.offset(at[3] as isize)),
                None => Mask::Keep(mask.address(at[3]), [mask.inner_axis(1).1, mask.inner_axis(0).1]),
            });
            Head { q, k, v, mask }
        };
        let attention = Attention {
            op: self.name,
            heads: heads.len(),
            group: q.inner_axis(2).0,
            queries: q.inner_axis(1).0,
            keys: k.inner_axis(1).0,
            size,
            value_size,
            scale: family.scale as f32,
            causal: family.causal,
            head: &head,
            output: self.target(value_size),
        };
        // SAFETY: see `Call`. The keys, the values and a float mask have the dtype of the queries.
        Some(unsafe { attention.compute(self.engine) })
    }
}
