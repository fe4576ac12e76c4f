//! Tests WGSL's rule on aliased pointer arguments: two pointers to one variable are refused if one is written and the
//! other is used. Calls that the rule allows must give the same result on every backend.

use test_support::{Outcome, Target};
use wgtensor::{ErrorKind, Kernel};

use super::{assert_fails, run, shader_with};

/// Functions that read and write through their pointers in each combination. They are all on one line, so that the line
/// numbers in errors are easy to predict.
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

/// A shader that runs `calls` on its line 4. `z` is zero in the first workgroup, but is not a constant.
fn calling(calls: &str) -> String {
    shader_with(FUNCTIONS, &format!("var v = array(3u, 4u); let z = i / 64u;\n{calls}"))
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
