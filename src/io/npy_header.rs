//! The header of an npy file: a Python dict such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.

use crate::error::error;
use crate::{Error, Result};

/// The description of an array that a header holds.
#[derive(Debug, PartialEq)]
pub(super) struct Header<'a> {
    /// NumPy's code for the element type, such as `<f4`.
    pub descr: &'a str,
    pub fortran_order: bool,
    pub shape: Vec<usize>,
}

/// The error for an array whose dtype, which `name` describes, is none of ours.
pub(super) fn unsupported_dtype(name: &str) -> Error {
    let known = "float16, float32, float64, int8, int32, int64, uint8, uint32 or bool";
    error!(Unsupported, "the array is {name}, which wgtensor lacks; convert it with `astype` to {known}")
}

impl<'a> Header<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut cursor = Cursor(text);
        let (mut descr, mut fortran_order, mut shape) = (None, None, None);
        cursor.sequence("{", "}", |cursor| {
            let at_key = *cursor;
            let key = cursor.string()?;
            cursor.expect(":")?;
            match key {
                "descr" if cursor.eat("[") => return Err(unsupported_dtype("of a structured dtype")),
                "descr" => descr = Some(cursor.string()?),
                "fortran_order" => fortran_order = Some(cursor.boolean()?),
                "shape" => shape = Some(cursor.shape()?),
                _ => return Err(at_key.fault("'descr', 'fortran_order' or 'shape'")),
            }
            Ok(())
        })?;
        if !cursor.0.trim().is_empty() {
            return Err(cursor.fault("the end of the header"));
        }
        let missing = |key| Cursor(text).fault(key);
        Ok(Self {
            descr: descr.ok_or_else(|| missing("a dict with 'descr'"))?,
            fortran_order: fortran_order.ok_or_else(|| missing("a dict with 'fortran_order'"))?,
            shape: shape.ok_or_else(|| missing("a dict with 'shape'"))?,
        })
    }
}

impl std::fmt::Display for Header<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let descr = self.descr;
        let order = if self.fortran_order { "True" } else { "False" };
        let sizes: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        // Without its comma, `(3,)` is a number to Python.
        let sizes = sizes.join(", ") + if sizes.len() == 1 { "," } else { "" };
        write!(f, "{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({sizes}), }}")
    }
}

/// The text that is still to be parsed.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    /// The error for a header that does not have `wanted` at this point.
    fn fault(self, wanted: &str) -> Error {
        error!(Format, "the header has `{:.80}` where it needs {wanted}", self.0.trim())
    }

    fn eat(&mut self, token: &str) -> bool {
        let rest = self.0.trim_start().strip_prefix(token);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        self.eat(token).then_some(()).ok_or_else(|| self.fault(token))
    }

    /// Parses comma-separated items between brackets. A trailing comma is allowed.
    fn sequence(&mut self, open: &str, close: &str, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.expect(open)?;
        while !self.eat(close) {
            item(self)?;
            if !self.eat(",") {
                return self.expect(close);
            }
        }
        Ok(())
    }

    fn string(&mut self) -> Result<&'a str> {
        let between = |quote| self.0.trim_start().strip_prefix(quote)?.split_once(quote);
        let split = between('\'').or_else(|| between('"'));
        let (string, rest) = split.ok_or_else(|| self.fault("a string"))?;
        self.0 = rest;
        Ok(string)
    }

    fn boolean(&mut self) -> Result<bool> {
        if self.eat("True") {
            Ok(true)
        } else if self.eat("False") {
            Ok(false)
        } else {
            Err(self.fault("True or False"))
        }
    }

    fn shape(&mut self) -> Result<Vec<usize>> {
        let mut shape = Vec::new();
        self.sequence("(", ")", |cursor| {
            let text = cursor.0.trim_start();
            let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
            shape.push(digits.parse().map_err(|_| cursor.fault("a size"))?);
            // Python 2 wrote long integers with the suffix `L`.
            cursor.0 = rest.strip_prefix('L').unwrap_or(rest);
            Ok(())
        })?;
        Ok(shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spacing_quotes_order_and_python_2_integers_do_not_matter() {
        let expected = Header { descr: "<f4", fortran_order: true, shape: vec![2, 3] };
        for text in [
            "{'descr': '<f4', 'fortran_order': True, 'shape': (2, 3), }   \n",
            r#"{"shape":(2,3,),"fortran_order":True,"descr":"<f4"}"#,
            " { 'descr' : '<f4' ,\n 'fortran_order' : True , 'shape' : ( 2L , 3L ) }",
        ] {
            assert_eq!(Header::parse(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_fault_says_what_was_wanted() {
        for (text, expected) in [
            ("", "{"),
            ("{'descr", "a string"),
            ("{'descr' '<f4'}", ":"),
            ("{'descr': '<f4' 'shape': ()}", "}"),
            ("{'fortran_order': 1}", "True or False"),
            ("{'shape': (-1,)}", "a size"),
            ("{'shape': (é,)}", "a size"),
            ("{'shape': (99999999999999999999,)}", "a size"),
            ("{'shape': (2 3)}", ")"),
            ("{'size': 1}", "'descr', 'fortran_order' or 'shape'"),
            ("{'descr': '<f4', 'shape': ()}", "a dict with 'fortran_order'"),
            ("{} x", "the end of the header"),
        ] {
            let message = Header::parse(text).unwrap_err().to_string();
            assert!(message.ends_with(&format!(" where it needs {expected}")), "{text} gave {message}");
        }
    }
}
