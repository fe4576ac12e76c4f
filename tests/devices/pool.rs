//! Tests `DevicePool`: which devices it has, how items are spread over them, and what happens when a device fails.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};

use test_support::checks::{assert_fails, assert_mentions};
use test_support::machine::Machine;
use test_support::{Outcome, Target};
use wgtensor::ErrorKind::{DeviceLost, DeviceUnavailable, InvalidArgument, OutOfMemory, Shape};
use wgtensor::{Api, DType, Device, DevicePool, Tensor};

use crate::shim::Fault;

/// A pool of `count` separate CPU devices.
pub fn cpus(count: usize) -> Outcome<DevicePool> {
    Ok(DevicePool::new((0..count).map(|_| Device::builder().open("cpu")).collect::<Result<_, _>>()?)?)
}

fn selectors(pool: &DevicePool) -> Vec<&str> {
    pool.devices().iter().map(|device| device.info().selector.as_str()).collect()
}

/// Maps 40 items over `pool`, and computes `2 * item + 1` for each. `before` runs ahead of each attempt at an item.
fn serve(pool: &DevicePool, before: impl Fn(&Device, f32) + Sync) -> Outcome<Vec<wgtensor::Result<f32>>> {
    let weights = Tensor::from_slice(&[2.0_f32, 1.0], [2], &Device::cpu())?;
    let replicas = pool.replicate(|device| weights.to_device(device))?;
    let items: Vec<f32> = (0..40_u8).map(f32::from).collect();
    Ok(replicas.map(&items, |weights, device, &item| {
        before(device, item);
        Tensor::from_slice(&[item, 1.0], [2], device)?.matmul(weights)?.to_scalar()
    }))
}

#[track_caller]
fn assert_served(results: Vec<wgtensor::Result<f32>>) {
    let values: Vec<f32> = results.into_iter().map(Result::unwrap).collect();
    assert_eq!(values, Vec::from_iter((0..40_u8).map(|item| f32::from(2 * item + 1))));
}

pub fn with_no_gpu_or_only_software_the_pool_is_one_cpu() -> Outcome {
    for machine in [Machine::NO_DRIVER, Machine::LAVAPIPE] {
        machine.run(|| {
            let pool = DevicePool::all()?;
            assert_eq!(pool.devices(), [Device::cpu()]);
            assert_mentions(pool.devices()[0].reason(), &["no GPU was found"]);
            assert_served(serve(&pool, |_, _| {})?);
            Ok(())
        })?;
        machine.with("WGTENSOR_REQUIRE_GPU", "1").run(|| {
            assert_fails(DevicePool::all(), DeviceUnavailable, &["WGTENSOR_REQUIRE_GPU"]);
            Ok(())
        })?;
    }
    Ok(())
}

pub fn all_has_each_visible_gpu_and_open_all_gives_each_the_options() -> Outcome {
    let machine = Machine::TWO_LAVAPIPES.with("WGTENSOR_ALLOW_SOFTWARE", "1");
    machine.run(|| {
        let pool = DevicePool::all()?;
        assert_eq!(pool.devices(), [Device::by_index(0)?, Device::by_index(1)?]);
        assert_served(serve(&pool, |_, _| {})?);
        let limited = Device::builder().memory_limit(1 << 20).open_all()?;
        assert_eq!(selectors(&limited), ["vulkan:0", "vulkan:1"]);
        for device in limited.devices() {
            assert_fails(Tensor::from_vec(vec![0_u8; 2 << 20], [2 << 20], device), OutOfMemory, &[]);
        }
        Ok(())
    })?;
    machine.with("WGTENSOR_VISIBLE_DEVICES", "1").run(|| {
        assert_eq!(DevicePool::all()?.devices().len(), 1);
        Ok(())
    })
}

pub fn a_mixed_pool_uses_both_devices_at_once() -> Outcome {
    let pool = DevicePool::new(vec![Device::cpu(), Target::Vulkan.open()?])?;
    let (both_here, seen) = (std::sync::Barrier::new(2), Mutex::new(Vec::new()));
    assert_served(serve(&pool, |device, item| {
        if item < 2.0 {
            seen.lock().unwrap().push(device.info().api == Api::Cpu);
            both_here.wait();
        }
    })?);
    assert_eq!(seen.lock().unwrap().iter().filter(|&&is_cpu| is_cpu).count(), 1);
    Ok(())
}

pub fn a_slow_device_holds_up_no_item_but_its_own() -> Outcome {
    let pool = cpus(2)?;
    let replicas = pool.replicate(|device| Ok(device == &pool.devices()[0]))?;
    let (finished, reports) = mpsc::channel();
    let (reports, both_here) = (Mutex::new(reports), std::sync::Barrier::new(2));
    let results = replicas.map(&Vec::from_iter(0..50), |&is_slow, _, &item| {
        if item < 2 {
            both_here.wait();
        }
        match is_slow {
            true => assert_eq!(reports.lock().unwrap().iter().take(49).count(), 49),
            false => finished.send(()).unwrap(),
        }
        Ok((item, is_slow))
    });
    let results: Vec<(i32, bool)> = results.into_iter().collect::<Result<_, _>>()?;
    assert!(results.iter().map(|result| result.0).eq(0..50));
    assert_eq!(results.iter().filter(|result| result.1).count(), 1);
    Ok(())
}

pub fn an_item_too_large_for_one_device_goes_to_another_and_both_stay() -> Outcome {
    let limited = |bytes| Device::builder().memory_limit(bytes).open("cpu");
    let replicas = DevicePool::new(vec![limited(1 << 16)?, limited(1 << 22)?])?.replicate(|_| Ok(()))?;
    let tries = AtomicUsize::new(0);
    let count = |(): &(), device: &Device, &len: &usize| {
        tries.fetch_add(1, SeqCst);
        Tensor::ones([len], DType::I32, device)?.cumsum(0)?.max(..)?.to_scalar::<i32>()
    };
    assert_eq!(replicas.map(&[100_000], count).remove(0)?, 100_000);
    assert_eq!(tries.swap(0, SeqCst), 2);
    assert_fails(replicas.map(&[10_000_000], count).remove(0), OutOfMemory, &["bytes"]);
    assert_eq!(tries.swap(0, SeqCst), 2);
    assert_fails(replicas.map(&[0], count).remove(0), Shape, &["max"]);
    assert_eq!(tries.swap(0, SeqCst), 1);
    assert_eq!(replicas.devices().len(), 2);
    assert!(replicas.map(&[], count).is_empty());
    Ok(())
}

pub fn a_lost_device_loses_no_item_until_it_was_the_last() -> Outcome {
    Machine::SHIM.run(|| {
        let gpu = Device::open("vulkan:0")?;
        let alone = DevicePool::new(vec![gpu.clone()])?.replicate(|_| Ok(()))?;
        let (tries_on_gpu, both_here) = (AtomicUsize::new(0), std::sync::Barrier::new(2));
        let tries = AtomicUsize::new(0);
        assert_served(serve(&DevicePool::new(vec![gpu.clone(), Device::cpu()])?, |device, _| {
            if tries.fetch_add(1, SeqCst) < 2 {
                both_here.wait();
            }
            if device == &gpu {
                tries_on_gpu.fetch_add(1, SeqCst);
                Fault::Submit.start();
            }
        })?);
        assert_eq!([tries_on_gpu.into_inner(), tries.into_inner()], [1, 41]);

        assert!(alone.devices().is_empty());
        assert_fails(alone.lease(), DeviceLost, &["no device left", "llvmpipe"]);
        assert_fails(alone.try_lease(), DeviceLost, &["no device left"]);
        let results = alone.map(&[1, 2], |(), _, _| Ok(()));
        assert_eq!(Vec::from_iter(results.into_iter().map(|result| result.unwrap_err().kind())), [DeviceLost; 2]);
        Ok(())
    })
}

pub fn an_item_whose_queued_work_is_lost_is_retried() -> Outcome {
    Machine::SHIM.run(|| {
        let replicas = DevicePool::new(vec![Device::open("vulkan:0")?, Device::cpu()])?.replicate(|_| Ok(()))?;
        Fault::Submit.start();
        let mut sums = replicas.map(&[3], |(), device, &len| Tensor::ones([len], DType::F32, device)?.sum(..));
        assert_eq!(sums.remove(0)?.to_scalar::<f32>()?, 3.0);
        // The GPU is lost only if the item was tried there first.
        assert_eq!(replicas.devices().len(), 1);
        Ok(())
    })
}

pub fn an_empty_pool_and_a_failed_copy_are_errors_that_say_which() -> Outcome {
    assert_fails(DevicePool::new(Vec::new()), InvalidArgument, &["empty"]);
    let copy = |device: &Device| Tensor::ones([2], DType::F32, device)?.reshape([3]);
    assert_fails(cpus(1)?.replicate(copy), Shape, &["replicate, on cpu", "reshape"]);
    Ok(())
}

pub fn a_panic_in_an_item_reaches_the_caller_and_frees_its_device() -> Outcome {
    let replicas = cpus(2)?.replicate(|_| Ok(()))?;
    let work =
        |(): &(), _: &Device, &item: &u8| if item == 3 { std::panic::resume_unwind(Box::new(item)) } else { Ok(()) };
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| replicas.map(&[1, 2, 3, 4], work)));
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&3_u8));
    assert!([replicas.try_lease()?, replicas.try_lease()?].iter().all(Option::is_some));
    Ok(())
}
