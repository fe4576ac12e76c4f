//! NumPy's npy format: a signature, a version, the length of a text header, the header, and then the elements.

use std::path::Path;

use super::file::{about, byte_count};
use super::format::Format;
use super::npy_header::{Header, unsupported_dtype};
use super::reader::Reader;
use super::writer;
use crate::error::{ensure, error};
use crate::{DType, Device, Result, Tensor};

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
/// [`Io`](crate::ErrorKind::Io) if the file cannot be read, [`Format`](crate::ErrorKind::Format) if it is
/// truncated, damaged or no npy file, and [`Unsupported`](crate::ErrorKind::Unsupported) for a dtype that [`DType`]
/// lacks.
pub fn load_npy(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    load(path.as_ref(), device).map_err(about("load_npy", path.as_ref()))
}

fn load(path: &Path, device: &Device) -> Result<Tensor> {
    let mut reader = Reader::open(path)?;
    let text = read_header(&mut reader)?;
    let header = Header::parse(&text)?;
    let code = header.descr.trim_start_matches(['<', '>', '|', '=']);
    let Some(&(_, dtype)) = CODES.iter().find(|(known, _)| *known == code) else {
        return Err(unsupported_dtype(&format!("{} ('{:.80}')", numpy_name(code), header.descr)));
    };
    let mut shape = header.shape;
    let what = format!("its {} array of shape {shape:?}", numpy_name(code));
    let size = byte_count(&shape, dtype.size()).ok_or_else(|| error!(Format, "the size of {what} overflows"))?;
    reader.require(size as u64, &what)?;
    let mut bytes = device.host_vec(&what, size)?;
    reader.fill(&mut bytes, &what)?;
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
        .map_err(|cause| cause.within(what))
}

/// Saves `tensor`, which may be a view, as an npy file that `numpy.load` reads.
///
/// If anything fails, a file already at `path` stays as it was.
///
/// # Errors
///
/// [`Io`](crate::ErrorKind::Io) if the file cannot be written, [`DType`](crate::ErrorKind::DType) for BF16, which
/// NumPy lacks, and whatever reading the tensor gives.
pub fn save_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let (about_file, dtype) = (about("save_npy", path.as_ref()), tensor.dtype());
    let Some((code, _)) = CODES.iter().find(|(_, known)| *known == dtype) else {
        let fix = "cast the tensor first, as in `x.cast(DType::F32)`, or use `io::save_safetensors`";
        return Err(about_file(error!(DType, "NumPy has no {dtype:?}; {fix}")));
    };
    let byte_order = if dtype.size() == 1 { '|' } else { '<' };
    let header = Header { descr: &format!("{byte_order}{code}"), fortran_order: false, shape: tensor.shape().to_vec() };
    writer::replace(path.as_ref(), &encode_header(&header), [("the tensor".into(), tensor)]).map_err(about_file)
}

/// Reads the header's text, which leaves the reader at the elements.
fn read_header(reader: &mut Reader) -> Result<String> {
    let prefix = reader.read(PREFIX_SIZE, "its signature")?;
    let length_size = match prefix.strip_prefix(SIGNATURE) {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some([major, minor]) => {
            return Err(error!(Unsupported, "its format version is {major}.{minor}, not 1.0 to 3.0"));
        }
        _ => {
            let problem = format!("it starts with `{}`", prefix.escape_ascii());
            return Err(reader.not_a("an npy file", Format::Npy, &problem));
        }
    };
    let size = reader.read_number(length_size, "the length of its header")?;
    reader.require(size, "its header")?;
    ensure!(
        size <= MAX_HEADER,
        Unsupported,
        "its header takes {size} bytes, and the most is {MAX_HEADER}; save a plain array"
    );
    // The versions differ in their encoding, but only in the field names of structured dtypes.
    Ok(String::from_utf8_lossy(&reader.read(size, "its header")?).into_owned())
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
