//! Tests that a launch appears in the device's statistics and trace, and that a kernel which exceeds the device's
//! limits or needs a feature that it lacks falls back to the CPU visibly.

use test_support::{Outcome, Target};
use wgtensor::ErrorKind::Unsupported;
use wgtensor::{Api, DType, Kernel, Tensor};

use super::{assert_fails, run, shader_with};

pub fn a_launch_is_counted_and_traced(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let kernel = Kernel::from_wgsl(&shader_with("", "y[i] += 1u;").replace("main", "bump"), "bump")?;
    let mut y = Tensor::zeros([64], DType::U32, &device)?.eval()?;
    let before = device.stats();
    let (_, trace) = device
        .trace(|| (0..3).try_for_each(|_| kernel.launch(&device).update("y", &mut y).run([1, 1, 1]).map(drop)))?;
    let after = device.stats();
    assert_eq!((after.launches - before.launches, after.compilations - before.compilations), (3, 1));
    let events: Vec<_> = trace.events.iter().map(|event| (event.op.as_str(), event.api)).collect();
    assert_eq!(events, [("bump", device.info().api); 3]);
    assert_eq!(y.to_vec::<u32>()?, [3; 64]);
    Ok(())
}

pub fn a_grid_may_be_empty_but_not_too_large(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let kernel = Kernel::from_wgsl(&shader_with("", "y[i] = 1u;"), "main")?;
    let launch = |grid| kernel.launch(&device).output("y", [64], DType::U32).run(grid);
    let earlier = launch([1, 1, 1])?;
    assert_fails(launch([65_536, 1, 1]), Unsupported, &["65536", "65535"]);
    assert_fails(launch([1, 1, u32::MAX]), Unsupported, &["65535"]);
    assert_eq!(launch([1, 0, 1])?[0].to_vec::<u32>()?, [0; 64]);
    assert_eq!(earlier[0].to_vec::<u32>()?, [1; 64]);
    assert_fails(Kernel::from_wgsl(&shader_with("", "").replace("(64)", "(64, 32)"), "main"), Unsupported, &["2048"]);
    Ok(())
}

/// Asserts that `source` falls back to the CPU with `reason` in the trace, and fails for that reason if fallback is
/// denied. `source` must compute `y[i] = i`.
fn assert_falls_back(target: Target, source: &str, reason: &str) -> Outcome {
    let device = target.open()?;
    let (y, trace) = device.trace(|| run(source, 1, &device))?;
    assert_eq!((y, device.stats().fallbacks), ((0..64).collect(), 1), "{reason}");
    let event = trace.events.last().unwrap();
    assert!(event.api == Api::Cpu && event.fallback.as_ref().is_some_and(|why| why.contains(reason)), "{event:?}");
    assert_fails(run(source, 1, &crate::open(target)?), Unsupported, &[reason, "denied"]);
    Ok(())
}

/// A shader that computes `y[i] = i` through an array of `words` words of workgroup memory.
fn with_workgroup_words(words: usize) -> String {
    shader_with(&format!("var<workgroup> tile: array<u32, {words}>;"), "tile[i] = i; y[i] = tile[i];")
}

pub fn what_a_device_lacks_falls_back_visibly(target: Target) -> Outcome {
    for (source, reason) in [
        (shader_with("enable f16;", "y[i] = u32(f16(i));"), "f16"),
        (shader_with("enable wgpu_f64;", "y[i] = u32(f64(i));"), "f64"),
        (shader_with("enable subgroups;", "y[i] = i + subgroupMin(i & 1u);"), "subgroups"),
        (shader_with("", "if i < 64u { y[i] = i; }").replace("(64)", "(512)"), "512 invocations"),
        (
            shader_with("enable wgpu_cooperative_matrix;", "var m = coop_mat8x8<f32, C>(); m += m; y[i] = i;"),
            "cooperative matrices",
        ),
        (with_workgroup_words(5000), "workgroup memory"),
    ] {
        assert_falls_back(target, &source, reason)?;
    }
    Ok(())
}

pub fn too_much_workgroup_memory_falls_back(target: Target) -> Outcome {
    assert_falls_back(target, &with_workgroup_words(1 << 17), "workgroup memory")
}

pub fn what_is_past_a_real_devices_limits_falls_back(target: Target) -> Outcome {
    let uniforms: String = (0..20).map(|k| format!("@group(1) @binding({k}) var<uniform> u{k}: u32;")).collect();
    let terms: String = (0..20).map(|k| format!(" + u{k}")).collect();
    let (kernel, device) =
        (Kernel::from_wgsl(&shader_with(&uniforms, &format!("y[i] += i{terms};")), "main")?, target.open()?);
    let mut y = Tensor::full([64], 1000, DType::U32, &device)?;
    (0..20_u32)
        .fold(kernel.launch(&device), |launch, k| launch.uniform(&format!("u{k}"), &k))
        .update("y", &mut y)
        .run([1, 1, 1])?;
    assert_eq!((y.to_vec::<u32>()?[1], device.stats().fallbacks), (1191, 1));
    Ok(())
}
