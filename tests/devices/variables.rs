//! Tests the environment variables that steer devices, in the spellings that people really use, and the errors for bad
//! values.

use test_support::Outcome;
use test_support::checks::{assert_computes, assert_fails, assert_mentions};
use test_support::machine::Machine;
use wgtensor::ErrorKind::{DeviceUnavailable, InvalidArgument, Unsupported};
use wgtensor::{Api, Device, Fallback, Tensor, devices};

const CPU_ISA: &str = "WGTENSOR_CPU_ISA";
const DEVICE: &str = "WGTENSOR_DEVICE";
const REQUIRE_GPU: &str = "WGTENSOR_REQUIRE_GPU";
const ALLOW_SOFTWARE: &str = "WGTENSOR_ALLOW_SOFTWARE";
const VISIBLE_DEVICES: &str = "WGTENSOR_VISIBLE_DEVICES";

pub fn device_steers_auto_and_nothing_else() -> Outcome {
    Machine::LAVAPIPE.with(DEVICE, " \"Vulkan:0\", ").run(|| {
        for device in [Device::auto()?, Device::builder().auto()?] {
            assert_eq!(device.info().api, Api::Vulkan);
            assert_mentions(device.reason(), &[DEVICE]);
        }
        assert_eq!(Device::open("auto")?, Device::cpu());
        assert_eq!(Device::by_index(0)?, Device::cpu());
        Ok(())
    })
}

pub fn an_unavailable_device_in_the_variable_fails_auto() -> Outcome {
    for (value, kind) in [("vulkan:0", DeviceUnavailable), ("vulcan", InvalidArgument)] {
        Machine::NO_DRIVER.with(DEVICE, value).run(|| {
            assert_fails(Device::auto(), kind, &[DEVICE, value]);
            Ok(())
        })?;
    }
    Ok(())
}

pub fn require_gpu_refuses_the_cpu_and_software_but_not_the_cpu_by_name() -> Outcome {
    Machine::LAVAPIPE.with(REQUIRE_GPU, "1").run(|| {
        for outcome in [Device::auto(), Device::by_index(0), Device::open("vulkan:0"), Device::builder().auto()] {
            assert_fails(outcome, DeviceUnavailable, &[REQUIRE_GPU]);
        }
        assert_computes(&Device::open("cpu")?);
        assert_computes(&Device::cpu());
        Ok(())
    })
}

pub fn require_gpu_denies_fallback_whatever_the_builder_says() -> Outcome {
    Machine::LAVAPIPE.with(REQUIRE_GPU, "1").with(ALLOW_SOFTWARE, "1").run(|| {
        let device = Device::builder().portable(true).fallback(Fallback::Allow).auto()?;
        assert_eq!(device.info().api, Api::Vulkan);
        let x = Tensor::from_slice(&[1.0_f64, 2.0], [2], &device)?;
        assert_fails(x.sum(..), Unsupported, &["F64"]);
        Ok(())
    })
}

pub fn a_switch_is_read_in_its_usual_spellings() -> Outcome {
    let on = ["1", "true", "TRUE", "Yes", " on ", "\"1\"", "1\r"].map(|value| (value, true));
    let off = ["0", "false", "No", "off", "", "''"].map(|value| (value, false));
    for (value, is_on) in on.into_iter().chain(off) {
        Machine::NO_DRIVER.with(REQUIRE_GPU, value).run(|| {
            let refusal = Device::auto().err().map(|fault| fault.kind());
            assert_eq!(refusal, is_on.then_some(DeviceUnavailable));
            Ok(())
        })?;
    }
    Ok(())
}

pub fn the_builder_overrides_allow_software() -> Outcome {
    Machine::LAVAPIPE.with(ALLOW_SOFTWARE, "yes").run(|| {
        assert_eq!(Device::auto()?.info().index, Some(0));
        assert_eq!(Device::builder().allow_software(false).auto()?.info().api, Api::Cpu);
        Ok(())
    })
}

pub fn visible_devices_hides_and_renumbers() -> Outcome {
    let cases: [(&str, &[usize]); 9] = [
        ("1", &[1]),
        ("0", &[0]),
        (" '1, 0,' ", &[1, 0]),
        ("1,1,7", &[1]),
        ("ALL", &[0, 1]),
        ("", &[]),
        ("-1", &[]),
        ("none", &[]),
        ("2", &[]),
    ];
    for (value, cards) in cases {
        let machine = Machine::TWO_LAVAPIPES.with(ALLOW_SOFTWARE, "1");
        machine.with(VISIBLE_DEVICES, value).run(|| {
            assert_eq!(devices().len(), cards.len() + 1);
            for (index, &card) in cards.iter().enumerate() {
                let device = Device::by_index(index)?;
                assert_eq!(device.info().selector, format!("vulkan:{index}"));
                // The id of the second of two identical adapters ends in `+1`.
                assert_eq!(device.info().id.ends_with("+1"), card == 1);
            }
            let past = format!("vulkan:{}", cards.len());
            assert_fails(Device::open(&past), DeviceUnavailable, &[&past]);
            if cards.is_empty() {
                assert_mentions(Device::auto()?.reason(), &["CPU", VISIBLE_DEVICES]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn cpu_isa_forces_an_instruction_set() -> Outcome {
    let mut cases = vec![(" Portable", "(portable)", false)];
    #[cfg(target_arch = "x86_64")]
    cases.extend(
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(("AVX2", "(avx2)", true)),
    );
    #[cfg(target_arch = "aarch64")]
    cases.push(("NEON", "(neon)", true));
    for (value, shown, has_fma) in cases {
        Machine::NO_DRIVER.with(CPU_ISA, value).run(|| {
            for device in [Device::cpu(), Device::auto()?, Device::builder().open("cpu")?] {
                assert_mentions(&device.info().driver, &[shown]);
                assert_eq!(devices(), [device.info().clone()]);
                // `odd * odd` has a low bit that f32 rounds away, and that a fused multiply-add keeps. So the result
                // shows which instructions ran.
                let odd = 1.0 + 1.0 / 4096.0_f32;
                let left = Tensor::from_slice(&[-1.0, odd].repeat(32), [32, 2], &device)?;
                let right = Tensor::from_slice(&[[1.0; 32], [odd; 32]].concat(), [2, 32], &device)?;
                let expected = if has_fma { odd.mul_add(odd, -1.0) } else { odd * odd - 1.0 };
                assert_eq!(left.matmul(&right)?.to_vec::<f32>()?, [expected; 1024]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn an_unavailable_cpu_isa_fails_all_but_device_cpu() -> Outcome {
    let foreign = if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" };
    Machine::NO_DRIVER.with(CPU_ISA, foreign).run(|| {
        for outcome in [Device::auto(), Device::open("cpu"), Device::builder().open("cpu")] {
            assert_fails(outcome, DeviceUnavailable, &[CPU_ISA, foreign, "portable"]);
        }
        assert_computes(&Device::cpu());
        Ok(())
    })
}

pub fn an_invalid_value_is_an_error_that_names_it() -> Outcome {
    let cases = [
        (REQUIRE_GPU, "maybe"),
        (ALLOW_SOFTWARE, "2"),
        (VISIBLE_DEVICES, "0 1"),
        (VISIBLE_DEVICES, "0-3"),
        (VISIBLE_DEVICES, "first"),
        (CPU_ISA, "sse9"),
        ("WGTENSOR_WORK_BUDGET", "0"),
        ("WGTENSOR_WORK_BUDGET", "lots"),
        ("WGTENSOR_TUNING", "large=fastest"),
        ("WGTENSOR_STORED_TUNING", "maybe"),
    ];
    for (variable, value) in cases {
        Machine::THIS.with(variable, value).run(|| {
            assert_fails(Device::auto(), InvalidArgument, &[variable, value]);
            assert_eq!(devices(), [Device::cpu().info().clone()]);
            Ok(())
        })?;
    }
    Ok(())
}
