//! Parses an einsum equation into a label for each axis of each operand and of the output.

use crate::Result;
use crate::error::{ensure, error};

/// The label of an axis. The axes under `...` are numbered from the last, so that they line up as in broadcasting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Label {
    Ellipsis(std::cmp::Reverse<usize>),
    Letter(char),
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Ellipsis(_) => f.write_str("`...`"),
            Self::Letter(letter) => write!(f, "`{letter}`"),
        }
    }
}

pub(super) struct Equation {
    pub inputs: Vec<Vec<Label>>,
    pub output: Vec<Label>,
}

impl Equation {
    pub fn parse(text: &str, shapes: &[&[usize]]) -> Result<Self> {
        let compact: String = text.split_whitespace().collect();
        let (left, right) = compact.split_once("->").map_or((&compact[..], None), |(left, right)| (left, Some(right)));
        let terms = left.split(',').count();
        ensure!(
            terms == shapes.len(),
            InvalidArgument,
            "einsum: {text:?} has {terms} operands, and {} tensors were given",
            shapes.len()
        );
        let mut inputs = Vec::new();
        for (term, shape) in left.split(',').zip(shapes) {
            let letters = term.chars().filter(char::is_ascii_alphabetic).count();
            let labels = labels(text, term, shape.len().saturating_sub(letters))?;
            ensure!(
                labels.len() == shape.len(),
                Shape,
                "einsum: {term:?} of {text:?} names {letters} axes, and its tensor is {shape:?}"
            );
            inputs.push(labels);
        }
        let mut all: Vec<Label> = inputs.concat();
        let count = |label: &Label| inputs.iter().flatten().filter(|other| *other == label).count();
        all.sort_unstable();
        all.dedup();
        let output = match right {
            // NumPy's rule: the broadcast axes, then the letters that appear once, in alphabetical order.
            None => all.into_iter().filter(|label| matches!(label, Label::Ellipsis(_)) || count(label) == 1).collect(),
            Some(term) => labels(text, term, all.iter().filter(|label| matches!(label, Label::Ellipsis(_))).count())?,
        };
        for (at, label) in output.iter().enumerate() {
            ensure!(count(label) > 0, InvalidArgument, "einsum: {label} is in the output of {text:?}, but in no input");
            ensure!(
                !output[..at].contains(label),
                InvalidArgument,
                "einsum: {label} is in the output of {text:?} twice"
            );
        }
        Ok(Self { inputs, output })
    }
}

/// The labels of one term, whose `...`, if any, stands for `hidden` axes.
fn labels(text: &str, term: &str, hidden: usize) -> Result<Vec<Label>> {
    let (before, after, hidden) =
        term.split_once("...").map_or((term, "", 0), |(before, after)| (before, after, hidden));
    let letter = |letter: char| match letter.is_ascii_alphabetic() {
        true => Ok(Label::Letter(letter)),
        false => Err(error!(
            InvalidArgument,
            "einsum: {text:?} has a stray {letter:?}; use letters, at most one `...` for each tensor, `,` and `->`"
        )),
    };
    let hidden = (0..hidden).rev().map(|from_end| Ok(Label::Ellipsis(std::cmp::Reverse(from_end))));
    before.chars().map(letter).chain(hidden).chain(after.chars().map(letter)).collect()
}
