//! Generates random WGSL expressions. Each contains a variable, because WGSL rejects overflow in a constant expression.

use super::program::{Generator, INVOCATIONS};

/// Templates for expressions of type u32. `#a` stands for a non-constant u32 expression, `#n` for either that or a
/// literal, and `#c` for a condition.
const WORDS: &[&str] = &[
    "(#a + #n)",
    "(#a + #n)",
    "(#n - #a)",
    "(#a * #n)",
    "(#a * 3u + #n)",
    "(#a ^ #n)",
    "(#a & #n)",
    "(#a | #n)",
    "(#a / #a)",
    "(#a % #a)",
    "(#a / 3u)",
    "(#a % 8u)",
    "(#a << #a)",
    "(#a >> #a)",
    "(#a >> 3u)",
    "(~#a)",
    "min(#a, #n)",
    "max(#a, #n)",
    "select(#a, #n, #c)",
    "u32(#c)",
    "u32(i32(#a) / i32(#a))",
    "u32(i32(#a) % i32(#a))",
    "u32(i32(#a) >> #a)",
    "u32(-i32(#a) * 5)",
    "u32(abs(i32(#a)))",
    "u32(max(i32(#a), -2))",
    "countOneBits(#a)",
    "firstLeadingBit(#a)",
    "reverseBits(#a)",
    "extractBits(#a, #a % 40u, 7u)",
    "dot(vec2(#a, #n), vec2(#a, 3u).yx)",
    "(vec3(#a, #n, 7u) + #a)[#a % 3u]",
];

const COMPARISONS: &[&str] = &[
    "(#a < #n)",
    "(#a >= #a)",
    "(i32(#a) < i32(#a))",
    "(#a % 3u == 1u)",
    "(#a % 5u != 0u)",
    "((#a & 1u) == 0u)",
    "((#a & 4u) != 0u)",
    "any(vec2(#a, #n) > vec2(#a))",
];

const CONNECTIVES: &[&str] = &["(#c && #c)", "(#c || #c)", "(#c & #c)", "(#c != #c)", "(!#c)"];

impl Generator {
    /// A u32, with at most `depth` levels of operators.
    pub fn word(&mut self, depth: usize) -> String {
        match self.random.below(12) {
            0 if depth > 0 => self.call().unwrap_or_else(|| self.word(depth)),
            1 if depth > 0 => format!("inputs[{} % {INVOCATIONS}u]", self.word(depth - 1)),
            2..9 if depth > 0 => self.expand(WORDS, depth - 1),
            choice if choice % 2 == 0 => self.place(),
            _ => self.random.pick(&self.scope.values),
        }
    }

    /// A u32 expression or a literal.
    pub fn operand(&mut self, depth: usize) -> String {
        if self.random.below(2) == 0 { format!("{}u", super::number(&mut self.random)) } else { self.word(depth) }
    }

    pub fn condition(&mut self, depth: usize) -> String {
        let forms = if depth > 0 && self.random.below(4) == 0 { CONNECTIVES } else { COMPARISONS };
        self.expand(forms, depth.saturating_sub(1))
    }

    /// An assignable u32: a variable, or an element of an array or vector.
    pub fn place(&mut self) -> String {
        if self.scope.lists.is_empty() || self.random.below(3) > 0 {
            return self.random.pick(&self.scope.variables);
        }
        let (list, length) = self.random.pick(&self.scope.lists);
        match self.random.below(3) {
            0 => format!("{list}[{}]", self.random.below(length)),
            _ => format!("{list}[{} % {length}u]", self.word(0)),
        }
    }

    /// Picks one of the templates `forms`, and fills in its placeholders.
    fn expand(&mut self, forms: &[&'static str], depth: usize) -> String {
        let mut pieces = self.random.pick(forms).split('#');
        let mut text = pieces.next().unwrap().to_owned();
        for piece in pieces {
            let (mark, rest) = piece.split_at(1);
            text += &match mark {
                "a" => self.word(depth),
                "n" => self.operand(depth),
                _ => self.condition(depth),
            };
            text += rest;
        }
        text
    }
}
