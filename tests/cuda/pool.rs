//! Tests `DevicePool` by serving one small model on eight mock GPUs, some of which fail. It also tests tracing on CUDA.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::{fs, thread};

use test_support::checks::assert_mentions;
use test_support::cuda_machine::{Calls, cuda, equip};
use test_support::machine::Machine;
use test_support::{Outcome, mock_cuda};
use wgtensor::{Api, Device, DevicePool, Replicas, Result, Tensor, io};

const ITEMS: usize = 1000;
const THREADS: usize = 16;

type Model = BTreeMap<String, Tensor>;

/// Loads a two-layer model's weights on the CPU and deletes their file, so that no replica can read it again.
fn load_once() -> Outcome<Model> {
    let (cpu, folder) = (Device::cpu(), tempfile::tempdir()?);
    let path = folder.path().join("model.safetensors");
    let weights = [("up", Tensor::randn([24, 16], 1, &cpu)?), ("down", Tensor::randn([4, 24], 2, &cpu)?)];
    io::save_safetensors(&path, &weights.map(|(name, tensor)| (name.into(), tensor)).into())?;
    let model = io::load_safetensors(&path, &cpu)?;
    fs::remove_file(path)?;
    Ok(model)
}

fn replicate(model: &Model, pool: &DevicePool) -> Result<Replicas<Model>> {
    pool.replicate(|device| model.iter().map(|(name, tensor)| Ok((name.clone(), tensor.to_device(device)?))).collect())
}

fn answer(model: &Model, device: &Device, item: &usize) -> Result<Vec<f32>> {
    let features = Vec::from_iter((0..16).map(|feature| ((item * 16 + feature) as f32).sin()));
    let hidden = Tensor::from_vec(features, [1, 16], device)?.linear(&model["up"], None)?.relu()?;
    hidden.linear(&model["down"], None)?.to_vec()
}

/// Has each thread `map` its own range of the items. Returns the answers, and how often each item was tried.
fn serve_from_many_threads(replicas: &Replicas<Model>) -> (Vec<Vec<f32>>, Vec<usize>) {
    let (items, tries) = (Vec::from_iter(0..ITEMS), Mutex::new(vec![0; ITEMS]));
    let counted = |model: &Model, device: &Device, item: &usize| {
        tries.lock().unwrap()[*item] += 1;
        answer(model, device, item)
    };
    let answers = thread::scope(|scope| {
        let stretches = items.chunks(ITEMS.div_ceil(THREADS));
        let threads = Vec::from_iter(stretches.map(|items| scope.spawn(|| replicas.map(items, counted))));
        assert_eq!(threads.len(), THREADS);
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).map(Result::unwrap).collect()
    });
    (answers, tries.into_inner().unwrap())
}

fn answers_of_one_device(model: &Model) -> Result<Vec<Vec<f32>>> {
    let lease = replicate(model, &DevicePool::new(vec![Device::open("cuda:0")?])?)?.lease()?;
    (0..ITEMS).map(|item| answer(&lease, lease.device(), &item)).collect()
}

pub fn eight_gpus_serve_sixteen_threads_in_order_with_one_gpus_answers() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "8").run(|| {
        let (model, pool) = (load_once()?, DevicePool::all()?);
        let replicas = replicate(&model, &pool)?;
        let (answers, tries) = serve_from_many_threads(&replicas);
        assert_eq!(tries, [1; ITEMS]);
        assert_eq!(pool.devices().len(), 8);
        assert!(pool.devices().iter().all(|device| device.stats().launches > 0));
        assert!(answers == answers_of_one_device(&model)?);

        let leased = |first| {
            (first..ITEMS).step_by(THREADS).all(|item| {
                let lease = replicas.lease().unwrap();
                answer(&lease, lease.device(), &item).unwrap() == answers[item]
            })
        };
        thread::scope(|scope| (0..THREADS).for_each(|first| drop(scope.spawn(move || assert!(leased(first))))));
        Ok(())
    })
}

pub fn a_gpu_that_crashes_midway_is_retired_and_its_item_is_answered_once() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "8").with("MOCK_FAIL", "kernel:3@12=719").run(|| {
        let model = load_once()?;
        let replicas = replicate(&model, &DevicePool::all()?)?;
        let (answers, tries) = serve_from_many_threads(&replicas);
        assert!(answers == answers_of_one_device(&model)?);
        assert_eq!(tries.iter().sum::<usize>(), ITEMS + 1);
        let left = Vec::from_iter(replicas.devices().iter().map(|device| device.info().index.unwrap()));
        assert_eq!(left, [0, 1, 2, 4, 5, 6, 7]);
        Ok(())
    })
}

pub fn a_gpu_that_does_not_open_is_left_out_and_the_others_say_so() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "cc=8.6;cc=3.5;cc=8.6").run(|| {
        let pool = DevicePool::all()?;
        assert_eq!(Vec::from_iter(pool.devices().iter().map(|device| &device.info().selector)), ["cuda:0", "cuda:2"]);
        assert_mentions(pool.devices()[1].reason(), &["GPU 1 is left out", "sm_35"]);
        Ok(())
    })
}

pub fn a_card_under_two_apis_is_in_the_pool_once_and_tensors_cross_between_all_backends() -> Outcome {
    equip(Machine::with_nvidia_cards_on(&[1]), &[mock_cuda::driver()?, mock_cuda::nvrtc(12)?])?.run(|| {
        let pool = DevicePool::all()?;
        assert_eq!(Vec::from_iter(pool.devices().iter().map(|device| device.info().api)), [Api::Cuda]);
        let devices = [Device::cpu(), Device::open("cuda:0")?, Device::open("vulkan:0")?];
        for (from, to) in devices.iter().flat_map(|from| devices.iter().map(move |to| (from, to))) {
            let view = Tensor::from_slice(&[1_u8, 2, 3, 4, 5, 6], [2, 3], from)?.add(1)?.transpose(0, 1)?;
            let moved = view.to_device(to)?;
            assert_eq!((moved.device(), moved.to_vec::<u8>()?), (to, vec![2, 5, 3, 6, 4, 7]));
        }
        Ok(())
    })
}

pub fn a_trace_times_cublas_and_kernels_by_events_with_no_wait_between_ops() -> Outcome {
    let machine = test_support::cuda_machine::with_libraries(&[
        mock_cuda::driver()?,
        mock_cuda::nvrtc(12)?,
        mock_cuda::cublas()?,
    ])?;
    machine.run(|| {
        let device = Device::open("cuda:0")?;
        let x = Tensor::randn([256, 256], 1, &device)?;
        x.matmul(&x)?.sum(..)?.to_scalar::<f32>()?;
        Calls::take();
        let (_, trace) = device.trace(|| x.matmul(&x)?.sum(..))?;
        let calls = Calls::take();
        assert_eq!([calls.count("cublasLtMatmul"), calls.count("cuStreamSynchronize")], [1, 1]);
        let [product, sum] = &trace.events[..] else { panic!("{trace:?}") };
        assert!(trace.device_clock && !product.duration.is_zero() && !sum.duration.is_zero());
        assert!(product.start < sum.start);
        Ok(())
    })
}
