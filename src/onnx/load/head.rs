//! Recognises, by its first bytes, a file that is not an ONNX model, so that the error can say what it is.

use crate::Result;
use crate::error::error;
use crate::io::format::Format;
use crate::io::reader::Reader;

/// Fails if the file is empty, or is in a known format other than ONNX.
pub(super) fn expect_model(reader: &mut Reader) -> Result<()> {
    let problem = match reader.format()? {
        None if reader.len == 0 => "the file is empty, or truncated to nothing; download or copy it again",
        None => return Ok(()),
        Some(Format::Zip) => {
            "it is a zip archive, such as a PyTorch checkpoint; unpack it if it holds a .onnx file, look for one \
             where this file came from, or export the model to ONNX"
        }
        Some(Format::Safetensors) => {
            "it is a safetensors file, which has weights and no graph; export the model to ONNX, or look for a .onnx \
             file where this one came from"
        }
        Some(Format::Npy) => {
            "it is an npy file, which holds one NumPy array; give it as an input, and name the .onnx file as the model"
        }
        Some(Format::Json) => "it is JSON text, such as a model's configuration; name the .onnx file",
        Some(other) => other.advice(),
    };
    Err(error!(Format, "not an ONNX model: {problem}"))
}
