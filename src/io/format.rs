//! Recognises a file's format from its first bytes, so that a loader that is given the wrong kind of file can name it.

/// How many bytes [`Format::of`] needs. The furthest signature is that of a tar archive, which ends at byte 265.
pub(super) const HEAD_BYTES: u64 = 265;

/// The formats that users give to a loader, rightly or by mistake.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    GitLfsPointer,
    WebPage,
    Json,
    Utf16Text,
    Zip,
    Tar,
    Gzip,
    Bzip2,
    Xz,
    Zstd,
    Safetensors,
    Npy,
    Gguf,
    Ort,
    TfLite,
    Hdf5,
    Pickle,
}

impl Format {
    /// The format whose signature `head` has, if any. No valid ONNX model has one, so a model can be tested before
    /// parsing.
    pub fn of(head: &[u8]) -> Option<Self> {
        let text = without_byte_order_mark(head).trim_ascii_start().to_ascii_lowercase();
        let has = |offset: usize, signature: &[u8]| head.get(offset..).is_some_and(|rest| rest.starts_with(signature));
        let signs = [
            // This comes first, because the header length that starts a safetensors file may look like another
            // signature.
            (has(4, b"\0\0\0\0{"), Self::Safetensors),
            (has(0, b"\x93NUMPY"), Self::Npy),
            (has(0, b"GGUF"), Self::Gguf),
            (has(2, b"\0\0ORTM"), Self::Ort),
            (has(2, b"\0\0TFL3"), Self::TfLite),
            (has(0, b"\x89HDF"), Self::Hdf5),
            (matches!(head, [0x80, 2..=5, ..]), Self::Pickle),
            (has(0, b"PK\x03\x04"), Self::Zip),
            (has(0, b"\x1f\x8b"), Self::Gzip),
            (has(0, b"BZh") && has(4, b"1AY&SY"), Self::Bzip2),
            (has(0, b"\xfd7zXZ\0"), Self::Xz),
            (has(0, b"\x28\xb5\x2f\xfd"), Self::Zstd),
            (has(257, b"ustar\x0000") || has(257, b"ustar  \0"), Self::Tar),
            (has(0, b"\xff\xfe") || has(0, b"\xfe\xff"), Self::Utf16Text),
            (text.starts_with(b"version https://git-lfs"), Self::GitLfsPointer),
            ([&b"<!doctype"[..], b"<html", b"<?xml"].iter().any(|tag| text.starts_with(tag)), Self::WebPage),
            (text.starts_with(b"{"), Self::Json),
        ];
        signs.into_iter().find_map(|(matches, format)| matches.then_some(format))
    }

    /// Says what the file is, and how to get tensors from it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::GitLfsPointer => "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
            Self::WebPage => "it is a web page (HTML or XML), as a failed download leaves; download the raw file again",
            Self::Json => "it is JSON text; the index of a sharded model needs a name that ends in .json",
            Self::Utf16Text => {
                "it is text in UTF-16, as PowerShell's `>` writes; save JSON as UTF-8, and download a binary file again"
            }
            Self::Zip => "it is a zip archive; unzip an .npz file, and convert a PyTorch checkpoint to safetensors",
            Self::Tar => "it is a tar archive; unpack it with `tar xf`",
            Self::Gzip => "it is compressed with gzip; unpack it with `gunzip`, or a .tar.gz with `tar xf`",
            Self::Bzip2 => "it is compressed with bzip2; unpack it with `bunzip2`",
            Self::Xz => "it is compressed with xz; unpack it with `unxz`",
            Self::Zstd => "it is compressed with zstd; unpack it with `unzstd`",
            Self::Safetensors => {
                "it is a safetensors file; use `io::load_safetensors`, or save one of its tensors with `numpy.save`"
            }
            Self::Npy => "it is an npy file; use `io::load_npy`",
            Self::Gguf => "it is a GGUF file, which wgtensor does not read; get the model as safetensors or ONNX",
            Self::Ort => "it is in ONNX Runtime's own ORT format; use the .onnx file that it was converted from",
            Self::TfLite => "it is a TensorFlow Lite model; convert it to ONNX, as with tf2onnx",
            Self::Hdf5 => "it is an HDF5 file, such as a Keras model; convert it to safetensors or ONNX",
            Self::Pickle => {
                "it is a Python pickle, such as an old PyTorch checkpoint; convert it to safetensors or ONNX"
            }
        }
    }
}

/// Strips the byte-order mark that editors on Windows may put before UTF-8 text.
pub(super) fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
