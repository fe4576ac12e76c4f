//! Image classification: the five likeliest ImageNet labels for a photo, with ResNet-18.

mod models {
    pub mod checkpoint;
    pub mod cli;
    pub mod hub;
    pub mod resnet;
}

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Instant;

use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult, RgbImage};
use models::checkpoint::{Config, Result};
use models::cli::{self, Arguments};
use models::hub::Hub;
use models::resnet::{self, ResNet};
use wgtensor::Tensor;

const USAGE: &str = "Prints the five likeliest labels for a JPEG or PNG photo.

Usage: classify [--model DIR] PHOTO

  --model DIR  a folder with config.json and model.safetensors of a timm ResNet-18 or -34
               (default: download timm/resnet18.a1_in1k, 47 MB)

Example:
  cargo run --release --example classify -- cat.jpg";

/// timm's repositories do not name ImageNet's classes; this one's config.json does.
const LABELS_REPOSITORY: &str = "microsoft/resnet-50";
const IMAGENET_CLASSES: usize = 1000;

fn main() -> ExitCode {
    cli::main(USAGE, &[], run)
}

fn run(arguments: &Arguments) -> Result<()> {
    let [path] = arguments.words.as_slice() else {
        return cli::misuse("give one photo");
    };
    let photo = read_photo(path).map_err(|error| format!("cannot read {path}: {error}"))?;
    let device = cli::device()?;
    let folder = arguments.model_folder(resnet::REPOSITORY, resnet::FILES)?;

    let started = Instant::now();
    let model = ResNet::load(&folder, &device)?;
    eprintln!("Loaded the model in {:.2?}", started.elapsed());

    let started = Instant::now();
    let shape = [photo.height() as usize, photo.width() as usize, 3];
    let pixels = Tensor::from_vec(photo.into_raw(), shape, &device)?;
    let logits = model.logits(&model.prepare(&pixels)?)?;
    let (probabilities, classes) = logits.softmax(-1)?.topk(logits.len().min(5), -1)?;
    let (probabilities, classes) = (probabilities.to_vec::<f32>()?, classes.to_vec::<u32>()?);
    eprintln!("Classified the photo in {:.2?}", started.elapsed());

    let labels = imagenet_labels(logits.len()).unwrap_or_else(|error| {
        eprintln!("Showing class numbers, for want of labels: {error}");
        Vec::new()
    });
    for (probability, class) in probabilities.into_iter().zip(classes) {
        let label = labels.get(class as usize).cloned();
        let label = label.unwrap_or_else(|| format!("class {class}"));
        writeln!(stdout(), "{:5.1}%  {label}", 100.0 * probability)?;
    }
    Ok(())
}

/// Decodes a photo, and rotates it as its EXIF orientation says.
fn read_photo(path: &str) -> ImageResult<RgbImage> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let mut decoder = reader.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut photo = DynamicImage::from_decoder(decoder)?;
    photo.apply_orientation(orientation);
    Ok(photo.into_rgb8())
}

fn imagenet_labels(classes: usize) -> Result<Vec<String>> {
    if classes != IMAGENET_CLASSES {
        return Err(format!("the model has {classes} classes, which are not ImageNet's").into());
    }
    let config = Config::read(&Hub::from_env()?.fetch(LABELS_REPOSITORY, &["config.json"])?)?;
    let label = |class| config.get(&format!("id2label/{class}"));
    (0..classes).map(label).collect()
}
