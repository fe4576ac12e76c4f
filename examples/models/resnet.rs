//! A ResNet as timm stores it, and the preparation of a photo for it.

use std::path::Path;

use serde_json::json;
use wgtensor::{Conv, DType, Device, INFER, Pool, Resize, Tensor, Weight};

use super::checkpoint::{Config, Result, Weights};

pub const REPOSITORY: &str = "timm/resnet18.a1_in1k";
pub const FILES: &[&str] = &["config.json", "model.safetensors"];

const BATCH_NORM_EPS: f64 = 1e-5;

pub struct ResNet {
    /// The side of the square that the model sees, and the shorter side of the photo that it is cut from.
    crop: usize,
    short_side: usize,
    mean: Tensor,
    std: Tensor,
    stem: NormedConv,
    blocks: Vec<Block>,
    classifier: Weight,
    classifier_bias: Tensor,
}

struct Block {
    /// One, or two in the deeper models' bottlenecks.
    inner: Vec<NormedConv>,
    last: NormedConv,
    shortcut: Option<NormedConv>,
}

/// A convolution with the batch norm that follows it folded into its weight and bias.
struct NormedConv {
    weight: Tensor,
    bias: Tensor,
    stride: usize,
    padding: usize,
}

impl ResNet {
    pub fn load(folder: &Path, device: &Device) -> Result<Self> {
        let config = Config::read(folder)?;
        config.require("architecture", &[json!("resnet18"), json!("resnet34"), json!("resnet50")])?;
        let [_, _, crop]: [usize; 3] = config.get("pretrained_cfg/input_size")?;
        let crop_share: f64 = config.get("pretrained_cfg/crop_pct")?;
        let per_channel = |key| -> Result<Tensor> {
            let values: [f32; 3] = config.get(key)?;
            Ok(Tensor::from_slice(&values, [3, 1, 1], device)?)
        };

        let mut weights = Weights::load(folder, device)?;
        let mut blocks = Vec::new();
        for stage in 1..=4 {
            blocks.push(Block::load(&weights, stage, 0)?);
            let name = |block| format!("layer{stage}.{block}.conv1.weight");
            for block in (1..).take_while(|&block| weights.tensors.contains_key(&name(block))) {
                blocks.push(Block::load(&weights, stage, block)?);
            }
        }
        Ok(Self {
            crop,
            short_side: (crop as f64 / crop_share) as usize,
            mean: per_channel("pretrained_cfg/mean")?,
            std: per_channel("pretrained_cfg/std")?,
            stem: NormedConv::load(&weights, "conv1", "bn1", 2)?,
            blocks,
            classifier: weights.take_weight("fc.weight")?,
            classifier_bias: weights.get("fc.bias")?,
        })
    }

    /// Shrinks, crops and normalises a U8 photo of shape `[height, width, 3]` into a batch of one, as timm does.
    pub fn prepare(&self, photo: &Tensor) -> Result<Tensor> {
        let &[height @ (1..), width @ (1..), 3] = photo.shape() else {
            return Err(format!("shape {:?} is not that of a photo", photo.shape()).into());
        };
        let scaled = |side: usize| side.saturating_mul(self.short_side) / height.min(width);
        let mut x = photo.permute([2, 0, 1])?.unsqueeze(0)?.cast(DType::F32)?;
        // timm resizes with Pillow, which takes one axis at a time and rounds to bytes after each.
        let across = (3, [height, scaled(width)]);
        let down = (2, [scaled(height), self.crop]);
        for (axis, size) in [across, down] {
            x = x.resize(size, Resize::bicubic().antialias(true))?;
            let margin = x.shape()[axis].saturating_sub(self.crop) as f64 / 2.0;
            x = x.narrow(axis as isize, margin.round_ties_even() as usize, self.crop)?;
            x = x.round()?.clamp(0, 255)?;
        }
        Ok(x.div(255)?.sub(&self.mean)?.div(&self.std)?)
    }

    /// The score of each class, `[batch, classes]`, for prepared images of shape `[batch, 3, height, width]`.
    pub fn logits(&self, images: &Tensor) -> Result<Tensor> {
        let x = self.stem.forward(images)?.relu()?;
        let mut x = x.max_pool2d(Pool::new(3).stride(2).padding(1))?;
        for block in &self.blocks {
            x = block.forward(&x)?;
        }
        let features = x.mean([2, 3])?;
        Ok(self.classifier.linear(&features, Some(&self.classifier_bias))?)
    }
}

impl Block {
    fn load(weights: &Weights, stage: usize, block: usize) -> Result<Self> {
        let name = |part: &str| format!("layer{stage}.{block}.{part}");
        let has = |conv| weights.tensors.contains_key(&format!("{}.weight", name(conv)));
        let conv = |conv, norm, stride| NormedConv::load(weights, &name(conv), &name(norm), stride);
        let stride = if stage > 1 && block == 0 { 2 } else { 1 };
        let is_bottleneck = has("conv3");
        let (inner, last) = if is_bottleneck {
            (vec![conv("conv1", "bn1", 1)?, conv("conv2", "bn2", stride)?], conv("conv3", "bn3", 1)?)
        } else {
            (vec![conv("conv1", "bn1", stride)?], conv("conv2", "bn2", 1)?)
        };
        let changes_shape = block == 0 && (stage > 1 || is_bottleneck);
        let shortcut = changes_shape.then(|| conv("downsample.0", "downsample.1", stride));
        Ok(Self { inner, last, shortcut: shortcut.transpose()? })
    }

    fn forward(&self, x: &Tensor) -> wgtensor::Result<Tensor> {
        let shortcut = match &self.shortcut {
            Some(shortcut) => shortcut.forward(x)?,
            None => x.clone(),
        };
        let hidden = self.inner.iter().try_fold(x.clone(), |x, conv| conv.forward(&x)?.relu())?;
        self.last.forward(&hidden)?.add(shortcut)?.relu()
    }
}

impl NormedConv {
    fn load(weights: &Weights, conv: &str, norm: &str, stride: usize) -> Result<Self> {
        let norm = |part| weights.get(&format!("{norm}.{part}"));
        let deviation = norm("running_var")?.add(BATCH_NORM_EPS)?.sqrt()?;
        let scale = norm("weight")?.div(deviation)?.eval()?;
        let bias = norm("bias")?.sub(norm("running_mean")?.mul(&scale)?)?;
        let weight = weights.get(&format!("{conv}.weight"))?;
        let weight = weight.mul(scale.reshape([INFER, 1, 1, 1])?)?;
        // A GPU reads filters fastest with their channels last in memory, and would otherwise copy them in each call.
        let weight = weight.permute([0, 2, 3, 1])?.contiguous()?.permute([0, 3, 1, 2])?;
        Ok(Self { padding: weight.shape()[3] / 2, weight, bias: bias.eval()?, stride })
    }

    fn forward(&self, x: &Tensor) -> wgtensor::Result<Tensor> {
        let options = Conv::default().stride(self.stride).padding(self.padding);
        x.conv2d(&self.weight, Some(&self.bias), options)
    }
}
