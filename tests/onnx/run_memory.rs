//! What a run takes of the host's memory, on a device with a `memory_limit`.

use std::path::Path;

use wgtensor::{DType, Device, ErrorKind, PadMode, Resize, Result, Tensor};

use crate::graphs::{Graph, Node, node};
use crate::kit::{assert_refused, x_to_y, y_of};
use crate::support::{Outcome, Suite, Target, footprint, tests_on};

const LIMIT: u64 = 16 << 20;
/// A table of this length takes 400 MB or more.
const LONG: i64 = 100_000_000;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; no_table_on_the_host_outgrows_the_limit);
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
    for graph in too_large {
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
