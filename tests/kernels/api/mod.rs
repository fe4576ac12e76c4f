//! Tests what `Kernel` and `Launch` promise whatever the kernel computes: argument checks, errors, limits and fallback.

mod arguments;
mod findings;
mod interpreter;
mod limits;
mod pointers;
mod source;

use test_support::{Suite, Target, tests, tests_on};
use wgtensor::{ErrorKind, Result};

use crate::TARGETS;

pub fn register(suite: &mut Suite) {
    tests!(suite;
        source::an_error_shows_its_line_column_and_source,
        source::what_is_not_compute_on_buffers_is_refused_by_name,
        source::a_source_too_large_or_too_deep_is_refused,
        source::consts_that_expand_too_far_are_refused,
        source::what_naga_lacks_is_refused,
        source::a_byte_order_mark_is_skipped,
        source::a_size_below_that_of_an_aligned_struct_is_refused,
        pointers::aliased_arguments_are_refused_by_line,
        arguments::a_bad_argument_is_an_error_that_names_it,
        arguments::a_bad_constant_is_an_error_that_names_it,
        interpreter::checked_mode_allows_what_wgsl_allows,
        interpreter::checked_mode_tells_neighbouring_f16s_apart,
        interpreter::checked_mode_does_not_count_padding_as_items,
        interpreter::checked_mode_orders_only_the_subgroup_that_waits,
        interpreter::checked_mode_requires_a_barrier_around_updates_of_a_workgroup_atomic,
        interpreter::an_unchecked_data_race_stays_inside_its_buffer,
        findings::a_read_out_of_bounds_hides_no_later_fault,
        findings::checking_ends_where_it_cannot_go_on,
        findings::a_shuffle_from_an_inactive_lane_is_reported,
        findings::faults_of_cooperative_matrices_are_reported,
        source::a_misused_cooperative_matrix_is_refused,
    );
    #[cfg(target_os = "linux")]
    tests!(suite; source::a_source_past_a_limit_is_refused_in_little_memory);
    tests_on!(suite, TARGETS;
        source::only_what_the_entry_point_reaches_matters,
        arguments::views_are_made_contiguous,
        arguments::outputs_start_as_zeros_and_come_in_the_order_named,
        arguments::an_update_is_in_place_unless_shared,
        arguments::array_length_is_that_of_the_tensor_not_its_buffer,
        arguments::array_length_of_f16s_leaves_out_padding,
        pointers::arguments_may_share_a_variable_that_is_only_read_or_has_one_user,
        arguments::a_bad_index_is_still_reported_after_a_kernel,
        limits::a_launch_is_counted_and_traced,
        limits::a_grid_may_be_empty_but_not_too_large,
        interpreter::loops_that_end_at_different_times_keep_each_invocations_values,
        interpreter::large_variables_are_private_to_each_invocation,
        interpreter::ids_are_right_for_every_shape_of_workgroup,
        interpreter::atomic_counters_miss_nothing,
    );
    tests_on!(suite, [Target::Cpu, Target::CpuChecked, Target::Vulkan]; source::the_deepest_source_allowed_needs_no_deep_stack);
    tests_on!(suite, [Target::VulkanPortable]; limits::what_a_device_lacks_falls_back_visibly);
    tests_on!(suite, [Target::Vulkan, Target::Cuda]; limits::too_much_workgroup_memory_falls_back);
    tests_on!(suite, [Target::Vulkan]; limits::what_is_past_a_real_devices_limits_falls_back);
}

/// Asserts that `result` is an error of this `kind`, whose message contains each of `mentions`.
#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, mentions: &[&str]) {
    let Err(error) = result else { panic!("there is no {kind:?} error that mentions {mentions:?}") };
    let is_right = error.kind() == kind && mentions.iter().all(|words| error.to_string().contains(words));
    assert!(is_right, "expected {kind:?} with {mentions:?}, and got {error:?}");
}

/// Wraps `body` in a shader with 64 invocations per workgroup, after the module-scope declarations `items`.
///
/// `body` can use `i`, the global invocation's index, and the output `y: array<u32>`. If `items` is a single line,
/// `body` starts on line 3, and tests of error messages rely on that.
fn shader_with(items: &str, body: &str) -> String {
    format!(
        "{items}
        @group(0) @binding(0) var<storage, read_write> y: array<u32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {{ let i = id.x; {body} }}"
    )
}

/// Runs a shader from [`shader_with`] in `groups` workgroups, and returns its `y`, which has one word per invocation.
fn run(source: &str, groups: u32, device: &wgtensor::Device) -> Result<Vec<u32>> {
    let launch = wgtensor::Kernel::from_wgsl(source, "main")?.launch(device);
    launch.output("y", [64 * groups as usize], wgtensor::DType::U32).run([groups, 1, 1])?[0].to_vec()
}
