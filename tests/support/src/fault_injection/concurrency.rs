//! Many threads share one device and its tensors. Each must get the right results, and see only the errors that it caused.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use wgtensor::ErrorKind::{Index, OutOfMemory};
use wgtensor::ndarray::s;
use wgtensor::{DType, Device, Result, Tensor};

use super::model::COUNT;
use super::{Scenario, assert_fails, block_on};

const THREADS: u32 = 16;
const SIDE: usize = 64;
const LIMIT: usize = 64 << 20;

struct Shared {
    device: Device,
    /// A matrix in which each element is the index of its row.
    weight: Tensor,
    /// A tensor that is still deferred when a thread puts it here, and the value of its elements.
    relay: Mutex<(Tensor, f32)>,
    zero: Tensor,
}

/// A task gets the thread's index, and a number that no other thread uses, from which it makes its values. Only the odd
/// threads make the calls that must fail.
type Task = fn(&Shared, u32, u32) -> Result<()>;

const TASKS: [Task; 7] = [multiply, relay, write_to_clones, select_rows, allocate, read_async, trace_wait_or_trim];

pub fn share_a_device(scenario: &Scenario) -> Result<()> {
    let device = scenario.open(Device::builder().memory_limit(LIMIT as u64));
    let shared = Shared {
        weight: Tensor::from_vec((0..SIDE * SIDE).map(|at| (at / SIDE) as f32).collect(), [SIDE; 2], &device)?,
        relay: Mutex::new((Tensor::zeros([SIDE; 2], DType::F32, &device)?, 0.0)),
        zero: Tensor::zeros([1], DType::U32, &device)?,
        device: device.clone(),
    };
    // Run each task once first, so that compiling shaders does not use up the time of the concurrent run.
    TASKS.iter().try_for_each(|task| task(&shared, 0, 0))?;
    let end = Instant::now() + Duration::from_secs(if scenario.is_full { 60 } else { 1 });
    let work = |thread: u32| {
        for round in (0..).take_while(|&round| round < 2 * TASKS.len() as u32 || Instant::now() < end) {
            TASKS[(thread + round) as usize % TASKS.len()](&shared, thread, round % 500 * THREADS + thread).unwrap();
        }
    };
    thread::scope(|scope| (0..THREADS).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    drop(shared);
    assert_eq!(device.stats().bytes_in_use, 0);
    Ok(())
}

#[track_caller]
fn assert_all(tensor: &Tensor, value: f32) -> Result<()> {
    assert!(tensor.to_vec::<f32>()? == vec![value; tensor.len()], "not all {value}: {tensor}");
    Ok(())
}

fn multiply(shared: &Shared, _: u32, own: u32) -> Result<()> {
    let x = Tensor::from_vec(vec![own as f32; 32 * SIDE], [32, SIDE], &shared.device)?;
    assert_all(&x.matmul(&shared.weight)?, (own as usize * SIDE * (SIDE - 1) / 2) as f32)
}

fn relay(shared: &Shared, _: u32, _: u32) -> Result<()> {
    let (tensor, value) = shared.relay.lock().unwrap().clone();
    assert_all(&tensor, value)?;
    *shared.relay.lock().unwrap() = (tensor.add(1)?, value + 1.0);
    Ok(())
}

fn write_to_clones(shared: &Shared, _: u32, own: u32) -> Result<()> {
    let (mut weight, mut count) = (shared.weight.clone(), shared.zero.clone());
    weight.assign(s![1, ..], &Tensor::full([], own, DType::F32, &shared.device)?)?;
    COUNT.launch(&shared.device).update("count", &mut count).run([1, 1, 1])?;
    assert_eq!(count.to_scalar::<u32>()?, 1);
    assert_all(&weight.narrow(0, 1, 1)?, own as f32)?;
    assert_all(&shared.weight.narrow(0, 1, 1)?, 1.0)
}

/// The index is computed on the device, so a GPU detects a bad one late, in a batch that also has other threads' work.
fn select_rows(shared: &Shared, thread: u32, own: u32) -> Result<()> {
    let row = |index: u32| shared.weight.index_select(0, &shared.zero.add(index)?);
    if thread % 2 == 1 {
        let bad = SIDE as u32 + own;
        assert_fails(row(bad).and_then(|row| row.to_vec::<f32>()), Index, &[&format!("the index {bad} ")]);
    }
    assert_all(&row(thread)?, thread as f32)
}

fn allocate(shared: &Shared, thread: u32, own: u32) -> Result<()> {
    if thread % 2 == 1 {
        let bytes = LIMIT + own as usize;
        assert_fails(Tensor::zeros([bytes], DType::U8, &shared.device), OutOfMemory, &[&format!(" {bytes} bytes")]);
    }
    assert_all(&Tensor::full([1 + own as usize], own, DType::F32, &shared.device)?, own as f32)
}

fn read_async(shared: &Shared, _: u32, own: u32) -> Result<()> {
    drop(shared.weight.to_vec_async::<f32>());
    assert_eq!(block_on(shared.zero.add(own)?.to_vec_async::<u32>())?, [own]);
    Ok(())
}

fn trace_wait_or_trim(shared: &Shared, thread: u32, own: u32) -> Result<()> {
    match thread % 4 {
        0 => shared.device.trace(|| multiply(shared, thread, own)).map(drop),
        1 => shared.device.synchronize(),
        2 => {
            shared.device.trim();
            Ok(())
        }
        _ => relay(shared, thread, own),
    }
}
