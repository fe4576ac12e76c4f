//! Tests CUDA's memory, transfers and queued work. The mock driver runs work only when something waits for it, so a
//! missing synchronisation gives a wrong result.
//!
//! The injected failures are `CUresult` codes: 2 is out of memory, 701 a launch that is out of resources, 719 a crashed
//! kernel, and 900 a call that is not allowed during a graph capture. 31337 is no real code.

use std::pin::pin;
use std::task::{Context, Waker};

use test_support::Outcome;
use test_support::checks::{assert_computes, assert_fails};
use test_support::cuda_machine::{Calls, cuda, failing};
use wgtensor::ErrorKind::{OutOfMemory, Unsupported};
use wgtensor::{DType, Device, Fallback, Tensor};

fn open() -> wgtensor::Result<Device> {
    Device::builder().tuned(false).open("cuda:0")
}

fn filled(value: u32, length: usize, device: &Device) -> wgtensor::Result<Tensor> {
    Tensor::from_vec(vec![value; length], [length], device)
}

pub fn uploads_keep_their_order_and_their_bytes_until_they_are_sent() -> Outcome {
    cuda()?.run(|| {
        let device = open()?;
        let mut sums = Vec::new();
        // Each upload reuses the previous one's device buffer, and together they fill several chunks of pinned memory.
        for value in 0..60 {
            let x = filled(value, 60_000, &device)?;
            sums.push(x.add(&x)?.eval()?);
        }
        for (sum, value) in sums.iter().zip(0..) {
            assert!(sum.to_vec::<u32>()? == vec![2 * value; 60_000], "{value}");
        }
        Ok(())
    })
}

pub fn a_large_transfer_is_right_and_pins_little() -> Outcome {
    cuda()?.run(|| {
        let bytes: Vec<u8> = (0..(70 << 20) + 3_u32).map(|at| (at % 251) as u8).collect();
        let x = Tensor::from_slice(&bytes, [bytes.len()], &open()?)?;
        assert!(Calls::take().bytes("cuMemAllocHost") <= 40 << 20);
        assert!(x.to_vec::<u8>()? == bytes);
        assert!(Calls::take().bytes("cuMemAllocHost") <= 40 << 20);
        assert!(pollster::block_on(x.to_vec_async::<u8>())? == bytes);
        assert!(x.narrow(0, 5, 9 << 20)?.to_vec::<u8>()? == bytes[5..][..9 << 20]);
        Ok(())
    })
}

pub fn a_steady_loop_allocates_nothing() -> Outcome {
    cuda()?.run(|| {
        let device = open()?;
        let run = || {
            (0..100).try_for_each(|value| {
                let x = filled(value, 30_000, &device)?;
                assert_eq!(x.add(&x)?.to_vec::<u32>()?[29_999], 2 * value);
                Outcome::Ok(())
            })
        };
        run()?;
        Calls::take();
        run()?;
        let calls = Calls::take();
        assert_eq!(calls.count("cuLaunchKernel"), 100);
        assert_eq!((calls.count("cuMemAlloc"), calls.count("cuMemAllocHost")), (0, 0));
        Ok(())
    })
}

pub fn an_async_read_is_pending_at_first_and_may_be_dropped() -> Outcome {
    cuda()?.run(|| {
        let device = open()?;
        for value in 0..5 {
            let x = filled(value, 1000, &device)?;
            let dropped = pin!(x.to_vec_async::<u32>()).poll(&mut Context::from_waker(Waker::noop()));
            assert!(dropped.is_pending());
            let read = x.add(&x)?.to_vec_async::<u32>();
            drop(x);
            assert!(pollster::block_on(read)? == [2 * value; 1000]);
        }
        Ok(())
    })
}

/// Counts the launches that a loop with no reads makes before it learns that the first one crashed. That is how much
/// work the library lets queue up.
fn launches_in_flight(length: usize) -> Outcome<usize> {
    let x = filled(1, length, &open()?)?;
    let launch = || x.add(&x)?.eval().map(drop);
    Ok(failing(|| (0..5000).take_while(|_| launch().is_ok()).count()))
}

pub fn a_loop_that_never_reads_keeps_bounded_work_in_flight() -> Outcome {
    let machine = cuda()?.failing_on_demand("kernel@1=719");
    machine.run(|| {
        let launches = launches_in_flight(4)?;
        assert!((256..=512).contains(&launches), "{launches}");
        Ok(())
    })?;
    // At this budget, each launch uses up most of the work that is allowed between two events.
    machine.with("WGTENSOR_WORK_BUDGET", "1e6").run(|| {
        let launches = launches_in_flight(16_000)?;
        assert!((2..=8).contains(&launches), "{launches}");
        Ok(())
    })
}

pub fn a_launch_past_the_budget_is_split() -> Outcome {
    cuda()?.with("WGTENSOR_WORK_BUDGET", "1e6").run(|| {
        let x = filled(3, 400_000, &open()?)?;
        Calls::take();
        assert!(x.add(&x)?.to_vec::<u32>()? == vec![6; 400_000]);
        // The op is charged 16 units of work for each of 800,000 elements read or written, which is 12.8 budgets.
        assert!(Calls::take().count("cuLaunchKernel") >= 12);
        Ok(())
    })
}

pub fn a_full_gpu_frees_idle_buffers_and_then_fails_without_losing_the_device() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "memory=10000000").run(|| {
        let device = open()?;
        let kept = filled(7, 4, &device)?;
        for length in (1..=8).map(|step| step << 17) {
            let x = filled(2, length, &device)?;
            assert!(x.add(&x)?.to_vec::<u32>()? == vec![4; length]);
        }
        assert_fails(filled(0, 3 << 20, &device), OutOfMemory, &["cuda:0", "12582912 bytes"]);
        assert_eq!(kept.to_vec::<u32>()?, [7; 4]);
        assert_computes(&device);
        Ok(())
    })
}

pub fn a_host_that_cannot_pin_memory_fails_the_transfer_alone() -> Outcome {
    cuda()?.failing_on_demand("cuMemAllocHost=2").run(|| {
        let device = open()?;
        let x = filled(5, 5000, &device)?;
        assert_fails(failing(|| filled(1, 1 << 20, &device)), OutOfMemory, &["pinning"]);
        assert_fails(failing(|| x.to_vec::<u32>()), OutOfMemory, &["pinning"]);
        assert!(x.add(&filled(1, 5000, &device)?)?.to_vec::<u32>()? == [6; 5000]);
        Ok(())
    })
}

pub fn where_pinning_is_forbidden_transfers_go_through_pageable_memory() -> Outcome {
    for code in [2, 304, 801, 31337] {
        cuda()?.with("MOCK_FAIL", format!("cuMemAllocHost={code}")).run(|| {
            let (device, values) = (open()?, Vec::from_iter(0..5_u32 << 20));
            let x = Tensor::from_slice(&values, [values.len()], &device)?;
            drop(x.to_vec_async::<u32>());
            device.trim();
            assert!(x.to_vec::<u32>()? == values);
            assert!(test_support::cuda_machine::detail("uploads").contains("pageable"));
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_resource_that_is_refused_with_an_unknown_code_does_not_lose_the_device() -> Outcome {
    for call in ["cuMemAlloc", "cuModuleLoadData", "cuEventCreate", "cuStreamCreate"] {
        cuda()?.failing_on_demand(&format!("{call}=31337")).run(|| {
            let x = filled(3, 4096, &open()?)?;
            let work = || Device::builder().open("cuda:0").and_then(|_| x.mul(&x)?.to_vec::<u32>());
            assert_fails(failing(work), wgtensor::ErrorKind::DeviceUnavailable, &["error 31337"]);
            assert!(work()? == [9; 4096]);
            Ok(())
        })?;
    }
    Ok(())
}

pub fn an_upload_that_has_begun_pins_no_more_if_it_cannot() -> Outcome {
    cuda()?.failing_on_demand("cuMemAllocHost@2+=2").run(|| {
        let (device, values) = (open()?, Vec::from_iter(0..5_u32 << 20));
        let x = failing(|| Tensor::from_slice(&values, [values.len()], &device))?;
        assert!(x.to_vec::<u32>()? == values);
        Ok(())
    })
}

pub fn a_module_load_that_runs_out_of_memory_trims_and_can_be_retried() -> Outcome {
    cuda()?.failing_on_demand("cuModuleLoadData=2").run(|| {
        let device = open()?;
        drop(filled(1, 1 << 20, &device)?);
        let x = filled(1, 4, &device)?;
        assert_fails(failing(|| x.add(&x)?.eval()), OutOfMemory, &["add", "loading a kernel", "bytes in use"]);
        assert!(device.stats().bytes_reserved < 1 << 20);
        assert_eq!(x.add(&x)?.to_vec::<u32>()?, [2; 4]);
        Ok(())
    })
}

pub fn memory_that_cannot_be_freed_during_the_apps_graph_capture_is_freed_later() -> Outcome {
    cuda()?.failing_on_demand("cuMemFree=900").run(|| {
        let device = open()?;
        assert_computes(&device);
        failing(|| device.trim());
        device.synchronize()?;
        let calls = Calls::take();
        assert_eq!(calls.bytes("cuMemAlloc"), calls.bytes("cuMemFree"));
        assert_eq!(calls.bytes("cuMemAllocHost"), calls.bytes("cuMemFreeHost"));
        Ok(())
    })
}

pub fn a_refused_launch_does_not_lose_the_device() -> Outcome {
    cuda()?.failing_on_demand("cuLaunchKernel=701").run(|| {
        let device = open()?;
        let x = filled(1, 4, &device)?;
        assert_fails(failing(|| x.add(&x)?.eval()), Unsupported, &["registers", "error 701"]);
        assert_computes(&device);
        Ok(())
    })
}

pub fn an_allocation_refused_during_the_apps_graph_capture_does_not_lose_the_device() -> Outcome {
    cuda()?.failing_on_demand("cuMemAlloc=900").run(|| {
        let device = open()?;
        assert_fails(failing(|| filled(1, 4096, &device)), Unsupported, &["CUDA graph", "error 900"]);
        assert_computes(&device);
        Ok(())
    })
}

pub fn trim_frees_all_that_is_idle_with_work_still_queued_on_it() -> Outcome {
    cuda()?.run(|| {
        let device = open()?;
        let x = filled(4, 1024, &device)?;
        let sum = x.add(&x)?.eval()?;
        drop(x);
        device.trim();
        let calls = Calls::take();
        assert_eq!(calls.bytes("cuMemAlloc") - calls.bytes("cuMemFree"), 4096);
        assert_eq!(calls.bytes("cuMemAllocHost"), calls.bytes("cuMemFreeHost"));
        assert!(sum.to_vec::<u32>()? == [8; 1024]);
        Ok(())
    })
}

pub fn portable_has_no_f64_and_webgpus_largest_buffer() -> Outcome {
    cuda()?.run(|| {
        let strict = Device::builder().fallback(Fallback::Deny);
        let (full, portable) = (strict.clone().open("cuda:0")?, strict.portable(true).open("cuda:0")?);
        let doubled = |device| Tensor::from_slice(&[0.1_f64], [1], device)?.mul(2)?.to_vec::<f64>();
        assert_eq!(doubled(&full)?, [0.2]);
        assert_fails(doubled(&portable), Unsupported, &["cuda:0"]);
        let large = Tensor::zeros([65 << 20], DType::F32, &portable).and_then(|zeros| zeros.eval());
        assert_fails(large, OutOfMemory, &["268435456"]);
        Ok(())
    })
}
