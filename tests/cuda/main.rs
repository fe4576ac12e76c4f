//! Tests the CUDA backend through the public API, in child processes that load the mock libraries of `tests/mock_cuda`.
//!
//! That folder's README lists the `MOCK_*` variables, which describe the GPUs and inject failures. `Calls::take` reads
//! the mock's log of driver calls.

mod cache;
mod faults;
mod graphs;
mod libraries;
mod matrices;
mod picking;
mod pool;
mod stream;
mod threads;
mod tuning;
mod unavailable;

use test_support::child;

fn main() -> std::process::ExitCode {
    let tests = test_support::named![
        tuning::the_tuned_device_and_later_ones_use_the_row_until_it_is_reset,
        unavailable::with_no_driver,
        unavailable::with_a_driver_file_that_is_no_library,
        unavailable::with_a_stub_for_a_driver,
        unavailable::with_a_stub_that_the_programs_run_path_reaches,
        unavailable::with_the_toolkits_real_stub,
        unavailable::with_no_gpu,
        unavailable::with_a_kernel_module_of_another_version,
        unavailable::with_an_unknown_error_code_from_any_call,
        unavailable::with_a_gpu_that_another_process_holds,
        unavailable::with_a_driver_that_lacks_a_function_that_we_call,
        unavailable::with_a_driver_for_cuda_11,
        unavailable::with_no_nvrtc,
        unavailable::with_an_nvrtc_that_lacks_its_builtins,
        unavailable::with_an_nvrtc_newer_than_the_driver,
        unavailable::with_a_driver_that_refuses_the_cubins,
        unavailable::with_a_gpu_too_old_for_nvrtc,
        unavailable::with_a_gpu_too_new_for_nvrtc,
        unavailable::with_an_empty_cuda_visible_devices,
        unavailable::the_next_choice_is_the_same_card_through_vulkan,
        unavailable::after_a_kernel_crashes_or_a_call_fails,
        unavailable::the_real_nvrtc_gets_as_far_as_the_driver_unless_it_lacks_its_builtins,
        libraries::the_cpu_loads_none_and_listing_loads_only_the_driver,
        libraries::a_driver_may_lack_a_function_that_we_never_call,
        libraries::a_stub_earlier_on_the_path_does_not_hide_the_driver,
        libraries::with_only_the_versioned_driver_and_nvrtc_matmul_uses_our_kernel,
        libraries::a_driver_older_than_nvrtc_gets_cubins_and_no_ptx,
        libraries::the_nvrtc_that_suits_the_gpu_and_the_driver_is_chosen,
        libraries::an_nvrtc_without_builtins_is_passed_over_for_one_with_them,
        libraries::nvrtc_is_found_in_toolkits_and_in_conda_and_pip_environments,
        libraries::the_named_folder_comes_before_the_loaders_path,
        libraries::nvrtc_is_found_beside_the_program,
        libraries::a_python_environment_that_is_only_on_the_path_is_searched,
        libraries::a_missing_cublas_is_a_warning_and_a_line_of_the_diagnosis,
        libraries::cublas_can_be_turned_off,
        libraries::a_cublas_that_did_not_start_is_tried_again,
        cache::a_second_process_compiles_nothing,
        cache::another_gpu_or_another_nvrtc_gets_its_own_cubins,
        cache::a_damaged_file_never_reaches_the_driver_and_is_replaced,
        cache::a_cached_cubin_that_the_driver_refuses_is_compiled_again,
        cache::kernels_still_compile_without_a_usable_cache_folder,
        cache::a_read_only_cache_is_read_and_left_alone,
        cache::the_cache_is_made_in_the_users_cache_folder,
        cache::the_oldest_files_go_when_the_cache_is_too_large,
        cache::processes_that_fill_one_cache_at_once_leave_it_whole,
        cache::identical_gpus_on_many_threads_compile_each_kernel_once_with_no_disk_cache,
        cache::trim_unloads_each_module_once_no_stream_needs_it,
        cache::a_models_kernels_are_all_loaded_before_its_first_launch,
        cache::dump_writes_each_cuda_source_beside_its_wgsl,
        picking::a_gpu_is_described_and_opens_by_its_id,
        picking::a_card_has_one_index_and_cuda_is_its_first_api,
        picking::a_card_that_cuda_visible_devices_hides_is_not_reached_through_vulkan,
        picking::an_empty_cuda_visible_devices_hides_every_card_from_vulkan,
        picking::a_hidden_card_stays_hidden_when_cuda_does_not_work,
        picking::cuda_keeps_its_own_numbers_when_they_are_not_in_pci_order,
        picking::auto_goes_on_from_a_gpu_that_is_too_old_to_the_next,
        picking::a_vulkan_driver_that_crashes_as_it_loads_does_not_take_cuda_down,
        pool::eight_gpus_serve_sixteen_threads_in_order_with_one_gpus_answers,
        pool::a_gpu_that_crashes_midway_is_retired_and_its_item_is_answered_once,
        pool::a_gpu_that_does_not_open_is_left_out_and_the_others_say_so,
        pool::a_card_under_two_apis_is_in_the_pool_once_and_tensors_cross_between_all_backends,
        pool::a_trace_times_cublas_and_kernels_by_events_with_no_wait_between_ops,
        stream::uploads_keep_their_order_and_their_bytes_until_they_are_sent,
        stream::a_large_transfer_is_right_and_pins_little,
        stream::a_steady_loop_allocates_nothing,
        stream::an_async_read_is_pending_at_first_and_may_be_dropped,
        stream::a_loop_that_never_reads_keeps_bounded_work_in_flight,
        stream::a_launch_past_the_budget_is_split,
        stream::a_full_gpu_frees_idle_buffers_and_then_fails_without_losing_the_device,
        stream::a_host_that_cannot_pin_memory_fails_the_transfer_alone,
        stream::where_pinning_is_forbidden_transfers_go_through_pageable_memory,
        stream::a_resource_that_is_refused_with_an_unknown_code_does_not_lose_the_device,
        stream::an_upload_that_has_begun_pins_no_more_if_it_cannot,
        stream::a_module_load_that_runs_out_of_memory_trims_and_can_be_retried,
        stream::memory_that_cannot_be_freed_during_the_apps_graph_capture_is_freed_later,
        stream::a_refused_launch_does_not_lose_the_device,
        stream::an_allocation_refused_during_the_apps_graph_capture_does_not_lose_the_device,
        stream::trim_frees_all_that_is_idle_with_work_still_queued_on_it,
        stream::portable_has_no_f64_and_webgpus_largest_buffer,
        graphs::a_repeated_model_is_four_graph_launches_with_nothing_updated,
        graphs::a_decoding_step_is_four_graph_launches_as_its_cache_grows,
        graphs::a_loop_that_never_waits_replays_too,
        graphs::a_run_that_stops_early_or_goes_another_way_loses_nothing,
        graphs::a_small_upload_is_a_node_and_a_large_one_keeps_its_order,
        graphs::a_graph_follows_memory_that_was_freed_and_allocated_again,
        graphs::trim_frees_graphs_modules_and_memory_that_held_commands_use,
        graphs::a_graph_that_fails_is_launched_directly,
        graphs::a_held_launch_that_runs_out_of_memory_runs_later,
        graphs::a_failure_that_comes_after_its_op_loses_the_device,
        graphs::a_trace_and_an_async_read_see_the_held_commands,
        graphs::threads_that_share_a_device_replay_and_wait_at_once,
        graphs::the_graphs_are_bounded_and_go_with_their_device,
        graphs::runs_that_are_forgotten_before_their_graphs_pay_stop_being_captured,
        graphs::a_graph_keeps_to_the_work_budget,
        graphs::graphs_can_be_turned_off_and_need_no_newer_driver,
        graphs::every_kernel_starts_early_on_sm_90_and_none_before,
        threads::two_gpus_used_in_turn_are_read_and_dropped_on_a_new_thread,
        threads::tensors_cross_between_gpus_only_by_to_device,
        threads::the_apps_own_context_stays_current,
        threads::many_threads_open_use_and_drop_devices_at_once,
        threads::threads_that_share_a_device_each_read_their_own_values,
        threads::a_crash_loses_every_device_on_that_gpu_and_no_other,
        threads::a_dropped_device_frees_everything_even_if_it_was_lost,
        threads::exiting_with_live_tensors_and_queued_work_does_not_crash,
        matrices::a_kernel_takes_the_matrix_units_only_where_they_pass_their_trial,
        faults::each_allocation_of_a_model_may_fail,
        faults::each_launch_and_event_of_a_model_may_run_out_of_memory,
        faults::each_large_allocation_on_the_host_may_fail,
        faults::the_memory_limit_may_be_met_at_each_allocation,
        faults::a_shape_that_overflows_allocates_nothing,
        faults::each_submit_and_wait_may_lose_the_device_which_then_opens_again,
        faults::each_kernel_may_crash_and_auto_then_gives_another_device,
        faults::sixteen_threads_get_right_results_and_only_their_own_errors,
        faults::opening_and_dropping_devices_leaks_nothing,
        faults::long_loops_hold_memory_flat,
        faults::trim_frees_compiled_shaders,
    ];
    child::run_if_child(&tests);

    let mut suite = test_support::Suite::default();
    for test in tests {
        suite.test(test.0, move || child::enter(test));
    }
    suite.run()
}
