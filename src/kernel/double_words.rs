//! Bitcasts between `f64` and `vec2<u32>`, which naga's IR has but its WGSL parser refuses.
//!
//! The scalar library writes them as conversions through `u64`. Replacing those functions by direct bitcasts means that
//! no backend needs 64-bit integers.

use naga::{Expression, Module};

use super::ir::replace_body;

const CONVERSIONS: [&str; 2] = ["double_to_words", "double_from_words"];

/// Makes the body of each conversion one bitcast of its argument.
pub(super) fn with_direct_bitcasts(mut module: Module) -> Module {
    let mut changed = false;
    for (_, function) in module.functions.iter_mut() {
        let (Some(name), [_], Some(result)) = (&function.name, &function.arguments[..], &function.result) else {
            continue;
        };
        if !CONVERSIONS.contains(&name.as_str()) {
            continue;
        }
        let ty = result.ty;
        replace_body(function, |expr| Some(Expression::Bitcast { expr, ty }));
        changed = true;
    }
    if changed {
        // Even an unused `u64` type would require the device feature, so remove it.
        naga::compact::compact(&mut module, naga::compact::KeepUnused::Yes);
    }
    module
}

#[cfg(test)]
mod tests {
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use crate::kernel::{Library, Shader, Source};

    #[test]
    fn the_bits_of_an_f64_need_no_64_bit_integers() {
        let library = Library::default().with("cast.wgsl", include_str!("../../shaders/scalar/cast.wgsl")).with(
            "main.wgsl",
            "var<workgroup> x: f64;\n@compute @workgroup_size(1)\n\
                fn main() { x = double_from_words(double_to_words(x).yx); }",
        );
        let mut source = Source::new("main", "enable wgpu_f64;\n");
        Library::link(&[&library], ["main"], &mut source);
        let module = Shader::parse(source).unwrap().module;
        Validator::new(ValidationFlags::all(), Capabilities::FLOAT64).validate(&module).unwrap();
    }
}
