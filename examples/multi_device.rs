//! One model on every GPU: loads a small network once, copies it to each device, and serves batches on all of them.
//!
//! ```sh
//! cargo run --release --example multi_device                  # every GPU, or the CPU
//! cargo run --release --example multi_device -- cpu vulkan:0  # these devices
//! ```

use std::process::ExitCode;
use std::time::Instant;

use wgtensor::{Device, DevicePool, Result, Tensor};

const FEATURES: usize = 256;
const CLASSES: usize = 10;
const BATCHES: u64 = 200;
const BATCH_SIZE: usize = 64;

struct Network {
    hidden: Tensor,
    output: Tensor,
}

impl Network {
    /// An app would read these with `io::load_safetensors`.
    fn load() -> Result<Self> {
        let cpu = Device::cpu();
        Ok(Self {
            hidden: Tensor::randn([4 * FEATURES, FEATURES], 1, &cpu)?,
            output: Tensor::randn([CLASSES, 4 * FEATURES], 2, &cpu)?,
        })
    }

    fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(Self { hidden: self.hidden.to_device(device)?, output: self.output.to_device(device)? })
    }

    fn classify(&self, batch: &Tensor) -> Result<Vec<u32>> {
        batch.linear(&self.hidden, None)?.tanh()?.linear(&self.output, None)?.argmax(-1)?.to_vec()
    }
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    let named = std::env::args().skip(1).map(|selector| Device::open(&selector)).collect::<Result<Vec<_>>>()?;
    let pool = if named.is_empty() { DevicePool::all()? } else { DevicePool::new(named)? };
    let network = Network::load()?;
    let replicas = pool.replicate(|device| network.to_device(device))?;

    let (seeds, started) = (Vec::from_iter(0..BATCHES), Instant::now());
    let results = replicas.map(&seeds, |network, device, &seed| {
        let batch = Tensor::randn([BATCH_SIZE, FEATURES], seed, device)?;
        Ok((network.classify(&batch)?, device.clone()))
    });
    let results = results.into_iter().collect::<Result<Vec<_>>>()?;
    println!("{BATCHES} batches in {:.2?}; the first labels are {:?}", started.elapsed(), &results[0].0[..8]);
    for device in pool.devices() {
        let served = results.iter().filter(|(_, server)| server == device).count();
        println!("{served:>5} on {device}: {}", device.reason());
    }
    Ok(())
}
