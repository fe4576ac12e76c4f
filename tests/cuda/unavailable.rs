//! Tests each way in which CUDA can be unusable, in a program that aborts on a panic and must print nothing.
//!
//! `auto` must go on to the next device, and both opening `cuda:0` and `diagnose` must name the cause and the fix.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use test_support::aborting::app;
use test_support::cuda_machine::{cuda, equip, files, folder, with_libraries};
use test_support::machine::Machine;
use test_support::{Outcome, mock_cuda, scratch, skip};

/// Asserts that on `machine`, `auto` gives the CPU and the reason for skipping CUDA contains `phrases`.
fn assert_cuda_is_skipped(machine: Machine, phrases: &[&str]) -> Outcome {
    machine.run_program(app()?.arg("cpu").args(phrases))
}

/// The folders that `variable` lists. If it is unset, the test is skipped, which CI treats as a failure.
fn named_by(variable: &str, what: &str) -> Outcome<Vec<PathBuf>> {
    match env::var_os(variable) {
        Some(list) => Ok(env::split_paths(&list).collect()),
        None => skip(format!("set {variable} to {what}")),
    }
}

pub fn with_no_driver() -> Outcome {
    let machine = with_libraries(&[mock_cuda::nvrtc(12)?])?;
    assert_cuda_is_skipped(machine, &["libcuda.so.1", "did not load", "install it"])
}

pub fn with_a_driver_file_that_is_no_library() -> Outcome {
    let folder = folder("garbage-driver")?;
    let file = folder.join("libcuda.so.1");
    fs::write(&file, "")?;
    assert_cuda_is_skipped(with_libraries(&[folder])?, &[&file.to_string_lossy(), "did not load"])
}

fn stub_is_named(stubs: &Path) -> Outcome {
    let fix = "take that folder out of LD_LIBRARY_PATH";
    let stub = stubs.join("libcuda.so");
    let machine = with_libraries(&[stubs.into(), mock_cuda::nvrtc(12)?])?;
    assert_cuda_is_skipped(machine, &[&stub.to_string_lossy(), "link stub", fix])?;
    // Build images often give the stub the driver's own name, which then hides the driver.
    let renamed = tempfile::tempdir_in(scratch())?;
    let copy = renamed.path().join("libcuda.so.1");
    fs::copy(stub, &copy)?;
    let machine = with_libraries(&[renamed.path().into(), mock_cuda::driver()?])?;
    assert_cuda_is_skipped(machine, &[&copy.to_string_lossy(), "link stub", fix])
}

pub fn with_a_stub_for_a_driver() -> Outcome {
    stub_is_named(&mock_cuda::stub_driver()?)
}

pub fn with_a_stub_that_the_programs_run_path_reaches() -> Outcome {
    let folder = folder("run-path")?;
    let (program, stub) = (folder.join("app"), folder.join("bundled/libcuda.so"));
    fs::hard_link(app()?.get_program(), &program)?;
    fs::create_dir(folder.join("bundled"))?;
    fs::copy(mock_cuda::stub_driver()?.join("libcuda.so"), &stub)?;
    let phrases =
        [&stub.to_string_lossy(), "link stub", "through the program's R", "PATH ($ORIGIN/bundled)", "patchelf"];
    with_libraries(&[mock_cuda::nvrtc(12)?])?.run_program(Command::new(program).arg("cpu").args(phrases))
}

pub fn with_the_toolkits_real_stub() -> Outcome {
    let folders = named_by("WGTENSOR_TEST_CUDA_STUBS", "a CUDA toolkit's `stubs` folder")?;
    folders.iter().try_for_each(|stubs| stub_is_named(stubs))
}

pub fn with_no_gpu() -> Outcome {
    let machine = cuda()?.with("MOCK_DEVICES", "0");
    assert_cuda_is_skipped(machine, &["no NVIDIA GPU", "error 100", "nvidia-smi"])
}

pub fn with_a_kernel_module_of_another_version() -> Outcome {
    let machine = cuda()?.with("MOCK_FAIL", "cuInit=803");
    assert_cuda_is_skipped(machine, &["kernel module", "error 803", "reboot"])
}

pub fn with_an_unknown_error_code_from_any_call() -> Outcome {
    let calls = [
        "cuInit",
        "cuDriverGetVersion",
        "cuDeviceGetCount",
        "cuDeviceGet",
        "cuDeviceGetName",
        "cuDeviceGetAttribute",
        "cuDeviceTotalMem",
        "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent",
        "cuStreamCreate",
        "cuMemAlloc",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuLaunchKernel",
        "cuMemcpyDtoHAsync",
        "cuEventCreate",
        "cuEventRecord",
        "cuEventQuery",
    ];
    calls.into_iter().try_for_each(|call| {
        let machine = cuda()?.with("MOCK_FAIL", format!("{call}=31337"));
        assert_cuda_is_skipped(machine, &["an unknown failure", "error 31337"])
    })
}

pub fn with_a_gpu_that_another_process_holds() -> Outcome {
    let machine = cuda()?.with("MOCK_FAIL", "cuDevicePrimaryCtxRetain=46");
    assert_cuda_is_skipped(machine, &["error 46", "exclusive mode"])
}

pub fn with_a_driver_that_lacks_a_function_that_we_call() -> Outcome {
    // The second function is called only when a device is dropped, but its absence must be noticed when the driver is
    // loaded.
    ["cuLaunchKernel", "cuStreamDestroy_v2"].into_iter().try_for_each(|symbol| {
        let machine = with_libraries(&[mock_cuda::driver_without(symbol)?, mock_cuda::nvrtc(12)?])?;
        assert_cuda_is_skipped(machine, &[symbol, "libcuda.so.1", "update NVIDIA's driver"])
    })
}

pub fn with_a_driver_for_cuda_11() -> Outcome {
    let machine = cuda()?.with("MOCK_DRIVER_VERSION", "11080");
    assert_cuda_is_skipped(machine, &["CUDA 11.8", "update NVIDIA's driver"])
}

pub fn with_no_nvrtc() -> Outcome {
    let phrases = ["NVRTC", "was not found", "pip install", "WGTENSOR_CUDA_DIR"];
    assert_cuda_is_skipped(with_libraries(&[mock_cuda::driver()?])?, &phrases)
}

pub fn with_an_nvrtc_that_lacks_its_builtins() -> Outcome {
    let alone = mock_cuda::nvrtc_without_builtins(12)?;
    let fix = format!("put libnvrtc-builtins.so.12.9 in {}", alone.display());
    assert_cuda_is_skipped(with_libraries(&[mock_cuda::driver()?, alone])?, &[&fix])
}

pub fn with_an_nvrtc_newer_than_the_driver() -> Outcome {
    let machine = with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(13)?])?;
    let machine = machine.with("MOCK_DRIVER_VERSION", "12040");
    assert_cuda_is_skipped(machine, &["NVRTC 13.0", "CUDA 12.4", "install NVRTC 12"])
}

pub fn with_a_driver_that_refuses_the_cubins() -> Outcome {
    let machine = cuda()?.with("MOCK_DRIVER_VERSION", "12000");
    let machine = machine.with("MOCK_FAIL", "cuModuleLoadData=222");
    assert_cuda_is_skipped(machine, &["NVRTC 12.9", "CUDA 12.0", "update the driver"])
}

pub fn with_a_gpu_too_old_for_nvrtc() -> Outcome {
    let machine = with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(13)?])?;
    let phrases = ["(sm_61) is too old", "NVRTC 13.0", "sm_75", "install NVRTC 12"];
    assert_cuda_is_skipped(machine.with("MOCK_DEVICES", "cc=6.1"), &phrases)?;
    let machine = cuda()?.with("MOCK_DEVICES", "cc=3.5");
    assert_cuda_is_skipped(machine, &["(sm_35) is too old", "Vulkan"])
}

pub fn with_a_gpu_too_new_for_nvrtc() -> Outcome {
    let machine = cuda()?.with("MOCK_DEVICES", "cc=14.0");
    assert_cuda_is_skipped(machine, &["(sm_140) is too new", "NVRTC 12.9", "a newer NVRTC"])
}

pub fn with_an_empty_cuda_visible_devices() -> Outcome {
    let machine = cuda()?.with("CUDA_VISIBLE_DEVICES", "");
    assert_cuda_is_skipped(machine, &["CUDA_VISIBLE_DEVICES is \"\"", "unset it"])
}

pub fn the_next_choice_is_the_same_card_through_vulkan() -> Outcome {
    let card = || Machine::with_nvidia_cards_on(&[1]);
    let no_nvrtc = equip(card(), &[mock_cuda::driver()?])?;
    no_nvrtc.run_program(app()?.args(["vulkan:0", "NVRTC", "was not found"]))?;
    equip(card(), &[mock_cuda::stub_driver()?])?.run_program(app()?.args(["vulkan:0", "link stub"]))
}

pub fn after_a_kernel_crashes_or_a_call_fails() -> Outcome {
    for (failure, meaning) in [
        ("kernel=700", "illegal address"),
        ("kernel=702", "watchdog"),
        ("cuLaunchKernel=719", "a kernel crashed"),
        ("cuMemcpyDtoHAsync=999", "error 999"),
        ("cuEventQuery=31337", "error 31337"),
    ] {
        let machine = cuda()?.failing_on_demand(failure);
        machine.run_program(app()?.args(["lost", meaning, "restarted"]))?;
    }
    Ok(())
}

/// The mock driver cannot run a real cubin, so its refusal shows that NVRTC was loaded and made one.
pub fn the_real_nvrtc_gets_as_far_as_the_driver_unless_it_lacks_its_builtins() -> Outcome {
    for root in named_by("WGTENSOR_TEST_NVRTC", "the folders that pip put NVRTC in")? {
        let machine = with_libraries(&[mock_cuda::driver()?])?.with("WGTENSOR_CACHE_DIR", "{scratch}");
        let phrases = ["refuses an sm_86 kernel from NVRTC 1", &root.to_string_lossy()];
        assert_cuda_is_skipped(machine.clone().with("WGTENSOR_CUDA_DIR", &root), &phrases)?;

        let alone = folder("real-nvrtc-alone")?;
        for package in files(&root.join("nvidia"))? {
            for name in ["libnvrtc.so.12", "libnvrtc.so.13"] {
                let library = package.join("lib").join(name);
                if library.exists() {
                    fs::copy(library, alone.join(name))?;
                }
            }
        }
        assert_cuda_is_skipped(machine.with("WGTENSOR_CUDA_DIR", &alone), &["cannot load its builtins"])?;
        fs::remove_dir_all(alone)?;
    }
    Ok(())
}
