//! The command line that the model examples share. Results go to stdout, and all else to stderr.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, io};

use wgtensor::Device;

use super::checkpoint::Result;
use super::hub::Hub;

const ENVIRONMENT: &str = "Environment:
  WGTENSOR_DEVICE  where to run, such as cpu or gpu:1 (default: the best GPU, or the CPU)
  WGTENSOR_MODELS  a folder to keep downloads in (default: the Hugging Face cache, which HF_HOME moves)
  HF_ENDPOINT      a mirror of https://huggingface.co";

/// The parsed command line: the options with their values, and the positional arguments as `words`.
#[derive(Default)]
pub struct Arguments {
    options: HashMap<String, String>,
    pub words: Vec<String>,
    help: bool,
}

impl Arguments {
    fn parse(known: &[&str]) -> Result<Self> {
        let words: Result<Vec<_>, _> = env::args_os().skip(1).map(|w| w.into_string()).collect();
        let words = words.or_else(|word| misuse(format!("{word:?} is not valid Unicode")))?;
        let mut words = words.into_iter();
        let mut arguments = Self::default();
        while let Some(word) = words.next() {
            match word.as_str() {
                "--" => arguments.words.extend(&mut words),
                "-h" | "--help" => arguments.help = true,
                name if name == "--model" || known.contains(&name) => {
                    let Some(value) = words.next() else {
                        return misuse(format!("{name} needs a value"));
                    };
                    arguments.options.insert(word, value);
                }
                name if name.starts_with("--") => return misuse(format!("unknown option {name}")),
                _ => arguments.words.push(word),
            }
        }
        Ok(arguments)
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    /// The folder that `--model` names, or else the one that `repository` is downloaded to.
    pub fn model_folder(&self, repository: &str, files: &[&str]) -> Result<PathBuf> {
        match self.option("--model") {
            Some(folder) => Ok(folder.into()),
            None => Hub::from_env()
                .and_then(|hub| hub.fetch(repository, files))
                .map_err(|error| format!("{error}\nTo use a copy that you have, pass --model DIR.").into()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Misuse(String);

/// Returns an error that [`main`] prints with the usage message, and that exits with 2.
pub fn misuse<T>(problem: impl Into<String>) -> Result<T> {
    Err(Misuse(problem.into()).into())
}

/// Picks a device, and says which and why.
pub fn device() -> Result<Device> {
    let device = Device::auto()?;
    eprintln!("Running on {device}: {}", device.reason());
    Ok(device)
}

/// Runs an example that takes `--model` and `options`. Exits with 1 on failure and 2 on misuse.
pub fn main(usage: &str, options: &[&str], run: fn(&Arguments) -> Result<()>) -> ExitCode {
    let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    let outcome = match Arguments::parse(options) {
        Ok(arguments) if arguments.help => {
            println!("{usage}\n\n{ENVIRONMENT}");
            Ok(())
        }
        parsed => parsed.and_then(|arguments| run(&arguments)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) if error.is::<Misuse>() => {
            eprintln!("error: {error}\n\n{usage}");
            ExitCode::from(2)
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
