//! ONNX models: loading, running, operators and rewrites.

#[path = "../support/mod.rs"]
mod support;

mod control_flow;
mod field_cases;
mod graphs;
mod kit;
#[cfg(target_os = "linux")]
mod load_memory;
mod loading;
mod node_cases;
mod refusals;
mod running;

fn main() -> std::process::ExitCode {
    let mut suite = support::Suite::default();
    control_flow::register(&mut suite);
    field_cases::register(&mut suite);
    #[cfg(target_os = "linux")]
    load_memory::register(&mut suite);
    loading::register(&mut suite);
    refusals::register(&mut suite);
    running::register(&mut suite);
    node_cases::add(&mut suite);
    suite.run()
}
