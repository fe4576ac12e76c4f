// MurmurHash3, in its 32-bit form, of each record of 8 words.

const WORDS = 8u;

@group(0) @binding(0) var<storage, read> records: array<array<u32, WORDS>>;
@group(0) @binding(1) var<storage, read_write> hashes: array<u32>;
@group(0) @binding(2) var<uniform> seed: u32;

fn rotate_left(x: u32, bits: u32) -> u32 {
    return (x << bits) | (x >> (32u - bits));
}

fn absorb(state: ptr<function, u32>, word: u32) {
    *state ^= rotate_left(word * 0xcc9e2d51u, 15u) * 0x1b873593u;
    *state = rotate_left(*state, 13u) * 5u + 0xe6546b64u;
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= arrayLength(&hashes)) { return; }
    var h = seed;
    for (var k = 0u; k < WORDS; k++) {
        absorb(&h, records[id.x][k]);
    }
    h ^= 4u * WORDS;
    h = (h ^ (h >> 16u)) * 0x85ebca6bu;
    h = (h ^ (h >> 13u)) * 0xc2b2ae35u;
    hashes[id.x] = h ^ (h >> 16u);
}
