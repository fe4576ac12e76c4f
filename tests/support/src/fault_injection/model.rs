//! A small model that uses each kind of memory: tensors, temporaries, index checks, transfers both ways, and state.

use std::sync::LazyLock;

use wgtensor::ndarray::s;
use wgtensor::{Attention, Conv, DType, Device, Kernel, Result, Tensor};

use super::block_on;

/// Adds one in place, so that a launch which is lost or repeated shows.
pub static COUNT: LazyLock<Kernel> = LazyLock::new(|| {
    let source = "
        @group(0) @binding(0) var<storage, read_write> count: array<u32>;
        @compute @workgroup_size(1) fn main() { count[0] += 1u; }";
    Kernel::from_wgsl(source, "main").unwrap()
});

pub struct Model {
    table: Tensor,
    weight: Tensor,
    filters: Tensor,
    /// Two counters: a kernel increments the first, and `assign` writes the second. `expected` has their right values.
    state: [Tensor; 2],
    expected: [u32; 2],
}

fn table() -> Vec<f32> {
    (0..32 * 16).map(|at| (at * 37 % 101) as f32 / 50.0 - 1.0).collect()
}

impl Model {
    pub fn load(device: &Device) -> Result<Self> {
        let zero = || Tensor::from_slice(&[0_u32], [1], device);
        Ok(Self {
            table: Tensor::from_vec(table(), [32, 16], device)?,
            weight: Tensor::randn([16, 16], 1, device)?.mul(0.25)?,
            filters: Tensor::randn([3, 2, 3, 3], 2, device)?,
            state: [zero()?, zero()?],
            expected: [0; 2],
        })
    }

    /// The model's output on the CPU, which every device must reproduce.
    pub fn answer() -> Vec<f32> {
        Self::load(&Device::builder().threads(1).open("cpu").unwrap()).unwrap().run().unwrap()
    }

    pub fn run(&mut self) -> Result<Vec<f32>> {
        let device = &self.table.device().clone();
        let ids = Tensor::from_slice(&[3_u32, 1, 4, 1, 5, 9, 2, 6], [8], device)?.add(1)?;
        let gain = Tensor::ones([16], DType::F32, device)?;
        let x = self.table.index_select(0, &ids)?.layer_norm(&gain, None, 1e-5)?;
        let q = x.linear(&self.weight, None)?.reshape([1, 2, 4, 16])?;

        COUNT.launch(device).update("count", &mut self.state[0]).run([1, 1, 1])?;
        self.expected[0] += 1;
        self.state[1].assign(s![..], &Tensor::from_slice(&[self.expected[1] + 1], [1], device)?)?;
        self.expected[1] += 1;

        let y = q.attention(&q, &q, Attention::default().causal(true))?.gelu()?;
        let y = y.conv2d(&self.filters, None, Conv::default().padding(1))?.softmax(-1)?;
        let (mut answer, best) = (y.to_vec::<f32>()?, y.topk(2, -1)?.0.to_vec_async::<f32>());
        answer.extend(block_on(best)?);
        // On a portable GPU, F64 falls back to the CPU, so this covers the memory of a fallback.
        answer.push(y.cast(DType::F64)?.sum(..)?.to_scalar::<f64>()? as f32);
        Ok(answer)
    }

    /// This only reads, so it needs no memory on the device.
    #[track_caller]
    pub fn assert_intact(&self) {
        assert_eq!(self.state.each_ref().map(|count| count.to_scalar::<u32>().unwrap()), self.expected);
        assert!(self.table.to_vec::<f32>().unwrap() == table());
    }
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 1e-4 * (1.0 + expected.abs()), "{found} is not {expected}");
    }
}
