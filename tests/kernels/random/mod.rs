//! Differential fuzzing: a randomly generated WGSL program must give the same words on every backend as on the CPU.
//!
//! `WGTENSOR_TEST_SEEDS=100..5000` chooses the seeds of the programs.

mod expressions;
mod program;

use test_support::random::{Random, seeds};
use test_support::{Outcome, Suite, Target, fail, tests_on};
use wgtensor::{DType, Device, Kernel, Tensor};

use self::program::{INVOCATIONS, RandomProgram, SLOTS};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::CpuChecked, Target::Vulkan, Target::Cuda]; programs_agree_with_the_cpu);
}

/// A random operand, which is often small or at the edge of a range.
fn number(random: &mut Random) -> u32 {
    let (small, any) = (random.word() % 9, random.word());
    random.pick(&[small, small, small, any, any, any % 256, !small, 0x7fff_ffff, 0x8000_0000])
}

fn run(kernel: &Kernel, program: &RandomProgram, device: &Device) -> wgtensor::Result<Vec<u32>> {
    let inputs = Tensor::from_slice(&program.inputs, [INVOCATIONS], device)?;
    let launch = kernel.launch(device).input("inputs", &inputs).uniform("params", &program.params);
    launch.output("out", [INVOCATIONS, SLOTS], DType::U32).run([program.workgroups, 1, 1])?[0].to_vec()
}

/// Describes the first word in which the outputs on `device` and on the CPU differ, if there is one.
fn difference(program: &RandomProgram, device: &Device) -> wgtensor::Result<Option<String>> {
    let kernel = Kernel::from_wgsl(&program.source, "main")?;
    let (found, on_cpu) = (run(&kernel, program, device)?, run(&kernel, program, &Device::cpu())?);
    let at = (0..found.len()).find(|&at| found[at] != on_cpu[at]);
    Ok(at.map(|at| format!("out[{at}] is {:#x}, and {:#x} on the CPU", found[at], on_cpu[at])))
}

fn programs_agree_with_the_cpu(target: Target) -> Outcome {
    let device = crate::open(target)?;
    // A graphics driver need not reconverge a subgroup after a branch. Subgroup operations are generated only for the
    // targets that are known to do so.
    let reconverges = target != Target::Vulkan || device.info().name.contains("llvmpipe");
    let (mut faults, mut first) = (String::new(), None);
    for seed in seeds(16, 400)? {
        let program = RandomProgram::new(seed, reconverges && seed % 4 == 3);
        if let Some(fault) = difference(&program, &device).unwrap_or_else(|error| Some(error.to_string())) {
            faults += &format!("seed {seed}: {fault}\n");
            first.get_or_insert(program);
        }
    }
    first.map_or(Ok(()), |program| {
        fail(format!("{faults}The first has params {:?}:\n{}", program.params, program.source))
    })
}
