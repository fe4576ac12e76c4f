//! Lists this machine's devices, fits a linear model to noisy points on the best one, and says where and why.
//!
//! ```sh
//! cargo run --release --example quickstart
//! WGTENSOR_DEVICE=cpu cargo run --release --example quickstart
//! ```

use std::process::ExitCode;
use std::time::Instant;

use wgtensor::{DType, Device, Result, Tensor};

const POINTS: usize = 10_000;
const STEPS: usize = 50;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    println!("Devices:");
    for info in wgtensor::devices() {
        println!("  {:<10} {} ({:?})", info.selector, info.name, info.kind);
    }
    let device = Device::auto()?; // the best GPU, or the CPU
    println!("Running on {device}: {}\n", device.reason());

    let truth = Tensor::from_slice(&[2.0_f32, -3.0, 0.5], [3], &device)?;
    let x = Tensor::randn([POINTS, 3], 1, &device)?;
    let noise = Tensor::randn([POINTS], 2, &device)?.mul(0.1)?;
    let y = x.matmul(&truth)?.add(noise)?;

    // Least squares by gradient descent. Nothing leaves the device until `to_vec`.
    let started = Instant::now();
    let mut weights = Tensor::zeros([3], DType::F32, &device)?;
    for _ in 0..STEPS {
        let residuals = x.matmul(&weights)?.sub(&y)?;
        let gradient = residuals.matmul(&x)?.div(POINTS as f32)?;
        weights = weights.sub(gradient.mul(0.5)?)?;
    }
    let found = weights.to_vec::<f32>()?;
    let elapsed = started.elapsed();
    println!("True weights:  {:.3?}", truth.to_vec::<f32>()?);
    println!("Found weights: {found:.3?}, from {POINTS} points in {elapsed:.1?}");

    let a = Tensor::randn([512, 512], 3, &device)?.eval()?;
    let median = device.bench(|| a.matmul(&a))?.median;
    let gflops = 2.0 * 512_f64.powi(3) / median.as_secs_f64() / 1e9;
    println!("A 512 x 512 matmul takes {median:.2?} ({gflops:.0} GFLOP/s)");
    Ok(())
}
