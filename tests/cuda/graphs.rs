//! Tests that repeated work replays as CUDA graphs, and that commands which are held back for one are never lost,
//! repeated or reordered.
//!
//! The injected failures are `CUresult` codes: 2 is out of memory, 701 a launch that is out of resources, 719 a crashed
//! kernel, and 901 a capture that another thread has invalidated. 31337 is no real code.

use test_support::checks::{assert_computes, assert_fails};
use test_support::cuda_machine::{Calls, cuda, failing, with_libraries};
use test_support::machine::Machine;
use test_support::{Outcome, mock_cuda};
use wgtensor::ErrorKind::{DeviceLost, OutOfMemory};
use wgtensor::ndarray::s;
use wgtensor::testing::check_close;
use wgtensor::{Attention, DType, Device, Result, Tensor};

/// The steps in a run of [`Counter`], which are enough for four graphs.
const STEPS: usize = 40;
/// Two runs are launched directly, and the third is captured.
const WARM_UP: usize = 3;
const WIDTH: usize = 16;

fn open() -> Result<Device> {
    Device::builder().open("cuda:0")
}

fn with_cublas() -> Outcome<Machine> {
    with_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?])
}

/// The kernels and cuBLAS calls that were launched directly or captured.
fn launches(calls: &Calls) -> usize {
    calls.count("cuLaunchKernel") + calls.count("cublasLtMatmul")
}

/// A value that each step changes by one launch with new arguments, in a way that shows a lost, repeated or misplaced
/// step.
struct Counter {
    value: Tensor,
    expected: u32,
    steps: u32,
}

impl Counter {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self { value: Tensor::from_slice(&[1_u32; 4], [4], device)?, expected: 1, steps: 0 })
    }

    /// A counter whose runs of [`STEPS`] steps are replayed.
    fn warmed_up(device: &Device) -> Result<Self> {
        let mut counter = Self::new(device)?;
        (0..WARM_UP).try_for_each(|_| counter.run(STEPS))?;
        Ok(counter)
    }

    fn advance(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            self.value = self.value.mul(3)?.add(self.steps + 1)?.eval()?;
            self.steps += 1;
            self.expected = self.expected.wrapping_mul(3).wrapping_add(self.steps);
        }
        Ok(())
    }

    fn run(&mut self, steps: usize) -> Result<()> {
        self.advance(steps)?;
        assert_eq!(self.value.to_vec::<u32>()?, [self.expected; 4]);
        Ok(())
    }
}

/// A transformer of six layers with two heads, whose layers have weights of their own.
struct Transformer {
    embeddings: Tensor,
    gain: Tensor,
    layers: Vec<[Tensor; 2]>,
    caches: Vec<Tensor>,
}

impl Transformer {
    fn new(device: &Device) -> Result<Self> {
        let random = |rows, seed| Tensor::randn([rows, WIDTH], seed, device)?.mul(0.25)?.eval();
        let cache = |_| Tensor::zeros([1, 2, 32, WIDTH / 2], DType::F32, device)?.eval();
        Ok(Self {
            embeddings: random(32, 0)?,
            gain: random(1, 1)?.squeeze(0)?,
            layers: (1..7).map(|n| Ok([random(WIDTH, 2 * n)?, random(WIDTH, 2 * n + 1)?])).collect::<Result<_>>()?,
            caches: (0..6).map(cache).collect::<Result<_>>()?,
        })
    }

    /// Runs the tokens that follow `start` earlier ones, and reads the result.
    fn run(&mut self, tokens: &[u32], start: usize) -> Result<Tensor> {
        let (len, end) = (tokens.len(), start + tokens.len());
        let tokens = Tensor::from_slice(tokens, [len], self.gain.device())?;
        // Indices that are computed on the device have a check, whose status is uploaded in the middle of the run.
        let mut x = self.embeddings.index_select(0, &tokens.add(1)?)?;
        for ([first, second], cache) in self.layers.iter().zip(&mut self.caches) {
            let heads = x.rms_norm(&self.gain, 1e-5)?.linear(first, None)?.reshape([1, len, 2, WIDTH / 2])?;
            let heads = heads.transpose(1, 2)?;
            cache.assign(s![.., .., start..end, ..], &heads)?;
            let past = cache.narrow(2, 0, end)?;
            let attended = heads.attention(&past, &past, Attention::default().causal(true))?;
            let attended = attended.transpose(1, 2)?.reshape([len, WIDTH])?;
            x = x.add(attended.linear(second, Some(&self.gain))?.gelu()?)?.eval()?;
        }
        x.to_device(&Device::cpu())
    }
}

/// Runs the model with each list of tokens at its position, checks it against the CPU, and returns each run's calls.
fn calls_of_runs(runs: impl Iterator<Item = (Vec<u32>, usize)>) -> Outcome<Vec<Calls>> {
    let (mut model, mut reference) = (Transformer::new(&open()?)?, Transformer::new(&Device::cpu())?);
    Calls::take();
    let mut calls = Vec::new();
    for (tokens, start) in runs {
        check_close(&model.run(&tokens, start)?, &reference.run(&tokens, start)?, 1e-4, 1e-4)?;
        calls.push(Calls::take());
    }
    Ok(calls)
}

pub fn a_repeated_model_is_four_graph_launches_with_nothing_updated() -> Outcome {
    with_cublas()?.run(|| {
        let calls = calls_of_runs((0..7).map(|run| (Vec::from_iter(run..run + 8), 0)))?;
        assert!(calls[1].count("cublasLtMatmul") > 0 && calls[1].count("cuGraphLaunch") == 0);
        for calls in &calls[5..] {
            assert_eq!((calls.count("cuGraphLaunch"), launches(calls)), (4, 4), "{calls:?}");
            assert_eq!(calls.count("cuGraphExecKernelNodeSetParams"), 0, "{calls:?}");
        }
        Ok(())
    })
}

pub fn a_decoding_step_is_four_graph_launches_as_its_cache_grows() -> Outcome {
    with_cublas()?.run(|| {
        let calls = calls_of_runs((0..20).map(|position| (vec![position as u32 * 7 % 31], position)))?;
        // The caches keep a step's index check until the next, so two sets of buffers alternate, each with its graphs.
        for calls in &calls[7..] {
            assert_eq!((calls.count("cuGraphLaunch"), launches(calls)), (4, 4), "{calls:?}");
            // In each layer, only the write to the cache and the attention change.
            assert!((6..=18).contains(&calls.count("cuGraphExecKernelNodeSetParams")), "{calls:?}");
        }
        Ok(())
    })
}

pub fn a_loop_that_never_waits_replays_too() -> Outcome {
    cuda()?.run(|| {
        let mut counter = Counter::new(&open()?)?;
        let mut rounds = |count| {
            (0..count).try_for_each(|_| {
                counter.advance(2)?;
                // The loop's period of 3 divides no power of two.
                counter.value = counter.value.add(&counter.value)?.eval()?;
                counter.expected = counter.expected.wrapping_mul(2).wrapping_mul(3).wrapping_add(1);
                counter.value = counter.value.mul(3)?.add(1)?;
                Result::<()>::Ok(())
            })
        };
        rounds(3500)?;
        Calls::take();
        rounds(700)?;
        let calls = Calls::take();
        assert!(launches(&calls) <= 8 && (4..=5).contains(&calls.count("cuGraphLaunch")), "{}", launches(&calls));
        Ok(counter.run(0)?)
    })
}

pub fn a_run_that_stops_early_or_goes_another_way_loses_nothing() -> Outcome {
    cuda()?.run(|| {
        let device = open()?;
        let mut counter = Counter::warmed_up(&device)?;
        for steps in 0..STEPS + 2 {
            counter.run(steps)?;
            counter.run(STEPS)?;
            counter.advance(steps)?;
            let doubled = counter.value.add(&counter.value)?.to_vec::<u32>()?;
            assert_eq!(doubled, [counter.expected.wrapping_mul(2); 4]);
        }
        // The last step of a known run launches it, with no wait to ask for that.
        let mut counter = Counter::warmed_up(&open()?)?;
        Calls::take();
        counter.advance(STEPS)?;
        assert_eq!(Calls::take().count("cuGraphLaunch"), 4);
        Ok(counter.run(0)?)
    })
}

pub fn a_small_upload_is_a_node_and_a_large_one_keeps_its_order() -> Outcome {
    cuda()?.run(|| {
        let device = open()?;
        for (len, graphs) in [(1, 4), (3, 4), (512, 4), (513, 2)] {
            for run in 0..5_u8 {
                Calls::take();
                let mut sum = Tensor::from_vec(vec![0_u8; len], [len], &device)?;
                for step in 0..20 {
                    // Each upload takes the buffer that a held command has yet to read.
                    let len = if len > 512 && step != 0 && step != 10 { 1 } else { len };
                    sum = sum.add(Tensor::from_vec(vec![run + step % 2; len], [len], &device)?)?.eval()?;
                }
                assert!(sum.to_vec::<u8>()? == vec![20 * run + 10; len]);
            }
            assert_eq!(Calls::take().count("cuGraphLaunch"), graphs, "{len}");
        }
        Ok(())
    })
}

/// cuBLAS's nodes cannot be updated, so they need a new graph when their memory moves.
pub fn a_graph_follows_memory_that_was_freed_and_allocated_again() -> Outcome {
    with_cublas()?.run(|| {
        let device = open()?;
        let mut earlier = Vec::new();
        for scale in 1..8 {
            let diagonal = (0..WIDTH * WIDTH).map(|at| if at % (WIDTH + 1) == 0 { 1.0_f32 } else { 0.0 });
            let identity = Tensor::from_vec(diagonal.collect(), [WIDTH, WIDTH], &device)?;
            let start = Tensor::from_vec(vec![scale as f32; WIDTH * WIDTH], [WIDTH, WIDTH], &device)?;
            for _ in 0..4 {
                Calls::take();
                let end = (0..STEPS / 2).try_fold(start.clone(), |x, _| x.matmul(&identity)?.add(1)?.eval())?;
                assert!(end.to_vec::<f32>()? == [(scale + STEPS / 2) as f32; WIDTH * WIDTH]);
            }
            assert_eq!(Calls::take().count("cuGraphLaunch"), 4);
            earlier.push(identity);
            if scale == 4 {
                earlier.clear();
                device.trim_memory();
            }
        }
        Ok(())
    })
}

pub fn trim_frees_graphs_modules_and_memory_that_held_commands_use() -> Outcome {
    cuda()?.run(|| {
        let device = open()?;
        let mut counter = Counter::warmed_up(&device)?;
        counter.advance(STEPS - 1)?;
        device.trim();
        let calls = Calls::take();
        assert_eq!(calls.count("cuGraphInstantiateWithFlags"), 4);
        assert_eq!([calls.count("cuGraphExecDestroy"), calls.count("cuGraphDestroy")], [4, 4]);
        assert_eq!(calls.count("cuModuleLoadData"), calls.count("cuModuleUnload"));
        assert_eq!(calls.count("cuMemAlloc"), calls.count("cuMemFree") + 1);
        Ok(counter.run(1)?)
    })
}

pub fn a_graph_that_fails_is_launched_directly() -> Outcome {
    for failure in [
        "cuStreamBeginCapture=31337",
        "cuStreamGetCaptureInfo=901",
        "cuStreamEndCapture=901",
        // The trial launch and the two direct runs come first, so this launch is being captured.
        "cuLaunchKernel@88=901",
        "cuGraphInstantiateWithFlags=2",
        "cuGraphExecKernelNodeSetParams@2+=31337",
        "cuGraphLaunch=2",
    ] {
        cuda()?.with("MOCK_FAIL", failure).run(|| {
            let mut counter = Counter::new(&open()?)?;
            (0..10).try_for_each(|_| counter.run(STEPS))?;
            assert!(Calls::take().0.iter().any(|call| call.contains("injected")));
            // By now a graph works again, or is no longer tried.
            counter.run(STEPS)?;
            assert!(!Calls::take().0.iter().any(|call| call.contains("injected")));
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_held_launch_that_runs_out_of_memory_runs_later() -> Outcome {
    cuda()?.failing_on_demand("cuLaunchKernel@3+=2,cuGraphLaunch=2").run(|| {
        let mut counter = Counter::warmed_up(&open()?)?;
        counter.advance(STEPS - 1)?;
        assert_fails(failing(|| counter.advance(1)), OutOfMemory, &["a launch"]);
        assert_fails(failing(|| counter.value.to_vec::<u32>()), OutOfMemory, &["a launch"]);
        Ok(counter.run(1)?)
    })
}

pub fn a_failure_that_comes_after_its_op_loses_the_device() -> Outcome {
    for (failure, steps) in [("cuLaunchKernel=701", 0), ("cuGraphLaunch=31337", 1), ("kernel=719", 1)] {
        cuda()?.failing_on_demand(failure).with("STEPS", steps.to_string()).run(|| {
            let mut counter = Counter::warmed_up(&open()?)?;
            counter.advance(STEPS - 1)?;
            let steps = std::env::var("STEPS")?.parse()?;
            assert_fails(failing(|| counter.run(steps)), DeviceLost, &["CUDA error"]);
            assert_fails(counter.run(0), DeviceLost, &["CUDA error"]);
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_trace_and_an_async_read_see_the_held_commands() -> Outcome {
    cuda()?.run(|| {
        let device = open()?;
        let mut counter = Counter::warmed_up(&device)?;
        counter.advance(STEPS - 1)?;
        let (read, expected) = (counter.value.to_vec_async::<u32>(), counter.expected);
        counter.advance(STEPS / 2)?;
        assert_eq!(pollster::block_on(read)?, [expected; 4]);
        Calls::take();
        for _ in 0..=WARM_UP {
            assert_eq!(device.trace(|| counter.advance(STEPS))?.1.events.len(), STEPS);
        }
        assert_eq!(Calls::take().count("cuGraphLaunch"), 0);
        Ok(counter.run(0)?)
    })
}

/// Every step is the same kernel, so the threads' steps mix within one graph.
pub fn threads_that_share_a_device_replay_and_wait_at_once() -> Outcome {
    cuda()?.run(|| {
        let device = Device::builder().replay_all_for_tests(true).open("cuda:0")?;
        let work = |thread: usize| {
            let mut counter = Counter::new(&device)?;
            for round in 0..150 {
                counter.run((round + thread) % 7)?;
                counter.advance(2)?;
                device.synchronize()?;
            }
            Result::<()>::Ok(())
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..6).map(|thread| scope.spawn(move || work(thread))));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        assert!(Calls::take().count("cuGraphLaunch") > 0);
        Ok(())
    })
}

pub fn the_graphs_are_bounded_and_go_with_their_device() -> Outcome {
    cuda()?.run(|| {
        let mut counter = Counter::new(&open()?)?;
        for steps in STEPS..STEPS + 40 {
            // That is often enough for its graphs to pay.
            (0..WARM_UP + 8).try_for_each(|_| counter.run(steps))?;
        }
        let alive =
            |calls: Calls| calls.count("cuGraphInstantiateWithFlags") as i32 - calls.count("cuGraphExecDestroy") as i32;
        assert_eq!(alive(Calls::take()), 32 * 4);
        counter.advance(STEPS)?;
        drop(counter);
        assert_eq!(alive(Calls::take()), -32 * 4);
        Ok(())
    })
}

/// A server whose requests have many lengths would otherwise spend more on captures than its graphs save.
pub fn runs_that_are_forgotten_before_their_graphs_pay_stop_being_captured() -> Outcome {
    cuda()?.run(|| {
        let mut counter = Counter::new(&open()?)?;
        // Each length ends with another kernel, so that no run is the start of another.
        let mut serve = |steps: usize, times: usize| {
            Calls::take();
            for _ in 0..times {
                counter.advance(steps)?;
                counter.value.add(&counter.value)?.to_vec::<u32>()?;
            }
            Result::<usize>::Ok(Calls::take().count("cuGraphInstantiateWithFlags"))
        };
        let captures = (12..60).rev().map(|steps| serve(steps, WARM_UP)).collect::<Result<Vec<_>>>()?;
        assert!(captures[0] == 4 && captures[40..] == [0; 8], "{captures:?}");
        assert_eq!(serve(70, 65)?, 4);
        Ok(())
    })
}

pub fn a_graph_keeps_to_the_work_budget() -> Outcome {
    // A step is charged 256 units of work, so 9 fit. The segments have 9 or 10.
    cuda()?.with("WGTENSOR_WORK_BUDGET", "2400").run(|| {
        let mut counter = Counter::new(&open()?)?;
        (0..WARM_UP).try_for_each(|_| counter.run(STEPS + 2))?;
        let calls = Calls::take();
        let nodes = |launch: &&str| launch.split_once("nodes=").unwrap().1.parse::<usize>().unwrap();
        assert!(matches!(calls.of("cuGraphLaunch").iter().map(nodes).max(), Some(9)), "{calls:?}");
        Ok(())
    })
}

pub fn graphs_can_be_turned_off_and_need_no_newer_driver() -> Outcome {
    let older = with_libraries(&[mock_cuda::driver_without("cuStreamGetCaptureInfo_v3")?, mock_cuda::nvrtc(12)?])?;
    for machine in [cuda()?.with("WGTENSOR_CUDA_GRAPHS", "0").with("MOCK_DEVICES", "cc=9.0"), older] {
        machine.run(|| {
            let mut counter = Counter::warmed_up(&open()?)?;
            Calls::take();
            counter.run(STEPS)?;
            let calls = Calls::take();
            assert_eq!(calls.of("cuLaunchKernel").iter().filter(|launch| !launch.ends_with("early")).count(), STEPS);
            Ok(())
        })?;
    }
    Ok(())
}

/// The mock aborts if a kernel that starts early does not wait for the previous one.
pub fn every_kernel_starts_early_on_sm_90_and_none_before() -> Outcome {
    cuda()?.with("MOCK_DEVICES", "cc=9.0;cc=8.9").run(|| {
        for (selector, is_early) in [("cuda:0", true), ("cuda:1", false)] {
            let device = Device::builder().open(selector)?;
            assert_computes(&device);
            drop(Transformer::new(&device)?.run(&[5], 0)?);
            let calls = Calls::take();
            let launches = calls.of("cuLaunchKernel");
            assert!(launches.len() > 30 && launches.iter().all(|it| it.ends_with("early") == is_early), "{launches:?}");
        }
        Ok(())
    })
}
