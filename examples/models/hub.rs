//! Downloads a model's files from the Hugging Face hub, once, into a cache folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use indicatif::{ProgressBar, ProgressStyle};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use super::checkpoint::Result;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(120));

/// Where the files of `repository` are kept: under `WGTENSOR_MODELS`, or else in the user's cache folder.
pub fn folder(repository: &str) -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let path_in = |name| variable(name).map(PathBuf::from);
    let cache = match env::consts::OS {
        "windows" => path_in("LOCALAPPDATA"),
        "macos" => env::home_dir().map(|home| home.join("Library/Caches")),
        _ => path_in("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache"))),
    };
    let models = path_in("WGTENSOR_MODELS").or_else(|| Some(cache?.join("wgtensor/models")));
    let models = models.ok_or("there is no cache folder for models; set WGTENSOR_MODELS")?;
    Ok(models.join(repository))
}

/// Downloads those of `files` that are not yet in the repository's [`folder`], and returns that folder.
pub fn fetch(repository: &str, files: &[&str]) -> Result<PathBuf> {
    let endpoint = env::var("HF_ENDPOINT").ok().filter(|url| !url.is_empty());
    let endpoint = endpoint.as_deref().unwrap_or("https://huggingface.co");
    let endpoint = endpoint.trim_end_matches('/');
    let folder = folder(repository)?;
    for file in files {
        let url = format!("{endpoint}/{repository}/resolve/main/{file}");
        let path = folder.join(file);
        if !path.exists() {
            eprintln!("Downloading {url}");
            download(&url, &path).map_err(|error| format!("cannot download {url} to {}: {error}", path.display()))?;
        }
    }
    Ok(folder)
}

/// Downloads `url` to `path`, which appears only once it is whole.
pub fn download(url: &str, path: &Path) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    // The lock makes programs take turns, and the fixed name lets the next try clear up an interrupted one.
    let partial = path.with_added_extension("partial");
    let mut options = File::options();
    let mut file = options.write(true).create(true).open(&partial)?;
    file.lock()?;
    if path.exists() {
        return Ok(());
    }
    file.set_len(0)?;

    let body = agent().get(url).call()?.into_body();
    if body.mime_type() == Some("text/html") {
        return Err("the server sent a web page; this network may need a login".into());
    }
    let size = body.content_length();
    let template = "{bar:40} {bytes}/{total_bytes} at {bytes_per_sec}, {eta} left";
    let progress = size.map_or_else(ProgressBar::no_length, ProgressBar::new);
    progress.set_style(ProgressStyle::with_template(template)?);
    io::copy(&mut progress.wrap_read(body.into_reader()), &mut file)?;
    file.sync_all()?;
    Ok(fs::rename(partial, path)?)
}

/// A client that trusts what the system trusts, as it must behind a company's proxy.
fn agent() -> Agent {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(PATIENCE)
        .timeout_per_read(PATIENCE)
        .build()
        .new_agent()
}
