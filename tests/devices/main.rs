//! Tests devices through the public API: how they are chosen, what they count, and what happens when a driver fails.
//!
//! Drivers and variables are fixed when a process starts, so most tests run their body in a child process, through
//! `Machine::run`. `Machine::SHIM` is lavapipe behind `shim.c`, which logs calls and injects faults.

mod abort;
mod accounting;
mod batching;
mod deadlocks;
mod fallback;
mod faults;
#[cfg(feature = "wgpu-31")]
mod interop;
mod leases;
mod pipeline_cache;
mod pool;
mod selectors;
mod shim;
mod silent;
mod steady;
mod threads;
mod variables;

use test_support::fault_injection::heap::Heap;
use test_support::{Suite, Target, child};

/// The tests of `steady` count allocations.
#[global_allocator]
static HEAP: Heap = Heap;

fn main() -> std::process::ExitCode {
    let tests = test_support::named![
        selectors::the_cpu_alone_maps_no_driver_library,
        selectors::listing_devices_maps_a_driver_library,
        selectors::with_no_driver_auto_and_indices_give_the_cpu,
        selectors::a_software_adapter_opens_only_by_name,
        selectors::each_selector_opens_its_device_however_it_is_typed,
        selectors::every_listed_device_opens_by_its_selector_and_by_its_id,
        selectors::an_unknown_selector_is_an_error_that_names_it,
        selectors::an_index_past_the_last_gpu_is_an_error_that_lists_them,
        selectors::an_api_that_was_not_built_in_says_so,
        selectors::handles_on_one_adapter_are_equal_and_keep_their_own_reasons,
        selectors::two_adapters_are_two_devices_with_to_device_between_them,
        variables::device_steers_auto_and_nothing_else,
        variables::an_unavailable_device_in_the_variable_fails_auto,
        variables::require_gpu_refuses_the_cpu_and_software_but_not_the_cpu_by_name,
        variables::require_gpu_denies_fallback_whatever_the_builder_says,
        variables::a_switch_is_read_in_its_usual_spellings,
        variables::the_builder_overrides_allow_software,
        variables::visible_devices_hides_and_renumbers,
        variables::cpu_isa_forces_an_instruction_set,
        variables::an_unavailable_cpu_isa_fails_all_but_device_cpu,
        variables::an_invalid_value_is_an_error_that_names_it,
        abort::an_aborting_app_survives_having_no_driver,
        abort::each_allocation_of_a_model_may_fail,
        abort::no_thread_calls_the_driver_while_the_exit_tears_it_down,
        abort::a_new_block_of_memory_may_be_refused,
        abort::each_submit_may_lose_the_device,
        abort::each_wait_may_lose_the_device,
        faults::a_lost_device_fails_each_later_call_and_opens_anew,
        faults::a_loss_reaches_every_reading_thread_and_no_wrong_value_does,
        faults::a_failed_allocation_leaves_the_device_and_its_tensors_usable,
        faults::the_buffer_of_an_op_that_failed_goes_back_to_the_driver,
        faults::an_assign_of_many_submissions_needs_no_more_memory_once_it_has_begun,
        faults::a_kernel_that_the_driver_cannot_compile_is_a_kernel_error,
        faults::auto_moves_on_from_a_gpu_that_does_not_work,
        pipeline_cache::a_later_process_gets_intact_code_and_never_a_damaged_or_foreign_file,
        pipeline_cache::a_driver_that_keeps_no_code_leaves_no_files_and_an_unusable_folder_is_no_fault,
        silent::a_dropped_submission_loses_the_device_and_gives_no_stale_data,
        silent::each_command_buffer_may_be_dropped_alone,
        silent::cooperative_matrices_are_not_used_if_the_driver_only_claims_them,
        silent::subgroups_are_measured_and_not_used_if_the_driver_misreports_them,
        batching::small_launches_share_submissions_that_grow_while_the_device_is_busy,
        batching::a_trace_has_the_devices_own_times_and_keeps_the_batches,
        batching::a_long_chain_is_cut_into_submissions_within_the_budget,
        batching::one_large_matmul_is_cut_into_submissions_within_the_budget,
        batching::a_steady_loop_makes_no_driver_buffer,
        batching::a_loop_that_never_reads_holds_a_bounded_number_of_buffers,
        batching::dropping_a_device_frees_every_buffer_that_it_made,
        batching::a_large_read_holds_a_bounded_number_of_buffers,
        batching::trim_gives_buffers_back_to_the_driver,
        steady::a_steady_loop_on_the_cpu_allocates_nothing_and_faults_no_page,
        threads::many_threads_open_use_and_drop_devices_at_once,
        threads::two_hundred_devices_share_one_driver_device_and_no_stats,
        threads::a_cpu_device_starts_only_the_threads_asked_for,
        threads::a_given_pool_is_used_in_place_of_the_global_one,
        threads::zero_threads_is_an_error,
        threads::the_default_follows_affinity_and_rayons_variable,
        fallback::a_fallback_is_right_counted_and_traced,
        fallback::a_fallback_is_logged_once,
        fallback::a_denied_fallback_fails_the_call_that_needs_it,
        fallback::an_adapter_with_f64_needs_no_fallback,
        pool::with_no_gpu_or_only_software_the_pool_is_one_cpu,
        pool::all_has_each_visible_gpu_and_open_all_gives_each_the_options,
        pool::a_mixed_pool_uses_both_devices_at_once,
        pool::a_slow_device_holds_up_no_item_but_its_own,
        pool::an_item_too_large_for_one_device_goes_to_another_and_both_stay,
        pool::a_lost_device_loses_no_item_until_it_was_the_last,
        pool::an_item_whose_queued_work_is_lost_is_retried,
        pool::an_empty_pool_and_a_failed_copy_are_errors_that_say_which,
        pool::a_panic_in_an_item_reaches_the_caller_and_frees_its_device,
        leases::a_lease_is_the_copy_on_its_device_and_may_end_on_another_thread,
        leases::no_two_threads_hold_one_copy_whether_they_lease_or_map,
        leases::a_waiting_thread_gets_its_turn_while_another_leases_in_a_loop,
        leases::leases_and_ops_on_shared_deferred_tensors_in_par_iter_end_and_start_no_thread,
        leases::a_rayon_thread_that_hands_leases_to_jobs_waits_for_each,
        deadlocks::no_wait_shares_a_copy_and_only_one_that_cannot_end_fails,
    ];
    #[cfg(feature = "wgpu-31")]
    let tests = [&tests[..], &interop::tests()].concat();
    child::run_if_child(&tests);

    let mut suite = Suite::for_any_gpu();
    for test in tests {
        suite.test(test.0, move || child::enter(test));
    }
    test_support::tests_on!(suite, [Target::Cpu, Target::Vulkan];
        abort::each_large_allocation_on_the_host_may_fail,
        abort::the_memory_limit_may_be_met_at_each_allocation,
        abort::a_shape_that_overflows_allocates_nothing,
        abort::sixteen_threads_get_right_results_and_only_their_own_errors,
        abort::opening_and_dropping_devices_leaks_nothing,
        abort::long_loops_hold_memory_flat,
        abort::compiled_shaders_are_bounded_and_trim_frees_them,
        threads::an_async_read_finishes_with_nothing_else_polling,
        threads::a_read_dropped_midway_harms_no_later_read,
        threads::four_threads_reading_in_loops_each_get_their_own_values,
        accounting::a_new_device_has_counted_nothing,
        accounting::stats_count_launches_compilations_and_transfers,
        accounting::dropped_memory_is_pooled_until_trim,
        accounting::growing_shapes_stay_within_the_memory_limit,
        accounting::past_the_memory_limit_is_an_error_that_harms_nothing,
        accounting::a_trace_includes_the_launches_of_other_threads,
        accounting::bench_warms_up_and_evaluates_what_is_deferred,
        accounting::to_device_carries_a_deferred_view_there_and_back,
    );
    test_support::tests_on!(suite, [Target::Vulkan]; abort::exiting_with_live_tensors_and_queued_work_does_not_crash);
    suite.run()
}
