//! Finds a model's files on disk, and downloads the missing ones from the Hugging Face hub.
//!
//! Downloads go to the standard Hugging Face cache, which other tools share and the `hf-hub` crate lays out. A model can
//! also live in a plain folder, as `OWNER/NAME/FILE`. That folder is used if `WGTENSOR_MODELS` names it, if it already
//! holds one of the model's files, or if a mirror does not name the commit that the cache files a download under.
//!
//! The requests are made with `ureq`, and not with `hf-hub`'s own client. That client trusts only its bundled
//! certificates, has no timeout, and fails on a mirror that names the commit only in reply to a HEAD request.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use hf_hub::{Cache, CacheRepo};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use super::checkpoint::Result;

/// How long to wait for a connection, or for more data on it.
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(120));

/// Where models come from, and where they are kept.
pub struct Hub {
    /// The address of the hub or of a mirror, without a trailing slash.
    pub endpoint: String,
    /// The root of the plain folders.
    pub plain_root: PathBuf,
    /// The Hugging Face cache, or `None` to keep every model under `plain_root`.
    pub cache_root: Option<PathBuf>,
}

impl Hub {
    /// Reads `HF_ENDPOINT`, `WGTENSOR_MODELS` and the variables that move the caches. An empty one counts as unset.
    pub fn from_env() -> Result<Self> {
        let path_in = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let xdg_cache = path_in("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let (plain_root, cache_root) = match path_in("WGTENSOR_MODELS") {
            Some(root) => (root, None),
            None => {
                let user_cache = match env::consts::OS {
                    "windows" => path_in("LOCALAPPDATA"),
                    "macos" => env::home_dir().map(|home| home.join("Library/Caches")),
                    _ => xdg_cache.clone(),
                };
                let user_cache = user_cache.ok_or("there is no cache folder for models; set WGTENSOR_MODELS")?;
                // This is the order of Python's `huggingface_hub`. `Cache::from_env` knows only `HF_HOME`.
                let home = path_in("HF_HOME").or_else(|| Some(xdg_cache?.join("huggingface")));
                (user_cache.join("wgtensor/models"), path_in("HF_HUB_CACHE").or_else(|| Some(home?.join("hub"))))
            }
        };
        let endpoint = env::var("HF_ENDPOINT").ok().filter(|url| !url.is_empty());
        let endpoint = endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into();
        Ok(Self { endpoint, plain_root, cache_root })
    }

    /// The folder that holds all of the repository's `files`, if they are on disk. It never uses the network.
    pub fn find(&self, repository: &str, files: &[&str]) -> Option<PathBuf> {
        let folder = match self.cache_for(repository, files) {
            // The empty file name stands for the snapshot folder of the `main` branch.
            Some(cache) => cache.get("")?,
            None => self.plain_root.join(repository),
        };
        files.iter().all(|file| folder.join(file).exists()).then_some(folder)
    }

    /// The folder that holds all of the repository's `files`, after downloading those that are missing.
    pub fn fetch(&self, repository: &str, files: &[&str]) -> Result<PathBuf> {
        if let Some(folder) = self.find(repository, files) {
            return Ok(folder);
        }
        if let (Some(cache), Some(file)) = (self.cache_for(repository, files), files.first())
            && let Some(commit) = self.latest_commit(repository, file)?
        {
            let snapshot = self.download_missing(repository, &commit, files, cache.pointer_path(&commit))?;
            // `main` moves last, so that an interrupted download does not hide an older snapshot that is complete.
            cache.create_ref(&commit).map_err(|error| format!("cannot record {}: {error}", snapshot.display()))?;
            return Ok(snapshot);
        }
        self.download_missing(repository, "main", files, self.plain_root.join(repository))
    }

    /// The repository's entry in the Hugging Face cache, or `None` if its plain folder takes precedence.
    fn cache_for(&self, repository: &str, files: &[&str]) -> Option<CacheRepo> {
        let is_in_plain_folder = files.iter().any(|file| self.plain_root.join(repository).join(file).exists());
        let root = self.cache_root.clone().filter(|_| !is_in_plain_folder)?;
        Some(Cache::new(root).model(repository.into()))
    }

    /// The commit that the repository's `main` branch is at, or `None` if the server does not name one.
    fn latest_commit(&self, repository: &str, file: &str) -> Result<Option<String>> {
        let url = self.url(repository, "main", file);
        // The hub names the commit in its own reply, and not in that of the file server that it redirects to. An error
        // status is left for the download to report, since a simple mirror may refuse only HEAD requests.
        let request = agent().head(&url).config().max_redirects(0).http_status_as_error(false).build();
        let response = request.call().map_err(|error| format!("cannot download {url}: {error}"))?;
        let commit = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
        // The commit becomes a folder's name, so anything but a hash is ignored.
        let is_hash = |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        Ok(commit.filter(is_hash).map(String::from))
    }

    fn download_missing(&self, repository: &str, revision: &str, files: &[&str], folder: PathBuf) -> Result<PathBuf> {
        for file in files {
            let (url, path) = (self.url(repository, revision, file), folder.join(file));
            if !path.exists() {
                eprintln!("Downloading {url}");
                download(&url, &path)
                    .map_err(|error| format!("cannot download {url} to {}: {error}", path.display()))?;
            }
        }
        Ok(folder)
    }

    fn url(&self, repository: &str, revision: &str, file: &str) -> String {
        format!("{}/{repository}/resolve/{revision}/{file}", self.endpoint)
    }
}

/// Downloads `url` to `path`, which appears only once it is complete.
fn download(url: &str, path: &Path) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    // The lock keeps two programs from downloading at once. The name is fixed, so the next attempt reuses the file that
    // an interrupted one left.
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

/// An HTTP client that trusts the system's certificates, which it must do to work behind a company's proxy.
fn agent() -> Agent {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(TIMEOUT)
        .timeout_per_read(TIMEOUT)
        .build()
        .new_agent()
}
