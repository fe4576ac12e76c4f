//! Semantic search: ranks sentences by how close they are in meaning to a query, with all-MiniLM-L6-v2.

mod models {
    pub mod checkpoint;
    pub mod cli;
    pub mod hub;
    pub mod minilm;
}

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Instant;

use models::checkpoint::Result;
use models::cli::{self, Arguments};
use models::minilm::{self, MiniLm};

const USAGE: &str = r#"Ranks sentences by how close they are in meaning to a query.

Usage: embed [--model DIR] QUERY SENTENCE...

  --model DIR  a folder with config.json, tokenizer.json and model.safetensors
               (default: download sentence-transformers/all-MiniLM-L6-v2, 91 MB)

Example:
  cargo run --release --example embed -- "a pet" "The dog barks" "Rates rose again""#;

fn main() -> ExitCode {
    cli::main(USAGE, &[], run)
}

fn run(arguments: &Arguments) -> Result<()> {
    let texts @ [_query, sentences @ ..] = arguments.words.as_slice() else {
        return cli::misuse("give a query, and the sentences to search");
    };
    if sentences.is_empty() {
        return cli::misuse("give at least one sentence after the query");
    }
    let device = cli::device()?;
    let folder = arguments.model_folder(minilm::REPOSITORY, minilm::FILES)?;

    let started = Instant::now();
    let model = MiniLm::load(&folder, &device)?;
    eprintln!("Loaded the model in {:.2?}", started.elapsed());

    // Embeddings have length 1, so their dot product is their cosine similarity.
    let started = Instant::now();
    let embeddings = model.embed(texts)?;
    let query = embeddings.narrow(0, 0, 1)?;
    let candidates = embeddings.narrow(0, 1, sentences.len())?;
    let scores = candidates.mul(query)?.sum(-1)?.to_vec::<f32>()?;
    eprintln!("Embedded {} texts in {:.2?}", texts.len(), started.elapsed());

    let mut ranking: Vec<_> = scores.into_iter().zip(sentences).collect();
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (score, sentence) in ranking {
        writeln!(stdout(), "{score:6.3}  {sentence}")?;
    }
    Ok(())
}
