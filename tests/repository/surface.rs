//! The traits that users may rely on, which a private field could take away unnoticed. The compiler does the checking.

use std::fmt::{Debug, Display};

use wgtensor::*;

const fn is_shareable<T: Send + Sync + Debug>() {}
const fn is_a_value<T: Send + Sync + Debug + Clone + 'static>() {}
const fn is_printable<T: Display>() {}
const fn is_an_error<T: std::error::Error>() {}

macro_rules! each {
    ($holds:ident: $($type:ty),*) => { const _: () = { $($holds::<$type>();)* }; };
}

each!(is_a_value: Tensor, Device, DeviceBuilder, DevicePool, Replicas<Tensor>, Kernel, Weight, Error, ErrorKind);
each!(is_a_value: Api, ApiDiagnosis, DeclinedFusion, DeviceInfo, DeviceKind, Diagnosis, Event, Fallback, Stats, Timing, Trace);
each!(is_a_value: Attention, Axes, Conv, DType, Operand, PadMode, PerAxis, Pool, Resize, Rope, Scalar);
each!(is_shareable: Launch<'_>, Lease<Tensor>);
each!(is_printable: Tensor, Device, DeviceInfo, Diagnosis, Trace, Api, DeviceKind, DType, Scalar);
each!(is_an_error: Error);
#[cfg(feature = "onnx")]
each!(is_a_value: onnx::Loader, onnx::Model, onnx::ValueInfo, onnx::Dim);
