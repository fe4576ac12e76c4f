//! Parses selectors, the text by which a user names a device, such as `gpu:1,cpu`.

use std::fmt;

use super::Api;
use crate::Result;
use crate::error::{ensure, error};

/// The GPU APIs, in the order in which they are tried for one card.
pub(super) const GPU_APIS: [Api; 4] = [Api::Cuda, Api::Metal, Api::Vulkan, Api::Dx12];

/// The longest list of selectors. It is bounded because each item that fails may call a driver, and lengthens the
/// error.
const MAX_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Selector {
    Auto,
    Cpu,
    /// The GPU with this index, or the CPU on a machine with no GPU at all.
    Index(usize),
    Gpu(usize),
    /// An API's n-th adapter.
    Adapter(Api, usize),
    /// A `DeviceInfo::id`, with the API that it starts with.
    Id(Api, String),
}

impl Selector {
    /// Parses a list of one selector or more, in the order to try them. An error's message starts with `origin`.
    pub fn parse_list(origin: &str, text: &str) -> Result<Vec<Self>> {
        ensure!(
            text.len() <= MAX_BYTES,
            InvalidArgument,
            "{origin}: the device selector has {} bytes, and the most is {MAX_BYTES}",
            text.len()
        );
        let normal = normalize(text);
        let parse = |item| {
            Self::parse(item).ok_or_else(|| {
                let within = if item == text { String::new() } else { format!(" in {text:?}") };
                error!(
                    InvalidArgument,
                    "{origin}: unknown device selector {item:?}{within}; use auto, cpu, an index, \
                     gpu:N, cuda:N, vulkan:N, metal:N, dx12:N, a device's id, or several with commas"
                )
            })
        };
        let list: Vec<Self> = items(&normal).map(parse).collect::<Result<_>>()?;
        Ok(if list.is_empty() { vec![Self::Auto] } else { list })
    }

    fn parse(item: &str) -> Option<Self> {
        let api = |word| GPU_APIS.into_iter().find(|api| api.keyword() == word);
        if let Ok(index) = item.parse() {
            return Some(Self::Index(index));
        }
        if let Some((word, _)) = item.split_once('/') {
            return Some(Self::Id(api(word)?, item.into()));
        }
        let (word, number) = match item.split_once(':') {
            Some((word, number)) => (word, number.parse().ok()?),
            None => (item, 0),
        };
        match word {
            "auto" if word == item => Some(Self::Auto),
            "cpu" if number == 0 => Some(Self::Cpu),
            "gpu" => Some(Self::Gpu(number)),
            _ => Some(Self::Adapter(api(word)?, number)),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Index(index) => write!(f, "GPU {index}"),
            Self::Gpu(index) => write!(f, "gpu:{index}"),
            Self::Adapter(api, number) => write!(f, "{}:{number}", api.keyword()),
            Self::Id(_, id) => f.write_str(id),
        }
    }
}

/// Converts to lower case, and removes the spaces, quotes and byte-order mark that shells and settings files leave in.
///
/// One space is kept between digits, so that `0 1` is refused and not read as 1.
pub(super) fn normalize(text: &str) -> String {
    let mut normal = String::new();
    let mut after_gap = false;
    for letter in text.chars() {
        if letter.is_whitespace() || "\"'`“”‘’\u{feff}".contains(letter) {
            after_gap = true;
            continue;
        }
        if after_gap && letter.is_ascii_digit() && normal.ends_with(|last: char| last.is_ascii_digit()) {
            normal.push(' ');
        }
        normal.push(letter.to_ascii_lowercase());
        after_gap = false;
    }
    normal
}

/// Splits a list at commas and semicolons, and skips empty items.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ';']).filter(|item| !item.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_past_the_limit_is_refused_without_being_quoted() {
        let longest = "cpu,".repeat(1024);
        assert_eq!(Selector::parse_list("open", &longest).unwrap().len(), 1024);
        let error = Selector::parse_list("open", &(longest + "0")).unwrap_err();
        assert_eq!(
            format!("{error:?}"),
            "InvalidArgument: open: the device selector has 4097 bytes, and the most is 4096"
        );
    }
}
