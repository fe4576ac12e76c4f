//! Fused attention: `attention_tiles.cu` for many queries, and `attention_decode.cu` for a few.

use super::BoundOp;
use super::launch::{KernelLaunch, words};
use super::lines::{Lines, vector_len};
use super::source::KernelFile;
use crate::Result;
use crate::layout::Walk;
use crate::op::{Attention, Limits};

/// One block sums over all the keys. More than this are left to the shader, which splits them to keep its sums accurate
/// and its workgroups short.
const MAX_KEYS: usize = 16_384;

pub(super) fn run(bound: &BoundOp, family: &Attention) -> Result<bool> {
    let (inputs, mask) = (&bound.op.inputs, bound.op.inputs.get(3));
    let [q, k, v] = [0, 1, 2].map(|input| Lines::new(&inputs[input], 3, 4, input));
    if mask.is_some() && ![crate::DType::Bool, q.dtype].contains(&inputs[inputs.len() - 1].dtype) {
        return Ok(false);
    }
    let head = q.len.max(v.len).next_power_of_two().max(32);
    let (file, queries_per_block, width, pair_work) = match q.count <= bound.tuning.decode_queries {
        true => (KernelFile::AttentionDecode, 1, vector_len(q.dtype), Limits::ELEMENT_WORK),
        false => (KernelFile::AttentionTiles, if head > 64 { 32 } else { 64 }, 4, 1),
    };
    let Some(kernel) = file.specialised([q.dtype; 2], head, bound.tuning).filter(|_| k.count <= MAX_KEYS) else {
        return Ok(false);
    };
    let heads = [&inputs[0], &inputs[1], &inputs[2], mask.unwrap_or(&inputs[0])].map(|spec| spec.layout.select(0..3));
    let heads = Walk::new(&heads.each_ref());
    let mask_stride = |axis: usize| mask.map_or(0, |mask| mask.layout.strides[axis]);
    let masks = Attention::masks(bound.op).map(|input| bound.address(input));
    let bits = |number: f64| (number as f32).to_bits() as isize;
    // The fields of `Scoring` in `attention.cuh` that follow its two pointers.
    let scoring = [
        Attention::last_mask_shift(bound.op) as isize,
        mask_stride(3),
        mask_stride(4),
        family.causal.into(),
        q.count as isize,
        k.count as isize,
        bits(family.scale),
        bits(family.query_scale),
        bits(family.fill),
        family.undefined_rows as isize,
    ];
    let launch = KernelLaunch::new(kernel)
        .pointer(bound.input_addresses[0])
        .pointer(bound.input_addresses[1])
        .pointer(bound.input_addresses[2])
        .pointer(bound.output_address)
        .structure(&q.words(&heads, width))
        .structure(&k.words(&heads, width))
        .structure(&v.words(&heads, width))
        .walk(&heads)
        .structure(&words(&masks, &scoring));
    let blocks = heads.len() * q.count.div_ceil(queries_per_block);
    let work = blocks as u64 * (queries_per_block * k.count * 2 * head) as u64 * pair_work;
    // SAFETY: the arguments follow the signature that both kernels share. They read only within the views of q, k, v
    // and the masks, and each block writes its own queries' rows of the dense output.
    unsafe { launch.run(bound.cuda, blocks, work)? };
    Ok(true)
}
