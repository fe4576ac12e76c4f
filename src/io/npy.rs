//! NumPy's npy format: a signature, a version, the length of a text header, the header, and then the elements.

use std::path::Path;

use super::format::Format;
use super::npy_header::{Fault, Header};
use super::reader::Reader;
use super::subject::{Subject, byte_count};
use super::writer::Writer;
use crate::{DType, Device, ErrorKind, Result, Tensor};

const SIGNATURE: &[u8] = b"\x93NUMPY";
/// The signature and the two bytes of the version.
const PREFIX_SIZE: u64 = 8;
/// NumPy pads a header so that the elements start at a multiple of this.
const ALIGNMENT: usize = 64;
/// The longest header in bytes, which is the default of `max_header_size` in `numpy.load`.
const MAX_HEADER: u64 = 10_000;

/// NumPy's code for each dtype that it shares with us, without the byte order.
const CODES: [(&str, DType); 9] = [
    ("f4", DType::F32),
    ("f2", DType::F16),
    ("f8", DType::F64),
    ("i4", DType::I32),
    ("u4", DType::U32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("i1", DType::I8),
    ("b1", DType::Bool),
];

/// Loads the array of an npy file, as `numpy.save` writes it, onto `device`.
///
/// It takes format versions 1 to 3, either byte order, and C or Fortran order. Nothing is ever unpickled.
///
/// # Errors
///
/// [`Io`](ErrorKind::Io) if the file cannot be read, [`Format`](ErrorKind::Format) if it is truncated, damaged or no
/// npy file, and [`Unsupported`](ErrorKind::Unsupported) for a dtype that [`DType`] lacks.
pub fn load_npy(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    let (op, path) = ("load_npy", path.as_ref());
    let subject = Subject { op, path };
    let mut reader = Reader::open(subject)?;
    let (text, start) = read_header(&mut reader)?;
    let unsupported = |name: &str| {
        let problem = format_args!(
            "the array is {name}, which wgtensor lacks; convert it with `astype` to float16, float32, float64, int8, int32, int64, uint8, uint32 or bool"
        );
        subject.error(ErrorKind::Unsupported, problem)
    };
    let header = Header::parse(&text).map_err(|fault| match fault {
        Fault::Structured => unsupported("of a structured dtype"),
        Fault::Expected { wanted, found } => {
            subject.malformed(format_args!("the header has `{found:.80}` where it needs {wanted}"))
        }
    })?;

    let code = header.descr.trim_start_matches(['<', '>', '|', '=']);
    let Some(&(_, dtype)) = CODES.iter().find(|(known, _)| *known == code) else {
        let name = format!("{} ('{:.80}')", numpy_name(code), header.descr);
        return Err(unsupported(&name));
    };
    let mut shape = header.shape;
    let what = format!("its {} array of shape {shape:?}", numpy_name(code));
    let size = byte_count(&shape, dtype.size())
        .ok_or_else(|| subject.malformed(format_args!("the size of {what} overflows")))?;
    let mut bytes = reader.read_for(device, start, size as u64, &what)?;
    if header.descr.starts_with('>') {
        let elements = bytes.chunks_exact_mut(dtype.size());
        elements.for_each(<[u8]>::reverse);
    }

    // An array in Fortran order is the transpose of one in C order.
    let mut axes: Vec<isize> = (0..).take(shape.len()).collect();
    if header.fortran_order {
        shape.reverse();
        axes.reverse();
    }
    Tensor::from_bytes(&bytes, &shape, dtype, device)
        .and_then(|stored| stored.permute(axes))
        .map_err(|source| subject.failed_on(what, source))
}

/// Saves `tensor`, which may be a view, as an npy file that `numpy.load` reads.
///
/// If anything fails, a file already at `path` stays as it was.
///
/// # Errors
///
/// [`Io`](ErrorKind::Io) if the file cannot be written, [`DType`](ErrorKind::DType) for BF16, which NumPy lacks, and
/// whatever reading the tensor gives.
pub fn save_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let (op, path) = ("save_npy", path.as_ref());
    let subject = Subject { op, path };
    let dtype = tensor.dtype();
    let Some((code, _)) = CODES.iter().find(|(_, known)| *known == dtype) else {
        let problem = format_args!(
            "NumPy has no {dtype:?}; cast the tensor first, as in `x.cast(DType::F32)`, or use `io::save_safetensors`"
        );
        return Err(subject.error(ErrorKind::DType, problem));
    };
    let byte_order = if dtype.size() == 1 { '|' } else { '<' };
    let header = Header { descr: &format!("{byte_order}{code}"), fortran_order: false, shape: tensor.shape().to_vec() };

    let mut writer = Writer::create(subject)?;
    writer.write(&encode_header(&header))?;
    let unread = |source| subject.failed_on("the tensor", source);
    writer.write(&tensor.to_bytes().map_err(unread)?)?;
    writer.commit()
}

/// Reads the header's text, and also returns the offset of the elements.
fn read_header(reader: &mut Reader) -> Result<(String, u64)> {
    let prefix = reader.read(0, PREFIX_SIZE, "its signature")?;
    let length_size = match prefix.strip_prefix(SIGNATURE) {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some([major, minor]) => {
            let problem = format_args!("its format version is {major}.{minor}, not 1.0 to 3.0");
            return Err(reader.subject.error(ErrorKind::Unsupported, problem));
        }
        _ => {
            let problem = format_args!("it starts with `{}`", prefix.escape_ascii());
            return Err(reader.not_a("an npy file", Format::Npy, problem));
        }
    };
    let size = reader.read_number(PREFIX_SIZE, length_size, "the length of its header")?;
    let start = PREFIX_SIZE + length_size;
    reader.require(start, size, "its header")?;
    if size > MAX_HEADER {
        let problem = format_args!("its header takes {size} bytes, and the most is {MAX_HEADER}; save a plain array");
        return Err(reader.subject.error(ErrorKind::Unsupported, problem));
    }
    let text = reader.read(start, size, "its header")?;
    // The versions differ in their encoding, but only in the field names of structured dtypes.
    Ok((String::from_utf8_lossy(&text).into_owned(), start + size))
}

/// Encodes everything before the elements. It uses version 1.0, whose 16-bit length is ample for a tensor of any rank.
fn encode_header(header: &Header) -> Vec<u8> {
    let text = header.to_string();
    let start = PREFIX_SIZE as usize + size_of::<u16>();
    let size = (start + text.len() + 1).next_multiple_of(ALIGNMENT) - start;
    let text = format!("{text:width$}\n", width = size - 1);
    let length = (size as u16).to_le_bytes();
    [SIGNATURE, &[1, 0], &length, text.as_bytes()].concat()
}

/// NumPy's name for a type code, such as `float32` for `f4`.
fn numpy_name(code: &str) -> String {
    let (kind, size) = code.split_at_checked(1).unwrap_or_default();
    let bits = size.parse::<u16>().map_or(0, |size| u32::from(size) * 8);
    match kind {
        "f" => format!("float{bits}"),
        "i" => format!("int{bits}"),
        "u" => format!("uint{bits}"),
        "c" => format!("complex{bits}"),
        "b" => "bool".into(),
        "O" => "object".into(),
        "U" => "str".into(),
        "S" => "bytes".into(),
        "V" => "void".into(),
        "M" => "datetime64".into(),
        "m" => "timedelta64".into(),
        _ => "of an unknown dtype".into(),
    }
}
