//! Tests an adapter's F16 conversions and 16-bit stores with a trial launch. No API promises that they round to nearest
//! even, keep subnormals or store every bit, so shaders use them only if they give the bits that our own code gives.

use std::sync::Arc;

use super::Wgpu;
use crate::backend::{Backend, Binding, Dispatch};
use crate::kernel::{Library, Shader, Source};
use crate::{ErrorKind, Result};

const HALVES: u32 = 1 << 16;
const GROUP: u32 = 256;

macro_rules! shader_text {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name))
    };
}
const HARDWARE: &str = shader_text!("hardware_halves.wgsl");

/// Whether the hardware's results are exact. The trial runs once for each driver device.
pub(super) fn are_exact(gpu: &Wgpu) -> Result<bool> {
    if !gpu.driver.device.features().contains(wgpu::Features::SHADER_F16) {
        return Ok(false);
    }
    if let Some(&known) = gpu.driver.exact_halves.get() {
        return Ok(known);
    }
    let passed = match passes(gpu, HARDWARE) {
        // The device is still usable, since shaders without `f16` may compile.
        Err(fault) if fault.kind() == ErrorKind::Kernel => {
            log::debug!("{fault}");
            false
        }
        passed => passed?,
    };
    Ok(*gpu.driver.exact_halves.get_or_init(|| passed))
}

/// What `doctor` says of the trial.
pub(super) fn describe(gpu: &Wgpu) -> &'static str {
    match gpu.driver.exact_halves.get() {
        _ if gpu.limits.converts_halves() => "converted and stored by the hardware",
        Some(false) => "converted in software, since the hardware's results differ",
        _ => "converted in software",
    }
}

fn shader(hardware: &str) -> Result<Shader> {
    let software = shader_text!("scalar/cast.wgsl").replace("decode_f16", "software_decode_f16");
    let software = software.replace("encode_f16", "software_encode_f16");
    let files = [
        ("halves.wgsl", include_str!("halves.wgsl")),
        ("hardware_halves.wgsl", hardware),
        ("cast.wgsl", &software),
        ("common.wgsl", shader_text!("common.wgsl")),
    ];
    let libraries = files.map(|(name, text)| Library::default().with(name, text));
    let mut source = Source::new("try_halves", "enable f16;\n");
    Library::link(&libraries.each_ref(), ["try_halves"], &mut source);
    Shader::parse(source)
}

fn passes(gpu: &Wgpu, hardware: &str) -> Result<bool> {
    let mut stored = vec![0_u16; HALVES as usize];
    let bytes = 0..size_of_val(&stored[..]) as u64;
    let (program, memory) = (gpu.compile(&Arc::new(shader(hardware)?))?, gpu.alloc(bytes.end)?);
    let (bindings, grid) = ([Binding { memory: &memory, bytes: bytes.clone() }], [HALVES / GROUP, 1, 1]);
    gpu.launch(&Dispatch { program: &program, params: &[0], bindings: &bindings, grid, work: 1 })?;
    gpu.read(&memory, bytes)?.finish(bytemuck::cast_slice_mut(&mut stored))?;
    let wrong = stored.into_iter().zip(0..=u16::MAX).find(|(stored, half)| stored != half);
    if let Some((stored, half)) = wrong {
        log::debug!("the trial of F16 stored {stored:#06x} for {half:#06x}");
    }
    Ok(wrong.is_none())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::adapter::GpuOptions;
    use crate::backend::wgpu::adapters;

    #[test]
    fn lavapipe_passes_and_each_way_of_being_inexact_fails() {
        let adapters = adapters();
        let Some(adapter) = adapters.iter().find(|adapter| adapter.name.contains("llvmpipe")) else {
            return crate::tests::skip("there is no lavapipe, whose conversions are known to be exact");
        };
        let gpu = Wgpu::open(adapter, GpuOptions::default()).unwrap();
        assert!(gpu.limits.converts_halves());
        let (pack, unpack) = ("vec2<f16>(vec2(low, high))", "bitcast<vec2<f16>>(word)");
        let faults = [
            // It truncates, it rounds ties away from zero, it saturates, and it flushes subnormals each way.
            (pack, "vec2<f16>(bitcast<vec2<f32>>(bitcast<vec2<u32>>(vec2(low, high)) & vec2(0xffffe000u)))"),
            (pack, "vec2<f16>(vec2(low, high) * 1.0000001)"),
            (pack, "vec2<f16>(min(vec2(low, high), vec2(65504.0)))"),
            (pack, "vec2<f16>(vec2(select(low, 0.0 * low, abs(low) < 0x1p-14), high))"),
            (unpack, "bitcast<vec2<f16>>(select(word, word & 0xffff8000u, (word & 0x7c00u) == 0u))"),
        ];
        for (right, wrong) in faults {
            assert!(!passes(&gpu, &HARDWARE.replace(right, wrong)).unwrap(), "{wrong}");
        }
    }
}
