//! Tests `Replicas::lease`, which lends one device's copy of a model to one holder at a time, from plain threads and
//! from inside the app's rayon pool.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use rayon::prelude::*;
use test_support::Outcome;
use test_support::machine::Machine;
use wgtensor::{DType, Device, DevicePool, Tensor};

use crate::pool::cpus;
use crate::threads::thread_count;

/// A rayon pool that stands for the app's own.
pub fn app_pool(threads: usize) -> Outcome<rayon::ThreadPool> {
    Ok(rayon::ThreadPoolBuilder::new().num_threads(threads).build()?)
}

pub fn a_lease_is_the_copy_on_its_device_and_may_end_on_another_thread() -> Outcome {
    let replicas = cpus(2)?.replicate(|device| Tensor::ones([1], DType::F32, device))?;
    let (first, second) = (replicas.lease()?, replicas.lease()?);
    assert_ne!(first.device(), second.device());
    assert_eq!(Tensor::device(&second), second.device());
    assert!(replicas.try_lease()?.is_none());
    let device = second.device().clone();
    let other = thread::spawn(move || second.to_vec::<f32>());
    assert_eq!(replicas.lease()?.device(), &device);
    assert_eq!(other.join().unwrap()?, [1.0]);
    assert!(replicas.try_lease()?.is_some());
    Ok(())
}

pub fn no_two_threads_hold_one_copy_whether_they_lease_or_map() -> Outcome {
    let replicas = cpus(3)?.replicate(|_| Ok(AtomicBool::new(false)))?;
    let uses = AtomicUsize::new(0);
    let hold = |is_held: &AtomicBool| {
        assert!(!is_held.swap(true, SeqCst));
        thread::yield_now();
        uses.fetch_add(1, SeqCst);
        is_held.store(false, SeqCst);
        Ok(())
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..50).try_for_each(|_| hold(&*replicas.lease()?)).unwrap());
            scope.spawn(|| replicas.map(&[(); 50], |is_held, _, ()| hold(is_held)));
        }
    });
    assert_eq!(uses.into_inner(), 400);
    Ok(())
}

pub fn a_waiting_thread_gets_its_turn_while_another_leases_in_a_loop() -> Outcome {
    let replicas = cpus(1)?.replicate(|_| Ok(()))?;
    let (is_served, started) = (AtomicBool::new(false), Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut lease = replicas.lease().unwrap();
            started.wait();
            while !is_served.load(SeqCst) {
                drop(lease);
                lease = replicas.lease().unwrap();
            }
        });
        started.wait();
        let lease = replicas.lease()?;
        assert!(replicas.try_lease()?.is_none());
        is_served.store(true, SeqCst);
        drop(lease);
        Ok(())
    })
}

pub fn leases_and_ops_on_shared_deferred_tensors_in_par_iter_end_and_start_no_thread() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let pool = DevicePool::new(vec![Device::cpu(), Device::open("vulkan:0")?])?;
        // Large enough that the CPU shares the work among threads.
        let deferred = |device: &Device| Tensor::ones([512, 512], DType::F32, device)?.eval()?.mul(2)?.add(1);
        let (replicas, shared) = (pool.replicate(deferred)?, deferred(&Device::cpu())?);
        // Lavapipe's own threads start with its first work.
        pool.devices().iter().try_for_each(|device| deferred(device)?.sum(..)?.to_scalar::<f32>().map(drop))?;
        let app = app_pool(8)?;
        let threads = thread_count()?;
        let item = |_| {
            let lease = replicas.lease()?;
            let own = lease.sum(..)?.to_scalar::<f32>()?;
            assert_eq!(thread_count().unwrap(), threads);
            Ok(own + shared.matmul(&shared)?.max(..)?.to_scalar::<f32>()?)
        };
        let totals = app.install(|| (0..64).into_par_iter().map(item).collect::<wgtensor::Result<Vec<f32>>>())?;
        assert_eq!(totals, [3.0 * 512.0 * 512.0 + 9.0 * 512.0; 64]);
        Ok(())
    })
}

pub fn a_rayon_thread_that_hands_leases_to_jobs_waits_for_each() -> Outcome {
    let replicas = cpus(1)?.replicate(|_| Ok(AtomicBool::new(false)))?;
    app_pool(3)?.scope(|scope| {
        for _ in 0..100 {
            let lease = replicas.lease()?;
            assert!(!lease.swap(true, SeqCst));
            scope.spawn(move |_| lease.store(false, SeqCst));
        }
        Ok(())
    })
}
