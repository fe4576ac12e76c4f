//! The safetensors format: the length of a JSON header, the header, and then each tensor's bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value};

use super::json;
use super::reader::Reader;
use super::shards::read_index;
use super::subject::{Subject, byte_count};
use super::writer::Writer;
use crate::layout::MAX_RANK;
use crate::{DType, Device, ErrorKind, Result, Tensor};

/// The size of the header's length, and the alignment of the first tensor.
const LENGTH_SIZE: u64 = 8;
/// The one key of a header that is not a tensor.
const METADATA_KEY: &str = "__metadata__";

/// Loads every tensor of a safetensors file onto `device`, by name.
///
/// A path that ends in `.json` is the index of a sharded model, such as `model.safetensors.index.json`. The tensors
/// that it lists are loaded from its shards, which must lie in its folder or below.
///
/// The host holds one tensor at a time, so a model may be larger than host memory if `device` has room for it.
///
/// # Errors
///
/// [`Io`](ErrorKind::Io) if a file cannot be read, [`Format`](ErrorKind::Format) if it is truncated, damaged or no
/// safetensors file, and [`Unsupported`](ErrorKind::Unsupported) for a dtype that [`DType`] lacks or a
/// header past the limits.
pub fn load_safetensors(path: impl AsRef<Path>, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    let (op, path) = ("load_safetensors", path.as_ref());
    let subject = Subject { op, path };
    let mut reader = Reader::open(subject)?;
    let extension = path.extension().unwrap_or_default();
    if !extension.eq_ignore_ascii_case("json") {
        let entries = read_header(&mut reader)?;
        return load_entries(&mut reader, entries, device);
    }

    let mut tensors = BTreeMap::new();
    for (shard, names) in read_index(&mut reader)? {
        let path = &path.with_file_name(&shard);
        let mut reader = Reader::open(Subject { op, path })?;
        let mut entries = read_header(&mut reader)?;
        let mut listed = BTreeMap::new();
        for name in names {
            let Some(entry) = entries.remove(&name) else {
                return Err(subject.malformed(format_args!(
                    "the index puts tensor `{name}` in {}, which does not hold it; download both again",
                    shard.display()
                )));
            };
            listed.insert(name, entry);
        }
        tensors.extend(load_entries(&mut reader, listed, device)?);
    }
    Ok(tensors)
}

/// Saves `tensors`, which may be views and may be on different devices, as one safetensors file.
///
/// The host holds one tensor at a time. If anything fails, a file already at `path` stays as it was.
///
/// # Errors
///
/// [`Io`](ErrorKind::Io) if the file cannot be written, [`InvalidArgument`](ErrorKind::InvalidArgument) for a tensor
/// named `__metadata__` or a header past the limits, and whatever reading a tensor gives.
pub fn save_safetensors(path: impl AsRef<Path>, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let (op, path) = ("save_safetensors", path.as_ref());
    let subject = Subject { op, path };
    // Widest elements first, so that each tensor is aligned for readers that map the file.
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let header = encode_header(&ordered).map_err(|problem| {
        let problem = format_args!("cannot describe these tensors: {problem}");
        subject.error(ErrorKind::InvalidArgument, problem)
    })?;

    let mut writer = Writer::create(subject)?;
    writer.write(&(header.len() as u64).to_le_bytes())?;
    writer.write(&header)?;
    for (name, tensor) in ordered {
        let unread = |source| subject.failed_on(format_args!("tensor `{name}`"), source);
        writer.write(&tensor.to_bytes().map_err(unread)?)?;
    }
    writer.commit()
}

/// A tensor that a file is known to hold.
struct Entry {
    dtype: DType,
    shape: Vec<usize>,
    offset: u64,
    size: u64,
}

fn load_entries(
    reader: &mut Reader,
    entries: BTreeMap<String, Entry>,
    device: &Device,
) -> Result<BTreeMap<String, Tensor>> {
    // In the file's order, which lets the system read ahead.
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by_key(|(_, entry)| entry.offset);
    let load = |(name, entry): (String, Entry)| {
        let what = format!("tensor `{name}`");
        let bytes = reader.read_for(device, entry.offset, entry.size, &what)?;
        let tensor = Tensor::from_bytes(&bytes, &entry.shape, entry.dtype, device)
            .map_err(|source| reader.subject.failed_on(what, source))?;
        Ok((name, tensor))
    };
    entries.into_iter().map(load).collect()
}

/// Reads a header, and checks that its tensors exactly fill the rest of the file.
fn read_header(reader: &mut Reader) -> Result<BTreeMap<String, Entry>> {
    let subject = reader.subject;
    let size = reader.read_number(0, LENGTH_SIZE, "the length of its header")?;
    if size > json::MAX_BYTES {
        let problem = format_args!("it claims a header of {size} bytes, over {}", json::MAX_BYTES);
        return Err(reader.not_a("a safetensors file", problem));
    }
    let header = reader.read(LENGTH_SIZE, size, "its header")?;
    json::check_size(&header).map_err(|excess| subject.error(ErrorKind::Unsupported, too_large(excess)))?;
    let mut header: Map<String, Value> = serde_json::from_slice(&header)
        .map_err(|error| subject.malformed(format_args!("the header is no JSON object: {error}")))?;
    header.remove(METADATA_KEY);

    let start = LENGTH_SIZE + size;
    let mut entries = BTreeMap::new();
    let mut infos = Vec::new();
    for (name, description) in header {
        let (dtype, info) = check_description(subject, &name, description)?;
        let (from, to) = info.data_offsets;
        let entry = Entry {
            dtype,
            shape: info.shape.clone(),
            offset: start.saturating_add(from as u64),
            size: (to - from) as u64,
        };
        entries.insert(name.clone(), entry);
        infos.push((name, info));
    }

    infos.sort_by_key(|(_, info)| info.data_offsets);
    let metadata = Metadata::new(None, infos)
        .map_err(|error| subject.malformed(format_args!("the tensors overlap or leave a gap: {error}")))?;
    let data_size = metadata.data_len() as u64;
    reader.require(start, data_size, "its tensors")?;
    if start + data_size < reader.len {
        return Err(subject.malformed(format_args!(
            "the file has {} bytes, but its tensors end at byte {}; download or copy it again",
            reader.len,
            start + data_size
        )));
    }
    Ok(entries)
}

/// Checks one tensor of a header. [`Metadata`] would refuse the same faults, but without naming the tensor.
fn check_description(subject: Subject, name: &str, description: Value) -> Result<(DType, TensorInfo)> {
    let info: TensorInfo = serde_json::from_value(description)
        .map_err(|error| subject.malformed(format_args!("tensor `{name}` is ill described: {error}")))?;
    let Some(dtype) = from_file_dtype(info.dtype) else {
        let problem = format_args!(
            "tensor `{name}` is {}, which wgtensor lacks; convert it to one of F32, F16, BF16, F64, I32, U32, I64, U8, I8 or BOOL",
            info.dtype
        );
        return Err(subject.error(ErrorKind::Unsupported, problem));
    };
    if info.shape.len() > MAX_RANK {
        let problem =
            format_args!("tensor `{name}` has rank {}, and the most is {MAX_RANK}; merge some axes", info.shape.len());
        return Err(subject.error(ErrorKind::Shape, problem));
    }
    let (from, to) = info.data_offsets;
    if byte_count(&info.shape, dtype.size()).and_then(|size| from.checked_add(size)) != Some(to) {
        return Err(subject.malformed(format_args!(
            "tensor `{name}` is {} of shape {:?}, which does not match its bytes {from}..{to}",
            info.dtype, info.shape
        )));
    }
    Ok((dtype, info))
}

fn encode_header(tensors: &[(&String, &Tensor)]) -> Result<Vec<u8>, String> {
    let mut infos = Vec::new();
    let mut offset = 0_usize;
    for &(name, tensor) in tensors {
        if name == METADATA_KEY {
            return Err(format!("the format reserves the name `{name}`; rename that tensor"));
        }
        let end = byte_count(tensor.shape(), tensor.dtype().size())
            .and_then(|size| offset.checked_add(size))
            .ok_or_else(|| format!("the file's size overflows at tensor `{name}`"))?;
        let info = TensorInfo {
            dtype: to_file_dtype(tensor.dtype()),
            shape: tensor.shape().to_vec(),
            data_offsets: (offset, end),
        };
        infos.push((name.clone(), info));
        offset = end;
    }
    let metadata = Metadata::new(None, infos).map_err(|error| error.to_string())?;
    let mut header = serde_json::to_vec(&metadata).map_err(|error| error.to_string())?;
    header.resize(header.len().next_multiple_of(LENGTH_SIZE as usize), b' ');
    json::check_size(&header).map_err(too_large)?;
    Ok(header)
}

fn too_large(excess: String) -> String {
    format!("the header {excess}; save the tensors in several files")
}

fn from_file_dtype(dtype: Dtype) -> Option<DType> {
    Some(match dtype {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F64 => DType::F64,
        Dtype::I32 => DType::I32,
        Dtype::U32 => DType::U32,
        Dtype::I64 => DType::I64,
        Dtype::U8 => DType::U8,
        Dtype::I8 => DType::I8,
        Dtype::BOOL => DType::Bool,
        _ => return None,
    })
}

fn to_file_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F64 => Dtype::F64,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::I8 => Dtype::I8,
        DType::Bool => Dtype::BOOL,
    }
}
