//! Tests which device each selector (such as `gpu:1` or `vulkan:0,cpu`) opens, and what `devices()` lists.

use test_support::checks::{Logged, assert_computes, assert_fails, assert_mentions};
use test_support::machine::Machine;
use test_support::{Outcome, Stop};
use wgtensor::ErrorKind::{DeviceMismatch, DeviceUnavailable, InvalidArgument};
use wgtensor::{Api, DType, Device, DeviceKind, Tensor, devices};

pub fn the_cpu_alone_maps_no_driver_library() -> Outcome {
    if !cfg!(target_os = "linux") {
        return Err(Stop::NotBuilt("it reads /proc".into()));
    }
    Machine::THIS.with("WGTENSOR_DEVICE", "cpu").run(|| {
        for device in [Device::cpu(), Device::open("cpu")?, Device::auto()?, Device::builder().open("cpu")?] {
            assert_computes(&device);
        }
        assert_eq!(mapped_drivers()?, [""; 0]);
        Ok(())
    })
}

/// A control for the test above: it shows that `mapped_drivers` does see a driver once one is loaded.
pub fn listing_devices_maps_a_driver_library() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        devices();
        assert!(mapped_drivers()?.contains(&"libvulkan"));
        Ok(())
    })
}

/// The names of the GPU driver libraries that are mapped into this process.
fn mapped_drivers() -> Outcome<Vec<&'static str>> {
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let drivers = ["libvulkan", "libVkLayer", "libGL", "libEGL", "libOpenGL", "libcuda", "libnvidia", "libnvrtc"];
    Ok(drivers.into_iter().filter(|name| maps.contains(name)).collect())
}

pub fn with_no_driver_auto_and_indices_give_the_cpu() -> Outcome {
    Machine::NO_DRIVER.run(|| {
        for device in [Device::auto()?, Device::by_index(0)?, Device::by_index(3)?, Device::open("1")?] {
            assert_eq!(device, Device::cpu());
            assert_mentions(device.reason(), &["no GPU", "Vulkan"]);
        }
        for selector in ["gpu", "gpu:1", "vulkan", "metal:0", "dx12:0"] {
            assert_fails(Device::open(selector), DeviceUnavailable, &[selector]);
        }
        Ok(())
    })
}

pub fn a_software_adapter_opens_only_by_name() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let logged = Logged::from_now_on();
        let auto = Device::auto()?;
        assert_eq!(auto, Device::cpu());
        assert_mentions(auto.reason(), &["software adapter llvmpipe", "vulkan:0"]);
        assert_mentions(&logged.take(log::Level::Debug).concat(), &[auto.reason()]);
        assert_eq!(Device::by_index(0)?, Device::cpu());
        assert_fails(Device::open("gpu"), DeviceUnavailable, &["software"]);

        let device = Device::open("vulkan:0")?;
        let info = device.info();
        assert_eq!((info.api, info.kind, info.index), (Api::Vulkan, DeviceKind::Software, None));
        assert!(info.memory.is_some_and(|bytes| bytes >= 1 << 28), "{info:?}");
        assert_mentions(&info.to_string(), &["vulkan:0: llvmpipe", "(software, "]);
        assert_eq!(devices(), [info.clone(), Device::cpu().info().clone()]);
        assert_computes(&device);

        let allowed = Device::builder().allow_software(true).auto()?;
        assert_eq!((allowed.info().api, allowed.info().index), (Api::Vulkan, Some(0)));
        Ok(())
    })
}

pub fn each_selector_opens_its_device_however_it_is_typed() -> Outcome {
    Machine::TWO_LAVAPIPES.with("WGTENSOR_ALLOW_SOFTWARE", "1").run(|| {
        let listed = devices();
        let (id, shouted) = (&listed[1].id, listed[1].id.to_uppercase());
        let cases: [(&str, &[&str]); 3] = [
            ("vulkan:0", &["auto", "", " ", ",", "AUTO", "0", "gpu", "GPU:0", "vulkan", "gpu:2,gpu:0"]),
            ("vulkan:1", &["1", " 1\r\n", "01", "gpu:1", "Vulkan : 1", "\"vulkan:1\"", "'gpu:1',", id, &shouted]),
            ("cpu", &["cpu", "CPU", "cpu:0", "\u{feff}cpu\u{a0}", "“cpu”", "cuda:0, vulkan:2, cpu, gpu", "5;cpu"]),
        ];
        for (expected, spellings) in cases {
            for spelling in spellings {
                assert_eq!(Device::open(spelling)?.info().selector, expected, "{spelling:?}");
            }
        }
        Ok(())
    })
}

pub fn every_listed_device_opens_by_its_selector_and_by_its_id() -> Outcome {
    Machine::THIS.run(|| {
        let listed = devices();
        assert_eq!(listed.last().map(|info| info.api), Some(Api::Cpu));
        for info in listed {
            let device = Device::open(&info.selector)?;
            assert_eq!(device.info(), &info);
            assert_eq!(Device::open(&info.id)?, device);
            assert_computes(&device);
        }
        Ok(())
    })
}

pub fn an_unknown_selector_is_an_error_that_names_it() -> Outcome {
    let unknown = ["tpu", "vulcan:0", "gpu:x", "gpu:", "gpu:-1", "-1", "0 1", "1.5", "cpu:1", "auto:0", "x/y", "ü"];
    for selector in unknown.into_iter().chain(["gpu:99999999999999999999999"]) {
        assert_fails(Device::open(selector), InvalidArgument, &[selector, "vulkan:N"]);
    }
    // A misspelt second choice is an error even though the first choice works. Otherwise it would show only on the
    // machine that needs it.
    assert_fails(Device::open("cpu,vulcan"), InvalidArgument, &["\"vulcan\""]);
    Ok(())
}

pub fn an_index_past_the_last_gpu_is_an_error_that_lists_them() -> Outcome {
    Machine::TWO_LAVAPIPES.with("WGTENSOR_ALLOW_SOFTWARE", "1").run(|| {
        for outcome in [Device::by_index(2), Device::open("2"), Device::open("gpu:2"), Device::open("vulkan:2")] {
            assert_fails(outcome, DeviceUnavailable, &["2 is unavailable", "vulkan:0: llvmpipe", "vulkan:1: llvmpipe"]);
        }
        Ok(())
    })
}

pub fn an_api_that_was_not_built_in_says_so() -> Outcome {
    if !cfg!(feature = "cuda") {
        assert_fails(Device::open("cuda:1"), DeviceUnavailable, &["cuda:1", "CUDA was not built in", "`cuda` feature"]);
        assert_mentions(Device::open("cuda,cpu")?.reason(), &["CUDA was not built in"]);
    }
    if !cfg!(feature = "wgpu") {
        for selector in ["gpu", "vulkan", "metal", "dx12"] {
            assert_fails(Device::open(selector), DeviceUnavailable, &["not built in", "`wgpu` feature"]);
        }
    }
    Ok(())
}

pub fn handles_on_one_adapter_are_equal_and_keep_their_own_reasons() -> Outcome {
    Machine::LAVAPIPE.with("WGTENSOR_ALLOW_SOFTWARE", "1").run(|| {
        let (auto, named) = (Device::auto()?, Device::open("vulkan:0")?);
        assert_eq!([&auto, &Device::by_index(0)?], [&named; 2]);
        assert_mentions(auto.reason(), &["first GPU that works"]);
        assert_mentions(named.reason(), &["by name"]);
        let one = |device| Tensor::ones([1], DType::F32, device);
        assert_eq!(one(&auto)?.add(one(&named)?)?.to_vec::<f32>()?, [2.0]);

        let own = Device::builder().open("vulkan:0")?;
        assert_ne!(own, named);
        assert_ne!(Device::builder().open("cpu")?, Device::cpu());
        assert_fails(one(&own)?.add(one(&named)?), DeviceMismatch, &["add"]);
        Ok(())
    })
}

pub fn two_adapters_are_two_devices_with_to_device_between_them() -> Outcome {
    Machine::TWO_LAVAPIPES.run(|| {
        let (first, second) = (Device::open("vulkan:0")?, Device::open("vulkan:1")?);
        assert_ne!(first, second);
        assert_ne!(first.info().id, second.info().id);
        let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], &first)?;
        let y = x.mul(10)?.to_device(&second)?;
        assert_fails(x.add(&y), DeviceMismatch, &["vulkan:0", "vulkan:1"]);
        assert_eq!(x.to_device(&second)?.add(&y)?.to_vec::<f32>()?, [11.0, 22.0]);
        Ok(())
    })
}
