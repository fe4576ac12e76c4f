//! Bounds what a source's `const`s expand to, since naga's parser copies one into each other that names it.

use rustc_hash::FxHashMap;

/// Names and numbers, in all `const`s together. That is four times what a source has room to spell out.
pub(super) const MAX_WORDS: u64 = 1 << 21;

struct Declaration<'a> {
    name: &'a str,
    /// The names and numbers that follow it.
    words: Vec<&'a str>,
    /// Without a call, a value is no larger than the largest that it names.
    has_call: bool,
    /// The position of its statement's end.
    end: usize,
}

/// The words that each known `const` expands to, and those that were copied to get there.
#[derive(Default)]
struct Expansion<'a> {
    sizes: FxHashMap<&'a str, u64>,
    total: u64,
}

impl<'a> Expansion<'a> {
    /// Gives the size of its value, or `None` past the limit.
    fn measure(&mut self, declaration: &Declaration, locals: &FxHashMap<&'a str, u64>) -> Option<u64> {
        // Blocks are not followed, so a name stands for the larger of the things that it may mean.
        let size = |word: &&str| locals.get(word).max(self.sizes.get(word)).copied().unwrap_or(1);
        let (sum, largest) = declaration.words.iter().map(size).fold((0, 1), |(sum, max), it| (sum + it, it.max(max)));
        self.total += sum;
        (self.total <= MAX_WORDS).then_some(if declaration.has_call { sum } else { largest })
    }
}

/// A position on the last line of the `const` that passes the limit. `code` has no comments.
pub(super) fn first_too_large(code: &str) -> Option<usize> {
    let (mut globals, mut bodies) = (Vec::new(), Vec::<Vec<Declaration>>::new());
    let (mut depth, mut end) = (0_usize, 0);
    for statement in code.split_inclusive([';', '{', '}']) {
        end += statement.len();
        let mut words = statement.split(is_separator).filter(|word| !word.is_empty());
        if let Some(name) = words.find(|&word| word == "const").and_then(|_| words.next()) {
            let declaration = Declaration { name, words: words.collect(), has_call: statement.contains('('), end };
            bodies.last_mut().filter(|_| depth > 0).unwrap_or(&mut globals).push(declaration);
        }
        if statement.ends_with('{') && depth == 0 {
            bodies.push(Vec::new());
        }
        depth = (depth + usize::from(statement.ends_with('{'))).saturating_sub(statement.ends_with('}').into());
    }

    let mut expansion = Expansion::default();
    for declaration in in_order_of_need(&globals) {
        let Some(size) = expansion.measure(declaration, &FxHashMap::default()) else { return Some(declaration.end) };
        expansion.sizes.insert(declaration.name, size);
    }
    for body in bodies {
        let mut locals = FxHashMap::default();
        for declaration in body {
            let Some(size) = expansion.measure(&declaration, &locals) else { return Some(declaration.end) };
            let known = locals.entry(declaration.name).or_insert(size);
            *known = size.max(*known);
        }
    }
    None
}

fn is_separator(letter: char) -> bool {
    let is_punctuation = letter.is_ascii() && !letter.is_ascii_alphanumeric() && letter != '_';
    is_punctuation || letter.is_whitespace() || matches!(letter, '\u{200e}' | '\u{200f}')
}

/// Each after those that it names. naga refuses a cycle, or a name declared twice, before it evaluates anything.
fn in_order_of_need<'a, 'b>(globals: &'b [Declaration<'a>]) -> Vec<&'b Declaration<'a>> {
    let mut unseen: FxHashMap<&str, &Declaration> = globals.iter().map(|it| (it.name, it)).collect();
    let (mut ordered, mut path) = (Vec::new(), Vec::new());
    for first in globals {
        path.extend(unseen.remove(first.name).map(|it| (it, it.words.iter())));
        while let Some((declaration, words)) = path.last_mut() {
            if let Some(needed) = words.find_map(|word| unseen.remove(word)) {
                path.push((needed, needed.words.iter()));
            } else {
                ordered.push(*declaration);
                path.pop();
            }
        }
    }
    ordered
}
