//! Runs each of the benchmark's jobs through `Tensor` calls.

use protocol::{Request, Result, Way};
use wgtensor::{Attention, Conv, Device, Pool, Tensor};

use crate::tensors::way;
use crate::{networks, tensors};

fn only(request: &Request, work: impl Fn() -> wgtensor::Result<Tensor> + 'static) -> Vec<Way> {
    vec![way(request, "Tensor", move || Ok(work()?))]
}

fn in_both_layouts(
    request: &Request,
    x: Tensor,
    work: impl Fn(&Tensor) -> wgtensor::Result<Tensor> + Clone + 'static,
) -> Result<Vec<Way>> {
    let channels_last = x.permute([0, 2, 3, 1])?.contiguous()?.eval()?.permute([0, 3, 1, 2])?;
    let layouts = [("NCHW", x, work.clone()), ("NHWC", channels_last, work)];
    Ok(layouts.map(|(name, x, work)| way(request, name, move || Ok(work(&x)?))).into())
}

pub fn load(request: &Request, device: &Device) -> Result<Vec<Way>> {
    let input = |name| tensors::input(request, name, device);
    let setting = |name| request.setting(name);
    Ok(match request.text("op")? {
        "matmul" => {
            let (x, w) = (input("x")?, input("w")?);
            only(request, move || x.matmul(&w))
        }
        "linear" => {
            let (x, w, b) = (input("x")?, input("w")?, input("b")?);
            only(request, move || x.linear(&w, Some(&b)))
        }
        "conv" => {
            let (x, w, b, stride) = (input("x")?, input("w")?, input("b")?, setting("stride")?);
            let (padding, groups) = (w.shape()[3] / 2, x.shape()[1] / w.shape()[1]);
            let options = move || Conv::default().stride(stride).padding(padding).groups(groups);
            in_both_layouts(request, x, move |x| x.conv2d(&w, Some(&b), options()))?
        }
        "max-pool" => in_both_layouts(request, input("x")?, |x| x.max_pool2d(Pool::new(3).stride(2).padding(1)))?,
        "attention" => {
            let (q, k, v) = (input("q")?, input("k")?, input("v")?);
            only(request, move || q.attention(&k, &v, Attention::default()))
        }
        "softmax" => {
            let x = input("x")?;
            only(request, move || x.softmax(-1))
        }
        "layer-norm" => {
            let (x, w, b) = (input("x")?, input("w")?, input("b")?);
            only(request, move || x.layer_norm(&w, Some(&b), 1e-5))
        }
        "gelu" => {
            let (x, b, y) = (input("x")?, input("b")?, input("y")?);
            only(request, move || x.add(&b)?.gelu()?.add(&y))
        }
        "exp" => {
            let x = input("x")?;
            only(request, move || x.exp())
        }
        "copy" => {
            // No call copies a tensor that is already contiguous, so this joins its halves.
            let x = input("x")?;
            let half = x.shape()[0] / 2;
            let halves = x.split(0, &[half, x.shape()[0] - half])?;
            only(request, move || Tensor::concat(&halves, 0))
        }
        "sum" => {
            let (x, axis) = (input("x")?, isize::try_from(setting("axis")?)?);
            only(request, move || x.sum(axis))
        }
        "transpose" => {
            let x = input("x")?;
            only(request, move || x.transpose(0, 1)?.contiguous())
        }
        "add" => {
            let (x, y) = (input("x")?, input("y")?);
            only(request, move || x.add(&y))
        }
        "matmuls" => {
            let (x, w, steps) = (input("x")?, input("w")?, setting("steps")?);
            only(request, move || (0..steps).try_fold(x.clone(), |x, _| x.matmul(&w)))
        }
        "chain" => {
            let (x, y, steps) = (input("x")?, input("y")?, setting("steps")?);
            only(request, move || (0..steps).try_fold(x.clone(), |x, _| x.sub(&y)?.abs()))
        }
        "minilm" => vec![networks::minilm(request, input("input_ids")?, input("attention_mask")?)?],
        "resnet" => vec![networks::resnet(request, input("x")?)?],
        "decode" => vec![networks::decode(request, &input("input_ids")?)?],
        op => return Err(format!("there is no op `{op}`").into()),
    })
}
