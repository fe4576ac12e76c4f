//! Holds every tensor op, on every target, to a reference that shares no code with the library.
//!
//! A trial is named `op::behaviour@target`, so `cargo test --test ops -- matmul` takes one op and
//! `-- @vulkan` one kind of device. `src/check/contract.rs` has each op's dtypes and tolerance.

mod arrange;
mod assign;
mod attention;
mod binary;
mod bounds;
mod chains;
mod channel_norm;
mod check;
mod contract;
mod conv;
mod create;
mod division;
mod einsum;
mod fft;
mod field_cases;
mod fusion;
mod halves;
mod huge;
mod index;
mod inspect;
mod kit;
mod large_products;
mod matmul;
mod norm;
mod order;
mod overwriting;
mod packed_copies;
mod paths;
mod pool;
mod pytorch;
mod reduce;
mod resize;
mod rope;
mod unary;
mod views;
mod weight;

fn main() -> std::process::ExitCode {
    let mut suite = test_support::Suite::default();
    create::register(&mut suite);
    views::register(&mut suite);
    weight::register(&mut suite);
    packed_copies::register(&mut suite);
    unary::register(&mut suite);
    binary::register(&mut suite);
    division::register(&mut suite);
    chains::register(&mut suite);
    fusion::register(&mut suite);
    halves::register(&mut suite);
    overwriting::register(&mut suite);
    reduce::register(&mut suite);
    order::register(&mut suite);
    index::register(&mut suite);
    arrange::register(&mut suite);
    assign::register(&mut suite);
    matmul::register(&mut suite);
    einsum::register(&mut suite);
    conv::register(&mut suite);
    large_products::register(&mut suite);
    pool::register(&mut suite);
    resize::register(&mut suite);
    norm::register(&mut suite);
    channel_norm::register(&mut suite);
    fft::register(&mut suite);
    rope::register(&mut suite);
    attention::register(&mut suite);
    bounds::register(&mut suite);
    inspect::register(&mut suite);
    pytorch::register(&mut suite);
    paths::register(&mut suite);
    field_cases::register(&mut suite);
    check::register(&mut suite);
    contract::register(&mut suite);
    huge::register(&mut suite);
    check_that_every_documented_op_has_trials(&mut suite);
    suite.run()
}

fn check_that_every_documented_op_has_trials(suite: &mut test_support::Suite) {
    let is_tested = |op: &str| {
        let (own, named) = (format!("{op}::"), format!("::{op}_"));
        suite.names().any(|name| name.starts_with(&own) || name.contains(&named))
    };
    let untested: Vec<&str> = kit::Contract::ops().filter(|op| !is_tested(op)).collect();
    suite.test("every_documented_op_has_trials", move || {
        assert!(untested.is_empty(), "{untested:?}");
        Ok(())
    });
}
