//! Chooses an attention op's kernel, the tile that one of its blocks takes, and the splits of the keys.

use super::super::lines::vector_len;
use super::super::source::KernelFile::{
    self, AttentionDecode, AttentionMerge, AttentionMma, AttentionTiles, AttentionWgmma,
};
use super::super::source::Specialisation;
use crate::DType::{self, BF16, F16, F32};
use crate::backend::cuda::Cuda;
use crate::op::tuning::{CudaTuning, MatrixUnits};
use crate::op::{Attention, Op, Spec};

/// The head sizes to which the kernels pad.
pub(in super::super) const HEADS: &[usize] = &[32, 64, 96, 128, 256];
/// The most rows for `attention_decode.cu`. More would fill a tile.
const MAX_DECODE_ROWS: usize = 16;

/// The definitions that every attention kernel gets, in the order in which [`Tile::kernel`] gives them.
#[rustfmt::skip]
pub(in super::super) const SIZES: &[&str] = &[
    "ROWS", "KEYS", "STAGES", "BLOCKS", "TEAM", "NARROWS", "IS_MERGE", "ALIGNED", "KEEPS", "ADDS", "MASK_ROWS", "SCALES",
];

/// What the choice knows of the op. The heads that share their keys are the rows of one matrix.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    pub dtype: DType,
    pub matrices: usize,
    pub rows: usize,
    queries: usize,
    keys: usize,
    /// The larger of the sizes of a key and of a value.
    size: usize,
    /// Whether the lines of q, k and v are whole aligned vectors.
    is_aligned: bool,
    /// Whether there is a Bool mask, the dtype of any float mask, and whether they differ from row to row.
    pub keeps: bool,
    pub added: Option<DType>,
    pub has_mask_rows: bool,
    /// Whether the masks' rows are whole aligned pairs of elements.
    has_mask_pairs: bool,
    /// Whether the scale is positive and far from overflow, so that it may wait for the exponent.
    has_plain_scale: bool,
}

/// What the choice knows of the GPU and of the device's options.
#[derive(Clone, Copy)]
pub(super) struct Card {
    architecture: i32,
    multiprocessors: usize,
    shared_bytes: usize,
    pub units: MatrixUnits,
    /// What F32 may be rounded to for the matrix units. F32 itself stands for TF32.
    rounds_to: Option<DType>,
}

/// The work of one block.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    file: KernelFile,
    /// The dtype of the operands in shared memory.
    staged: DType,
    pub rows: usize,
    warps: usize,
    /// The keys in a step of the loop. In `attention_decode.cu`, they are those of one team.
    pub keys: usize,
    stages: usize,
    /// The blocks for which a multiprocessor should have registers.
    blocks: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub kernel: Specialisation,
    pub tile: Tile,
    /// The head size that the kernel pads to.
    pub head: usize,
    pub splits: usize,
    pub split_len: usize,
}

impl Card {
    pub fn of(cuda: &Cuda, tuning: &CudaTuning) -> Self {
        let (architecture, gpu) = (cuda.context.architecture, cuda.context.gpu);
        Self {
            architecture,
            multiprocessors: gpu.multiprocessors as usize,
            shared_bytes: gpu.max_shared_bytes,
            units: tuning.attention_units,
            rounds_to: cuda.tf32.then_some(if cuda.bf16 { BF16 } else { F32 }),
        }
    }

    /// The dtype in which the matrix units would take operands of `dtype`.
    fn unit_dtype(&self, dtype: DType) -> Option<DType> {
        let unit = if dtype == F32 { self.rounds_to? } else { dtype };
        (self.units != MatrixUnits::Off && self.architecture >= if unit == F16 { 75 } else { 80 }).then_some(unit)
    }
}

impl Problem {
    pub fn new(op: &Op, family: &Attention) -> Self {
        let [q, k, v] = [0, 1, 2].map(|input| &op.inputs[input]);
        let shape = q.shape();
        // Whether each line is dense runs of `len` elements, and starts at a multiple of `width`.
        let is_aligned = |Spec { layout, .. }: &Spec, len: usize, width: usize| {
            let mut outer = layout.axes().take(4).filter(|&(size, _)| size > 1);
            let is_whole = layout.strides[4] == 1 && layout.shape[4].is_multiple_of(len);
            is_whole && layout.offset.is_multiple_of(width) && outer.all(|(_, stride)| stride % width as isize == 0)
        };
        let varies = |mask: &Spec| mask.layout.axes().skip(2).take(2).any(|(size, stride)| size > 1 && stride != 0);
        let [keep, added] = Attention::masks(op);
        Self {
            dtype: q.dtype,
            matrices: shape[0] * shape[1],
            rows: shape[2] * shape[3],
            queries: shape[3],
            keys: k.shape()[3],
            size: shape[4].max(v.shape()[4]),
            // Eight elements are whole vectors in each dtype that the kernels convert to.
            is_aligned: [q, k, v].into_iter().all(|spec| is_aligned(spec, 8, vector_len(q.dtype))),
            keeps: keep.is_some(),
            added: added.map(|input| op.inputs[input].dtype),
            has_mask_rows: op.inputs.get(3).is_some_and(varies),
            has_mask_pairs: op.inputs[3..].iter().all(|mask| is_aligned(mask, 2, 2)),
            has_plain_scale: (1e-20..1e20).contains(&(family.scale * family.query_scale)),
        }
    }

    /// An op with aligned operands and no mask.
    pub fn plain(dtype: DType, size: usize, [matrices, rows, keys]: [usize; 3]) -> Self {
        let (is_aligned, has_plain_scale) = (true, true);
        Self {
            dtype,
            matrices,
            rows,
            queries: rows,
            keys,
            size,
            is_aligned,
            keeps: false,
            added: None,
            has_mask_rows: false,
            has_mask_pairs: true,
            has_plain_scale,
        }
    }

    fn has_mask(&self) -> bool {
        self.keeps || self.added.is_some()
    }

    /// `None` if no kernel takes the op.
    pub fn choose(&self, card: &Card, tuning: &CudaTuning) -> Option<Choice> {
        let unit = card.unit_dtype(self.dtype);
        let mut head = HEADS.iter().copied().find(|&head| head >= self.size)?;
        let is_long = self.keys > tuning.unsplit_keys;
        // The matrix units take 16 rows at once, but are so fast that they pay even for two, if there are many keys.
        let prefers_units = is_long && self.rows > 1 && self.dtype != F32 && unit.is_some();
        let tile = if self.queries <= tuning.decode_queries && self.rows <= MAX_DECODE_ROWS && !prefers_units {
            head = head.next_power_of_two();
            self.decode_tile(card, head, is_long)
        } else {
            self.wgmma_tile(card, head).or_else(|| self.streaming_tile(card, unit, head, tuning))?
        };
        let blocks = self.matrices * self.rows.div_ceil(tile.rows);
        let busy = card.multiprocessors * if tile.rows <= 16 { tuning.decode_blocks } else { tile.blocks };
        // A long op with few rows is always split if the GPU has room, so a decoding loop changes its kernels only once.
        // Larger tiles need longer splits, since they give the merge more rows.
        let shortest = if tile.rows <= 16 { tuning.unsplit_keys / 4 } else { tuning.unsplit_keys };
        let splits = if is_long { (busy / blocks).min(self.keys / shortest).max(1) } else { 1 };
        let split_len = self.keys.div_ceil(splits).next_multiple_of(64);
        let kernel = tile.kernel(self, head, tuning)?;
        Some(Choice { kernel, tile, head, splits: self.keys.div_ceil(split_len), split_len })
    }

    fn decode_tile(&self, card: &Card, head: usize, is_long: bool) -> Tile {
        // While the GPU has room, a block for each row is the quickest, and the L2 cache serves the repeated reads.
        let is_spread = !is_long && self.matrices * self.rows <= card.multiprocessors;
        let rows = if is_spread { 1 } else { self.rows.div_ceil(self.rows.div_ceil(4)) };
        let keys = if rows == 1 && head <= 128 { 8 } else { 4 };
        Tile { file: AttentionDecode, staged: F32, rows, warps: 8, keys, stages: 1, blocks: 1 }
    }

    fn fills_the_gpu(&self, card: &Card, rows: usize) -> bool {
        self.matrices * self.rows.div_ceil(rows) >= card.multiprocessors
    }

    fn wgmma_tile(&self, card: &Card, head: usize) -> Option<Tile> {
        let has_units = card.units == MatrixUnits::Wgmma && card.architecture == 90 && self.dtype != F32;
        // A mask would take more registers than there are. Few keys were not measured, and stay with `mma.sync`.
        let suits = matches!(head, 64 | 128) && self.is_aligned && !self.has_mask() && self.keys > 128;
        let tile =
            Tile { file: AttentionWgmma, staged: self.dtype, rows: 128, warps: 8, keys: 64, stages: 2, blocks: 2 };
        (has_units && suits && self.rows > 64 && self.fills_the_gpu(card, tile.rows)).then_some(tile)
    }

    /// The largest tile that fills the GPU, or else the smallest, cut down to fit in shared memory.
    fn streaming_tile(&self, card: &Card, unit: Option<DType>, head: usize, tuning: &CudaTuning) -> Option<Tile> {
        // Each is the rows, the warps, the keys and the blocks, from a sweep on an H200. 32 rows for each warp halve the
        // loads from shared memory, but leave few registers for masks and conversions.
        let is_simple = self.is_aligned && !self.keeps;
        let shapes: &[[usize; 4]] = match (unit, head) {
            (Some(_), 256) if self.dtype == F32 => &[[64, 4, 16, 2], [16, 1, 16, 1]],
            (Some(F32), 128) if is_simple && !self.has_mask() => &[[128, 4, 32, 2], [64, 4, 32, 2], [16, 1, 32, 1]],
            (Some(F32), _) | (Some(_), 256) => &[[64, 4, 32, 2], [16, 1, 32, 1]],
            (Some(_), _) if self.has_mask_rows || !self.is_aligned => &[[64, 4, 64, 2], [16, 1, 64, 1]],
            (Some(_), 96 | 128) if self.has_mask() || self.dtype == F32 => {
                &[[128, 4, 32, 2], [64, 4, 64, 2], [16, 1, 64, 1]]
            }
            (Some(_), 32) if is_simple && self.dtype != F32 => &[[128, 4, 64, 3], [64, 4, 64, 2], [16, 1, 64, 1]],
            (Some(_), _) => &[[128, 4, 64, 2], [64, 4, 64, 2], [16, 1, 64, 1]],
            (None, 256) => &[[32, 4, 32, 1], [16, 4, 16, 1]],
            (None, 128) if is_simple && !self.has_mask() => &[[128, 8, 64, 1], [64, 4, 32, 2], [16, 4, 32, 2]],
            (None, 96 | 128) => &[[64, 4, 32, 2], [16, 4, 32, 2]],
            (None, 32) if is_simple => &[[64, 4, 64, 3], [16, 4, 128, 2]],
            (None, 64) if is_simple && !self.has_mask() => &[[64, 4, 64, 3], [16, 4, 64, 2]],
            (None, _) => &[[64, 4, 64, 2], [16, 4, 64, 2]],
        };
        let is_too_large = |rows: usize| {
            // The smallest tile for the matrix units has one warp, and is only for rows that would not fill two.
            let is_needed = unit.is_some() && rows == 64;
            rows > tuning.attention_rows || self.rows <= rows / 2 || !(self.fills_the_gpu(card, rows) || is_needed)
        };
        let skipped = shapes.iter().take(shapes.len() - 1).take_while(|shape| is_too_large(shape[0])).count();
        let file = if unit.is_some() { AttentionMma } else { AttentionTiles };
        shapes[skipped..].iter().find_map(|&[rows, warps, keys, blocks]| {
            let tile = Tile { file, staged: unit.unwrap_or(F32), rows, warps, keys, stages: 1, blocks };
            let smaller = Tile { keys: keys.min(32), ..tile };
            let fits = |tile: &Tile, blocks: usize| blocks * tile.shared_bytes(head) <= card.shared_bytes;
            let tiles = [Tile { stages: tuning.attention_stages, ..tile }, tile, smaller];
            tiles.into_iter().find(|tile| fits(tile, blocks)).or(Some(smaller).filter(|tile| fits(tile, 1)))
        })
    }
}

impl Tile {
    fn team(&self, head: usize) -> usize {
        if self.file == AttentionTiles && head >= 128 { 16 } else { 8 }
    }

    /// The size of the kernel's `Staged`, or of its `Shared`. The kernel does not compile if this is too small.
    fn shared_bytes(&self, head: usize) -> usize {
        let results = self.rows * (head + 8) * 4;
        let padding = if self.file == AttentionWgmma { 0 } else { 16 };
        let stream = (self.rows + 2 * self.stages * self.keys) * (head * self.staged.size() + padding);
        match self.file {
            AttentionMma | AttentionWgmma => results.max(stream),
            AttentionTiles => results.max(stream + self.rows * (self.keys + self.team(head)) * 4),
            _ => results * self.warps,
        }
    }

    fn kernel(&self, problem: &Problem, head: usize, tuning: &CudaTuning) -> Option<Specialisation> {
        // The smallest tile loads no pairs, or a decoding loop would change its kernel with each token.
        let loads_pairs = problem.has_mask_pairs && self.file == AttentionMma && self.rows > 16;
        let sizes: [usize; SIZES.len()] = [
            self.rows,
            self.keys,
            self.stages,
            self.blocks,
            self.team(head),
            (self.staged.size() < problem.dtype.size()).into(),
            (self.file == AttentionMerge).into(),
            problem.is_aligned.into(),
            problem.keeps.into(),
            problem.added.is_some().into(),
            if problem.has_mask_rows { 1 + usize::from(loads_pairs) } else { 0 },
            (problem.has_mask() || !problem.has_plain_scale).into(),
        ];
        let kernel = self.file.specialised([problem.dtype, problem.added.unwrap_or(problem.dtype)], head, tuning)?;
        Some(kernel.with_sizes(&sizes, 32 * self.warps, self.shared_bytes(head)))
    }

    /// The kernel that combines partial results.
    pub fn merge(problem: &Problem, head: usize, tuning: &CudaTuning) -> Option<Specialisation> {
        let tile = Self { file: AttentionMerge, staged: F32, rows: 1, warps: 8, keys: 1, stages: 1, blocks: 1 };
        tile.kernel(&Problem::plain(problem.dtype, head, [1; 3]), head, tuning)
    }
}

impl Choice {
    /// `PARTIAL_LEN` in `attention.cuh`.
    pub fn partial_len(&self) -> usize {
        self.head + 4
    }

    pub fn unsplit(self, problem: &Problem) -> Self {
        Self { splits: 1, split_len: problem.keys, ..self }
    }
}

/// Kernels that a GPU of this architecture gets at the default sizes of tile, with the largest for F16 first. They are
/// those for unmasked ops of many shapes, and the masked and unaligned forms of the largest tiles.
#[cfg(test)]
pub(in crate::backend::cuda) fn all_kernels(architecture: i32) -> Vec<Specialisation> {
    let (tuning, mut all) = (&CudaTuning::DEFAULT, Vec::new());
    let shared_bytes = if architecture == 75 { 64 << 10 } else { 227 << 10 };
    let types = [(F16, None), (F32, None), (F32, Some(F32))];
    let cases = types.into_iter().flat_map(|pair| [128, 32, 64, 96, 256].map(|head| (pair, head)));
    for ((dtype, rounds_to), head) in cases.chain([((BF16, None), 128), ((F32, Some(BF16)), 128)]) {
        let card = Card { architecture, multiprocessors: 132, shared_bytes, units: MatrixUnits::Mma, rounds_to };
        let shapes = [[64, 4096, 4096], [1, 128, 128], [1, 12, 4096], [64, 4, 128], [1, 4, 128]];
        let plain = shapes.map(|shape| Problem::plain(dtype, head, shape));
        let padded = Problem { added: Some(F32), ..plain[0] };
        let masked = Problem { keeps: true, added: Some(dtype), has_mask_rows: true, ..plain[0] };
        let problems = plain.into_iter().chain([padded, masked, Problem { is_aligned: false, ..plain[0] }]);
        let newest = plain[0].choose(&Card { units: MatrixUnits::Wgmma, ..card }, tuning);
        let chosen = newest.into_iter().chain(problems.filter_map(|problem| problem.choose(&card, tuning)));
        for kernel in chosen.map(|choice| choice.kernel).chain(Tile::merge(&padded, head, tuning)) {
            if !all.contains(&kernel) {
                all.push(kernel);
            }
        }
    }
    all
}
