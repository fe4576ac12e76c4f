//! Tests the Llama example on SmolLM2-135M-Instruct: greedy decoding matches transformers, and a decoding step with a
//! KV cache copies nothing, compiles nothing and holds no more memory.

use example_models::llama::{FILES, Llama, REPOSITORY};
use test_support::pretrained::{OrFail, model_folder, strict_device};
use test_support::{Outcome, Stop, Suite, Target, is_full_run, tests_on};
use wgtensor::ndarray::s;
use wgtensor::testing::check_close;
use wgtensor::{Device, DeviceKind, Tensor};

use crate::expected::{expected_tensor, expected_value};

/// The expected logits hold only every 64th token, to keep the file small. `make_expected.py` has the same number.
const LOGIT_STEP: isize = 64;
/// The number of first decoding steps, in which shaders may still be compiled and weights packed.
const WARM_UP: usize = 4;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, [Target::Cpu, Target::Vulkan];
        greedy_tokens_equal_those_of_transformers,
        generating_200_tokens_copies_compiles_and_keeps_nothing_more,
    );
    tests_on!(suite, [Target::Vulkan]; generating_12_tokens_copies_compiles_and_keeps_nothing_more);
}

fn greedy_tokens_equal_those_of_transformers(target: Target) -> Outcome {
    let device = strict_device(target)?;
    let model = Llama::load(&model_folder(REPOSITORY, FILES)?, &device).or_fail()?;
    let message: String = expected_value("smollm2", "prompt")?;
    let mut input = model.chat_prompt(&message).or_fail()?;
    assert_eq!(input, expected_value::<Vec<u32>>("smollm2", "prompt_tokens")?);

    let mut cache = model.cache(input.len() + 32).or_fail()?;
    let (mut tokens, mut sampled_logits) = (Vec::new(), Vec::new());
    for _ in 0..32 {
        let logits = model.logits(&input, &mut cache).or_fail()?;
        input = vec![logits.argmax(-1)?.to_scalar()?];
        tokens.extend_from_slice(&input);
        sampled_logits.push(logits.slice(s![..;LOGIT_STEP])?);
    }
    assert_eq!(tokens, expected_value::<Vec<u32>>("smollm2", "tokens")?);
    assert!(!tokens.contains(&model.end_token));

    // The argmax can survive a sizeable error, so compare logits too: those of the prefill, and of the first decoding
    // step.
    let first_two = Tensor::stack(&sampled_logits[..2], 0)?;
    let expected = expected_tensor("smollm2", "logits")?;
    Ok(check_close(&first_two, &expected, 0.0, 1e-3)?)
}

fn generating_200_tokens_copies_compiles_and_keeps_nothing_more(target: Target) -> Outcome {
    let device = strict_device(target)?;
    if device.info().kind == DeviceKind::Software && !is_full_run() {
        let reason = "takes minutes on a software adapter; WGTENSOR_TEST_FULL=1 runs it";
        return Err(Stop::NotBuilt(reason.into()));
    }
    check_steady_generation(&device, 200)
}

fn generating_12_tokens_copies_compiles_and_keeps_nothing_more(target: Target) -> Outcome {
    check_steady_generation(&strict_device(target)?, 12)
}

/// Generates `tokens` tokens, and compares the device's statistics at the end with those after the warm-up.
fn check_steady_generation(device: &Device, tokens: usize) -> Outcome {
    let model = Llama::load(&model_folder(REPOSITORY, FILES)?, device).or_fail()?;
    let prompt = model.tokenizer.encode("Once upon a time", false).or_fail()?;
    let prompt = prompt.get_ids();
    let capacity = prompt.len() + tokens;
    // The KV cache has keys and values for 30 layers, each with 3 heads of 64 floats of 4 bytes per token.
    let cache_bytes = (2 * 30 * 3 * 64 * 4 * capacity) as u64;

    let mut cache = model.cache(capacity).or_fail()?;
    let mut token = model.next_token(prompt, &mut cache).or_fail()?;
    let mut generate = |count| -> Outcome<_> {
        for _ in 0..count {
            token = model.next_token(&[token], &mut cache).or_fail()?;
        }
        device.synchronize()?;
        Ok(device.stats())
    };
    let warm = generate(WARM_UP)?;
    let end = generate(tokens - 1 - WARM_UP)?;

    assert_eq!(end.copies_on_write, 0);
    assert_eq!(end.compilations, warm.compilations);
    // The cache is allocated up front, so the bytes in use must not grow. The pool may gain scratch space as the
    // sequence gets longer.
    assert_eq!(end.bytes_in_use, warm.bytes_in_use);
    let grown = end.bytes_reserved.saturating_sub(warm.bytes_reserved);
    assert!(grown <= cache_bytes, "the pool grew by {grown} bytes");
    Ok(())
}
