//! Runs an op on buffers that are larger than the device's binding limit.
//!
//! Each operand binds only the range of bytes that its view touches. If a range is still too large, the op is halved
//! until every range fits. Elementwise ops, gathers and matmuls can be halved.

use std::ops::Range;

use super::{Kind, Op, Spec};

/// A binding starts at a multiple of this many bytes, which is WebGPU's default alignment for storage buffers.
const ALIGNMENT: u64 = 256;

/// A piece of an op, with the binding ranges that it needs.
pub(crate) struct OpPiece {
    /// The piece as an op, whose offsets count from the starts of the ranges.
    pub op: Op,
    /// The binding range of each input, and then of each output.
    pub bytes: Vec<Range<u64>>,
}

/// A cut across one axis of an op: that axis's index in each operand that has it, inputs first.
pub(super) type Cut = Vec<Option<usize>>;

impl Spec {
    /// The bytes of this operand's buffer that a binding must cover.
    pub fn binding_range(&self) -> Range<u64> {
        let (span, size) = (self.layout.span(), self.dtype.size() as u64);
        span.start as u64 * size / ALIGNMENT * ALIGNMENT..(span.end as u64 * size).max(1).next_multiple_of(16)
    }
}

impl Op {
    /// Cuts the op into pieces whose binding ranges have at most `limit` bytes, or gives `None` if it cannot be cut so
    /// far.
    pub fn cut_for_binding(&self, limit: u64) -> Option<Vec<OpPiece>> {
        let mut pieces = Vec::new();
        let mut uncut = vec![self.clone()];
        while let Some(mut op) = uncut.pop() {
            let bytes: Vec<Range<u64>> = op.operands().map(|spec| spec.binding_range()).collect();
            if let Some(operand) = bytes.iter().position(|range| range.end - range.start > limit) {
                uncut.extend(op.halves(operand)?);
                continue;
            }
            for (spec, range) in op.operands().zip(&bytes) {
                spec.layout.offset -= range.start as usize / spec.dtype.size();
            }
            pieces.push(OpPiece { op, bytes });
        }
        Some(pieces)
    }

    pub(super) fn operands(&mut self) -> impl Iterator<Item = &mut Spec> {
        self.inputs.iter_mut().chain(&mut self.outputs)
    }

    /// Halves the op across the axis along which `operand` spans the most memory.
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
                Kind::Gather(gather) if cut[0] == Some(gather.axis) => gather.range_start += start,
                _ => {}
            }
            half
        };
        (size > 1).then(|| [half(0, size / 2), half(size / 2, size - size / 2)])
    }
}
