// Convolution, plain or TRANSPOSED, over 1 to 3 spatial axes.
//
// `conv_tiles` is an implicit GEMM: for each group, the weights times a matrix of input patches that is never stored.
// Its columns are every output position of every image, and its inner axis is (channel, tap).
// `conv_direct` gives an invocation one output: for depthwise filters, where a tile would be nearly all padding.
// The prelude gives TRANSPOSED, the inputs `x` and `weight`, those of the epilogue, and the output `out`.

struct Params {
    first_group: u32,
    batches: u32,
    groups: u32,
    // Inner positions in a part, which later launches sum.
    part_len: u32,
    weight_start: u32,
    bias_start: u32,
    bias_step: u32,
    residual_start: u32,
    // The strides of `out` and `residual` from one image, channel and spatial position to the next, and from one split-K
    // partial result to the next. The spatial axes are dense among themselves, so they count as one.
    out_strides: vec4<u32>,
    // One group's filters.
    @align(16) filters: Lines,
    slides: Slides,
}

// An output position, as the input sees it.
struct Column {
    // Where the group's first channel of its image starts.
    start: u32,
    // The coordinates that tap 0 reads, wrapped below zero. When TRANSPOSED, they are still to be divided by the stride.
    corner: vec3<u32>,
}

fn column_at(position: u32, group: u32) -> Column {
    let place = unravel(position, params.slides.output);
    // Columns past the last image read that one, and are not stored.
    let start = plane_start(min(place.w, params.batches - 1u), group * (params.slides.x_channels / params.groups));
    if TRANSPOSED {
        return Column(start, place.xyz + params.slides.padding);
    }
    return Column(start, place.xyz * params.slides.stride - params.slides.padding);
}

// Where in its plane a tap reads for a column.
struct Source {
    place: vec3<u32>,
    // False in the padding, and between the inputs of a transposed convolution.
    is_input: bool,
}

fn source_of(column: Column, tap: vec4<u32>) -> Source {
    let reach = tap.xyz * params.slides.dilation;
    var place = column.corner + reach;
    var is_real = true;
    if TRANSPOSED {
        place = (column.corner - reach) / params.slides.stride;
        is_real = all(column.corner >= reach) & all(place * params.slides.stride + reach == column.corner);
    }
    return Source(place, is_real & all(place < params.slides.input));
}

// What a tap, with its channel in `w`, reads for a column: zero where there is no input.
fn patch_value(column: Column, tap: vec4<u32>) -> T {
    let source = source_of(column, tap);
    var value = T();
    if source.is_input {
        value = load_x(column.start + tap.w * params.slides.x_channel_step + offset_in_plane(source.place));
    }
    return value;
}

// Those zeros are terms of a plain convolution, and no terms of a transposed one. That matters if a weight is not finite.
fn is_term(column: Column, tap: vec4<u32>) -> bool {
    return !TRANSPOSED | source_of(column, tap).is_input;
}

fn four_columns(position: u32, group: u32) -> array<Column, 4> {
    return array(column_at(position, group), column_at(position + 1u, group), column_at(position + 2u, group), column_at(position + 3u, group));
}

fn emit(part: u32, channel: u32, position: u32, sum: T) {
    let plane = volume(params.slides.output);
    let batch = position / plane;
    if batch < params.batches {
        let strides = params.out_strides;
        let at = batch * strides.x + channel * strides.y + (position - batch * plane) * strides.z;
        let value = with_epilogue(sum, params.bias_start + channel * params.bias_step, params.residual_start + at);
        store_out(part * strides.w + at, value);
    }
}

const LEFT_INNER = true;
const RIGHT_INNER = false;

struct Job {
    weight_start: u32,
    row: u32,
    // An invocation loads the same four columns at every step, so it finds them once.
    columns: array<Column, 4>,
}

fn left_four(job: Job, line: u32, inner: u32) -> vec4<T> {
    let four = four_at(params.filters, job.weight_start, job.row + line, inner, true);
    return load4_weight(four.at, four.step, four.count);
}

fn right_four(job: Job, line: u32, inner: u32) -> vec4<T> {
    var four = vec4<T>();
    if inner < params.filters.len {
        let tap = unravel(inner, params.slides.kernel);
        four = vec4(patch_value(job.columns[0], tap), patch_value(job.columns[1], tap), patch_value(job.columns[2], tap), patch_value(job.columns[3], tap));
    }
    return four;
}

// The block at the job's first four rows and its columns, over `first..end` of the inner axis, from true terms alone.
fn block_of_terms(job: Job, first: u32, end: u32) -> Block {
    var sums = Block();
    for (var inner = first; inner < end; inner++) {
        let tap = unravel(inner, params.slides.kernel);
        let are_terms = vec4(is_term(job.columns[0], tap), is_term(job.columns[1], tap), is_term(job.columns[2], tap), is_term(job.columns[3], tap));
        let values = right_four(job, 0u, inner);
        let weights = turned(left_block(job, 0u, inner - inner % 4u))[inner % 4u];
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
fn conv_tiles(work_group: Workgroup, who: Invocation) {
    let local = local_index(work_group, who);
    let index = tile_index(work_group, local);
    let seat = local % MEMBERS;
    let column_tiles = (params.batches * volume(params.slides.output) + TILE - 1u) / TILE;
    let row_tiles = (params.filters.count + TILE - 1u) / TILE;
    let group = index / column_tiles / row_tiles % params.groups;
    let part = index / column_tiles / row_tiles / params.groups;
    let tile_start = index % column_tiles * TILE;
    let loaded = tile_start + loaded_column(seat);
    let job = Job(
        params.weight_start + group * params.filters.count * params.filters.len,
        index / column_tiles % row_tiles * TILE,
        four_columns(loaded, group),
    );
    let first = part * params.part_len;
    let end = min(first + params.part_len, params.filters.len);
    let blocks = tile_blocks(job, seat, first, end);
    // The last workgroup may have tiles to spare.
    if first >= max(params.filters.len, 1u) {
        return;
    }
    for (var own = 0u; own < OWN_BLOCKS; own++) {
        let corner = vec2(job.row, tile_start) + block_corner(seat, own);
        var block = blocks[own];
        // A tile multiplies the zeros too, so a weight that is not finite shows in every column of its row.
        if TRANSPOSED && !is_finite_sum(turned(block)[0]) {
            block = block_of_terms(Job(job.weight_start, corner.x, four_columns(corner.y, group)), first, end);
        }
        for (var k = 0u; k < min(4u, remaining(params.filters.count, corner.x)); k++) {
            let channel = group * params.filters.count + corner.x + k;
            let sums = block[k];
            emit(part, channel, corner.y, sums.x);
            emit(part, channel, corner.y + 1u, sums.y);
            emit(part, channel, corner.y + 2u, sums.z);
            emit(part, channel, corner.y + 3u, sums.w);
        }
    }
}

@compute @workgroup_size(GROUP)
fn conv_direct(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    let plane = volume(params.slides.output);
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
        let tap = unravel(inner, params.slides.kernel);
        if is_term(column, tap) {
            sum += load_weight(weights + inner) * patch_value(column, tap);
        }
    }
    emit(0u, channel, position, sum);
}
