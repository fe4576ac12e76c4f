//! Reads the files that `--input NAME=FILE.npy` names.

use std::path::{Path, PathBuf};

use wgtensor::onnx::ValueInfo;
use wgtensor::{DType, Device, Tensor};

use crate::failure::{Failure, Result};
use crate::output;

/// The `--input` options of a subcommand that runs a model.
#[derive(clap::Args)]
pub struct Inputs {
    /// One of the model's inputs, and the NumPy file that holds it; repeat it for each
    #[arg(long = "input", short = 'i', value_name = "NAME=FILE.npy")]
    typed: Vec<String>,
}

impl Inputs {
    pub fn is_empty(&self) -> bool {
        self.typed.is_empty()
    }

    /// Parses the options into each input's name and file. `names` lists the model's inputs.
    pub fn files(&self, names: &[&str]) -> Result<Vec<(String, PathBuf)>> {
        let mut files: Vec<(String, PathBuf)> = Vec::new();
        for typed in &self.typed {
            let (name, file) = split(typed, names)?;
            if files.iter().any(|(earlier, _)| earlier == name) {
                return Err(Failure::Misuse(format!("--input gives {name:?} twice; give each input once")));
            }
            let path = expand_home(file);
            if !path.exists() && names.iter().any(|other| file.contains(&format!("{other}="))) {
                return Err(Failure::Misuse(format!(
                    "--input {typed:?} has several inputs; give one --input for each"
                )));
            }
            files.push((name.into(), path));
        }
        Ok(files)
    }
}

/// Loads one input. If its dtype is not the one that the model declares, the error says how to convert it in NumPy.
pub fn read(file: &Path, declared: Option<&ValueInfo>, device: &Device) -> Result<Tensor> {
    let tensor = wgtensor::io::load_npy(file, device)?;
    let (file, found) = (file.display(), tensor.dtype());
    match declared {
        Some(input) if (found, input.dtype) == (DType::F32, DType::BF16) => {
            output::note(format_args!("NumPy has no BF16, so the F32 values of {file} are rounded to it"));
            Ok(tensor.cast(DType::BF16)?.eval()?)
        }
        Some(input) if found != input.dtype => Err(Failure::Failed(format!(
            "{file} holds {} ({found}), and the model expects {input}; save it with \
             `numpy.save(FILE, array.astype(\"{}\"))`",
            numpy_name(found),
            numpy_name(input.dtype)
        ))),
        _ => Ok(tensor),
    }
}

/// The NumPy dtype in which to save a tensor's values.
fn numpy_name(dtype: DType) -> String {
    let family = match dtype {
        DType::Bool => return "bool".into(),
        DType::BF16 => return numpy_name(DType::F32),
        DType::U8 | DType::U32 => "uint",
        DType::F16 | DType::F32 | DType::F64 => "float",
        _ => "int",
    };
    format!("{family}{}", 8 * dtype.size())
}

/// Splits `NAME=FILE`. Both halves may contain `=`, so the model's input names decide where to split. A model with a
/// single input needs no `NAME=`.
fn split<'a>(typed: &'a str, names: &[&'a str]) -> Result<(&'a str, &'a str)> {
    let typed = unquote(typed);
    let splits = || typed.match_indices('=').map(|(at, _)| (unquote(&typed[..at]), unquote(&typed[at + 1..])));
    let known = splits().rfind(|(name, _)| names.contains(name));
    let alone = match names {
        [only] if !typed.contains('=') || expand_home(typed).is_file() => Some((*only, typed)),
        _ => None,
    };
    match known.or(alone).or_else(|| splits().next()) {
        Some((name, file)) if !name.is_empty() && !file.is_empty() => Ok((name, file)),
        _ => Err(Failure::Misuse(format!("--input {typed:?} is not NAME=FILE.npy; the model's inputs are {names:?}"))),
    }
}

/// Strips the spaces and the pair of quotes that some shells and editors leave around an argument.
fn unquote(text: &str) -> &str {
    let text = text.trim();
    let within = |(open, close)| text.strip_prefix(open)?.strip_suffix(close).filter(|inner| !inner.contains(close));
    [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')].into_iter().find_map(within).unwrap_or(text)
}

/// Expands a leading `~/`, which most shells leave alone after `NAME=`.
fn expand_home(file: &str) -> PathBuf {
    match (file.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => file.into(),
    }
}
