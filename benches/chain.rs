//! An interpreted fused chain, `(x * a + b).relu()`, beside a plain Rust loop on as many threads.

mod support;

use rayon::prelude::*;
use support::{Candidate, interleave};
use wgtensor::testing::check_close;
use wgtensor::{Device, Result, Tensor};

const LEN: usize = 1 << 22;
/// The elements in one task of the plain loop: enough to make rayon's overhead negligible.
const CHUNK: usize = 1 << 16;

fn main() -> Result<()> {
    let device = Device::builder().tuned(false).open("cpu")?;
    println!("{device}, {} threads; {LEN} floats; medians", rayon::current_num_threads());
    let [x, a, b] = [1, 2, 3].map(|seed| Tensor::randn([LEN], seed, &device));
    let (x, a, b) = (x?, a?, b?);
    let (xs, slopes, offsets) = (x.to_vec::<f32>()?, a.to_vec::<f32>()?, b.to_vec::<f32>()?);

    let (slope, offset) = std::hint::black_box((1.5_f32, 0.25_f32));
    compare(
        "a and b numbers",
        || x.mul(slope)?.add(offset)?.relu(),
        |start, results| {
            for (result, x) in results.iter_mut().zip(&xs[start..]) {
                *result = (x * slope + offset).max(0.0);
            }
        },
    )?;
    compare(
        "a and b tensors",
        || x.mul(&a)?.add(&b)?.relu(),
        |start, results| {
            for (((result, x), a), b) in
                results.iter_mut().zip(&xs[start..]).zip(&slopes[start..]).zip(&offsets[start..])
            {
                *result = (x * a + b).max(0.0);
            }
        },
    )
}

/// Times `chain` against `plain`, and checks that they agree. `plain` fills one chunk of a preallocated output, and is
/// given the chunk's offset.
fn compare(case: &str, chain: impl Fn() -> Result<Tensor>, plain: impl Fn(usize, &mut [f32]) + Sync) -> Result<()> {
    let mut results = vec![0.0; LEN];
    let run_plain = || {
        results.par_chunks_mut(CHUNK).enumerate().for_each(|(index, chunk)| plain(index * CHUNK, chunk));
        Ok(())
    };
    let timings = interleave(vec![
        Candidate::new("interpreter", || chain()?.eval().map(drop)),
        Candidate::new("Rust loop", run_plain),
    ])?;
    check_close(&chain()?, &Tensor::from_vec(results, [LEN], &Device::cpu())?, 0.0, 0.0)?;
    let times: Vec<String> =
        timings.iter().map(|timing| format!("{} {:.3} ms", timing.name, timing.milliseconds())).collect();
    println!(
        "{case}: {}: {:.2}x the loop's time",
        times.join(", "),
        timings[0].median.div_duration_f64(timings[1].median)
    );
    Ok(())
}
