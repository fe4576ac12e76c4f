//! A structure-aware mutator for protobuf messages: it changes a field, and then repairs the length prefixes around it.
//!
//! Plain byte mutations mostly break those prefixes, and so never get past the parser.

use fastrand::Rng;
use prost::encoding::{decode_varint, encode_varint};

/// Sizes, axes and counts at which arithmetic tends to go wrong.
const EDGES: [i64; 14] =
    [0, 0, 0, -1, -2, 65, 46_341, 1 << 16, 1 << 30, i32::MAX as i64, 1 << 31, 1 << 32, i64::MAX, i64::MIN];

#[derive(Clone)]
struct Field {
    key: u64,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Varint(u64),
    Fixed(Vec<u8>),
    Delimited(Vec<u8>),
}

/// The changed message, or `None` if the bytes are not one.
pub fn mutate(message: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    if random.bool() { change_field(message, random) } else { replace_number(message, random) }
}

/// Replaces one value in every field that has the same key, so that sizes and types that agreed before still agree.
fn replace_number(message: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut found = Vec::new();
    visit_numbers(message, &mut |key, value| found.push((key, *value)))?;
    let (old, new) = (random.choice(found)?, number(random) as u64);
    visit_numbers(message, &mut |key, value| *value = if (key, *value) == old { new } else { *value })
}

/// Calls `visit` on each varint at any depth, with the keys of its enclosing message and of its own field, and returns
/// the re-encoded message.
fn visit_numbers(message: &[u8], visit: &mut dyn FnMut([u64; 2], &mut u64)) -> Option<Vec<u8>> {
    fn within(outer: u64, message: &[u8], visit: &mut dyn FnMut([u64; 2], &mut u64)) -> Option<Vec<u8>> {
        let mut fields = decode(message)?;
        for Field { key, value } in &mut fields {
            match value {
                Value::Varint(value) => visit([outer, *key], value),
                Value::Fixed(_) => {}
                Value::Delimited(bytes) => *bytes = within(*key, bytes, visit).unwrap_or_else(|| bytes.clone()),
            }
        }
        Some(encode(&fields))
    }
    within(0, message, visit)
}

fn change_field(message: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut fields = decode(message)?;
    // A model's graph is one long field among a few short ones, so the longer of two random fields is chosen.
    let len = |&at: &usize| if let Value::Delimited(bytes) = &fields[at].value { bytes.len() } else { 0 };
    let [at, other] = [random.choice(0..fields.len())?, random.choice(0..fields.len())?];
    let at = std::cmp::max_by_key(at, other, len);
    match (random.u8(..24), &mut fields[at].value) {
        (0, _) => drop(fields.remove(at)),
        (1, _) => fields.insert(other, fields[at].clone()),
        (2, _) => fields.swap(at, other),
        (_, Value::Varint(value)) => *value = number(random) as u64,
        (_, Value::Fixed(bytes)) => random.fill(bytes),
        (_, Value::Delimited(bytes)) => {
            *bytes = change_field(bytes, random).unwrap_or_else(|| mutate_leaf(bytes, random))
        }
    }
    Some(encode(&fields))
}

fn number(random: &mut Rng) -> i64 {
    if random.bool() { random.i64(0..14) } else { EDGES[random.usize(..EDGES.len())] }
}

/// Mutates bytes that are not a message, such as a name or a tensor's elements.
fn mutate_leaf(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    if let (numbers @ [_, ..], []) = bytes.as_chunks_mut::<8>()
        && random.bool()
    {
        numbers[random.usize(..numbers.len())] = number(random).to_le_bytes();
    } else {
        let (len, room) = (bytes.len(), bytes.len() + 16);
        bytes.resize(room, 0);
        let len = libfuzzer_sys::fuzzer_mutate(&mut bytes, len, room);
        bytes.truncate(len);
    }
    bytes
}

fn decode(mut message: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let key = decode_varint(&mut message).ok().filter(|key| key >> 3 != 0)?;
        let value = match key & 7 {
            0 => Value::Varint(decode_varint(&mut message).ok()?),
            2 => {
                let len = decode_varint(&mut message).ok()?.try_into().ok()?;
                Value::Delimited(message.split_off(..len)?.to_vec())
            }
            5 => Value::Fixed(message.split_off(..4)?.to_vec()),
            _ => return None,
        };
        fields.push(Field { key, value });
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let mut message = Vec::new();
    for Field { key, value } in fields {
        encode_varint(*key, &mut message);
        match value {
            Value::Varint(value) => encode_varint(*value, &mut message),
            Value::Fixed(bytes) => message.extend(bytes),
            Value::Delimited(bytes) => {
                encode_varint(bytes.len() as u64, &mut message);
                message.extend(bytes);
            }
        }
    }
    message
}
