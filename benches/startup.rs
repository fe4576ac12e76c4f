//! Times start-up in fresh processes: `wgtensor devices` with no driver, and a first op on the CPU.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use wgtensor::{Device, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
/// An op on `[[1, 2], [3, 4]]`, with its name and its right result.
type Case = (&'static str, fn(&Tensor) -> wgtensor::Result<Tensor>, &'static [f32]);

const RUNS: usize = 31;
/// The variable that tells a child process which op to time.
const OP_VARIABLE: &str = "STARTUP_BENCH_OP";
const CASES: [Case; 4] = [
    ("add", |x| x.add(x), &[2.0, 4.0, 6.0, 8.0]),
    ("gelu", |x| x.gelu(), &[0.841345, 1.9545, 2.99595, 3.999873]),
    ("sum", |x| x.sum(..), &[10.0]),
    ("matmul", |x| x.matmul(x), &[7.0, 10.0, 15.0, 22.0]),
];

fn main() -> Result<()> {
    if let Ok(name) = std::env::var(OP_VARIABLE) {
        println!("{}", first_op(&name)?.as_nanos());
        return Ok(());
    }
    println!("{RUNS} fresh processes each\n{:<48}{:>10}{:>10}{:>10}", "ms", "median", "least", "target");
    report("`wgtensor devices`, from its start to its exit", 50, list_devices)?;
    for (name, ..) in CASES {
        report(&format!("`Device::cpu()`, a first {name} and its read"), 5, || {
            let printed = output(Command::new(std::env::current_exe()?).env(OP_VARIABLE, name))?;
            Ok(Duration::from_nanos(printed.trim().parse()?))
        })?;
    }
    Ok(())
}

fn first_op(name: &str) -> Result<Duration> {
    let (_, op, expected) = CASES.into_iter().find(|case| case.0 == name).ok_or("no such op")?;
    let start = Instant::now();
    let values = op(&Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2], &Device::cpu())?)?.to_vec::<f32>()?;
    let time = start.elapsed();
    let is_right = values.len() == expected.len() && values.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    if is_right { Ok(time) } else { Err(format!("{name} gave {values:?}").into()) }
}

fn list_devices() -> Result<Duration> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wgtensor"));
    command.arg("devices").env("CUDA_VISIBLE_DEVICES", "");
    command.envs(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|variable| (variable, "/nonexistent.json")));
    let start = Instant::now();
    let table = output(&mut command)?;
    let time = start.elapsed();
    if table.lines().count() == 2 { Ok(time) } else { Err(format!("a driver cannot be hidden here:\n{table}").into()) }
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

fn report(name: &str, target_ms: u32, time: impl Fn() -> Result<Duration>) -> Result<()> {
    let mut times = (0..RUNS).map(|_| time()).collect::<Result<Vec<_>>>()?;
    times.sort();
    let [median, least] = [times[RUNS / 2], times[0]].map(|time| time.as_secs_f64() * 1e3);
    println!("{name:<48}{median:>10.2}{least:>10.2}{target_ms:>10}");
    Ok(())
}
