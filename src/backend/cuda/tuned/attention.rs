//! Fused attention, by tiles of queries or a query at a time.

use super::Job;
use super::call::{Call, words};
use super::lines::{Lines, wide};
use super::source::File;
use crate::Result;
use crate::layout::Walk;
use crate::op::{Attention, Limits};

/// With no more queries than this, most of a tile would be padding.
const FEW_QUERIES: usize = 4;
/// A block sums over all keys. The shader cuts more than this into parts, which keeps sums accurate and blocks short.
const MAX_KEYS: usize = 16_384;

pub(super) fn run(job: &Job, family: &Attention) -> Result<bool> {
    let (inputs, mask) = (&job.op.inputs, job.op.inputs.get(3));
    let [q, k, v] = [0, 1, 2].map(|input| Lines::new(&inputs[input], 3, 4, input));
    let head = q.len.max(v.len).next_power_of_two().max(32);
    let (file, queries_per_block, width, pair_work) = match q.count {
        ..=FEW_QUERIES => (File::AttentionDecode, 1, wide(q.dtype), Limits::ELEMENT_WORK),
        _ => (File::AttentionTiles, if head > 64 { 32 } else { 64 }, 4, 1),
    };
    let Some(kernel) = file.specialised([q.dtype; 2], head).filter(|_| k.count <= MAX_KEYS) else {
        return Ok(false);
    };
    let heads = [&inputs[0], &inputs[1], &inputs[2], mask.unwrap_or(&inputs[0])].map(|spec| spec.layout.select(0..3));
    let heads = Walk::new(&heads.each_ref());
    let mask_step = |axis: usize| mask.map_or(0, |mask| mask.layout.strides[axis]);
    let masks = Attention::masks(job.op).map(|input| input.map_or(0, |input| job.inputs[input]));
    let bits = |number: f64| (number as f32).to_bits() as isize;
    let scoring = [
        Attention::last_mask_shift(job.op) as isize,
        mask_step(3),
        mask_step(4),
        family.causal.into(),
        q.count as isize,
        k.count as isize,
        bits(family.scale),
        bits(family.query_scale),
        bits(family.fill),
        family.undefined_rows as isize,
    ];
    let call = Call::new(kernel)
        .pointer(job.inputs[0])
        .pointer(job.inputs[1])
        .pointer(job.inputs[2])
        .pointer(job.output)
        .structure(&q.words(&heads, width))
        .structure(&k.words(&heads, width))
        .structure(&v.words(&heads, width))
        .walk(&heads)
        .structure(&words(&masks, &scoring));
    let blocks = heads.len() * q.count.div_ceil(queries_per_block);
    let work = blocks as u64 * (queries_per_block * k.count * 2 * head) as u64 * pair_work;
    // SAFETY: the arguments describe the op's operands.
    unsafe { call.launch(job.cuda, blocks, work)? };
    Ok(true)
}
