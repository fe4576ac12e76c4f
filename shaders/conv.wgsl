// Convolution, plain or TRANSPOSED, over 1 to 3 spatial axes.
//
// `conv_tiles` is an implicit GEMM: for each group, it multiplies the weights by the im2col matrix, which is never
// stored. That matrix has a column for each output position of each image, and its inner axis is (channel, tap). Tiles
// are divided among invocations as `blocks.wgsl` describes, and split-K may divide the inner axis.
//
// `conv_direct` gives each invocation one output. It serves depthwise filters, for which a tile would be nearly all
// padding.
//
// The prelude gives T, TRANSPOSED, SPATIAL_RANK, the tile's constant or GROUP, the inputs `x` and `weight`, the
// epilogue's items, and the output `out`.

struct Params {
    first_group: u32,
    batches: u32,
    groups: u32,
    // The inner positions in one split. A later launch sums the splits.
    split_len: u32,
    weight_start: u32,
    bias_start: u32,
    bias_stride: u32,
    residual_start: u32,
    // The strides of `out` and `residual` from one image, channel and spatial position to the next, and from one split-K
    // partial result to the next. The spatial axes are dense among themselves, so they count as one.
    out_strides: vec4<u32>,
    // One group's filters.
    @align(16) filters: GemmOperand,
    geometry: WindowGeometry,
}

// One column of the im2col matrix: where the window of one output position lies in the input.
struct Column {
    // The index in `x` of the group's first channel in this column's image.
    start: u32,
    // The coordinates that tap 0 reads, wrapped if they are negative. With TRANSPOSED, they have yet to be divided by
    // the stride.
    corner: vec3<u32>,
}

fn column_at(position: u32, group: u32) -> Column {
    let place = unravel(position, params.geometry.output);
    // A column past the last image reads the last image, and its result is not stored.
    let start = plane_start(min(place.w, params.batches - 1u), group * (params.geometry.x_channels / params.groups));
    if TRANSPOSED {
        return Column(start, place.xyz + params.geometry.padding);
    }
    return Column(start, place.xyz * params.geometry.stride - params.geometry.padding);
}

// The coordinates, within one channel of the input, that a tap reads for a column.
struct Source {
    place: vec3<u32>,
    // False in the padding, and between the inputs of a transposed convolution.
    is_input: bool,
}

fn source_of(column: Column, tap: vec4<u32>) -> Source {
    let tap_offset = tap.xyz * params.geometry.dilation;
    var place = column.corner + tap_offset;
    var is_real = true;
    if TRANSPOSED {
        place = (column.corner - tap_offset) / params.geometry.stride;
        is_real = all(column.corner >= tap_offset) & all(place * params.geometry.stride + tap_offset == column.corner);
    }
    return Source(place, is_real & all(place < params.geometry.input));
}

// One element of the im2col matrix, which is zero where there is no input. `tap.w` is the channel.
fn patch_value(column: Column, tap: vec4<u32>) -> T {
    let source = source_of(column, tap);
    var value = T();
    if source.is_input {
        value = load_x(column.start + tap.w * params.geometry.x_channel_stride + offset_in_plane(source.place));
    }
    return value;
}

// Whether a tap contributes to the sum. A plain convolution multiplies its padding's zeros, but a transposed one has no
// term where there is no input. The two differ when a weight is not finite.
fn is_term(column: Column, tap: vec4<u32>) -> bool {
    return !TRANSPOSED | source_of(column, tap).is_input;
}

fn four_columns(position: u32, group: u32) -> array<Column, 4> {
    return array(column_at(position, group), column_at(position + 1u, group), column_at(position + 2u, group), column_at(position + 3u, group));
}

fn emit(split: u32, channel: u32, position: u32, sum: T) {
    let plane = volume(params.geometry.output);
    let batch = position / plane;
    if batch < params.batches {
        let strides = params.out_strides;
        let at = batch * strides.x + channel * strides.y + (position - batch * plane) * strides.z;
        let value = with_epilogue(sum, params.bias_start + channel * params.bias_stride, params.residual_start + at);
        store_out(split * strides.w + at, value);
    }
}

const LEFT_INNER = true;
const RIGHT_INNER = false;

// Where a tile starts: its group's filters in `weight`, its first filter, and this invocation's columns.
struct TileOrigin {
    weight_start: u32,
    row: u32,
    // An invocation loads the same four columns at every step, so it finds them once.
    columns: array<Column, 4>,
}

fn left_vec4(origin: TileOrigin, line: u32, inner: u32) -> vec4<T> {
    let address = vec4_address(params.filters, origin.weight_start, origin.row + line, inner, true);
    return load4_weight(address.at, address.stride, address.count);
}

fn right_vec4(origin: TileOrigin, line: u32, inner: u32) -> vec4<T> {
    var elements = vec4<T>();
    if inner < params.filters.len {
        let tap = unravel(inner, params.geometry.kernel);
        elements = vec4(patch_value(origin.columns[0], tap), patch_value(origin.columns[1], tap), patch_value(origin.columns[2], tap), patch_value(origin.columns[3], tap));
    }
    return elements;
}

// Recomputes one block over `first..end` of the inner axis, with only the taps for which `is_term` holds.
fn block_of_terms(origin: TileOrigin, first: u32, end: u32) -> Block {
    var sums = Block();
    for (var inner = first; inner < end; inner++) {
        let tap = unravel(inner, params.geometry.kernel);
        let are_terms = vec4(is_term(origin.columns[0], tap), is_term(origin.columns[1], tap), is_term(origin.columns[2], tap), is_term(origin.columns[3], tap));
        let values = right_vec4(origin, 0u, inner);
        let weights = transposed(left_block(origin, 0u, inner - inner % 4u))[inner % 4u];
        sums = block_sum(sums, Block(
            select(vec4<T>(), weights.x * values, are_terms),
            select(vec4<T>(), weights.y * values, are_terms),
            select(vec4<T>(), weights.z * values, are_terms),
            select(vec4<T>(), weights.w * values, are_terms),
        ));
    }
    return sums;
}

@compute @workgroup_size(GROUP)
fn conv_tiles(work_group: Workgroup, invocation: Invocation) {
    let local = local_index(work_group, invocation);
    let index = tile_index(work_group, local);
    let lane = local % MEMBERS;
    let column_tiles = (params.batches * volume(params.geometry.output) + TILE - 1u) / TILE;
    let row_tiles = (params.filters.count + TILE - 1u) / TILE;
    let group = index / column_tiles / row_tiles % params.groups;
    let split = index / column_tiles / row_tiles / params.groups;
    let tile_start = index % column_tiles * TILE;
    let loaded = tile_start + loaded_column(lane);
    let origin = TileOrigin(
        params.weight_start + group * params.filters.count * params.filters.len,
        index / column_tiles % row_tiles * TILE,
        four_columns(loaded, group),
    );
    let first = split * params.split_len;
    let end = min(first + params.split_len, params.filters.len);
    let blocks = tile_blocks(origin, lane, first, end);
    // The last workgroup may hold more tiles than are left to compute.
    if first >= max(params.filters.len, 1u) {
        return;
    }
    for (var own = 0u; own < OWN_BLOCKS; own++) {
        let corner = vec2(origin.row, tile_start) + block_corner(lane, own);
        var block = blocks[own];
        // A tile also multiplies the zeros, so a weight that is not finite spoils every column of its row, and one
        // column is enough to check.
        if TRANSPOSED && !is_finite_sum(transposed(block)[0]) {
            block = block_of_terms(TileOrigin(origin.weight_start, corner.x, four_columns(corner.y, group)), first, end);
        }
        for (var k = 0u; k < min(4u, remaining(params.filters.count, corner.x)); k++) {
            let channel = group * params.filters.count + corner.x + k;
            let sums = block[k];
            emit(split, channel, corner.y, sums.x);
            emit(split, channel, corner.y + 1u, sums.y);
            emit(split, channel, corner.y + 2u, sums.z);
            emit(split, channel, corner.y + 3u, sums.w);
        }
    }
}

@compute @workgroup_size(GROUP)
fn conv_direct(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    let plane = volume(params.geometry.output);
    let channels = params.groups * params.filters.count;
    let batch = at / plane / channels;
    if batch >= params.batches {
        return;
    }
    let channel = at / plane % channels;
    let position = batch * plane + at % plane;
    let column = column_at(position, channel / params.filters.count);
    let weights = params.weight_start + channel * params.filters.len;
    var sum = T();
    for (var inner = 0u; inner < params.filters.len; inner++) {
        let tap = unravel(inner, params.geometry.kernel);
        if is_term(column, tap) {
            sum += load_weight(weights + inner) * patch_value(column, tap);
        }
    }
    emit(0u, channel, position, sum);
}
