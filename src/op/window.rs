//! Cutting an op into pieces that each bind only a window of buffers too large to bind whole.

use std::ops::Range;

use super::{Kind, Op, Spec};

/// Where a binding may start.
const ALIGNMENT: u64 = 256;

pub(crate) struct Piece {
    /// Its offsets count from the windows' starts.
    pub op: Op,
    /// The window of each input, and then of each output.
    pub bytes: Vec<Range<u64>>,
}

/// For each operand, inputs first, the axis that a cut runs across, if the operand has it.
pub(super) type Cut = Vec<Option<usize>>;

impl Spec {
    /// The bytes of its buffer that a binding must cover.
    pub fn window(&self) -> Range<u64> {
        let (span, size) = (self.layout.span(), self.dtype.size() as u64);
        span.start as u64 * size / ALIGNMENT * ALIGNMENT..(span.end as u64 * size).max(1).next_multiple_of(16)
    }
}

impl Op {
    /// Pieces whose windows have at most `limit` bytes, unless the op cannot be cut that way.
    pub fn windows(&self, limit: u64) -> Option<Vec<Piece>> {
        let mut pieces = Vec::new();
        let mut uncut = vec![self.clone()];
        while let Some(mut op) = uncut.pop() {
            let bytes: Vec<Range<u64>> = op.operands().map(|spec| spec.window()).collect();
            if let Some(operand) = bytes.iter().position(|window| window.end - window.start > limit) {
                uncut.extend(op.halves(operand)?);
                continue;
            }
            for (spec, window) in op.operands().zip(&bytes) {
                spec.layout.offset -= window.start as usize / spec.dtype.size();
            }
            pieces.push(Piece { op, bytes });
        }
        Some(pieces)
    }

    pub(super) fn operands(&mut self) -> impl Iterator<Item = &mut Spec> {
        self.inputs.iter_mut().chain(&mut self.outputs)
    }

    /// The op as two, cut across the axis along which `operand` reaches furthest.
    fn halves(mut self, operand: usize) -> Option<[Self; 2]> {
        let axes = self.operands().nth(operand)?.layout.axes().enumerate();
        let (axis, (size, _)) = axes.max_by_key(|(_, (size, stride))| (size - 1) * stride.unsigned_abs())?;
        let cut = match &self.kind {
            Kind::Elementwise(_) => vec![Some(axis); self.inputs.len() + 1],
            Kind::Gather(gather) => gather.cut(&self, operand, axis),
            Kind::Matmul(_) | Kind::QuantizedMatmul(_) => self.cut_product(operand, axis)?,
            _ => return None,
        };
        let half = |start: usize, len: usize| {
            let mut half = self.clone();
            for (spec, axis) in half.operands().zip(&cut).filter_map(|(spec, &axis)| Some((spec, axis?))) {
                spec.layout = spec.layout.narrow(axis, start, len);
            }
            match &mut half.kind {
                Kind::Elementwise(chain) => chain.owns_last_word = false,
                Kind::Gather(gather) if cut[0] == Some(gather.axis) => gather.part_start += start,
                _ => {}
            }
            half
        };
        (size > 1).then(|| [half(0, size / 2), half(size / 2, size - size / 2)])
    }
}
