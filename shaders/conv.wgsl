// Convolution, plain or TRANSPOSED, over 1 to 3 spatial axes.
//
// `conv_tiles` is an implicit GEMM: for each group, it multiplies the im2col matrix, which is never stored, by the
// filters. That matrix has a row for each output position of each image, called a pixel. Its inner axis follows a
// filter's order in memory: (tap, channel) if CHANNELS_INNERMOST, and otherwise (channel, tap). Tiles are divided among
// invocations as `blocks.wgsl` describes, and split-K may divide the inner axis.
//
// With LEFT_INNER, one load fetches four channels of a pixel, and the prelude forwards `left_vectors` to
// `channel_vectors`. Otherwise each element is loaded alone, so `x` may have any strides.
//
// `conv_direct` gives each invocation one output. It serves groups of few filters, for which a tile would be nearly all
// padding.
//
// The prelude gives T, TRANSPOSED, SPATIAL_RANK, CHANNELS_INNERMOST, LONG_FILTERS, DENSE_PIXELS, the tile's constants or
// GROUP, the inputs `x` and `weight`, the epilogue's items, and the output `out`.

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
    // A filter's depth, height, width and channels, and their reciprocals.
    filter_sizes: vec4<u32>,
    reciprocals: vec4<f32>,
    geometry: WindowGeometry,
}

// One row of the im2col matrix: where the window of one output position lies in the input.
struct Pixel {
    // The index in `x` of the group's first channel: at tap 0 or, with TRANSPOSED, at the start of the image.
    start: u32,
    // The coordinates that tap 0 reads, wrapped if they are negative. With TRANSPOSED, they have yet to be divided by
    // the stride.
    corner: vec3<u32>,
}

fn pixel_at(position: u32, group: u32) -> Pixel {
    let place = unravel(position, params.geometry.output);
    // A pixel past the last image reads the last image, and its result is not stored.
    let start = plane_start(min(place.w, params.batches - 1u), group * params.filter_sizes.w);
    if TRANSPOSED {
        return Pixel(start, place.xyz + params.geometry.padding);
    }
    let corner = place.xyz * params.geometry.stride - params.geometry.padding;
    return Pixel(start + offset_in_plane(corner), corner);
}

fn four_pixels(position: u32, group: u32) -> array<Pixel, 4> {
    return array(pixel_at(position, group), pixel_at(position + 1u, group), pixel_at(position + 2u, group), pixel_at(position + 3u, group));
}

// The quotient and the remainder of a position in a filter, by the size of one of the filter's axes. A GPU has no
// instruction that divides integers. The product with a reciprocal is exact for positions below 2^20, where its error
// is less than the half that is added, and LONG_FILTERS is set if there may be others.
fn divide_position(position: u32, size: u32, reciprocal: f32) -> vec2<u32> {
    var quotient = u32(i32((f32(i32(position)) + 0.5) * reciprocal));
    if LONG_FILTERS {
        quotient = position / size;
    }
    return vec2(quotient, position - quotient * size);
}

// The tap at an inner position, with its channel in `w`.
fn tap_at(inner: u32) -> vec4<u32> {
    let sizes = params.filter_sizes;
    var tap = vec4(0u);
    var parts = vec2(inner, 0u);
    if CHANNELS_INNERMOST {
        parts = divide_position(inner, sizes.w, params.reciprocals.w);
        tap.w = parts.y;
    }
    // What is left of the position belongs to the outermost axis, which needs no division.
    tap.z = parts.x;
    if SPATIAL_RANK > 1u || !CHANNELS_INNERMOST {
        parts = divide_position(parts.x, sizes.z, params.reciprocals.z);
        tap.z = parts.y;
    }
    if SPATIAL_RANK > 1u {
        tap.y = parts.x;
        if SPATIAL_RANK > 2u || !CHANNELS_INNERMOST {
            parts = divide_position(parts.x, sizes.y, params.reciprocals.y);
            tap.y = parts.y;
        }
    }
    if SPATIAL_RANK > 2u {
        tap.x = parts.x;
        if !CHANNELS_INNERMOST {
            parts = divide_position(parts.x, sizes.x, params.reciprocals.x);
            tap.x = parts.y;
        }
    }
    if !CHANNELS_INNERMOST {
        tap.w = parts.x;
    }
    return tap;
}

// The element of `x` that a tap reads for a pixel.
struct Source {
    at: u32,
    // False in the padding, and between the inputs of a transposed convolution.
    is_input: bool,
}

fn source_of(pixel: Pixel, tap: vec4<u32>) -> Source {
    let reach = tap.xyz * params.geometry.dilation;
    let channel = tap.w * params.geometry.x_channel_stride;
    if TRANSPOSED {
        let place = (pixel.corner - reach) / params.geometry.stride;
        let is_real = all(pixel.corner >= reach) & all(place * params.geometry.stride + reach == pixel.corner);
        return Source(pixel.start + channel + offset_in_plane(place), is_real & is_inside(place));
    }
    return Source(pixel.start + (channel + offset_in_plane(reach)), is_inside(pixel.corner + reach));
}

// One element of the im2col matrix, which is zero where there is no input, and past the filter's end.
fn patch_value(pixel: Pixel, tap: vec4<u32>, is_tap: bool) -> Factor {
    let source = source_of(pixel, tap);
    var value = Factor();
    if source.is_input & is_tap {
        value = load_x(source.at);
    }
    return value;
}

// Four elements of the im2col matrix, which are adjacent channels of one tap.
fn patch_channels(pixel: Pixel, tap: vec4<u32>, is_tap: bool) -> vec4<Factor> {
    let source = source_of(pixel, tap);
    return load4_x(source.at, 1u, select(0u, 4u, source.is_input & is_tap));
}

// Whether a tap contributes to the sum. A plain convolution multiplies its padding's zeros, but a transposed one has no
// term where there is no input. The two differ when a weight is not finite.
fn is_term(pixel: Pixel, tap: vec4<u32>) -> bool {
    return !TRANSPOSED | source_of(pixel, tap).is_input;
}

// Where the first channel of each of four pixels lies in `out`. DENSE_PIXELS says that one stride leads from each pixel
// to the next, even from one image to the next.
fn result_offsets(positions: vec4<u32>) -> vec4<u32> {
    if DENSE_PIXELS {
        return positions * params.out_strides.z;
    }
    let plane = volume(params.geometry.output);
    let batches = positions / plane;
    return batches * params.out_strides.x + (positions - batches * plane) * params.out_strides.z;
}

const RIGHT_INNER = true;

// Where a tile starts: its group, its split, and its first pixel and filter.
struct TileOrigin {
    group: u32,
    split: u32,
    row: u32,
    column: u32,
    // An invocation loads the same four pixels at every step, so it finds them once.
    pixels: array<Pixel, 4>,
}

fn left_vec4(origin: TileOrigin, line: u32, inner: u32) -> vec4<Factor> {
    let tap = tap_at(inner);
    let is_tap = inner < params.filters.len;
    let pixels = origin.pixels;
    return vec4(patch_value(pixels[0], tap, is_tap), patch_value(pixels[1], tap, is_tap), patch_value(pixels[2], tap, is_tap), patch_value(pixels[3], tap, is_tap));
}

fn channel_vectors(origin: TileOrigin, line: u32, inner: u32) -> Vectors {
    let tap = tap_at(inner);
    let is_tap = inner < params.filters.len;
    let pixels = origin.pixels;
    return Vectors(patch_channels(pixels[0], tap, is_tap), patch_channels(pixels[1], tap, is_tap), patch_channels(pixels[2], tap, is_tap), patch_channels(pixels[3], tap, is_tap));
}

fn right_vec4(origin: TileOrigin, line: u32, inner: u32) -> vec4<Factor> {
    let start = params.weight_start + origin.group * params.filters.count * params.filters.len;
    let address = vec4_address(params.filters, start, origin.column + line, inner, true);
    return load4_weight(address.at, address.stride, address.count);
}

fn split_end(origin: TileOrigin) -> u32 {
    return min((origin.split + 1u) * params.split_len, params.filters.len);
}

// Recomputes the block at a pixel and a filter, with only the taps for which `is_term` holds.
fn block_of_terms(tile: TileOrigin, corner: vec2<u32>) -> Block {
    let origin = TileOrigin(tile.group, tile.split, corner.x, corner.y, four_pixels(corner.x, tile.group));
    var sums = Block();
    for (var inner = origin.split * params.split_len; inner < split_end(origin); inner++) {
        let tap = tap_at(inner);
        let values = transposed(left_block(origin, 0u, inner - inner % 4u))[inner % 4u];
        let weights = right_block(origin, 0u, inner - inner % 4u)[inner % 4u];
        sums = block_sum(sums, Block(
            select(vec4<T>(), values.x * weights, is_term(origin.pixels[0], tap)),
            select(vec4<T>(), values.y * weights, is_term(origin.pixels[1], tap)),
            select(vec4<T>(), values.z * weights, is_term(origin.pixels[2], tap)),
            select(vec4<T>(), values.w * weights, is_term(origin.pixels[3], tap)),
        ));
    }
    return sums;
}

fn emit_block(origin: TileOrigin, within_tile: vec2<u32>, sums: Block) {
    // The last workgroup may hold more tiles than are left to compute.
    if origin.split * params.split_len >= max(params.filters.len, 1u) {
        return;
    }
    let corner = vec2(origin.row, origin.column) + within_tile;
    var block = sums;
    // A tile also multiplies the zeros, so a weight that is not finite spoils its filter's result at every pixel, and
    // one pixel is enough to check.
    if TRANSPOSED && !is_finite_sum(block[0]) {
        block = block_of_terms(origin, corner);
    }
    let channel = origin.group * params.filters.count + corner.y;
    let strides = params.out_strides;
    let offsets = result_offsets(corner.x + vec4(0u, 1u, 2u, 3u)) + channel * strides.y;
    store_block(BlockPlace(
        origin.split * strides.w + offsets,
        params.residual_start + offsets,
        params.bias_start + channel * params.bias_stride,
        vec3(strides.y, params.bias_stride, strides.y),
        vec2(remaining(params.batches * volume(params.geometry.output), corner.x), remaining(params.filters.count, corner.y)),
    ), block);
}

@compute @workgroup_size(GROUP)
fn conv_tiles(work_group: Workgroup, invocation: Invocation) {
    let local = local_index(work_group, invocation);
    let index = tile_index(work_group, local);
    let lane = local % MEMBERS;
    let row_tiles = (params.batches * volume(params.geometry.output) + TILE_ROWS - 1u) / TILE_ROWS;
    let column_tiles = (params.filters.count + TILE_COLUMNS - 1u) / TILE_COLUMNS;
    let group = index / column_tiles / row_tiles % params.groups;
    let split = index / column_tiles / row_tiles / params.groups;
    let row = index / column_tiles % row_tiles * TILE_ROWS;
    let origin = TileOrigin(group, split, row, index % column_tiles * TILE_COLUMNS, four_pixels(row + loaded_row(lane), group));
    let first = split * params.split_len;
    multiply_tile(work_group, origin, lane, first, min(first + params.split_len, params.filters.len));
}

@compute @workgroup_size(GROUP)
fn conv_direct(@builtin(global_invocation_id) id: vec3<u32>) {
    let index = params.first_group * GROUP + id.x;
    let pixels = params.batches * volume(params.geometry.output);
    let channels = params.groups * params.filters.count;
    if index >= pixels * channels {
        return;
    }
    // Neighbouring invocations compute neighbouring elements of `out`.
    let channel = select(index / pixels, index % channels, params.out_strides.y == 1u);
    let position = select(index % pixels, index / channels, params.out_strides.y == 1u);
    let pixel = pixel_at(position, channel / params.filters.count);
    let weights = params.weight_start + channel * params.filters.len;
    var sum = T();
    for (var inner = 0u; inner < params.filters.len; inner++) {
        let tap = tap_at(inner);
        if is_term(pixel, tap) {
            sum += load_weight(weights + inner) * patch_value(pixel, tap, true);
        }
    }
    let at = result_offsets(vec4(position)).x + channel * params.out_strides.y;
    store_out(at, with_epilogue(sum, params.bias_start + channel * params.bias_stride, params.residual_start + at));
}
