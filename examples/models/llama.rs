//! SmolLM2, a Llama decoder. Its weights stay BF16, which halves what each token reads; activations are F32.

use std::path::Path;

use serde_json::{Value, json};
use tokenizers::Tokenizer;
use wgtensor::ndarray::s;
use wgtensor::{Attention, DType, Device, INFER, Rope, Tensor, Weight};

use super::checkpoint::{Config, Result, Weights, parse_file};

pub const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const FILES: &[&str] = &["config.json", "tokenizer.json", "model.safetensors"];

/// What the model's chat template puts first.
const SYSTEM_PROMPT: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";

pub struct Llama {
    pub tokenizer: Tokenizer,
    /// The token that ends a reply.
    pub end_token: u32,
    /// Turns tokens into vectors, and the last vector back into a score for each token.
    embeddings: Weight,
    layers: Vec<Layer>,
    norm: RmsNorm,
    key_heads: usize,
    head_size: usize,
    rope_theta: f32,
    max_tokens: usize,
}

struct Layer {
    attention_norm: RmsNorm,
    /// The queries', keys' and values' weights, one after another.
    projection: Weight,
    attention_output: Weight,
    mlp_norm: RmsNorm,
    /// The gate's weights, and then those of what it gates.
    gate_and_up: Weight,
    down: Weight,
}

struct RmsNorm {
    weight: Tensor,
    eps: f64,
}

/// What the model remembers of a text. It is allocated once, and each step writes its part in place.
pub struct Cache {
    /// Each layer's keys and values, `[1, key heads, capacity, head size]`.
    layers: Vec<(Tensor, Tensor)>,
    /// The rotation of each position, `[capacity, head size / 2]`.
    cos: Tensor,
    sin: Tensor,
    filled: usize,
}

/// The positions of the tokens that one step takes.
struct Positions {
    start: usize,
    end: usize,
    cos: Tensor,
    sin: Tensor,
}

impl Llama {
    pub fn load(folder: &Path, device: &Device) -> Result<Self> {
        let config = Config::read(folder)?;
        config.require("model_type", &[json!("llama")])?;
        config.require("hidden_act", &[json!("silu")])?;
        config.require("tie_word_embeddings", &[json!(true)])?;
        for feature in ["rope_scaling", "attention_bias", "mlp_bias"] {
            config.require(feature, &[Value::Null, json!(false)])?;
        }
        let hidden_size: usize = config.get("hidden_size")?;
        let heads: std::num::NonZeroUsize = config.get("num_attention_heads")?;
        let eps = config.get("rms_norm_eps")?;

        let path = folder.join("tokenizer.json");
        let mut weights = Weights::load(folder, device)?;
        let layers = (0..config.get("num_hidden_layers")?).map(|n| Layer::load(&mut weights, n, eps));
        let layers = layers.collect::<Result<_>>()?;
        Ok(Self {
            tokenizer: parse_file(&path, |bytes| Tokenizer::from_bytes(bytes))?,
            end_token: config.get("eos_token_id")?,
            embeddings: weights.take_weight("model.embed_tokens.weight")?,
            layers,
            norm: RmsNorm::new(weights.get("model.norm.weight")?, eps)?,
            key_heads: config.get("num_key_value_heads")?,
            head_size: hidden_size / heads,
            rope_theta: config.get("rope_theta")?,
            max_tokens: config.get("max_position_embeddings")?,
        })
    }

    /// The tokens of a conversation in which the user has said `message` and the model is about to reply.
    pub fn chat_prompt(&self, message: &str) -> Result<Vec<u32>> {
        let turn = |role, text| format!("<|im_start|>{role}\n{text}<|im_end|>\n");
        let turns = turn("system", SYSTEM_PROMPT) + &turn("user", message);
        let chat = turns + "<|im_start|>assistant\n";
        Ok(self.tokenizer.encode(chat, false)?.get_ids().to_vec())
    }

    /// An empty cache with room for `capacity` tokens.
    pub fn cache(&self, capacity: usize) -> Result<Cache> {
        let (device, most) = (self.embeddings.device(), self.max_tokens);
        if capacity > most {
            let problem = format!("the prompt and the reply may take {capacity} tokens");
            return Err(format!("{problem}, and this model has room for {most}").into());
        }
        let shape = [1, self.key_heads, capacity, self.head_size];
        let zeros = || Tensor::zeros(shape, DType::F32, device);
        let layers = self.layers.iter().map(|_| Ok((zeros()?, zeros()?)));

        let pairs = self.head_size / 2;
        let frequency = |pair| self.rope_theta.powf(pair as f32 / pairs as f32).recip();
        let frequencies = Tensor::from_vec((0..pairs).map(frequency).collect(), [pairs], device)?;
        let positions = Tensor::arange(0, capacity, 1, DType::F32, device)?;
        let angles = positions.unsqueeze(1)?.mul(frequencies)?;
        Ok(Cache {
            layers: layers.collect::<Result<_>>()?,
            cos: angles.cos()?.eval()?,
            sin: angles.sin()?.eval()?,
            filled: 0,
        })
    }

    /// Adds `tokens` to the text in `cache`, and gives the likeliest token to follow.
    pub fn next_token(&self, tokens: &[u32], cache: &mut Cache) -> Result<u32> {
        Ok(self.logits(tokens, cache)?.argmax(-1)?.to_scalar()?)
    }

    /// Adds `tokens` to the text in `cache`, and gives the score of each token that might follow.
    pub fn logits(&self, tokens: &[u32], cache: &mut Cache) -> Result<Tensor> {
        let positions = Positions {
            start: cache.filled,
            end: cache.filled + tokens.len(),
            cos: cache.cos.narrow(0, cache.filled, tokens.len())?,
            sin: cache.sin.narrow(0, cache.filled, tokens.len())?,
        };
        let tokens = Tensor::from_slice(tokens, [tokens.len()], self.embeddings.device())?;
        let mut x = self.embeddings.rows(&tokens)?;
        for (layer, (keys, values)) in self.layers.iter().zip(&mut cache.layers) {
            x = x.add(layer.attend(&x, &positions, keys, values)?)?;
            x = x.add(layer.feed_forward(&x)?)?;
        }
        cache.filled = positions.end;
        let last = self.norm.forward(&x.slice(s![-1.., ..])?)?;
        Ok(self.embeddings.linear(&last, None)?.squeeze(0)?)
    }
}

impl Layer {
    fn load(weights: &mut Weights, number: usize, eps: f64) -> Result<Self> {
        let name = |name| format!("model.layers.{number}.{name}.weight");
        Ok(Self {
            attention_norm: RmsNorm::new(weights.get(&name("input_layernorm"))?, eps)?,
            attention_output: weights.take_weight(&name("self_attn.o_proj"))?,
            mlp_norm: RmsNorm::new(weights.get(&name("post_attention_layernorm"))?, eps)?,
            down: weights.take_weight(&name("mlp.down_proj"))?,
            projection: weights.take_joined(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].map(name))?,
            gate_and_up: weights.take_joined(&["mlp.gate_proj", "mlp.up_proj"].map(name))?,
        })
    }

    /// `x` is `[length, hidden]`, and so is the result.
    fn attend(&self, x: &Tensor, at: &Positions, keys: &mut Tensor, values: &mut Tensor) -> wgtensor::Result<Tensor> {
        let x = self.attention_norm.forward(x)?;
        let (key_heads, size) = (keys.shape()[1], keys.shape()[3]);
        let heads = self.projection.linear(&x, None)?.reshape([1, at.end - at.start, INFER, size])?.transpose(1, 2)?;
        let query_heads = x.shape()[1] / size;
        // The split fails if the config's heads are not the checkpoint's.
        let parts = heads.split(1, &[query_heads + key_heads, key_heads])?;
        let rotated = parts[0].rope(&at.cos, &at.sin, Rope::Halves)?;

        // No view of the cache outlives this call, so these writes never have to copy it.
        let new = s![.., .., at.start..at.end, ..];
        keys.assign(new, &rotated.narrow(1, query_heads, key_heads)?)?;
        values.assign(new, &parts[1])?;

        let q = rotated.narrow(1, 0, query_heads)?;
        let (k, v) = (keys.narrow(2, 0, at.end)?, values.narrow(2, 0, at.end)?);
        let attended = q.attention(&k, &v, Attention::default().causal(true))?;
        let attended = attended.transpose(1, 2)?.reshape(x.shape())?;
        self.attention_output.linear(&attended, None)
    }

    fn feed_forward(&self, x: &Tensor) -> wgtensor::Result<Tensor> {
        let both = self.gate_and_up.linear(&self.mlp_norm.forward(x)?, None)?;
        let width = both.shape()[1] / 2;
        let hidden = both.narrow(1, 0, width)?.silu()?.mul(both.narrow(1, width, width)?)?;
        self.down.linear(&hidden, None)
    }
}

impl RmsNorm {
    fn new(weight: Tensor, eps: f64) -> Result<Self> {
        let weight = weight.cast(DType::F32)?.eval()?;
        Ok(Self { weight, eps })
    }

    fn forward(&self, x: &Tensor) -> wgtensor::Result<Tensor> {
        x.rms_norm(&self.weight, self.eps)
    }
}
