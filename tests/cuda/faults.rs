//! Runs the scenarios of `tests/support/src/fault_injection`, which make the assertions, on the mock CUDA driver.

use test_support::aborting::scenario;
use test_support::cuda_machine::{cuda, with_libraries};
use test_support::machine::Machine;
use test_support::{Outcome, mock_cuda};

/// The variable that names the file with which a scenario turns the mock's failures on and off.
const SWITCH: &[&str] = &["MOCK_FAIL_WHILE"];

/// A machine with the mock driver, NVRTC and cuBLAS. The log of calls is off, because long scenarios would make it
/// huge.
fn whole_toolkit() -> Outcome<Machine> {
    Ok(with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?])?.without("MOCK_LOG"))
}

/// Makes each launch exhaust the work budget, so that the scenario has many events and waits that can fail.
fn with_tiny_work_budget(machine: Machine) -> Machine {
    machine.with("WGTENSOR_WORK_BUDGET", "3000")
}

pub fn each_allocation_of_a_model_may_fail() -> Outcome {
    let machine = whole_toolkit()?.failing_on_demand("cuMemAlloc=2,cuMemAllocHost=2");
    machine.run_program(&mut scenario("allocations", "cuda:0", SWITCH)?)
}

pub fn each_launch_and_event_of_a_model_may_run_out_of_memory() -> Outcome {
    let machine = cuda()?.without("MOCK_LOG").failing_on_demand("cuLaunchKernel=2,cuEventCreate=2,cuEventRecord=2");
    machine.with("WGTENSOR_WORK_BUDGET", "1e5").run_program(&mut scenario("allocations", "cuda:0", SWITCH)?)
}

pub fn each_large_allocation_on_the_host_may_fail() -> Outcome {
    whole_toolkit()?.run_program(&mut scenario("host", "cuda:0", &[])?)
}

pub fn the_memory_limit_may_be_met_at_each_allocation() -> Outcome {
    whole_toolkit()?.run_program(&mut scenario("limit", "cuda:0", &[])?)
}

pub fn a_shape_that_overflows_allocates_nothing() -> Outcome {
    whole_toolkit()?.run_program(&mut scenario("overflow", "cuda:0", &[])?)
}

pub fn each_submit_and_wait_may_lose_the_device_which_then_opens_again() -> Outcome {
    let submits = ["cuLaunchKernel", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuEventRecord"];
    for calls in [&submits[..], &["cuEventQuery", "cuEventSynchronize", "cuStreamSynchronize"]] {
        let failures = Vec::from_iter(calls.iter().map(|call| format!("{call}=999"))).join(",");
        let machine = with_tiny_work_budget(cuda()?.without("MOCK_LOG")).failing_on_demand(&failures);
        machine.run_program(&mut scenario("loss", "cuda:0", SWITCH)?)?;
    }
    Ok(())
}

/// A crashed kernel makes its GPU unusable for the rest of the process, so the mock has a GPU for each crash.
pub fn each_kernel_may_crash_and_auto_then_gives_another_device() -> Outcome {
    let machine = with_tiny_work_budget(whole_toolkit()?).with("MOCK_DEVICES", "90").failing_on_demand("kernel=719");
    machine.run_program(&mut scenario("loss", "auto", SWITCH)?)
}

pub fn sixteen_threads_get_right_results_and_only_their_own_errors() -> Outcome {
    whole_toolkit()?.run_program(&mut scenario("concurrency", "cuda:0", &[])?)
}

pub fn opening_and_dropping_devices_leaks_nothing() -> Outcome {
    whole_toolkit()?.run_program(&mut scenario("reopening", "cuda:0", &[])?)
}

pub fn long_loops_hold_memory_flat() -> Outcome {
    cuda()?.without("MOCK_LOG").run_program(&mut scenario("loops", "cuda:0", &[])?)
}

pub fn trim_frees_compiled_shaders() -> Outcome {
    cuda()?.without("MOCK_LOG").run_program(&mut scenario("shaders", "cuda:0", &[])?)
}
