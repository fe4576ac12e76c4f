//! The functions of the library's shaders that CUDA computes in fewer instructions than their WGSL takes.

use super::half::CONVERSIONS;
use super::text::fill;
use super::unit::Unit;

const RATIO: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ratio.cuh"));

/// Each function's name, the C expression that replaces its body, in which `$0` and `$1` are its arguments, and the
/// definitions that this needs.
const INTRINSICS: [(&str, &str, Option<&str>); 5] = [
    ("hardware_pack_f16", "to_half_pair($0, $1)", Some(CONVERSIONS)),
    ("hardware_pack_bf16", "to_bfloat_pair($0, $1)", Some(CONVERSIONS)),
    ("wide_product", "{$0 * $1, __umulhi($0, $1)}", None),
    ("float_ratio", "modest_ratio($0, $1)", Some(RATIO)),
    // NVRTC never reassociates, so it needs no barrier against that.
    ("float_pinned", "$0", None),
];

impl Unit<'_> {
    /// The statement that replaces the body of a function, if it is one of these.
    pub fn intrinsic(&mut self, function: &naga::Function, arguments: &[String]) -> Option<String> {
        let name = function.name.as_deref().filter(|_| !self.shader.is_users)?;
        let (_, formula, definitions) = INTRINSICS.iter().find(|intrinsic| intrinsic.0 == name)?;
        definitions.iter().for_each(|text| self.define(text));
        Some(format!("return {};", fill(formula, arguments)))
    }
}
