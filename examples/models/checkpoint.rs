//! The settings and weights in a model's folder, with errors that name the file and the missing piece.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;
use wgtensor::{Device, Tensor, Weight, io};

pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Reads the file at `path` and parses it.
pub fn parse_file<T, E: Display>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, E>) -> Result<T> {
    let name = path.display();
    let bytes = fs::read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
    Ok(parse(&bytes).map_err(|error| format!("cannot parse {name}: {error}"))?)
}

/// A model's config.json.
pub struct Config {
    path: PathBuf,
    json: Value,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let json = parse_file(&path, |bytes| serde_json::from_slice(bytes))?;
        Ok(Self { path, json })
    }

    /// The setting at `key`, which may be nested, as in `pretrained_cfg/mean`. An absent one is null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let value = self.json.pointer(&format!("/{key}"));
        T::deserialize(value.unwrap_or(&Value::Null)).map_err(|error| {
            let problem = value.map_or("it is missing".into(), |_| error.to_string());
            format!("{}: `{key}`: {problem}", self.path.display()).into()
        })
    }

    /// Fails unless `key` is one of `supported`: another kind of model might run, and be silently wrong.
    pub fn require(&self, key: &str, supported: &[Value]) -> Result<()> {
        let value = self.get(key)?;
        if supported.contains(&value) {
            return Ok(());
        }
        let (path, supported) = (self.path.display(), Value::from(supported));
        Err(format!("{path}: `{key}` is {value}, and this example runs only {supported}").into())
    }
}

/// A model's tensors, from model.safetensors or from the shards that its index lists.
pub struct Weights {
    path: PathBuf,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Weights {
    pub fn load(folder: &Path, device: &Device) -> Result<Self> {
        let index = Some(folder.join("model.safetensors.index.json")).filter(|path| path.exists());
        let path = index.unwrap_or_else(|| folder.join("model.safetensors"));
        let tensors = io::load_safetensors(&path, device)?;
        Ok(Self { path, tensors })
    }

    pub fn get(&self, name: &str) -> Result<Tensor> {
        let missing = || format!("{} has no tensor `{name}`", self.path.display());
        Ok(self.tensors.get(name).ok_or_else(missing)?.clone())
    }

    /// Takes a matrix out of the checkpoint, so that only the form that the device multiplies is left in memory.
    pub fn take_weight(&mut self, name: &str) -> Result<Weight> {
        let matrix = self.get(name)?;
        self.tensors.remove(name);
        Ok(Weight::new(matrix)?)
    }

    /// Takes out the matrices of layers that share an input, as one wider layer. That is one launch in place of several.
    #[allow(dead_code, reason = "not every model has layers that share an input")]
    pub fn take_joined(&mut self, names: &[String]) -> Result<Weight> {
        let matrices = names.iter().map(|name| self.get(name)).collect::<Result<Vec<_>>>()?;
        let joined = Tensor::concat(&matrices, 0)?;
        self.tensors.retain(|name, _| !names.contains(name));
        drop(matrices);
        // Their memory would otherwise wait in the pool for tensors of their size.
        joined.device().trim_memory();
        Ok(Weight::new(joined)?)
    }
}
