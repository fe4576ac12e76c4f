//! Compiles loads, stores and atomics on one scalar in memory, for each layout that its variable may have.

use naga::Span;

use super::Compiler;
use super::operators;
use super::types::Packing;
use crate::backend::cpu::interp::half::{FROM_HALF, TO_HALF};
use crate::backend::cpu::interp::program::{Access, Atomic, Instr, MachineValue, Reg, RegionKind};
use crate::kernel::ScalarType;

/// A scalar at position `index + offset` of a region, counted in the unit of its packing.
#[derive(Clone, Copy)]
pub(super) struct ScalarLocation {
    pub region: usize,
    pub packing: Packing,
    pub index: Reg,
    pub offset: u32,
    pub kind: ScalarType,
    pub atomic: bool,
    pub span: Span,
}

impl ScalarLocation {
    fn access(self, address: Reg, offset: u32) -> Access {
        let Self { region, atomic, span, .. } = self;
        Access { region, address, offset, wide: self.kind == ScalarType::F64, atomic, span }
    }

    /// Whether the scalar is an f16 that shares its word with another. Outside buffers, an f16 has a whole word.
    fn is_half_word(self) -> bool {
        self.packing == Packing::HostHalves && self.kind == ScalarType::F16
    }
}

impl Compiler<'_> {
    /// The word or words that hold the scalar.
    fn access(&mut self, location: ScalarLocation) -> Access {
        if let RegionKind::Private { row_words, .. } = self.regions[location.region].kind {
            let lane = self.code.builtin(MachineValue::Lane);
            let in_row =
                self.code.apply_const(operators::MULTIPLY, lane, if location.kind == ScalarType::F64 { 2 } else { 1 });
            let row = self.code.apply_const(operators::MULTIPLY, location.index, row_words);
            return location
                .access(self.code.apply(operators::ADD, &[row, in_row]), location.offset.wrapping_mul(row_words));
        }
        if location.packing != Packing::HostHalves {
            return location.access(location.index, location.offset);
        }
        let half = self.code.apply_const(operators::ADD, location.index, location.offset);
        location.access(self.code.apply_const(operators::SHIFT_RIGHT, half, 1), 0)
    }

    /// The bit at which an f16 starts in its word. This is 16 times its position, since shifts count modulo 32.
    fn shift(&mut self, location: ScalarLocation) -> Reg {
        let half = self.code.apply_const(operators::ADD, location.index, location.offset);
        self.code.apply_const(operators::SHIFT_LEFT, half, 4)
    }

    /// Reports the access to checked mode in half words, so that two f16s in one word are not taken to race.
    fn note_halves(&mut self, location: ScalarLocation, writes: bool) {
        if self.checked && location.packing == Packing::HostHalves {
            self.code.push(Instr::CheckHalfWords { access: location.access(location.index, location.offset), writes });
        }
    }

    pub(super) fn load_scalar(&mut self, location: ScalarLocation) -> Reg {
        self.note_halves(location, false);
        let access = self.access(location);
        let word = self.code.load(access, location.region == 0);
        if !location.is_half_word() {
            return word;
        }
        let shift = self.shift(location);
        let half = self.code.apply(operators::SHIFT_RIGHT, &[word, shift]);
        self.code.apply(FROM_HALF, &[half])
    }

    pub(super) fn store_scalar(&mut self, location: ScalarLocation, from: Reg) {
        self.note_halves(location, true);
        if location.is_half_word() {
            let (shift, parts) =
                (self.shift(location), [self.code.apply(TO_HALF, &[from]), self.code.constant(0xffff)]);
            let operands = parts.map(|part| self.code.apply(operators::SHIFT_LEFT, &[part, shift]));
            self.update_scalar(location, Atomic::Blend, operands);
        } else {
            let access = self.access(location);
            self.code.push(Instr::Store { from, access });
        }
    }

    /// Emits an atomic on the scalar's word, and returns the register with the word's old value.
    pub(super) fn update_scalar(&mut self, location: ScalarLocation, function: Atomic, operands: [Reg; 2]) -> Reg {
        let access = self.access(location);
        self.code.emit(|to| Instr::Atomic { to, operands, function, access })
    }
}
