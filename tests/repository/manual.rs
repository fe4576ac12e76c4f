//! Checks that the links between the Markdown pages resolve, and that the messages which they quote are in the source.

use std::path::Path;

use super::tree::{files, library, read, root};

/// The lines outside fenced blocks.
fn prose(page: &Path) -> String {
    read(page).split("\n```").step_by(2).collect()
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_between_the_pages_leads_to_a_file_and_a_heading() {
    let (mut followed, mut broken) = (0, Vec::new());
    for page in files(root(), "md") {
        let text: String = prose(&page).split('`').step_by(2).collect();
        for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|it| !it.contains(':')) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            if !target.exists() || !anchor.is_empty() && !anchors(&target).iter().any(|known| known == anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
            followed += 1;
        }
    }
    assert!(followed > 0 && broken.is_empty(), "of {followed} links, these are broken: {broken:#?}");
}

#[test]
fn troubleshooting_quotes_messages_that_the_library_has() {
    let code: String = library().into_iter().map(|module| module.code).collect();
    // A backslash at a line's end continues a string.
    let code: String = code.split("\\\n").map(str::trim_start).collect();
    let page = read(&root().join("docs/troubleshooting.md"));
    let tables = page.split("| The message has |").skip(1);
    let rows = tables.flat_map(|table| table.lines().skip(2).take_while(|line| line.starts_with('|')));
    let quotes: Vec<&str> = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)).collect();
    let stale: Vec<&&str> = quotes.iter().filter(|quote| !code.contains(**quote)).collect();
    assert!(!quotes.is_empty() && stale.is_empty(), "no message has {stale:#?}");
}
