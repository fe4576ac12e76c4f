//! Tests how tensors, uniforms and override constants reach a kernel, and that a bad one gives an error that names it.

use test_support::{Outcome, Target};
use wgtensor::ErrorKind::{DType as WrongDType, DeviceMismatch, Index, InvalidArgument, Kernel as BadKernel, Shape};
use wgtensor::ndarray::s;
use wgtensor::{DType, Device, Kernel, Launch, Result, Tensor};

use super::{assert_fails, shader_with};

const ACCUMULATE: &str = "
    @group(3) @binding(7) var<storage> x: array<i32>;
    @group(0) @binding(9) var<storage, read_write> total: array<i32>;
    @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x < arrayLength(&total) { total[id.x] += x[id.x]; }
    }";

/// Computes `total += x` with the kernel [`ACCUMULATE`], for at most 64 elements.
fn accumulate(total: &mut Tensor, x: &Tensor) -> Result<()> {
    let launch = Kernel::from_wgsl(ACCUMULATE, "main")?.launch(x.device());
    launch.input("x", x).update("total", total).run([1, 1, 1]).map(drop)
}

/// The I32 tensor `0, 1, .., len - 1`.
fn count(len: usize, device: &Device) -> Result<Tensor> {
    Tensor::arange(0, len, 1, DType::I32, device)
}

pub fn a_bad_argument_is_an_error_that_names_it() -> Outcome {
    let source = "
        struct Params { a: u32, b: vec2f }
        struct List { count: u32, items: array<vec2u> }
        @group(0) @binding(0) var<uniform> params: Params;
        @group(0) @binding(1) var<storage> points: array<vec3f>;
        @group(0) @binding(2) var<storage, read_write> state: array<f32, 4>;
        @group(0) @binding(3) var<storage, read_write> list: List;
        @compute @workgroup_size(1) fn main() { state[0] = points[0].x + params.b.x + 1.0; }";
    let (kernel, device) = (Kernel::from_wgsl(source, "main")?, Device::cpu());
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &device).unwrap();
    let (points, mut state) = (zeros(&[2, 4], DType::F32), zeros(&[4], DType::F32));
    let foreign = points.to_device(&Device::builder().open("cpu")?)?;
    let mut check = |kind, name: &str, rest: &dyn Fn(Launch) -> Launch| {
        assert_fails(rest(kernel.launch(&device).update("state", &mut state)).run([1, 1, 1]), kind, &[name]);
    };
    let params = [0_u32; 4];
    check(InvalidArgument, "`points`", &|it| it.uniform("params", &params));
    check(InvalidArgument, "`params`", &|it| it.input("points", &points));
    check(InvalidArgument, "`pionts`", &|it| it.input("pionts", &points));
    check(InvalidArgument, "`points` is given twice", &|it| it.input("points", &points).input("points", &points));
    check(InvalidArgument, "`points`", &|it| it.output("points", [2, 4], DType::F32));
    check(InvalidArgument, "`params`", &|it| it.input("params", &points));
    check(InvalidArgument, "`list`", &|it| it.input("list", &points));
    check(WrongDType, "`points`", &|it| it.input("points", &zeros(&[2, 4], DType::I32)));
    check(WrongDType, "`list`", &|it| it.output("list", [12], DType::Bool));
    check(Shape, "`points`", &|it| it.input("points", &zeros(&[6], DType::F32)));
    check(Shape, "pad the last axis", &|it| it.input("points", &zeros(&[4, 3], DType::F32)));
    check(Shape, "`params`", &|it| it.uniform("params", &[0_u32; 3]));
    check(Shape, "`list`", &|it| it.output("list", [2], DType::U32));
    check(Shape, "`list`", &|it| it.output("list", [5], DType::U32));
    check(DeviceMismatch, "`points`", &|it| it.input("points", &foreign));
    assert_eq!(state.to_vec::<f32>()?, [0.0; 4]);

    let whole = || kernel.launch(&device).uniform("params", &params).input("points", &points);
    assert_fails(whole().output("state", [5], DType::F32).run([1, 1, 1]), Shape, &["`state`", "16", "20"]);
    whole().update("state", &mut state).output("list", [6], DType::U32).run([1, 1, 1])?;
    assert_eq!(state.to_vec::<f32>()?, [1.0, 0.0, 0.0, 0.0]);
    Ok(())
}

pub fn a_bad_constant_is_an_error_that_names_it() -> Outcome {
    let items = "@id(4) override size: u32; override scale = 2.0; var<workgroup> tile: array<u32, size>;";
    let (kernel, device) =
        (Kernel::from_wgsl(&shader_with(items, "y[i] = tile[0] + u32(scale) * size;"), "main")?, Device::cpu());
    let launch = || kernel.launch(&device).output("y", [64], DType::U32);
    let check = |launch: Launch, kind, mention| assert_fails(launch.run([1, 1, 1]), kind, &[mention]);
    check(launch(), InvalidArgument, "`size`");
    check(launch().constant("sise", 1), InvalidArgument, "`sise`");
    check(launch().constant("size", 1).constant("size", 1), InvalidArgument, "`size`");
    check(launch().constant("size", -1), WrongDType, "`size`");
    check(launch().constant("size", 1.5), WrongDType, "`size`");
    check(launch().constant("size", 1).constant("scale", f32::NAN), InvalidArgument, "`scale`");
    check(launch().constant("size", 0), BadKernel, "override");
    assert!(launch().constant("size", u32::MAX).run([1, 1, 1]).is_err());
    assert_eq!(launch().constant("size", 21).run([1, 1, 1])?[0].to_vec::<u32>()?[0], 42);
    Ok(())
}

pub fn views_are_made_contiguous(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let x = count(6, &device)?;
    let views = [
        x.reshape([2, 3])?.transpose(0, 1)?,
        x.narrow(0, 2, 3)?,
        x.narrow(0, 0, 3)?,
        x.slice(s![..;-2])?,
        x.narrow(0, 4, 1)?.broadcast_to([5])?,
        x.mul(3)?,
    ];
    for view in views {
        let mut total = view.clone();
        accumulate(&mut total, &view)?;
        assert_eq!((total.shape(), total.to_vec::<i32>()?), (view.shape(), view.mul(2)?.to_vec()?));
    }
    assert_eq!(x.to_vec::<i32>()?, [0, 1, 2, 3, 4, 5]);
    Ok(())
}

pub fn outputs_start_as_zeros_and_come_in_the_order_named(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let source = shader_with(
        "@group(0) @binding(1) var<storage, read_write> z: array<f32>;",
        "if i == 1u { y[i] += 7u; z[i] += 1.0; }",
    );
    let kernel = Kernel::from_wgsl(&source, "main")?;
    for _ in 0..2 {
        // Leave nonzero bytes in the memory pool's free buffers, which the outputs then reuse.
        drop([Tensor::ones([3], DType::I32, &device)?.eval()?, Tensor::ones([3], DType::I32, &device)?.eval()?]);
        let outputs =
            kernel.launch(&device).output("z", [3], DType::F32).output("y", [1, 2], DType::U32).run([1, 1, 1])?;
        assert_eq!(outputs[0].to_vec::<f32>()?, [0.0, 1.0, 0.0]);
        assert_eq!((outputs[1].shape(), outputs[1].to_vec::<u32>()?), (&[1, 2][..], vec![0, 7]));
    }
    Ok(())
}

pub fn an_update_is_in_place_unless_shared(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let mut total = count(3, &device)?;
    let doubled = total.mul(2)?;
    accumulate(&mut total, &doubled)?;
    assert_eq!((total.to_vec::<i32>()?, device.stats().copies_on_write), (vec![0, 3, 6], 0));

    let (clone, deferred) = (total.clone(), total.neg()?);
    accumulate(&mut total, &clone)?;
    assert_eq!((total.to_vec::<i32>()?, device.stats().copies_on_write), (vec![0, 6, 12], 1));
    assert_eq!((clone.to_vec::<i32>()?, deferred.to_vec::<i32>()?), (vec![0, 3, 6], vec![0, -3, -6]));
    Ok(())
}

pub fn array_length_is_that_of_the_tensor_not_its_buffer(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let items = "@group(0) @binding(1) var<storage> x: array<i32>;
        @group(0) @binding(2) var<storage, read_write> z: array<vec2f>;";
    let body = "if i == 0u { y[0] = 10u * arrayLength(&x); y[1] = arrayLength(&z); y[2] = arrayLength(&y); }";
    let (kernel, all) = (Kernel::from_wgsl(&shader_with(items, body), "main")?, count(5000, &device)?);
    for len in [0, 1, 5, 63, 4097] {
        let launch = kernel.launch(&device).input("x", &all.narrow(0, 0, len)?).output("y", [3], DType::U32);
        let outputs = launch.output("z", [len, 2], DType::F32).run([1, 1, 1])?;
        assert_eq!(outputs[0].to_vec::<u32>()?, [10 * len as u32, len as u32, 3]);
        assert_eq!(outputs[1].shape(), [len, 2]);
    }
    Ok(())
}

pub fn array_length_of_f16s_leaves_out_padding(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let items = "enable f16; @group(0) @binding(1) var<storage, read_write> h: array<f16>;";
    let kernel = Kernel::from_wgsl(&shader_with(items, "y[i] = arrayLength(&h);"), "main")?;
    for len in 0..4 {
        let launch = kernel.launch(&device).output("y", [64], DType::U32).output("h", [len], DType::F16);
        assert_eq!(launch.run([1, 1, 1])?[0].to_vec::<u32>()?, [len as u32; 64]);
    }
    Ok(())
}

pub fn a_bad_index_is_still_reported_after_a_kernel(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let x = count(3, &device)?;
    let through_a_kernel = || {
        let mut total = count(3, &device)?;
        accumulate(&mut total, &x.index_select(0, &x.add(1)?)?)?;
        total.to_vec::<i32>()
    };
    assert_fails(through_a_kernel(), Index, &["index_select"]);

    // The host knew that these indices were in range when it uploaded them. It must forget that once a kernel has
    // changed them.
    let mut indices = Tensor::from_slice(&[0, 1, 2], [3], &device)?;
    accumulate(&mut indices, &x)?;
    assert_fails(x.index_select(0, &indices).and_then(|picked| picked.to_vec::<i32>()), Index, &["4"]);
    Ok(())
}
