//! The functions of the library's shaders for which CUDA has an instruction that WGSL cannot name.

use super::text::fill;
use super::unit::Unit;

/// Each function's name, and the C expression that replaces its body, in which `$0` and `$1` are its arguments.
const INTRINSICS: [(&str, &str); 3] = [
    ("hardware_pack_f16", "to_half_pair($0, $1)"),
    ("hardware_pack_bf16", "to_bfloat_pair($0, $1)"),
    ("wide_product", "{$0 * $1, __umulhi($0, $1)}"),
];

impl Unit<'_> {
    /// The statement that replaces the body of a function, if it is one of these.
    pub fn intrinsic(&mut self, function: &naga::Function, arguments: &[String]) -> Option<String> {
        let name = function.name.as_deref().filter(|_| !self.shader.is_users)?;
        let (_, formula) = INTRINSICS.iter().find(|intrinsic| intrinsic.0 == name)?;
        if name.starts_with("hardware_pack") {
            self.define_half_conversions();
        }
        Some(format!("return {};", fill(formula, arguments)))
    }
}
