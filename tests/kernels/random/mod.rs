//! Random programs must give the same words on every backend.
//!
//! `WGTENSOR_TEST_SEEDS=100..5000` picks the programs.

mod expressions;
mod program;

use std::ops::Range;

use wgtensor::{DType, Device, Kernel, Tensor};

use self::program::{INVOCATIONS, Program, SLOTS};
use crate::support::{Outcome, Suite, Target, fail, is_full_run, tests_on};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::CpuChecked, Target::Vulkan, Target::Cuda]; programs_agree_with_the_cpu);
}

/// SplitMix64, so that a seed means the same for good.
#[derive(Default)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn word(&mut self) -> u32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as u32
    }

    fn below(&mut self, count: usize) -> usize {
        self.word() as usize % count
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Often small, or at an edge.
    fn number(&mut self) -> u32 {
        let (small, any) = (self.word() % 9, self.word());
        self.pick(&[small, small, small, any, any, any % 256, !small, 0x7fff_ffff, 0x8000_0000])
    }
}

fn seeds() -> Outcome<Range<u64>> {
    let Ok(range) = std::env::var("WGTENSOR_TEST_SEEDS") else {
        return Ok(0..if is_full_run() { 400 } else { 16 });
    };
    match range.split_once("..") {
        Some((first, end)) => Ok(first.parse()?..end.parse()?),
        None => fail(format!("WGTENSOR_TEST_SEEDS is `{range}`, not FIRST..END")),
    }
}

fn run(kernel: &Kernel, program: &Program, device: &Device) -> wgtensor::Result<Vec<u32>> {
    let inputs = Tensor::from_slice(&program.inputs, [INVOCATIONS], device)?;
    let launch = kernel.launch(device).input("inputs", &inputs).uniform("params", &program.params);
    launch.output("out", [INVOCATIONS, SLOTS], DType::U32).run([program.workgroups, 1, 1])?[0].to_vec()
}

fn difference(program: &Program, device: &Device) -> wgtensor::Result<Option<String>> {
    let kernel = Kernel::from_wgsl(&program.source, "main")?;
    let (found, on_cpu) = (run(&kernel, program, device)?, run(&kernel, program, &Device::cpu())?);
    let at = (0..found.len()).find(|&at| found[at] != on_cpu[at]);
    Ok(at.map(|at| format!("out[{at}] is {:#x}, and {:#x} on the CPU", found[at], on_cpu[at])))
}

fn programs_agree_with_the_cpu(target: Target) -> Outcome {
    let device = crate::open(target)?;
    // A graphics driver need not bring a subgroup together again after a branch.
    let reconverges = target != Target::Vulkan || device.info().name.contains("llvmpipe");
    let (mut faults, mut first) = (String::new(), None);
    for seed in seeds()? {
        let program = Program::new(seed, reconverges && seed % 4 == 3);
        if let Some(fault) = difference(&program, &device).unwrap_or_else(|error| Some(error.to_string())) {
            faults += &format!("seed {seed}: {fault}\n");
            first.get_or_insert(program);
        }
    }
    first.map_or(Ok(()), |program| {
        fail(format!("{faults}The first has params {:?}:\n{}", program.params, program.source))
    })
}
