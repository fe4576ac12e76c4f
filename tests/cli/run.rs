//! Tests `wgtensor run` on small ONNX models: how it reads inputs, writes outputs, reports mistakes and obeys its
//! flags.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;
use test_support::graphs::{Graph, code, node};
use test_support::machine::Machine;
use test_support::{Outcome, Stop, Suite, Target, fail, tests, tests_on};
use wgtensor::io::{load_npy, save_npy};
use wgtensor::{DType, Device, Element, Tensor};

use crate::binary::{PROGRAM, Printed, RunCommand, assert_says, keys};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::Cpu, Target::Vulkan]; outputs_are_written_by_number_in_the_models_order);
    tests!(suite;
        without_a_folder_the_outputs_are_printed_and_nothing_is_written,
        with_no_input_given_the_inputs_are_described,
        a_model_that_needs_no_input_runs_and_bf16_is_saved_as_f32,
        a_bf16_input_is_read_from_f32,
        an_input_is_read_however_it_is_typed,
        each_mistake_is_named_with_its_exit_code,
        the_counts_are_of_one_run_however_many_are_timed,
        the_trace_is_chrome_json_and_shows_that_no_tuned_is_obeyed,
        portable_makes_f64_fall_back_and_no_fallback_refuses_that,
        the_threads_flag_sets_the_number_of_workers,
    );
}

/// A working folder with `m.onnx` in it.
struct Folder(TempDir);

impl Folder {
    fn new(graph: Graph) -> Outcome<Self> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("m.onnx"), graph.model(17))?;
        Ok(Self(folder))
    }

    /// A model and its two inputs. The outputs are not in alphabetical order, and the first one's name looks like a
    /// path.
    fn with_two_outputs() -> Outcome<Self> {
        let graph = Graph::default()
            .input("x", DType::F32, &["batch", "2"])
            .input("shift", DType::F32, &["2"])
            .constant("w", &[1.0_f32, 2.0, 3.0, 4.0], &[2, 2])
            .op("MatMul", &["x", "w"], "z/../product")
            .op("Add", &["x", "shift"], "a_sum")
            .shaped_output("z/../product", DType::F32, &["batch", "2"])
            .output("a_sum", DType::F32);
        Self::new(graph)?.saving("x.npy", &[1.0_f32, 10.0], &[1, 2])?.saving("shift.npy", &[0.5_f32, -1.0], &[2])
    }

    /// Adds an npy file to the folder.
    fn saving<T: Element>(self, file: &str, values: &[T], shape: &[usize]) -> Outcome<Self> {
        save_npy(self.0.path().join(file), &Tensor::from_slice(values, shape, &Device::cpu())?)?;
        Ok(self)
    }

    fn read<T: Element>(&self, file: &str) -> Outcome<Vec<T>> {
        Ok(load_npy(self.0.path().join(file), &Device::cpu())?.to_vec()?)
    }

    fn command<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Command {
        let mut command = Command::new(PROGRAM);
        command.current_dir(&self.0).env("HOME", self.0.path()).env("USERPROFILE", self.0.path());
        command.arg("run").args(arguments);
        command
    }

    /// Runs `wgtensor run` in the folder, on the CPU unless the arguments name a device.
    fn run(&self, arguments: &str) -> Outcome<Printed> {
        on_the_cpu().capture(&mut self.command(arguments.split(' ')))
    }
}

fn on_the_cpu() -> Machine {
    Machine::THIS.with("WGTENSOR_DEVICE", "cpu")
}

/// The arguments that run the model of [`Folder::with_two_outputs`].
const MODEL_AND_INPUTS: &str = "m.onnx --input x=x.npy --input shift=shift.npy";

fn outputs_are_written_by_number_in_the_models_order(target: Target) -> Outcome {
    let (folder, device) = (Folder::with_two_outputs()?, target.selector()?);
    let report = folder
        .run(&format!("{MODEL_AND_INPUTS} --device {device} --output-dir out/put --json"))?
        .exits_with(0)?
        .json()?;
    assert_eq!(folder.read::<f32>("out/put/0.npy")?, [31.0, 42.0]);
    assert_eq!(folder.read::<f32>("out/put/1.npy")?, [1.5, 9.0]);
    assert_eq!(keys(&report), "device fallbacks first_ms launches load_ms median_ms outputs peak_bytes reason runs");
    let output = |name, file| json!({"name": name, "file": std::path::Path::new("out/put").join(file), "dtype": "F32", "shape": [1, 2]});
    assert_eq!(report["outputs"], json!([output("z/../product", "0.npy"), output("a_sum", "1.npy")]));
    assert_eq!((&report["device"], &report["fallbacks"]), (&json!(device), &json!(0)));
    for key in ["load_ms", "first_ms", "median_ms", "launches", "peak_bytes"] {
        assert!(report[key].as_f64() > Some(0.0), "{key} in {report}");
    }
    Ok(())
}

fn without_a_folder_the_outputs_are_printed_and_nothing_is_written() -> Outcome {
    let folder = Folder::with_two_outputs()?;
    let printed = folder.run(MODEL_AND_INPUTS)?.exits_with(0)?;
    assert_says(&printed.stdout, &["z/../product: F32 [1, 2]", "31", "42", "median of", "WGTENSOR_DEVICE"]);
    assert_eq!(printed.stderr, "");
    assert!(folder.run(&format!("{MODEL_AND_INPUTS} --json"))?.json()?["outputs"][0]["file"].is_null());
    assert_eq!(fs::read_dir(&folder.0)?.count(), 3);
    Ok(())
}

fn with_no_input_given_the_inputs_are_described() -> Outcome {
    let folder = Folder::with_two_outputs()?;
    let printed = folder.run("m.onnx")?.exits_with(2)?;
    assert_says(&printed.stdout, &["Inputs:\n  x: F32 [batch, 2]\n  shift: F32 [2]\nOutputs:"]);
    assert_says(&printed.stderr, &["--input x=FILE.npy --input shift=FILE.npy"]);
    let described = folder.run("m.onnx --json")?.exits_with(2)?.json()?;
    assert_eq!(described["inputs"][0], json!({"name": "x", "dtype": "F32", "shape": ["batch", 2]}));
    Ok(())
}

fn a_model_that_needs_no_input_runs_and_bf16_is_saved_as_f32() -> Outcome {
    let cast = node("Cast", &["w"], &["y"]).int("to", code(DType::BF16));
    let folder =
        Folder::new(Graph::default().constant("w", &[1.5_f32, -3.0], &[2]).node(cast).output("y", DType::BF16))?;
    assert_says(&folder.run("m.onnx -o .")?.exits_with(0)?.stderr, &["no BF16", "F32"]);
    assert_eq!(folder.read::<f32>("0.npy")?, [1.5, -3.0]);
    Ok(())
}

fn a_bf16_input_is_read_from_f32() -> Outcome {
    let graph = Graph::default().any_input("x", DType::BF16).op("Add", &["x", "x"], "y").output("y", DType::BF16);
    let folder = Folder::new(graph)?.saving("x.npy", &[1.501_f32], &[1])?.saving("ints.npy", &[1_i64], &[1])?;
    assert_says(&folder.run("m.onnx -i x.npy -o .")?.exits_with(0)?.stderr, &["x.npy are rounded"]);
    assert_eq!(folder.read::<f32>("0.npy")?, [3.0]);
    assert_says(&folder.run("m.onnx -i ints.npy")?.exits_with(1)?.stderr, &["int64", "astype(\"float32\")"]);
    Ok(())
}

fn an_input_is_read_however_it_is_typed() -> Outcome {
    let cases: [(&str, &[&str]); 3] = [
        ("x", &["x=x.npy", " x = x.npy\r", "'x=x.npy'", "\"x\"=\"x.npy\"", "x=“x.npy”", "x=~/x.npy", "x.npy"]),
        ("x", &["x=lr=0.1 é.npy", "lr=0.1 é.npy"]),
        ("onnx::a=b:0", &["onnx::a=b:0=x.npy", "onnx::a=b:0=lr=0.1 é.npy"]),
    ];
    for (name, spellings) in cases {
        let graph = Graph::default().any_input(name, DType::F32).op("Add", &[name, name], "y").output("y", DType::F32);
        let folder = Folder::new(graph)?.saving("x.npy", &[2.0_f32], &[1])?.saving("lr=0.1 é.npy", &[2.0_f32], &[1])?;
        for spelling in spellings {
            on_the_cpu().capture(&mut folder.command(["m.onnx", "--input", spelling, "-o", "."]))?.exits_with(0)?;
            assert_eq!(folder.read::<f32>("0.npy")?, [4.0], "{spelling:?}");
            fs::remove_file(folder.0.path().join("0.npy"))?;
        }
    }
    Ok(())
}

fn each_mistake_is_named_with_its_exit_code() -> Outcome {
    let folder = Folder::with_two_outputs()?.saving("doubles.npy", &[1.0_f64, 2.0], &[2])?;
    let cases: [(&str, i32, &[&str]); 14] = [
        ("m.onnx -i x.npy", 2, &["NAME=FILE.npy", "\"shift\""]),
        ("m.onnx -i x=", 2, &["NAME=FILE.npy"]),
        ("m.onnx -i x=x.npy -i x=x.npy", 2, &["twice"]),
        ("m.onnx -i x=x.npy,shift=shift.npy", 2, &["one --input"]),
        ("m.onnx --device vulcan", 2, &["vulcan", "vulkan:N"]),
        ("m.onnx --repeat 0", 2, &["--repeat"]),
        ("m.onnx --threads 0", 2, &["--threads"]),
        ("m.onnx --device gpu:99", 1, &["gpu:99", "wgtensor doctor"]),
        ("absent.onnx", 1, &["absent.onnx"]),
        ("m.onnx -i x=x.npy", 1, &["shift: F32 [2]"]),
        (
            "m.onnx -i x=x.npy -i shift=doubles.npy",
            1,
            &["doubles.npy holds float64", "shift: F32 [2]", "astype(\"float32\")"],
        ),
        ("x.npy", 1, &["not an ONNX model", "npy file"]),
        ("m.onnx -i x=absent.npy", 1, &["absent.npy"]),
        ("m.onnx -i x=x.npy -i shift=shift.npy -o x.npy/out", 1, &["cannot make the folder x.npy"]),
    ];
    for (arguments, code, phrases) in cases {
        let printed = folder.run(arguments)?.exits_with(code)?;
        assert_says(&printed.stderr, phrases);
        assert_eq!(printed.stdout, "");
    }
    Ok(())
}

fn the_counts_are_of_one_run_however_many_are_timed() -> Outcome {
    let folder = Folder::with_two_outputs()?;
    for runs in [1, 4] {
        let report = folder.run(&format!("{MODEL_AND_INPUTS} --json --repeat {runs}"))?.exits_with(0)?.json()?;
        assert_eq!((&report["runs"], &report["launches"]), (&json!(runs), &json!(2)));
    }
    Ok(())
}

fn the_trace_is_chrome_json_and_shows_that_no_tuned_is_obeyed() -> Outcome {
    let folder = Folder::with_two_outputs()?;
    for (option, is_tuned) in [("", true), (" --no-tuned", false)] {
        assert_says(
            &folder.run(&format!("{MODEL_AND_INPUTS} --trace t.json{option}"))?.exits_with(0)?.stdout,
            &["matmul"],
        );
        let trace: Value = serde_json::from_slice(&fs::read(folder.0.path().join("t.json"))?)?;
        let events = trace["traceEvents"].as_array().unwrap();
        let products: Vec<&Value> = events.iter().filter(|event| event["name"] == "matmul").collect();
        assert_eq!(json!([products.len(), products[0]["ph"], products[0]["args"]["tuned"]]), json!([1, "X", is_tuned]));
    }
    Ok(())
}

fn portable_makes_f64_fall_back_and_no_fallback_refuses_that() -> Outcome {
    let graph = Graph::default().any_input("x", DType::F64).op("Add", &["x", "x"], "y").output("y", DType::F64);
    let folder = Folder::new(graph)?.saving("x.npy", &[0.1_f64], &[1])?;
    let arguments = format!("m.onnx -i x.npy -d {} --portable --json -o .", Target::Vulkan.selector()?);
    assert_eq!(folder.run(&arguments)?.exits_with(0)?.json()?["fallbacks"], 1);
    assert_eq!(folder.read::<f64>("0.npy")?, [0.2]);
    assert_says(&folder.run(&format!("{arguments} --no-fallback"))?.exits_with(1)?.stderr, &["F64"]);
    Ok(())
}

fn the_threads_flag_sets_the_number_of_workers() -> Outcome {
    if !cfg!(target_os = "linux") {
        return Err(Stop::NotBuilt("only Linux lists a process's threads in /proc".into()));
    }
    let folder = Folder::with_two_outputs()?;
    let mut command = folder.command(MODEL_AND_INPUTS.split(' ').chain(["--threads", "5", "--repeat", "100000000"]));
    let _scratch = on_the_cpu().prepare(command.stdout(Stdio::null()))?;
    let (mut child, start) = (command.spawn()?, Instant::now());
    let tasks = format!("/proc/{}/task", child.id());
    let is_worker =
        |task: &fs::DirEntry| fs::read(task.path().join("comm")).is_ok_and(|name| name.starts_with(b"wgtensor-"));
    let mut workers = 0;
    while workers < 5 && start.elapsed() < Duration::from_secs(60) && child.try_wait()?.is_none() {
        std::thread::sleep(Duration::from_millis(10));
        workers = fs::read_dir(&tasks).into_iter().flatten().flatten().filter(is_worker).count();
    }
    child.kill()?;
    child.wait()?;
    if workers == 5 { Ok(()) } else { fail(format!("it had {workers} workers")) }
}
