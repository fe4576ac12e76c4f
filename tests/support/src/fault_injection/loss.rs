//! Device loss: the driver fails each submission or wait in turn. Every later call must fail, and the device must reopen.

use wgtensor::ErrorKind::DeviceLost;
use wgtensor::ndarray::s;
use wgtensor::{DType, Device, Result, Tensor};

use super::fault::{Fault, ONCE};
use super::model::{COUNT, Model, assert_close};
use super::process::{eventually, waiting_threads};
use super::{Scenario, assert_fails, block_on};

const LEN: u32 = 64;
/// The number of launches in [`work`].
const LAUNCHES: i64 = 9;

/// The driver fails one call and then reports success again, so any data that is read afterwards may be stale.
pub fn lose_the_device_at_each_call(scenario: &Scenario, fault: &Fault) -> Result<()> {
    let (answer, mut device) = (scenario.is_full.then(Model::answer), Device::open(&scenario.selector)?);
    for pass in 0.. {
        let x = Tensor::from_vec((0..LEN).collect(), [LEN as usize], &device)?;
        let (deferred, early_read) = (x.add(&x)?, x.to_vec_async::<u32>());
        let (outcome, was_injected) = fault.during(pass, ONCE, || {
            work(&x)?;
            if let Some(answer) = &answer {
                assert_close(&Model::load(&device)?.run()?, answer);
            }
            device.synchronize()
        });
        if !was_injected {
            assert!(pass >= LAUNCHES, "only {pass} calls");
            return outcome;
        }
        match outcome {
            // The call that failed was made by the thread that waits for futures, after the work had ended.
            Ok(()) => eventually("the loss is seen", || device.synchronize().is_err()),
            lost => assert_fails(lost, DeviceLost, &["lost", "open it again"]),
        }
        assert_all_lost(&x, &deferred);
        assert_fails(block_on(early_read), DeviceLost, &[]);

        let again = Device::open(&scenario.selector)?;
        assert!(again != device && again.info().api == device.info().api, "{again}: {}", again.reason());
        assert_all_lost(&x, &deferred);
        device = again;
        drop((x, deferred));
        // With `auto`, each GPU that was lost keeps its own waiting thread.
        eventually("the lost device's thread ends", || scenario.selector == "auto" || waiting_threads() <= 1);
    }
    Ok(())
}

/// Uses each way to submit work and to wait for it. Each read expects different values, so that stale data shows.
fn work(x: &Tensor) -> Result<()> {
    let times = |factor: u32| Vec::from_iter((0..LEN).map(|at| factor * at));
    let mut y = x.add(x)?;
    assert_eq!(block_on(y.to_vec_async::<u32>())?, times(2));
    // The tests set a small work budget, so each op is a submission, and the later ones wait for the earlier ones.
    for _ in 0..5 {
        y = y.add(x)?.eval()?;
    }
    assert_eq!(y.to_vec::<u32>()?, times(7));
    let (made_there, _) = x.device().trace(|| x.add(&Tensor::from_vec(times(0), x.shape(), x.device())?)?.eval())?;
    assert_eq!(y.add(x)?.index_select(0, &made_there)?.to_vec::<u32>()?, times(8));
    x.device().trim();
    Ok(())
}

fn assert_all_lost(x: &Tensor, deferred: &Tensor) {
    let (device, mut target) = (x.device(), x.clone());
    device.trim();
    let outcomes = [
        x.to_vec::<u32>().map(drop),
        block_on(x.to_vec_async::<u32>()).map(drop),
        x.narrow(0, 0, 0).and_then(|empty| empty.to_vec::<u32>()).map(drop),
        deferred.to_vec::<u32>().map(drop),
        x.eval().map(drop),
        x.add(1).map(drop),
        x.sum(..).map(drop),
        x.to_device(device).map(drop),
        x.to_device(&Device::cpu()).map(drop),
        target.assign(s![..], x),
        COUNT.launch(device).update("count", &mut target).run([1, 1, 1]).map(drop),
        Tensor::from_slice(&[1_u32], [1], device).map(drop),
        Tensor::zeros([0], DType::F32, device).map(drop),
        device.trace(|| Ok(())).map(drop),
        device.bench(|| Ok(x.clone())).map(drop),
        device.synchronize(),
    ];
    outcomes.into_iter().for_each(|outcome| assert_fails(outcome, DeviceLost, &[]));
    assert!(x.to_string().contains("cannot be read"));
}
