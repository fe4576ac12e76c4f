//! Each op in burn, on any of its devices. burn takes tensors by value, and cloning one only raises a reference count.

use burn::tensor::ops::ConvOptions;
use burn::tensor::{Device, Tensor, TensorData, activation, module};
use protocol::{Request, Result, Way};

/// The result is held until the device is idle, so that fusion cannot drop the work as unused.
fn way<const RANK: usize>(name: &str, device: &Device, work: impl Fn() -> Tensor<RANK> + 'static) -> Way {
    let device = device.clone();
    let finish = move || {
        let result = work();
        device.sync()?;
        Ok(result)
    };
    Way::new(name, finish, |result| Ok(result.try_into_data()?.try_into_vec()?))
}

/// A tensor equal to `x`, whose axes lie in memory in the given order.
fn laid_out<const RANK: usize>(x: &Tensor<RANK>, order: [usize; RANK]) -> Tensor<RANK> {
    let back = std::array::from_fn(|axis| order.iter().position(|&other| other == axis).unwrap_or(axis));
    Tensor::<RANK>::from_data(x.clone().permute(order).into_data(), &x.device()).permute(back)
}

struct Inputs<'a>(&'a Request, &'a Device);

impl Inputs<'_> {
    fn get<const RANK: usize>(&self, name: &str) -> Result<Tensor<RANK>> {
        let array = candle_core::Tensor::read_npy(self.0.input(name)?)?;
        Ok(Tensor::from_data(TensorData::new(array.flatten_all()?.to_vec1::<f32>()?, array.dims().to_vec()), self.1))
    }
}

fn linear(x: &Tensor<2>, w: &Tensor<2>, b: Option<Tensor<1>>) -> Vec<Way> {
    let ways = [("weight by rows", [1, 0]), ("weight by columns", [0, 1])].map(|(name, order)| {
        let (x, w, b) = (x.clone(), laid_out(w, order), b.clone());
        way(name, &x.device(), move || module::linear(x.clone(), w.clone(), b.clone()))
    });
    ways.into()
}

fn conv(x: &Tensor<4>, w: &Tensor<4>, b: &Tensor<1>, stride: usize) -> Vec<Way> {
    let options = ConvOptions::new([stride; 2], [w.dims()[3] / 2; 2], [1; 2], x.dims()[1] / w.dims()[1]);
    let ways = [("NCHW", [0, 1, 2, 3]), ("NHWC", [0, 2, 3, 1])].map(|(name, order)| {
        let (x, w, b, options) = (laid_out(x, order), laid_out(w, order), b.clone(), options.clone());
        way(name, &x.device(), move || module::conv2d(x.clone(), w.clone(), Some(b.clone()), options.clone()))
    });
    ways.into()
}

/// burn's tuner does not try the written-out form once a fused one works.
fn attention(q: &Tensor<4>, k: &Tensor<4>, v: &Tensor<4>) -> Vec<Way> {
    let ways = [("fused", true), ("written out", false)].map(|(name, is_fused)| {
        let (q, k, v) = (q.clone(), k.clone(), v.clone());
        let attend = if is_fused { module::attention } else { module::attention_fallback };
        way(name, &q.device(), move || attend(q.clone(), k.clone(), v.clone(), None, None, Default::default()))
    });
    ways.into()
}

pub fn load(request: &Request, device: &Device) -> Result<Vec<Way>> {
    let inputs = Inputs(request, device);
    let only = match request.text("op")? {
        "matmul" => return Ok(linear(&inputs.get("x")?, &inputs.get("w")?, None)),
        "linear" => return Ok(linear(&inputs.get("x")?, &inputs.get("w")?.transpose(), Some(inputs.get("b")?))),
        "conv" => return Ok(conv(&inputs.get("x")?, &inputs.get("w")?, &inputs.get("b")?, request.setting("stride")?)),
        "attention" => return Ok(attention(&inputs.get("q")?, &inputs.get("k")?, &inputs.get("v")?)),
        "softmax" => {
            let x = inputs.get::<2>("x")?;
            way("Tensor", device, move || activation::softmax(x.clone(), 1))
        }
        "layer-norm" => {
            let (x, w, b) = (inputs.get::<2>("x")?, inputs.get("w")?, inputs.get("b")?);
            way("Tensor", device, move || module::layer_norm(x.clone(), w.clone(), Some(b.clone()), 1e-5))
        }
        "gelu" => {
            let (x, b, y) = (inputs.get::<2>("x")?, inputs.get::<1>("b")?.unsqueeze::<2>(), inputs.get::<2>("y")?);
            way("Tensor", device, move || activation::gelu(x.clone() + b.clone()) + y.clone())
        }
        "exp" => {
            let x = inputs.get::<1>("x")?;
            way("Tensor", device, move || x.clone().exp())
        }
        "sum" => {
            let (x, axis) = (inputs.get::<2>("x")?, request.setting("axis")?);
            way("Tensor", device, move || x.clone().sum_dim(axis))
        }
        "transpose" => {
            // burn has no call that makes a tensor dense, but flattening a transposed one has to.
            let x = inputs.get::<2>("x")?;
            way("Tensor", device, move || x.clone().transpose().flatten::<1>(0, 1))
        }
        "add" => {
            let (x, y) = (inputs.get::<1>("x")?, inputs.get::<1>("y")?);
            way("Tensor", device, move || x.clone() + y.clone())
        }
        "matmuls" => {
            let (x, w, steps) = (inputs.get::<2>("x")?, inputs.get::<2>("w")?, request.setting("steps")?);
            way("Tensor", device, move || (0..steps).fold(x.clone(), |x, _| x.matmul(w.clone())))
        }
        _ => return Ok(Vec::new()),
    };
    Ok(vec![only])
}
