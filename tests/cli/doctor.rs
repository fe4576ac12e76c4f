//! Tests `wgtensor doctor` in processes whose drivers really are broken: each problem must be named, with its fix.
//!
//! `tests/cuda/unavailable.rs` covers every failure of CUDA. The library's unit tests cover the diagnoses that depend
//! on `/dev` and `/sys`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use test_support::machine::Machine;
use test_support::{Outcome, Stop, Suite, mock_cuda, skip, tests};

use crate::binary::{RunCommand, assert_says, keys};

pub fn register(suite: &mut Suite) {
    tests!(suite;
        the_report_has_the_build_the_cpu_and_the_choice,
        the_variables_that_matter_are_listed_and_no_others,
        a_variable_that_selects_no_device_is_the_reason_and_the_apis_are_still_examined,
        an_api_that_was_not_built_in_is_named_so,
        a_software_adapter_is_usable_only_where_it_is_allowed,
        a_loader_that_does_not_load_is_told_from_a_missing_driver,
        each_way_for_a_manifest_to_be_broken_is_named,
        a_broken_manifest_is_named_beside_a_gpu_that_works,
        a_variable_that_hides_the_gpu_is_named,
        a_working_cuda_names_its_driver_and_has_no_problem,
        a_cuda_failure_has_separate_fields_for_problem_fix_and_library,
    );
}

fn report(machine: &Machine) -> Outcome<Value> {
    let printed = machine.wgtensor(["doctor", "--json"])?.exits_with(0)?;
    assert_eq!(printed.stderr, "");
    printed.json()
}

/// The report's entry for the API `name`.
fn api(machine: &Machine, name: &str) -> Outcome<Value> {
    let report = report(machine)?;
    Ok(report["apis"].as_array().unwrap().iter().find(|api| api["api"] == name).expect("it is listed").clone())
}

/// Asserts that the API is unusable for this `problem`, and that the `fix` is in a field of its own.
fn assert_unusable(api: &Value, problem: &[&str], fix: &str) {
    assert_eq!(api["usable"], false, "{api}");
    assert_says(api["problem"].as_str().unwrap(), problem);
    assert_says(api["fix"].as_str().unwrap(), &[fix]);
    assert!(!api["problem"].as_str().unwrap().contains(fix), "{api}");
}

/// A machine whose Vulkan loader finds only the manifests in `folder`'s `vulkan/icd.d`.
fn with_manifests_under(folder: &Path) -> Outcome<Machine> {
    let has = |folder, name| {
        fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .any(|file| file.file_name().to_string_lossy().contains(name))
    };
    if !cfg!(all(target_os = "linux", feature = "wgpu")) || has("/etc/vulkan/icd.d", ".json") {
        return Err(Stop::NotBuilt("only on Linux, with none in /etc/vulkan, can the drivers be hidden".into()));
    }
    if !has("/usr/share/vulkan/icd.d", "lvp_icd") {
        return skip("lavapipe is not installed");
    }
    let machine = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].into_iter().fold(Machine::THIS, Machine::without);
    let searched = ["XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "XDG_DATA_HOME", "XDG_DATA_DIRS"];
    Ok(searched.into_iter().fold(machine, |machine, variable| machine.with(variable, folder)))
}

fn the_report_has_the_build_the_cpu_and_the_choice() -> Outcome {
    let machine = Machine::NO_DRIVER.with("RAYON_NUM_THREADS", "1");
    let report = report(&machine)?;
    assert_eq!(keys(&report), "apis cpu devices environment features platform reason selected version");
    assert_eq!(keys(&report["apis"][0]), "api details fix library problem usable");
    assert_eq!((&report["version"], &report["selected"]), (&json!(env!("CARGO_PKG_VERSION")), &json!("cpu")));
    assert_eq!(report["cpu"]["threads"], 1);
    let has = |feature: &str| report["features"].as_array().unwrap().contains(&json!(feature));
    assert_eq!(["cli", "onnx", "wgpu", "cuda"].map(has), [true, true, cfg!(feature = "wgpu"), cfg!(feature = "cuda")]);

    let text = machine.wgtensor(["doctor"])?.exits_with(0)?.stdout;
    let simd = report["cpu"]["instruction_set"].as_str().unwrap();
    assert_says(
        &text,
        &["Vulkan: not usable", "CUDA: not usable", "  fix  ", "Selected: cpu", "no GPU was found", simd],
    );
    Ok(())
}

fn the_variables_that_matter_are_listed_and_no_others() -> Outcome {
    let machine = Machine::NO_DRIVER.with("WGTENSOR_DEVICES", "0").with("NVIDIA_API_KEY", "made-up");
    let listed = &report(&machine)?["environment"];
    assert_eq!((&listed["WGTENSOR_DEVICES"], &listed["CUDA_VISIBLE_DEVICES"]), (&json!("0"), &json!("")));
    assert!(!listed.to_string().contains("made-up"), "{listed}");
    Ok(())
}

fn a_variable_that_selects_no_device_is_the_reason_and_the_apis_are_still_examined() -> Outcome {
    for (variable, value) in
        [("WGTENSOR_DEVICE", "vulcan"), ("WGTENSOR_VISIBLE_DEVICES", "0-3"), ("WGTENSOR_REQUIRE_GPU", "1")]
    {
        let report = report(&Machine::LAVAPIPE.with(variable, value))?;
        assert!(report["selected"].is_null(), "{report}");
        assert_says(report["reason"].as_str().unwrap(), &[variable, value]);
        assert_eq!(report["devices"][0]["selector"], "vulkan:0");
    }
    Ok(())
}

fn an_api_that_was_not_built_in_is_named_so() -> Outcome {
    for (name, feature, is_built) in
        [("cuda", "`cuda`", cfg!(feature = "cuda")), ("vulkan", "`wgpu`", cfg!(feature = "wgpu"))]
    {
        let api = api(&Machine::NO_DRIVER, name)?;
        assert_eq!(api["problem"].as_str().unwrap().contains("not built in"), !is_built, "{api}");
        assert_eq!(api["fix"].as_str().unwrap().contains(feature), !is_built, "{api}");
    }
    Ok(())
}

fn a_software_adapter_is_usable_only_where_it_is_allowed() -> Outcome {
    let vulkan = api(&Machine::LAVAPIPE, "vulkan")?;
    assert_unusable(&vulkan, &["only the software adapter llvmpipe"], "WGTENSOR_ALLOW_SOFTWARE=1");
    let loader = Path::new(vulkan["library"].as_str().unwrap());
    assert!(loader.is_absolute() && loader.ends_with("libvulkan.so.1"), "{vulkan}");
    assert_eq!(api(&Machine::LAVAPIPE.with("WGTENSOR_ALLOW_SOFTWARE", "1"), "vulkan")?["usable"], true);
    Ok(())
}

fn a_loader_that_does_not_load_is_told_from_a_missing_driver() -> Outcome {
    let folder = tempfile::tempdir()?;
    let machine = with_manifests_under(folder.path())?;
    let vulkan = api(&machine, "vulkan")?;
    assert_unusable(&vulkan, &["no adapter", "XDG_DATA_DIRS", "hides the drivers", "lvp_icd"], "unset XDG_DATA_DIRS");
    assert!(vulkan["library"].is_string(), "{vulkan}");

    let loader = folder.path().join("libvulkan.so.1");
    fs::write(&loader, "")?;
    let vulkan = api(&machine.with("LD_LIBRARY_PATH", folder.path()), "vulkan")?;
    assert_unusable(&vulkan, &["loader is missing or damaged", &loader.to_string_lossy()], "libvulkan1");
    assert!(vulkan["library"].is_null(), "{vulkan}");
    Ok(())
}

fn each_way_for_a_manifest_to_be_broken_is_named() -> Outcome {
    let folder = tempfile::tempdir()?;
    let machine = with_manifests_under(folder.path())?;
    let manifest = folder.path().join("vulkan/icd.d/broken.json");
    let (named, file) = (machine.clone().with("VK_DRIVER_FILES", &manifest), manifest.to_string_lossy());
    assert_unusable(&api(&named, "vulkan")?, &[&file, "VK_DRIVER_FILES", "does not exist"], "unset VK_DRIVER_FILES");

    fs::create_dir_all(folder.path().join("vulkan/icd.d"))?;
    fs::write(manifest.with_file_name("empty.so"), "")?;
    let pointing_to = |library: &str| {
        json!({"file_format_version": "1.0.0", "ICD": {"library_path": library, "api_version": "1.3.0"}}).to_string()
    };
    for (content, fault) in [
        ("{\"ICD\": ".to_owned(), "is not valid JSON"),
        ("[]".to_owned(), "has no `library_path`"),
        (pointing_to("/nonexistent/gone.so"), "/nonexistent/gone.so, which is missing"),
        (pointing_to("libgone.so.0"), "does not load (libgone.so.0"),
        (pointing_to("./empty.so"), "does not load"),
    ] {
        fs::write(&manifest, content)?;
        assert_unusable(&api(&machine, "vulkan")?, &[&file, fault], "install that driver again");
        assert_unusable(&api(&named, "vulkan")?, &[&file, fault], "unset VK_DRIVER_FILES");
    }
    Ok(())
}

fn a_broken_manifest_is_named_beside_a_gpu_that_works() -> Outcome {
    let folder = tempfile::tempdir()?;
    fs::create_dir_all(folder.path().join("vulkan/icd.d"))?;
    fs::write(folder.path().join("vulkan/icd.d/broken.json"), "")?;
    let machine = with_manifests_under(folder.path())?.without("XDG_DATA_DIRS").with("WGTENSOR_ALLOW_SOFTWARE", "1");
    let vulkan = api(&machine, "vulkan")?;
    assert_eq!(vulkan["usable"], true);
    assert_says(vulkan["problem"].as_str().unwrap(), &["broken.json is not valid JSON"]);
    Ok(())
}

fn a_variable_that_hides_the_gpu_is_named() -> Outcome {
    let card = Machine::with_nvidia_cards_on(&[1]).with_cuda()?;
    for variable in ["WGTENSOR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] {
        let report = report(&card.clone().with(variable, ""))?;
        for api in report["apis"].as_array().unwrap() {
            assert_unusable(api, &[variable], "unset");
            assert!(!api["problem"].as_str().unwrap().contains("container"), "{api}");
        }
    }
    Ok(())
}

fn a_working_cuda_names_its_driver_and_has_no_problem() -> Outcome {
    let report = report(&Machine::NO_DRIVER.with_cuda()?)?;
    let library = mock_cuda::driver()?.join("libcuda.so.1");
    let details = &report["apis"][0]["details"];
    assert_eq!(
        report["apis"][0],
        json!({"api": "cuda", "usable": true, "problem": null, "fix": null, "library": library, "details": details})
    );
    assert_eq!(keys(details), "clock cublas matrices nvrtc tuning uploads");
    assert_says(details["matrices"].as_str().unwrap(), &["in use"]);
    assert_says(details["nvrtc"].as_str().unwrap(), &[&mock_cuda::nvrtc(12)?.to_string_lossy(), "version 12.9"]);
    assert_says(details["cublas"].as_str().unwrap(), &["was not found", "pip install"]);
    assert_eq!(report["selected"], "cuda:0");
    Ok(())
}

fn a_cuda_failure_has_separate_fields_for_problem_fix_and_library() -> Outcome {
    let (driver, stubs) = (mock_cuda::driver()?, mock_cuda::stub_driver()?);
    let (working, file) = (Machine::NO_DRIVER.with_cuda()?, json!(driver.join("libcuda.so.1")));
    let only = |folder: &Path| Machine::NO_DRIVER.with_cuda_libraries(&[folder.into()]);
    let failing = |failure| working.clone().with("MOCK_FAIL", failure);
    for (machine, problem, fix, library) in [
        (only(&mock_cuda::nvrtc(12)?)?, "did not load", "install it", &Value::Null),
        (only(&stubs)?, "reached through LD_LIBRARY_PATH", "take that folder out", &json!(stubs.join("libcuda.so"))),
        (failing("cuInit=803"), "different versions", "reboot if", &file),
        (only(&driver)?, "NVRTC, which compiles the kernels, was not found", "pip install", &file),
        (working.clone().with("MOCK_DEVICES", "cc=14.0"), "too new for NVRTC", "a newer NVRTC", &file),
        (failing("cuModuleLoadData=222"), "refuses an sm_86 kernel", "update the driver", &file),
    ] {
        let cuda = api(&machine, "cuda")?;
        assert_unusable(&cuda, &[problem], fix);
        assert_eq!(&cuda["library"], library);
    }
    Ok(())
}
