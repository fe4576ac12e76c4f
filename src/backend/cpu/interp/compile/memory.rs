//! Loads, stores and atomics on one scalar in memory, however its variable is laid out there.

use naga::Span;

use super::Compiler;
use super::operators;
use super::types::Packing;
use crate::backend::cpu::interp::half::{FROM_HALF, TO_HALF};
use crate::backend::cpu::interp::program::{Access, Atomic, Builtin, Instr, Reg, RegionKind};
use crate::kernel::Kind;

/// A scalar at position `index + offset` of a region, counted in the unit of its packing.
#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub region: usize,
    pub packing: Packing,
    pub index: Reg,
    pub offset: u32,
    pub kind: Kind,
    pub atomic: bool,
    pub span: Span,
}

impl Spot {
    fn access(self, address: Reg, offset: u32) -> Access {
        let Self { region, atomic, span, .. } = self;
        Access { region, address, offset, wide: self.kind == Kind::F64, atomic, span }
    }

    /// Whether it shares its word. Outside buffers, an f16 has a word of its own.
    fn is_half_word(self) -> bool {
        self.packing == Packing::HostHalves && self.kind == Kind::F16
    }
}

impl Compiler<'_> {
    /// The word or words that hold the scalar.
    fn access(&mut self, spot: Spot) -> Access {
        if let RegionKind::Private { row_words, .. } = self.regions[spot.region].kind {
            let lane = self.code.builtin(Builtin::Lane);
            let in_row = self.code.apply_with(operators::MULTIPLY, lane, if spot.kind == Kind::F64 { 2 } else { 1 });
            let row = self.code.apply_with(operators::MULTIPLY, spot.index, row_words);
            return spot.access(self.code.apply(operators::ADD, &[row, in_row]), spot.offset.wrapping_mul(row_words));
        }
        if spot.packing != Packing::HostHalves {
            return spot.access(spot.index, spot.offset);
        }
        let half = self.code.apply_with(operators::ADD, spot.index, spot.offset);
        spot.access(self.code.apply_with(operators::SHIFT_RIGHT, half, 1), 0)
    }

    /// Where an f16 starts in its word. A shift takes its count modulo 32.
    fn shift(&mut self, spot: Spot) -> Reg {
        let half = self.code.apply_with(operators::ADD, spot.index, spot.offset);
        self.code.apply_with(operators::SHIFT_LEFT, half, 4)
    }

    /// Tells checked mode of an access by half words, since neighbours in one word do not race.
    fn note_halves(&mut self, spot: Spot, writes: bool) {
        if self.checked && spot.packing == Packing::HostHalves {
            self.code.push(Instr::Touch { access: spot.access(spot.index, spot.offset), writes });
        }
    }

    pub(super) fn load_scalar(&mut self, spot: Spot) -> Reg {
        self.note_halves(spot, false);
        let access = self.access(spot);
        let word = self.code.load(access, spot.region == 0);
        if !spot.is_half_word() {
            return word;
        }
        let shift = self.shift(spot);
        let half = self.code.apply(operators::SHIFT_RIGHT, &[word, shift]);
        self.code.apply(FROM_HALF, &[half])
    }

    pub(super) fn store_scalar(&mut self, spot: Spot, from: Reg) {
        self.note_halves(spot, true);
        if spot.is_half_word() {
            let (shift, parts) = (self.shift(spot), [self.code.apply(TO_HALF, &[from]), self.code.constant(0xffff)]);
            let operands = parts.map(|part| self.code.apply(operators::SHIFT_LEFT, &[part, shift]));
            self.update_scalar(spot, Atomic::Blend, operands);
        } else {
            let access = self.access(spot);
            self.code.push(Instr::Store { from, access });
        }
    }

    /// Gives the word's old value.
    pub(super) fn update_scalar(&mut self, spot: Spot, function: Atomic, operands: [Reg; 2]) -> Reg {
        let (access, to) = (self.access(spot), self.code.register());
        self.code.push(Instr::Atomic { to, operands, function, access });
        to
    }
}
