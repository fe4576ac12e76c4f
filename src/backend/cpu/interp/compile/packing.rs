//! Compiles what puts several values in one word: the packing built-ins, and bitcasts between types of different
//! widths.

use naga::BinaryOperator::{Add, And, Divide, InclusiveOr, Multiply, ShiftLeft};
use naga::MathFunction as Math;

use super::math::{Algebra, Scalars};
use super::operators;
use crate::backend::cpu::interp::half::{FROM_HALF, TO_HALF};
use crate::backend::cpu::interp::program::Reg;
use crate::kernel::ScalarType;

impl Algebra<'_> {
    fn of(&mut self, kind: ScalarType) -> Algebra<'_> {
        Algebra { code: self.code, kind }
    }

    /// Where each of `count` fields starts in a word.
    fn offsets(&mut self, count: usize) -> Vec<Reg> {
        (0..count).map(|field| self.code.constant((field * 32 / count) as u64)).collect()
    }

    /// Packs the low bits of each field into one word, the first field lowest.
    fn pack(&mut self, fields: &[Reg]) -> Scalars {
        let (offsets, mut words) = (self.offsets(fields.len()), self.of(ScalarType::U32));
        let low = words.by_number(fields, And, f64::from((1 << (32 / fields.len())) - 1))?;
        let placed = words.binary(&low, ShiftLeft, &offsets)?;
        Some(self.code.fold(operators::binary(InclusiveOr, ScalarType::U32)?, placed))
    }

    /// The `count` fields of a word, as integers of `kind`.
    fn unpack(&mut self, word: &[Reg], count: usize, kind: ScalarType) -> Scalars {
        let (offsets, width) = (self.offsets(count), self.code.constant(32 / count as u64));
        self.of(kind).each(Math::ExtractBits, &[word, &offsets, &[width]])
    }

    fn pack_halves(&mut self, pair: &[Reg]) -> Scalars {
        let halves = self.code.map(TO_HALF, &[pair]);
        self.pack(&halves)
    }

    fn unpack_halves(&mut self, word: &[Reg]) -> Scalars {
        self.unpack(word, 2, ScalarType::U32).map(|halves| self.code.map(FROM_HALF, &[&halves]))
    }

    /// Clamps floats to `least..=1`, multiplies them by `scale`, rounds them and packs them.
    fn pack_normalized(&mut self, values: &[Reg], least: f64, scale: f64) -> Scalars {
        let scaled = self.clamp(values, least, 1.0).and_then(|values| self.by_number(&values, Multiply, scale))?;
        let rounded = self.by_number(&scaled, Add, 0.5).and_then(|values| self.each(Math::Floor, &[&values]))?;
        let fields = self.code.map(operators::convert(ScalarType::F32, ScalarType::I32)?, &[&rounded]);
        self.pack(&fields)
    }

    fn unpack_normalized(&mut self, word: &[Reg], count: usize, kind: ScalarType, scale: f64) -> Scalars {
        let fields = self.unpack(word, count, kind)?;
        let values = self.code.map(operators::convert(ScalarType::I32, ScalarType::F32)?, &[&fields]);
        let mut floats = self.of(ScalarType::F32);
        floats.by_number(&values, Divide, scale).and_then(|values| floats.clamp(&values, -1.0, 1.0))
    }

    pub(super) fn packing(&mut self, function: Math, arguments: &[&[Reg]]) -> Scalars {
        let x = arguments[0];
        match function {
            Math::Pack4x8snorm => self.pack_normalized(x, -1.0, 127.0),
            Math::Pack4x8unorm => self.pack_normalized(x, 0.0, 255.0),
            Math::Pack2x16snorm => self.pack_normalized(x, -1.0, 32_767.0),
            Math::Pack2x16unorm => self.pack_normalized(x, 0.0, 65_535.0),
            Math::Pack2x16float => self.pack_halves(x),
            Math::Pack4xI8 | Math::Pack4xU8 => self.pack(x),
            Math::Pack4xI8Clamp => self.clamp(x, -128.0, 127.0).and_then(|fields| self.pack(&fields)),
            Math::Pack4xU8Clamp => self.clamp(x, 0.0, 255.0).and_then(|fields| self.pack(&fields)),
            Math::Unpack4x8snorm => self.unpack_normalized(x, 4, ScalarType::I32, 127.0),
            Math::Unpack4x8unorm => self.unpack_normalized(x, 4, ScalarType::U32, 255.0),
            Math::Unpack2x16snorm => self.unpack_normalized(x, 2, ScalarType::I32, 32_767.0),
            Math::Unpack2x16unorm => self.unpack_normalized(x, 2, ScalarType::U32, 65_535.0),
            Math::Unpack2x16float => self.unpack_halves(x),
            Math::Unpack4xI8 => self.unpack(x, 4, ScalarType::I32),
            Math::Unpack4xU8 => self.unpack(x, 4, ScalarType::U32),
            Math::Dot4I8Packed | Math::Dot4U8Packed => {
                let kind = if function == Math::Dot4I8Packed { ScalarType::I32 } else { ScalarType::U32 };
                let (a, b) = (self.unpack(x, 4, kind)?, self.unpack(arguments.get(1)?, 4, kind)?);
                self.dot(&a, &b)
            }
            _ => None,
        }
    }

    /// Reinterprets `scalars` as scalars of the kind `to`, by way of 32-bit words.
    pub(super) fn bitcast(&mut self, scalars: Vec<Reg>, to: ScalarType) -> Scalars {
        let words = match self.kind {
            from if from == to => return Some(scalars),
            ScalarType::F16 => scalars.chunks(2).map(|two| self.pack_halves(two)).collect::<Option<Vec<_>>>()?.concat(),
            ScalarType::F64 => (scalars.into_iter())
                .flat_map(|wide| [operators::LOW_WORD, operators::HIGH_WORD].map(|op| self.code.apply(op, &[wide])))
                .collect(),
            _ => scalars,
        };
        Some(match to {
            ScalarType::F16 => words.chunks(1).map(|one| self.unpack_halves(one)).collect::<Option<Vec<_>>>()?.concat(),
            ScalarType::F64 => words.chunks(2).map(|pair| self.code.apply(operators::JOIN_WORDS, pair)).collect(),
            _ => words,
        })
    }
}
