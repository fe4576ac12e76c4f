//! Leaks: memory, threads and file descriptors must not grow as a program opens devices, runs long loops or compiles shaders.

use std::cell::RefCell;
use std::pin::pin;
use std::task::{Context, Waker};
use std::thread;

use wgtensor::ndarray::s;
use wgtensor::{DType, Device, Result, Tensor};

use super::model::{Model, assert_close};
use super::process::{self, eventually};
use super::{Scenario, heap};

/// The growth in resident memory that is allowed for the caches of the driver and the system's allocator.
const RESIDENT_SLACK: usize = 32 << 20;
/// The stack size of a main thread on Windows, which the long loops must not overflow.
const STACK_BYTES: usize = 1 << 20;

pub fn open_and_drop_devices(scenario: &Scenario) -> Result<()> {
    open_and_drop(scenario, 1, 4 << 10);
    // Rayon's queues free an ended thread's memory only later, from other threads, so a pool gets more slack.
    open_and_drop(scenario, 2, 128 << 10);
    Ok(())
}

fn open_and_drop(scenario: &Scenario, pool_threads: usize, heap_slack: usize) {
    let (answer, open) = (Model::answer(), || scenario.open(Device::builder().threads(pool_threads)));
    let holdings_after = |rounds: usize| {
        for _ in 0..rounds {
            thread::scope(|scope| scope.spawn(|| use_a_device(open(), &answer).unwrap()).join().unwrap());
        }
        eventually("the devices' threads end", || process::computing_threads() == 0);
        (heap::bytes(), process::resident_bytes(), process::descriptors(), process::other_threads())
    };
    let (mut heap_bytes, resident_bytes, descriptors, threads) = holdings_after(5);
    let rounds = if scenario.is_full { 500 } else { 15 };
    let mut later = holdings_after(rounds);
    // A few small tables grow once, at a time that the scheduler picks. A leak would also show in a second run.
    if later.0 > heap_bytes + heap_slack {
        (heap_bytes, later) = (later.0, holdings_after(rounds));
    }
    assert!(later.0 <= heap_bytes + heap_slack, "the heap grew from {heap_bytes} to {} bytes", later.0);
    assert!(later.1 <= resident_bytes + RESIDENT_SLACK, "it grew from {resident_bytes} to {} bytes", later.1);
    assert_eq!(later.2, descriptors);
    eventually("all threads end", || process::other_threads() <= threads && process::waiting_threads() <= 1);
}

/// The device is dropped when the thread ends, with work in flight and work that was never submitted.
fn use_a_device(device: Device, answer: &[f32]) -> Result<()> {
    thread_local!(static LAST_HANDLE: RefCell<Option<Tensor>> = const { RefCell::new(None) });
    // Initialise it first, so that it is destroyed after the thread-locals of the library and the driver.
    LAST_HANDLE.set(None);
    let mut model = Model::load(&device)?;
    assert_close(&device.trace(|| model.run())?.0, answer);
    let large = Tensor::from_vec(vec![1_u32; 1 << 20], [1 << 20], &device)?;
    drop(pin!(large.to_vec_async::<u32>()).poll(&mut Context::from_waker(Waker::noop())));
    LAST_HANDLE.set(Some(large.narrow(0, 0, 8)?.add(1)?.eval()?));
    Ok(())
}

pub fn run_long_loops(scenario: &Scenario) -> Result<()> {
    let ops = if scenario.is_full || scenario.is_on_the_cpu() { 1_000_000 } else { 10_000 };
    let device = &scenario.open(Device::builder());
    let run = || {
        chain(device, ops)?;
        mix(device, ops, false)?;
        mix(device, ops, true)
    };
    thread::scope(|scope| {
        thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run).unwrap().join().unwrap()
    })
}

/// Calls `round` with each number from 1 to `rounds`. The later rounds must need no more memory than the first third did.
fn assert_flat(device: &Device, rounds: u32, mut round: impl FnMut(u32) -> Result<()>) -> Result<()> {
    let mut peaks_over = |numbers: std::ops::RangeInclusive<u32>| -> Result<[usize; 3]> {
        heap::take_peak();
        numbers.into_iter().try_for_each(&mut round)?;
        Ok([device.stats().peak_bytes as usize, heap::take_peak(), process::resident_bytes()])
    };
    let (early, late) = (peaks_over(1..=rounds / 3)?, peaks_over(rounds / 3 + 1..=rounds)?);
    // The heap gets slack, since the amount of work in flight depends on how far the device lags behind the host.
    let slack = [0, 512 << 10, RESIDENT_SLACK];
    assert!((0..3).all(|k| late[k] <= early[k] + slack[k]), "on the device, heap and resident: {early:?}, {late:?}");
    Ok(())
}

/// A loop of nothing but deferred ops, whose pending chain must not grow without bound.
fn chain(device: &Device, ops: u32) -> Result<()> {
    let mut x = Tensor::zeros([4], DType::U32, device)?;
    assert_flat(device, ops, |_| x.add(1).map(|next| x = next))?;
    assert_eq!(x.to_vec::<u32>()?, [ops; 4]);
    Ok(())
}

/// Ten ops a round, each on the results of the last: uploads, views, deferred ops, index checks and writes in place.
fn mix(device: &Device, ops: u32, reads: bool) -> Result<()> {
    let identity = Tensor::from_slice(&[1.0_f32, 0.0, 0.0, 1.0], [2, 2], device)?;
    let (mut x, mut total) = (Tensor::zeros([2, 2], DType::F32, device)?, Tensor::zeros([1, 2], DType::F32, device)?);
    let mut order = Tensor::from_slice(&[0_u32, 1], [2], device)?;
    let rounds = ops / 10;
    assert_flat(device, rounds, |round| {
        let step = Tensor::from_slice(&[2.0_f32], [], device)?;
        order = order.add(1)?.rem(2)?;
        x = x.add(&step)?.sub(1)?.transpose(0, 1)?.matmul(&identity)?.index_select(0, &order)?;
        total.assign(s![0, ..], &x.sum(0)?)?;
        if reads {
            assert_eq!(total.to_vec::<f32>()?, [2.0 * round as f32; 2]);
        }
        Ok(())
    })?;
    assert_eq!(total.to_vec::<f32>()?, [2.0 * rounds as f32; 2]);
    Ok(())
}

/// Each chain needs a shader of its own. Only the interpreter compiles fast enough to fill the caches in a short run.
/// The mock CUDA driver calls g++, and is too slow even for a full run.
pub fn compile_many_chains(scenario: &Scenario) -> Result<()> {
    /// A few more shaders than a cache holds.
    const CACHE_FULL: u32 = 1100;
    let device = scenario.open(Device::builder());
    let x = Tensor::from_slice(&[3, -4], [2], &device)?;
    let heap_after = |mut numbers: std::ops::Range<u32>| {
        numbers.try_for_each(|number| run_chain(&x, number)).map(|()| heap::bytes())
    };
    heap_after(0..2)?;
    device.trim();
    let empty = heap::bytes();
    let fills = scenario.is_on_the_cpu() || scenario.is_full && !scenario.selector.starts_with("cuda");
    let full = heap_after(0..if fills { CACHE_FULL } else { 8 })?;
    let slack = (full - empty) / 10;
    if fills {
        let later = heap_after(CACHE_FULL..CACHE_FULL + 400)?;
        assert!(later <= full + slack, "the heap grew from {full} to {later} bytes");
    }
    device.trim();
    assert!(heap::bytes() <= empty + slack, "of {} bytes, trim left {}", full - empty, heap::bytes() - empty);

    // A shader is compiled again when it is next needed, and `trim_memory` then keeps it.
    let before = device.stats().compilations;
    for _ in 0..2 {
        run_chain(&x, 0)?;
        device.trim_memory();
    }
    assert_eq!(device.stats().compilations - before, 1);
    Ok(())
}

/// The bits of `number` choose the ops.
fn run_chain(x: &Tensor, number: u32) -> Result<()> {
    let (mut y, mut expected) = (x.clone(), [3, -4]);
    for bit in 0..11 {
        (y, expected) = match number >> bit & 1 {
            0 => (y.add(5)?, expected.map(|value| value + 5)),
            _ => (y.mul(2)?, expected.map(|value| value * 2)),
        };
    }
    assert_eq!(y.to_vec::<i32>()?, expected);
    Ok(())
}
