//! Tests that structs in buffers have the offsets, alignment and padding that WGSL specifies, and that `arrayLength`
//! agrees.

use half::f16;
use test_support::{Outcome, Target};
use wgtensor::{DType, Kernel, Tensor};

/// A shader that is generic over a scalar type `T` of `BYTES` bytes. Counted in scalars, its layout is the same for
/// every `T`.
const STRUCTS: &str = "
    struct Item { a: T, v: vec3<T>, b: T, @size(3 * BYTES) c: T, d: T, @align(8 * BYTES) m: mat2x3<T> }
    struct All { count: T, pair: vec2<T>, list: array<vec3<T>, 3>, items: array<Item> }
    @group(0) @binding(0) var<uniform> given: Item;
    @group(0) @binding(1) var<storage, read_write> data: All;
    @compute @workgroup_size(1) fn main() {
        data.count = T(arrayLength(&data.items));
        data.pair = data.pair.yx;
        data.list[1] = data.list[0].zyx;
        data.items[0] = given;
        data.items[1] = Item(1, vec3<T>(2), 3, 4, 5, mat2x3(vec3<T>(6), given.m[1]));
    }";

/// Runs [`STRUCTS`] after `prelude`, which defines `T` and `BYTES`.
///
/// The uniform `given` holds 100, 101, .. and the buffer starts as 200, 201, .., so each value shows where it came
/// from. A 0 in `expected` marks a scalar that must keep its old value, such as padding.
fn check_structs(target: Target, prelude: &str, dtype: DType, given: &impl bytemuck::Pod) -> Outcome {
    let expected = [
        &[2, 0, 203, 202, 204, 205, 206, 0, 206, 205, 204, 0, 0, 0, 0, 0][..],
        &[100, 0, 0, 0, 104, 105, 106, 107, 108, 0, 0, 111, 0, 0, 0, 0, 116, 117, 118, 0, 120, 121, 122, 0],
        &[1, 0, 0, 0, 2, 2, 2, 3, 4, 0, 0, 5, 0, 0, 0, 0, 6, 6, 6, 0, 120, 121, 122, 0],
    ];
    let expected = expected.concat().into_iter().zip(200..).map(|(new, old)| if new == 0 { old } else { new });
    let (device, kernel) = (crate::open(target)?, Kernel::from_wgsl(&format!("{prelude}{STRUCTS}"), "main")?);
    let mut data = Tensor::arange(200, 264, 1, dtype, &device)?;
    kernel.launch(&device).uniform("given", given).update("data", &mut data).run([1; 3])?;
    assert_eq!(data.cast(DType::I32)?.to_vec::<i32>()?, Vec::from_iter(expected));
    Ok(())
}

fn counting() -> [f32; 24] {
    std::array::from_fn(|k| 100.0 + k as f32)
}

pub fn structs_have_the_layout_of_wgsl(target: Target) -> Outcome {
    check_structs(target, "alias T = f32; const BYTES = 4;", DType::F32, &counting())
}

pub fn f16_structs_have_the_layout_of_wgsl(target: Target) -> Outcome {
    check_structs(target, "enable f16; alias T = f16; const BYTES = 2;", DType::F16, &counting().map(f16::from_f32))
}

pub fn align_and_size_hold_at_every_depth(target: Target) -> Outcome {
    // Sizes in 4-byte words: `Outer` has 8, `Wide` 4 and `Deep` 48. The items of `Tailed` start at word 4. Each input
    // word holds its own index, so each value read is its offset.
    let source = "
        const WORD = 4;
        alias Renamed = Inner;
        struct Outer { a: f32, inner: Renamed }
        struct Inner { /* @align(64) not: this */ @ align (4 * WORD,) v: f32 }
        struct Wide { @size(12) a: f32, b: f32 }
        struct Deep { a: f32, wide: array<Wide, 2>, pairs: array<array<Outer, 2>, 2>, last: f32 }
        struct Tailed { head: f32, items: array<Inner> }
        @group(0) @binding(0) var<storage> x: array<Outer>;
        @group(0) @binding(1) var<storage> deep: array<Deep>;
        @group(0) @binding(2) var<storage> tailed: Tailed;
        @group(0) @binding(3) var<uniform> given: Outer;
        @group(0) @binding(4) var<storage, read_write> found: array<f32, 10>;
        @group(0) @binding(5) var<storage, read_write> copies: array<Outer, 2>;
        var<workgroup> relay: Outer;
        override second = 0;
        @compute @workgroup_size(1) fn main() {
            let whole = deep[second];
            found = array(
                x[0].inner.v, x[second].inner.v, f32(arrayLength(&x)), given.inner.v,
                whole.wide[1].b, whole.pairs[1][second].inner.v, deep[0].last,
                tailed.items[second].v, f32(arrayLength(&tailed.items)), deep[1].a,
            );
            relay = x[2];
            copies = array(relay, Outer(7, Inner(9)));
        }";
    let (device, kernel) = (crate::open(target)?, Kernel::from_wgsl(source, "main")?);
    let (words, given) =
        (Tensor::arange(0, 96, 1, DType::F32, &device)?, std::array::from_fn::<f32, 8, _>(|k| k as f32));
    let launch = ["x", "deep", "tailed"].iter().fold(kernel.launch(&device), |launch, name| launch.input(name, &words));
    let launch = launch.uniform("given", &given).constant("second", 1).output("found", [10], DType::F32);
    let outputs = launch.output("copies", [16], DType::F32).run([1; 3])?;
    assert_eq!(outputs[0].cast(DType::I32)?.to_vec::<i32>()?, [4, 12, 12, 4, 56, 88, 44, 8, 23, 48]);
    assert_eq!(outputs[1].cast(DType::I32)?.to_vec::<i32>()?, [16, 0, 0, 0, 20, 0, 0, 0, 7, 0, 0, 0, 9, 0, 0, 0]);
    Ok(())
}

pub fn an_odd_number_of_f16s_keeps_its_length(target: Target) -> Outcome {
    let source = "
        enable f16;
        @group(0) @binding(0) var<storage> x: array<f16>;
        @group(0) @binding(1) var<storage, read_write> y: array<f16>;
        @compute @workgroup_size(8) fn main(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&y) { y[id.x] = 0.5h * x[arrayLength(&x) - 1u - id.x]; }
        }";
    let (device, kernel) = (crate::open(target)?, Kernel::from_wgsl(source, "main")?);
    let x = Tensor::arange(0, 21, 1, DType::F16, &device)?;
    let y = kernel.launch(&device).input("x", &x).output("y", [21], DType::F16).run([3, 1, 1])?;
    assert_eq!(y[0].cast(DType::F32)?.to_vec::<f32>()?, Vec::from_iter((0..21_u8).rev().map(|k| f32::from(k) / 2.0)));
    Ok(())
}

pub fn uniforms_may_be_many_and_large(target: Target) -> Outcome {
    let source = "
        @group(0) @binding(5) var<uniform> table: array<vec4u, 512>;
        @group(2) @binding(0) var<uniform> stride: u32;
        @group(1) @binding(3) var<uniform> offset: vec2u;
        @group(3) @binding(9) var<storage, read_write> out: array<u32, 4>;
        @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) k: u32) {
            out[k] = table[k * stride][k] + offset.y;
        }";
    let (device, kernel) = (crate::open(target)?, Kernel::from_wgsl(source, "main")?);
    let table: [u32; 2048] = std::array::from_fn(|k| k as u32);
    let launch =
        kernel.launch(&device).uniform("table", &table).uniform("stride", &170_u32).uniform("offset", &[0_u32, 9]);
    assert_eq!(launch.output("out", [4], DType::U32).run([1; 3])?[0].to_vec::<u32>()?, [9, 690, 1371, 2052]);
    Ok(())
}
