//! Each op in candle, on the CPU.

use candle_core::{Module, Tensor};
use candle_nn::attention::{AttnMask, flash_attn};
use candle_nn::{Conv2d, Conv2dConfig, Linear, ops};
use protocol::{Request, Result, Way};

fn way(name: &str, work: impl Fn() -> candle_core::Result<Tensor> + 'static) -> Way {
    Way::new(name, move || Ok(work()?), |result| Ok(result.flatten_all()?.to_vec1()?))
}

fn linear(x: &Tensor, w: &Tensor, b: Option<Tensor>) -> Result<Vec<Way>> {
    let layouts = [("weight by rows", w.contiguous()?), ("weight by columns", w.t()?.contiguous()?.t()?)];
    let ways = layouts.map(|(name, w)| {
        let (x, layer) = (x.clone(), Linear::new(w, b.clone()));
        way(name, move || layer.forward(&x))
    });
    Ok(ways.into())
}

fn attention(q: Tensor, k: Tensor, v: Tensor) -> Result<Vec<Way>> {
    let scale = (q.dim(3)? as f32).powf(-0.5);
    let by_token = |x: &Tensor| x.transpose(1, 2)?.contiguous();
    let (qs, ks, vs) = (by_token(&q)?, by_token(&k)?, by_token(&v)?);
    Ok(vec![
        way("written out", move || ops::softmax_last_dim(&(&q * f64::from(scale))?.matmul(&k.t()?)?)?.matmul(&v)),
        way("flash", move || flash_attn::<f32>(&qs, &ks, &vs, scale, AttnMask::None, None, None)),
    ])
}

pub fn load(request: &Request) -> Result<Vec<Way>> {
    let input = |name| -> Result<Tensor> { Ok(Tensor::read_npy(request.input(name)?)?) };
    let only = match request.text("op")? {
        "matmul" => return linear(&input("x")?, &input("w")?.t()?, None),
        "linear" => return linear(&input("x")?, &input("w")?, Some(input("b")?)),
        "attention" => return attention(input("q")?, input("k")?, input("v")?),
        "conv" => {
            let (x, w, stride) = (input("x")?, input("w")?, request.setting("stride")?);
            let (padding, groups) = (w.dim(3)? / 2, x.dim(1)? / w.dim(1)?);
            let layer =
                Conv2d::new(w, Some(input("b")?), Conv2dConfig { padding, stride, groups, ..Default::default() });
            way("NCHW", move || layer.forward(&x))
        }
        "softmax" => {
            let x = input("x")?;
            way("Tensor", move || ops::softmax_last_dim(&x))
        }
        "layer-norm" => {
            let (x, w, b) = (input("x")?, input("w")?, input("b")?);
            way("Tensor", move || ops::layer_norm(&x, &w, &b, 1e-5))
        }
        "gelu" => {
            let (x, b, y) = (input("x")?, input("b")?, input("y")?);
            way("Tensor", move || x.broadcast_add(&b)?.gelu_erf()?.add(&y))
        }
        "exp" => {
            let x = input("x")?;
            way("Tensor", move || x.exp())
        }
        "sum" => {
            let (x, axis) = (input("x")?, request.setting("axis")?);
            way("Tensor", move || x.sum(axis))
        }
        "transpose" => {
            let x = input("x")?;
            way("Tensor", move || x.t()?.contiguous())
        }
        "add" => {
            let (x, y) = (input("x")?, input("y")?);
            way("Tensor", move || x.add(&y))
        }
        _ => return Ok(Vec::new()),
    };
    Ok(vec![only])
}
