//! What a run costs, and how it reports progress, is cancelled and is shared between threads.

use std::sync::atomic::{AtomicBool, Ordering};

use test_support::graphs::{Graph, code, node};
use test_support::{self, Outcome, Suite, Target};
use wgtensor::onnx::Run;
use wgtensor::{DType, ErrorKind, Tensor};

use crate::kit::{Load, TWO_DEVICES, assert_refused, vector, x_to_y, y, y_of};

pub fn register(suite: &mut Suite) {
    test_support::tests_on!(suite, TWO_DEVICES;
        each_intermediate_is_freed_after_its_last_use,
        elementwise_nodes_fuse_and_launch_before_run_returns,
        a_value_with_two_readers_is_computed_once,
        constants_are_uploaded_once,
        a_load_or_run_that_meets_the_memory_limit_keeps_nothing,
        host_results_come_back_on_the_models_device,
        a_shape_made_by_growing_operators_stays_on_the_host,
        shape_arithmetic_is_remembered_until_a_size_changes,
        progress_counts_nodes_and_cancel_stops_before_the_next,
        many_threads_run_one_model,
    );
    test_support::tests_on!(suite, [Target::Cpu]; an_elementwise_chain_overwrites_its_last_used_input);
}

/// `count` sums along `x`, which no rewrite merges.
fn running_sums(count: usize) -> Graph {
    let name = |index: usize| match index {
        0 => "x".to_owned(),
        _ if index == count => "y".to_owned(),
        _ => format!("sum{index}"),
    };
    let graph = x_to_y().constant("axis", &[-1_i64], &[]);
    (0..count).fold(graph, |graph, index| graph.op("CumSum", &[&name(index), "axis"], &name(index + 1)))
}

fn each_intermediate_is_freed_after_its_last_use(target: Target) -> Outcome {
    const BYTES: u64 = 1 << 16;
    let device = target.open()?;
    let (model, x) = (running_sums(20).load(14, &device)?, Tensor::ones([4096, 4], DType::F32, &device)?);
    assert_eq!(y::<f32>(model.run(&[("x", &x)]))?[..4], [1., 21., 231., 1771.]);
    let stats = device.stats();
    assert!(stats.peak_bytes < 4 * BYTES, "{stats:?}");
    assert_eq!(stats.bytes_in_use, BYTES);
    Ok(())
}

fn a_load_or_run_that_meets_the_memory_limit_keeps_nothing(target: Target) -> Outcome {
    let mut refusals = [0; 2];
    for limit in (1..).map(|steps| steps << 14) {
        let device = target.open_with(|builder| builder.memory_limit(limit))?;
        let graph = x_to_y().constant("w", &[0.5_f32; 4 * 4096], &[4096, 4]).op("Add", &["x", "w"], "y");
        let (stage, outcome) = match graph.load(14, &device) {
            Ok(model) => {
                let x = Tensor::ones([4096, 4], DType::F32, &device);
                (1, x.and_then(|x| y::<f32>(model.run(&[("x", &x)]))))
            }
            Err(refusal) => (0, Err(refusal)),
        };
        assert_eq!(device.stats().bytes_in_use, 0);
        if let Ok(found) = outcome {
            assert_eq!(found, [1.5; 4 * 4096]);
            break;
        }
        assert_refused(outcome, ErrorKind::OutOfMemory, &["bytes in use on"]);
        refusals[stage] += 1;
    }
    assert!(refusals.iter().all(|&count| count > 0), "{refusals:?}");
    Ok(())
}

fn an_elementwise_chain_overwrites_its_last_used_input(target: Target) -> Outcome {
    const BYTES: u64 = 1 << 16;
    let device = target.open()?;
    let graph = x_to_y().op("Neg", &["x"], "a").op("Add", &["a", "a"], "b").op("Mul", &["b", "b"], "y");
    let (model, x) = (graph.load(14, &device)?, Tensor::ones([4096, 4], DType::F32, &device)?);
    for _ in 0..2 {
        assert_eq!(y::<f32>(model.run(&[("x", &x)]))?, [4.0; 4096 * 4]);
    }
    assert_eq!(device.stats().peak_bytes, 2 * BYTES);
    Ok(())
}

fn elementwise_nodes_fuse_and_launch_before_run_returns(target: Target) -> Outcome {
    let device = target.open()?;
    let model = x_to_y().op("Abs", &["x"], "a").op("Neg", &["a"], "b").op("Mul", &["b", "x"], "y").load(13, &device)?;
    let before = device.stats().launches;
    let outputs = model.run(&[("x", &vector(&[2.0_f32, -3.0], &device)?)]);
    assert_eq!(device.stats().launches - before, 1);
    assert_eq!(y::<f32>(outputs)?, [-4., 9.]);
    assert_eq!(device.stats().launches - before, 1);
    Ok(())
}

fn a_value_with_two_readers_is_computed_once(target: Target) -> Outcome {
    let device = target.open()?;
    let graph = x_to_y().output("z", DType::F32).op("Abs", &["x"], "shared");
    let model = graph.op("Neg", &["shared"], "y").op("Floor", &["shared"], "z").load(13, &device)?;
    let before = device.stats().launches;
    assert_eq!(y_of::<f32>(&model, &[-2.5])?, [-2.5]);
    // If the `Abs` were not evaluated first, each of its two readers would fuse it and compute it again.
    assert_eq!(device.stats().launches - before, 3);
    Ok(())
}

fn constants_are_uploaded_once(target: Target) -> Outcome {
    let device = target.open()?;
    let graph = x_to_y().constant("small", &[1.0_f32, 2.0], &[2]).constant("large", &[3.0_f32; 200], &[100, 2]);
    let model = graph.op("Add", &["x", "small"], "sum").op("Mul", &["sum", "large"], "y").load(13, &device)?;
    let x = vector(&[1.0_f32], &device)?;
    assert_eq!(y::<f32>(model.run(&[("x", &x)]))?[..2], [6., 9.]);
    let before = device.stats().bytes_uploaded;
    assert_eq!(y::<f32>(model.run(&[("x", &x)]))?[..2], [6., 9.]);
    assert_eq!(device.stats().bytes_uploaded, before);
    Ok(())
}

fn host_results_come_back_on_the_models_device(target: Target) -> Outcome {
    let device = target.open()?;
    let graph = Graph::default().any_input("x", DType::F32).constant("w", &[7_i32], &[]).op("Shape", &["x"], "y");
    let model = graph.output("y", DType::I64).output("w", DType::I32).output("x", DType::F32).load(13, &device)?;
    let outputs = model.run(&[("x", &vector(&[0.5_f32; 3], &device)?)])?;
    assert!(outputs.values().all(|output| output.device() == &device));
    assert_eq!((outputs["y"].to_vec::<i64>()?, outputs["w"].to_scalar::<i32>()?), (vec![3], 7));
    assert_eq!(outputs["x"].to_vec::<f32>()?, [0.5; 3]);
    Ok(())
}

/// The shape arithmetic is what PyTorch exports for `expand`. The mask beside it is large, and must stay on the device.
fn a_shape_made_by_growing_operators_stays_on_the_host(target: Target) -> Outcome {
    let device = target.open()?;
    let model = (x_to_y().constant("rows", &[-1_i64], &[1]).op("Shape", &["x"], "columns"))
        .node(node("Concat", &["rows", "columns"], &["asked"]).int("axis", 0))
        .op("Shape", &["asked"], "rank")
        .node(node("ConstantOfShape", &["rank"], &["ones"]).tensor("value", &[1_i64], &[1]))
        .op("Equal", &["asked", "rows"], "is_kept")
        .op("Where", &["is_kept", "ones", "asked"], "shape")
        .node(node("ConstantOfShape", &["shape"], &["mask"]).tensor("value", &[2_i32], &[1]))
        .node(node("Cast", &["mask"], &["twos"]).int("to", code(DType::F32)))
        .op("Mul", &["x", "twos"], "y")
        .load(13, &device)?;
    let x = vector(&[3.0_f32; 1000], &device)?;
    let before = device.stats();
    let outputs = model.run(&[("x", &x)])?;
    let after = device.stats();
    assert_eq!(after.bytes_downloaded, before.bytes_downloaded);
    assert!(after.bytes_uploaded - before.bytes_uploaded < 100, "{after:?}");
    assert_eq!((outputs["y"].shape(), outputs["y"].to_vec::<f32>()?), (&[1, 1000][..], vec![6.; 1000]));
    Ok(())
}

fn shape_arithmetic_is_remembered_until_a_size_changes(target: Target) -> Outcome {
    let device = target.open()?;
    // The two branches differ only in an attribute, and in which constant of the same bits they use.
    let model = (x_to_y().constant("half", &[0.5_f32], &[]).constant("bits", &[0.5_f32.to_bits() as i32], &[]))
        .output("z", DType::F32)
        .op("Shape", &["x"], "len")
        .node(node("ConstantOfShape", &["len"], &["twos"]).tensor("value", &[2.0_f32], &[1]))
        .node(node("Cast", &["len"], &["float"]).int("to", code(DType::F32)))
        .node(node("Cast", &["len"], &["integer"]).int("to", code(DType::I32)))
        .op("Add", &["float", "half"], "sum")
        .op("Add", &["integer", "bits"], "integer_sum")
        .node(node("Cast", &["integer_sum"], &["z"]).int("to", code(DType::F32)))
        .op("Sum", &["x", "sum", "twos"], "y")
        .load(13, &device)?;
    for (len, is_repeat) in [(2, false), (2, true), (3, false), (3, true), (2, false)] {
        let (x, before) = (vector(&vec![1.0_f32; len], &device)?, device.stats().bytes_uploaded);
        let outputs = model.run(&[("x", &x)])?;
        assert_eq!(outputs["y"].to_vec::<f32>()?, vec![len as f32 + 3.5; len]);
        assert_eq!(outputs["z"].to_vec::<f32>()?, [(0.5_f32.to_bits() as usize + len) as f32]);
        // A remembered value keeps its copy on the device.
        assert_eq!(device.stats().bytes_uploaded == before, is_repeat, "at length {len}");
    }
    Ok(())
}

fn progress_counts_nodes_and_cancel_stops_before_the_next(target: Target) -> Outcome {
    let device = target.open()?;
    let (model, x) = (running_sums(3).load(14, &device)?, vector(&[1.0_f32; 2], &device)?);
    let (cancel, mut reports) = (AtomicBool::new(false), Vec::new());
    let watch = |done, _| {
        reports.push((done, device.stats().launches));
        cancel.store(done == 2, Ordering::Relaxed);
    };
    let cancelled = model.run_with(&[("x", &x)], Run::default().cancel(&cancel).progress(watch));
    assert_refused(cancelled, ErrorKind::Cancelled, &["cancelled"]);
    assert_eq!(reports.last(), Some(&(2, device.stats().launches)));

    let mut reports = Vec::new();
    let outputs = model.run_with(&[("x", &x)], Run::default().progress(|done, total| reports.push((done, total))));
    assert_eq!((y::<f32>(outputs)?, reports), (vec![1., 4.], vec![(1, 3), (2, 3), (3, 3)]));
    Ok(())
}

fn many_threads_run_one_model(target: Target) -> Outcome {
    let graph = x_to_y().constant("w", &[1.0_f32, 2.0], &[2, 1]).op("Mul", &["x", "w"], "y");
    let model = &graph.load(13, &target.open()?)?;
    std::thread::scope(|scope| {
        for thread in 1..=4_u8 {
            let x = vec![f32::from(thread); thread.into()];
            let expected: Vec<f32> = x.iter().copied().chain(x.iter().map(|x| 2.0 * x)).collect();
            scope.spawn(move || (0..10).for_each(|_| assert_eq!(y_of::<f32>(model, &x).unwrap(), expected)));
        }
    });
    Ok(())
}
