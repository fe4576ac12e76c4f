//! Seven ordinary WGSL kernels on the CPU interpreter, beside `vulkan:0`. With no GPU that is lavapipe, a JIT.
//!
//! An argument picks the kernels whose names contain it.

mod support;

use support::{Candidate, interleave};
use test_support::ordinary_kernels;
use wgtensor::{Device, Result};

fn main() -> Result<()> {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let devices = [Device::cpu(), Device::open("vulkan:0")?];
    println!("{} and {}, {} threads; medians", devices[0], devices[1], rayon::current_num_threads());
    let mut ratios = Vec::new();
    for example in ordinary_kernels::EXAMPLES.iter().filter(|example| example.name.contains(&filter)) {
        let mut candidates = Vec::new();
        for device in &devices {
            let work = example.prepare(example.source, example.large, device)?;
            assert_eq!(work.first_mistake(&work.run()?)?, None, "{} on {device}", example.name);
            candidates.push(Candidate::new(&device.info().selector, move || work.run().and(device.synchronize())));
        }
        let timings = interleave(candidates)?;
        let times: Vec<String> =
            timings.iter().map(|timing| format!("{} {:7.2} ms", timing.name, timing.milliseconds())).collect();
        let ratio = timings[0].median.div_duration_f64(timings[1].median);
        println!("{:<14}{}   {ratio:.2}x", example.name, times.join("   "));
        ratios.push(ratio);
    }
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    println!("geometric mean {mean:.2}x, worst {:.2}x", ratios.iter().copied().fold(0.0, f64::max));
    Ok(())
}
