//! Tests `assign` and its copy-on-write rule: it writes in place if nothing else shares the buffer, and into a copy
//! otherwise.

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::ndarray::s;
use wgtensor::{DType, ErrorKind, Tensor};

use crate::kit::*;
use crate::views::{random_slicing, sliced_positions};

pub fn register(suite: &mut Suite) {
    conform(suite, "assign", any_shapes(), |case, shape| assign(case, shape));
    tests_on!(suite, Target::ALL;
        a_cache_is_filled_in_place,
        a_clone_a_view_and_a_pending_chain_keep_their_values,
        a_launch_in_flight_sees_the_old_values_and_forces_no_copy,
        assigning_to_a_broadcast_or_deferred_tensor_materialises_it,
        an_error_leaves_the_tensor_unchanged,
    );
}

fn assign(case: &mut Case, shape: &[usize]) -> Outcome {
    let Input { array: before, tensor: mut x } = case.input(shape, Values::Any)?;
    let slicing = random_slicing(shape, &mut case.rng);
    case.note(|_| slicing.to_vec());
    let places = sliced_positions(shape, &slicing);
    let source_shape = case.rng.broadcastable(&places.shape);
    let source = case.input(&source_shape, Values::Any)?;
    let mut after = before.clone();
    for_each_index(&places.shape, &mut |index| after.values[places.at(index)] = source.at(index));

    let sharer = case.note(|rng| rng.one_in(3)).then(|| x.clone());
    x.assign(slicing, &source.tensor)?;
    case.check(|| Ok(x.clone()), || after.clone())?;
    sharer.map_or(Ok(()), |sharer| case.check(|| Ok(sharer.clone()), || before.clone()))
}

fn a_cache_is_filled_in_place(target: Target) -> Outcome {
    let device = target.open()?;
    let mut cache = Tensor::zeros([2, 20, 3], DType::F16, &device)?;
    for step in 0..20 {
        let entry = Tensor::ones([2, 1, 3], DType::F16, &device)?.mul(step + 1)?;
        cache.assign(s![.., step..=step, ..], &entry)?;
        let so_far = cache.narrow(1, 0, step + 1)?.sum(1)?;
        assert_values(&so_far, &[((step + 1) * (step + 2) / 2) as f64; 6], 0.0)?;
    }
    assert_eq!(device.stats().copies_on_write, 0);
    Ok(())
}

fn a_clone_a_view_and_a_pending_chain_keep_their_values(target: Target) -> Outcome {
    let device = target.open()?;
    let holders: [fn(&Tensor) -> wgtensor::Result<Tensor>; 3] = [|x| Ok(x.clone()), |x| x.reshape([3, 1]), |x| x.abs()];
    let nine = vector(&[9_i32], &device)?;
    for (hold, copies) in holders.into_iter().zip(1..) {
        let mut x = vector(&[1_i32, 2, 3], &device)?;
        let holder = hold(&x)?;
        x.assign(s![..1], &nine)?;
        x.assign(s![2..], &nine)?;
        assert_eq!(device.stats().copies_on_write, copies);
        assert_eq!((x.to_vec::<i32>()?, holder.to_vec::<i32>()?), (vec![9, 2, 9], vec![1, 2, 3]));
    }
    Ok(())
}

fn a_launch_in_flight_sees_the_old_values_and_forces_no_copy(target: Target) -> Outcome {
    let device = target.open()?;
    let mut x = vector(&[1_i32, 2, 3], &device)?;
    let (total, doubled) = (x.sum(0)?, x.mul(2)?.eval()?);
    x.assign(s![..], &vector(&[9_i32], &device)?)?;
    assert_eq!(device.stats().copies_on_write, 0);
    assert_eq!((total.to_scalar::<i32>()?, doubled.to_vec::<i32>()?), (6, vec![2, 4, 6]));
    assert_eq!(x.to_vec::<i32>()?, [9; 3]);
    Ok(())
}

fn assigning_to_a_broadcast_or_deferred_tensor_materialises_it(target: Target) -> Outcome {
    let device = target.open()?;
    let mut x = vector(&[1_u8, 2], &device)?.broadcast_to([3, 2])?;
    x.assign(s![1, ..], &vector(&[8_u8, 9], &device)?)?;
    assert_eq!(x.to_vec::<u8>()?, [1, 2, 8, 9, 1, 2]);

    let mut pending = x.add(1)?;
    pending.assign(s![.., 0], &vector(&[0_u8], &device)?)?;
    assert_eq!(pending.to_vec::<u8>()?, [0, 3, 0, 10, 0, 3]);
    Ok(())
}

fn an_error_leaves_the_tensor_unchanged(target: Target) -> Outcome {
    let device = target.open()?;
    let mut x = vector(&[1.0_f32, 2.0, 3.0], &device)?;
    refuses(x.assign(s![1..], &ones(&[3], &device)?), ErrorKind::Shape, "assign", &["[2]", "[3]"]);
    refuses(x.assign(s![1..7], &ones(&[1], &device)?), ErrorKind::Index, "assign", &["7", "3"]);
    refuses(x.assign(s![..], &vector(&[1_i32], &device)?), ErrorKind::DType, "assign", &["F32", "I32"]);
    refuses(x.assign(s![..], &ones(&[3], &Target::Cpu.open()?)?), ErrorKind::DeviceMismatch, "assign", &[]);
    assert_values(&x, &[1.0, 2.0, 3.0], 0.0)
}
