//! Tests loading and saving safetensors and npy files. `make_fixtures.py` wrote the files in `fixtures/` with NumPy and
//! Python's safetensors, which serve as the reference.

mod bad_files;
#[cfg(unix)]
mod interrupted;
mod limits;
mod metadata;
mod npy;
mod safetensors;
mod samples;
mod saving;

fn main() -> std::process::ExitCode {
    let mut suite = test_support::Suite::default();
    bad_files::register(&mut suite);
    #[cfg(unix)]
    interrupted::register(&mut suite);
    limits::register(&mut suite);
    metadata::register(&mut suite);
    npy::register(&mut suite);
    safetensors::register(&mut suite);
    saving::register(&mut suite);
    suite.run()
}
