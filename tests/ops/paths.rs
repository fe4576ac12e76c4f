//! Tests where an op really runs: on a tuned path, as its shader, or on the CPU as a fallback. The trace shows which.

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::{Api, Attention, Conv, DType, Device, ErrorKind, Fallback, Pool, Resize, Result, Tensor};

use crate::kit::{assert_values, ones, refuses, vector};

/// A name, and an op on an F32 image of `[1, 16, 32, 32]` for which the CPU has a tuned path.
type Tuned = (&'static str, fn(&Tensor) -> Result<Tensor>);

#[rustfmt::skip]
const TUNED: &[Tuned] = &[
    ("matmul", |x| x.matmul(x)),
    ("matrix_times_vector", |x| x.reshape([512, 32])?.matmul(&x.reshape([512, 32, 1])?.narrow(0, 0, 1)?)),
    ("linear", |x| x.linear(&x.reshape([512, 32])?, None)),
    ("attention", |x| x.attention(x, x, Attention::default())),
    ("one_query_attention", |x| x.narrow(2, 0, 1)?.attention(x, x, Attention::default())),
    ("conv1d", |x| x.squeeze(0)?.conv1d(&x.squeeze(0)?, None, Conv::default())),
    ("conv2d", |x| x.conv2d(&x.reshape([64, 16, 4, 4])?, None, Conv::default())),
    ("exp", |x| x.exp()),
    ("fused_chain", |x| x.add(x.narrow(2, 0, 1)?)?.gelu()?.mul(2)),
    ("log_softmax", |x| x.log_softmax(-1)),
    ("softmax", |x| x.softmax(-1)),
    ("layer_norm", |x| x.layer_norm(&x.reshape([512, 32])?.narrow(0, 0, 1)?.squeeze(0)?, None, 1e-5)),
    ("rms_norm", |x| x.rms_norm(&x.reshape([512, 32])?.narrow(0, 0, 1)?.squeeze(0)?, 1e-5)),
    ("softmax_across_rows", |x| x.softmax(1)),
    ("transposing_copy", |x| x.permute([0, 2, 3, 1])?.contiguous()),
    ("concat", |x| Tensor::concat(&[x, x], 2)),
    ("cast", |x| x.cast(DType::F16)),
    ("sum", |x| x.sum([0, 2])),
    ("argmax", |x| x.argmax(-1)),
    ("var", |x| x.var(1, 0)),
    ("logsumexp", |x| x.logsumexp(..)),
    ("max_pool2d", |x| x.max_pool2d(Pool::new(3).stride(2).padding(1))),
    ("channels_last_avg_pool2d", |x| x.permute([0, 3, 1, 2])?.avg_pool2d(Pool::new(2))),
    ("resize", |x| x.resize([20, 50], Resize::bilinear())),
    ("index_select", |x| x.index_select(1, &vector(&[3, -1], x.device())?)),
    ("cumsum", |x| x.cumsum(2)),
    ("rfft", Tensor::rfft),
    ("topk", |x| Ok(x.topk(3, -1)?.0)),
];

pub fn register(suite: &mut Suite) {
    for (name, op) in TUNED {
        let name = format!("paths::{name}_is_tuned_unless_that_is_turned_off");
        suite.test_on(&name, Target::CPUS, move |target| {
            let device = target.open()?;
            let x = ones(&[1, 16, 32, 32], &device)?;
            let (_, trace) = device.trace(|| op(&x)?.eval())?;
            assert!(!trace.events.is_empty());
            // Every launch counts, or a tuned copy of an operand could hide that the op itself ran as a shader.
            // Checked mode is there to check the shaders, so it runs them.
            assert!(trace.events.iter().all(|event| event.tuned == (target == Target::Cpu)), "{trace}");
            Ok(())
        });
    }
    tests_on!(suite, Target::CPUS; channels_that_are_last_in_memory_stay_last);
    tests_on!(suite, [Target::Cpu]; products_are_tuned_in_every_dtype, attention_is_tuned_in_halves_and_joins_heads_without_a_copy);
    tests_on!(suite, [Target::VulkanPortable];
        f64_falls_back_visibly_on_a_portable_device,
        a_buffer_past_the_binding_limit_falls_back_visibly,
        copies_lookups_and_products_past_the_binding_limit_stay_on_the_device,
        a_fallback_that_is_denied_is_an_error,
    );
}

fn channels_that_are_last_in_memory_stay_last(target: Target) -> Outcome {
    let device = target.open()?;
    let (x, each) = (ones(&[2, 6, 8, 4], &device)?.permute([0, 3, 1, 2])?, ones(&[4], &device)?);
    let results = [
        x.max_pool2d(Pool::new(3).stride(2).padding(1))?,
        x.avg_pool2d(Pool::new(2))?,
        x.resize([9, 5], Resize::nearest())?,
        x.resize([9, 5], Resize::bilinear())?,
        x.batch_norm(&each, &each, &each, &each, 1e-5)?.eval()?,
        x.group_norm(2, &each, &each, 1e-5)?.eval()?,
    ];
    for (index, result) in results.iter().enumerate() {
        let (_, trace) = device.trace(|| result.permute([0, 2, 3, 1])?.contiguous())?;
        assert!(trace.events.is_empty(), "result {index} had to be copied: {trace}");
    }
    Ok(())
}

/// Asserts that `work` is a single launch, on a tuned path.
fn assert_tuned(device: &Device, work: impl FnOnce() -> Result<Tensor>) -> Outcome {
    let (result, trace) = device.trace(|| work()?.eval())?;
    assert!(matches!(&trace.events[..], [event] if event.tuned), "{}: {trace}", result.dtype());
    Ok(())
}

fn products_are_tuned_in_every_dtype(target: Target) -> Outcome {
    let device = target.open()?;
    for dtype in [DType::F64, DType::I32, DType::U32, DType::I64, DType::U8, DType::I8] {
        let x = ones(&[32, 32], &device)?.cast(dtype)?.eval()?;
        assert_tuned(&device, || x.matmul(&x))?;
        assert_tuned(&device, || x.narrow(0, 0, 1)?.matmul(&x))?;
    }
    Ok(())
}

fn attention_is_tuned_in_halves_and_joins_heads_without_a_copy(target: Target) -> Outcome {
    let device = target.open()?;
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let x = ones(&[2, 9, 4, 8], &device)?.cast(dtype)?.eval()?.transpose(1, 2)?;
        assert_tuned(&device, || x.attention(&x, &x, Attention::default())?.transpose(1, 2)?.reshape([2, 9, 32]))?;
    }
    Ok(())
}

/// Runs `work`, and asserts that it falls back to the CPU once, for a reason that contains `word`.
fn fallback_of(device: &Device, word: &str, work: impl FnOnce() -> Result<Tensor>) -> Outcome<Tensor> {
    let before = device.stats().fallbacks;
    let (result, trace) = device.trace(|| work()?.eval())?;
    assert_eq!((device.stats().fallbacks, result.device()), (before + 1, device));
    let event = trace.events.iter().find(|event| event.fallback.is_some()).expect("a fallback in the trace");
    assert_eq!(event.api, Api::Cpu);
    assert!(event.fallback.iter().any(|reason| reason.to_lowercase().contains(word)), "{event:?}");
    Ok(result)
}

fn f64_falls_back_visibly_on_a_portable_device(target: Target) -> Outcome {
    let device = target.open()?;
    let x = vector(&[1.0_f64], &device)?;
    assert_values(&fallback_of(&device, "f64", || x.add(1e-12))?, &[1.0 + 1e-12], 0.0)
}

/// A matrix just larger than WebGPU's default binding limit of 128 MiB, which is 65,536 of its rows. Each row holds its
/// own index.
fn past_the_binding_limit(device: &Device) -> Result<Tensor> {
    let rows = (0..65_540_u32).flat_map(|row| [row as f32; 512]);
    Tensor::from_vec(rows.collect(), [65_540, 512], device)
}

fn a_buffer_past_the_binding_limit_falls_back_visibly(target: Target) -> Outcome {
    let device = target.open()?;
    let x = past_the_binding_limit(&device)?;
    assert_values(&fallback_of(&device, "134217728 bytes", || x.max(0))?, &[65_539.0; 512], 0.0)
}

fn copies_lookups_and_products_past_the_binding_limit_stay_on_the_device(target: Target) -> Outcome {
    let device = target.open()?;
    let x = past_the_binding_limit(&device)?;
    let rows = x.index_select(0, &vector(&[-1, 0, 65_536, 65_535], &device)?)?;
    assert_values(&rows.mean(1)?, &[65_539.0, 0.0, 65_536.0, 65_535.0], 0.1)?;
    let numbers: Vec<f32> = (0..65_540).map(|row| row as f32).collect();
    assert!(x.narrow(1, 511, 1)?.contiguous()?.to_vec::<f32>()? == numbers);
    let mut last = vec![0.0_f32; 512];
    last[511] = 1.0;
    assert!(vector(&last, &device)?.linear(&x, None)?.to_vec::<f32>()? == numbers);
    assert_eq!(device.stats().fallbacks, 0);
    Ok(())
}

fn a_fallback_that_is_denied_is_an_error(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.fallback(Fallback::Deny))?;
    let x = vector(&[1.0_f64, 2.0], &device)?;
    assert_eq!((x.dtype(), x.to_vec::<f64>()?), (DType::F64, vec![1.0, 2.0]));
    refuses(x.sum(0), ErrorKind::Unsupported, "sum", &["64"]);
    refuses(x.exp(), ErrorKind::Unsupported, "exp", &["64"]);
    let large = past_the_binding_limit(&device)?.reshape([2, 65_540 * 256])?;
    refuses(large.max(0), ErrorKind::Unsupported, "max", &["134217728"]);
    assert_eq!(device.stats().fallbacks, 0);
    Ok(())
}
