//! Matches a layer norm or an RMS norm that is written out: `n / Sqrt(mean(n²) + eps)`, optionally followed by a
//! `Cast`, a weight and a bias. For RMS norm `n` is `x`, and for layer norm it is `x - mean(x)`. If the result is cast,
//! `x` must be a cast too. In a half type, a norm with no epsilon is matched as well.

use super::fusion::Fusion;
use super::pattern::Match;
use crate::layout::MAX_RANK;
use crate::onnx::graph::ValueId;
use crate::onnx::ops::fused::FusedNorm;

pub(super) fn rule(found: &mut Match, root: ValueId) -> Option<Fusion> {
    let norm = biased(found, root).or_else(|| weighted(found, root)).or_else(|| bare(found, root))?;
    let (half_result, has_casts) = (found.half_dtype(root), norm.casts.is_some());
    let mut fusion = Fusion::new(norm.x, [norm.weight, norm.bias], move |frame| norm.run(frame));
    // The square of 256 overflows F16, so a norm in a half type is fused even if some of its nodes must stay.
    (fusion.half_result, fusion.allows_other_readers) = (half_result, half_result.is_some() && !has_casts);
    Some(fusion)
}

/// Matches a layer norm with a weight and a bias. The RMS norm op takes no bias.
fn biased(found: &mut Match, value: ValueId) -> Option<FusedNorm> {
    found.commuted(value, "Add", |found, scaled, bias| {
        let rank = found.weight(bias)?.rank();
        let norm = weighted(found, scaled).filter(|norm| norm.centred && rank <= norm.axes.len())?;
        Some(FusedNorm { bias: Some(bias), ..norm })
    })
}

fn weighted(found: &mut Match, value: ValueId) -> Option<FusedNorm> {
    found.commuted(value, "Mul", |found, normal, weight| {
        let rank = found.weight(weight)?.rank();
        let norm = bare(found, normal).filter(|norm| rank <= norm.axes.len())?;
        Some(FusedNorm { weight: Some(weight), ..norm })
    })
}

/// Matches a norm with no weight. If other nodes read `x - mean(x)` too, it matches only the RMS norm of that value.
fn bare(found: &mut Match, value: ValueId) -> Option<FusedNorm> {
    [true, false].into_iter().find_map(|centred| {
        found.attempt(|found| {
            let cast = found.float_cast(value);
            let (numerator, variance_eps) = divided_by_root(found, cast.map_or(value, |(normal, _)| normal))?;
            let is_half = found.half_dtype(variance_eps).is_some();
            let with_eps =
                found.commuted(variance_eps, "Add", |found, variance, eps| Some((variance, found.number(eps)?)));
            let (variance, eps) = with_eps.or(is_half.then_some((variance_eps, 0.0)))?;
            let (square, axes) = mean_of(found, variance)?;
            // Exporters may compute the same operand twice, once for each of its uses.
            let mut operands = vec![numerator, squared(found, square)?];
            if centred {
                operands =
                    operands.into_iter().map(|n| centred_from(found, n, &axes)).collect::<Option<Vec<_>>>()?.concat();
            }
            let (x, casts) = match cast {
                Some((_, narrow)) => {
                    let (x, wide) = common(operands.into_iter().map(|operand| found.float_cast(operand)))?;
                    (x, Some([wide, narrow]))
                }
                None => (common(operands.into_iter().map(Some))?, None),
            };
            let norm = FusedNorm { x, axes, centred, eps, weight: None, bias: None, casts };
            (!centred || found.is_sealed()).then_some(norm)
        })
    })
}

/// The item that all the items equal, if they do.
fn common<T: PartialEq>(mut items: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = items.next()?;
    if items.all(|item| item == first) { first } else { None }
}

/// Matches any spelling of `n / Sqrt(s)`, and returns `n` and `s`.
fn divided_by_root(found: &mut Match, value: ValueId) -> Option<(ValueId, ValueId)> {
    if let Some([numerator, root]) = found.inputs(value, "Div") {
        return found.inputs(root, "Sqrt").map(|[variance_eps]| (numerator, variance_eps));
    }
    found.commuted(value, "Mul", |found, numerator, inverse| {
        if let Some([variance_eps, exponent]) = found.inputs(inverse, "Pow") {
            return found.exactly(exponent, -0.5).map(|()| (numerator, variance_eps));
        }
        let root = match found.inputs(inverse, "Div") {
            Some([one, root]) => found.exactly(one, 1.0).map(|()| root)?,
            None => found.inputs(inverse, "Reciprocal").map(|[root]| root)?,
        };
        found.inputs(root, "Sqrt").map(|[variance_eps]| (numerator, variance_eps))
    })
}

/// Matches `Pow(x, 2)` or `Mul(x, x)`, and returns `x`.
fn squared(found: &mut Match, value: ValueId) -> Option<ValueId> {
    match found.inputs(value, "Pow") {
        Some([base, exponent]) => found.exactly(exponent, 2.0).map(|()| base),
        None => found.inputs(value, "Mul").filter(|[a, b]| a == b).map(|[base, _]| base),
    }
}

/// Matches `a - mean(b)` over these axes, and returns `a` and `b`.
fn centred_from(found: &mut Match, value: ValueId, axes: &[i64]) -> Option<[ValueId; 2]> {
    let [a, average] = found.inputs(value, "Sub")?;
    mean_of(found, average).filter(|(_, given)| given == axes).map(|(b, _)| [a, b])
}

/// Matches a `ReduceMean` that keeps its axes, and returns its operand and its sorted axes.
fn mean_of(found: &mut Match, value: ValueId) -> Option<(ValueId, Vec<i64>)> {
    let node =
        found.node(value, "ReduceMean").filter(|node| node.attributes.flag_or("keepdims", true).unwrap_or(false))?;
    let (operand, mut axes) = match node.inputs[..] {
        [operand] => (operand?, node.attributes.ints("axes").ok()?.filter(|axes| axes.len() <= MAX_RANK)?.to_vec()),
        [operand, axes] => (operand?, found.constant(axes?, MAX_RANK)?.to_vec().ok()?),
        _ => return None,
    };
    axes.sort_unstable();
    (!axes.is_empty()).then_some((operand, axes))
}
