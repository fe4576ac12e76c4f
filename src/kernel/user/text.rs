//! What is done to a kernel's text before naga sees it: limits that bound naga's time, memory and stack, and the
//! removal of `enable subgroups`.
//!
//! The limits were chosen by reasoning, to be far above what a real kernel needs.

use super::consts;
use crate::Result;
use crate::error::{ensure, error};

const MAX_BYTES: usize = 1 << 20;
/// The most operators in one statement. A chain of operators parses to a tree as deep as the chain is long.
const MAX_OPERATORS: usize = 4096;
/// The most `else`s in the whole source, since each `else if` nests in the one before.
const MAX_ELSES: usize = 4096;
/// The most module-scope declarations, since naga keeps a table with an entry for every function and variable pair.
const MAX_DECLARATIONS: usize = 16_384;

/// Checks the limits, and returns the text to parse. Apart from a byte-order mark, which is dropped, everything keeps
/// its position, so that errors point into the user's source.
pub(super) fn admit(name: &str, source: &str) -> Result<String> {
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    let len = source.len();
    ensure!(len <= MAX_BYTES, Kernel, "{name}: the source has {len} bytes, and the most is {MAX_BYTES}");
    let code = without_comments(source);
    let elses = code.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|&word| word == "else");
    ensure!(elses.count() <= MAX_ELSES, Kernel, "{name}: the source has more than {MAX_ELSES} `else`s; use `switch`");
    ensure!(
        declarations(&code) <= MAX_DECLARATIONS,
        Kernel,
        "{name}: the source has more than {MAX_DECLARATIONS} declarations; leave out what the kernel does not use"
    );

    if let Some(end) = consts::first_too_large(&code) {
        return Err(error!(
            Kernel,
            "{name}: by line {}, the `const`s expand to more than {} names and numbers; pass large \
             tables as buffers",
            code[..end].matches('\n').count() + 1,
            consts::MAX_WORDS
        ));
    }

    let (mut text, mut start) = (source.to_owned(), 0);
    for statement in code.split_inclusive([';', '{', '}']) {
        let indent = statement.len() - statement.trim_start().len();
        ensure!(
            operators(statement) <= MAX_OPERATORS,
            Kernel,
            "{name}: the statement on line {} has more than {MAX_OPERATORS} operators; split it with `let`",
            code[..start + indent].matches('\n').count() + 1
        );
        if let Some(directive) = without_subgroups(statement.trim_start()) {
            text.replace_range(start + indent..start + statement.len(), &directive);
        }
        start += statement.len();
    }
    Ok(text)
}

/// The source with each byte of its comments replaced by a space, so that positions and line numbers do not change.
pub(super) fn without_comments(source: &str) -> String {
    let (mut code, mut rest) = (String::with_capacity(source.len()), source);
    let (mut depth, mut in_line) = (0_usize, false);
    while let Some(letter) = rest.chars().next() {
        let is_pair = !in_line && (rest.starts_with("/*") || depth > 0 && rest.starts_with("*/"));
        in_line |= depth == 0 && rest.starts_with("//");
        in_line &= !matches!(letter, '\n'..='\r' | '\u{85}' | '\u{2028}' | '\u{2029}');
        let len = if is_pair { 2 } else { letter.len_utf8() };
        match letter != '\n' && (is_pair || in_line || depth > 0) {
            true => code.extend(std::iter::repeat_n(' ', len)),
            false => code.push(letter),
        }
        if is_pair {
            depth = if letter == '/' { depth + 1 } else { depth - 1 };
        }
        rest = &rest[len..];
    }
    code
}

/// The position after the call whose function's name is at `start`.
pub(super) fn end_of_call(code: &str, start: usize) -> usize {
    let mut depth = 0;
    let last = code[start..].bytes().position(|byte| {
        depth += i32::from(byte == b'(') - i32::from(byte == b')');
        byte == b')' && depth == 0
    });
    last.map_or(code.len(), |last| start + last + 1)
}

/// Counts the module-scope declarations, each of which ends with a `;` or a `}` that is in no block.
fn declarations(code: &str) -> usize {
    let mut depth = 0_usize;
    let ends_one = |&byte: &u8| {
        depth = (depth + usize::from(byte == b'{')).saturating_sub(usize::from(byte == b'}'));
        depth == 0 && matches!(byte, b';' | b'}')
    };
    code.bytes().filter(ends_one).count()
}

/// Counts a statement's operators. The signs and decimal points of the numbers in a table do not count.
fn operators(statement: &str) -> usize {
    let bytes: Vec<u8> = statement.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    let is_operator = |around: &&[u8]| match around[1] {
        b'.' => around[2].is_ascii_alphabetic() || !around[2].is_ascii() || around[2] == b'_',
        b'-' => !b",(".contains(&around[0]),
        other => b"+*/%&|^<>![~".contains(&other),
    };
    bytes.windows(3).filter(is_operator).count()
}

/// Rewrites an `enable` directive without `subgroups`, at the same length. WGSL requires that extension to be enabled,
/// but naga has subgroups without it and refuses the name.
fn without_subgroups(statement: &str) -> Option<String> {
    let list =
        statement.strip_prefix("enable")?.strip_suffix(';').filter(|list| list.starts_with([' ', '\t', '\n']))?;
    let (ours, others): (Vec<&str>, _) = list.split(',').map(str::trim).partition(|&name| name == "subgroups");
    if ours.is_empty() {
        return None;
    }
    let others = others.join(",");
    let mut directive = if others.is_empty() { others } else { format!("enable {others};") };
    directive.extend(statement.matches('\n'));
    directive.extend(std::iter::repeat_n(' ', statement.len().checked_sub(directive.len())?));
    Some(directive)
}
