//! How much memory loading takes, as Linux counts it in a process that does nothing else.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use wgtensor::onnx::Model;
use wgtensor::{DType, Device};

use crate::graphs::{Graph, tensor, tensor_header};
use crate::kit::{external, x_to_y};
use crate::support::{self, Outcome, Suite};

/// In the child, the model to load.
const MODEL: &str = "ONNX_TEST_LOAD";
/// Of F32 weights: enough that the program's own growth does not count.
const ELEMENTS: usize = 12 << 20;

pub fn register(suite: &mut Suite) {
    support::tests!(suite; loading_peaks_below_one_and_a_half_times_the_file);
}

fn loading_peaks_below_one_and_a_half_times_the_file() -> Outcome {
    if let Some(path) = env::var_os(MODEL) {
        return measure(path.as_ref());
    }
    let (folder, weights) = (tempfile::tempdir()?, vec![0.5_f32; ELEMENTS]);
    let bytes: &[u8] = bytemuck::cast_slice(&weights);
    fs::write(folder.path().join("w.bin"), bytes)?;
    let adding = |weight| x_to_y().initializer(weight).op("Add", &["x", "w"], "y");
    let check = |name: &str, graph: Graph| -> Outcome {
        let path = folder.path().join(name);
        fs::write(&path, graph.model(13))?;
        let test = Suite::name_of(&loading_peaks_below_one_and_a_half_times_the_file);
        let child = Command::new(env::current_exe()?).args(["--exact", test]).env(MODEL, &path).output()?;
        let report = String::from_utf8_lossy(&child.stdout);
        assert!(report.contains("1 passed"), "{name}: {report}{}", String::from_utf8_lossy(&child.stderr));
        Ok(fs::remove_file(path)?)
    };
    check("raw", adding(tensor("w", &weights, &[ELEMENTS])))?;
    check("typed", adding(tensor_header("w", DType::F32, &[ELEMENTS]).bytes(4, bytes)))?;
    check("external", adding(external("w", &[ELEMENTS], &[("location", "w.bin")])))?;
    check("one batch norm", batch_norms(1, &weights))?;
    check("many batch norms", batch_norms(12, &weights))
}

/// Convolutions that share out `weights`, each with a batch norm that a rewrite can fold into it.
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

fn measure(path: &Path) -> Outcome {
    let device = Device::cpu();
    let before = status_bytes("VmRSS:")?;
    Model::load(path, &device)?;
    let ratio = (status_bytes("VmHWM:")? - before) as f64 / (4 * ELEMENTS) as f64;
    assert!((0.9..1.5).contains(&ratio), "loading took {ratio} times the weights");
    Ok(())
}

fn status_bytes(key: &str) -> Outcome<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB"));
    Ok(kilobytes.unwrap_or_default().parse::<usize>()? * 1024)
}
