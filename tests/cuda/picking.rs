//! Tests device selection for cards that both CUDA and Vulkan can reach. The Vulkan shim makes lavapipe pose as NVIDIA
//! cards on PCI buses 1 and 2, which are also the buses of the mock CUDA driver's GPUs.

use test_support::checks::{assert_computes, assert_fails, assert_mentions};
use test_support::cuda_machine::{Calls, cuda, equip};
use test_support::machine::Machine;
use test_support::{Outcome, Stop, mock_cuda};
use wgtensor::ErrorKind::DeviceUnavailable;
use wgtensor::{Api, Device, DeviceKind, devices};

fn two_cards() -> Outcome<Machine> {
    let machine = equip(Machine::with_nvidia_cards_on(&[2, 1]), &[mock_cuda::driver()?, mock_cuda::nvrtc(12)?])?;
    Ok(machine.with("MOCK_DEVICES", "2"))
}

/// Each GPU as `index selector address`.
fn listing() -> Vec<String> {
    let gpus = devices().into_iter().filter_map(|info| {
        let (_, address) = info.id.split_once("@0000:")?;
        Some(format!("{} {} {address}", info.index?, info.selector))
    });
    gpus.collect()
}

pub fn a_gpu_is_described_and_opens_by_its_id() -> Outcome {
    let gpu = "name=RTX 4090,pci=0000:c1:00.0,memory=1073741824";
    cuda()?.with("MOCK_DEVICES", gpu).run(|| {
        let info = devices().remove(0);
        assert_eq!(info.id, "cuda/rtx-4090@0000:c1:00.0");
        assert_eq!((info.api, info.kind, info.memory), (Api::Cuda, DeviceKind::Discrete, Some(1 << 30)));
        assert_eq!((&*info.name, &*info.driver), ("RTX 4090", "NVIDIA CUDA 13.0"));
        for selector in [&info.id, "cuda", "gpu", "0"] {
            assert_eq!(Device::open(selector)?, Device::auto()?);
        }
        assert_fails(Device::open("cuda:1"), DeviceUnavailable, &["CUDA has only cuda:0"]);
        Ok(())
    })
}

pub fn a_card_has_one_index_and_cuda_is_its_first_api() -> Outcome {
    two_cards()?.run(|| {
        assert_eq!(listing(), ["0 cuda:0 01:00.0", "0 vulkan:0 01:00.0", "1 cuda:1 02:00.0", "1 vulkan:1 02:00.0"]);
        assert_eq!(Device::auto()?.info().selector, "cuda:0");
        assert_eq!(Device::by_index(1)?.info().selector, "cuda:1");
        assert_fails(Device::by_index(2), DeviceUnavailable, &["the last GPU is 1"]);
        Ok(())
    })
}

pub fn a_card_that_cuda_visible_devices_hides_is_not_reached_through_vulkan() -> Outcome {
    for list in ["1", "GPU-a1a1"] {
        two_cards()?.with("CUDA_VISIBLE_DEVICES", list).run(|| {
            assert_eq!(listing(), ["0 cuda:0 02:00.0", "0 vulkan:0 02:00.0"]);
            for hidden in ["1", "vulkan:1", "vulkan/10de-0000@0000:01:00.0"] {
                assert_fails(Device::open(hidden), DeviceUnavailable, &["CUDA_VISIBLE_DEVICES hides 1"]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn an_empty_cuda_visible_devices_hides_every_card_from_vulkan() -> Outcome {
    two_cards()?.with("CUDA_VISIBLE_DEVICES", "").run(|| {
        let device = Device::auto()?;
        assert_eq!(devices(), [device.info().clone()]);
        assert_mentions(device.reason(), &["CUDA_VISIBLE_DEVICES hides 2"]);
        Ok(())
    })
}

pub fn a_hidden_card_stays_hidden_when_cuda_does_not_work() -> Outcome {
    for failure in ["cuInit=803", "cuDevicePrimaryCtxRetain=46"] {
        let machine = two_cards()?.with("CUDA_VISIBLE_DEVICES", "1");
        machine.with("MOCK_FAIL", failure).run(|| {
            let device = Device::auto()?;
            assert_eq!(device.info().id, "vulkan/10de-0000@0000:02:00.0");
            assert_mentions(device.reason(), &["CUDA error"]);
            assert_computes(&device);
            Ok(())
        })?;
    }
    Ok(())
}

pub fn cuda_keeps_its_own_numbers_when_they_are_not_in_pci_order() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "2").with("CUDA_VISIBLE_DEVICES", "1,0").run(|| {
        assert_eq!(listing(), ["0 cuda:1 01:00.0", "1 cuda:0 02:00.0"]);
        Device::open("cuda:0")?;
        assert_eq!(Calls::take().of("cuDevicePrimaryCtxRetain"), ["device=1"]);
        Ok(())
    })
}

pub fn auto_goes_on_from_a_gpu_that_is_too_old_to_the_next() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "cc=3.5;cc=8.6").run(|| {
        let device = Device::auto()?;
        assert_eq!(device.info().selector, "cuda:1");
        assert_mentions(device.reason(), &["cuda:0", "too old"]);
        assert_eq!(Calls::take().of("cuDevicePrimaryCtxRetain"), ["device=1"]);
        Ok(())
    })
}

pub fn a_vulkan_driver_that_crashes_as_it_loads_does_not_take_cuda_down() -> Outcome {
    let machine = two_cards()?.with("SHIM_CRASH", "1");
    machine.clone().with("WGTENSOR_DEVICE", "cuda").run(|| {
        let id = Device::open("cuda:1")?.info().id.clone();
        for (selector, index) in [("cuda:0", 0), ("auto", 0), ("gpu", 0), ("1", 1), (&id, 1), ("cuda:2,cuda:1", 1)] {
            let device = Device::open(selector)?;
            assert_eq!((device.info().api, device.info().index), (Api::Cuda, Some(index)), "{selector}");
            assert_computes(&device);
        }
        assert_computes(&Device::auto()?);
        Ok(())
    })?;
    machine.clone().with("WGTENSOR_VISIBLE_DEVICES", "1").run(|| {
        assert_mentions(&Device::open("cuda:0")?.info().id, &["02:00.0"]);
        Ok(())
    })?;
    // A control: listing all devices does load the Vulkan driver and crash. Without that, the runs above would prove
    // nothing.
    let listed = machine.run(|| {
        devices();
        Ok(())
    });
    assert!(matches!(&listed, Err(Stop::Failed(text)) if text.contains("signal")), "{listed:?}");
    Ok(())
}
