//! ONNX models: loading, running, operators and rewrites.

mod control_flow;
mod exports;
mod field_cases;
mod kit;
mod limits;
#[cfg(target_os = "linux")]
mod load_memory;
mod loader;
mod loading;
mod names;
mod node_cases;
mod operators;
mod random_operators;
mod real_models;
mod refusals;
mod resize;
mod rewrites;
#[cfg(target_os = "linux")]
mod run_memory;
mod running;
mod sequences;
mod warm_up;

fn main() -> std::process::ExitCode {
    let mut suite = test_support::Suite::for_any_gpu();
    control_flow::register(&mut suite);
    exports::register(&mut suite);
    field_cases::register(&mut suite);
    limits::register(&mut suite);
    #[cfg(target_os = "linux")]
    load_memory::register(&mut suite);
    loader::register(&mut suite);
    loading::register(&mut suite);
    names::register(&mut suite);
    refusals::register(&mut suite);
    resize::register(&mut suite);
    #[cfg(target_os = "linux")]
    run_memory::register(&mut suite);
    running::register(&mut suite);
    sequences::register(&mut suite);
    random_operators::register(&mut suite);
    warm_up::register(&mut suite);
    real_models::register(&mut suite);
    rewrites::register(&mut suite);
    node_cases::register(&mut suite);
    operators::register(&mut suite);
    suite.run()
}
