//! Times the CPU's F32 matmul against the `gemm` crate, which is given its fastest layout and thread count.
//!
//! Shapes are `MxKxN`, and others can be named: `cargo bench --bench matmul -- 1x4096x4096`.

mod support;

use gemm::Parallelism;
use ndarray::{Array2, ShapeBuilder};
use support::{Candidate, Timing, interleave};
use wgtensor::testing::check_close;
use wgtensor::{Device, Tensor};

const SHAPES: [&str; 2] = ["1024x1024x1024", "128x384x1536"];
/// How many of gemm's settings are kept after the screening round.
const FINALISTS: usize = 3;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    let mut shapes: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if shapes.is_empty() {
        shapes.extend(SHAPES.map(String::from));
    }
    let device = Device::cpu();
    println!("{device}, {} threads; medians", rayon::current_num_threads());
    for shape in shapes {
        let sizes: Option<Vec<usize>> = shape.split('x').map(|size| size.parse().ok()).collect();
        match sizes.as_deref() {
            Some(&[m, k, n]) => compare([m, k, n], &device)?,
            _ => println!("{shape}: skipped, as it is not a shape like 128x384x1536"),
        }
    }
    Ok(())
}

fn compare([m, k, n]: [usize; 3], device: &Device) -> Result<()> {
    let a = Tensor::randn([m, k], 1, device)?;
    let b = Tensor::randn([k, n], 2, device)?;
    let weight = b.transpose(0, 1)?.contiguous()?.eval()?;
    let products = [a.matmul(&b)?, a.linear(&weight, None)?];

    let mut settings = Vec::new();
    for layouts in 0..8 {
        let by_columns = [0, 1, 2].map(|bit| layouts >> bit & 1 == 1);
        let mut peer = Peer {
            a: laid_out(&a, by_columns[0])?,
            b: laid_out(&b, by_columns[1])?,
            output: Array2::zeros((m, n).set_f(by_columns[2])),
        };
        peer.multiply(Parallelism::Rayon(0));
        let expected = Tensor::from_ndarray(&peer.output, device)?;
        for product in &products {
            check_close(product, &expected, 1e-4, 2e-5 * (k as f64).sqrt())?;
        }
        let [a, b, output] = by_columns.map(|by_columns| if by_columns { "columns" } else { "rows" });
        for (threads, parallelism) in [("all threads", Parallelism::Rayon(0)), ("one thread", Parallelism::None)] {
            let name = format!("gemm, {a} x {b} = {output}, {threads}");
            settings.push((name, peer.clone(), parallelism));
        }
    }
    let candidate = |index: usize| {
        let (name, mut peer, parallelism) = settings[index].clone();
        Candidate::new(name, move || {
            peer.multiply(parallelism);
            Ok(())
        })
    };

    // The minimum of many noisy timings is mostly luck. So a screening round picks gemm's best settings, and those are
    // timed afresh beside ours.
    let screening = interleave((0..settings.len()).map(candidate).collect())?;
    let mut ranking: Vec<_> = (0..settings.len()).collect();
    ranking.sort_by_key(|&index| screening[index].median);
    let mut candidates = vec![
        Candidate::new("matmul, [k, n]", || a.matmul(&b)?.eval().map(drop)),
        Candidate::new("linear, [n, k]", || a.linear(&weight, None)?.eval().map(drop)),
    ];
    candidates.extend(ranking.into_iter().take(FINALISTS).map(candidate));
    let timings = interleave(candidates)?;
    let (ours, peers) = timings.split_at(products.len());
    let best = peers.iter().min_by_key(|timing| timing.median).ok_or("gemm did not run")?;
    let line = |timing: &Timing| {
        let (name, time) = (&timing.name, timing.milliseconds());
        format!("  {name:<48}{time:9.3} ms{:6.0} GFLOP/s", 2e-6 * (m * k * n) as f64 / time)
    };
    println!("{m}x{k}x{n}\n{}", line(best));
    for timing in ours {
        println!("{}   {:.2}x gemm's speed", line(timing), best.milliseconds() / timing.milliseconds());
    }
    Ok(())
}

fn laid_out(matrix: &Tensor, by_columns: bool) -> Result<Array2<f32>> {
    let mut array = Array2::zeros((matrix.shape()[0], matrix.shape()[1]).set_f(by_columns));
    array.assign(&matrix.to_ndarray::<f32>()?);
    Ok(array)
}

/// The operands of `gemm`, and an output that it reuses.
#[derive(Clone)]
struct Peer {
    a: Array2<f32>,
    b: Array2<f32>,
    output: Array2<f32>,
}

impl Peer {
    #[expect(unsafe_code, reason = "gemm has no safe interface")]
    fn multiply(&mut self, parallelism: Parallelism) {
        let ((m, k), n) = (self.a.dim(), self.b.ncols());
        let [a, b, output] = [&self.a, &self.b, &self.output].map(|array| (array.strides()[1], array.strides()[0]));
        // SAFETY: `compare` makes `a` m×k, `b` k×n and `output` m×n, and each pointer is passed with its own array's
        // strides. `output` is a separate allocation, to which `&mut self` gives exclusive access.
        unsafe {
            gemm::gemm(
                m,
                n,
                k,
                self.output.as_mut_ptr(),
                output.0,
                output.1,
                false,
                self.a.as_ptr(),
                a.0,
                a.1,
                self.b.as_ptr(),
                b.0,
                b.1,
                0.0,
                1.0,
                false,
                false,
                false,
                parallelism,
            );
        }
    }
}
