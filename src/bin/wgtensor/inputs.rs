//! Reads the files that `--input NAME=FILE.npy` names.

use std::path::PathBuf;

use wgtensor::{Device, Tensor};

use crate::failure::{Failure, Result};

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

    /// Each input's name and tensor. `names` are those of the model's inputs.
    pub fn read(&self, names: &[&str], device: &Device) -> Result<Vec<(String, Tensor)>> {
        let mut tensors: Vec<(String, Tensor)> = Vec::new();
        for typed in &self.typed {
            let (name, file) = split(typed, names)?;
            if tensors.iter().any(|(earlier, _)| earlier == name) {
                return Err(Failure::Misuse(format!("--input gives {name:?} twice; give each input once")));
            }
            let path = expand_home(file);
            if !path.exists() && names.iter().any(|other| file.contains(&format!("{other}="))) {
                return Err(Failure::Misuse(format!(
                    "--input {typed:?} has several inputs; give one --input for each"
                )));
            }
            tensors.push((name.into(), wgtensor::io::load_npy(path, device)?));
        }
        Ok(tensors)
    }
}

/// Both a name and a path may hold `=`, so the model's own names decide where one ends.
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

/// Without the spaces and the pair of quotes that some shells and editors leave in.
fn unquote(text: &str) -> &str {
    let text = text.trim();
    let within = |(open, close)| text.strip_prefix(open)?.strip_suffix(close).filter(|inner| !inner.contains(close));
    [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')].into_iter().find_map(within).unwrap_or(text)
}

/// Most shells leave a `~` alone after `NAME=`.
fn expand_home(file: &str) -> PathBuf {
    match (file.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => file.into(),
    }
}
