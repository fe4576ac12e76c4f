//! Tests which sources `Kernel::from_wgsl` accepts, and that it refuses the others with a clear error and in bounded
//! memory and stack.

use test_support::{Outcome, Target};
use wgtensor::{DType, ErrorKind, Kernel};

use super::{assert_fails, run, shader_with};

fn assert_refused(source: &str, mentions: &[&str]) {
    assert_fails(Kernel::from_wgsl(source, "main"), ErrorKind::Kernel, mentions);
}

pub fn an_error_shows_its_line_column_and_source() -> Outcome {
    let with =
        |line: &str| format!("enable f16, subgroups; // é\n@compute @workgroup_size(1) fn main() {{\n{line}\n}}");
    Kernel::from_wgsl(&with(""), "main")?;
    assert_refused(&with("  let a = nothing;"), &[":3:11", "let a = nothing;"]);
    assert_refused(&with("  let a = (1;"), &[":3:13", "let a = (1;"]);
    assert_refused(&with("  var a = 1u; let b = sqrt(a);"), &[":3:", "sqrt(a)"]);
    assert_refused(&shader_with("fn f() -> u32 { loop { break; } }", "y[i] = f();"), &[":1:", "return"]);
    assert_refused("", &["no entry point `main`"]);
    assert_fails(Kernel::from_wgsl(&with(""), "other"), ErrorKind::Kernel, &["`other`", "[\"main\"]"]);
    Ok(())
}

pub fn what_is_not_compute_on_buffers_is_refused_by_name() -> Outcome {
    for (items, body, mentions) in [
        (
            "@group(1) @binding(0) var photo: texture_2d<u32>;",
            "y[i] = textureDimensions(photo).x;",
            ["`photo`", "texture"],
        ),
        ("@group(1) @binding(0) var canvas: texture_storage_2d<r32uint, write>;", "", ["`canvas`", "texture"]),
        ("@group(1) @binding(0) var smoother: sampler;", "", ["`smoother`", "sampler"]),
        ("var<immediate> pushed: u32;", "y[i] = pushed;", ["`pushed`", "immediate"]),
        ("enable wgpu_ray_query;", "var ray: ray_query;", ["`ray`", "ray query"]),
        ("var<private> wide: u64;", "y[i] = u32(wide);", ["u64", "extension"]),
        ("var<workgroup> total: atomic<f32>;", "atomicAdd(&total, 1.0);", ["atomic", "not"]),
    ] {
        assert_refused(&shader_with(items, body), &mentions);
    }
    assert_refused("@fragment fn main() {}", &["fragment", "@compute"]);
    Ok(())
}

pub fn only_what_the_entry_point_reaches_matters(target: Target) -> Outcome {
    let others = "
        @group(0) @binding(0) var photo: texture_2d<f32>;
        @group(5) @binding(9) var<storage, read_write> spare: array<f32>;
        @group(7) @binding(999) var<uniform> tint: vec4f;
        override unset: f32;
        @fragment fn paint() -> @location(0) vec4f { return unset * tint * textureLoad(photo, vec2(0), 0); }
        // These are also the names of functions that the library's own shaders have.
        fn exp_float(x: f32) -> f32 { return x + 1.0; }
        // @identity
        fn opaque_to_driver_f32(x: f32, zero: u32) -> f32 { return 2.0 * x; }";
    let (source, device) =
        (shader_with(others, "y[i] = u32(opaque_to_driver_f32(exp_float(f32(i)), 0u));"), crate::open(target)?);
    assert_eq!(run(&source, 1, &device)?[..3], [2, 4, 6]);

    let launch =
        Kernel::from_wgsl(&source, "main")?.launch(&device).uniform("tint", &[0.0_f32; 4]).constant("unset", 1);
    let outputs = launch.output("spare", [2], DType::F32).output("y", [64], DType::U32).run([1, 1, 1])?;
    assert_eq!((outputs[0].to_vec::<f32>()?, outputs[1].to_vec::<u32>()?[0]), (vec![0.0; 2], 2));
    Ok(())
}

/// Concatenates `item(k, k - 1)` for `k` from 1 to `count`.
fn chain(count: usize, item: impl Fn(usize, usize) -> String) -> String {
    (1..=count).map(|k| item(k, k - 1)).collect()
}

/// A shader with a call chain `depth` functions deep. Each returns `body`, in which `f#` names the previous function.
fn calls(depth: usize, body: &str) -> String {
    let links = chain(depth, |k, last| {
        format!("fn f{k}(x: u32) -> u32 {{ return {}; }}\n", body.replace('#', &last.to_string()))
    });
    shader_with(&format!("fn f0(x: u32) -> u32 {{ return x; }}\n{links}"), &format!("y[i] = f{depth}(i);"))
}

/// A shader with one expression of `terms` additions.
fn sum(terms: usize) -> String {
    shader_with("", &format!("y[i] = i{};", " + 1u".repeat(terms)))
}

/// A shader with an `if`/`else if` chain of `count` branches.
fn branches(count: usize) -> String {
    shader_with("", &format!("{} {{ }}", chain(count, |k, _| format!("if i == {k}u {{ y[i] = i; }} else "))))
}

pub fn a_source_too_large_or_too_deep_is_refused() -> Outcome {
    let structs = format!(
        "struct S0 {{ a: u32 }}\n{}",
        chain(20, |k, last| format!("struct S{k} {{ a: S{last}, b: S{last} }}\n"))
    );
    for (source, mention) in [
        (shader_with(&" ".repeat(1 << 20), ""), "bytes"),
        (sum(100_000), "operators"),
        (branches(20_000), "`else`"),
        (branches(4000), "levels"),
        (calls(17_000, "f#(x)"), "16384 declarations"),
        (calls(3000, "f#(x)"), "levels"),
        (calls(100, "f#(x) + f#(x + 1u)"), "operations"),
        (shader_with(&structs, ""), "members"),
        (shader_with("", "var a: array<u32, 100000>; y[i] = a[i];"), "variables"),
        (shader_with("", &format!("y[i] = {}i{};", "(".repeat(5000), ")".repeat(5000))), "limit"),
        (shader_with("", &format!("{}{}", "{".repeat(5000), "}".repeat(5000))), "limit"),
    ] {
        assert_refused(&source, &[mention]);
    }
    Ok(())
}

pub fn consts_that_expand_too_far_are_refused() -> Outcome {
    let doubling = |count| chain(count, |k, last| format!("const a{k} = array(a{last}, a{last});\n"));
    let first = "const a0 = array(1u, 2u);\n";
    let (forwards, copies) = (format!("{first}{}", doubling(26)), chain(99, |k, _| format!("const b{k} = a14;")));
    let backwards: String = forwards.split_inclusive('\n').rev().collect();
    assert_refused(&shader_with(&forwards, ""), &["`const`s expand", "line 20"]);
    assert_refused(&shader_with(&backwards, ""), &["`const`s expand", "line 8"]);
    assert_refused(&shader_with("", &forwards), &["`const`s expand"]);
    assert_refused(&shader_with(&format!("{first}{}{copies}", doubling(14)), ""), &["`const`s expand"]);
    let table = format!("{first}{}", doubling(14));
    assert_refused(&shader_with(&table, &chain(99, |k, _| format!("let b{k} = a14[0];"))), &["`const`s expand"]);
    assert_refused(
        &shader_with(&(table + &chain(99, |k, _| format!("var<private> b{k} = a14;"))), ""),
        &["`const`s expand"],
    );

    let scalars = chain(30, |k, last| format!("const s{k} = s{last} + s{last};"));
    let source =
        shader_with(&format!("{scalars} const s0 = 1u; {first}{}", doubling(2)), "y[i] = s30 + a2[1][0][i % 2u];");
    assert_eq!(run(&source, 1, &Target::Cpu.open()?)?[1], (1 << 30) + 2);
    Ok(())
}

#[cfg(target_os = "linux")]
pub fn a_source_past_a_limit_is_refused_in_little_memory() -> Outcome {
    use test_support::{Suite, footprint};

    let compile = |path: &std::path::Path| Kernel::from_wgsl(&std::fs::read_to_string(path).unwrap(), "main").map(drop);
    if let Some(outcome) = footprint::serve(compile) {
        return outcome;
    }
    let table = format!("const table = array<u32, 2000>({});", "1u,".repeat(2000));
    let variables_and_functions = chain(20_000, |k, _| format!("var<private> v{k}: u32; fn f{k}() {{}}"));
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("kernel.wgsl");
    for (source, mention) in [
        (sum(100_000), "operators"),
        (branches(20_000), "`else`"),
        (shader_with(&table, &"y[i] += table[0];".repeat(50_000)), "`const`s expand"),
        (shader_with(&variables_and_functions, ""), "declarations"),
        (calls(100, "f#(x) + f#(x + 1u)"), "operations"),
        (shader_with("", "var a: array<u32, 100000000>; y[i] = a[i];"), "variables"),
    ] {
        std::fs::write(&path, source)?;
        footprint::of(Suite::name_of(&a_source_past_a_limit_is_refused_in_little_memory), &path)?
            .assert_refused(&["Kernel", mention], 32);
    }
    Ok(())
}

pub fn what_naga_lacks_is_refused() -> Outcome {
    for space in ["storage", "workgroup", "uniform"] {
        assert_refused(&shader_with(&format!("fn f(p: ptr<{space}, u32>) {{}}"), ""), &["pointer", "can't be passed"]);
    }
    assert_refused(&shader_with("enable subgroups;", "y[i] = u32(subgroupElect());"), &["subgroupElect"]);
    Ok(())
}

pub fn the_deepest_source_allowed_needs_no_deep_stack(target: Target) -> Outcome {
    let device = target.open()?;
    let third = move || [sum(4000), calls(250, "f#(x) + 1u"), branches(250)].map(|it| run(&it, 1, &device).unwrap()[2]);
    assert_eq!(std::thread::Builder::new().stack_size(512 << 10).spawn(third)?.join().unwrap(), [4002, 252, 2]);
    Ok(())
}

pub fn a_byte_order_mark_is_skipped() -> Outcome {
    assert_eq!(run(&shader_with("\u{feff}enable subgroups;", "y[i] = i;"), 1, &Target::Cpu.open()?)?[9], 9);
    Ok(())
}

pub fn a_size_below_that_of_an_aligned_struct_is_refused() -> Outcome {
    let items = "struct A { @align(16) v: u32 } struct B { a: u32, b: A } struct C { @size(24) inner: B }";
    assert_fails(
        Kernel::from_wgsl(&shader_with(items, ""), "main"),
        ErrorKind::Kernel,
        &["`inner` in `C`", "32 bytes"],
    );
    Ok(())
}

pub fn a_misused_cooperative_matrix_is_refused() -> Outcome {
    let items = "enable f16, wgpu_cooperative_matrix; alias Sums = coop_mat8x8<f32, C>; var<private> own: array<f32, 64>; \
        var<workgroup> one: f32; var<workgroup> triples: array<vec3f, 64>; var<workgroup> m: array<f32, 64>; \
        var<workgroup> whole: Sums;";
    let product = |a, b| format!("var c = coopMultiplyAdd(coop_mat{a}, A>(), coop_mat{b}, B>(), Sums());");
    for (body, words) in [
        ("coopStore(Sums(), &own[0]);".into(), ["an item of an array", "line 3"]),
        ("coopStore(Sums(), &one);".into(), ["an item of an array", "line 3"]),
        ("coopStore(Sums(), &triples[0]);".into(), ["an item of an array", "line 3"]),
        ("coopStore(Sums(), &m[0], 8.0f);".into(), ["the stride", "line 3"]),
        ("whole = Sums();".into(), ["cannot hold a cooperative matrix", "line 1"]),
        (product("16x16<f32", "16x16<f32"), ["of one size", "line 3"]),
        (product("8x8<f16", "8x8<f32"), ["factors of one type", "line 3"]),
    ] {
        assert_fails(Kernel::from_wgsl(&shader_with(items, &body), "main"), ErrorKind::Kernel, &words);
    }
    let narrow = shader_with(items, "coopStore(Sums(), &m[0]);").replace("(64)", "(8, 8)");
    assert_fails(Kernel::from_wgsl(&narrow, "main"), ErrorKind::Kernel, &["8 invocations", "a multiple of 32"]);
    Ok(())
}
