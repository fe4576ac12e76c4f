//! Text generation: streams SmolLM2-135M-Instruct's reply to a prompt.

mod models {
    pub mod checkpoint;
    pub mod cli;
    pub mod hub;
    pub mod llama;
}

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Instant;

use models::checkpoint::Result;
use models::cli::{self, Arguments};
use models::llama::{self, Llama};

const USAGE: &str = r#"Streams a small language model's reply to a prompt.

Usage: generate [--model DIR] [--tokens COUNT] PROMPT...

  --model DIR     a folder with config.json, tokenizer.json and model.safetensors of a SmolLM2
                  (default: download HuggingFaceTB/SmolLM2-135M-Instruct, 271 MB)
  --tokens COUNT  the longest reply (default: 200)

Example:
  cargo run --release --example generate -- "Explain why the sky is blue.""#;

fn main() -> ExitCode {
    cli::main(USAGE, &["--tokens"], run)
}

fn run(arguments: &Arguments) -> Result<()> {
    if arguments.words.is_empty() {
        return cli::misuse("give a prompt");
    }
    let limit = arguments.option("--tokens").unwrap_or("200");
    let Ok(limit @ 1..) = limit.parse::<usize>() else {
        return cli::misuse(format!("--tokens takes a count of 1 or more, not `{limit}`"));
    };
    let device = cli::device()?;
    let folder = arguments.model_folder(llama::REPOSITORY, llama::FILES)?;

    let started = Instant::now();
    let model = Llama::load(&folder, &device)?;
    eprintln!("Loaded the model in {:.2?}\n", started.elapsed());

    let prompt = model.chat_prompt(&arguments.words.join(" "))?;
    let started = Instant::now();
    let mut cache = model.cache(prompt.len().saturating_add(limit))?;
    let mut token = model.next_token(&prompt, &mut cache)?;
    let reading = started.elapsed();

    // A token may end in the middle of a character; the stream holds it back until the rest arrives.
    let mut text = model.tokenizer.decode_stream(true);
    let started = Instant::now();
    let mut steps = 0;
    while token != model.end_token {
        write!(stdout(), "{}", text.step(token)?.unwrap_or_default())?;
        stdout().flush()?;
        if steps + 1 == limit {
            break;
        }
        token = model.next_token(&[token], &mut cache)?;
        steps += 1;
    }
    let speed = steps as f64 / started.elapsed().as_secs_f64();
    writeln!(stdout())?;
    eprintln!("\nRead {} tokens in {reading:.2?}, and wrote {} at {speed:.1} tokens/s", prompt.len(), steps + 1);
    Ok(())
}
