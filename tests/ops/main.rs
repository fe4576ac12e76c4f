//! Holds every tensor op, on every target, to a reference that shares no code with the library.
//!
//! A trial is named `op::behaviour@target`, so `cargo test --test ops -- matmul` takes one op and
//! `-- @vulkan` one kind of device. `docs/ops.md` supplies each op's dtypes and tolerance.

#![allow(dead_code)] // Some families of ops are not registered yet.

#[path = "../support/mod.rs"]
mod support;

mod assign;
mod attention;
mod binary;
mod chains;
mod channel_norm;
mod create;
mod fusion;
mod inspect;
mod kit;
mod matmul;
mod norm;
mod reduce;
mod unary;
mod views;

fn main() -> std::process::ExitCode {
    let mut suite = support::Suite::default();
    create::register(&mut suite);
    views::register(&mut suite);
    unary::register(&mut suite);
    binary::register(&mut suite);
    chains::register(&mut suite);
    fusion::register(&mut suite);
    reduce::register(&mut suite);
    assign::register(&mut suite);
    matmul::register(&mut suite);
    norm::register(&mut suite);
    channel_norm::register(&mut suite);
    attention::register(&mut suite);
    inspect::register(&mut suite);
    suite.run()
}
