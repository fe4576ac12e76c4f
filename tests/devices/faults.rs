//! Tests a Vulkan driver that fails, through the shim: lost devices, failed allocations, and adapters that do not open.

use test_support::Outcome;
use test_support::checks::{assert_computes, assert_fails, assert_mentions};
use test_support::machine::Machine;
use wgtensor::ErrorKind::{DeviceLost, DeviceUnavailable, OutOfMemory};
use wgtensor::ndarray::s;
use wgtensor::{DType, Device, ErrorKind, Kernel, Tensor};

use crate::shim::{Calls, Fault};

/// Each call that waits for the device, and so can discover that it is lost.
pub const WAITS: [fn(&Tensor) -> wgtensor::Result<()>; 3] = [
    |y| y.to_vec::<f32>().map(drop),
    |y| pollster::block_on(y.to_vec_async::<f32>()).map(drop),
    |y| y.device().synchronize(),
];

pub fn a_lost_device_fails_each_later_call_and_opens_anew() -> Outcome {
    for fault in [Fault::Submit, Fault::Wait] {
        for wait in WAITS {
            Machine::SHIM.run(|| {
                let device = Device::open("vulkan:0")?;
                let bystander = Device::builder().open("vulkan:0")?;
                let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], &device)?;
                let y = x.sum(..)?;
                fault.start();
                assert_fails(wait(&y), DeviceLost, &["lost", "open it again"]);
                fault.stop();
                assert_all_lost(&x);
                assert_fails(bystander.synchronize(), DeviceLost, &[]);

                let again = Device::open("vulkan:0")?;
                assert_ne!(again, device);
                assert_computes(&again);
                assert_eq!(Calls::take().devices_made(), 2);
                assert_all_lost(&x);
                Ok(())
            })?;
        }
    }
    Ok(())
}

pub fn a_kernel_that_the_driver_cannot_compile_is_a_kernel_error() -> Outcome {
    Machine::SHIM.run(|| {
        let kernel = Kernel::from_wgsl("@compute @workgroup_size(1) fn idle() {}", "idle")?;
        let device = Device::open("vulkan:0")?;
        Fault::Compile.start();
        assert_fails(kernel.launch(&device).run([1, 1, 1]), ErrorKind::Kernel, &["idle", "compile", "open it again"]);
        Fault::Compile.stop();
        assert_fails(kernel.launch(&device).run([1, 1, 1]), DeviceLost, &[]);
        let again = Device::open("vulkan:0")?;
        kernel.launch(&again).run([1, 1, 1])?;
        Ok(again.synchronize()?)
    })
}

/// Asserts that every kind of call on `x` and on its device fails with `DeviceLost`.
pub fn assert_all_lost(x: &Tensor) {
    let device = x.device();
    assert_fails(x.to_vec::<f32>(), DeviceLost, &[]);
    assert_fails(pollster::block_on(x.to_vec_async::<f32>()), DeviceLost, &[]);
    assert_fails(x.sum(..), DeviceLost, &[]);
    assert_fails(x.add(1), DeviceLost, &[]);
    assert_fails(x.to_device(&Device::cpu()), DeviceLost, &[]);
    assert_fails(Tensor::from_slice(&[1.0_f32], [1], device), DeviceLost, &[]);
    assert_fails(Tensor::zeros([1], DType::F32, device), DeviceLost, &[]);
    assert_fails(device.synchronize(), DeviceLost, &[]);
    device.trim();
}

pub fn a_loss_reaches_every_reading_thread_and_no_wrong_value_does() -> Outcome {
    for fault in [Fault::Submit, Fault::Wait] {
        Machine::SHIM.run(|| {
            let device = &Device::open("vulkan:0")?;
            let read_until_lost = |thread: u32| -> wgtensor::Result<()> {
                for round in 0_u32.. {
                    let y = Tensor::from_slice(&[round, thread], [2], device)?.add(1)?;
                    let values = match thread % 2 {
                        0 => y.to_vec::<u32>()?,
                        _ => pollster::block_on(y.to_vec_async::<u32>())?,
                    };
                    assert_eq!(values, [round + 1, thread + 1]);
                    if (thread, round) == (0, 50) {
                        fault.start();
                    }
                }
                Ok(())
            };
            std::thread::scope(|scope| {
                for thread in 0..4 {
                    scope.spawn(move || assert_fails(read_until_lost(thread), DeviceLost, &[]));
                }
            });
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_failed_allocation_leaves_the_device_and_its_tensors_usable() -> Outcome {
    Machine::SHIM.run(|| {
        let device = Device::open("vulkan:0")?;
        // These 96 MiB exceed any block of memory that wgpu already holds, so each tensor needs a new allocation from
        // the driver.
        let length = 24 << 20;
        let ones = || Tensor::ones([length], DType::F32, &device)?.eval();
        let kept = ones()?;
        let queued = kept.narrow(0, 0, 100)?.sum(..)?;
        Fault::Allocate.start();
        assert_fails(ones(), OutOfMemory, &["bytes"]);
        assert_fails(kept.to_vec::<f32>().map(drop), OutOfMemory, &["bytes"]);
        Fault::Allocate.stop();
        assert_eq!(queued.to_scalar::<f32>()?, 100.0);
        assert_eq!(ones()?.to_vec::<f32>()?[length - 1], 1.0);
        assert_eq!(Calls::take().devices_made(), 1);
        Ok(())
    })
}

pub fn the_buffer_of_an_op_that_failed_goes_back_to_the_driver() -> Outcome {
    Machine::SHIM.run(|| {
        let device = Device::open("vulkan:0")?;
        device.trim();
        Calls::take();
        // The tensor's own buffer is created, and then its staging buffer fails.
        Fault::Buffer.start_after(1);
        assert_fails(Tensor::from_slice(&[1_u8], [1], &device), OutOfMemory, &["from_slice"]);
        Fault::Buffer.stop();
        device.trim();
        let calls = Calls::take();
        assert_eq!((calls.buffers_made(), calls.buffers_freed()), (1, 1));

        // This tensor's buffer is never part of a submission, and must be freed all the same.
        drop(Tensor::zeros([0], DType::F32, &device)?);
        device.trim();
        let calls = Calls::take();
        assert_eq!((calls.buffers_made(), calls.buffers_freed()), (1, 1));
        Ok(())
    })
}

pub fn an_assign_of_many_submissions_needs_no_more_memory_once_it_has_begun() -> Outcome {
    Machine::SHIM.with("WGTENSOR_WORK_BUDGET", "1e6").run(|| {
        let device = Device::open("vulkan:0")?;
        let mut x = Tensor::zeros([1 << 20], DType::U32, &device)?;
        let one = Tensor::from_slice(&[1_u32], [], &device)?;
        device.trim();
        Calls::take();
        Fault::Buffer.start_after(1);
        x.assign(s![..], &one)?;
        Fault::Buffer.stop();
        assert!(Calls::take().submissions().len() > 4);
        assert!(x.to_vec::<u32>()? == vec![1; 1 << 20]);
        Ok(())
    })
}

pub fn auto_moves_on_from_a_gpu_that_does_not_work() -> Outcome {
    for fault in [Fault::Create, Fault::Allocate, Fault::Submit, Fault::Wait] {
        Machine::SHIM.with("WGTENSOR_ALLOW_SOFTWARE", "1").run(|| {
            fault.start();
            let device = Device::auto()?;
            assert_eq!(device, Device::cpu(), "{fault:?}");
            assert_mentions(device.reason(), &["vulkan:0", "failed"]);
            assert_fails(Device::by_index(0), DeviceUnavailable, &["vulkan:0"]);
            fault.stop();
            assert_eq!(Device::auto()?.info().index, Some(0));
            Ok(())
        })?;
    }
    Ok(())
}
