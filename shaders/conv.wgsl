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

// What a tap, with its channel in `w`, reads for a column: zero in the padding.
fn patch_value(column: Column, tap: vec4<u32>) -> T {
    let reach = tap.xyz * params.slides.dilation;
    var place = column.corner + reach;
    var is_real = true;
    if TRANSPOSED {
        place = (column.corner - reach) / params.slides.stride;
        is_real = all(column.corner >= reach) & all(place * params.slides.stride + reach == column.corner);
    }
    var value = T();
    if is_real & all(place < params.slides.input) {
        value = load_x(column.start + tap.w * params.slides.x_channel_step + offset_in_plane(place));
    }
    return value;
}

fn emit(part: u32, channel: u32, position: u32, sum: T) {
    let plane = volume(params.slides.output);
    let batch = position / plane;
    if batch < params.batches {
        let channels = params.groups * params.filters.count;
        let at = (batch * channels + channel) * plane + (position - batch * plane);
        let value = with_epilogue(sum, params.bias_start + channel * params.bias_step, params.residual_start + at);
        store_out(part * params.batches * channels * plane + at, value);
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
        array(column_at(loaded, group), column_at(loaded + 1u, group), column_at(loaded + 2u, group), column_at(loaded + 3u, group)),
    );
    let first = part * params.part_len;
    let blocks = tile_blocks(job, seat, first, min(first + params.part_len, params.filters.len));
    // The last workgroup may have tiles to spare.
    if first >= max(params.filters.len, 1u) {
        return;
    }
    for (var own = 0u; own < OWN_BLOCKS; own++) {
        let corner = vec2(job.row, tile_start) + block_corner(seat, own);
        let block = blocks[own];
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
        sum += load_weight(weights + inner) * patch_value(column, unravel(inner, params.slides.kernel));
    }
    emit(0u, channel, position, sum);
}
