//! Compiles the library's kernels with NVIDIA's own NVRTC, which needs no GPU.
//!
//! `WGTENSOR_TEST_NVRTC` names the folder of `pip install --target FOLDER nvidia-cuda-nvrtc-cu12`, or of CUDA 13's
//! `nvidia-cuda-nvrtc`. All variants take minutes, so only `WGTENSOR_TEST_FULL=1` compiles more than a cover of them,
//! and for both architectures.

use std::collections::{BTreeSet, HashSet};
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;

use super::{Library, MAJORS, Nvrtc, libraries};
use crate::DType;
use crate::backend::cuda::tuned::attention;
use crate::backend::cuda::tuned::source::Specialisation;
use crate::backend::cuda::tuned::tile_shapes::Form;
use crate::backend::cuda::tuned::tile_tests;
use crate::backend::cuda::{emit, overlap};
use crate::kernel::Shader;
use crate::op::tuning::{Class, Features, Tuning};
use crate::op::{Chain, Function, Limits, Spec, Step};
use crate::tests::is_full_run;
use crate::tests::variants::{plain_shaders, vector_shaders};

const VARIABLE: &str = "WGTENSOR_TEST_NVRTC";
const ARCHITECTURES: [c_int; 2] = [75, 90];

fn real_nvrtc() -> Option<Nvrtc> {
    let Some(root) = std::env::var_os(VARIABLE).map(PathBuf::from) else {
        crate::tests::skip(&format!("{VARIABLE} does not name a folder with NVRTC"));
        return None;
    };
    let folders = ["", "nvidia/cuda_nvrtc/lib", "nvidia/cu13/lib"].map(|inner| root.join(inner));
    let names = MAJORS.map(|major| libraries::file_name("nvrtc", major));
    let mut files = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    let file =
        files.find(|file| file.is_file()).unwrap_or_else(|| panic!("{VARIABLE}: no NVRTC in {}", root.display()));
    Some(Nvrtc::new(Library::open(&file).unwrap()).unwrap())
}

/// Runs `check` on every item, and reports all that fail. A short run alternates between the architectures.
fn check_all<T: Sync>(items: &[T], check: impl Fn(&T, c_int) -> Result<(), String> + Sync) {
    assert!(!items.is_empty());
    let jobs = ARCHITECTURES.iter().enumerate().flat_map(|(turn, &architecture)| {
        let (first, step) = if is_full_run() { (0, 1) } else { (turn, ARCHITECTURES.len()) };
        items.iter().skip(first).step_by(step).map(move |item| (item, architecture))
    });
    let results = jobs.par_bridge().map(|(item, architecture)| check(item, architecture));
    let faults: Vec<String> = results.filter_map(Result::err).collect();
    assert!(faults.is_empty(), "{} failed:\n{}", faults.len(), faults.join("\n"));
}

/// The source as it is loaded on a GPU of this architecture.
fn as_loaded(source: String, architecture: c_int) -> String {
    if architecture < overlap::OLDEST_ARCHITECTURE { source } else { overlap::with_wait(&source).unwrap() }
}

fn compile_shaders(nvrtc: &Nvrtc, shaders: &[Arc<Shader>]) {
    check_all(shaders, |shader, architecture| {
        let cubin = emit::translate(shader)
            .and_then(|source| nvrtc.compile(shader.source.name(), &as_loaded(source, architecture), architecture));
        assert!(cubin.map_err(|fault| fault.to_string())?.starts_with(b"\x7fELF"));
        Ok(())
    });
}

/// A greedy set cover: few shaders that together have every line of every variant of each entry point. That includes
/// each dtype's types and accessors, each constant's values and each scalar function.
fn cover(shaders: Vec<Arc<Shader>>) -> Vec<Arc<Shader>> {
    let lines = |shader: &Shader| -> HashSet<String> {
        let lines = shader.source.text().lines();
        lines.map(|line| format!("{}:{line}", shader.source.name())).collect()
    };
    let mut left: Vec<_> = shaders.into_iter().map(|shader| (lines(&shader), shader)).collect();
    let mut chosen = Vec::new();
    while let Some(best) = (0..left.len()).max_by_key(|&index| left[index].0.len()) {
        let (covered, shader) = left.swap_remove(best);
        left.retain_mut(|(lines, _)| {
            lines.retain(|line| !covered.contains(line));
            !lines.is_empty()
        });
        chosen.push(shader);
    }
    chosen
}

#[test]
fn the_shader_variants_compile_to_cubins() {
    let Some(nvrtc) = real_nvrtc() else { return };
    let all = [plain_shaders(), vector_shaders()].concat();
    let count = all.len();
    let shaders = if is_full_run() { all } else { cover(all) };
    println!("{} of {count} variants through {nvrtc}", shaders.len());
    compile_shaders(&nvrtc, &shaders);
}

#[test]
fn the_wgsl_that_no_variant_uses_compiles_to_cubins() {
    if let Some(nvrtc) = real_nvrtc() {
        compile_shaders(&nvrtc, &emit::tests::shaders());
    }
}

/// The cubin of a tuned kernel, which must compile, or an error if it spills or uses a stack.
fn cubin_in_registers(nvrtc: &Nvrtc, kernel: &Specialisation, architecture: c_int) -> Result<Vec<u8>, String> {
    let (_, cubin, log) = nvrtc
        .run("kernel", &as_loaded(kernel.source().unwrap(), architecture), architecture, &["--ptxas-options=-v"])
        .unwrap();
    let log = String::from_utf8_lossy(&log);
    assert!(cubin.starts_with(b"\x7fELF"), "{kernel:?}: {log}");
    let frames: Vec<&str> = log.lines().filter(|line| line.contains("stack frame")).collect();
    let is_clean = |line: &&str| line.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
    match !frames.is_empty() && frames.iter().all(is_clean) {
        true => Ok(cubin),
        false => Err(format!("{kernel:?} for sm_{architecture}: {frames:?}")),
    }
}

/// Whether a cubin has a run of matrix instructions. From sm_70 on, an instruction is 16 aligned bytes with its opcode in
/// the low 12 bits, and `nvdisasm` shows that `HMMA` is 0x23c, and that `HGMMA` is 0x9f0 or 0xdf0. Data could match by
/// chance, but not this often.
fn has_matrix_instructions(cubin: &[u8]) -> bool {
    let opcodes = cubin.chunks_exact(16).map(|bytes| u16::from_le_bytes([bytes[0], bytes[1]]) & 0xfff);
    opcodes.filter(|opcode| [0x23c, 0x9f0, 0xdf0].contains(opcode)).count() >= 4
}

/// Checks that each kernel keeps everything in registers, and has matrix instructions exactly if its flag says so.
fn check_instructions(
    nvrtc: &Nvrtc,
    architecture: c_int,
    kernels: impl Iterator<Item = (Specialisation, bool)> + Send,
) {
    let check = |(kernel, uses_matrix_units)| match cubin_in_registers(nvrtc, &kernel, architecture) {
        Ok(cubin) if has_matrix_instructions(&cubin) == uses_matrix_units => None,
        Ok(_) => Some(format!("{kernel:?} for sm_{architecture} has the wrong instructions")),
        Err(fault) => Some(fault),
    };
    let faults: Vec<String> = kernels.par_bridge().filter_map(check).collect();
    assert!(faults.is_empty(), "{} failed:\n{}", faults.len(), faults.join("\n"));
}

#[test]
fn the_tuned_kernels_compile_and_keep_everything_in_registers() {
    let Some(nvrtc) = real_nvrtc() else { return };
    check_all(&Specialisation::all(), |kernel, architecture| {
        cubin_in_registers(&nvrtc, kernel, architecture).map(drop)
    });
}

#[test]
fn the_tiles_keep_everything_in_registers_and_have_the_instructions_of_their_form() {
    let Some(nvrtc) = real_nvrtc() else { return };
    for architecture in ARCHITECTURES.into_iter().filter(|&architecture| architecture == 90 || is_full_run()) {
        let kernels = tile_tests::sampled_kernels(architecture);
        check_instructions(&nvrtc, architecture, kernels.into_iter().map(|(form, kernel)| (kernel, form != Form::Fma)));
    }
}

#[test]
fn attention_keeps_everything_in_registers_and_its_half_tiles_have_matrix_instructions() {
    let Some(nvrtc) = real_nvrtc() else { return };
    for architecture in ARCHITECTURES {
        // A short run takes the first two, which are the largest tiles for F16, and a sample of the rest.
        let is_taken = |(index, kernel)| (is_full_run() || index < 2 || index % 17 == 0).then_some(kernel);
        let kernels = attention::all_kernels(architecture).into_iter().enumerate().filter_map(is_taken);
        check_instructions(&nvrtc, architecture, kernels.map(|kernel| (kernel, attention::uses_matrix_units(&kernel))));
    }
}

#[test]
fn the_vector_shaders_keep_everything_in_registers() {
    let Some(nvrtc) = real_nvrtc() else { return };
    let mut shaders = vector_shaders();
    shaders.retain(|shader| shader.source.text().contains("var<private> held"));
    check_all(&shaders, |shader, architecture| {
        let source = emit::translate(shader).unwrap();
        let (_, _, log) = nvrtc.run("kernel", &source, architecture, &["--ptxas-options=-v"]).unwrap();
        let log = String::from_utf8_lossy(&log).into_owned();
        log.contains(" 0 bytes stack frame").then_some(()).ok_or(log)
    });
}

/// The size of the section that holds a translated kernel's machine code, from the section headers of its ELF file.
fn code_bytes(cubin: &[u8]) -> usize {
    const IS_EXECUTABLE: usize = 4;
    let field =
        |at: usize, len: usize| cubin[at..at + len].iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let headers = (0..field(0x3c, 2)).map(|index| field(0x28, 8) + index * field(0x3a, 2));
    headers.filter(|header| field(header + 8, 8) & IS_EXECUTABLE != 0).map(|header| field(header + 0x20, 8)).sum()
}

#[test]
fn an_f16_add_takes_under_40_instructions_for_each_pair() {
    const INSTRUCTION_BYTES: usize = 16;
    let Some(nvrtc) = real_nvrtc() else { return };
    let mut chain = Chain::copy(DType::F16);
    let second = chain.push(Step::Load { input: 1, dtype: DType::F16 });
    chain.push_call(Function::known("add", DType::F16), &[0, second]);
    let spec = Spec::dense(DType::F16, [1 << 20].into_iter().collect());
    let tuning = Tuning::of(Class::Cuda, Features { subgroup: 32, f16: true, matrices: None }, "").unwrap();
    let limits = Limits { tuning, exact_halves: true, ..Limits::NONE };
    let plan = chain.into_op([spec.clone(), spec.clone()], spec).lower(&limits);
    let shader = plan.launches[0].variant.shader().unwrap();
    assert_eq!(shader.source.name(), "each_vec8");
    let cubin = nvrtc.compile("add", &emit::translate(&shader).unwrap(), 90).unwrap();
    // This counts the whole kernel, with its padding and its path for NaN. A thread adds four pairs.
    let instructions = code_bytes(&cubin) / INSTRUCTION_BYTES;
    assert!((1..4 * 40).contains(&instructions), "{instructions} instructions");
}

#[test]
fn the_specialisations_reach_every_file_of_kernels() {
    let tiles = tile_tests::sampled_kernels(90).into_iter().map(|(_, kernel)| kernel).collect();
    let kernels = [Specialisation::all(), attention::all_kernels(90), tiles].concat();
    let sources: BTreeSet<String> = kernels.iter().map(|kernel| kernel.source().unwrap()).collect();
    for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels")).unwrap() {
        let path = entry.unwrap().path();
        let text = std::fs::read_to_string(&path).unwrap();
        assert!(sources.iter().any(|source| source.contains(&text)), "{}", path.display());
    }
}
