//! Printing tensors as NumPy does.

use std::fmt;

use super::Tensor;
use crate::scalar::Number;
use crate::{DType, Result, Scalar};

/// NumPy's defaults.
const MOST_IN_FULL: usize = 1000;
const EDGE_ITEMS: usize = 3;
const LINE_WIDTH: usize = 75;
const PRECISION: usize = 8;
/// The most elements that are shown, which are the corners of five axes. A tensor with more shows one item at each
/// edge, so that no shape makes printing take much memory.
const MOST_SHOWN: usize = (2 * EDGE_ITEMS).pow(5);

/// Shows the shape, the dtype and the device. It reads no elements, so it is cheap and cannot fail.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {}, {})", self.shape(), self.dtype(), self.device().info().selector)
    }
}

/// A large tensor shows only its corners, and only those are read. `{:.3}` limits the decimals.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.text(f.precision()) {
            Ok(text) => f.write_str(&text),
            Err(error) => write!(f, "<{self:?} cannot be read: {error}>"),
        }
    }
}

impl Tensor {
    fn text(&self, precision: Option<usize>) -> Result<String> {
        let corners: usize = self.shape().iter().map(|&size| size.min(2 * EDGE_ITEMS)).product();
        let (mut shown, edge) = (self.clone(), if corners > MOST_SHOWN { 1 } else { EDGE_ITEMS });
        for (axis, &size) in self.shape().iter().enumerate() {
            if self.len() > MOST_IN_FULL && size > 2 * edge {
                let edges: Vec<i32> = (0..edge as i32).chain(-(edge as i32)..0).collect();
                shown = shown.index_select(axis as isize, &Tensor::from_vec(edges, [2 * edge], self.device())?)?;
            }
        }
        let values: Vec<Scalar> = shown.to_scalars()?.collect();
        let cells = match self.dtype() {
            DType::Bool => {
                values.iter().map(|value| if value.to_f64() == 0.0 { "False" } else { " True" }.into()).collect()
            }
            dtype if dtype.is_float() => float_cells(&values, dtype, precision.unwrap_or(PRECISION)),
            _ => values.iter().map(Scalar::to_string).collect(),
        };
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        let cells: Vec<String> = cells.iter().map(|cell| format!("{cell:>width$}")).collect();
        Ok(match &cells[..] {
            [] => "[]".into(),
            [cell] if self.rank() == 0 => cell.trim().to_string() + if cell.ends_with('.') { "0" } else { "" },
            _ => nest(&cells, shown.shape(), self.shape(), 1),
        })
    }
}

/// Floats in one notation, aligned at the point.
fn float_cells(values: &[Scalar], dtype: DType, precision: usize) -> Vec<String> {
    let magnitudes =
        values.iter().map(|value| value.to_f64().abs()).filter(|value| value.is_normal() || value.is_subnormal());
    let (least, greatest) =
        magnitudes.fold((f64::INFINITY, 0.0), |(least, greatest), value| (value.min(least), value.max(greatest)));
    let scientific = greatest >= 1e8 || least < 1e-4 || greatest / least > 1e3;
    let parts = |value: &Scalar| {
        let Number::Float(value) = value.0 else {
            return None;
        };
        let text = value.is_finite().then(|| shortest(value, dtype, scientific, precision))?;
        let (mantissa, exponent) = text
            .split_once('e')
            .map_or((&text[..], 0), |(mantissa, exponent)| (mantissa, exponent.parse().unwrap_or(0)));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        Some((whole.to_string(), fraction.trim_end_matches('0').to_string(), exponent))
    };
    let parts: Vec<_> = values.iter().map(parts).collect();
    let decimals = parts.iter().flatten().map(|(_, fraction, _)| fraction.len()).max().unwrap_or(0);
    let cell = |(value, parts): (&Scalar, Option<(String, String, i32)>)| match parts {
        None => value.to_string().to_lowercase(),
        Some((whole, fraction, exponent)) if scientific => {
            format!("{whole}.{fraction:0<decimals$}e{exponent:+03}")
        }
        Some((whole, fraction, _)) => format!("{whole}.{fraction:<decimals$}"),
    };
    values.iter().zip(parts).map(cell).collect()
}

/// The fewest decimals, up to `precision`, that tell the value from its neighbours in `dtype`.
fn shortest(value: f64, dtype: DType, scientific: bool, precision: usize) -> String {
    let text = |decimals: usize| {
        if scientific { format!("{value:.decimals$e}") } else { format!("{value:.decimals$}") }
    };
    let rounded = |value: f64| Scalar::from(value).to_bits("display", dtype).ok();
    let is_enough = |text: &String| text.parse().is_ok_and(|parsed| rounded(parsed) == rounded(value));
    (0..precision).map(text).find(is_enough).unwrap_or_else(|| text(precision))
}

/// Lays out `cells` in nested brackets. Their shape is `shown`, which is `whole` without the middles of long axes.
/// `depth` is the number of brackets that are open.
fn nest(cells: &[String], shown: &[usize], whole: &[usize], depth: usize) -> String {
    let inner = |part: &[String]| {
        if shown.len() == 1 { part[0].clone() } else { nest(part, &shown[1..], &whole[1..], depth + 1) }
    };
    let mut items: Vec<String> = cells.chunks(cells.len() / shown[0]).map(inner).collect();
    if shown[0] < whole[0] {
        items.insert(shown[0] / 2, "...".into());
    }
    let indent = " ".repeat(depth);
    if shown.len() > 1 {
        return format!("[{}]", items.join(&("\n".repeat(shown.len() - 1) + &indent)));
    }
    let mut lines = vec![items[0].clone()];
    for item in &items[1..] {
        match lines.last_mut() {
            Some(line) if 2 * depth + line.len() + 1 + item.len() <= LINE_WIDTH => *line += &format!(" {item}"),
            _ => lines.push(item.clone()),
        }
    }
    let last = lines.pop().unwrap_or_default();
    format!("[{}{last}]", lines.iter().map(|line| format!("{}\n{indent}", line.trim_end())).collect::<String>())
}
