//! The text of a prelude's storage bindings, and of the functions that load and store their elements.
//!
//! Accessors that a shader does not call are never linked, so each binding gets all that its type allows.

use super::prelude::{Access, Format, Spacing};
use crate::DType;

/// How elements that are narrower than 32 bits are packed in a word, with the WGSL expressions that convert them.
struct Packing {
    bits: u32,
    decode: &'static str,
    encode: &'static str,
    /// For a float, the function that rounds two values and packs them in a word. It may change which NaN a value is.
    pack_pair: Option<&'static str>,
}

impl Packing {
    fn of(format: Format) -> Option<Self> {
        let (bits, decode, encode, pack_pair) = match format {
            Format::HalfBits => (16, "bits", "value", None),
            Format::Value(DType::F16) => (16, "decode_f16(bits)", "encode_f16(value)", Some("pack_f16")),
            Format::Value(DType::BF16) => (16, "decode_bf16(bits)", "encode_bf16(value)", Some("pack_bf16")),
            Format::Value(DType::U8) => (8, "bits", "value & 255u", None),
            Format::Value(DType::I8) => (8, "bitcast<i32>(bits << 24u) >> 24u", "bitcast<u32>(value) & 255u", None),
            Format::Value(DType::Bool) => (8, "bits != 0u", "u32(value)", None),
            _ => return None,
        };
        Some(Self { bits, decode, encode, pack_pair })
    }
}

/// One storage binding.
pub(super) struct Buffer<'a> {
    pub name: &'a str,
    pub format: Format,
    pub access: Access,
    /// Whether the device stores 16 bits at a time.
    pub stores_halves: bool,
}

impl Buffer<'_> {
    pub fn text(&self, binding: usize) -> String {
        let Self { name, format, access, .. } = *self;
        let (value, packing) = (format.wgsl(), Packing::of(format));
        let bits = packing.as_ref().map_or(32, |packing| packing.bits);
        let element = if format == Format::NativeF16 { "f16" } else { value };
        let stored = match (access, &packing) {
            (Access::ReadPack { width, spacing: Spacing::Aligned }, _) => words_type(u32::from(width) * bits / 32),
            (Access::ReadPack { .. }, _) => words_type(1),
            (Access::Write, _) if bits == 16 && self.stores_halves => "f16".into(),
            (Access::Atomic, _) | (Access::Write, Some(_)) => "atomic<u32>".into(),
            (Access::ReadVector | Access::WriteVector, None) => format!("vec4<{element}>"),
            (Access::ReadVector | Access::WriteVector, Some(_)) => words_type(bits / 8),
            (Access::WriteVec8, _) => words_type(bits / 4),
            (_, Some(_)) => "u32".into(),
            (_, None) => element.to_string(),
        };
        let is_read =
            matches!(access, Access::Read | Access::ReadStrided | Access::ReadVector | Access::ReadPack { .. });
        let mode = if is_read { "read" } else { "read_write" };
        let mut text = format!("@group(0) @binding({binding}) var<storage, {mode}> {name}_data: array<{stored}>;\n");
        text += &match &packing {
            Some(packing) => self.packed_elements(packing) + &self.packed_vectors(packing),
            None if format == Format::NativeF16 => format!(
                "fn load_{name}(at: u32) -> f32 {{ return f32({name}_data[at]); }}\n\
                 fn vector_{name}(index: u32) -> vec4<f32> {{ return vec4<f32>({name}_data[index]); }}\n"
            ),
            None => format!(
                "fn decode_{name}(bits: u32) -> {value} {{ return bitcast<{value}>(bits); }}\n\
                 fn encode_{name}(value: {value}) -> u32 {{ return bitcast<u32>(value); }}\n\
                 fn load_{name}(at: u32) -> {value} {{ return {name}_data[at]; }}\n\
                 fn store_{name}(at: u32, value: {value}) {{ {name}_data[at] = value; }}\n\
                 fn store4_{name}(at: u32, elements: vec4<{value}>) {{ {name}_data[at >> 2u] = elements; }}\n\
                 fn store_words_{name}(at: u32, words: vec4<u32>) {{ store4_{name}(at, bitcast<vec4<{value}>>(words)); }}\n\
                 fn vector_{name}(index: u32) -> vec4<{value}> {{ return {name}_data[index]; }}\n"
            ),
        };
        if let Access::ReadPack { width, spacing } = access {
            return text + &self.packs(width.into(), spacing, bits);
        }
        let fill_elements = if access == Access::ReadVector {
            format!("    if count > 0u {{ elements = vector_{name}(at >> 2u); }}\n")
        } else {
            let component = |k| format!("    if count > {k}u {{ elements[{k}] = load_{name}(at + {k}u * stride); }}\n");
            (0..4).map(component).collect()
        };
        format!(
            "{text}fn load4_{name}(at: u32, stride: u32, count: u32) -> vec4<{value}> {{\n    \
                 var elements = vec4<{value}>();\n{fill_elements}    return elements;\n}}"
        )
    }

    /// The conversions of one narrow element, and its load and store.
    fn packed_elements(&self, &Packing { bits, decode, encode, .. }: &Packing) -> String {
        let (name, value) = (self.name, self.format.wgsl());
        let (word, shift, mask) = self.place_in_word(bits);
        let (loaded, store) = match self.access {
            Access::Write if bits == 16 && self.stores_halves => (
                format!("bitcast<u32>(vec2({name}_data[at], f16()))"),
                format!("{name}_data[at] = bitcast<vec2<f16>>(encode_{name}(value)).x;"),
            ),
            Access::Write => (
                format!("(atomicLoad(&{word}) >> ({shift})) & {mask}u"),
                format!(
                    "let shift = {shift};\n    \
                     atomicAnd(&{word}, ~({mask}u << shift));\n    \
                     atomicOr(&{word}, encode_{name}(value) << shift);"
                ),
            ),
            _ => (format!("({word} >> ({shift})) & {mask}u"), "missing_write_access();".into()),
        };
        format!(
            "fn decode_{name}(bits: u32) -> {value} {{ return {decode}; }}\n\
             fn encode_{name}(value: {value}) -> u32 {{ return {encode}; }}\n\
             fn load_{name}(at: u32) -> {value} {{ return decode_{name}({loaded}); }}\n\
             fn store_{name}(at: u32, value: {value}) {{\n    {store}\n}}\n"
        )
    }

    /// The word that holds the element at `at`, the element's shift within it, and its mask.
    fn place_in_word(&self, bits: u32) -> (String, String, u32) {
        let per_word = 32 / bits;
        let word = format!("{}_data[at >> {}u]", self.name, per_word.ilog2());
        (word, format!("(at & {}u) * {bits}u", per_word - 1), u32::MAX >> (32 - bits))
    }

    /// The load of four narrow elements, and the store of four or eight.
    fn packed_vectors(&self, &Packing { bits, pack_pair, .. }: &Packing) -> String {
        let (name, value) = (self.name, self.format.wgsl());
        let (per_word, mask) = (32 / bits, u32::MAX >> (32 - bits));
        let components = match self.format {
            Format::Value(DType::F16) => "unpack_f16(words.x), unpack_f16(words.y)".into(),
            _ => list(4, ", ", |k| {
                let word = if bits == 16 { format!("words[{}]", k / 2) } else { "words".into() };
                format!("decode_{name}(({word} >> {}u) & {mask}u)", k % per_word * bits)
            }),
        };
        let element = |k: u32| format!("{}[{}]", ["low", "high"][k as usize / 4], k % 4);
        let field = |k: u32| format!("(encode_{name}({}) << {}u)", element(k), k % per_word * bits);
        let word = |word: u32| match pack_pair {
            Some(pack) => format!("{pack}({}, {})", element(2 * word), element(2 * word + 1)),
            None => list(per_word, " | ", |k| field(word * per_word + k)),
        };
        let width = if self.access == Access::WriteVec8 { 8 } else { 4 };
        let (target, count) = (format!("{name}_data[at / {width}u]"), width / per_word);
        let (packed, last_words) =
            (format!("{}({})", words_type(count), list(count, ", ", word)), &"xyzw"[4 - count as usize..]);
        let high = if width == 8 { format!(", high: vec4<{value}>") } else { String::new() };
        format!(
            "fn vector_{name}(index: u32) -> vec4<{value}> {{\n    \
                 let words = {name}_data[index];\n    \
                 return vec4({components});\n}}\n\
             fn store{width}_{name}(at: u32, low: vec4<{value}>{high}) {{\n    {target} = {packed};\n}}\n\
             fn store_words_{name}(at: u32, words: vec4<u32>) {{ {target} = words.{last_words}; }}\n"
        )
    }

    /// The accessors of [`Access::ReadPack`], for elements of `bits` bits.
    fn packs(&self, width: u32, spacing: Spacing, bits: u32) -> String {
        let (name, value) = (self.name, self.format.wgsl());
        let (word, shift, mask) = self.place_in_word(bits);
        let per_word = 32 / bits;
        let gather = |word: u32| {
            list(per_word, " | ", |k| format!("(bits_{name}(at + {}u * stride) << {}u)", word * per_word + k, k * bits))
        };
        let (words, count, k) = match spacing {
            Spacing::Aligned => (format!("{name}_data[at / {width}u]"), width / per_word, "k"),
            Spacing::Repeated => (format!("bits_{name}(at)"), 1, "0u"),
            Spacing::Strided => (list(width / per_word, ", ", gather), width / per_word, "k"),
        };
        let padding = ", 0u".repeat(4 - count as usize);
        let holder = format!("word_of(pack, {k} / {per_word}u)");
        let exactly = format!("decode_{name}(({holder} >> ({k} % {per_word}u * {bits}u)) & {mask}u)");
        let quickly = match self.format {
            Format::Value(DType::F16) => format!("unpack_f16({holder})[{k} % 2u]"),
            _ => exactly.clone(),
        };
        format!(
            "fn bits_{name}(at: u32) -> u32 {{ return ({word} >> ({shift})) & {mask}u; }}\n\
             fn load_pack_{name}(at: u32, stride: u32) -> vec4<u32> {{ return vec4<u32>({words}{padding}); }}\n\
             fn element_exactly_{name}(pack: vec4<u32>, k: u32) -> {value} {{ return {exactly}; }}\n\
             fn element_quickly_{name}(pack: vec4<u32>, k: u32) -> {value} {{ return {quickly}; }}"
        )
    }
}

/// The WGSL type of 1, 2 or 4 words.
fn words_type(count: u32) -> String {
    if count == 1 { "u32".into() } else { format!("vec{count}<u32>") }
}

fn list(count: u32, separator: &str, item: impl Fn(u32) -> String) -> String {
    Vec::from_iter((0..count).map(item)).join(separator)
}
