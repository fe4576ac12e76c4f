//! Finds a node's operator by its domain and its name.
//!
//! A [`Domain`] lists the operators that we implement for it, one [`Schema`] for each. A model imports each domain at
//! an opset version of its own, and the model's [`Registry`] parses each node at the version of the node's domain. To
//! add an operator, add a row to the table of its family. To add a domain, add it to [`DOMAINS`].

use std::ops::RangeInclusive;

use super::{DtypeRule, Operator};
use crate::Result;
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;

/// An operator's row: its name, how many inputs a node may have, the dtypes of its outputs, and the function that
/// makes the [`Operator`] from a node's attributes and the opset version.
pub(in crate::onnx) type Schema =
    (&'static str, RangeInclusive<usize>, DtypeRule, fn(&Attributes, u32) -> Result<Operator>);

/// A namespace of operators, such as `com.microsoft`.
pub(in crate::onnx) struct Domain {
    /// The name as [`canonical_domain`] spells it.
    pub name: &'static str,
    /// The opset versions that are implemented.
    pub opsets: RangeInclusive<u32>,
    pub families: &'static [&'static [Schema]],
}

/// The name of the domain of ONNX's own operators.
pub(in crate::onnx) const DEFAULT_DOMAIN: &str = "";

/// Every domain that has built-in operators.
pub(in crate::onnx) const DOMAINS: &[Domain] =
    &[Domain { name: DEFAULT_DOMAIN, opsets: 7..=27, families: super::FAMILIES }];

/// A file may spell the default domain in two ways.
pub(in crate::onnx) fn canonical_domain(domain: &str) -> &str {
    if domain == "ai.onnx" { DEFAULT_DOMAIN } else { domain }
}

/// `Gelu` for the default domain, and `com.microsoft.Gelu` for another. Nodes are known by this name, so a rewrite
/// that looks for `Gelu` never matches another domain's operator.
pub(in crate::onnx) fn qualified_name(domain: &str, name: &str) -> String {
    if canonical_domain(domain) == DEFAULT_DOMAIN { name.to_owned() } else { format!("{domain}.{name}") }
}

/// The operators that one model can use: each domain, with the opset version at which the model imports it.
pub(in crate::onnx) struct Registry(Vec<(&'static Domain, u32)>);

impl Registry {
    /// `imported` gives the model's version of a domain. A domain that the model does not import gets its newest.
    pub fn new(domains: &'static [Domain], imported: impl Fn(&str) -> Option<i64>) -> Result<Self> {
        let import = |domain: &'static Domain| {
            let (oldest, newest) = (domain.opsets.start(), *domain.opsets.end());
            let version = imported(domain.name).unwrap_or(newest.into());
            let opset = u32::try_from(version).unwrap_or(0);
            ensure!(
                domain.opsets.contains(&opset),
                Unsupported,
                "the model has opset {version} of `{}`, and those supported are {oldest} to {newest}; convert it with \
                 `onnx.version_converter`",
                if domain.name == DEFAULT_DOMAIN { "ai.onnx" } else { domain.name }
            );
            Ok((domain, opset))
        };
        domains.iter().map(import).collect::<Result<_>>().map(Self)
    }

    /// The opset version at which the model uses ONNX's own operators.
    pub fn default_opset(&self) -> u32 {
        self.0.iter().find(|(domain, _)| domain.name == DEFAULT_DOMAIN).map_or(0, |&(_, opset)| opset)
    }

    /// The operator's row, and the opset version at which the model uses it.
    pub fn find(&self, domain: &str, name: &str) -> Option<(&'static Schema, u32)> {
        let &(domain, opset) = self.0.iter().find(|(known, _)| known.name == canonical_domain(domain))?;
        Some((domain.families.iter().copied().flatten().find(|schema| schema.0 == name)?, opset))
    }

    /// The operator for a node with these attributes and this many inputs. It refuses an attribute that it does not read.
    pub fn parse(&self, domain: &str, name: &str, attributes: &Attributes, inputs: usize) -> Result<Operator> {
        let unknown = || error!(Unsupported, "the operator {} is not supported", qualified_name(domain, name));
        let ((_, counts, output_dtype, parse), opset) = self.find(domain, name).ok_or_else(unknown)?;
        let operator = parse(attributes, opset)?;
        attributes.expect_all_taken()?;
        let (least, most) = (*counts.start(), operator.max_inputs.min(*counts.end()));
        ensure!(inputs >= least, Format, "it has {inputs} inputs, and needs at least {least}");
        ensure!(inputs <= most, Format, "it has {inputs} inputs, and takes at most {most}");
        Ok(Operator { output_dtype: *output_dtype, ..operator })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::onnx::graph::{Block, Graph, Node, Value};
    use crate::onnx::ops::{FAMILIES, SAME};
    use crate::onnx::{Run, rewrite, run::CompiledGraph};
    use crate::{Device, Tensor};

    /// An `Identity` that is none: it adds its domain's opset version.
    const IMPOSTOR: Schema =
        ("Identity", 1..=1, SAME, |_, opset| Ok(Operator::new(move |call| call.input(0)?.add(opset))));
    const TWO_DOMAINS: &[Domain] = &[
        Domain { name: DEFAULT_DOMAIN, opsets: 7..=27, families: FAMILIES },
        Domain { name: "com.example", opsets: 1..=3, families: &[&[IMPOSTOR]] },
    ];

    #[test]
    fn another_domain_has_its_own_operators_and_opset_and_no_rewrite_matches_them() -> Result<()> {
        let registry = Registry::new(TWO_DOMAINS, |domain| Some(if domain == DEFAULT_DOMAIN { 13 } else { 2 }))?;
        assert!(registry.find("com.example", "Relu").is_none());
        let identity = |(x, domain)| {
            Node::parse(&registry, (domain, "Identity"), Attributes::default(), vec![Some(x)], vec![Some(x + 1)])
        };
        let nodes = ["", "com.example", "ai.onnx"].into_iter().enumerate().map(identity).collect::<Result<_>>()?;
        let (device, main) = (Device::cpu(), Block { inputs: vec![0], outputs: vec![3], nodes });
        let mut graph =
            Graph { registry, device: device.clone(), values: (0..4).map(|_| Value::default()).collect(), main };
        rewrite::apply(&mut graph)?;
        assert_eq!(Vec::from_iter(graph.main.nodes.iter().map(|node| &node.op_type)), ["com.example.Identity"]);

        let x = Tensor::from_slice(&[1.0_f32], [1], &device)?;
        assert_eq!(CompiledGraph::new(graph, &device)?.run(&[Some(&x)], Run::default())?[0].to_vec::<f32>()?, [3.0]);
        let too_new = Registry::new(TWO_DOMAINS, |_| Some(13)).err().unwrap().to_string();
        assert!(too_new.contains("opset 13 of `com.example`") && too_new.contains("1 to 3"), "{too_new}");
        Ok(())
    }
}
