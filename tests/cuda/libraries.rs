//! Tests which of NVIDIA's libraries (the driver, NVRTC and cuBLAS) are loaded, when, and from which folder.

use std::path::Path;
use std::{env, fs};

use test_support::checks::{Logged, assert_computes, assert_mentions};
use test_support::child::is_child;
use test_support::cuda_machine::{Calls, cuda, detail, failing, files, folder, with_libraries};
use test_support::machine::Machine;
use test_support::{Outcome, mock_cuda};
use wgtensor::{Api, DType, Device, Tensor};

/// The paths of the files that are mapped into this process and whose names start with `name`.
fn mapped(name: &str) -> Outcome<Vec<String>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let mut paths: Vec<String> = paths.filter(|path| path.contains(&format!("/{name}"))).map(str::to_owned).collect();
    paths.dedup();
    Ok(paths)
}

/// Copies the mock NVRTC of this major version into `folder`. The child process reruns the test's body, and skips the
/// copy.
fn install_nvrtc(major: u32, folder: &Path) -> Outcome {
    if !is_child() {
        fs::create_dir_all(folder)?;
        for file in files(&mock_cuda::nvrtc(major)?)? {
            fs::copy(&file, folder.join(file.file_name().unwrap()))?;
        }
    }
    Ok(())
}

fn uses_the_nvrtc_in(folder: &Path) -> Outcome {
    assert_computes(&Device::open("cuda:0")?);
    let [loaded] = &mapped("libnvrtc.so")?[..] else {
        panic!("not one NVRTC: {:?}", mapped("libnvrtc.so"));
    };
    assert_eq!(Path::new(loaded).parent(), Some(&*folder.canonicalize()?));
    Ok(())
}

/// Opens `cuda:0` with an empty cache, and asserts that the mock NVRTC's log line for each compilation ends with
/// `expected`.
fn compiles_with(machine: Machine, expected: &str) -> Outcome {
    machine.with("WGTENSOR_CACHE_DIR", "{scratch}").run(|| {
        assert_computes(&Device::open("cuda:0")?);
        let calls = Calls::take();
        let compiled = calls.of("nvrtcCompileProgram");
        assert!(!compiled.is_empty() && compiled.iter().all(|line| line.ends_with(expected)), "{calls:?}");
        Ok(())
    })
}

pub fn the_cpu_loads_none_and_listing_loads_only_the_driver() -> Outcome {
    cuda()?.run(|| {
        assert_computes(&Device::cpu());
        assert_computes(&Device::open("cpu,cuda")?);
        assert_eq!(mapped("libcuda.so")?.len(), 0);
        assert_eq!(wgtensor::devices()[0].api, Api::Cuda);
        assert_eq!((mapped("libcuda.so")?.len(), mapped("libnvrtc")?.len()), (1, 0));
        assert_eq!(Calls::take().count("cuDevicePrimaryCtxRetain"), 0);
        Ok(())
    })
}

pub fn a_driver_may_lack_a_function_that_we_never_call() -> Outcome {
    with_libraries(&[mock_cuda::driver_without("cuGetErrorString")?, mock_cuda::nvrtc(12)?])?.run(|| {
        let device = Device::open("cuda:0,cpu")?;
        assert_eq!(device.info().api, Api::Cuda, "{}", device.reason());
        assert_computes(&device);
        Ok(())
    })
}

pub fn a_stub_earlier_on_the_path_does_not_hide_the_driver() -> Outcome {
    with_libraries(&[mock_cuda::stub_driver()?, mock_cuda::driver()?, mock_cuda::nvrtc(12)?])?.run(|| {
        assert_computes(&Device::open("cuda:0")?);
        Ok(())
    })
}

pub fn with_only_the_versioned_driver_and_nvrtc_matmul_uses_our_kernel() -> Outcome {
    cuda()?.run(|| {
        let device = Device::open("cuda:0")?;
        let ones = Tensor::ones([96, 96], DType::F32, &device)?.eval()?;
        Calls::take();
        let (product, trace) = device.trace(|| ones.matmul(&ones))?;
        assert!(product.to_vec::<f32>()? == [96.0; 96 * 96]);
        assert!(trace.events.iter().all(|event| event.tuned), "{trace}");
        let calls = Calls::take();
        assert!(calls.of("cuLaunchKernel").iter().any(|launch| launch.contains("matmul")), "{calls:?}");
        Ok(())
    })
}

pub fn a_driver_older_than_nvrtc_gets_cubins_and_no_ptx() -> Outcome {
    cuda()?.with("MOCK_DRIVER_VERSION", "12000").run(|| {
        assert_computes(&Device::open("cuda:0")?);
        let calls = Calls::take();
        let loads = calls.of("cuModuleLoadData");
        assert!(!loads.is_empty() && loads.iter().all(|load| load.ends_with("format=cubin")), "{calls:?}");
        Ok(())
    })
}

pub fn the_nvrtc_that_suits_the_gpu_and_the_driver_is_chosen() -> Outcome {
    let both = with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::nvrtc(13)?])?;
    for (driver, gpu, expected) in [
        ("13000", "cc=8.6", "arch=86 version=13.0"),
        ("12040", "cc=8.6", "arch=86 version=12.9"),
        ("13000", "cc=6.1", "arch=61 version=12.9"),
        ("14010", "cc=12.7", "arch=121 version=13.0"),
    ] {
        let machine = both.clone().with("MOCK_DRIVER_VERSION", driver);
        compiles_with(machine.with("MOCK_DEVICES", gpu), expected)?;
    }
    // sm_101 is nearer to this GPU's 10.3, but it is a Tegra architecture and must not be chosen.
    compiles_with(both.with("MOCK_NVRTC_ARCHS", "100,101,120").with("MOCK_DEVICES", "cc=10.3"), "arch=100 version=13.0")
}

pub fn an_nvrtc_without_builtins_is_passed_over_for_one_with_them() -> Outcome {
    let folders = [mock_cuda::driver()?, mock_cuda::nvrtc_without_builtins(13)?, mock_cuda::nvrtc(12)?];
    compiles_with(with_libraries(&folders)?, "version=12.9")
}

pub fn nvrtc_is_found_in_toolkits_and_in_conda_and_pip_environments() -> Outcome {
    let places = [
        ("WGTENSOR_CUDA_DIR", "", 12),
        ("WGTENSOR_CUDA_DIR", "lib64", 13),
        ("WGTENSOR_CUDA_DIR", "nvidia/cu13/lib", 13),
        ("CUDA_HOME", "lib64", 12),
        ("CUDA_PATH", "lib64", 13),
        ("CONDA_PREFIX", "lib", 12),
        ("CONDA_PREFIX", "lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib", 12),
        ("VIRTUAL_ENV", "lib/python3.13/site-packages/nvidia/cu13/lib", 13),
        ("HOME", ".local/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib", 12),
    ];
    for (number, (variable, inner, major)) in places.into_iter().enumerate() {
        let root = folder(&format!("place {number}"))?;
        install_nvrtc(major, &root.join(inner))?;
        let machine = with_libraries(&[mock_cuda::driver()?])?.with(variable, &root);
        machine.run(|| uses_the_nvrtc_in(&root.join(inner)))?;
    }
    Ok(())
}

pub fn the_named_folder_comes_before_the_loaders_path() -> Outcome {
    let named = folder("named")?;
    install_nvrtc(12, &named)?;
    let machine = with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(13)?])?;
    machine.with("WGTENSOR_CUDA_DIR", &named).run(|| uses_the_nvrtc_in(&named))
}

pub fn nvrtc_is_found_beside_the_program() -> Outcome {
    let beside = folder("beside")?;
    install_nvrtc(12, &beside)?;
    let program = beside.join("program");
    if !is_child() {
        fs::hard_link(env::current_exe()?, &program)?;
    }
    with_libraries(&[mock_cuda::driver()?])?.run_as(&program, || uses_the_nvrtc_in(&beside))
}

pub fn a_python_environment_that_is_only_on_the_path_is_searched() -> Outcome {
    let root = folder("environment")?;
    let libraries = root.join("lib/python3.12/site-packages/nvidia/cu13/lib");
    install_nvrtc(13, &libraries)?;
    if !is_child() {
        fs::copy(mock_cuda::cublas()?.join("libcublasLt.so.12"), libraries.join("libcublasLt.so.12"))?;
        fs::create_dir(root.join("bin"))?;
        fs::write(root.join("bin/python3"), "")?;
    }
    with_libraries(&[mock_cuda::driver()?])?.with("PATH", format!("/usr/bin:{}/bin", root.display())).run(|| {
        uses_the_nvrtc_in(&libraries)?;
        assert_mentions(&detail("NVRTC"), &[&libraries.to_string_lossy(), "version 13.0, for sm_86"]);
        assert_eq!(Path::new(&detail("cuBLAS")), libraries.join("libcublasLt.so.12"));
        Ok(())
    })
}

/// Whether a product on the device goes through cuBLAS.
fn multiplies_in_cublas(device: &Device) -> Outcome<bool> {
    let ones = Tensor::ones([96, 96], DType::F32, device)?.eval()?;
    Calls::take();
    assert!(ones.matmul(&ones)?.to_vec::<f32>()? == [96.0; 96 * 96]);
    Ok(Calls::take().0.iter().any(|call| call.starts_with("cublasLtMatmul ")))
}

pub fn a_missing_cublas_is_a_warning_and_a_line_of_the_diagnosis() -> Outcome {
    cuda()?.run(|| {
        let (device, logged) = (Device::open("cuda:0")?, Logged::from_now_on());
        assert!(!multiplies_in_cublas(&device)? && !multiplies_in_cublas(&device)?);
        let [warning] = &logged.take(log::Level::Warn)[..] else { panic!("not one warning") };
        for text in [warning, &detail("cuBLAS"), &wgtensor::diagnose().to_string()] {
            assert_mentions(text, &["was not found", "pip install nvidia-cublas"]);
        }
        Ok(())
    })
}

pub fn cublas_can_be_turned_off() -> Outcome {
    let machine = with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?])?;
    machine.clone().with("WGTENSOR_CUBLAS", "0").run(|| {
        assert!(!multiplies_in_cublas(&Device::open("cuda:0")?)?);
        assert_eq!((mapped("libcublas")?.len(), &*detail("cuBLAS")), (0, "turned off"));
        assert!(multiplies_in_cublas(&Device::builder().cublas(true).open("cuda:0")?)?);
        Ok(())
    })?;
    machine.with("WGTENSOR_CUBLAS", "").run(|| {
        assert!(multiplies_in_cublas(&Device::open("cuda:0")?)?);
        assert!(!multiplies_in_cublas(&Device::builder().cublas(false).open("cuda:0")?)?);
        Ok(())
    })
}

pub fn a_cublas_that_did_not_start_is_tried_again() -> Outcome {
    let machine = with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?])?;
    machine.failing_on_demand("cublasLtCreate=3").run(|| {
        let device = Device::open("cuda:0")?;
        for _ in 0..4 {
            assert!(!failing(|| multiplies_in_cublas(&device))?);
        }
        assert_mentions(&failing(|| detail("cuBLAS")), &["did not start", "status 3"]);
        assert!(multiplies_in_cublas(&device)?);
        Ok(())
    })
}
