//! The CPU's loose mode finds what a GPU's arithmetic would break, and no variant holds a constant infinity or NaN.

use std::sync::Arc;

use super::test_device::TestDevice;
use super::variants::library_shaders;
use crate::backend::Backend;
use crate::backend::cpu::threads::Threads;
use crate::backend::cpu::{Cpu, Mode};
use crate::kernel::Shader;
use crate::{DType, Device, Result, Tensor};

/// A loose device whose shaders have `old` replaced by `new`.
fn edited(old: &'static str, new: &'static str) -> Device {
    let edit = move |shader: &Arc<Shader>| super::parse_shader(&shader.source.text().replace(old, new));
    TestDevice::on(Box::new(Cpu::new(Threads::Caller, Mode::Loose))).on_compile(edit).open()
}

fn vector(values: &[f32], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()], device)
}

#[test]
fn no_variant_holds_a_constant_infinity_or_nan() {
    let loose = Cpu::new(Threads::Caller, Mode::Loose);
    for shader in library_shaders() {
        loose.compile(&shader).map(drop).unwrap();
    }
}

#[test]
fn a_constant_infinity_or_nan_is_refused() -> Result<()> {
    let device = edited("bits ^ unseen_zero", "bits");
    for dtype in [DType::F32, DType::F64] {
        let fault = Tensor::ones([1], dtype, &device)?.log()?.eval().unwrap_err();
        assert!(fault.to_string().contains("an infinity or a NaN is a constant"), "{fault}");
    }
    Ok(())
}

#[test]
fn the_drivers_own_division_and_root_are_wrong() -> Result<()> {
    let x = vector(&[f32::MAX, 3.0], &edited("rounded_quotient(a / b, a, b)", "a / b"))?;
    let quotients = x.div(&x)?.to_vec::<f32>()?;
    assert!(quotients[0] == 0.0 && quotients[1] != 1.0, "{quotients:?}");
    let squares = vector(&[4.0, 9.0, 16.0, 25.0], &edited("rounded_root(sqrt(x), x)", "sqrt(x)"))?;
    assert_ne!(squares.sqrt()?.to_vec::<f32>()?, [2.0, 3.0, 4.0, 5.0]);
    Ok(())
}

#[test]
fn subnormals_are_flushed_and_fma_rounds_twice() -> Result<()> {
    let x = vector(&[1e-40, 1e-30, 4097.0], &edited("return a - b;", "return fma(a, a, -(a * a));"))?;
    let factors = vector(&[1e20, 1e-10, 1.0], x.device())?;
    assert_eq!(x.mul(factors)?.to_vec::<f32>()?, [0.0, 0.0, 4097.0]);
    assert_eq!(x.sub(0)?.to_vec::<f32>()?, [0.0; 3]);
    Ok(())
}
