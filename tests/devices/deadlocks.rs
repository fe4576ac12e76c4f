//! A slow holder of a lease is waited for, and a wait that could never end is an error.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use test_support::checks::assert_fails;
use test_support::{Outcome, is_full_run};
use wgtensor::ErrorKind::Deadlock;
use wgtensor::Replicas;

use crate::leases::app_pool;
use crate::pool::cpus;

/// Longer than the ten seconds after which a wait may be taken for a deadlock.
const LONG: Duration = Duration::from_secs(13);

fn copies(count: usize) -> Outcome<Replicas<AtomicUsize>> {
    Ok(cpus(count)?.replicate(|_| Ok(AtomicUsize::new(0)))?)
}

/// The scenarios only sleep, so they run side by side. Those that outlast the library's patience are for the full run.
pub fn no_wait_shares_a_copy_and_only_one_that_cannot_end_fails() -> Outcome {
    let quick: [fn() -> Outcome; 2] = [
        || slow_rayon_jobs_each_read_their_own(Duration::from_secs(3)),
        work_that_asks_for_a_second_copy_fails_at_once,
    ];
    let slow: [fn() -> Outcome; 9] = [
        || slow_rayon_jobs_each_read_their_own(LONG),
        a_thread_that_holds_every_lease_cannot_lease,
        a_thread_that_holds_every_lease_cannot_map,
        a_thread_that_lent_its_lease_to_a_finished_thread_cannot_lease,
        a_rayon_job_that_runs_on_the_holders_thread_cannot_lease,
        a_rayon_job_that_the_holder_waits_for_cannot_lease,
        a_rayon_job_that_the_holder_waits_for_cannot_map,
        a_lease_that_was_handed_to_a_slow_thread_is_waited_for,
        an_untouched_lease_is_waited_for_once_leases_are_known_to_move,
    ];
    let scenarios = quick.into_iter().chain(slow.into_iter().filter(|_| is_full_run()));
    let threads: Vec<_> = scenarios.map(thread::spawn).collect();
    threads.into_iter().try_for_each(|thread| thread.join().unwrap())
}

/// The first job to get the copy stores its number and sleeps, while one job waits in `lease` and one in `map`.
fn slow_rayon_jobs_each_read_their_own(pause: Duration) -> Outcome {
    let (replicas, is_held) = (copies(1)?, Barrier::new(3));
    let keep = |state: &AtomicUsize, number: usize| {
        state.store(number, SeqCst);
        if number == 0 {
            is_held.wait();
            thread::sleep(pause);
        }
        Ok(state.load(SeqCst))
    };
    let found = app_pool(3)?.broadcast(|job| {
        if job.index() > 0 {
            is_held.wait();
        }
        match job.index() {
            2 => replicas.map(&[2], |state, _, &number| keep(state, number)).remove(0),
            number => keep(&*replicas.lease()?, number),
        }
    });
    assert_eq!(found.into_iter().collect::<wgtensor::Result<Vec<_>>>()?, [0, 1, 2]);
    Ok(())
}

fn work_that_asks_for_a_second_copy_fails_at_once() -> Outcome {
    let one = copies(1)?;
    assert_fails(one.map(&[()], |_, _, ()| one.lease().map(drop)).remove(0), Deadlock, &["lease", "itself waiting"]);
    let nested = one.map(&[()], |_, _, ()| Ok(one.map(&[(); 3], |_, _, ()| Ok(())))).remove(0)?;
    assert_eq!(Vec::from_iter(nested.into_iter().map(|result| result.unwrap_err().kind())), [Deadlock; 3]);

    // Each of two items waits for the other's copy. One fails, which lets the other go on.
    let (two, both_here) = (copies(2)?, Barrier::new(2));
    let results = two.map(&[(); 2], |_, _, ()| {
        both_here.wait();
        two.lease().map(drop)
    });
    assert_eq!(Vec::from_iter(results.into_iter().filter_map(|result| Some(result.err()?.kind()))), [Deadlock]);
    assert!([one.try_lease()?, two.try_lease()?, two.try_lease()?].iter().all(Option::is_some));
    Ok(())
}

fn a_thread_that_holds_every_lease_cannot_lease() -> Outcome {
    let replicas = copies(2)?;
    let held = [replicas.lease()?, replicas.lease()?];
    assert_fails(replicas.lease(), Deadlock, &["drop a lease"]);
    drop(held);
    Ok(replicas.lease().map(drop)?)
}

fn a_thread_that_holds_every_lease_cannot_map() -> Outcome {
    let replicas = copies(2)?;
    let _held = [replicas.lease()?, replicas.lease()?];
    replicas.map(&[(); 500], |_, _, ()| Ok(())).into_iter().for_each(|result| assert_fails(result, Deadlock, &["map"]));
    Ok(())
}

fn a_thread_that_lent_its_lease_to_a_finished_thread_cannot_lease() -> Outcome {
    let replicas = copies(1)?;
    let held = replicas.lease()?;
    thread::scope(|scope| drop(scope.spawn(|| held.store(1, SeqCst))));
    assert_fails(replicas.lease(), Deadlock, &["drop a lease"]);
    Ok(())
}

/// The pool has one thread, so rayon runs the spawned job on top of the job that holds the lease.
fn a_rayon_job_that_runs_on_the_holders_thread_cannot_lease() -> Outcome {
    let replicas = copies(1)?;
    app_pool(1)?.install(|| {
        let _held = replicas.lease()?;
        rayon::scope(|scope| scope.spawn(|_| assert_fails(replicas.lease(), Deadlock, &["parallel work"])));
        Ok(())
    })
}

fn a_rayon_job_that_the_holder_waits_for_cannot_lease() -> Outcome {
    let replicas = copies(1)?;
    let _held = replicas.lease()?;
    assert_fails(app_pool(3)?.install(|| replicas.lease()), Deadlock, &["rayon"]);
    Ok(())
}

fn a_rayon_job_that_the_holder_waits_for_cannot_map() -> Outcome {
    let replicas = copies(2)?;
    let _held = [replicas.lease()?, replicas.lease()?];
    let results = app_pool(1)?.install(|| replicas.map(&[(); 500], |_, _, ()| Ok(())));
    results.into_iter().for_each(|result| assert_fails(result, Deadlock, &["rayon"]));
    Ok(())
}

fn a_lease_that_was_handed_to_a_slow_thread_is_waited_for() -> Outcome {
    let replicas = copies(1)?;
    let lease = replicas.lease()?;
    thread::spawn(move || {
        lease.store(1, SeqCst);
        thread::sleep(LONG);
        lease.store(2, SeqCst);
    });
    assert_eq!(replicas.lease()?.load(SeqCst), 2);
    Ok(())
}

/// A dispatcher hands each lease to a thread. The second thread does other work for a long time before it uses its lease.
fn an_untouched_lease_is_waited_for_once_leases_are_known_to_move() -> Outcome {
    let replicas = copies(1)?;
    for pause in [Duration::ZERO, LONG] {
        let lease = replicas.lease()?;
        thread::spawn(move || {
            thread::sleep(pause);
            lease.fetch_add(1, SeqCst);
        });
    }
    assert_eq!(replicas.lease()?.load(SeqCst), 2);
    Ok(())
}
