//! Tests each feature and built-in function of compute WGSL on every backend, against values worked out in Rust.
//!
//! Most tests are tables of `"WGSL expression" => Rust expression`, which `table.rs` explains and runs.

mod floats;
mod integers;
mod language;
mod layouts;
mod matrices;
mod subgroups;
mod table;

use test_support::{Suite, Target, tests_on};

use crate::TARGETS;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, TARGETS;
        integers::integer_operators_wrap_and_never_trap,
        integers::bit_built_ins_have_their_values,
        integers::packing_built_ins_have_their_values,
        floats::f32_built_ins_have_their_values,
        floats::f16_built_ins_have_their_values,
        floats::f32_vectors_and_matrices_have_their_values,
        floats::f16_vectors_and_matrices_have_their_values,
        floats::f16_rounding_conversions_and_bitcasts_are_exact,
        language::control_flow_takes_every_form,
        language::values_pointers_and_functions_keep_their_meaning,
        language::atomics_return_what_they_replace,
        language::overrides_set_values_and_sizes,
        layouts::structs_have_the_layout_of_wgsl,
        layouts::f16_structs_have_the_layout_of_wgsl,
        layouts::align_and_size_hold_at_every_depth,
        layouts::an_odd_number_of_f16s_keeps_its_length,
        layouts::uniforms_may_be_many_and_large,
        matrices::cooperative_matrices_multiply_in_each_order_and_type,
        matrices::cooperative_matrices_lie_in_vectors_structs_and_nested_arrays,
        subgroups::subgroup_operations_have_their_values,
        subgroups::subgroup_operations_see_only_the_active_lanes_in_divergent_code,
    );
    // Checked mode would report the accesses.
    tests_on!(suite, [Target::Cpu, Target::Vulkan, Target::Cuda]; matrices::a_cooperative_matrix_past_its_array_reaches_no_other_memory);
}
