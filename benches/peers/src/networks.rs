//! Whole models: those of the examples, and ONNX files.

use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use example_models::llama::Llama;
use example_models::minilm::Encoder;
use example_models::resnet::ResNet;
use protocol::{Request, Result, Way};
use serde_json::Value;
use wgtensor::onnx::Model;
use wgtensor::{DType, Device, Tensor, io};

use crate::tensors::{reader, way};

fn checkpoint(request: &Request) -> Result<&Path> {
    request.text("checkpoint").map(Path::new)
}

pub fn minilm(request: &Request, tokens: Tensor, is_word: Tensor) -> Result<Way> {
    let model = Encoder::load(checkpoint(request)?, tokens.device())?;
    Ok(way(request, "Tensor", move || model.encode(&tokens, &is_word)))
}

pub fn resnet(request: &Request, images: Tensor) -> Result<Way> {
    let model = ResNet::load(checkpoint(request)?, images.device())?;
    Ok(way(request, "Tensor", move || model.logits(&images)))
}

/// Times decoding per token, after the prompt. The tokens are given, so that every library sees the same text.
pub fn decode(request: &Request, tokens: &Tensor) -> Result<Way> {
    let model = Llama::load(checkpoint(request)?, tokens.device())?;
    let mut prompt = tokens.cast(DType::U32)?.to_vec::<u32>()?;
    let steps = prompt.split_off(request.setting("prompt")?);
    let reply = Rc::new(move || -> Result<(Duration, Tensor)> {
        let mut cache = model.cache(prompt.len() + steps.len())?;
        let mut logits = model.logits(&prompt, &mut cache)?;
        // On a GPU, this read ends the prompt's work before the clock starts.
        logits.argmax(-1)?.to_scalar::<u32>()?;
        let start = Instant::now();
        for &token in &steps {
            logits = model.logits(&[token], &mut cache)?;
            logits.argmax(-1)?.to_scalar::<u32>()?;
        }
        Ok((start.elapsed() / steps.len().try_into()?, logits))
    });
    let (timed, read) = (reply.clone(), reader(request));
    Ok(Way {
        name: "Tensor".into(),
        sample: Box::new(move |count| (0..count).map(|_| Ok(timed()?.0)).sum()),
        result: Box::new(move || read(reply()?.1)),
    })
}

/// Runs the job's first ONNX file as `wgtensor run` would, but in this long-lived process, whose memory can be
/// measured.
pub fn onnx(request: &Request, device: &Device) -> Result<Vec<Way>> {
    let model = Model::load(request.text("onnx/0/file")?, device)?;
    let mut inputs = Vec::new();
    for name in request.field("onnx/0/inputs", Value::as_object)?.keys() {
        inputs.push((name.clone(), io::load_npy(request.text(&format!("onnx/0/inputs/{name}"))?, device)?));
    }
    Ok(vec![way(request, request.text("onnx/0/way")?, move || {
        let inputs: Vec<_> = inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        Ok(model.run(&inputs)?.into_values().next().ok_or("the model has no output")?)
    })])
}
