//! Tests buffer donation on the CPU: a fused chain writes its result over an input that nothing else refers to, and
//! never over any other input.

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::{DType, Device, Result, Tensor};

use crate::kit::assert_values;

const SIDE: usize = 160;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::Cpu, Target::CpuUntuned];
        a_chain_takes_the_memory_of_an_input_that_nothing_else_holds,
        an_input_that_something_else_holds_keeps_its_values,
        an_input_that_is_read_in_another_order_is_not_overwritten,
        racing_threads_apply_an_overwriting_chain_once,
    );
}

/// The input's value at a row-major position. It is small enough to be exact in every dtype.
fn number(at: usize) -> f64 {
    (at % 101) as f64
}

/// A new square tensor of [`number`]s, which is the only owner of its buffer.
fn numbers(dtype: DType, device: &Device) -> Result<Tensor> {
    let bytes = Vec::from_iter((0..SIDE * SIDE).map(|at| number(at) as u8));
    Tensor::from_vec(bytes, [SIDE, SIDE], device)?.cast(dtype)?.eval()
}

fn assert_each(actual: &Tensor, expected: impl Fn(usize) -> f64) -> Outcome {
    assert_values(actual, &Vec::from_iter((0..actual.len()).map(expected)), 0.0)
}

fn a_chain_takes_the_memory_of_an_input_that_nothing_else_holds(target: Target) -> Outcome {
    for dtype in [DType::F32, DType::F16, DType::I64, DType::U8] {
        for is_transposed in [false, true] {
            let device = target.open()?;
            let mut x = numbers(dtype, &device)?.transpose(0, is_transposed.into())?;
            let row = Tensor::ones([SIDE], dtype, &device)?;
            let before = device.stats();
            for _ in 0..3 {
                x = row.add(x)?.add(1)?;
                x = x.eval()?;
            }
            assert_eq!(device.stats().peak_bytes, before.peak_bytes.max(before.bytes_in_use), "{dtype}");
            assert_each(&x.transpose(0, is_transposed.into())?, |at| number(at) + 6.0)?;
        }
    }
    Ok(())
}

fn an_input_that_something_else_holds_keeps_its_values(target: Target) -> Outcome {
    let device = target.open()?;
    let holders: [fn(&Tensor) -> Result<Tensor>; 3] = [|x| Ok(x.clone()), |x| x.narrow(0, 0, 2), |x| x.mul(1)];
    for hold in holders {
        let x = numbers(DType::F32, &device)?;
        let (holder, result) = (hold(&x)?, x.add(1)?);
        drop(x);
        assert_each(&result, |at| number(at) + 1.0)?;
        assert_each(&holder, number)?;
    }
    // A chain that has absorbed a shorter one also refers to the shorter one's inputs.
    let shorter = numbers(DType::F32, &device)?.add(1)?;
    let longer = shorter.mul(2)?;
    assert_each(&shorter, |at| number(at) + 1.0)?;
    assert_each(&longer, |at| 2.0 * number(at) + 2.0)
}

fn an_input_that_is_read_in_another_order_is_not_overwritten(target: Target) -> Outcome {
    let device = target.open()?;
    let fresh = || numbers(DType::F32, &device);
    let across = |at: usize| number(at % SIDE * SIDE + at / SIDE);
    let both_ways = fresh().and_then(|x| x.add(x.transpose(0, 1)?))?;
    assert_each(&both_ways, |at| number(at) + across(at))?;
    let kept = fresh()?;
    let against_rows = fresh()?.transpose(0, 1)?.add(&kept)?;
    assert_each(&against_rows, |at| number(at) + across(at))?;
    let broadcast = fresh()?.narrow(0, 0, 1)?.broadcast_to([SIDE, SIDE])?.add(1)?;
    assert_each(&broadcast, |at| number(at % SIDE) + 1.0)?;
    let flipped = fresh()?.flip([0, 1])?.add(1)?;
    assert_each(&flipped, |at| number(SIDE * SIDE - 1 - at) + 1.0)?;
    let widened = numbers(DType::F16, &device)?.cast(DType::F32)?.add(1)?;
    assert_each(&widened, |at| number(at) + 1.0)
}

fn racing_threads_apply_an_overwriting_chain_once(target: Target) -> Outcome {
    let device = target.open()?;
    for _ in 0..30 {
        let (result, start) = (numbers(DType::F32, &device)?.add(1)?, std::sync::Barrier::new(4));
        std::thread::scope(|scope| {
            for extra in 0..4 {
                let (result, start) = (&result, &start);
                scope.spawn(move || {
                    start.wait();
                    let read = if extra < 2 { result.clone() } else { result.mul(1).expect("a chain") };
                    assert_each(&read, |at| number(at) + 1.0).expect("the values");
                });
            }
        });
    }
    Ok(())
}
