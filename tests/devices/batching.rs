//! Tests what reaches the Vulkan driver, as the shim logs it: how launches are batched into submissions, and which
//! buffers are created and freed.
//!
//! The work budget caps the estimated work of one submission, so that a GPU's watchdog does not reset the device.

use test_support::Outcome;
use test_support::checks::Logged;
use test_support::machine::Machine;
use wgtensor::{DType, Device, Tensor};

use crate::shim::Calls;

/// Forty products of 128³ multiply-adds each.
fn chain_of_matmuls(device: &Device) -> Outcome {
    let mean = Tensor::full([128, 128], 1.0 / 128.0, DType::F32, device)?.eval()?;
    let mut x = Tensor::ones([128, 128], DType::F32, device)?;
    for _ in 0..40 {
        x = x.matmul(&mean)?;
    }
    assert_eq!(x.to_vec::<f32>()?, [1.0; 128 * 128]);
    Ok(())
}

pub fn small_launches_share_submissions_that_grow_while_the_device_is_busy() -> Outcome {
    Machine::SHIM.run(|| {
        let device = Device::open("vulkan:0")?;
        Calls::take();
        chain_of_matmuls(&device)?;
        let submissions = Calls::take().submissions();
        // The device starts on the first 16 launches. Each pass ends with an extra dispatch.
        assert!(matches!(submissions[..], [17, rest] if rest > 24), "{submissions:?}");

        let x = Tensor::ones([64], DType::F32, &device)?.eval()?;
        device.synchronize()?;
        Calls::take();
        (0..368).try_for_each(|_| x.softmax(0).map(drop))?;
        assert_eq!(Calls::take().submissions(), [17, 33, 65, 129, 129]);
        Ok(())
    })
}

pub fn a_long_chain_is_cut_into_submissions_within_the_budget() -> Outcome {
    within_budget(1 << 24, 40 * 128 * 128 * 128, chain_of_matmuls)
}

pub fn one_large_matmul_is_cut_into_submissions_within_the_budget() -> Outcome {
    for [m, k, n] in [[512, 512, 512], [64, 32_768, 64], [64, 192_000, 64]] {
        within_budget(1 << 24, (m * k * n) as u64, |device| {
            let ones = |shape: [usize; 2]| Tensor::ones(shape, DType::F32, device);
            let product = ones([m, k])?.matmul(&ones([k, n])?)?.to_vec::<f32>()?;
            assert!(product == vec![k as f32; m * n]);
            Ok(())
        })?;
    }
    Ok(())
}

/// Runs `work` under this work budget. Asserts that it took enough submissions for its `multiply_adds`, and that the
/// library's logged estimate for each submission was within the budget.
fn within_budget(budget: u64, multiply_adds: u64, work: impl FnOnce(&Device) -> Outcome) -> Outcome {
    Machine::SHIM.with("WGTENSOR_WORK_BUDGET", budget.to_string()).run(|| {
        let device = Device::open("vulkan:0")?;
        let logged = Logged::from_now_on();
        Calls::take();
        work(&device)?;
        let submissions = Calls::take().submissions();
        let computing = submissions.iter().filter(|&&dispatches| dispatches > 0);
        assert!(computing.count() as u64 >= multiply_adds.div_ceil(budget), "{submissions:?}");

        let messages = logged.take(log::Level::Trace);
        let estimates = messages.iter().filter_map(|text| text.split_once("commands, of work "));
        let estimates: Vec<u64> = estimates.map(|(_, work)| work.parse().unwrap()).collect();
        assert_eq!(estimates.len(), submissions.len());
        assert!(estimates.iter().sum::<u64>() >= multiply_adds, "{estimates:?}");
        assert!(estimates.iter().all(|&work| work <= budget), "{estimates:?}");
        Ok(())
    })
}

pub fn a_steady_loop_makes_no_driver_buffer() -> Outcome {
    Machine::SHIM.run(|| {
        let device = Device::open("vulkan:0")?;
        let rounds = |count: u32| -> Outcome<Calls> {
            for round in 0..count {
                let x = Tensor::from_slice(&[round; 1000], [1000], &device)?;
                assert_eq!(x.add(1)?.sum(..)?.to_scalar::<u32>()?, 1000 * (round + 1));
            }
            Ok(Calls::take())
        };
        assert!(rounds(5)?.buffers_made() > 0);
        assert_eq!(rounds(50)?.buffers_made(), 0);
        Ok(())
    })
}

pub fn a_loop_that_never_reads_holds_a_bounded_number_of_buffers() -> Outcome {
    Machine::SHIM.run(|| {
        let device = Device::open("vulkan:0")?;
        let data = vec![1.0_f32; 1 << 18];
        let mut total = Tensor::zeros([1 << 18], DType::F32, &device)?;
        Calls::take();
        for _ in 0..400 {
            total = total.add(Tensor::from_slice(&data, [1 << 18], &device)?)?.eval()?;
        }
        let made = Calls::take().buffers_made();
        assert!(made < 60, "{made} buffers for 400 uploads");
        assert!(total.to_vec::<f32>()? == vec![400.0; 1 << 18]);
        Ok(())
    })
}

pub fn dropping_a_device_frees_every_buffer_that_it_made() -> Outcome {
    Machine::SHIM.run(|| {
        // The driver's own buffers are made with its first device.
        drop(Device::builder().open("vulkan:0")?);
        Calls::take();
        let device = Device::builder().open("vulkan:0")?;
        chain_of_matmuls(&device)?;
        // Some work is in flight, and some is not yet submitted.
        let x = Tensor::ones([256, 256], DType::F32, &device)?;
        drop(x.matmul(&x)?.to_vec_async::<f32>());
        drop((Tensor::ones([1 << 20], DType::F32, &device)?, x, device));
        let calls = Calls::take();
        assert!(calls.buffers_made() > 0);
        assert_eq!(calls.buffers_freed(), calls.buffers_made());
        Ok(())
    })
}

pub fn a_large_read_holds_a_bounded_number_of_buffers() -> Outcome {
    Machine::SHIM.run(|| {
        let values = Vec::from_iter(0..(25 << 20) + 3_u32);
        let x = Tensor::from_slice(&values, [values.len()], &Device::open("vulkan:0")?)?;
        Calls::take();
        assert!(x.narrow(0, 1, values.len() - 1)?.to_vec::<u32>()? == values[1..]);
        // The 100 MiB are read in chunks, with two in flight. Each has four staging buffers, the second also has a
        // buffer for its receipt, and the last bytes may need a small one.
        assert!((9..=10).contains(&Calls::take().buffers_made()));
        Ok(())
    })
}

pub fn trim_gives_buffers_back_to_the_driver() -> Outcome {
    Machine::SHIM.run(|| {
        let device = Device::open("vulkan:0")?;
        device.trim();
        Calls::take();
        chain_of_matmuls(&device)?;
        device.trim();
        let calls = Calls::take();
        assert!(calls.buffers_made() > 0);
        assert_eq!(calls.buffers_freed(), calls.buffers_made());
        Ok(())
    })
}

pub fn a_trace_has_the_devices_own_times_and_keeps_the_batches() -> Outcome {
    Machine::SHIM.run(|| {
        let device = Device::open("vulkan:0")?;
        let x = Tensor::ones([64], DType::F32, &device)?.eval()?;
        // This many launches need more timestamp queries than one batch has, and more than one page of query results.
        let ops = || (0..600).try_for_each(|_| x.softmax(0).map(drop));
        device.synchronize()?;
        Calls::take();
        let ((_, inner), outer) = device.trace(|| x.sum(0).and_then(|_| device.trace(ops)))?;
        // A full batch has 128 launches. Each is timed in a compute pass of its own, and each pass ends with an extra
        // dispatch.
        assert_eq!(Calls::take().submissions().into_iter().max(), Some(2 * 128));
        assert_eq!([inner.events.len(), outer.events.len()], [600, 601]);
        assert!(inner.device_clock && inner.events.iter().all(|event| !event.duration.is_zero()));
        assert!(inner.events.is_sorted_by(|earlier, later| earlier.start + earlier.duration <= later.start));
        assert_eq!(inner.events[599].duration, outer.events[600].duration);

        // These launches are still in the batch when the trace ends.
        let (_, short) = device.trace(|| x.softmax(0)?.softmax(0))?;
        assert!(short.events.len() == 2 && short.events.iter().all(|event| !event.duration.is_zero()));

        let portable = Device::builder().portable(true).open("vulkan:0")?;
        let (_, trace) = portable.trace(|| Tensor::ones([64], DType::F32, &portable)?.eval()?.sum(0))?;
        assert!(!trace.device_clock && trace.events.iter().any(|event| event.op == "sum"));
        Ok(())
    })
}
