//! Tests the sentence-embedding example on all-MiniLM-L6-v2 against transformers.

use example_models::minilm::{FILES, MiniLm, REPOSITORY};
use test_support::pretrained::{OrFail, model_folder, strict_device};
use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::testing::check_close;

use crate::expected::{expected_tensor, expected_value};

pub fn register(suite: &mut Suite) {
    let targets =
        [Target::Cpu, Target::CpuUntuned, Target::Vulkan, Target::Cuda, Target::CudaNoCublas, Target::CudaUntuned];
    tests_on!(suite, &targets; embeddings_of_a_padded_batch_match_pytorch);
    tests_on!(suite, [Target::Cpu]; a_text_longer_than_the_model_takes_is_cut);
}

fn embeddings_of_a_padded_batch_match_pytorch(target: Target) -> Outcome {
    let device = strict_device(target)?;
    let model = MiniLm::load(&model_folder(REPOSITORY, FILES)?, &device).or_fail()?;
    let sentences: Vec<String> = expected_value("minilm", "sentences")?;
    let embeddings = model.embed(&sentences).or_fail()?;
    let expected = expected_tensor("minilm", "embeddings")?;
    check_close(&embeddings, &expected, 0.0, 1e-4)?;
    assert_eq!(device.stats().fallbacks, 0);
    Ok(())
}

fn a_text_longer_than_the_model_takes_is_cut(target: Target) -> Outcome {
    let device = strict_device(target)?;
    let model = MiniLm::load(&model_folder(REPOSITORY, FILES)?, &device).or_fail()?;
    // The model takes 256 tokens: these 254 words, [CLS] and [SEP].
    let fits = "word ".repeat(254);
    let too_long = fits.clone() + &"other ".repeat(1000);
    let embeddings = model.embed(&[fits, too_long]).or_fail()?;
    let row = |row| embeddings.narrow(0, row, 1);
    Ok(check_close(&row(1)?, &row(0)?, 0.0, 1e-6)?)
}
