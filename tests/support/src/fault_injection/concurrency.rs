//! Many threads on one device and its tensors.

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

struct Common {
    device: Device,
    /// Each element is the number of its row.
    weight: Tensor,
    /// A tensor that is still deferred when a thread puts it here, and the value of its elements.
    relay: Mutex<(Tensor, f32)>,
    zero: Tensor,
}

/// It is given the thread's number and one that no other call has. Only the odd threads do what must fail.
type Job = fn(&Common, u32, u32) -> Result<()>;

const JOBS: [Job; 7] = [multiply, relay, write_to_clones, select_rows, allocate, read_async, keep_house];

pub fn share_a_device(scenario: &Scenario) -> Result<()> {
    let device = scenario.open(Device::builder().memory_limit(LIMIT as u64));
    let common = Common {
        weight: Tensor::from_vec((0..SIDE * SIDE).map(|at| (at / SIDE) as f32).collect(), [SIDE; 2], &device)?,
        relay: Mutex::new((Tensor::zeros([SIDE; 2], DType::F32, &device)?, 0.0)),
        zero: Tensor::zeros([1], DType::U32, &device)?,
        device: device.clone(),
    };
    // Compiling must not take up the time.
    JOBS.iter().try_for_each(|job| job(&common, 0, 0))?;
    let end = Instant::now() + Duration::from_secs(if scenario.is_full { 60 } else { 1 });
    let work = |thread: u32| {
        for round in (0..).take_while(|&round| round < 2 * JOBS.len() as u32 || Instant::now() < end) {
            JOBS[(thread + round) as usize % JOBS.len()](&common, thread, round % 500 * THREADS + thread).unwrap();
        }
    };
    thread::scope(|scope| (0..THREADS).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    drop(common);
    assert_eq!(device.stats().bytes_in_use, 0);
    Ok(())
}

#[track_caller]
fn assert_all(tensor: &Tensor, value: f32) -> Result<()> {
    assert!(tensor.to_vec::<f32>()? == vec![value; tensor.len()], "not all {value}: {tensor}");
    Ok(())
}

fn multiply(common: &Common, _: u32, own: u32) -> Result<()> {
    let x = Tensor::from_vec(vec![own as f32; 32 * SIDE], [32, SIDE], &common.device)?;
    assert_all(&x.matmul(&common.weight)?, (own as usize * SIDE * (SIDE - 1) / 2) as f32)
}

fn relay(common: &Common, _: u32, _: u32) -> Result<()> {
    let (tensor, value) = common.relay.lock().unwrap().clone();
    assert_all(&tensor, value)?;
    *common.relay.lock().unwrap() = (tensor.add(1)?, value + 1.0);
    Ok(())
}

fn write_to_clones(common: &Common, _: u32, own: u32) -> Result<()> {
    let (mut weight, mut count) = (common.weight.clone(), common.zero.clone());
    weight.assign(s![1, ..], &Tensor::full([], own, DType::F32, &common.device)?)?;
    COUNT.launch(&common.device).update("count", &mut count).run([1, 1, 1])?;
    assert_eq!(count.to_scalar::<u32>()?, 1);
    assert_all(&weight.narrow(0, 1, 1)?, own as f32)?;
    assert_all(&common.weight.narrow(0, 1, 1)?, 1.0)
}

/// The index is made on the device, so a GPU finds a bad one only among other threads' work.
fn select_rows(common: &Common, thread: u32, own: u32) -> Result<()> {
    let row = |index: u32| common.weight.index_select(0, &common.zero.add(index)?);
    if thread % 2 == 1 {
        let bad = SIDE as u32 + own;
        assert_fails(row(bad).and_then(|row| row.to_vec::<f32>()), Index, &[&format!("the index {bad} ")]);
    }
    assert_all(&row(thread)?, thread as f32)
}

fn allocate(common: &Common, thread: u32, own: u32) -> Result<()> {
    if thread % 2 == 1 {
        let bytes = LIMIT + own as usize;
        assert_fails(Tensor::zeros([bytes], DType::U8, &common.device), OutOfMemory, &[&format!(" {bytes} bytes")]);
    }
    assert_all(&Tensor::full([1 + own as usize], own, DType::F32, &common.device)?, own as f32)
}

fn read_async(common: &Common, _: u32, own: u32) -> Result<()> {
    drop(common.weight.to_vec_async::<f32>());
    assert_eq!(block_on(common.zero.add(own)?.to_vec_async::<u32>())?, [own]);
    Ok(())
}

fn keep_house(common: &Common, thread: u32, own: u32) -> Result<()> {
    match thread % 4 {
        0 => common.device.trace(|| multiply(common, thread, own)).map(drop),
        1 => common.device.synchronize(),
        2 => {
            common.device.trim();
            Ok(())
        }
        _ => relay(common, thread, own),
    }
}
