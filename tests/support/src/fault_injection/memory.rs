//! Running out of memory: on the device, on the host and against the limit.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;

use wgtensor::ErrorKind::{OutOfMemory, Unsupported};
use wgtensor::ndarray::{Array2, aview0};
use wgtensor::{Attention, Conv, DType, Device, Error, Kernel, PadMode, Resize, Result, Tensor, io};

use super::fault::{FROM_THEN_ON, Fault, ONCE};
use super::model::{Model, assert_close};
use super::{Scenario, assert_fails, block_on, heap};

/// The size of the idle buffer. It is more than any scenario leaves in the pool, and in a size class that none of them uses.
const IDLE_BYTES: usize = 24 << 20;

/// Leaves a buffer in the pool, for a failed allocation to release.
fn leave_idle_memory(device: &Device) {
    let (byte, whole) = (Tensor::from_slice(&[1_u8], [1], device).unwrap(), [IDLE_BYTES]);
    drop(byte.broadcast_to(whole).and_then(|view| view.contiguous()?.eval()).unwrap());
    assert!(has_idle_memory(device));
}

fn has_idle_memory(device: &Device) -> bool {
    let stats = device.stats();
    stats.bytes_reserved - stats.bytes_in_use >= IDLE_BYTES as u64
}

#[track_caller]
fn assert_out_of_memory(fault: Error) {
    // The driver does not say what a launch or an event needs.
    let has_no_size = ["a launch", "an event"].iter().any(|what| fault.to_string().contains(what));
    assert_eq!(fault.to_string().matches(" bytes").count(), if has_no_size { 1 } else { 2 }, "{fault}");
    assert_fails::<()>(Err(fault), OutOfMemory, &["bytes in use on"]);
}

/// The library must recover from a single failed allocation. Repeated failures must give an error, and damage no tensor.
pub fn fail_each_allocation_of_a_model(scenario: &Scenario, fault: &Fault) -> Result<()> {
    let answer = Model::answer();
    for (portable, fail) in [(false, ONCE), (false, FROM_THEN_ON), (true, FROM_THEN_ON)] {
        let (device, mut refusals) = (scenario.open(Device::builder().portable(portable)), 0);
        for pass in 0.. {
            let mut model = Model::load(&device)?;
            device.trim_memory();
            let work = || Model::load(&device).and_then(|_second| device.trace(|| model.run()));
            let (outcome, was_injected) = fault.during(pass, fail, work);
            match outcome {
                Ok((found, _)) => assert_close(&found, &answer),
                Err(refusal) => {
                    assert!(was_injected && fail != ONCE, "call {pass}: {refusal}");
                    assert_out_of_memory(refusal);
                    refusals += 1;
                }
            }
            model.assert_intact();
            assert_close(&model.run()?, &answer);
            drop(model);
            assert_eq!(device.stats().bytes_in_use, 0);
            if !was_injected {
                break;
            }
        }
        assert!(fail == ONCE || refusals >= 10, "only {refusals} refusals");
    }
    release_the_pool_for_each_kind_of_memory(&scenario.open(Device::builder()), fault)
}

/// A failed allocation must release the pool's idle memory. In the three cases, the first allocation is that of a tensor,
/// of an upload's staging buffer, and of a read's staging buffer.
fn release_the_pool_for_each_kind_of_memory(device: &Device, fault: &Fault) -> Result<()> {
    let data = vec![1.0_f32; 1 << 20];
    let upload = || Tensor::from_slice(&data, [1 << 20], device);
    let kept = upload()?;
    let works: [(&dyn Fn() -> Result<()>, bool); 3] = [
        (&|| upload()?.neg()?.eval().map(drop), false),
        (&|| upload()?.neg()?.eval().map(drop), true),
        (&|| kept.to_vec::<f32>().map(drop), false),
    ];
    for (work, has_a_buffer) in works {
        let spare = has_a_buffer.then(upload).transpose()?;
        device.trim();
        drop(spare);
        leave_idle_memory(device);
        assert_out_of_memory(fault.during(0, FROM_THEN_ON, work).0.unwrap_err());
        assert!(!has_idle_memory(device));
    }
    Ok(())
}

/// wgpu asks the driver for memory only when its blocks are full, which a small model never brings about.
pub fn fail_a_new_block_of_memory(scenario: &Scenario, fault: &Fault) -> Result<()> {
    let device = scenario.open(Device::builder());
    let mut model = Model::load(&device)?;
    let last_of_many = || Tensor::ones([24 << 20], DType::F32, &device)?.eval()?.narrow(0, (24 << 20) - 1, 1);
    assert_out_of_memory(fault.during(0, FROM_THEN_ON, last_of_many).0.unwrap_err());
    let (outcome, was_injected) = fault.during(0, ONCE, last_of_many);
    assert!(was_injected);
    assert_eq!(outcome?.to_vec::<f32>()?, [1.0]);
    model.assert_intact();
    assert_close(&model.run()?, &Model::answer());
    Ok(())
}

pub fn meet_the_limit_at_each_allocation(scenario: &Scenario) -> Result<()> {
    const LIMIT: u64 = 64 << 10;
    let answer = Model::answer();
    for builder in [Device::builder(), Device::builder().tuned(false).portable(true)] {
        let device = scenario.open(builder.memory_limit(LIMIT));
        let mut model = Model::load(&device)?;
        let in_use = format!("with {} bytes in use", device.stats().bytes_in_use);
        let too_much = Tensor::zeros([1_000_001], DType::U8, &device);
        assert_fails(too_much, OutOfMemory, &["1000001 bytes", &in_use, "memory_limit of 65536"]);

        // Fill the device with tensors of the smallest size that it allocates, and then free one after each failure.
        let mut ballast = Vec::from_iter(std::iter::from_fn(|| Tensor::from_slice(&[0_u8], [1], &device).ok()));
        assert_eq!(device.stats().bytes_in_use, LIMIT);
        let mut refusals = 0;
        let found = loop {
            match model.run() {
                Ok(found) => break found,
                Err(refusal) => assert_out_of_memory(refusal),
            }
            model.assert_intact();
            assert!(device.stats().bytes_reserved <= LIMIT);
            drop(ballast.pop().expect("the model fits without ballast"));
            refusals += 1;
        };
        assert!(refusals >= 10, "only {refusals} refusals");
        assert_close(&found, &answer);
        drop((model, ballast));
        assert_eq!(device.stats().bytes_in_use, 0);
    }
    Ok(())
}

/// The side of a square matrix that is a large allocation even with one byte for each element.
const SIDE: usize = 384;
const _: () = assert!(SIDE * SIDE >= heap::LARGE);

/// The inputs of a [`Work`]: a square F32 matrix on the device, and the same matrix on the host.
struct Inputs {
    x: Tensor,
    array: Array2<f32>,
    cpu: Device,
}

type Work = (&'static str, fn(&Inputs) -> Result<Tensor>);

fn with_file(work: impl FnOnce(&Path) -> Result<Tensor>) -> Result<Tensor> {
    let path = std::env::temp_dir().join(format!("wgtensor-scenario-{}", std::process::id()));
    let outcome = work(&path);
    drop(std::fs::remove_file(path));
    outcome
}

/// Calls that make large allocations on the host, on any device. The scenario also reads each result back.
#[rustfmt::skip]
const HOST_WORK: &[Work] = &[
    ("from_slice", |it| Tensor::from_slice(it.array.as_slice().unwrap(), [SIDE, SIDE], it.x.device())),
    ("an op", |it| it.x.narrow(0, 0, SIDE / 4)?.neg()),
    ("from_ndarray", |it| Tensor::from_ndarray(&it.array.t(), it.x.device())),
    ("to_ndarray", |it| Tensor::from_ndarray(&it.x.transpose(0, 1)?.to_ndarray::<f32>()?, it.x.device())),
    ("Bool", |it| Tensor::from_vec(it.x.gt(0.5)?.to_vec::<bool>()?, [SIDE, SIDE], it.x.device())),
    ("to_vec_async", |it| Tensor::from_vec(block_on(it.x.to_vec_async::<f32>())?, [SIDE, SIDE], it.x.device())),
    ("to_device", |it| it.x.to_device(&it.cpu)),
    ("check_close", |it| wgtensor::testing::check_close(&it.x, &it.x, 0.0, 0.0).map(|()| it.x.clone())),
    ("npy", |it| with_file(|path| io::save_npy(path, &it.x).and_then(|()| io::load_npy(path, it.x.device())))),
    ("safetensors", |it| with_file(|path| {
        io::save_safetensors(path, &BTreeMap::from([("x".to_owned(), it.x.clone())]))?;
        Ok(io::load_safetensors(path, it.x.device())?["x"].clone())
    })),
    ("arange", |it| Tensor::arange(0, 40_000, 1, DType::I32, it.x.device())),
    ("tril", |it| it.x.reshape([4, SIDE * SIDE / 4])?.tril(2)),
    ("pad", |it| it.x.narrow(0, 0, 1)?.pad(&[(0, 0), (0, 40_000)], PadMode::Reflect)),
    ("nearest", |it| it.x.narrow(0, 0, 1)?.reshape([1, 1, 1, SIDE])?.resize([1, 40_000], Resize::nearest())),
    ("bilinear", |it| it.x.narrow(0, 0, 1)?.reshape([1, 1, 1, SIDE])?.resize([1, 20_000], Resize::bilinear())),
    ("F64, which falls back", |it| it.x.narrow(0, 0, SIDE / 4)?.cast(DType::F64)?.neg()),
];

/// Ops whose tuned CPU kernels allocate temporaries, packed weights or scratch memory for each thread.
#[rustfmt::skip]
const CPU_WORK: &[Work] = &[
    ("matmul", |it| it.x.matmul(&it.x)),
    ("an integer matmul", |it| it.x.gt(0.5)?.cast(DType::I32).and_then(|x| x.matmul(&x))),
    ("a convolution", |it| {
        let filters = it.x.narrow(0, 0, 96)?.reshape([64, 64, 3, 3])?;
        it.x.reshape([1, 64, 48, 48])?.conv2d(&filters, None, Conv::default().padding(1))
    }),
    ("attention", |it| it.x.reshape([1, 6, SIDE, 64]).and_then(|x| x.attention(&x, &x, Attention::default()))),
    ("sort", |it| Ok(it.x.reshape([4, SIDE * SIDE / 4])?.sort(-1, false)?.0)),
    ("a sum", |it| it.x.reshape([4, SIDE * SIDE / 4])?.sum(0)),
];

pub fn fail_each_large_allocation_on_the_host(scenario: &Scenario) -> Result<()> {
    let one_thread = || Device::builder().threads(1);
    let mut devices = vec![(one_thread().portable(true), HOST_WORK)];
    if scenario.is_on_the_cpu() {
        devices.extend([(one_thread(), CPU_WORK), (Device::builder().threads(2), CPU_WORK)]);
        devices.push((one_thread().checked(true), &HOST_WORK[..2]));
        count_once_whichever_thread_has_no_memory(&scenario.open(Device::builder().threads(2)))?;
    }
    for (builder, works) in devices {
        let array = Array2::from_shape_fn([SIDE; 2], |(row, column)| ((row * 31 + column * 17) % 64) as f32 / 64.0);
        let x = Tensor::from_ndarray(&array, &scenario.open(builder))?;
        let inputs = Inputs { x, array, cpu: one_thread().open("cpu")? };
        works.iter().try_for_each(|work| fail_each_large_allocation(work, &inputs))?;
    }
    let device = scenario.open(one_thread());
    let x = Tensor::ones([SIDE, SIDE], DType::F32, &device)?;
    leave_idle_memory(&device);
    let (outcome, _) = Fault::Host.during(0, FROM_THEN_ON, || x.to_vec::<f32>());
    let in_use = format!("with {} bytes in use", device.stats().bytes_in_use);
    assert_fails(outcome, OutOfMemory, &["to_vec: the host cannot allocate 589824 bytes", &in_use]);
    assert!(!has_idle_memory(&device));
    print_with_little_memory(&device)
}

fn fail_each_large_allocation((name, work): &Work, inputs: &Inputs) -> Result<()> {
    // Each attempt runs on a new thread, which has no scratch memory yet and so must allocate it.
    let attempt = || {
        let read = || work(inputs)?.cast(DType::F32)?.to_vec::<f32>();
        thread::scope(|scope| scope.spawn(read).join().unwrap())
    };
    let expected = attempt()?;
    for fail in [ONCE, FROM_THEN_ON] {
        for pass in 0.. {
            inputs.x.device().trim_memory();
            inputs.cpu.trim_memory();
            let (outcome, was_injected) = Fault::Host.during(pass, fail, attempt);
            match outcome {
                Ok(found) => assert!(found == expected, "{name}, allocation {pass}"),
                Err(refusal) => {
                    assert!(was_injected && fail != ONCE, "{name}, allocation {pass}: {refusal}");
                    assert_out_of_memory(refusal);
                }
            }
            if !was_injected {
                assert!(pass > 0, "{name} makes no large allocation");
                break;
            }
        }
    }
    Ok(())
}

/// Each thread that interprets this kernel needs a large allocation for `own`.
fn count_once_whichever_thread_has_no_memory(device: &Device) -> Result<()> {
    let source = "
        @group(0) @binding(0) var<storage, read_write> counts: array<u32>;
        @compute @workgroup_size(256) fn main(@builtin(global_invocation_id) id: vec3u) {
            var own: array<u32, 256>;
            for (var k = 0u; k < 256u; k++) { own[k] = 1u; }
            counts[id.x] += own[id.x % 256u];
        }";
    let (kernel, mut counts) = (Kernel::from_wgsl(source, "main")?, Tensor::zeros([1 << 16], DType::U32, device)?);
    let mut count = || kernel.launch(device).update("counts", &mut counts).run([256, 1, 1]).map(drop);
    count()?;
    let (mut successes, mut second_threads) = (1, 0);
    for (pass, fail) in [(0, ONCE), (0, FROM_THEN_ON), (1, FROM_THEN_ON)].repeat(5) {
        let (outcome, was_injected) = Fault::Host.during(pass, fail, &mut count);
        assert_eq!(outcome.is_err(), (pass, fail) == (0, FROM_THEN_ON), "{outcome:?}");
        successes += u32::from(outcome.is_ok());
        second_threads += u32::from(pass == 1 && was_injected);
    }
    while second_threads == 0 {
        let (outcome, was_injected) = Fault::Host.during(1, FROM_THEN_ON, &mut count);
        outcome?;
        (successes, second_threads) = (successes + 1, was_injected.into());
    }
    assert!(counts.to_vec::<u32>()? == vec![successes; 1 << 16]);
    Ok(())
}

/// Printing must need little memory. By NumPy's rule, all 1,679,616 elements of this tensor would be printed.
fn print_with_little_memory(device: &Device) -> Result<()> {
    let x = Tensor::ones([], DType::U8, device)?.broadcast_to([6; 8])?;
    let text = x.to_string();
    assert!(text.starts_with("[[[[[[[[1 ... 1]\n") && text.matches('1').count() == 256, "{text}");
    device.trim();
    let (short_of_memory, _) = Fault::Host.during(0, FROM_THEN_ON, || x.to_string());
    assert!(short_of_memory == text || short_of_memory.contains("cannot be read"), "{short_of_memory}");
    Ok(())
}

pub fn refuse_shapes_that_overflow(scenario: &Scenario) -> Result<()> {
    const MOST: usize = usize::MAX;
    let device = &scenario.open(Device::builder());
    let (one, zero) = (Tensor::from_slice(&[1.0_f32], [], device)?, Tensor::from_slice(&[0_u32], [], device)?);
    let view = |shape: &[usize]| one.broadcast_to(shape).unwrap();
    let (column, row, long, pixel) = (view(&[1 << 20, 1]), view(&[1, 1 << 20]), view(&[1 << 30]), view(&[1; 4]));
    let source = "
        @group(0) @binding(0) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(1) fn main() { y[0] = 1.0; }";
    let kernel = Kernel::from_wgsl(source, "main")?;
    let before = device.stats();
    let attempts = || {
        [
            Tensor::zeros([1 << 32, 1 << 32], DType::U8, device),
            Tensor::full([MOST, MOST], 1, DType::F64, device),
            Tensor::ones([MOST / 8 + 2], DType::F64, device),
            Tensor::randn([1 << 16; 4], 1, device),
            Tensor::from_slice::<f32>(&[], [1 << 32, 1 << 32], device),
            Tensor::from_ndarray(&aview0(&1.0_f32).broadcast([1 << 30, 1 << 30]).unwrap(), device),
            Tensor::arange(0, 1e30, 1, DType::F64, device),
            one.broadcast_to([1 << 32, 1 << 32]),
            column.add(&row),
            column.matmul(&row),
            Tensor::einsum("ik,kj->ij", &[&column, &row]),
            long.repeat([1 << 34]),
            Tensor::concat(&[&long; 4], 0),
            Tensor::stack(&[&long; 4], 0),
            long.pad(&[(MOST, MOST)], PadMode::Edge),
            long.pad(&[(MOST - (1 << 30), 2)], PadMode::constant(0)),
            row.index_select(0, &zero.broadcast_to([1 << 20]).unwrap()),
            pixel.resize([1 << 32, 1 << 32], Resize::bilinear()),
            pixel.conv2d(&pixel, None, Conv::default().padding(1 << 20)),
            kernel.launch(device).output("y", [1 << 32, 1 << 32], DType::F32).run([1; 3]).map(|_| one.clone()),
        ]
    };
    let (outcomes, has_allocated) = Fault::Host.during(0, FROM_THEN_ON, attempts);
    for outcome in outcomes {
        assert_fails(outcome, Unsupported, &["elements that a tensor can hold"]);
    }
    assert!(!has_allocated);
    assert_eq!(device.stats(), before);
    Ok(())
}
