// The building blocks of every product: 4 x 4 blocks of elements in registers, and the loads that fill them.
//
// Both operands are seen as lines along the inner axis: the rows of the left operand, and the columns of the right. A
// vec4 is loaded in the direction in which its operand is contiguous, which is along the inner axis if LEFT_INNER or
// RIGHT_INNER is set, and otherwise across lines. Blocks are then transposed in registers, so a transposed operand
// needs no copy.
//
// The op's shader defines `TileOrigin`, and `left_vec4(origin, line, inner)` and `right_vec4`, which load one such
// vector and give zeros outside the operand. `line` counts from the tile's first line. It also defines
// `emit_block(origin, corner, sums)`, which stores the block of results at a row and a column of the tile. The prelude
// gives T, and either the prelude or the op's shader gives the two flags.
//
// `tiles.wgsl`, `wide_tiles.wgsl`, `matrix_tiles.wgsl` and `register_tiles.wgsl` are four ways to divide a tile of
// TILE_ROWS x TILE_COLUMNS results among invocations. Each has:
// - GROUP, the invocations in a workgroup, and MEMBERS, the lanes (invocations) that share one tile;
// - `multiply_tile(group, origin, lane, first, end)`, which sums the tile over `first..end` of the inner axis, and
//   emits each block;
// - `loaded_row(lane)`: the first of the four rows that the lane loads. A lane loads no other rows, except in
//   `tiles.wgsl` with LEFT_INNER.

// The type in which operands are loaded. The prelude makes it f16 for matrix units that multiply those.
alias Factor = T;
// Four vectors of an operand, as they were loaded.
alias Vectors = array<vec4<Factor>, 4>;
alias Block = array<vec4<T>, 4>;

// The index, within the whole launch, of an invocation's tile, for a workgroup that has one tile. Barriers depend on
// the result, so it must not depend on `local`, even in a branch that is never taken.
fn tile_index(group: Workgroup, local: u32) -> u32 {
    return params.first_group + group.id.x;
}

fn transposed(b: Block) -> Block {
    return Block(
        vec4(b[0].x, b[1].x, b[2].x, b[3].x),
        vec4(b[0].y, b[1].y, b[2].y, b[3].y),
        vec4(b[0].z, b[1].z, b[2].z, b[3].z),
        vec4(b[0].w, b[1].w, b[2].w, b[3].w),
    );
}

fn transposed_if(wanted: bool, b: Block) -> Block {
    if wanted {
        return transposed(b);
    }
    return b;
}

// False if any of four floats is NaN or infinite, and also if their sum overflows.
fn is_finite_sum(elements: vec4<T>) -> bool {
    let sum = (elements.x + elements.y) + (elements.z + elements.w);
    return !(is_nan_float(sum) | is_inf_float(sum));
}

fn block_sum(a: Block, b: Block) -> Block {
    return Block(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]);
}

fn plus_row_product(sum: vec4<T>, row: vec4<T>, right: Block) -> vec4<T> {
    return sum + row.x * right[0] + row.y * right[1] + row.z * right[2] + row.w * right[3];
}

// sum + left * right, where each block is held as four rows.
fn plus_block_product(sum: Block, left: Block, right: Block) -> Block {
    return Block(
        plus_row_product(sum[0], left[0], right),
        plus_row_product(sum[1], left[1], right),
        plus_row_product(sum[2], left[2], right),
        plus_row_product(sum[3], left[3], right),
    );
}

// The four vectors of the left operand's block at four lines and four inner positions.
fn left_vectors(origin: TileOrigin, line: u32, inner: u32) -> Vectors {
    let down = u32(LEFT_INNER);
    let along = 1u - down;
    return Vectors(
        left_vec4(origin, line, inner),
        left_vec4(origin, line + down, inner + along),
        left_vec4(origin, line + 2u * down, inner + 2u * along),
        left_vec4(origin, line + 3u * down, inner + 3u * along),
    );
}

fn right_vectors(origin: TileOrigin, line: u32, inner: u32) -> Vectors {
    let across = u32(RIGHT_INNER);
    let along = 1u - across;
    return Vectors(
        right_vec4(origin, line, inner),
        right_vec4(origin, line + across, inner + along),
        right_vec4(origin, line + 2u * across, inner + 2u * along),
        right_vec4(origin, line + 3u * across, inner + 3u * along),
    );
}

fn widened_block(vectors: Vectors) -> Block {
    return Block(vec4<T>(vectors[0]), vec4<T>(vectors[1]), vec4<T>(vectors[2]), vec4<T>(vectors[3]));
}

// The left operand's block at four lines and four inner positions, as four rows.
fn left_block(origin: TileOrigin, line: u32, inner: u32) -> Block {
    return transposed_if(!LEFT_INNER, widened_block(left_vectors(origin, line, inner)));
}

// The right operand's block at four inner positions and four lines, as four rows.
fn right_block(origin: TileOrigin, line: u32, inner: u32) -> Block {
    return transposed_if(RIGHT_INNER, widened_block(right_vectors(origin, line, inner)));
}

// The first line and inner position of block number `index` in a slab of `lines` lines and `depth` inner positions.
// Neighbouring blocks are neighbours in the operand's memory.
fn staged_corner(index: u32, lines: u32, depth: u32, along_inner: bool) -> vec2<u32> {
    let by_inner = vec2(index / (depth / 4u), index % (depth / 4u));
    return 4u * select(vec2(index % (lines / 4u), index / (lines / 4u)), by_inner, along_inner);
}

// One matrix of a product: `count` lines of `len` elements along the inner axis.
struct GemmOperand {
    count: u32,
    len: u32,
    line_stride: u32,
    inner_stride: u32,
}

// The arguments of a `load4_*` function.
struct Vec4Address {
    at: u32,
    stride: u32,
    count: u32,
}

// Where the vector at a line and an inner position lies, and how much of it is inside the operand.
fn vec4_address(operand: GemmOperand, start: u32, line: u32, inner: u32, along_inner: bool) -> Vec4Address {
    let at = start + line * operand.line_stride + inner * operand.inner_stride;
    if along_inner {
        return Vec4Address(at, operand.inner_stride, select(0u, remaining(operand.len, inner), line < operand.count));
    }
    return Vec4Address(at, operand.line_stride, select(0u, remaining(operand.count, line), inner < operand.len));
}
