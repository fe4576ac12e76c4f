//! Tests the cache of compiled kernels (cubins), in memory and on disk, and `WGTENSOR_DUMP`. Each `Machine::run` is a
//! new process, so only the disk's cache carries over from one to the next.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use test_support::checks::assert_computes;
use test_support::cuda_machine::{Calls, cuda, files, folder, with_libraries};
use test_support::machine::Machine;
use test_support::{Outcome, mock_cuda};
use wgtensor::{Device, Tensor};

/// The kernels that opening a device and `assert_computes` compile: the trial launch's, and one more.
const KERNELS: usize = 2;

/// Opens `cuda:0`, computes on it, and asserts that NVRTC compiled `count` kernels.
fn assert_compiles(count: usize) -> Outcome {
    assert_computes(&Device::open("cuda:0")?);
    assert_eq!(Calls::take().count("nvrtcCompileProgram"), count);
    Ok(())
}

/// A machine with a cache folder of its own, and the subfolder in which the cubins will be.
fn with_cache(name: &str) -> Outcome<(Machine, PathBuf)> {
    let root = folder(name)?;
    Ok((cuda()?.with("WGTENSOR_CACHE_DIR", &root), root.join("cubins-1")))
}

pub fn a_second_process_compiles_nothing() -> Outcome {
    let (machine, _) = with_cache("warm")?;
    machine.run(|| assert_compiles(KERNELS))?;
    machine.run(|| assert_compiles(0))
}

pub fn another_gpu_or_another_nvrtc_gets_its_own_cubins() -> Outcome {
    let (machine, _) = with_cache("keyed")?;
    machine.run(|| assert_compiles(KERNELS))?;
    let older = machine.clone().with("MOCK_DEVICES", "cc=8.0");
    older.run(|| assert_compiles(KERNELS))?;
    let libraries = mock_cuda::library_path(&[mock_cuda::driver()?, mock_cuda::nvrtc(13)?])?;
    machine.clone().with("LD_LIBRARY_PATH", libraries).run(|| assert_compiles(KERNELS))?;
    machine.run(|| assert_compiles(0))
}

pub fn a_damaged_file_never_reaches_the_driver_and_is_replaced() -> Outcome {
    let damages: [fn(&mut [Vec<u8>]); 4] = [
        |all| all.iter_mut().for_each(Vec::clear),
        |all| all.iter_mut().for_each(|file| file.truncate(file.len() - 100)),
        |all| all.iter_mut().for_each(|file| *file.iter_mut().nth_back(100).unwrap() ^= 1),
        // Both files stay valid, but each has the other's name.
        |all| all.reverse(),
    ];
    let (machine, cubins) = with_cache("damaged")?;
    machine.run(|| assert_compiles(KERNELS))?;
    // A real driver may crash on a bad image, so only the good ones may be loaded. The mock is set to fail any further
    // load.
    let strict = machine.clone().with("MOCK_FAIL", format!("cuModuleLoadData@{}=999", KERNELS + 1));
    for damage in damages {
        strict.run(|| {
            let paths = files(&cubins)?;
            let mut contents = paths.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
            damage(&mut contents);
            paths.iter().zip(contents).try_for_each(|(path, content)| fs::write(path, content))?;
            assert_compiles(KERNELS)
        })?;
    }
    machine.run(|| assert_compiles(0))
}

pub fn a_cached_cubin_that_the_driver_refuses_is_compiled_again() -> Outcome {
    let (machine, _) = with_cache("refused")?;
    machine.run(|| assert_compiles(KERNELS))?;
    machine.with("MOCK_FAIL", "cuModuleLoadData@1=200").run(|| assert_compiles(1))
}

pub fn kernels_still_compile_without_a_usable_cache_folder() -> Outcome {
    let file = folder("blocked")?.join("file");
    fs::write(&file, "")?;
    cuda()?.with("WGTENSOR_CACHE_DIR", &file).run(|| assert_compiles(KERNELS))?;
    cuda()?.without("WGTENSOR_CACHE_DIR").without("HOME").run(|| assert_compiles(KERNELS))
}

pub fn a_read_only_cache_is_read_and_left_alone() -> Outcome {
    let (machine, cubins) = with_cache("read-only")?;
    machine.run(|| Ok(Device::open("cuda:0").map(drop)?))?;
    machine.run(|| {
        let before = files(&cubins)?;
        let chmod = |mode| Command::new("chmod").arg(mode).arg(&cubins).status();
        assert!(chmod("a-w")?.success());
        // Root ignores permissions. To make its writes fail too, a folder is put in each new file's place for the next
        // run.
        let is_root = tempfile::tempfile_in(&cubins).is_ok();
        assert_compiles(KERNELS - 1)?;
        assert!(chmod("u+w")?.success());
        for path in files(&cubins)?.into_iter().filter(|path| !before.contains(path)) {
            assert!(is_root, "{path:?} was written");
            fs::remove_file(&path)?;
            fs::create_dir(path)?;
        }
        Ok(())
    })?;
    machine.run(|| {
        assert_compiles(KERNELS - 1)?;
        assert_eq!(files(&cubins)?.len(), KERNELS, "a temporary file was left behind");
        Ok(())
    })
}

pub fn the_cache_is_made_in_the_users_cache_folder() -> Outcome {
    let home = folder("home")?;
    let machine = cuda()?.without("WGTENSOR_CACHE_DIR").with("HOME", &home);
    let fills = |cache: &Path| {
        assert_compiles(KERNELS)?;
        assert_eq!(files(&cache.join("wgtensor/cubins-1"))?.len(), KERNELS);
        Ok(())
    };
    machine.run(|| fills(&home.join(".cache")))?;
    let other = home.join("not/yet/there");
    machine.with("XDG_CACHE_HOME", &other).run(|| fills(&other))
}

pub fn the_oldest_files_go_when_the_cache_is_too_large() -> Outcome {
    let (machine, cubins) = with_cache("large")?;
    machine.run(|| {
        fs::create_dir(&cubins)?;
        for (name, age) in [("old", 2), ("recent", 1)] {
            let file = fs::File::create(cubins.join(name))?;
            file.set_len(200 << 20)?;
            file.set_modified(std::time::SystemTime::now() - std::time::Duration::from_secs(age))?;
        }
        assert_compiles(KERNELS)?;
        assert!(!cubins.join("old").exists());
        Ok(fs::remove_file(cubins.join("recent"))?)
    })
}

pub fn processes_that_fill_one_cache_at_once_leave_it_whole() -> Outcome {
    let (machine, cubins) = with_cache("shared")?;
    machine.run_together(6, || {
        assert_computes(&Device::open("cuda:0")?);
        Ok(())
    })?;
    machine.run(|| {
        assert_eq!(files(&cubins)?.len(), KERNELS);
        assert_compiles(0)
    })
}

pub fn identical_gpus_on_many_threads_compile_each_kernel_once_with_no_disk_cache() -> Outcome {
    let machine = cuda()?.without("WGTENSOR_CACHE_DIR").without("HOME");
    machine.with("MOCK_DEVICES", "4").run(|| {
        thread::scope(|scope| {
            for number in 0..8 {
                let selector = format!("cuda:{}", number % 4);
                scope.spawn(move || assert_computes(&Device::builder().open(&selector).unwrap()));
            }
        });
        let calls = Calls::take();
        assert_eq!(calls.count("nvrtcCompileProgram"), KERNELS);
        assert_eq!(calls.count("cuModuleLoadData"), 4 * KERNELS);
        Ok(())
    })
}

pub fn trim_unloads_each_module_once_no_stream_needs_it() -> Outcome {
    cuda()?.run(|| {
        let (first, second) = (Device::builder().open("cuda:0")?, Device::builder().open("cuda:0")?);
        // A translated shader and a tuned kernel, which stay queued on the mock until something waits for them.
        let queue = |device| Tensor::from_slice(&[1.0_f32; 64], [1, 64], device)?.add(1)?.softmax(-1);
        let (mine, theirs) = (queue(&first)?, queue(&second)?);
        first.trim();
        let mut calls = Calls::take();
        assert_eq!(calls.count("cuModuleLoadData") - calls.count("cuModuleUnload"), 2);
        second.trim();
        calls.0.extend(Calls::take().0);
        assert_eq!(calls.count("cuModuleLoadData"), calls.count("cuModuleUnload"));
        for result in [mine, theirs, queue(&first)?] {
            assert_eq!(result.to_vec::<f32>()?, [1.0 / 64.0; 64]);
        }
        Ok(())
    })
}

pub fn dump_writes_each_cuda_source_beside_its_wgsl() -> Outcome {
    let dump = folder("dump")?;
    with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?])?.with("WGTENSOR_DUMP", &dump).run(|| {
        assert_computes(&Device::builder().tuned(false).open("cuda:0")?);
        for (extension, mark) in [("cu", "__global__"), ("wgsl", "@compute")] {
            let mut sources = files(&dump)?;
            sources.retain(|path| path.extension().unwrap() == extension);
            assert_eq!(sources.len(), KERNELS, "{sources:?}");
            for source in sources {
                assert!(fs::read_to_string(source)?.contains(mark));
            }
        }
        Ok(())
    })
}

#[cfg(not(feature = "onnx"))]
pub fn a_models_kernels_are_all_loaded_before_its_first_launch() -> Outcome {
    Err(test_support::Stop::NotBuilt("built without the `onnx` feature".into()))
}

/// That is what lets several threads compile them. It includes the tuned kernels, cuBLAS, and the shader that applies an
/// activation in place after it.
#[cfg(feature = "onnx")]
pub fn a_models_kernels_are_all_loaded_before_its_first_launch() -> Outcome {
    use test_support::graphs::Graph;
    use wgtensor::DType::F32;
    let folders = [mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?];
    with_libraries(&folders)?.run(|| {
        let graph = Graph::default().input("x", F32, &["rows", "16"]).constant("weights", &[0.5_f32; 256], &[16, 16]);
        let graph = graph
            .op("MatMul", &["x", "weights"], "product")
            .op("Relu", &["product"], "a")
            .op("Softmax", &["a"], "b")
            .op("Sqrt", &["b"], "c");
        let graph = graph.op("ReduceSum", &["c"], "y").output("y", F32);
        let device = Device::builder().open("cuda:0")?;
        let x = Tensor::from_slice(&[1.0_f32; 16], [1, 16], &device)?;
        let model = wgtensor::onnx::Model::from_bytes(&graph.model(17).0, &device)?;
        assert_eq!(Calls::take().count("cublasLtCreate"), 1);
        assert_eq!(model.run(&[("x", &x)])?["y"].to_vec::<f32>()?, [4.0]);
        let calls = Calls::take();
        let first_launch =
            calls.0.iter().position(|call| call.starts_with("cuLaunch") || call.starts_with("cublasLtMatmul "));
        let last_load = calls.0.iter().rposition(|call| call.starts_with("cuModuleLoadData"));
        assert!(calls.count("cuModuleLoadData") >= 3 && last_load < first_launch, "{calls:?}");
        assert_eq!(calls.count("cuLaunchKernel") + calls.count("cublasLtMatmul"), 5, "{calls:?}");
        Ok(())
    })
}
