//! The safetensors format: the length of a JSON header, the header, and then each tensor's bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata as TensorTable, TensorInfo};
use serde_json::{Map, Value};

use super::file::{about, byte_count};
use super::format::Format;
use super::metadata::{self, Metadata};
use super::reader::Reader;
use super::shards::{is_index, read_index};
use super::{json, writer};
use crate::error::{ensure, error};
use crate::layout::MAX_RANK;
use crate::{DType, Device, ErrorKind, Result, Tensor};

/// The size of the header's length, and the alignment of the first tensor.
const LENGTH_SIZE: usize = 8;

/// The format's name for each of our dtypes.
const DTYPES: [(Dtype, DType); 10] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F64, DType::F64),
    (Dtype::I32, DType::I32),
    (Dtype::U32, DType::U32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::BOOL, DType::Bool),
];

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
    if !is_index(path) {
        let tensors = read_header(path).and_then(|(reader, entries)| load_entries(reader, entries, device));
        return tensors.map_err(about(op, path));
    }

    let mut tensors = BTreeMap::new();
    for (shard, names) in read_index(path).map_err(about(op, path))? {
        let file = &path.with_file_name(&shard);
        let (reader, mut entries) = read_header(file).map_err(about(op, file))?;
        let take = |name: &String| {
            let shard = shard.display();
            entries.remove_entry(name).ok_or_else(|| {
                error!(Format, "the index puts tensor `{name}` in {shard}, which does not hold it; download both again")
            })
        };
        let listed = names.iter().map(take).collect::<Result<_>>().map_err(about(op, path))?;
        tensors.extend(load_entries(reader, listed, device).map_err(about(op, file))?);
    }
    Ok(tensors)
}

/// Reads the `__metadata__` of a safetensors file, which is empty if it has none. No tensor is read.
///
/// For the index of a sharded model, it gives the metadata of all the shards together. The format allows only strings
/// as values, and any other value is given as its JSON text.
///
/// # Errors
///
/// Those of [`load_safetensors`] for a file or its header, and [`Format`](ErrorKind::Format) if two shards give one
/// name different values.
pub fn load_safetensors_metadata(path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
    let (op, path) = ("load_safetensors_metadata", path.as_ref());
    let read = |file: &Path| stored_metadata(file).and_then(metadata::decode).map_err(about(op, file));
    if !is_index(path) {
        return read(path);
    }
    let mut all = Metadata::new();
    for shard in read_index(path).map_err(about(op, path))?.into_keys() {
        for (name, value) in read(&path.with_file_name(shard))? {
            if *all.entry(name.clone()).or_insert_with(|| value.clone()) != value {
                let problem = error!(Format, "its shards disagree on the metadata `{name}`; read that of each shard");
                return Err(about(op, path)(problem));
            }
        }
    }
    Ok(all)
}

/// Saves `tensors`, which may be views and may be on different devices, as one safetensors file.
///
/// The host holds one tensor at a time. If anything fails, a file already at `path` stays as it was. If that is a
/// safetensors file, its metadata is kept: to change or drop it, use [`save_safetensors_with_metadata`].
///
/// # Errors
///
/// [`Io`](ErrorKind::Io) if the file cannot be written, [`InvalidArgument`](ErrorKind::InvalidArgument) for a tensor
/// named `__metadata__`, a header past the limits or a path that ends in `.json`, and whatever reading a tensor or the
/// old metadata gives.
pub fn save_safetensors(path: impl AsRef<Path>, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let path = path.as_ref();
    let kept = match path.is_file().then(|| stored_metadata(path)).transpose() {
        // A file with no readable header has no metadata to lose.
        Err(error) if error.kind() == ErrorKind::Format => Ok(Metadata::new()),
        stored => stored.and_then(|stored| metadata::decode(stored.flatten())),
    };
    kept.and_then(|kept| save(path, tensors, &kept)).map_err(about("save_safetensors", path))
}

/// As [`save_safetensors`], with this `__metadata__` in place of any that a file at `path` has. An empty map writes none.
///
/// ```
/// use std::collections::BTreeMap;
/// use wgtensor::{DType, Device, Tensor, io};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let tensors = BTreeMap::from([("bias".to_owned(), Tensor::zeros([4], DType::F32, &Device::cpu())?)]);
/// let metadata = BTreeMap::from([("format".to_owned(), "pt".to_owned())]);
/// io::save_safetensors_with_metadata(&path, &tensors, &metadata)?;
/// assert_eq!(io::load_safetensors_metadata(&path)?, metadata);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn save_safetensors_with_metadata(
    path: impl AsRef<Path>,
    tensors: &BTreeMap<String, Tensor>,
    metadata: &BTreeMap<String, String>,
) -> Result<()> {
    save(path.as_ref(), tensors, metadata).map_err(about("save_safetensors_with_metadata", path.as_ref()))
}

fn save(path: &Path, tensors: &BTreeMap<String, Tensor>, metadata: &Metadata) -> Result<()> {
    let problem = "a name that ends in .json is that of a sharded model's index; name a .safetensors file";
    ensure!(!is_index(path), InvalidArgument, "{problem}");
    // Widest elements first, so that each tensor is aligned for readers that map the file.
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let header = encode_header(&ordered, metadata)
        .map_err(|problem| error!(InvalidArgument, "cannot describe these tensors: {problem}"))?;
    writer::replace(path, &header, ordered.into_iter().map(|(name, tensor)| (format!("tensor `{name}`"), tensor)))
}

/// A tensor's description, after it has been checked against the file.
struct StoredTensor {
    dtype: DType,
    info: TensorInfo,
    /// Where the tensor's bytes start, counted from the start of the file.
    offset: u64,
}

/// The tensors of one file, by name.
type Entries = BTreeMap<String, StoredTensor>;

fn load_entries(mut reader: Reader, entries: Entries, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    // Tensors are read in the file's order, which lets the operating system read ahead.
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by_key(|(_, entry)| entry.offset);
    let load = |(name, entry): (String, StoredTensor)| {
        let what = format!("tensor `{name}`");
        reader.seek(entry.offset)?;
        // On the CPU this reads straight into the tensor, so loading never holds one twice.
        let read = |bytes: &mut [u8]| reader.fill(bytes, "it");
        let tensor = Tensor::written_by("load", &entry.info.shape, entry.dtype, device, read);
        Ok((name, tensor.map_err(|cause| cause.within(what))?))
    };
    entries.into_iter().map(load).collect()
}

/// Parses the header's JSON, which leaves the reader at the first tensor.
fn read_json(reader: &mut Reader) -> Result<Map<String, Value>> {
    let size = reader.read_number(LENGTH_SIZE, "the length of its header")?;
    if size > json::MAX_BYTES {
        let problem = format!("it claims a header of {size} bytes, over {}", json::MAX_BYTES);
        return Err(reader.not_a("a safetensors file", Format::Safetensors, &problem));
    }
    let header = reader.read(size, "its header")?;
    json::check_size(&header).map_err(|excess| error!(Unsupported, "{}", too_large(excess)))?;
    serde_json::from_slice(&header).map_err(|error| error!(Format, "the header is no JSON object: {error}"))
}

/// The raw `__metadata__` of one file. The descriptions of its tensors are not checked.
fn stored_metadata(path: &Path) -> Result<Option<Value>> {
    Ok(read_json(&mut Reader::open(path)?)?.remove(metadata::KEY))
}

/// Opens a file and reads its header, and checks that its tensors exactly fill the rest of the file.
fn read_header(path: &Path) -> Result<(Reader<'static>, Entries)> {
    let mut reader = Reader::open(path)?;
    let mut header = read_json(&mut reader)?;
    header.remove(metadata::KEY);

    let mut entries = BTreeMap::new();
    let mut infos = Vec::new();
    for (name, description) in header {
        let (dtype, info) = check_description(&name, description)?;
        let offset = reader.position.saturating_add(info.data_offsets.0 as u64);
        entries.insert(name.clone(), StoredTensor { dtype, info: info.clone(), offset });
        infos.push((name, info));
    }

    infos.sort_by_key(|(_, info)| info.data_offsets);
    let table =
        TensorTable::new(None, infos).map_err(|error| error!(Format, "the tensors overlap or leave a gap: {error}"))?;
    reader.require(table.data_len() as u64, "its tensors")?;
    let (len, end) = (reader.len, reader.position + table.data_len() as u64);
    ensure!(
        end == len,
        Format,
        "the file has {len} bytes, but its tensors end at byte {end}; download or copy it again"
    );
    Ok((reader, entries))
}

/// Checks one tensor of a header. [`TensorTable`] would refuse the same faults, but without naming the tensor.
fn check_description(name: &str, description: Value) -> Result<(DType, TensorInfo)> {
    let info: TensorInfo = serde_json::from_value(description)
        .map_err(|error| error!(Format, "tensor `{name}` is ill described: {error}"))?;
    let TensorInfo { dtype: stored, ref shape, data_offsets: (from, to) } = info;
    let Some(&(_, dtype)) = DTYPES.iter().find(|(known, _)| *known == stored) else {
        return Err(error!(
            Unsupported,
            "tensor `{name}` is {stored}, which wgtensor lacks; convert it to one of F32, F16, BF16, F64, I32, U32, I64, \
             U8, I8 or BOOL"
        ));
    };
    let rank = shape.len();
    ensure!(rank <= MAX_RANK, Shape, "tensor `{name}` has rank {rank}, and the most is {MAX_RANK}; merge some axes");
    ensure!(
        byte_count(shape, dtype.size()).and_then(|size| from.checked_add(size)) == Some(to),
        Format,
        "tensor `{name}` is {stored} of shape {shape:?}, which does not match its bytes {from}..{to}"
    );
    Ok((dtype, info))
}

/// Encodes everything before the first tensor: the header's length, and the header.
fn encode_header(tensors: &[(&String, &Tensor)], metadata: &Metadata) -> Result<Vec<u8>, String> {
    let mut infos = Vec::new();
    let mut offset = 0_usize;
    for &(name, tensor) in tensors {
        if name == metadata::KEY {
            return Err(format!("the format reserves the name `{name}`; rename that tensor"));
        }
        let end = byte_count(tensor.shape(), tensor.dtype().size())
            .and_then(|size| offset.checked_add(size))
            .ok_or_else(|| format!("the file's size overflows at tensor `{name}`"))?;
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, known)| *known == tensor.dtype()) else {
            return Err(format!("the format has no {}; cast tensor `{name}`", tensor.dtype()));
        };
        let info = TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets: (offset, end) };
        infos.push((name.clone(), info));
        offset = end;
    }
    let table = TensorTable::new(None, infos).map_err(|error| error.to_string())?;
    let mut header = serde_json::to_string(&table).map_err(|error| error.to_string())?;
    metadata::insert(&mut header, metadata);
    let mut header = header.into_bytes();
    header.resize(header.len().next_multiple_of(LENGTH_SIZE), b' ');
    json::check_size(&header).map_err(too_large)?;
    Ok([&(header.len() as u64).to_le_bytes(), &header[..]].concat())
}

fn too_large(excess: String) -> String {
    format!("the header {excess}; save the tensors in several files")
}
