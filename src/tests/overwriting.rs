//! A chain that overwrites its input runs exactly once, even if a launch fails or another thread needs the result
//! meanwhile.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use super::test_device::TestDevice;
use crate::backend::cpu::isa::Isa;
use crate::error::ensure;
use crate::{Device, ErrorKind, Tensor};

/// A pending chain that adds 1 to a buffer of ones. Only the chain holds that buffer, so it runs in place.
fn twos(device: &Device) -> Tensor {
    Tensor::from_slice(&[1.0_f32; 1024], [1024], device).unwrap().add(1).unwrap()
}

#[test]
fn a_failed_launch_loses_nothing() {
    let attempts = AtomicUsize::new(0);
    let fail_twice = move || {
        ensure!(attempts.fetch_add(1, Ordering::Relaxed) >= 2, OutOfMemory, "no room");
        Ok(())
    };
    let device = TestDevice::interpreting(Isa::best()).on_launch(fail_twice).open();
    let result = twos(&device);
    assert_eq!(result.eval().unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(result.to_vec::<f32>().unwrap(), [2.0; 1024]);
    assert_eq!(device.stats().peak_bytes, 4096);
}

#[test]
fn threads_that_come_during_the_launch_get_its_result() {
    let (launching, is_first) = (Arc::new(Barrier::new(3)), AtomicBool::new(true));
    let gate = launching.clone();
    let linger = move || {
        if is_first.swap(false, Ordering::Relaxed) {
            gate.wait();
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        Ok(())
    };
    let device = TestDevice::interpreting(Isa::best()).on_launch(linger).open();
    let result = twos(&device);
    std::thread::scope(|scope| {
        for (factor, expected) in [(None, 2.0), (Some(3), 6.0)] {
            let (launching, result) = (&launching, &result);
            scope.spawn(move || {
                launching.wait();
                let read = factor.map_or(result.clone(), |factor| result.mul(factor).unwrap());
                assert_eq!(read.to_vec::<f32>().unwrap(), [expected; 1024]);
            });
        }
        assert_eq!(result.to_vec::<f32>().unwrap(), [2.0; 1024]);
    });
    assert_eq!(device.stats().launches, 2);
}
