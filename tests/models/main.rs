//! Tests the examples' pretrained models against PyTorch's outputs, which `make_expected.py` wrote into `expected/`.
//!
//! A test whose model is not in the cache is skipped, unless `WGTENSOR_TEST_DOWNLOAD=1` lets it download the model.

mod downloads;
mod expected;
mod minilm;
mod resnet;
mod smollm2;

fn main() -> std::process::ExitCode {
    let mut suite = test_support::Suite::default();
    downloads::register(&mut suite);
    minilm::register(&mut suite);
    resnet::register(&mut suite);
    smollm2::register(&mut suite);
    suite.run()
}
