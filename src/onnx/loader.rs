//! [`Loader`], which loads a model with the caller's own operators or outputs, and the [`Call`] that such an operator gets.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::attributes::Attributes;
use super::ops::registry::qualified_name;
use super::ops::{OpCall, Operator};
use super::{Model, load};
use crate::error::ensure;
use crate::{Device, Result, Tensor};

type Compute = dyn Fn(&Call) -> Result<Vec<Tensor>> + Send + Sync;

/// Loads a [`Model`] with operators of your own, or with other outputs than the file names.
///
/// ```no_run
/// use wgtensor::{Device, onnx};
///
/// let model = onnx::Loader::default()
///     .operator("com.example", "ScaledTanh", |call| {
///         let alpha = call.float("alpha")?.unwrap_or(1.0);
///         Ok(vec![call.input(0)?.tanh()?.mul(alpha)?])
///     })
///     .outputs(["hidden_3"])
///     .load("model.onnx", &Device::auto()?)?;
/// # Ok::<(), wgtensor::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use = "a loader does nothing until `load` or `from_bytes` is called"]
pub struct Loader {
    /// By qualified name.
    operators: BTreeMap<String, Arc<Compute>>,
    pub(super) outputs: Option<Vec<String>>,
}

impl Loader {
    /// Computes each node of this operator by `compute`, which returns the node's outputs in order.
    ///
    /// It takes the place of a built-in operator of that name. It is called in every run, and never while the model
    /// loads. ONNX's own domain is `""`.
    pub fn operator(
        mut self,
        domain: &str,
        name: &str,
        compute: impl Fn(&Call) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        self.operators.insert(qualified_name(domain, name), Arc::new(compute));
        self
    }

    /// Makes these values of the main graph the model's outputs, in place of its own.
    ///
    /// Nodes that they do not need are left out, even if their operators are not supported. The inputs stay as they are.
    pub fn outputs(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.outputs = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// As [`Model::load`].
    pub fn load(&self, path: impl AsRef<Path>, device: &Device) -> Result<Model> {
        let path = path.as_ref();
        let model = load::from_file(path, device, self).and_then(|loaded| Model::prepare(loaded, device));
        model.map_err(|cause| cause.within(format_args!("Model::load: {}", path.display())))
    }

    /// As [`Model::from_bytes`].
    pub fn from_bytes(&self, bytes: &[u8], device: &Device) -> Result<Model> {
        let model = load::from_bytes(bytes, device, self).and_then(|loaded| Model::prepare(loaded, device));
        model.map_err(|cause| cause.within("Model::from_bytes"))
    }

    pub(super) fn has_operator(&self, op_type: &str) -> bool {
        self.operators.contains_key(op_type)
    }

    /// The caller's operator of this qualified name, for a node with these attributes. [`Self::has_operator`] must hold.
    pub(super) fn operator_for(&self, op_type: &str, attributes: Attributes) -> Operator {
        let compute = self.operators[op_type].clone();
        let operator = Operator::many(move |call| {
            // The caller's code may have effects, or keep a tensor, so it must never see a dry run's garbage.
            ensure!(!call.device.is_dry_run(), Cancelled, "a dry run ends at an operator of the caller's");
            let outputs = compute(&Call { call, attributes: &attributes })?;
            outputs.iter().map(|output| output.to_device(call.device)).collect()
        });
        // These keep the node from being folded at load, and from running on the host.
        let mut operator = operator.grows();
        operator.is_random = true;
        operator
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("operators", &self.operators.keys()).field("outputs", &self.outputs).finish()
    }
}

/// The inputs and the attributes of a node, in one run of [an operator of your own](Loader::operator).
///
/// An attribute's method gives `None` if the node lacks that attribute, and an error if it has another type.
pub struct Call<'a> {
    call: &'a OpCall<'a>,
    attributes: &'a Attributes,
}

macro_rules! attribute_getters {
    ($($(#[$doc:meta])* $getter:ident -> $result:ty;)*) => {$(
        $(#[$doc])*
        pub fn $getter(&self, name: &str) -> Result<Option<$result>> {
            self.attributes.$getter(name)
        }
    )*};
}

impl Call<'_> {
    /// The input at this position. It is an error if the node omits it.
    pub fn input(&self, index: usize) -> Result<&Tensor> {
        self.call.input(index)
    }

    /// Every input, with `None` for one that the node omits.
    pub fn inputs(&self) -> &[Option<Tensor>] {
        self.call.inputs
    }

    /// How many outputs the node has. Any more that the operator returns are dropped.
    pub fn output_count(&self) -> usize {
        self.call.outputs
    }

    /// The model's device, which the inputs are on.
    pub fn device(&self) -> &Device {
        self.call.device
    }

    attribute_getters! {
        /// An integer attribute.
        int -> i64;
        /// An attribute that is a list of integers.
        ints -> &[i64];
        /// A float attribute.
        float -> f32;
        /// An attribute that is a list of floats.
        floats -> &[f32];
        /// A string attribute.
        string -> &str;
        /// An attribute that is a list of strings.
        strings -> &[String];
    }

    /// A tensor attribute, copied to the model's device.
    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.attributes.tensor(name)?.map(|tensor| tensor.to_device(self.device())).transpose()
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("inputs", &self.inputs().len())
            .field("device", self.device())
            .finish_non_exhaustive()
    }
}
