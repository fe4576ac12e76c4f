//! Makes names from drivers and files safe to print on a terminal. The `wgtensor` command compiles this file too.

/// The text on one line, with each control character spelled out, as in `\u{1b}`.
pub fn harmless(text: &str) -> String {
    spell_controls(text, |letter| letter.escape_default().to_string())
}

/// The marks that reverse the direction of writing count too.
pub fn spell_controls(text: &str, spell: impl Fn(char) -> String) -> String {
    let is_control =
        |letter: char| letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|letter| if is_control(letter) { spell(letter) } else { letter.into() }).collect()
}
