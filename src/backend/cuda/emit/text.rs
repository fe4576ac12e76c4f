//! Puts C expressions together, with parentheses only where they are needed.

/// `code`, in parentheses if it needs them beside an operator or before a `.`.
pub(super) fn operand(code: &str) -> String {
    let mut depth = 0;
    let has_operator = code.chars().any(|letter| {
        match letter {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth -= 1,
            _ => {}
        }
        depth == 0 && letter == ' '
    });
    if has_operator || code.starts_with(['-', '!', '~', '*']) { format!("({code})") } else { code.into() }
}

/// `code`, in parentheses if it needs them as the whole condition of an `if` or a `switch`.
///
/// C++ allows a declaration there, and g++ parses `unsigned(f(int(a), int(a))) < b` as an invalid one.
pub(super) fn as_condition(code: &str) -> String {
    let is_type = |word: &str| ["bool", "unsigned", "int", "f16", "float", "double"].contains(&word);
    let is_name = |word: &str| word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    match code.splitn(4, '(').collect::<Vec<_>>()[..] {
        [ty, name, parameter, _] if is_type(ty) && is_name(name) && is_type(parameter) => format!("({code})"),
        _ => code.into(),
    }
}

/// `formula` with `$0` to `$3` replaced by the arguments.
pub(super) fn fill(formula: &str, arguments: &[impl AsRef<str>]) -> String {
    let mut pieces = formula.split('$');
    let mut code = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let (digit, rest) = piece.split_at(1);
        let argument = arguments[usize::from(digit.as_bytes()[0] - b'0')].as_ref();
        let opens = code.is_empty() || code.ends_with('(') || code.ends_with(", ");
        if opens && (rest.starts_with([')', ',']) || formula.len() == 2) {
            code += argument;
        } else {
            code += &operand(argument);
        }
        code += rest;
    }
    code
}

/// Joins `item(0)` to `item(count - 1)` with `separator`.
pub(super) fn join(count: usize, separator: &str, item: impl FnMut(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}
