//! Limits what a source's `const`s expand to.
//!
//! naga's parser copies a `const` into each statement that names it, so a few lines that each double the last can
//! exhaust memory. This estimates the expansion from the text, in *words* (names and numbers), before naga runs.

use rustc_hash::FxHashMap;

/// The most words in all `const`s and their copies together: four times what the longest source could spell out.
pub(super) const MAX_WORDS: u64 = 1 << 21;

struct Statement<'a> {
    /// The name of the `const` that the statement declares, if it declares one.
    name: Option<&'a str>,
    /// The statement's words, or only those of the type and value if it declares a `const`.
    words: Vec<&'a str>,
    /// Whether it calls a function or a constructor. If not, its value is no larger than the largest `const` it names.
    has_call: bool,
    /// The byte offset of the statement's end.
    end: usize,
}

impl<'a> Statement<'a> {
    fn new(text: &'a str, end: usize) -> Self {
        let words = || text.split(is_separator).filter(|word| !word.is_empty());
        let mut declared = words().skip_while(|&word| word != "const").skip(1);
        let name = declared.next();
        let words = if name.is_some() { declared.collect() } else { words().collect() };
        Self { name, words, has_call: text.contains('('), end }
    }
}

/// The number of words that each module-scope `const` expands to, and the total that has been copied so far.
#[derive(Default)]
struct Expansion<'a> {
    sizes: FxHashMap<&'a str, u64>,
    total: u64,
}

impl<'a> Expansion<'a> {
    /// Adds a statement to the total, and returns the size of its value, or `None` if the total passes the limit.
    fn measure(&mut self, statement: &Statement, locals: &FxHashMap<&'a str, u64>) -> Option<u64> {
        // Block scopes are not tracked, so a name that is both local and global counts as the larger of the two.
        let size = |word: &&str| locals.get(word).max(self.sizes.get(word)).copied().unwrap_or(1);
        let (sum, largest) = statement.words.iter().map(size).fold((0, 1), |(sum, max), it| (sum + it, it.max(max)));
        // Other statements count only what they copy. Their own words are bounded by the size of the source.
        self.total += if statement.name.is_some() { sum } else { sum - statement.words.len() as u64 };
        (self.total <= MAX_WORDS).then_some(if statement.has_call { sum.max(1) } else { largest })
    }
}

/// The end of the first statement that passes the limit, if any does. `code` must have no comments.
pub(super) fn first_too_large(code: &str) -> Option<usize> {
    // The module's `const`s, and the other statements of each of its declarations.
    let (mut globals, mut bodies) = (Vec::new(), Vec::<Vec<Statement>>::new());
    let (mut depth, mut end) = (0_usize, 0);
    for text in code.split_inclusive([';', '{', '}']) {
        end += text.len();
        let statement = Statement::new(text, end);
        match bodies.last_mut() {
            Some(body) if depth > 0 => body.push(statement),
            _ if statement.name.is_some() => globals.push(statement),
            _ => bodies.push(vec![statement]),
        }
        depth = (depth + usize::from(text.ends_with('{'))).saturating_sub(text.ends_with('}').into());
    }

    let mut expansion = Expansion::default();
    for statement in in_order_of_need(&globals) {
        let Some(size) = expansion.measure(statement, &FxHashMap::default()) else { return Some(statement.end) };
        expansion.sizes.extend(statement.name.map(|name| (name, size)));
    }
    for body in bodies {
        let mut locals = FxHashMap::default();
        for statement in body {
            let Some(size) = expansion.measure(&statement, &locals) else { return Some(statement.end) };
            if let Some(name) = statement.name {
                let known = locals.entry(name).or_insert(size);
                *known = size.max(*known);
            }
        }
    }
    None
}

fn is_separator(letter: char) -> bool {
    let is_punctuation = letter.is_ascii() && !letter.is_ascii_alphanumeric() && letter != '_';
    is_punctuation || letter.is_whitespace() || matches!(letter, '\u{200e}' | '\u{200f}')
}

/// Sorts the `const`s so that each comes after those that it names. Cycles and repeated names need no care here, since
/// naga refuses them before it evaluates anything.
fn in_order_of_need<'a, 'b>(globals: &'b [Statement<'a>]) -> Vec<&'b Statement<'a>> {
    let mut unseen: FxHashMap<Option<&str>, &Statement> = globals.iter().map(|it| (it.name, it)).collect();
    let (mut ordered, mut path) = (Vec::new(), Vec::new());
    for first in globals {
        path.extend(unseen.remove(&first.name).map(|it| (it, it.words.iter())));
        while let Some((statement, words)) = path.last_mut() {
            if let Some(needed) = words.find_map(|word| unseen.remove(&Some(*word))) {
                path.push((needed, needed.words.iter()));
            } else {
                ordered.push(*statement);
                path.pop();
            }
        }
    }
    ordered
}
