//! Tests several GPUs and threads at once. The mock driver aborts if any call, even a free, is made with the wrong
//! context current.

use std::cell::RefCell;
use std::pin::pin;
use std::process::Command;
use std::sync::Barrier;
use std::task::{Context, Waker};
use std::thread;

use test_support::checks::{assert_computes, assert_fails};
use test_support::child::is_child;
use test_support::cuda_machine::{Calls, cuda, failing, folder, with_libraries};
use test_support::{Outcome, mock_cuda};
use wgtensor::{DType, Device, ErrorKind, Tensor};

/// Opens a separate `Device` on this GPU, which shares no memory pool with the one from `Device::open`.
fn own_device(number: usize) -> wgtensor::Result<Device> {
    Device::builder().open(&format!("cuda:{number}"))
}

pub fn two_gpus_used_in_turn_are_read_and_dropped_on_a_new_thread() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "cc=7.5;cc=9.0").run(|| {
        let mut tensors = Vec::new();
        for number in 0..2 {
            tensors.push(Tensor::from_slice(&[number as u32, 10], [2], &own_device(number)?)?);
        }
        for _ in 0..10 {
            for tensor in &mut tensors {
                *tensor = tensor.add(&*tensor)?.eval()?;
            }
        }
        let read = move || Vec::from_iter(tensors.into_iter().map(|tensor| tensor.to_vec::<u32>().unwrap()));
        assert_eq!(thread::spawn(read).join().unwrap(), [[0, 10240], [1024, 10240]]);
        let calls = Calls::take();
        for (made, freed) in [("cuMemAlloc", "cuMemFree"), ("cuMemAllocHost", "cuMemFreeHost")] {
            let (mut made, mut freed) = (calls.of(made), calls.of(freed));
            made.sort_unstable();
            freed.sort_unstable();
            assert!(made[0].starts_with("device=0") && made[made.len() - 1].starts_with("device=1"));
            assert_eq!(made, freed);
        }
        Ok(())
    })
}

pub fn tensors_cross_between_gpus_only_by_to_device() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "2").run(|| {
        let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], &own_device(0)?)?;
        let y = x.add(&x)?.to_device(&own_device(1)?)?;
        assert_fails(x.add(&y), ErrorKind::DeviceMismatch, &["cuda:0", "cuda:1"]);
        assert_eq!(y.add(&y)?.to_vec::<f32>()?, [4.0, 8.0]);
        Ok(())
    })
}

pub fn the_apps_own_context_stays_current() -> Outcome {
    let host = folder("host")?.join("host_app.so");
    if !is_child() {
        let mut compile = Command::new("cc");
        compile.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/host_app.c"));
        compile.arg(mock_cuda::driver()?.join("libcuda.so.1"));
        assert!(compile.args(["-shared", "-fPIC", "-o"]).arg(&host).status()?.success());
    }
    let machine = cuda()?.with("MOCK_DEVICES", "2").with("LD_PRELOAD", host);
    machine.failing_on_demand("kernel=700").run(|| {
        assert_eq!(Calls::take().of("cuDevicePrimaryCtxRetain"), ["device=1"]);
        assert_computes(&own_device(0)?);
        failing(|| own_device(0)).unwrap_err();
        Ok(())
    })
}

pub fn many_threads_open_use_and_drop_devices_at_once() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "3").run(|| {
        let barrier = &Barrier::new(8);
        thread::scope(|scope| {
            for first in 0..8 {
                scope.spawn(move || {
                    barrier.wait();
                    (first..first + 20).for_each(|turn| assert_computes(&own_device(turn % 3).unwrap()));
                });
            }
        });
        let calls = Calls::take();
        assert_eq!(calls.count("cuDevicePrimaryCtxRetain"), 3);
        assert_eq!(calls.bytes("cuMemAlloc"), calls.bytes("cuMemFree"));
        Ok(())
    })
}

pub fn threads_that_share_a_device_each_read_their_own_values() -> Outcome {
    cuda()?.run(|| {
        let device = &Device::open("cuda:0")?;
        let work = |thread: u32| {
            for round in 0..200 {
                let values = vec![1000 * thread + round; 1 + 37 * round as usize];
                let x = Tensor::from_slice(&values, [values.len()], device).unwrap();
                let doubled = x.add(&x).unwrap();
                let read = match round % 2 {
                    0 => doubled.to_vec::<u32>(),
                    _ => pollster::block_on(doubled.to_vec_async()),
                };
                assert!(read.unwrap() == vec![2 * values[0]; values.len()]);
                if round % 50 == thread {
                    device.trim();
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || work(thread)))));
        Ok(())
    })
}

pub fn a_crash_loses_every_device_on_that_gpu_and_no_other() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "2").failing_on_demand("kernel:0=719").run(|| {
        let (crashing, neighbour, other) = (own_device(0)?, own_device(0)?, own_device(1)?);
        let x = Tensor::from_slice(&[1_u32], [1], &crashing)?;
        let read = failing(|| x.add(&x).map(|sum| sum.to_vec_async::<u32>()))?;
        assert_fails(pollster::block_on(read), ErrorKind::DeviceLost, &["error 719"]);
        assert_fails(neighbour.synchronize(), ErrorKind::DeviceLost, &["error 719"]);
        assert_computes(&other);
        assert_eq!(Device::auto()?.info().selector, "cuda:1");
        Ok(())
    })
}

pub fn a_dropped_device_frees_everything_even_if_it_was_lost() -> Outcome {
    let machine = with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?])?;
    machine.failing_on_demand("cuMemcpyDtoHAsync=999").run(|| {
        for is_lost in [false, true] {
            let x = Tensor::ones([64, 64], DType::F32, &own_device(0)?)?;
            let (product, _) = x.device().trace(|| x.matmul(&x))?;
            let read = product.to_vec_async::<f32>();
            if is_lost {
                assert_fails(failing(|| x.to_vec::<f32>()), ErrorKind::DeviceLost, &["error 999"]);
            }
            drop((x, product, read));
            let calls = Calls::take();
            for (made, ended) in [
                ("cuMemAlloc", "cuMemFree"),
                ("cuMemAllocHost", "cuMemFreeHost"),
                ("cuStreamCreate", "cuStreamDestroy"),
                ("cuEventCreate", "cuEventDestroy"),
                ("cublasLtCreate", "cublasLtDestroy"),
            ] {
                assert!(calls.count(made) > 0, "{made}");
                assert_eq!(calls.count(made), calls.count(ended), "{made}");
            }
        }
        Ok(())
    })
}

pub fn exiting_with_live_tensors_and_queued_work_does_not_crash() -> Outcome {
    thread_local!(static KEPT: RefCell<Option<Tensor>> = const { RefCell::new(None) });
    for _ in 0..25 {
        cuda()?.run(|| {
            let doubled = |device| {
                let x = Tensor::from_vec(vec![1_u32; 1 << 16], [1 << 16], &device)?;
                x.add(&x)?.eval()
            };
            KEPT.set(Some(doubled(own_device(0)?)?));
            let (last_handle, busy) = (doubled(own_device(0)?)?, doubled(own_device(0)?)?);
            let read = last_handle.to_vec_async::<u32>();
            drop(pin!(read).poll(&mut Context::from_waker(Waker::noop())));
            thread::spawn(move || while busy.add(&busy).and_then(|sum| sum.to_vec::<u32>()).is_ok() {});
            thread::spawn(move || drop(last_handle));
            std::process::exit(0)
        })?;
    }
    Ok(())
}
