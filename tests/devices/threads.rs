//! Tests devices that many threads open, read and drop at once, and how many threads a CPU device starts.

use std::pin::pin;
use std::process::Command;
use std::sync::{Arc, Barrier};
use std::task::{Context, Waker};
use std::thread;

use test_support::checks::{assert_computes, assert_fails};
use test_support::machine::Machine;
use test_support::{Outcome, Stop, Target};
use wgtensor::{DType, Device, ErrorKind, Tensor};

use crate::shim::Calls;

pub fn many_threads_open_use_and_drop_devices_at_once() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let barrier = Barrier::new(8);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    barrier.wait();
                    for _ in 0..20 {
                        let builder = Device::builder().memory_limit(1 << 26);
                        assert_computes(&builder.open("vulkan:0").unwrap());
                    }
                });
            }
        });
        Ok(())
    })
}

pub fn two_hundred_devices_share_one_driver_device_and_no_stats() -> Outcome {
    Machine::SHIM.run(|| {
        let opened = (0..200).map(|_| Device::builder().open("vulkan:0"));
        let devices = opened.collect::<Result<Vec<_>, _>>()?;
        for (device, length) in devices.iter().zip(1..) {
            let x = Tensor::from_vec(vec![1_u32; length], [length], device)?;
            assert_eq!(x.add(1)?.to_vec::<u32>()?, vec![2; length]);
        }
        for (device, length) in devices.iter().zip(1..) {
            assert_eq!((device.stats().launches, device.stats().bytes_uploaded), (1, 4 * length));
        }
        assert_eq!(Calls::take().devices_made(), 1);
        Ok(())
    })
}

/// Slow enough on a software adapter that a read of it is still pending when first polled.
fn slow_product(device: &Device) -> wgtensor::Result<Tensor> {
    let ones = Tensor::ones([256, 256], DType::F32, device)?;
    ones.matmul(&ones)
}

pub fn an_async_read_finishes_with_nothing_else_polling(target: Target) -> Outcome {
    let read = slow_product(&target.open()?)?.to_vec_async::<f32>();
    // By now the future is all that is left of the tensor and the device.
    let values = thread::spawn(|| pollster::block_on(read)).join().unwrap()?;
    assert!(values == vec![256.0; 256 * 256]);
    Ok(())
}

pub fn a_read_dropped_midway_harms_no_later_read(target: Target) -> Outcome {
    let device = target.open()?;
    for round in 0..5 {
        let y = slow_product(&device)?.add(round)?;
        drop(y.to_vec_async::<f32>());
        drop(pin!(y.to_vec_async::<f32>()).poll(&mut Context::from_waker(Waker::noop())));
        let expected = vec![256.0 + round as f32; 256 * 256];
        assert!(pollster::block_on(y.to_vec_async::<f32>())? == expected);
        assert!(y.to_vec::<f32>()? == expected);
    }
    Ok(())
}

pub fn four_threads_reading_in_loops_each_get_their_own_values(target: Target) -> Outcome {
    let device = &target.open()?;
    let read_in_a_loop = |thread: u32| -> Outcome {
        for round in 0..200 {
            let y = Tensor::from_slice(&[thread, round], [2], device)?.mul(3)?;
            let values = match (thread + round) % 2 {
                0 => y.to_vec::<u32>()?,
                _ => pollster::block_on(y.to_vec_async::<u32>())?,
            };
            assert_eq!(values, [3 * thread, 3 * round]);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let readers = [0, 1, 2, 3].map(|thread| scope.spawn(move || read_in_a_loop(thread)));
        readers.into_iter().try_for_each(|reader| reader.join().unwrap())
    })
}

pub fn thread_count() -> Outcome<usize> {
    if !cfg!(target_os = "linux") {
        return Err(Stop::NotBuilt("it reads /proc".into()));
    }
    Ok(std::fs::read_dir("/proc/self/task")?.count())
}

pub fn the_default_follows_affinity_and_rayons_variable() -> Outcome {
    thread_count()?;
    let assert_starts = |threads: usize| {
        let before = thread_count()?;
        large_work(&Device::cpu())?;
        assert_eq!(thread_count()? - before, threads);
        Ok(())
    };
    Machine::THIS.with("RAYON_NUM_THREADS", "5").run(|| assert_starts(5))?;
    Machine::THIS.without("RAYON_NUM_THREADS").run(|| {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
        let first = allowed.trim().split(['-', ',']).next().unwrap();
        let pinned = Command::new("taskset").args(["-p", "-c", first, &std::process::id().to_string()]).output()?;
        assert!(pinned.status.success());
        assert_starts(1)
    })
}

pub fn a_cpu_device_starts_only_the_threads_asked_for() -> Outcome {
    thread_count()?;
    for (count, started) in [(1, 0), (3, 3)] {
        Machine::THIS.run(|| {
            let before = thread_count()?;
            let device = Device::builder().threads(count).open("cpu")?;
            large_work(&device)?;
            assert_eq!(thread_count()? - before, started);
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_given_pool_is_used_in_place_of_the_global_one() -> Outcome {
    Machine::THIS.run(|| {
        let pool = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(2).build()?);
        let device = Device::builder().thread_pool(Arc::clone(&pool)).open("cpu")?;
        large_work(&device)?;
        assert!(Arc::strong_count(&pool) > 1);
        // This fails if anything has used the global pool.
        rayon::ThreadPoolBuilder::new().build_global()?;
        Ok(())
    })
}

/// Runs ops that are large enough for the CPU to start its threads.
fn large_work(device: &Device) -> Outcome {
    let x = Tensor::ones([1024, 1024], DType::F32, device)?;
    let largest = x.matmul(&x)?.add(1)?.max(..)?;
    assert_eq!(largest.to_scalar::<f32>()?, 1025.0);
    Ok(())
}

pub fn zero_threads_is_an_error() -> Outcome {
    let outcome = Device::builder().threads(0).open("cpu");
    assert_fails(outcome, ErrorKind::InvalidArgument, &["0 threads"]);
    Ok(())
}
