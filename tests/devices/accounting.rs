//! Tests what a device counts and limits (its statistics, memory pool, traces and timings), and copies between devices.

use test_support::checks::{assert_computes, assert_fails, assert_mentions};
use test_support::{Outcome, Target};
use wgtensor::{DType, Device, ErrorKind, Tensor};

const MIB: u64 = 1 << 20;

fn mebibytes(count: usize, device: &Device) -> wgtensor::Result<Tensor> {
    Tensor::ones([count << 18], DType::F32, device)?.eval()
}

pub fn a_new_device_has_counted_nothing(target: Target) -> Outcome {
    let stats = target.open()?.stats();
    let work = [stats.launches, stats.fallbacks, stats.compilations, stats.copies_on_write];
    let memory = [stats.bytes_in_use, stats.bytes_reserved, stats.peak_bytes];
    assert_eq!((work, memory), ([0; 4], [0; 3]));
    assert_eq!((stats.bytes_uploaded, stats.bytes_downloaded), (0, 0));
    Ok(())
}

pub fn stats_count_launches_compilations_and_transfers(target: Target) -> Outcome {
    let device = target.open()?;
    for round in 1..=3 {
        let x = Tensor::from_vec(vec![4.0_f32; 1000], [1000], &device)?;
        assert_eq!(x.sqrt()?.add(round)?.to_vec::<f32>()?, [2.0 + round as f32; 1000]);
        let stats = device.stats();
        // The CPU runs this chain on a tuned path, which compiles no shader.
        assert_eq!((stats.launches, stats.compilations), (round, u64::from(target != Target::Cpu)));
        assert_eq!((stats.bytes_uploaded, stats.bytes_downloaded), (4000 * round, 4000 * round));
    }
    Ok(())
}

pub fn dropped_memory_is_pooled_until_trim(target: Target) -> Outcome {
    let device = target.open()?;
    let memory = || {
        let stats = device.stats();
        [stats.bytes_in_use, stats.bytes_reserved, stats.peak_bytes].map(|bytes| bytes / MIB)
    };
    let (kept, dropped) = (mebibytes(1, &device)?, mebibytes(4, &device)?);
    assert_eq!(memory(), [5, 5, 5]);
    drop(dropped);
    assert_eq!(memory(), [1, 5, 5]);
    drop(mebibytes(4, &device)?);
    assert_eq!(memory(), [1, 5, 5]);
    device.trim();
    assert_eq!(memory(), [1, 1, 5]);
    assert_eq!(kept.sum(..)?.to_scalar::<f32>()?, 262_144.0);
    Ok(())
}

pub fn growing_shapes_stay_within_the_memory_limit(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.memory_limit(48 * MIB))?;
    for count in 1..=32 {
        let total = mebibytes(count, &device)?.sum(..)?.to_scalar::<f32>()?;
        assert_eq!(total, (count * 262_144) as f32);
        assert!(device.stats().bytes_reserved <= 48 * MIB);
    }
    Ok(())
}

pub fn past_the_memory_limit_is_an_error_that_harms_nothing(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.memory_limit(6 * MIB))?;
    let first = mebibytes(4, &device)?;
    assert_fails(mebibytes(4, &device), ErrorKind::OutOfMemory, &["memory_limit"]);
    assert_computes(&device);
    drop(first);
    assert_eq!(mebibytes(4, &device)?.max(..)?.to_scalar::<f32>()?, 1.0);
    Ok(())
}

pub fn a_trace_includes_the_launches_of_other_threads(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Tensor::ones([8, 8], DType::F32, &device)?.eval()?;
    let (total, trace) = device.trace(|| {
        let product = std::thread::scope(|scope| scope.spawn(|| x.matmul(&x)).join().unwrap())?;
        product.sum(..)?.to_scalar::<f32>()
    })?;
    assert_eq!(total, 512.0);
    let ops: Vec<&str> = trace.events.iter().map(|event| event.op.as_str()).collect();
    assert_eq!(ops, ["matmul", "sum"]);
    assert!(trace.events.iter().all(|event| event.api == device.info().api && event.fallback.is_none()));
    assert!(trace.events.is_sorted_by_key(|event| event.start));
    assert!(trace.events.iter().all(|event| !event.duration.is_zero()));
    assert_mentions(&trace.to_string(), &ops);
    assert!(device.trace(|| Ok(()))?.1.events.is_empty());
    Ok(())
}

pub fn bench_warms_up_and_evaluates_what_is_deferred(target: Target) -> Outcome {
    let device = target.open()?;
    let x = Tensor::ones([64], DType::F32, &device)?.eval()?;
    let (before, mut calls) = (device.stats().launches, 0);
    let timing = device.bench(|| {
        calls += 1;
        x.add(1)
    })?;
    assert_eq!(device.stats().launches - before, calls);
    assert!((1..calls as usize).contains(&timing.samples.len()));
    assert_eq!(timing.samples.iter().min(), Some(&timing.min));
    assert!(timing.min <= timing.median);
    assert_eq!(timing.fallbacks, 0);
    assert_fails(device.bench(|| x.reshape([3])), ErrorKind::Shape, &["reshape"]);
    Ok(())
}

pub fn to_device_carries_a_deferred_view_there_and_back(target: Target) -> Outcome {
    let (device, cpu) = (target.open()?, Device::cpu());
    let x = Tensor::from_slice(&[1_i32, 2, 3, 4, 5, 6], [2, 3], &cpu)?;
    let there = x.mul(10)?.transpose(0, 1)?.narrow(0, 1, 2)?.to_device(&device)?;
    assert_eq!((there.device(), there.shape()), (&device, &[2, 2][..]));
    let back = there.add(1)?.flip(0)?.to_device(&cpu)?;
    assert_eq!((back.device(), back.to_vec::<i32>()?), (&cpu, vec![31, 61, 21, 51]));
    assert_eq!(x.narrow(1, 0, 0)?.to_device(&device)?.shape(), [2, 0]);

    let moved = device.stats().bytes_uploaded;
    assert_eq!(there.to_device(&device)?.to_vec::<i32>()?, [20, 50, 30, 60]);
    assert_eq!(device.stats().bytes_uploaded, moved);
    Ok(())
}
