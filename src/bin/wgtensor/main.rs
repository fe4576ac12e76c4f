//! The `wgtensor` command: a client of the library's public API, with one module for each subcommand.

mod bench;
mod check;
mod destination;
mod devices;
mod doctor;
mod failure;
mod filter;
mod inputs;
mod model;
mod open;
mod options;
mod output;
mod run;
mod samples;
mod table;
mod tune;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const ENVIRONMENT: &str = "\
Environment:
  WGTENSOR_DEVICE=SEL           the device to use where --device is not given
  WGTENSOR_REQUIRE_GPU=1        fail rather than use the CPU or a software adapter
  WGTENSOR_ALLOW_SOFTWARE=1     software adapters count as GPUs
  WGTENSOR_VISIBLE_DEVICES=0,2  only these GPUs exist
  RUST_LOG=wgtensor=debug       tell how the device was chosen

Results go to stdout, and all else to stderr. The exit code is 0 on success, 1 on failure and 2 on misuse.";

/// Find this machine's GPUs, check, time and tune them, and run ONNX models on them.
#[derive(Parser)]
#[command(name = "wgtensor", version, after_help = ENVIRONMENT)]
struct Arguments {
    /// Print the result as JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Devices(devices::Arguments),
    Doctor(doctor::Arguments),
    Check(check::Arguments),
    Bench(bench::Arguments),
    Tune(tune::Arguments),
    Run(run::Arguments),
}

fn main() -> ExitCode {
    let Arguments { json, command } = Arguments::parse();
    output::start_log();
    let outcome = match command {
        Command::Devices(_) => devices::run(json),
        Command::Doctor(_) => doctor::run(json),
        Command::Check(arguments) => check::run(&arguments, json),
        Command::Bench(arguments) => bench::run(&arguments, json),
        Command::Tune(arguments) => tune::run(&arguments, json),
        Command::Run(arguments) => run::run(&arguments, json),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
