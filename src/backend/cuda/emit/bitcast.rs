//! Translates `bitcast`. Where the two types have different numbers of components, the value passes through 32-bit
//! words.

use naga::{Expression, Handle};

use super::function::FunctionWriter;
use super::text::{fill, operand};
use super::types::Shape;
use super::{half, operators};
use crate::Result;
use crate::kernel::ScalarType;

const WORDS: Shape = Shape { kind: ScalarType::U32, size: 2 };
const DOUBLE: Shape = Shape { kind: ScalarType::F64, size: 1 };

impl FunctionWriter<'_, '_> {
    pub fn bitcast(&mut self, handle: Handle<Expression>, source: Handle<Expression>) -> Result<String> {
        let (from, to) = (self.shape_of(source)?, self.shape_of(handle)?);
        let name = match (from, to) {
            (DOUBLE, WORDS) => "words_of".into(),
            (WORDS, DOUBLE) => "double_of".into(),
            _ if from == to => return Ok(operand(&self.value(source)?)),
            _ if from.size == to.size => {
                return self.apply(handle, operators::bitcast(from.kind, to.kind), &[source]);
            }
            _ => format!("{}_of", to.label()),
        };
        let components = from_words(to.kind, &words_of(from)).join(", ");
        let body = if to.size == 1 { components } else { format!("{{{components}}}") };
        let (result, argument) = (self.unit.shape_name(to), self.typed(source)?);
        Ok(self.unit.call_typed(&name, &result, &[argument], &body))
    }
}

/// The code for each 32-bit word of the helper's argument `a`, the lowest first.
fn words_of(shape: Shape) -> Vec<String> {
    let components: Vec<String> = (0..shape.size).map(|k| shape.component("a", k)).collect();
    let (count, formulas): (usize, &[&str]) = match shape.kind {
        ScalarType::F16 => (2, &["$0.bits | unsigned($1.bits) << 16"]),
        ScalarType::F64 => (1, &["unsigned(__double2loint($0))", "unsigned(__double2hiint($0))"]),
        ScalarType::F32 => (1, &["__float_as_uint($0)"]),
        ScalarType::U32 => (1, &["$0"]),
        _ => (1, &["unsigned($0)"]),
    };
    each_group(&components, count, formulas)
}

/// The code for the components of type `kind` that these words hold.
fn from_words(kind: ScalarType, words: &[String]) -> Vec<String> {
    match kind {
        ScalarType::F16 => each_group(words, 1, &[&half::from_bits("$0"), &half::from_bits("$0 >> 16")]),
        ScalarType::F64 => each_group(words, 2, &["__hiloint2double(int($1), int($0))"]),
        ScalarType::U32 => words.to_vec(),
        _ => each_group(words, 1, &[&operators::bitcast(ScalarType::U32, kind).1]),
    }
}

/// Applies every formula to the first `count` items, then to the next `count`, and so on.
fn each_group(items: &[String], count: usize, formulas: &[&str]) -> Vec<String> {
    items.chunks_exact(count).flat_map(|group| formulas.iter().map(move |formula| fill(formula, group))).collect()
}
