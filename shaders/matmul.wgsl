// Batched matrix products, with an epilogue of bias, activation and residual.
//
// `matmul_tiles` computes the result a tile at a time, in one of the ways that `blocks.wgsl` lists. `matmul_dots` gives
// each element of the result to a team, which wastes nothing on padding when `m` or `n` is small. With split-K, each
// split of the inner axis stores a partial result, and `product_sum.wgsl` adds those up.
//
// The prelude gives T, LEFT_INNER, RIGHT_INNER, the constants of the tile or the teams, the inputs `a` and `b`, the
// epilogue's items, and the output `out`.

struct Params {
    first_group: u32,
    batches: u32,
    // The inner positions in one split.
    split_len: u32,
    splits: u32,
    @align(16) a: GemmOperand,
    @align(16) b: GemmOperand,
    // The strides of `out` along rows, columns and splits, and then the offset of the bias.
    out_strides: vec4<u32>,
    // The row and column strides of the bias, and then those of the residual.
    epilogue_strides: vec4<u32>,
    // The views are the batches of `a`, `b`, `out` and `residual`.
    walks: array<Walk, 1>,
}

// Where a tile starts: its matrix in each view of the walk, its first row and column, and its split.
struct TileOrigin {
    starts: vec4<u32>,
    row: u32,
    column: u32,
    split: u32,
}

// How many tiles of `size` cover one matrix of the result, down and across.
fn cover(size: vec2<u32>) -> vec2<u32> {
    return (vec2(params.a.count, params.b.count) + size - 1u) / size;
}

fn tile_count(size: vec2<u32>) -> u32 {
    return params.splits * params.batches * cover(size).x * cover(size).y;
}

// The origin of tile number `index`. Tiles are numbered by split, then matrix, then row, then column.
fn tile_origin(index: u32, size: vec2<u32>) -> TileOrigin {
    let counts = cover(size);
    let matrix = index / counts.y / counts.x;
    let corner = vec2(index / counts.y % counts.x, index % counts.y) * size;
    return TileOrigin(locate(0u, matrix % params.batches), corner.x, corner.y, matrix / params.batches);
}

fn split_end(origin: TileOrigin) -> u32 {
    return min((origin.split + 1u) * params.split_len, params.a.len);
}

fn emit(origin: TileOrigin, row: u32, column: u32, sum: T) {
    if (row >= params.a.count) | (column >= params.b.count) {
        return;
    }
    let strides = params.epilogue_strides;
    let value = with_epilogue(sum, params.out_strides.w + row * strides.x + column * strides.y, origin.starts.w + row * strides.z + column * strides.w);
    store_out(origin.starts.z + row * params.out_strides.x + column * params.out_strides.y + origin.split * params.out_strides.z, value);
}

fn emit_vec4(origin: TileOrigin, row: u32, column: u32, sums: vec4<T>) {
    emit(origin, row, column, sums.x);
    emit(origin, row, column + 1u, sums.y);
    emit(origin, row, column + 2u, sums.z);
    emit(origin, row, column + 3u, sums.w);
}

fn left_vec4(origin: TileOrigin, line: u32, inner: u32) -> vec4<Factor> {
    let address = vec4_address(params.a, origin.starts.x, origin.row + line, inner, LEFT_INNER);
    return load4_a(address.at, address.stride, address.count);
}

fn right_vec4(origin: TileOrigin, line: u32, inner: u32) -> vec4<Factor> {
    let address = vec4_address(params.b, origin.starts.y, origin.column + line, inner, RIGHT_INNER);
    return load4_b(address.at, address.stride, address.count);
}

fn emit_block(origin: TileOrigin, within_tile: vec2<u32>, sums: Block) {
    // The last workgroup may hold more tiles than are left to compute.
    if origin.split >= params.splits {
        return;
    }
    let corner = vec2(origin.row, origin.column) + within_tile;
    let rows = corner.x + vec4(0u, 1u, 2u, 3u);
    let out = params.out_strides;
    let added = params.epilogue_strides;
    store_block(BlockPlace(
        origin.starts.z + origin.split * out.z + corner.y * out.y + rows * out.x,
        origin.starts.w + corner.y * added.w + rows * added.z,
        out.w + corner.y * added.y,
        vec3(out.y, added.y, added.w),
        vec2(remaining(params.a.count, corner.x), remaining(params.b.count, corner.y)),
    ), sums);
}

@compute @workgroup_size(GROUP)
fn matmul_tiles(group: Workgroup, invocation: Invocation) {
    let local = local_index(group, invocation);
    let origin = tile_origin(tile_index(group, local), vec2(TILE_ROWS, TILE_COLUMNS));
    multiply_tile(group, origin, local % MEMBERS, origin.split * params.split_len, split_end(origin));
}

// For `matmul_dots`, the prelude also gives `plus`, `times`, WIDTH, and `products`, which calls `one_product` if WIDTH
// is 1 and `vec4_products` if it is 4.
alias Partial = T;

fn combine(a: T, b: T, mode: u32) -> T {
    return plus(a, b);
}

fn one_product(origin: TileOrigin, inner: u32) -> T {
    let a = load_a(origin.starts.x + origin.row * params.a.line_stride + inner * params.a.inner_stride);
    return times(a, load_b(origin.starts.y + origin.column * params.b.line_stride + inner * params.b.inner_stride));
}

fn vec4_products(origin: TileOrigin, inner: u32) -> T {
    let products = left_vec4(origin, 0u, inner) * right_vec4(origin, 0u, inner);
    return (products.x + products.y) + (products.z + products.w);
}

@compute @workgroup_size(GROUP)
fn matmul_dots(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, tile_count(vec2(1u)));
    let origin = tile_origin(me.team, vec2(1u));
    let end = split_end(origin);
    var sum = T();
    for (var inner = origin.split * params.split_len + me.rank * WIDTH; inner < end; inner += TEAM * WIDTH) {
        sum = plus(sum, products(origin, inner));
    }
    sum = team_combine(me, TEAM, sum, 0u);
    if me.is_real & (me.rank == 0u) {
        emit(origin, origin.row, origin.column, sum);
    }
}
