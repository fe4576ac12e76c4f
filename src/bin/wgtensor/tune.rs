//! `wgtensor tune`: measures each GPU's row of the tuning table, and stores it.

use std::time::Duration;

use serde_json::{Value, json};
use wgtensor::tune::{Candidate, Column, Options, Outcome, Report};
use wgtensor::{Device, DeviceKind, ErrorKind};

use crate::failure::{Failure, Result};
use crate::samples::{milliseconds, seconds};
use crate::{devices, open, output};

const EXAMPLES: &str = "\
Programs that open the same model of GPU later, with the same driver and version of wgtensor, use the stored row. Keep
the GPU otherwise idle meanwhile. The exit code is 1 if a candidate gave a wrong result, which is then not stored.

Examples:
  wgtensor tune                                 every GPU, through each API
  wgtensor tune -d vulkan:0 -c large -c gemv    two columns; the others stay as they are
  wgtensor tune -d cuda -c 'cuda-*' --dry-run   only report
  wgtensor tune --reset                         back to the defaults";

/// Find the fastest kernels for each GPU, and store the choice
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    devices: open::Devices,
    /// Only this column of the tuning table, or with a last * those that start so; repeat it to take more
    #[arg(long = "column", short = 'c', value_name = "NAME")]
    columns: Vec<String>,
    /// The time for each device, after which nothing more is started [default: 45]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    budget: Option<Duration>,
    /// Measure and report, but store nothing
    #[arg(long)]
    dry_run: bool,
    /// Remove the stored rows, and measure nothing
    #[arg(long, conflicts_with_all = ["columns", "budget", "dry_run"])]
    reset: bool,
    /// For this crate's tests: give each column one small workload
    #[arg(long, hide = true)]
    quick: bool,
}

pub fn run(arguments: &Arguments, json: bool) -> Result {
    let mut devices = arguments.devices.open(&Device::builder())?;
    if arguments.devices.are_all() {
        devices.retain(|device| device.info().kind != DeviceKind::Cpu);
    }
    if arguments.reset {
        return reset(&devices, json);
    }
    let is_gpu = |device: &Device| device.info().index.is_some();
    if arguments.devices.are_all() && devices.iter().any(is_gpu) {
        devices.retain(is_gpu);
    }
    if devices.is_empty() {
        return Err(Failure::Failed("there is no GPU to tune; `wgtensor doctor` tells why".into()));
    }
    let (mut reports, mut problems) = (Vec::new(), Vec::new());
    // The devices take turns, since two of them may be one card.
    for device in devices {
        let selector = &device.info().selector;
        match tune(&device, arguments) {
            Ok(report) => {
                problems.extend(report.failures().iter().map(|failure| format!("{selector}: {failure}")));
                if report.columns.iter().all(|column| column.workloads.is_empty()) {
                    problems.push(format!("{selector}: nothing was timed; the report says why"));
                }
                if !json {
                    output::print(format_args!("{}{report}", if reports.is_empty() { "" } else { "\n" }))?;
                }
                reports.push(report);
            }
            Err(error) if error.kind() == ErrorKind::InvalidArgument => return Err(Failure::Misuse(error.to_string())),
            Err(error) => problems.push(format!("{selector}: {error}")),
        }
    }
    if json {
        let reports = Vec::from_iter(reports.iter().map(to_json));
        output::print_json(&json!({"version": env!("CARGO_PKG_VERSION"), "reports": reports}))?;
    }
    if problems.is_empty() { Ok(()) } else { Err(Failure::Failed(problems.join("\n"))) }
}

fn tune(device: &Device, arguments: &Arguments) -> wgtensor::Result<Report> {
    let bar = output::progress(0);
    let options =
        Options::default().columns(&arguments.columns).store(!arguments.dry_run).quick_for_tests(arguments.quick);
    let options = arguments.budget.into_iter().fold(options, Options::budget);
    device.tune_with(options.progress(|done, total, step| {
        let message = format!("{}: {step}", device.info().selector);
        if bar.is_hidden() {
            output::note(format_args!("{done}/{total} {message}"));
        }
        bar.set_length(total as u64);
        bar.set_position(done as u64);
        bar.set_message(message);
    }))
}

fn reset(devices: &[Device], json: bool) -> Result {
    let mut entries = Vec::new();
    for device in devices {
        let removed = device.reset_tuning()?;
        entries.push(json!({"device": devices::to_json(device.info()), "removed": removed}));
        if !json {
            output::print(format_args!(
                "{device}: {}",
                if removed { "removed the stored row" } else { "no stored row" }
            ))?;
        }
    }
    if json { output::print_json(&json!({"version": env!("CARGO_PKG_VERSION"), "reset": entries})) } else { Ok(()) }
}

fn to_json(report: &Report) -> Value {
    let candidate = |candidate: &Candidate| {
        let (outcome, problem) = match &candidate.outcome {
            Outcome::Slow => ("slow", None),
            Outcome::Unsupported => ("unsupported", None),
            Outcome::Failed(problem) => ("failed", Some(problem)),
            _ => ("eligible", None),
        };
        let times_ms = Vec::from_iter(candidate.times.iter().copied().map(milliseconds));
        json!({"value": candidate.value, "outcome": outcome, "problem": problem, "times_ms": times_ms})
    };
    let column = |column: &Column| {
        json!({
            "name": column.name,
            "default": column.default,
            "chosen": column.chosen,
            "workloads": column.workloads,
            "candidates": Vec::from_iter(column.candidates.iter().map(candidate)),
            "notes": column.notes,
            "problems": column.problems,
        })
    };
    json!({
        "device": devices::to_json(&report.device),
        "cells": report.cells,
        "file": report.file.as_ref().map(|file| file.to_string_lossy()),
        "elapsed_ms": milliseconds(report.elapsed),
        "columns": Vec::from_iter(report.columns.iter().map(column)),
    })
}
