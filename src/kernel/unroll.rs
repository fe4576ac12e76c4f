//! Unrolls the loops that a library shader marks, as it is linked.
//!
//! An array stays in registers only if every index into it is a constant, and WGSL has no way to make a driver unroll a
//! loop. So a loop that is written as `for (var i = 0u; i < COUNT; i++) { // @unroll` becomes one block for each value
//! of `i`. `COUNT` is a number, or a constant that is defined as one. The body may not `break` or `continue`.

use std::fmt::Write;

const MARK: &str = "// @unroll";

/// `text` with its marked loops unrolled. `constant` gives the value of a name. A loop whose count is not known stays.
pub(super) fn unrolled(text: &str, constant: &dyn Fn(&str) -> Option<u32>) -> String {
    let mut result = String::with_capacity(text.len());
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        let Some((counter, count)) = marked_loop(line, constant) else {
            result.extend([line, "\n"]);
            continue;
        };
        let indent = &line[..line.len() - line.trim_start().len()];
        let body = Vec::from_iter(lines.by_ref().take_while(|line| line.strip_prefix(indent) != Some("}")));
        let body = unrolled(&body.join("\n"), constant);
        for value in 0..count {
            let _ = write!(result, "{indent}{{ const {counter} = {value}u;\n{body}{indent}}}\n");
        }
    }
    result
}

/// The counter and the count of a loop that starts on this line, and is marked.
fn marked_loop<'a>(line: &'a str, constant: &dyn Fn(&str) -> Option<u32>) -> Option<(&'a str, u32)> {
    let (counter, rest) = line.strip_suffix(MARK)?.trim_start().strip_prefix("for (var ")?.split_once(" = 0u; ")?;
    let (count, _) = rest.strip_prefix(counter)?.strip_prefix(" < ")?.split_once(&format!("; {counter}++) {{"))?;
    Some((counter, number(count).or_else(|| constant(count))?))
}

/// The value of a literal such as `4u`.
pub(super) fn number(literal: &str) -> Option<u32> {
    literal.strip_suffix('u')?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marked_loops_unroll_at_any_depth_and_others_stay() {
        let text = "for (var i = 0u; i < N; i++) { // @unroll\n  for (var j = 0u; j < 1u; j++) { // @unroll\n    f(i, j);\n  \
                    }\n}\nfor (var k = 0u; k < N; k++) {\n}\n";
        let copy = |i| format!("{{ const i = {i}u;\n  {{ const j = 0u;\n    f(i, j);\n  }}\n}}\n");
        let expected = copy(0) + &copy(1) + "for (var k = 0u; k < N; k++) {\n}\n";
        assert_eq!(unrolled(text, &|name| (name == "N").then_some(2)), expected);
    }
}
