//! The columns of the tuning table for attention's shaders.

use super::workloads::{ATTENTION, DECODE, HALF_ATTENTION};
use super::{Cell, Features};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionTuning {
    /// Whether a team adds up its products by subgroup shuffles, or through workgroup memory.
    pub shuffles: bool,
    /// With many queries: the rows that an invocation holds, and the vec4s of each. They take eight registers for each
    /// vec4 of each row.
    pub block: [usize; 2],
    /// With many queries: the invocations in a workgroup, and the keys in a step.
    pub group: usize,
    pub keys: usize,
    /// The invocations in a workgroup whose teams divide the keys, as in decoding.
    pub decode_group: usize,
    /// The subgroups in a workgroup of `attention_matrices.wgsl`, or 0 to do without that shader. Every row has 0,
    /// because an earlier form of it gave wrong results on an H200 for a reason that is not established.
    pub matrices: usize,
}

impl AttentionTuning {
    pub const PLAIN: Self = Self { shuffles: false, block: [1, 8], group: 64, keys: 8, decode_group: 64, matrices: 0 };
    /// Chosen by counting instructions and reads of workgroup memory, and not measured.
    pub const DISCRETE: Self =
        Self { shuffles: true, block: [2, 8], group: 256, keys: 8, decode_group: 256, ..Self::PLAIN };
    /// Chosen to stay within 128 registers on AMD, and not measured.
    pub const INTEGRATED: Self = Self { shuffles: true, group: 256, ..Self::PLAIN };
    /// Measured on lavapipe, which is fastest when an invocation holds whole rows, so that all lanes read the same key.
    pub const SOFTWARE: Self = Self { shuffles: true, block: [1, 32], group: 256, keys: 4, ..Self::PLAIN };

    pub(super) fn cells(&mut self) -> [Cell<'_>; 6] {
        let blocks = [[1, 8], [2, 4], [2, 8], [4, 4], [1, 32]]
            .map(|[rows, vectors]| (format!("{rows}x{vectors}"), [rows, vectors]));
        [
            Cell::new("attention-shuffles", &mut self.shuffles, [("off", false), ("on", true)], DECODE),
            Cell::new("attention-block", &mut self.block, blocks, ATTENTION),
            Cell::number("attention-group", &mut self.group, [64, 256], ATTENTION),
            Cell::number("attention-keys", &mut self.keys, [4, 8, 16], ATTENTION),
            Cell::number("attention-matrices", &mut self.matrices, [0, 4, 8], HALF_ATTENTION),
            Cell::number("decode-group", &mut self.decode_group, [64, 256], DECODE),
        ]
    }

    pub(super) fn within(self, features: Features) -> Self {
        let has_matrices = features.matrices.is_some_and(|it| it.f16 && it.vec4_arrays);
        let matrices = if has_matrices { self.matrices } else { 0 };
        Self { shuffles: self.shuffles && features.subgroup >= 4, matrices, ..self }
    }
}
