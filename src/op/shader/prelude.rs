//! The generated items that make a file of `shaders/` a variant: types, constants, and buffers with their accessors.

use super::ShaderFile;
use crate::DType;
use crate::kernel::Library;
use crate::op::Step;

/// One definition in a prelude. Most give one WGSL item, and a buffer also gives its accessors.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Def {
    Alias(&'static str, Format),
    Constant(&'static str, u32),
    Flag(&'static str, bool),
    /// The flag `HAS_NAME`.
    Has(&'static str, bool),
    /// A function with the first name, which calls the function with the second. The latter's signature must be on one
    /// line.
    Forward(&'static str, &'static str),
    /// The next storage binding, `name_data`.
    Buffer(&'static str, Format, Access),
    /// A `load_name` and a `load4_name` with no buffer, which give zeros.
    Absent(&'static str, Format),
    /// `fn evaluate`, the fused expression.
    Chain(Vec<Step>),
    /// A file whose items replace those of the same names in the variant's other files, and in files that are linked
    /// later.
    Link(&'static ShaderFile),
}

/// Which accessors a shader uses for a buffer. Positions count elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    /// `load_name(at)`.
    Read,
    /// `load4_name(at, stride, count)`: a vec4 of `count` elements that are `stride` apart, filled up with zeros.
    ReadStrided,
    /// `load4_name` as a single vector load. `at` must be a multiple of 4, `stride` 1, and `count` 0 or at least 4.
    ReadVector,
    /// `store_name(at, value)` and `load_name(at)`. Narrow elements share a word, so they go through atomics.
    Write,
    /// `store4_name(at, elements)`, for elements of whole words, where `at` is a multiple of 4.
    WriteVector,
    /// `encode_name(value)`, for a shader that stores whole words of narrow elements in `name_data` itself.
    WriteWords,
    /// Only `name_data`, an array of `atomic<u32>`.
    Atomic,
}

/// How a shader interprets a buffer's elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Value(DType),
    /// 16 bits in a `u32`, not decoded.
    HalfBits,
    /// F16 that is only read, as WGSL's `f16`, which is an optional feature.
    NativeF16,
}

impl From<DType> for Format {
    fn from(dtype: DType) -> Self {
        Self::Value(dtype)
    }
}

impl Format {
    /// The format for an op that only moves elements. It keeps every bit, and needs no `f64`.
    pub fn bits(dtype: DType) -> Self {
        match dtype.size() {
            1 => DType::U8.into(),
            2 => Self::HalfBits,
            4 => DType::U32.into(),
            _ => DType::I64.into(),
        }
    }

    pub fn widened(self) -> Self {
        match self {
            Self::Value(dtype) => dtype.widened().into(),
            Self::HalfBits => DType::U32.into(),
            Self::NativeF16 => DType::F32.into(),
        }
    }

    /// The type that shaders compute in.
    pub fn wgsl(self) -> &'static str {
        match self {
            Self::Value(DType::F32 | DType::F16 | DType::BF16) | Self::NativeF16 => "f32",
            Self::Value(DType::F64) => "f64",
            Self::Value(DType::I32 | DType::I8) => "i32",
            Self::Value(DType::U32 | DType::U8) | Self::HalfBits => "u32",
            Self::Value(DType::I64) => "vec2<u32>",
            Self::Value(DType::Bool) => "bool",
        }
    }

    fn packing(self) -> Option<Packing> {
        let (bits, decode, encode) = match self {
            Self::HalfBits => (16, "bits", "value"),
            Self::Value(DType::F16) => (16, "decode_f16(bits)", "encode_f16(value)"),
            Self::Value(DType::BF16) => (16, "decode_bf16(bits)", "encode_bf16(value)"),
            Self::Value(DType::U8) => (8, "bits", "value & 255u"),
            Self::Value(DType::I8) => (8, "bitcast<i32>(bits << 24u) >> 24u", "bitcast<u32>(value) & 255u"),
            Self::Value(DType::Bool) => (8, "bits != 0u", "u32(value)"),
            Self::Value(_) | Self::NativeF16 => return None,
        };
        Some(Packing { bits, decode, encode })
    }
}

/// How elements that are narrower than 32 bits are packed in a word, with the WGSL expressions that convert them.
struct Packing {
    bits: u32,
    decode: &'static str,
    encode: &'static str,
}

impl Def {
    pub(super) fn needs_f64(&self) -> bool {
        match self {
            Self::Alias(_, format) | Self::Buffer(_, format, _) | Self::Absent(_, format) => {
                *format == DType::F64.into()
            }
            Self::Chain(steps) => steps.iter().any(|step| step.dtype() == DType::F64),
            Self::Constant(..) | Self::Flag(..) | Self::Has(..) | Self::Forward(..) | Self::Link(_) => false,
        }
    }
}

/// The prelude's text, and the names of its bindings.
pub(super) fn generate(defs: &[Def], libraries: &[&Library]) -> (String, Vec<String>) {
    let mut text = String::from("@group(0) @binding(0) var<uniform> params: Params;\n");
    let mut bindings = vec![String::from("params")];
    for def in defs {
        text += &match *def {
            Def::Alias(name, format) => format!("alias {name} = {};", format.wgsl()),
            Def::Constant(name, value) => format!("const {name} = {value}u;"),
            Def::Flag(name, value) => format!("const {name} = {value};"),
            Def::Has(name, value) => format!("const HAS_{} = {value};", name.to_uppercase()),
            Def::Forward(name, target) => forward(name, target, libraries),
            Def::Absent(name, format) => format!(
                "fn load_{name}(at: u32) -> {0} {{ return {0}(); }}\n\
                 fn load4_{name}(at: u32, stride: u32, count: u32) -> vec4<{0}> {{ return vec4<{0}>(); }}",
                format.wgsl()
            ),
            Def::Chain(ref steps) => Step::to_wgsl(steps),
            Def::Link(_) => continue,
            Def::Buffer(name, format, access) => {
                bindings.push(format!("{name}_data"));
                buffer(bindings.len() - 1, name, format, access)
            }
        };
        text.push('\n');
    }
    (text, bindings)
}

/// The text of a function `name` that has the signature of `target`, and calls it.
fn forward(name: &str, target: &str, libraries: &[&Library]) -> String {
    let declaration = libraries.iter().find_map(|library| library.get(target)).map_or("", |item| item.declaration());
    let signature =
        declaration.split('{').next().and_then(|head| head.split_once(target)).map_or("()", |(_, rest)| rest);
    let before_colons = signature.split(':').take(signature.matches(':').count());
    let arguments: Vec<&str> = before_colons.filter_map(|part| part.rsplit(['(', ' ']).next()).collect();
    let keyword = if signature.contains("->") { "return " } else { "" };
    format!("fn {name}{signature}{{ {keyword}{target}({}); }}", arguments.join(", "))
}

/// The text of a storage binding and its accessors.
fn buffer(binding: usize, name: &str, format: Format, access: Access) -> String {
    let value = format.wgsl();
    let packing = format.packing();
    let element = if format == Format::NativeF16 { "f16" } else { value };
    let stored = match (access, &packing) {
        (Access::Atomic, _) | (Access::Write, Some(_)) => "atomic<u32>".into(),
        (Access::ReadVector | Access::WriteVector, None) => format!("vec4<{element}>"),
        (Access::ReadVector, Some(Packing { bits: 16, .. })) => "vec2<u32>".into(),
        (_, Some(_)) => "u32".into(),
        (_, None) => element.to_string(),
    };
    let mode =
        if matches!(access, Access::Read | Access::ReadStrided | Access::ReadVector) { "read" } else { "read_write" };
    // Accessors that the shader does not call are never linked, so all of them can be written out.
    let accessors = match packing {
        Some(packing) => packed_accessors(name, value, &packing, access == Access::Write),
        None if format == Format::NativeF16 => format!(
            "fn load_{name}(at: u32) -> f32 {{ return f32({name}_data[at]); }}\n\
             fn vector_{name}(index: u32) -> vec4<f32> {{ return vec4<f32>({name}_data[index]); }}\n"
        ),
        None => format!(
            "fn load_{name}(at: u32) -> {value} {{ return {name}_data[at]; }}\n\
             fn store_{name}(at: u32, value: {value}) {{ {name}_data[at] = value; }}\n\
             fn store4_{name}(at: u32, elements: vec4<{value}>) {{ {name}_data[at >> 2u] = elements; }}\n\
             fn vector_{name}(index: u32) -> vec4<{value}> {{ return {name}_data[index]; }}\n"
        ),
    };
    let fill_elements = if access == Access::ReadVector {
        format!("    if count > 0u {{ elements = vector_{name}(at >> 2u); }}\n")
    } else {
        let component = |k| format!("    if count > {k}u {{ elements[{k}] = load_{name}(at + {k}u * stride); }}\n");
        (0..4).map(component).collect()
    };
    format!(
        "@group(0) @binding({binding}) var<storage, {mode}> {name}_data: array<{stored}>;\n{accessors}\
         fn load4_{name}(at: u32, stride: u32, count: u32) -> vec4<{value}> {{\n    \
             var elements = vec4<{value}>();\n{fill_elements}    return elements;\n}}"
    )
}

fn packed_accessors(name: &str, value: &str, packing: &Packing, atomic: bool) -> String {
    let Packing { bits, decode, encode } = *packing;
    let (per_word, mask) = (32 / bits, (1_u32 << bits) - 1);
    let word = format!("{name}_data[at >> {}u]", per_word.ilog2());
    let shift = format!("(at & {}u) * {bits}u", per_word - 1);
    let loaded = if atomic { format!("atomicLoad(&{word})") } else { word.clone() };
    let component = |k: u32| {
        let word = if bits == 16 { format!("words[{}]", k / 2) } else { "words".into() };
        format!("decode_{name}(({word} >> {}u) & {mask}u)", k % per_word * bits)
    };
    let components = [0, 1, 2, 3].map(component).join(", ");
    format!(
        "fn decode_{name}(bits: u32) -> {value} {{ return {decode}; }}\n\
         fn encode_{name}(value: {value}) -> u32 {{ return {encode}; }}\n\
         fn load_{name}(at: u32) -> {value} {{ return decode_{name}(({loaded} >> ({shift})) & {mask}u); }}\n\
         fn store_{name}(at: u32, value: {value}) {{\n    \
             let shift = {shift};\n    \
             atomicAnd(&{word}, ~({mask}u << shift));\n    \
             atomicOr(&{word}, encode_{name}(value) << shift);\n}}\n\
         fn vector_{name}(index: u32) -> vec4<{value}> {{\n    \
             let words = {name}_data[index];\n    \
             return vec4({components});\n}}\n"
    )
}
