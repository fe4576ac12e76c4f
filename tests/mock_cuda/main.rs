//! Shows that the mock libraries catch the mistakes that they are there for, through `client.cpp`.

use std::process::{Command, ExitCode, Output};

use test_support::{Outcome, Suite, mock_cuda, tests};

/// A test's name, the client's arguments, and what it must print or be told.
type Row = (&'static str, &'static [&'static str], &'static str);

#[rustfmt::skip]
const ABORTS: &[Row] = &[
    ("a_call_with_no_context", &["no-context"], "cuMemAlloc: no context is current"),
    ("a_free_in_another_context", &["foreign-free"], "cuMemFree: the memory belongs to device 0"),
    ("another_devices_pointer", &["foreign-pointer"], "is memory of device 0, used on device 1"),
    ("a_copy_past_an_allocation", &["long-copy"], "takes 256 bytes from byte 4"),
    ("a_use_after_a_free", &["use-after-free"], "is not in device memory"),
    ("a_grid_past_the_limit", &["tall-grid"], "the grid (1, 65536, 1)"),
    ("a_short_leading_dimension", &["gemm", "1", "68"], "the leading dimension of A is 1"),
    ("a_wait_during_a_capture", &["graph", "wait"], "cuStreamSynchronize: the stream is capturing"),
    ("a_copy_during_a_capture", &["graph", "copy"], "cuMemcpyHtoDAsync: the stream is capturing"),
    ("an_update_of_a_destroyed_node", &["graph", "destroyed"], "the node was destroyed with its graph"),
    ("an_update_of_a_foreign_node", &["graph", "foreign-node"], "not of the graph that was instantiated"),
    ("a_graph_of_freed_memory", &["graph", "freed"], "cuGraphLaunch: parameter 0 of scenario"),
    ("a_store_past_an_allocation", &["kernel", "x[t + 1] = 0;"], "thread (63, 0, 0): an access outside"),
    ("a_misaligned_vector", &["kernel", "x[0] = ((float4*)(x + 1))->x;"], "undefined behaviour"),
    ("a_shift_out_of_range", &["kernel", "x[t] = 1u << t;"], "thread (32, 0, 0): undefined behaviour"),
    ("a_cast_out_of_range", &["kernel", "x[t] = int(x[t] * 1e9f);"], "thread (3, 0, 0): undefined behaviour"),
    ("an_index_past_an_array", &["kernel", "__shared__ int s[63]; s[t] = 0;"], "thread (63, 0, 0): undefined"),
    ("a_store_past_dynamic_shared_memory", &["kernel", "((float*)mock_dynamic_shared())[t + 1] = 0;"], "thread (63, 0, 0): an access outside"),
    ("a_misaligned_asynchronous_copy", &["kernel", "mock_sync_copy_async(mock_dynamic_shared(), x + 1, true);"], "not aligned to 16 bytes"),
    ("an_exit_before_a_barrier", &["kernel", "if (t > 2) __syncthreads();"], "some threads have exited"),
    ("two_different_barriers", &["kernel", "if (t) __syncthreads();\nelse __syncthreads();"], "another __syncthreads"),
    ("an_exit_before_a_shuffle", &["kernel", "if (t) __shfl_sync(~0u, t, 1);"], "in its mask has exited"),
    ("a_divergent_shuffle", &["kernel", "if (t) __shfl_sync(~0u, t, 1); __syncthreads();"], "never reaches"),
];

#[rustfmt::skip]
const PRINTS: &[Row] = &[
    ("a_copy_comes_back", &["plain"], "0 1 2 3"),
    ("a_copy_that_is_not_waited_for_has_not_run", &["no-wait"], "-1 -1 -1 -1"),
    ("a_capture_runs_nothing_and_an_update_spares_a_launch_in_flight", &["graph", "none"], "10 11 12 13"),
    ("new_memory_is_dirty", &["no-upload"], "nan nan nan nan"),
    ("a_barrier_orders_shared_memory", &["kernel", "__shared__ float s[64]; s[t] = t; __syncthreads(); x[t] = s[63 - t];"], "63 62 61 60"),
    ("a_missing_barrier_reads_nan", &["kernel", "__shared__ float s[64]; s[t] = t; x[t] = s[63 - t];"], "nan nan nan nan"),
    ("shuffles_sum_a_warp", &["kernel", "int v = t; for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d); x[t] = v;"], "496 496 496 496"),
    ("shuffles_keep_to_their_width", &["kernel", "x[t] = __shfl_down_sync(~0u, t, 1, 2) * 10 + __shfl_up_sync(~0u, t, 1, 2);"], "10 10 32 32"),
    ("too_much_shared_memory_does_not_compile", &["kernel", "__shared__ float s[12289]; s[t] = 0;"], "code 6"),
    ("much_dynamic_shared_memory_needs_an_opt_in", &["shared", "49168", "0"], "code 1"),
    ("a_kernel_may_opt_in_to_the_devices_limit", &["shared", "101376", "101376"], "0 1 2 3"),
    ("a_kernel_may_not_opt_in_past_it", &["shared", "16", "101392"], "code 1"),
    ("an_asynchronous_copy_is_nan_until_its_group_is_waited_for", &["kernel", "if (t) return; float* s = (float*)mock_dynamic_shared(); s[4] = 1; \
        for (int i = 0; i < 3; i++) mock_sync_copy_async(s + 4 * i, x + 8, i < 2), mock_sync_commit_copies(); \
        mock_sync_wait_for_copies(2); x[0] = s[0], x[1] = s[4]; mock_sync_wait_for_copies(0); x[2] = s[5], x[3] = s[8];"], "8 nan 9 0"),
    ("a_cubin_for_another_generation_is_refused", &["kernel", "", "sm_75"], "code 209"),
    ("ptx_for_an_older_chip_runs", &["kernel", "x[t] = 7;", "compute_75"], "7 7 7 7"),
    // The matrix is [[4 + 2^-12, 6], [5, 7]], and TF32 cannot hold its first element.
    ("f32_products_keep_every_bit", &["gemm", "2", "68"], "46.00195 55.00122 66.00146 79"),
    ("tf32_products_round_their_inputs", &["gemm", "2", "77"], "46 55 66 79"),
];

fn main() -> ExitCode {
    let mut suite = Suite::default();
    for (name, arguments, message) in ABORTS {
        suite.test(&format!("{name}_aborts"), move || {
            let output = run(arguments, &[])?;
            let told = String::from_utf8(output.stderr)?;
            assert!(output.status.code().is_none(), "{}", output.status);
            assert!(told.contains("rule broken"), "{told}");
            assert!(told.contains(message), "{told}");
            Ok(())
        });
    }
    for (name, arguments, numbers) in PRINTS {
        suite.test(name, move || prints(arguments, &[], numbers));
    }
    tests!(suite;
        an_older_driver_takes_a_cubin_of_its_release_but_no_newer_ptx,
        a_failure_comes_at_the_use_and_on_the_device_that_was_named,
        hidden_devices_are_not_there,
    );
    suite.run()
}

fn run(arguments: &[&str], variables: &[(&str, &str)]) -> Outcome<Output> {
    let folders = [mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?];
    let mut client = Command::new(mock_cuda::client()?);
    // An abort may leave a core file.
    let scratch = tempfile::tempdir()?;
    client.args(arguments).current_dir(&scratch).env_clear();
    client.env("LD_LIBRARY_PATH", mock_cuda::library_path(&folders)?);
    client.env("MOCK_DEVICES", "2");
    Ok(client.envs(variables.iter().copied()).output()?)
}

fn prints(arguments: &[&str], variables: &[(&str, &str)], expected: &str) -> Outcome {
    let output = run(arguments, variables)?;
    let printed = String::from_utf8_lossy(&output.stdout);
    assert_eq!(printed.trim(), expected, "{output:?}");
    Ok(())
}

fn an_older_driver_takes_a_cubin_of_its_release_but_no_newer_ptx() -> Outcome {
    let driver = |version| [("MOCK_DRIVER_VERSION", version)];
    prints(&["kernel", "", "sm_80"], &driver("12040"), "0 1 2 3")?;
    prints(&["kernel", "", "compute_80"], &driver("12040"), "code 222")?;
    prints(&["kernel", "", "sm_80"], &driver("11080"), "code 200")
}

fn a_failure_comes_at_the_use_and_on_the_device_that_was_named() -> Outcome {
    let failing = |fault, expected| prints(&["kernel", ""], &[("MOCK_FAIL", fault)], expected);
    failing("cuDevicePrimaryCtxRetain@2=4242", "code 4242")?;
    failing("cuDevicePrimaryCtxRetain@3=4242", "0 1 2 3")?;
    failing("kernel:0@1=719", "code 719")?;
    failing("kernel:1@1=719", "0 1 2 3")
}

fn hidden_devices_are_not_there() -> Outcome {
    let seeing = |list, expected| prints(&["plain"], &[("CUDA_VISIBLE_DEVICES", list)], expected);
    seeing("1,GPU-a0a0", "0 1 2 3")?;
    seeing("0,7,1", "code 101")?;
    seeing("", "code 100")
}
