//! The host memory that a run takes, on a device that has a `memory_limit`.

use std::path::Path;

use test_support::graphs::{Graph, Node, node};
use test_support::{Outcome, Suite, Target, footprint, tests_on};
use wgtensor::{DType, Device, ErrorKind, PadMode, Resize, Result, Tensor};

use crate::kit::{Load, assert_refused, x_to_y, y_of};

const LIMIT: u64 = 16 << 20;
/// A table of this length takes 400 MB or more.
const LONG: i64 = 100_000_000;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; no_table_on_the_host_outgrows_the_limit, shape_arithmetic_fits_under_a_small_limit);
    tests_on!(suite, [Target::Cpu]; only_weights_that_an_op_can_read_packed_are_packed);
}

fn only_weights_that_an_op_can_read_packed_are_packed(target: Target) -> Outcome {
    const LEN: usize = 16 * 1024;
    let with = |name: &str, shape: &[usize]| x_to_y().constant(name, &[0.5_f32; LEN], shape);
    let attention = with("k", &[16, 1024])
        .constant("v", &[0.25_f32; LEN], &[1024, 16])
        .constant("row", &[1_i64, 16], &[2])
        .op("Reshape", &["x", "row"], "q")
        .op("MatMul", &["q", "k"], "scores")
        .op("Softmax", &["scores"], "shares")
        .op("MatMul", &["shares", "v"], "y");
    let device = target.open()?;
    let model = attention.load(21, &device)?;
    let loaded = device.stats().bytes_reserved;
    assert_eq!(y_of::<f32>(&model, &[1.0; 16])?, [0.25; 16]);
    // A weight that had been unpacked for the run would now lie in the pool.
    assert!(device.stats().bytes_reserved < loaded + 4 * LEN as u64);

    // No convolution has this many axes, so its filters must be left for the run to refuse.
    let convolution = with("w", &[16, 1024, 1, 1, 1, 1, 1, 1]).op("Conv", &["x", "w"], "y");
    assert!(y_of::<f32>(&convolution.load(21, &device)?, &[1.0]).is_err());
    Ok(())
}

fn no_table_on_the_host_outgrows_the_limit(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.memory_limit(LIMIT))?;
    if let Some(outcome) = footprint::serve(|_| run_operators(&device).and_then(|()| call_methods(&device))) {
        return outcome;
    }
    let name = format!("{}@{target}", Suite::name_of(&no_table_on_the_host_outgrows_the_limit));
    let taken = footprint::of(&name, Path::new("no file"))?;
    assert_eq!(taken.result, "Ok(())");
    // Most of this is for the driver, which compiles shaders.
    assert!(taken.bytes < 200 << 20, "it took {} MiB", taken.bytes >> 20);
    Ok(())
}

/// A graph with the input `x`, and `wide`, which is `x` broadcast to this shape.
fn broadcasting(shape: &[i64]) -> Graph {
    x_to_y().constant("shape", shape, &[shape.len()]).op("Expand", &["x", "shape"], "wide")
}

fn run_operators(device: &Device) -> Result<()> {
    let run = |graph: Graph| y_of::<f32>(&graph.load(21, device)?, &[7.]);
    let numbers = || x_to_y().constant("one", &[1.0_f32], &[]).constant("long", &[LONG as f32], &[]);
    let resize = |mode, size: i64| {
        let resize = node("Resize", &["wide", "", "", "sizes"], &["y"]).string("mode", mode);
        broadcasting(&[4]).constant("sizes", &[size], &[1]).node(resize)
    };
    let pad = |mode| {
        x_to_y().constant("pads", &[0, LONG], &[2]).node(node("Pad", &["x", "pads"], &["y"]).string("mode", mode))
    };
    let on_a_long_row = |node: Node| broadcasting(&[1, LONG]).node(node);
    let too_large = [
        numbers().op("Range", &["one", "long", "one"], "y"),
        numbers().constant("values", &[0.0_f32, 1.0], &[2]).op("OneHot", &["x", "long", "values"], "y"),
        resize("cubic", LONG / 5),
        resize("linear", LONG / 5),
        resize("nearest", LONG),
        pad("reflect"),
        pad("edge"),
        pad("wrap"),
        on_a_long_row(node("Trilu", &["wide"], &["y"])),
        on_a_long_row(node("EyeLike", &["wide"], &["y"])),
        on_a_long_row(node("QuantizeLinear", &["wide", "scale"], &["y"]).int("block_size", LONG / 2)).constant(
            "scale",
            &[1.0_f32, 2.0],
            &[1, 2],
        ),
        broadcasting(&[2, 2, 2, 1_500_000]).op("NonZero", &["wide"], "y"),
    ];
    // These graphs use their result as a shape, so all of their work is done on the host.
    let integers = || x_to_y().constant("one", &[1_i64], &[1]).constant("long", &[LONG], &[1]);
    let as_shape = |graph: Graph| graph.op("ReduceMin", &["many"], "shape").op("Reshape", &["x", "shape"], "y");
    let on_the_host = [
        integers().op("Range", &["one", "long", "one"], "many"),
        integers().op("Tile", &["one", "long"], "many"),
        integers().op("Expand", &["one", "long"], "ones").op("Neg", &["ones"], "many"),
    ];
    for graph in too_large.into_iter().chain(on_the_host.map(as_shape)) {
        assert_refused(run(graph), ErrorKind::OutOfMemory, &["cannot allocate"]);
    }
    let last = broadcasting(&[2 * LONG]).constant("at", &[-1_i64], &[1, 1]).op("GatherND", &["wide", "at"], "y");
    assert_eq!(run(last)?, [7.]);
    Ok(())
}

fn call_methods(device: &Device) -> Result<()> {
    let (image, long) = (Tensor::ones([1, 1, 1, 4], DType::F32, device)?, LONG as usize);
    let row = Tensor::ones([], DType::F32, device)?.broadcast_to([1, long])?;
    let too_large = [
        Tensor::arange(0, LONG, 1, DType::I64, device),
        Tensor::from_ndarray(&ndarray::arr0(1.0_f32).broadcast(long).unwrap(), device),
        image.resize([1, long], Resize::nearest()),
        image.resize([1, long / 5], Resize::bicubic()),
        image.pad(&[(0, 0), (0, 0), (0, 0), (long, 0)], PadMode::Reflect),
        row.tril(0),
    ];
    for result in too_large {
        assert_refused(result, ErrorKind::OutOfMemory, &["cannot allocate"]);
    }
    Ok(())
}

fn shape_arithmetic_fits_under_a_small_limit(target: Target) -> Outcome {
    let limited = target.open_with(|builder| builder.memory_limit(4096))?;
    // On the host, these constants together take more than the limit and its allowance.
    let graph = (0..5000_i64).fold(x_to_y().op("Shape", &["x"], "v0"), |graph, at| {
        let [step, from, to] = [format!("step{at}"), format!("v{at}"), format!("v{}", at + 1)];
        graph.constant(&step, &[if at % 2 == 0 { at } else { 1 - at }], &[1]).op("Add", &[&from, &step], &to)
    });
    let graph = graph.op("Reshape", &["x", "v5000"], "y");
    assert_eq!(y_of::<f32>(&graph.load(13, &Device::cpu())?.to_device(&limited)?, &[3., 4.])?, [3., 4.]);
    // A CPU device holds every constant while a model loads on it.
    if !target.is_cpu() {
        assert_eq!(y_of::<f32>(&graph.load(13, &limited)?, &[3., 4.])?, [3., 4.]);
    }
    Ok(())
}
