//! The HLSL that wgpu's DX12 backend makes of the modules that we give it.
//!
//! With `WGTENSOR_DUMP` set, these tests write that HLSL out, and `.ci/full dxc` gives it to Microsoft's compilers.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use naga::back::hlsl::{self, ShaderModel};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rayon::prelude::*;

use super::{Checks, blame, module_for_wgpu};
use crate::backend::wgpu::{ledger, subgroups};
use crate::error::error;
use crate::kernel::user::{Choices, Definition};
use crate::kernel::{Shader, dump};
use crate::tests::variants::library_shaders;

/// One of DX12's two compilers.
struct Compiler {
    model: ShaderModel,
    /// What wgpu lets a shader use with it. DX12 never has f64.
    capabilities: Capabilities,
}

const FXC: Compiler = Compiler { model: ShaderModel::V5_1, capabilities: Capabilities::empty() };
const DXC: Compiler =
    Compiler { model: ShaderModel::V6_6, capabilities: Capabilities::SUBGROUP.union(Capabilities::SHADER_FLOAT16) };

/// Users' kernels that spell one type in several ways.
const ALIASED: [&str; 3] = [
    "alias Real = f32;
    @group(0) @binding(0) var<storage, read_write> out: array<f32>;
    @compute @workgroup_size(1) fn main() { out[0] = Real(); out[1] = f32(); }",
    "alias Real = f32;
    @group(0) @binding(0) var<storage, read_write> out: array<f32>;
    @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) {
        var a = array<Real, 2>(out[0], out[1]);
        var b = array<f32, 2>(out[2], out[3]);
        out[4] = a[id.x] + b[id.y];
    }",
    // Loading an array from a buffer also calls for its constructor.
    "alias Pair = array<f32, 2>;
    struct Pairs { named: Pair, plain: array<f32, 2> }
    @group(0) @binding(0) var<storage, read_write> out: array<Pairs>;
    @compute @workgroup_size(1) fn main() { out[1] = out[0]; }",
];

/// Users' kernels that take built-ins in a struct. Zeroing their workgroup memory makes naga ask for `SV_GroupIndex`
/// a second time, which both compilers accept.
const WITH_STRUCTS: [&str; 2] = [
    "struct Lanes { @builtin(subgroup_size) width: u32, @builtin(subgroup_id) subgroup: u32 }
    @group(0) @binding(0) var<storage, read_write> out: array<u32>;
    var<workgroup> widths: array<u32, 4>;
    @compute @workgroup_size(4) fn main(lanes: Lanes, @builtin(local_invocation_index) i: u32) {
        widths[i] = lanes.width + lanes.subgroup;
        workgroupBarrier();
        out[i] = widths[3u - i];
    }",
    "struct Ids { @builtin(local_invocation_index) local: u32, @builtin(num_workgroups) groups: vec3u }
    @group(0) @binding(0) var<storage, read_write> out: array<u32>;
    var<workgroup> counts: array<u32, 4>;
    @compute @workgroup_size(4) fn main(ids: Ids) {
        counts[ids.local] = ids.groups.x;
        workgroupBarrier();
        out[ids.local] = counts[3u - ids.local];
    }",
];

struct Hlsl {
    entry: String,
    text: String,
}

impl Compiler {
    fn has_features_for(&self, shader: &Shader) -> bool {
        Validator::new(ValidationFlags::all(), self.capabilities).validate(&shader.module).is_ok()
    }

    /// Writes `module`, which is a form of `shader`, with the options that wgpu derives from the shader's checks.
    fn translate(&self, shader: &Shader, module: &naga::Module) -> Hlsl {
        let Checks { runtime, zeroes_workgroup_memory } = Checks::of(shader);
        let options = hlsl::Options {
            shader_model: self.model,
            special_constants_binding: Some(hlsl::BindTarget { space: 1, ..Default::default() }),
            zero_initialize_workgroup_memory: zeroes_workgroup_memory,
            restrict_indexing: runtime.bounds_checks,
            force_loop_bounding: runtime.force_loop_bounding,
            ..Default::default()
        };
        let info = Validator::new(ValidationFlags::all(), self.capabilities).validate(module).unwrap();
        let mut text = String::new();
        let written = hlsl::Writer::new(&mut text, &options, &Default::default()).write(module, &info, None);
        Hlsl { entry: written.unwrap().entry_point_names.remove(0).unwrap(), text }
    }
}

/// A shader for each entry point of a user's source.
fn kernels_of(source: &str) -> Vec<Arc<Shader>> {
    let shader = |entry: &naga::EntryPoint| {
        Definition::parse(source, &entry.name).unwrap().specialized(Choices::default()).unwrap().shader.clone()
    };
    naga::front::wgsl::parse_str(source).unwrap().entry_points.iter().map(shader).collect()
}

fn ordinary_kernels() -> Vec<Arc<Shader>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/support/src/ordinary_kernels");
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let sources = paths.filter(|path| path.extension().is_some_and(|extension| extension == "wgsl"));
    sources.flat_map(|path| kernels_of(&std::fs::read_to_string(path).unwrap())).collect()
}

/// The first line that begins the same function as an earlier one. naga starts each function at column 0, and indents
/// its body. Overloads differ in their parameters, so they do not count.
fn defined_twice(hlsl: &str) -> Option<&str> {
    let mut seen = BTreeSet::new();
    let begins_a_function = |line: &&str| line.starts_with(char::is_alphabetic) && line.contains('(');
    hlsl.lines().filter(begins_a_function).find(|line| !seen.insert(*line))
}

fn assert_translate_for_both_compilers(shaders: &[Arc<Shader>]) {
    assert!(shaders.iter().any(|shader| FXC.has_features_for(shader)));
    let faults = shaders.par_iter().flat_map_iter(|shader| {
        let compilers = [FXC, DXC].into_iter().filter(|compiler| compiler.has_features_for(shader));
        compilers.filter_map(|compiler| {
            let Hlsl { entry, text } = compiler.translate(shader, &module_for_wgpu(shader));
            dump(&entry, &format!("cs_{}.hlsl", compiler.model.to_str()), &text);
            if shader.source.text().contains("@builtin(subgroup_size)") && !text.contains("WaveGetLaneCount()") {
                return Some(format!("{entry} never asks for the subgroup's size"));
            }
            defined_twice(&text).map(|line| format!("{entry} defines this twice: {line}"))
        })
    });
    assert_eq!(faults.collect::<BTreeSet<String>>(), BTreeSet::new());
}

#[test]
fn every_variant_defines_each_function_once_and_gets_its_subgroup_builtins() {
    assert_translate_for_both_compilers(&library_shaders());
    // The backend has two shaders of its own.
    assert_translate_for_both_compilers(&[ledger::SHADER.clone().unwrap(), subgroups::shader(256).unwrap().into()]);
}

#[test]
fn users_kernels_define_each_function_once_and_get_their_subgroup_builtins() {
    assert_translate_for_both_compilers(&ordinary_kernels());
    assert_translate_for_both_compilers(&Vec::from_iter(ALIASED.into_iter().flat_map(kernels_of)));
    assert_translate_for_both_compilers(&Vec::from_iter(WITH_STRUCTS.into_iter().flat_map(kernels_of)));
}

/// If a new naga fails this, it no longer needs `without_aliases`.
#[test]
fn an_alias_defines_a_function_twice_unless_it_is_merged() {
    for shader in ALIASED.into_iter().flat_map(kernels_of) {
        let Hlsl { text, .. } = FXC.translate(&shader, &shader.module);
        assert!(defined_twice(&text).is_some(), "{text}");
    }
}

#[test]
fn a_kernel_that_fxc_refuses_gets_the_advice_to_ship_dxc() {
    let kernel = &kernels_of(ALIASED[0])[0];
    let advises = |cause: &str| blame(kernel, error!(Kernel, "main: {cause}")).to_string().contains("dxcompiler.dll");
    assert!(advises("FXC D3DCompile error (Call failed. (0x80004005)): error X3500"));
    assert!(!advises("DXC compile error: validation errors"));
}
