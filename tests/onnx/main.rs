//! ONNX models: loading, running, operators and rewrites.

#[path = "../support/mod.rs"]
mod support;

mod graphs;

fn main() -> std::process::ExitCode {
    let suite = support::Suite::default();
    suite.run()
}
