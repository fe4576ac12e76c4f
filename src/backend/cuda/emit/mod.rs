//! Translates a shader's naga IR to self-contained CUDA C that keeps WGSL's semantics.
//!
//! Each WGSL function becomes a `__device__` function (`function`, `statement`, `expression`), and a kernel named
//! [`KERNEL_NAME`] calls the entry point (`entry`). Types and helper functions are defined on first use (`unit`).
//!
//! The kernel takes the uniform by value, padded to a multiple of 16 bytes, then a pointer and a length in words for
//! each storage binding. A thread block is one workgroup, flattened along x.
//!
//! An index past the end of a runtime-sized array reads zero and writes nothing. One past a fixed size is clamped.
//! As on wgpu, the library's own shaders go without those checks unless they index by a tensor's data, and without
//! zeroed workgroup memory.

mod bitcast;
mod builtins;
mod convergence;
mod cooperative;
mod entry;
mod expression;
mod function;
mod half;
mod intrinsics;
mod layout;
mod matrix;
mod names;
mod operators;
mod place;
mod statement;
mod subgroup;
#[cfg(test)]
pub(super) mod tests;
mod text;
mod types;
mod unit;

pub(crate) use self::cooperative::WITHOUT_MATRIX_UNITS;
use crate::Result;
use crate::kernel::Shader;

/// NVRTC's options, besides the architecture, for translated shaders and for `kernels/`.
///
/// NVRTC would contract a product and a sum across inlined calls, and a fused chain would then differ from its
/// ops run one by one. So contraction is off, and the translator writes `fmaf` itself where one WGSL expression
/// has both, as in inner products and polynomials. The defaults keep subnormals, and round `/` and `sqrt` exactly.
pub(crate) const OPTIONS: &[&str] = &["--std=c++17", "--fmad=false"];

/// The name of the kernel in every translated shader.
pub(crate) const KERNEL_NAME: &str = "wgtensor_main";

/// The qualifier on each buffer that a kernel only reads. It promises that no written buffer is the same memory.
pub(crate) const RESTRICT: &str = " __restrict__";

/// The shader as CUDA C, or an error that names what CUDA cannot take.
pub(crate) fn translate(shader: &Shader) -> Result<String> {
    let shader = &*shader.without_identities()?;
    let mut unit = unit::Unit::new(shader);
    let threads = entry::check_limits(&unit)?;
    let mut functions = String::new();
    for (handle, function) in shader.module.functions.iter() {
        let (text, callee) = function::write(&mut unit, function, &shader.info[handle])?;
        functions += &text;
        unit.callees.push(callee);
    }
    let info = shader.info.get_entry_point(0);
    let (text, main) = function::write(&mut unit, &shader.entry().function, info)?;
    let kernel = entry::write(&mut unit, &main, threads)?;
    let title = shader.source.name().escape_debug();
    Ok(format!("// The shader `{title}`, translated from WGSL.\n\n{}\n{functions}{text}{kernel}", unit.definitions()))
}

/// Translates one function of a shader and those that it calls, and returns the CUDA C and the function's name in it.
/// The function must not use any module-scope variable.
pub(crate) fn translate_function(shader: &Shader, name: &str) -> Result<(String, String)> {
    let shader = &*shader.without_identities()?;
    let mut unit = unit::Unit::new(shader);
    let mut functions = String::new();
    // naga orders each function after all those that it calls.
    for (handle, function) in shader.module.functions.iter() {
        let (text, callee) = function::write(&mut unit, function, &shader.info[handle])?;
        if callee.globals.is_empty() {
            functions += &text;
        }
        if function.name.as_deref() == Some(name) {
            return Ok((format!("{}\n{functions}", unit.definitions()), callee.name));
        }
        unit.callees.push(callee);
    }
    Err(unit.refuse(format_args!("the missing function `{name}`")))
}
