//! Tests an app built with `panic = "abort"`, in which the library cannot rely on catching a panic of wgpu's. Most
//! tests run a scenario from `tests/support/src/fault_injection`, which makes the assertions.

use test_support::aborting::{app, scenario};
use test_support::machine::Machine;
use test_support::{Outcome, Target, named_device};

pub fn an_aborting_app_survives_having_no_driver() -> Outcome {
    Machine::NO_DRIVER.run_program(app()?.arg("no-driver"))
}

/// Runs a scenario that needs no fault from the driver, on the device of `target`.
fn run_scenario(target: Target, name: &str) -> Outcome {
    let (machine, selector) = match (target, named_device(&target.to_string())) {
        (Target::Cpu, _) => (Machine::NO_DRIVER, "cpu"),
        (_, Some(named)) => (Machine::THIS, named),
        _ => (Machine::LAVAPIPE, "vulkan:0"),
    };
    machine.run_program(&mut scenario(name, selector, &[])?)
}

pub fn exiting_with_live_tensors_and_queued_work_does_not_crash(target: Target) -> Outcome {
    // A real driver takes about a second to start.
    let rounds = if named_device(&target.to_string()).is_some() { 5 } else { 25 };
    (0..rounds).try_for_each(|_| run_scenario(target, "idle-exit").and_then(|()| run_scenario(target, "busy-exit")))
}

pub fn no_thread_calls_the_driver_while_the_exit_tears_it_down() -> Outcome {
    Machine::SHIM.with("SHIM_TEARS_DOWN", "1").run_program(&mut scenario("busy-exit", "vulkan:0", &[])?)
}

pub fn each_allocation_of_a_model_may_fail() -> Outcome {
    Machine::SHIM.run_program(&mut scenario("allocations", "vulkan:0", &["SHIM_DIR", "/buffer"])?)
}

pub fn a_new_block_of_memory_may_be_refused() -> Outcome {
    Machine::SHIM.run_program(&mut scenario("blocks", "vulkan:0", &["SHIM_DIR", "/allocate"])?)
}

pub fn each_submit_may_lose_the_device() -> Outcome {
    lose_at("/submit")
}

pub fn each_wait_may_lose_the_device() -> Outcome {
    lose_at("/wait")
}

/// Loses the device at each call that the shim's `switch` controls. The small work budget makes many submissions.
fn lose_at(switch: &str) -> Outcome {
    let machine = Machine::SHIM.with("WGTENSOR_WORK_BUDGET", "3000");
    machine.run_program(&mut scenario("loss", "vulkan:0", &["SHIM_DIR", switch])?)
}

pub fn each_large_allocation_on_the_host_may_fail(target: Target) -> Outcome {
    run_scenario(target, "host")
}

pub fn the_memory_limit_may_be_met_at_each_allocation(target: Target) -> Outcome {
    run_scenario(target, "limit")
}

pub fn a_shape_that_overflows_allocates_nothing(target: Target) -> Outcome {
    run_scenario(target, "overflow")
}

pub fn sixteen_threads_get_right_results_and_only_their_own_errors(target: Target) -> Outcome {
    run_scenario(target, "concurrency")
}

pub fn opening_and_dropping_devices_leaks_nothing(target: Target) -> Outcome {
    run_scenario(target, "reopening")
}

pub fn long_loops_hold_memory_flat(target: Target) -> Outcome {
    run_scenario(target, "loops")
}

pub fn compiled_shaders_are_bounded_and_trim_frees_them(target: Target) -> Outcome {
    run_scenario(target, "shaders")
}
