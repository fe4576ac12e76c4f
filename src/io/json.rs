//! Limits the size of JSON text before it is parsed, because parsed values take far more memory than their text.

/// The safetensors format's own limit on a header.
pub(super) const MAX_BYTES: u64 = 100_000_000;
/// A safetensors header has one object for each tensor.
const MAX_OBJECTS: usize = 250_000;
/// A tensor in a header takes up to 15 values, and an entry in an index takes one.
const MAX_VALUES: usize = 4_000_000;

/// Fails with the limit that `text` exceeds, if any. It only counts brackets and commas, so `text` need not be valid
/// JSON.
pub(super) fn check_size(text: &[u8]) -> Result<(), String> {
    check_len(text.len() as u64)?;
    let (mut objects, mut values, mut in_string) = (0, 0, false);
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(bytes.next()),
            b'{' | b'[' | b',' if !in_string => {
                objects += usize::from(*byte == b'{');
                values += 1;
            }
            _ => {}
        }
        if objects > MAX_OBJECTS || values > MAX_VALUES {
            return Err(format!("has more than {MAX_OBJECTS} JSON objects or {MAX_VALUES} values"));
        }
    }
    Ok(())
}

pub(super) fn check_len(len: u64) -> Result<(), String> {
    if len <= MAX_BYTES { Ok(()) } else { Err(format!("takes {len} bytes, and the most is {MAX_BYTES}")) }
}
