//! The peak memory of loading, relative to the size of the weights.

use std::fs;

use test_support::graphs::{Graph, tensor, tensor_header};
use test_support::{self, Outcome, Suite, footprint};
use wgtensor::onnx::Model;
use wgtensor::{DType, Device};

use crate::kit::{external, x_to_y};

/// The size of the F32 weights. It is large enough that the process's other allocations do not matter.
const ELEMENTS: usize = 12 << 20;

pub fn register(suite: &mut Suite) {
    test_support::tests!(suite; loading_peaks_below_one_and_a_half_times_the_file);
}

fn loading_peaks_below_one_and_a_half_times_the_file() -> Outcome {
    let device = Device::cpu();
    if let Some(outcome) = footprint::serve(|path| Model::load(path, &device).map(drop)) {
        return outcome;
    }
    let (folder, weights) = (tempfile::tempdir()?, vec![0.5_f32; ELEMENTS]);
    let bytes: &[u8] = bytemuck::cast_slice(&weights);
    fs::write(folder.path().join("w.bin"), bytes)?;
    let adding = |weight| x_to_y().initializer(weight).op("Add", &["x", "w"], "y");
    let check = |name: &str, graph: Graph| -> Outcome {
        let path = folder.path().join(name);
        fs::write(&path, graph.model(13))?;
        let taken = footprint::of(Suite::name_of(&loading_peaks_below_one_and_a_half_times_the_file), &path)?;
        let ratio = taken.bytes as f64 / (4 * ELEMENTS) as f64;
        assert_eq!(taken.result, "Ok(())");
        assert!((0.9..1.5).contains(&ratio), "{name}: loading took {ratio} times the weights");
        Ok(fs::remove_file(path)?)
    };
    check("raw", adding(tensor("w", &weights, &[ELEMENTS])))?;
    check("typed", adding(tensor_header("w", DType::F32, &[ELEMENTS]).bytes(4, bytes)))?;
    check("external", adding(external("w", &[ELEMENTS], &[("location", "w.bin")])))?;
    check("one batch norm", batch_norms(1, &weights))?;
    check("many batch norms", batch_norms(12, &weights))
}

/// A chain of convolutions that divide `weights` among them, each with a batch norm that can be folded into it.
fn batch_norms(count: usize, weights: &[f32]) -> Graph {
    const CHANNELS: usize = 1024;
    let graph = Graph::default().input("y0", DType::F32, &["1", "1024", "?", "?"]);
    let graph = graph.constant("ones", &[1.0_f32; CHANNELS], &[CHANNELS]).output(&format!("y{count}"), DType::F32);
    weights.chunks(ELEMENTS / count).enumerate().fold(graph, |graph, (layer, weight)| {
        let [x, w, conv] = ["y", "w", "conv"].map(|name| format!("{name}{layer}"));
        (graph.constant(&w, weight, &[CHANNELS, CHANNELS, 1, weight.len() / CHANNELS / CHANNELS]))
            .op("Conv", &[&x, &w], &conv)
            .op("BatchNormalization", &[&conv, "ones", "ones", "ones", "ones"], &format!("y{}", layer + 1))
    })
}
