//! Picks the cases that `--filter` names.

use crate::failure::{Failure, Result};

/// The `--filter` options of a subcommand that has a list of cases.
#[derive(clap::Args)]
pub struct Filter {
    /// Only the cases with this text in their name, in any letter case; repeat it to take more
    #[arg(long = "filter", short = 'f', value_name = "TEXT")]
    texts: Vec<String>,
}

impl Filter {
    /// Keeps the cases whose name contains any of the texts. A text that matches nothing is an error, since a mistyped
    /// filter would otherwise look like a success.
    pub fn apply<T>(&self, mut cases: Vec<T>, name: impl Fn(&T) -> String) -> Result<Vec<T>> {
        let matches = |case: &T, text: &str| normalize(&name(case)).contains(&normalize(text));
        if let Some(text) = self.texts.iter().find(|text| !cases.iter().any(|case| matches(case, text))) {
            let names: String = cases.iter().map(|case| format!("\n  {}", name(case))).collect();
            return Err(Failure::Misuse(format!("the cases are:{names}\n--filter {text:?} matches none of them")));
        }
        cases.retain(|case| self.texts.is_empty() || self.texts.iter().any(|text| matches(case, text)));
        Ok(cases)
    }
}

/// Makes matching ignore letter case, runs of white space, and the difference between `×` and `x`.
fn normalize(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase().replace('×', "x")
}
