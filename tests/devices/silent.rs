//! Tests a Vulkan driver that goes wrong without reporting an error: it drops submitted work, or misreports its
//! subgroups.

use test_support::Outcome;
use test_support::checks::{assert_computes, assert_fails, assert_mentions};
use test_support::machine::Machine;
use wgtensor::ErrorKind::DeviceLost;
use wgtensor::{Api, DType, Device, Tensor};

use crate::faults::{WAITS, assert_all_lost};
use crate::shim::{Calls, Fault};

pub fn a_dropped_submission_loses_the_device_and_gives_no_stale_data() -> Outcome {
    Machine::SHIM.run(|| {
        for wait in WAITS {
            // The work is dropped with the call that waits for it, or in an earlier submission that nothing checks.
            for is_earlier in [false, true] {
                let device = Device::open("vulkan:0")?;
                let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], &device)?;
                // This leaves a plausible value in the pooled buffer and in the staging buffer.
                assert_eq!(x.add(1)?.to_vec::<f32>()?, [2.0, 3.0]);
                let y = x.add(10)?.eval()?;
                Fault::Drop.start();
                if is_earlier {
                    drop(x.to_vec_async::<f32>());
                    Fault::Drop.stop();
                }
                assert_fails(wait(&y), DeviceLost, &["dropped some of its work", "open it again"]);
                if !is_earlier {
                    Fault::Drop.stop();
                }
                assert_all_lost(&x);
            }
        }
        assert_computes(&Device::open("vulkan:0")?);
        Ok(())
    })
}

/// Uploads ten tensors, adds them and reads the sum. Ten is more consecutive runs of copies than the backend's ledger
/// of finished work has marks for. Each step takes at least one submission.
fn total_of_uploads(first: u32, device: &Device) -> wgtensor::Result<Vec<u32>> {
    let upload = |value| Tensor::from_slice(&[value; 64], [64], device);
    let terms = (first..first + 10).map(upload).collect::<wgtensor::Result<Vec<_>>>()?;
    terms[1..].iter().try_fold(terms[0].clone(), |total, term| total.add(term))?.to_vec()
}

pub fn each_command_buffer_may_be_dropped_alone() -> Outcome {
    // The budget is so small that one upload fills a submission.
    Machine::SHIM.with("WGTENSOR_WORK_BUDGET", "1000").run(|| {
        let mut losses = 0;
        for position in 0.. {
            let device = Device::builder().open("vulkan:0")?;
            assert_eq!(total_of_uploads(0, &device)?, [45; 64]);
            Calls::take();
            Fault::Drop.start_for(position, 1);
            let total = total_of_uploads(100, &device);
            Fault::Drop.stop();
            match total {
                // wgpu also makes command buffers that hold only barriers, which lavapipe does not need.
                Ok(total) => assert_eq!(total, [1045; 64], "without command buffer {position}"),
                lost => {
                    assert_fails(lost, DeviceLost, &["dropped"]);
                    losses += 1;
                }
            }
            if Calls::take().command_buffers_dropped() == 0 {
                break;
            }
        }
        assert!(losses > 10, "{losses}");
        Ok(())
    })
}

fn subgroups_in_the_diagnosis() -> String {
    let vulkan = wgtensor::diagnose().apis.into_iter().find(|api| api.api == Api::Vulkan).unwrap();
    let labels = Vec::from_iter(vulkan.details.iter().map(|(label, _)| *label));
    assert_eq!(labels, ["subgroups", "matrices", "F16", "uploads", "clock", "tuning"]);
    assert_eq!(vulkan.details[4].1, "the device times its own launches");
    vulkan.details[0].1.clone()
}

pub fn subgroups_are_measured_and_not_used_if_the_driver_misreports_them() -> Outcome {
    let machine = Machine::SHIM.with("WGTENSOR_ALLOW_SOFTWARE", "1");
    machine.clone().with("LP_NATIVE_VECTOR_WIDTH", "128").run(|| {
        assert_eq!(subgroups_in_the_diagnosis(), "at least 4 wide, and filled in order");
        Ok(())
    })?;
    machine.with("SHIM_MISREPORT_SUBGROUPS", "1").run(|| {
        let device = Device::open("vulkan:0")?;
        let ones = Tensor::ones([128, 1024], DType::F32, &device)?.eval()?;
        assert!(ones.sum(-1)?.to_vec::<f32>()? == [1024.0; 128]);
        assert!(ones.linear(&ones, None)?.to_vec::<f32>()? == [1024.0; 128 * 128]);
        assert_mentions(&subgroups_in_the_diagnosis(), &["not filled in order"]);
        Ok(())
    })
}

pub fn cooperative_matrices_are_not_used_if_the_driver_only_claims_them() -> Outcome {
    for (fault, why) in
        [("wrong", "a trial failed (a sum was"), ("refuses", "a trial failed (the driver gave"), ("lacks", "none")]
    {
        Machine::SHIM.with("WGTENSOR_ALLOW_SOFTWARE", "1").with("SHIM_OVERCLAIM_MATRICES", fault).run(|| {
            let device = Device::open("vulkan:0")?;
            let ones = Tensor::ones([128, 256], DType::F16, &device)?.eval()?;
            assert!(ones.linear(&ones, None)?.cast(DType::F32)?.to_vec::<f32>()? == [256.0; 128 * 128]);
            let mut details = wgtensor::diagnose().apis.into_iter().flat_map(|api| api.details);
            let (_, matrices) = details.find(|(label, _)| *label == "matrices").unwrap();
            assert_mentions(&matrices, &[why]);
            Ok(())
        })?;
    }
    Ok(())
}
