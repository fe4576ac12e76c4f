//! Seven typical WebGPU kernels, with their inputs, launches and references, for the tests and a benchmark.

mod reference;

use wgtensor::{DType, Device, Kernel, Result, Tensor};

use self::reference::Range;

pub struct Example {
    pub name: &'static str,
    pub source: &'static str,
    entry_points: &'static [&'static str],
    /// A size that leaves the last workgroup partly idle, where the kernel allows that.
    pub small: usize,
    /// A size worth timing.
    pub large: usize,
    input: fn(size: usize, &Device) -> Result<Tensor>,
    run: fn(&[Kernel], input: &Tensor, size: usize) -> Result<Tensor>,
    expected: fn(input: &[f64], size: usize) -> Vec<Range>,
}

/// An example with its input on a device.
pub struct Work {
    example: &'static Example,
    kernels: Vec<Kernel>,
    input: Tensor,
    size: usize,
}

pub static EXAMPLES: [Example; 7] = [
    Example {
        name: "histogram",
        source: include_str!("histogram.wgsl"),
        entry_points: &["main"],
        small: 10_000,
        large: 1 << 22,
        input: |size, device| Tensor::rand([size], 1, device),
        run: histogram,
        expected: reference::histogram,
    },
    Example {
        name: "prefix_sum",
        source: include_str!("prefix_sum.wgsl"),
        entry_points: &["scan_blocks", "add_offsets"],
        small: 3001,
        large: 1 << 20,
        input: words,
        run: |kernels, input, _| prefix_sum(kernels, input.clone()),
        expected: reference::prefix_sum,
    },
    Example {
        name: "bitonic_sort",
        source: include_str!("bitonic_sort.wgsl"),
        entry_points: &["global_step", "local_steps"],
        small: 2048,
        large: 1 << 17,
        input: words,
        run: bitonic_sort,
        expected: reference::sort,
    },
    Example {
        name: "n_body",
        source: include_str!("n_body.wgsl"),
        entry_points: &["main"],
        small: 150,
        large: 4096,
        input: |size, device| Tensor::rand([size, 8], 2, device),
        run: n_body,
        expected: reference::n_body,
    },
    Example {
        name: "mandelbrot",
        source: include_str!("mandelbrot.wgsl"),
        entry_points: &["main"],
        small: 75,
        large: 768,
        // The kernel reads no buffer, so this input only carries the device.
        input: words,
        run: mandelbrot,
        expected: reference::mandelbrot,
    },
    Example {
        name: "blur",
        source: include_str!("blur.wgsl"),
        entry_points: &["main"],
        small: 53,
        large: 1024,
        input: |side, device| Tensor::rand([side, side], 3, device),
        run: blur,
        expected: reference::blur,
    },
    Example {
        name: "hash",
        source: include_str!("hash.wgsl"),
        entry_points: &["main"],
        small: 1000,
        large: 1 << 20,
        input: |size, device| words(8 * size, device),
        run: hash,
        expected: reference::hash,
    },
];

impl Example {
    /// Sets up `source`, which is the example's own or an edited copy.
    pub fn prepare(&'static self, source: &str, size: usize, device: &Device) -> Result<Work> {
        let kernels = self.entry_points.iter().map(|entry| Kernel::from_wgsl(source, entry)).collect::<Result<_>>()?;
        Ok(Work { example: self, kernels, input: (self.input)(size, device)?, size })
    }
}

impl Work {
    /// Runs all the example's launches, and leaves the input unchanged.
    pub fn run(&self) -> Result<Tensor> {
        (self.example.run)(&self.kernels, &self.input, self.size)
    }

    /// Describes the first element of `output` that plain Rust disagrees with.
    pub fn first_mistake(&self, output: &Tensor) -> Result<Option<String>> {
        let read = |tensor: &Tensor| tensor.to_device(&Device::cpu())?.cast(DType::F64)?.to_vec::<f64>();
        let (found, expected) = (read(output)?, (self.example.expected)(&read(&self.input)?, self.size));
        if found.len() != expected.len() {
            return Ok(Some(format!("{} elements, not {}", found.len(), expected.len())));
        }
        let wrong = (0..found.len()).find(|&at| !expected[at].contains(&found[at]));
        Ok(wrong.map(|at| format!("element {at} is {}, outside {:?}", found[at], expected[at])))
    }
}

fn words(count: usize, device: &Device) -> Result<Tensor> {
    let scattered = (1..=count as u64).map(|k| (k.wrapping_mul(k).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32);
    Tensor::from_vec(scattered.collect(), [count], device)
}

fn line(count: usize, each: usize) -> [u32; 3] {
    [count.div_ceil(each) as u32, 1, 1]
}

fn square(side: usize, each: usize) -> [u32; 3] {
    [side.div_ceil(each) as u32, side.div_ceil(each) as u32, 1]
}

fn histogram(kernels: &[Kernel], values: &Tensor, size: usize) -> Result<Tensor> {
    let launch = kernels[0].launch(values.device()).input("values", values).output("bins", [256], DType::U32);
    Ok(launch.run(line(size, 256 * 16))?.remove(0))
}

fn prefix_sum(kernels: &[Kernel], mut data: Tensor) -> Result<Tensor> {
    let (device, size) = (data.device().clone(), data.len());
    let scan = kernels[0].launch(&device).update("data", &mut data).output("totals", [size.div_ceil(512)], DType::U32);
    let totals = scan.run(line(size, 512))?.remove(0);
    if size > 512 {
        let mut offsets = prefix_sum(kernels, totals)?;
        kernels[1].launch(&device).update("data", &mut data).update("totals", &mut offsets).run(line(size, 256))?;
    }
    Ok(data)
}

fn bitonic_sort(kernels: &[Kernel], input: &Tensor, size: usize) -> Result<Tensor> {
    let mut keys = input.clone();
    for stage in 1..=size.ilog2() {
        // The local kernel takes over at a distance of 256.
        for level in ((stage - 1).min(8)..stage).rev() {
            let launch = kernels[usize::from(level <= 8)].launch(input.device()).update("keys", &mut keys);
            launch.uniform("params", &[1_u32 << stage, 1 << level]).run(line(size, 512))?;
        }
    }
    Ok(keys)
}

fn n_body(kernels: &[Kernel], bodies: &Tensor, size: usize) -> Result<Tensor> {
    let launch = kernels[0].launch(bodies.device()).input("bodies", bodies).output("moved", bodies.shape(), DType::F32);
    launch.uniform("params", &[reference::DT, reference::SOFTENING]).run(line(size, 64))?[0].narrow(1, 0, 7)
}

fn mandelbrot(kernels: &[Kernel], input: &Tensor, side: usize) -> Result<Tensor> {
    let [x, y, pixel] = reference::view(side).map(f32::to_bits);
    let launch = kernels[0].launch(input.device()).output("image", [side, side], DType::U32);
    Ok(launch.uniform("view", &[x, y, pixel, side as u32]).run(square(side, 8))?.remove(0))
}

fn blur(kernels: &[Kernel], image: &Tensor, side: usize) -> Result<Tensor> {
    let launch = kernels[0].launch(image.device()).input("image", image).output("blurred", [side, side], DType::F32);
    Ok(launch.uniform("size", &[side as i32; 2]).run(square(side, 16))?.remove(0))
}

fn hash(kernels: &[Kernel], records: &Tensor, size: usize) -> Result<Tensor> {
    let launch = kernels[0].launch(records.device()).input("records", records).output("hashes", [size], DType::U32);
    Ok(launch.uniform("seed", &reference::SEED).run(line(size, 64))?.remove(0))
}
