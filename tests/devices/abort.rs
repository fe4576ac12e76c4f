//! An app built with `panic = "abort"`, in which no panic can be caught.

use crate::aborting::app;
use crate::machine::Machine;
use crate::support::Outcome;

pub fn an_aborting_app_survives_having_no_driver() -> Outcome {
    Machine::NO_DRIVER.run_program(app()?.arg("no-driver"))
}

pub fn an_aborting_app_survives_a_lost_device() -> Outcome {
    Machine::SHIM.run_program(app()?.arg("submit"))?;
    Machine::SHIM.run_program(app()?.arg("wait"))
}
