//! all-MiniLM-L6-v2: a small BERT encoder whose averaged output embeds a sentence.

use std::path::Path;

use serde_json::{Value, json};
use tokenizers::{Encoding, PaddingParams, Tokenizer, TruncationParams};
use wgtensor::{Attention, Axes, DType, Device, INFER, Tensor, Weight};

use super::checkpoint::{Config, Result, Weights, parse_file};

pub const REPOSITORY: &str = "sentence-transformers/all-MiniLM-L6-v2";
pub const FILES: &[&str] = &["config.json", "tokenizer.json", "model.safetensors"];

/// Where sentence-transformers cuts a text for this model.
const MAX_TOKENS: usize = 256;

pub struct MiniLm {
    tokenizer: Tokenizer,
    encoder: Encoder,
}

/// The network alone: from tokens to a vector for each.
pub struct Encoder {
    words: Tensor,
    /// Each position's embedding, plus that of the one token type in use.
    positions: Tensor,
    norm: LayerNorm,
    layers: Vec<Layer>,
    heads: usize,
    eps: f64,
}

struct Layer {
    /// The queries', keys' and values' layers, one after another.
    projection: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

struct Linear {
    weight: Weight,
    bias: Tensor,
}

struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
}

impl MiniLm {
    pub fn load(folder: &Path, device: &Device) -> Result<Self> {
        let encoder = Encoder::load(folder, device)?;
        let path = folder.join("tokenizer.json");
        let mut tokenizer = parse_file(&path, |bytes| Tokenizer::from_bytes(bytes))?;
        tokenizer.with_padding(Some(PaddingParams::default()));
        tokenizer.with_truncation(Some(TruncationParams { max_length: MAX_TOKENS, ..TruncationParams::default() }))?;
        Ok(Self { tokenizer, encoder })
    }

    /// One row of length 1 for each sentence. They run as one batch, padded to the longest.
    pub fn embed(&self, sentences: &[String]) -> Result<Tensor> {
        let encodings = self.tokenizer.encode_batch(sentences.to_vec(), true)?;
        let (batch, length) = (encodings.len(), encodings.first().map_or(0, Encoding::len));
        let upload = |field: fn(&Encoding) -> &[u32]| {
            let values: Vec<u32> = encodings.iter().flat_map(field).copied().collect();
            Tensor::from_vec(values, [batch, length], self.encoder.words.device())
        };
        let is_word = upload(Encoding::get_attention_mask)?;
        let x = self.encoder.encode(&upload(Encoding::get_ids)?, &is_word)?;

        // The mean over a sentence's tokens points the same way as their sum.
        let is_word = is_word.cast(DType::F32)?.reshape([batch, length, 1])?;
        let sum = x.mul(is_word)?.sum(1)?;
        let norm = sum.mul(&sum)?.sum(Axes::keep(-1))?.sqrt()?;
        Ok(sum.div(norm)?)
    }
}

impl Encoder {
    pub fn load(folder: &Path, device: &Device) -> Result<Self> {
        let config = Config::read(folder)?;
        config.require("model_type", &[json!("bert")])?;
        config.require("hidden_act", &[json!("gelu")])?;
        config.require("position_embedding_type", &[json!("absolute"), Value::Null])?;

        let mut weights = Weights::load(folder, device)?;
        // BERT's pooler plays no part in these embeddings.
        weights.tensors.retain(|name, _| !name.starts_with("pooler."));
        device.trim_memory();
        let layers = (0..config.get("num_hidden_layers")?).map(|n| Layer::load(&mut weights, n));
        let layers = layers.collect::<Result<_>>()?;
        let table = |name| weights.get(&format!("embeddings.{name}_embeddings.weight"));
        let encoder = Self {
            words: table("word")?,
            positions: table("position")?.add(table("token_type")?.narrow(0, 0, 1)?)?.eval()?,
            norm: LayerNorm::load(&weights, "embeddings.LayerNorm")?,
            layers,
            heads: config.get("num_attention_heads")?,
            eps: config.get("layer_norm_eps")?,
        };
        // What the checkpoint has beside these would otherwise wait in the pool for tensors of its size.
        drop(weights);
        device.trim_memory();
        Ok(encoder)
    }

    /// Each token's vector, `[batch, length, hidden]`. Both inputs are `[batch, length]`, and padding is 0 in `is_word`.
    pub fn encode(&self, tokens: &Tensor, is_word: &Tensor) -> Result<Tensor> {
        let &[batch, length] = tokens.shape() else {
            return Err(format!("shape {:?} is not that of a batch of tokens", tokens.shape()).into());
        };
        let mask = is_word.ne(0)?.eval()?.reshape([batch, 1, 1, length])?;
        let mut x = self.embed_tokens(tokens, batch, length)?;
        for layer in &self.layers {
            // Each step is a function, so that its temporaries are freed before the next one allocates.
            x = layer.attend(&x, &mask, self.heads, self.eps)?;
            x = layer.feed_forward(&x, self.eps)?;
        }
        Ok(x)
    }

    fn embed_tokens(&self, tokens: &Tensor, batch: usize, length: usize) -> wgtensor::Result<Tensor> {
        let words = self.words.index_select(0, &tokens.reshape([batch * length])?)?;
        let x = words.reshape([batch, length, INFER])?.add(self.positions.narrow(0, 0, length)?)?;
        self.norm.forward(&x, self.eps)
    }
}

impl Layer {
    fn load(weights: &mut Weights, number: usize) -> Result<Self> {
        let name = |name| format!("encoder.layer.{number}.{name}");
        let projections = ["attention.self.query", "attention.self.key", "attention.self.value"];
        Ok(Self {
            projection: Linear::load_joined(weights, &projections.map(name))?,
            attention_output: Linear::load(weights, &name("attention.output.dense"))?,
            attention_norm: LayerNorm::load(weights, &name("attention.output.LayerNorm"))?,
            up: Linear::load(weights, &name("intermediate.dense"))?,
            down: Linear::load(weights, &name("output.dense"))?,
            output_norm: LayerNorm::load(weights, &name("output.LayerNorm"))?,
        })
    }

    /// `x` is `[batch, length, hidden]`, and so is the result.
    fn attend(&self, x: &Tensor, mask: &Tensor, heads: usize, eps: f64) -> wgtensor::Result<Tensor> {
        let shape = [x.shape()[0], x.shape()[1], 3 * heads, INFER];
        let parts = self.projection.forward(x)?.reshape(shape)?.transpose(1, 2)?.split(1, &[heads; 3])?;
        let attended = parts[0].attention(&parts[1], &parts[2], Attention::default().mask(mask))?;
        drop(parts);
        let attended = attended.transpose(1, 2)?.reshape(x.shape())?;
        let sum = self.attention_output.forward(&attended)?.add(x)?;
        self.attention_norm.forward(&sum, eps)
    }

    fn feed_forward(&self, x: &Tensor, eps: f64) -> wgtensor::Result<Tensor> {
        let hidden = self.up.forward(x)?.gelu()?;
        let sum = self.down.forward(&hidden)?.add(x)?;
        self.output_norm.forward(&sum, eps)
    }
}

impl Linear {
    fn load(weights: &mut Weights, name: &str) -> Result<Self> {
        Ok(Self {
            weight: weights.take_weight(&format!("{name}.weight"))?,
            bias: weights.get(&format!("{name}.bias"))?,
        })
    }

    /// Layers that share an input, as one wider layer.
    fn load_joined(weights: &mut Weights, names: &[String; 3]) -> Result<Self> {
        let biases = names.iter().map(|name| weights.get(&format!("{name}.bias"))).collect::<Result<Vec<_>>>()?;
        let weight = weights.take_joined(&names.each_ref().map(|name| format!("{name}.weight")))?;
        Ok(Self { weight, bias: Tensor::concat(&biases, 0)? })
    }

    fn forward(&self, x: &Tensor) -> wgtensor::Result<Tensor> {
        self.weight.linear(x, Some(&self.bias))
    }
}

impl LayerNorm {
    fn load(weights: &Weights, name: &str) -> Result<Self> {
        Ok(Self { weight: weights.get(&format!("{name}.weight"))?, bias: weights.get(&format!("{name}.bias"))? })
    }

    fn forward(&self, x: &Tensor, eps: f64) -> wgtensor::Result<Tensor> {
        x.layer_norm(&self.weight, Some(&self.bias), eps)
    }
}
