//! Pointer arguments: those that alias are refused, and the rest mean the same everywhere.

use test_support::{Outcome, Target};
use wgtensor::{ErrorKind, Kernel};

use super::{around, assert_fails, run};

const FUNCTIONS: &str = "var<private> a: array<u32, 2>; \
    fn add(p: ptr<function, u32>, q: ptr<function, u32>) { *p += *q; } \
    fn relay(p: ptr<function, u32>, q: ptr<function, u32>) { if true { add(q, p); } } \
    fn sum(p: ptr<function, u32>, q: ptr<function, u32>) -> u32 { return *p + *q; } \
    fn set_first(p: ptr<function, u32>, q: ptr<function, u32>) { *p = 9u; } \
    fn peek() -> u32 { return a[0]; } \
    fn poke() { a[0] = 7u; } \
    fn write_and_peek(p: ptr<private, u32>) { *p = peek(); } \
    fn read_and_poke(p: ptr<private, u32>) -> u32 { poke(); return *p; } \
    fn read_and_peek(p: ptr<private, u32>) -> u32 { return *p + peek(); } \
    fn only_poke(p: ptr<private, u32>) { poke(); }";

fn calling(calls: &str) -> String {
    around(FUNCTIONS, &format!("var v = array(3u, 4u); let z = i / 64u;\n{calls}"))
}

pub fn aliased_arguments_are_refused_by_line() -> Outcome {
    for (call, callee) in [
        ("add(&v[z], &v[0]);", "`add`"),
        ("let p = &v[1]; relay(&v[0], p);", "`relay`"),
        ("write_and_peek(&a[z]);", "`write_and_peek`"),
        ("if z == 0u { y[i] = read_and_poke(&a[z]); }", "`read_and_poke`"),
    ] {
        assert_fails(Kernel::from_wgsl(&calling(call), "main"), ErrorKind::Kernel, &["line 4", callee]);
    }
    Ok(())
}

pub fn arguments_may_share_a_variable_that_is_only_read_or_has_one_user(target: Target) -> Outcome {
    let calls = "set_first(&v[z], &v[0]); only_poke(&a[z]); y[i] = 100u * sum(&v[z], &v[1]) + read_and_peek(&a[z]);";
    assert_eq!(run(&calling(calls), 1, &crate::open(target)?)?, [1314; 64]);
    Ok(())
}
