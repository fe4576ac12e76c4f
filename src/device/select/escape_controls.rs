//! Makes names that come from drivers and files safe to print on a terminal.
//!
//! The crate exports these functions, hidden and unsupported, for the `wgtensor` command. `str::escape_debug` would not
//! do, since it also escapes quotes and the backslashes of Windows paths.

/// Returns the text on one line, with each control character escaped as in Rust source, such as `\u{1b}`.
pub fn escape_controls(text: &str) -> String {
    escape_controls_with(text, |letter| letter.escape_default().to_string())
}

/// Replaces each control character, and each Unicode mark that changes the direction of writing, by `escape` of it.
pub fn escape_controls_with(text: &str, escape: impl Fn(char) -> String) -> String {
    let is_control =
        |letter: char| letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|letter| if is_control(letter) { escape(letter) } else { letter.into() }).collect()
}
