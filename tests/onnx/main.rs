//! ONNX models: loading, running, operators and rewrites.

#[path = "../support/mod.rs"]
mod support;

mod graphs;
mod node_cases;

fn main() -> std::process::ExitCode {
    let mut suite = support::Suite::default();
    node_cases::add(&mut suite);
    suite.run()
}
