//! Every shader variant translates for Vulkan and Metal, and fits WebGPU's defaults.
//!
//! The tests for DX12 are in `backend/wgpu/pipeline/hlsl_tests.rs`.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use naga::back::{msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, Expression, Statement, TypeInner};
use rayon::prelude::*;

use super::variants::{library_shaders, plain_shaders};
use crate::kernel::Shader;
use crate::kernel::user::blocks;
use crate::op::Limits;

fn each_shader(check: impl Fn(&Shader) -> Result<(), String> + Sync) {
    let fault = |shader: &Shader| check(shader).err().map(|fault| format!("{fault}\n{}", shader.source.text()));
    if let Some(fault) = library_shaders().par_iter().find_map_any(|shader| fault(shader)) {
        panic!("{fault}");
    }
}

fn uses_f64(shader: &Shader) -> bool {
    shader.source.text().starts_with("enable wgpu_f64;")
}

fn uses_matrices(shader: &Shader) -> bool {
    !shader.matrices.types.is_empty()
}

#[test]
fn the_variants_reach_every_item_of_every_shader_file() {
    let shaders = library_shaders();
    let linked: BTreeSet<&str> = shaders.iter().flat_map(|shader| shader.source.text().lines()).collect();
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/shaders");
    let files = [folder.to_string(), format!("{folder}/scalar")].map(|folder| std::fs::read_dir(folder).unwrap());
    let mut unreached = Vec::new();
    for path in files.into_iter().flatten().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
        let text = std::fs::read_to_string(&path).unwrap();
        let missing = text.lines().filter(|line| line.starts_with("fn ") && !linked.contains(line));
        unreached.extend(missing.map(|line| format!("{}: {line}", path.display())));
    }
    assert!(unreached.is_empty(), "{}", unreached.join("\n"));
}

/// NVIDIA's Vulkan driver gave wrong results for a reduction whose team exchanged `bool`s there.
#[test]
fn no_variant_has_a_bool_in_workgroup_memory() {
    each_shader(|shader| {
        let module = &shader.module;
        let shared = module.global_variables.iter().filter(|(_, variable)| variable.space == AddressSpace::WorkGroup);
        let mut leaves = shared.flat_map(|(_, variable)| crate::kernel::leaf_types(&module.types, variable.ty));
        let has_bool = leaves.any(|leaf| leaf.scalar() == Some(naga::Scalar::BOOL));
        if has_bool { Err("it has a bool in workgroup memory".into()) } else { Ok(()) }
    });
}

#[test]
fn every_variant_fits_the_default_limits_and_a_plain_one_needs_no_optional_feature() {
    let plain: BTreeSet<u64> = plain_shaders().iter().map(|shader| shader.id).collect();
    each_shader(|shader| {
        let module = &shader.module;
        let capabilities = match (plain.contains(&shader.id), uses_f64(shader)) {
            (true, true) => Capabilities::FLOAT64,
            (true, false) => Capabilities::empty(),
            (false, _) => Capabilities::SUBGROUP | Capabilities::SHADER_FLOAT16 | Capabilities::COOPERATIVE_MATRIX,
        };
        Validator::new(ValidationFlags::all(), capabilities).validate(module).map_err(|fault| format!("{fault:?}"))?;
        let shared = module.global_variables.iter().filter(|(_, variable)| variable.space == AddressSpace::WorkGroup);
        let shared: u32 = shared
            .map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16))
            .sum();
        // Some tiles are taken only where they fit, as `tiles.rs` checks. NVIDIA's limit is 48 KiB, and WebGPU's default
        // is 16 KiB.
        let room = match shader.source.text().contains("fn stage_block") {
            _ if uses_matrices(shader) => 48 << 10,
            true => 16 << 10,
            false => Limits::MIN_WORKGROUP_BYTES,
        };
        let needs = [
            ("bytes of workgroup memory", shared, room),
            ("invocations", shader.entry().workgroup_size.iter().product(), 256),
            ("storage buffers", shader.writable.len() as u32, 8),
            // WebGPU allows more, but this is what a CUDA kernel's parameters hold.
            ("bytes of uniform", shader.uniform_bytes, 2048),
        ];
        let excess = needs.into_iter().find(|(_, needed, limit)| needed > limit);
        excess.map_or(Ok(()), |(what, needed, limit)| Err(format!("{needed} {what}, past {limit}")))
    });
}

#[test]
fn every_variant_is_valid_spirv() {
    let Ok(version) = Command::new("spirv-val").arg("--version").output() else {
        return super::skip("spirv-val is not installed");
    };
    // Debian 12's is older than Vulkan's cooperative matrices, so `.ci/full lavapipe` runs this again with a newer one.
    let knows_matrices = version.stdout.as_slice() >= b"SPIRV-Tools v2024".as_slice();
    each_shader(|shader| {
        // Vulkan 1.1's version, the first with subgroups.
        let options = spv::Options { lang_version: (1, 3), ..Default::default() };
        let words = spv::write_vec(&shader.module, &shader.info, &options, None).map_err(|fault| fault.to_string())?;
        if uses_matrices(shader) && !knows_matrices {
            return Ok(());
        }
        let mut command = Command::new("spirv-val");
        command.args(["--target-env", "vulkan1.1", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut validator = command.spawn().unwrap();
        validator.stdin.take().unwrap().write_all(bytemuck::cast_slice(&words)).unwrap();
        let output = validator.wait_with_output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        // naga gives a stride to arrays in workgroup memory too. A newer spirv-val objects to that, after it has checked
        // the instructions. Drivers accept it, and wgpu hides the same message from its validation layers.
        let is_nagas_stride = message.contains("[VUID-StandaloneSpirv-None-10684]");
        if output.status.success() || is_nagas_stride { Ok(()) } else { Err(message.into()) }
    });
}

#[test]
fn every_variant_without_f64_translates_to_msl() {
    each_shader(|shader| {
        // Metal has no f64, and loads matrices only from arrays of scalars.
        if uses_f64(shader) || shader.matrices.vector_arrays {
            return Ok(());
        }
        let options =
            msl::Options { lang_version: if uses_matrices(shader) { (2, 3) } else { (2, 0) }, ..Default::default() };
        let (_, metal) = msl::write_string(&shader.module, &shader.info, &options, &Default::default())
            .map_err(|fault| fault.to_string())?;
        metal.entry_point_names[0].as_ref().map(drop).map_err(ToString::to_string)
    });
}

/// The first store to a vector's component at a run-time index, which DX12's older compiler refuses.
fn dynamic_component_store(shader: &Shader) -> Option<String> {
    fn stores<'a>(block: &'a naga::Block, found: &mut Vec<(&'a naga::Handle<Expression>, naga::Span)>) {
        for (statement, &span) in block.span_iter() {
            if let Statement::Store { pointer, .. } = statement {
                found.push((pointer, span));
            }
            blocks(statement).into_iter().for_each(|inner| stores(inner, found));
        }
    }
    let functions = shader.module.functions.iter().map(|(handle, function)| (function, &shader.info[handle]));
    functions.chain([(&shader.entry().function, shader.info.get_entry_point(0))]).find_map(|(function, info)| {
        let mut found = Vec::new();
        stores(&function.body, &mut found);
        let (_, span) = found.into_iter().find(|(pointer, _)| {
            let Expression::Access { base, .. } = function.expressions[**pointer] else {
                return false;
            };
            let pointee = info[base].ty.inner_with(&shader.module.types).pointer_base_type();
            pointee.is_some_and(|pointee| matches!(pointee.inner_with(&shader.module.types), TypeInner::Vector { .. }))
        })?;
        Some(shader.source.describe(span))
    })
}

#[test]
fn no_variant_stores_to_a_vector_component_at_a_run_time_index() {
    let offender =
        "@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) { var v = vec4(0u); v[i] = 1u; }";
    assert!(dynamic_component_store(&super::parse_shader(offender)).is_some());
    each_shader(|shader| dynamic_component_store(shader).map_or(Ok(()), Err));
}
