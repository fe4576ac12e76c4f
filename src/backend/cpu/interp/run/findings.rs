//! The faults that checked mode has found in one launch. Checking goes on after a fault, so that a minor one cannot
//! hide a later one.

use naga::Span;

use super::Outcome;
use crate::error::error;
use crate::kernel::Source;
use crate::{Error, ErrorKind};

/// A launch stops at this many findings, since later ones mostly follow from the first.
const MAX_FINDINGS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    OutOfBounds,
    Unwritten,
    Race,
    InactiveLane,
    DivergentMatrix,
    MisalignedMatrix,
}

impl Fault {
    fn name(self) -> &'static str {
        match self {
            Self::OutOfBounds => "out of bounds",
            Self::Unwritten => "a read of what was never written",
            Self::Race => "a data race",
            Self::InactiveLane => "a shuffle from an inactive lane",
            Self::DivergentMatrix => "a cooperative matrix on which a subgroup diverges",
            Self::MisalignedMatrix => "a misaligned cooperative matrix",
        }
    }
}

/// Each kind of fault at each place in the source is one finding, however many invocations meet it.
pub(super) struct Findings<'a> {
    source: &'a Source,
    sites: Vec<(Fault, Span)>,
    lines: Vec<String>,
}

impl<'a> Findings<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { source, sites: Vec::new(), lines: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.sites.is_empty()
    }

    pub fn has_any(&self, fault: Fault) -> bool {
        self.sites.iter().any(|&(known, _)| known == fault)
    }

    pub fn has(&self, fault: Fault, span: Span) -> bool {
        self.sites.contains(&(fault, span))
    }

    /// Records a fault after which the launch can go on. Returns the report as an error once there are too many.
    #[cold]
    pub fn add(&mut self, fault: Fault, span: Span, details: &str) -> Outcome {
        self.sites.push((fault, span));
        self.push_line(span, &format!("{}: {details}", fault.name()));
        if self.sites.len() < MAX_FINDINGS {
            return Ok(());
        }
        let report = error!(Kernel, "{}\nchecking stopped at {MAX_FINDINGS} findings", self.lines.join("\n"));
        Err(Box::new(report))
    }

    /// Records a fault that ends the launch, and returns the whole report.
    #[cold]
    pub fn stop(&mut self, span: Span, what: &str) -> Box<Error> {
        self.push_line(span, what);
        Box::new(self.report())
    }

    /// The outcome of a launch that has run to its end.
    pub fn finish(&self) -> crate::Result<()> {
        if self.is_empty() { Ok(()) } else { Err(self.report()) }
    }

    fn report(&self) -> Error {
        Error::new(ErrorKind::Kernel, self.lines.join("\n"))
    }

    fn push_line(&mut self, span: Span, what: &str) {
        self.lines.push(format!("{}: {what}, at {}", self.source.name(), self.source.describe(span)));
    }
}
