//! Translates WGSL's built-in functions. Those that are not componentwise are written here: geometry, packing, `modf`
//! and `frexp`.

use naga::{BinaryOperator, MathFunction as Math};

use super::function::{FunctionWriter, Operand};
use super::operators;
use super::text::{fill, join};
use super::types::Shape;
use super::unit::{Typed, Unit};
use crate::Result;
use crate::kernel::ScalarType;

impl FunctionWriter<'_, '_> {
    pub fn builtin(&mut self, handle: Operand, function: Math, operands: &[Operand]) -> Result<String> {
        if self.is_matrix(operands[0]) {
            return self.matrix_builtin(handle, function, operands[0]);
        }
        if matches!(function, Math::QuantizeToF16 | Math::Pack2x16float | Math::Unpack2x16float) {
            self.unit.define_half_conversions();
        }
        let shape = self.shape_of(operands[0])?;
        if let Some(formula) = operators::math(function, shape.kind) {
            return self.apply(handle, formula, operands);
        }
        let body = (self.unit.geometry(function, shape))
            .or_else(|| self.unit.float_parts(function, shape))
            .or_else(|| packing(function, shape))
            .ok_or_else(|| self.unit.refuse_variant("built-in function", &function))?;
        let (result, arguments) = (self.type_name_of(handle)?, self.all_typed(operands)?);
        let name = format!("{function:?}").to_lowercase();
        Ok(self.unit.call_typed(&name, &result, &arguments, &body))
    }
}

/// The inner product of the pairs, by fused multiply-adds.
pub(super) fn sum_of_products(kind: ScalarType, pairs: impl IntoIterator<Item = (String, String)>) -> String {
    let fma = format!("fma{}", kind.float_suffix());
    pairs.into_iter().fold(String::new(), |sum, (a, b)| match sum.is_empty() {
        true => fill("$0 * $1", &[a, b]),
        false => format!("{fma}({a}, {b}, {sum})"),
    })
}

/// A value of `shape` whose components are `formula` of the same components of `vectors`.
fn build(shape: Shape, formula: &str, vectors: &[&str]) -> String {
    let components = join(shape.size, ", ", |k| {
        let scalars: Vec<String> = vectors.iter().map(|code| shape.component(code, k)).collect();
        fill(formula, &scalars)
    });
    match shape.size {
        1 => components,
        _ => format!("{}{{{components}}}", shape.label()),
    }
}

impl Unit<'_> {
    /// The body of the helper for a geometric built-in, whose first argument has `shape`.
    fn geometry(&mut self, function: Math, shape: Shape) -> Option<String> {
        let pairs = |a: &'static str, b: &'static str| {
            (0..shape.size).map(move |k| (shape.component(a, k), shape.component(b, k)))
        };
        let dot = |a, b| sum_of_products(shape.kind, pairs(a, b));
        let f = shape.kind.float_suffix();
        let length = |a| match shape.size {
            1 => format!("fabs{f}({a})"),
            _ => format!("sqrt{f}({})", dot(a, a)),
        };
        Some(match function {
            Math::Dot if shape.kind.is_float() => dot("a", "b"),
            Math::Dot => {
                let products = pairs("a", "b").map(|(a, b)| format!("unsigned({a}) * unsigned({b})"));
                format!("{}({})", shape.kind.c(), products.collect::<Vec<_>>().join(" + "))
            }
            Math::Cross => "{a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x}".into(),
            Math::Length => length("a"),
            Math::Distance => {
                let (name, formula) = operators::binary(BinaryOperator::Subtract, shape.kind);
                let ends = ["a", "b"].map(|code| Typed { code: code.into(), shape });
                let difference = self.each_component(&name, &formula, &ends, shape);
                format!("const auto d = {difference}; return {};", length("d"))
            }
            Math::Normalize => format!("const auto n = {}; return {};", length("a"), build(shape, "$0 / n", &["a"])),
            Math::FaceForward => format!("{} < 0 ? a : {}", dot("b", "c"), build(shape, "-$0", &["a"])),
            Math::Reflect => {
                format!("const auto d = {}; return {};", dot("a", "b"), build(shape, "$0 - 2 * d * $1", &["a", "b"]))
            }
            Math::Refract => format!(
                "const auto d = {}, k = 1 - c * c * (1 - d * d); if (k < 0) return {{}}; return {};",
                dot("a", "b"),
                build(shape, &format!("c * $0 - (c * d + sqrt{f}(k)) * $1"), &["a", "b"])
            ),
            _ => return None,
        })
    }

    /// The body of the helper for `modf` or `frexp`.
    fn float_parts(&mut self, function: Math, shape: Shape) -> Option<String> {
        let f = shape.kind.float_suffix();
        Some(match function {
            Math::Modf => format!(
                "{{{}, {}}}",
                build(shape, &format!("$0 - trunc{f}($0)"), &["a"]),
                build(shape, &format!("trunc{f}($0)"), &["a"])
            ),
            Math::Frexp => format!(
                "{} e = {{}}; const auto f = {}; return {{f, e}};",
                self.shape_name(Shape { kind: ScalarType::I32, ..shape }),
                build(shape, &format!("frexp{f}($0, &$1)"), &["a", "e"])
            ),
            _ => return None,
        })
    }
}

/// The body of the helper for a built-in that packs a vector of `shape` into a word, or unpacks words.
fn packing(function: Math, shape: Shape) -> Option<String> {
    let pack = |formula: &str| {
        let bits = 32 / shape.size;
        let mask = (1_u32 << bits) - 1;
        join(shape.size, " | ", |k| {
            let field = fill(formula, &[shape.component("a", k)]);
            format!("(unsigned({field}) & {mask}u) << {}", k * bits)
        })
    };
    let field = |word: &str, k: usize, bits: usize, signed: bool| {
        let top = format!("{word} << {}", 32 - (k + 1) * bits);
        format!("{}({top}) >> {}", if signed { "int" } else { "unsigned" }, 32 - bits)
    };
    let unpack = |count: usize, signed: bool, formula: &str| {
        let components = join(count, ", ", |k| fill(formula, &[field("a", k, 32 / count, signed)]));
        format!("{{{components}}}")
    };
    // One instruction from sm_61 on.
    let dot = |signed: bool| {
        let ty = if signed { "int" } else { "unsigned" };
        let sum = join(4, " + ", |k| fill("$0 * $1", &["a", "b"].map(|word| field(word, k, 8, signed))));
        format!(
            "\n#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 610\n    return __dp4a({ty}(a), {ty}(b), {ty}(0));\n\
             #else\n    return {sum};\n#endif\n"
        )
    };
    Some(match function {
        Math::Pack4x8snorm => pack("int(floorf(0.5f + 127 * fminf(fmaxf($0, -1.0f), 1.0f)))"),
        Math::Pack4x8unorm => pack("floorf(0.5f + 255 * fminf(fmaxf($0, 0.0f), 1.0f))"),
        Math::Pack2x16snorm => pack("int(floorf(0.5f + 32767 * fminf(fmaxf($0, -1.0f), 1.0f)))"),
        Math::Pack2x16unorm => pack("floorf(0.5f + 65535 * fminf(fmaxf($0, 0.0f), 1.0f))"),
        Math::Pack2x16float => pack("to_half($0)"),
        Math::Pack4xI8 | Math::Pack4xU8 => pack("$0"),
        Math::Pack4xI8Clamp => pack("min(max($0, -128), 127)"),
        Math::Pack4xU8Clamp => pack("min($0, 255u)"),
        Math::Unpack4x8snorm => unpack(4, true, "fmaxf(float($0) / 127, -1.0f)"),
        Math::Unpack4x8unorm => unpack(4, false, "float($0) / 255"),
        Math::Unpack2x16snorm => unpack(2, true, "fmaxf(float($0) / 32767, -1.0f)"),
        Math::Unpack2x16unorm => unpack(2, false, "float($0) / 65535"),
        Math::Unpack2x16float => unpack(2, false, "from_half($0)"),
        Math::Unpack4xI8 => unpack(4, true, "$0"),
        Math::Unpack4xU8 => unpack(4, false, "$0"),
        Math::Dot4I8Packed => dot(true),
        Math::Dot4U8Packed => dot(false),
        _ => return None,
    })
}
