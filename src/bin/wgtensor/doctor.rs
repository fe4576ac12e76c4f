//! `wgtensor doctor`: which APIs work, why the others do not, and what to do about it.

use serde_json::{Map, Value, json};
use wgtensor::{ApiDiagnosis, Diagnosis};

use crate::failure::Result;
use crate::{devices, output};

const EXAMPLES: &str = "\
It exits with 0 whatever it finds. An app gets the same report, for its own process, from `wgtensor::diagnose()`.

Examples:
  wgtensor doctor                                         the text for a bug report
  wgtensor doctor --json | jq -e '.apis | any(.usable)'   fails unless a GPU works
  WGTENSOR_DEVICE=cuda wgtensor doctor                    what a program would get with that setting";

/// Say which GPU APIs work, why the others do not, and how to fix them
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {}

pub fn run(json: bool) -> Result {
    let diagnosis = wgtensor::diagnose();
    if json { output::print_json(&to_json(&diagnosis)) } else { output::print(diagnosis) }
}

fn to_json(diagnosis: &Diagnosis) -> Value {
    let api = |api: &ApiDiagnosis| {
        json!({
            "api": api.api.to_string().to_lowercase(),
            "usable": api.usable,
            "problem": api.problem,
            "fix": api.fix,
            "library": api.library.as_ref().map(|file| file.to_string_lossy()),
            "details": api.details.iter().map(|(label, text)| (label.to_lowercase(), json!(text))).collect::<Map<_, _>>(),
        })
    };
    let variables = diagnosis.variables.iter().map(|(name, value)| (name.clone(), json!(value)));
    json!({
        "version": diagnosis.version,
        "features": diagnosis.features,
        "platform": diagnosis.platform,
        "cpu": { "instruction_set": diagnosis.instruction_set, "threads": diagnosis.threads },
        "environment": variables.collect::<Map<_, _>>(),
        "apis": diagnosis.apis.iter().map(api).collect::<Vec<_>>(),
        "devices": diagnosis.devices.iter().map(devices::to_json).collect::<Vec<_>>(),
        "selected": diagnosis.selected.as_ref().map(|info| &info.selector),
        "reason": diagnosis.reason,
    })
}
