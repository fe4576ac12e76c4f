// What every product is made of: blocks of 4 x 4 elements in registers, and how they are read from an operand.
//
// Both operands are seen as lines along the inner axis: the rows of the left one, and the columns of the right.
// Vectors are loaded the way the operand lies in memory, along the inner axis (LEFT_INNER, RIGHT_INNER) or across
// lines, and blocks are turned in registers. So a transposed operand is read in place.
//
// The shader gives `Job`, and `left_four(job, line, inner)` and `right_four`, which load one such vector,
// with zeros outside the operand. `line` counts from the tile's first. The prelude gives T and the two flags.
//
// `tiles.wgsl`, `wide_tiles.wgsl` and `register_tiles.wgsl` are three ways to compute a tile. Each defines:
// - GROUP, and MEMBERS: the invocations in a workgroup, and those that share one tile of TILE x TILE results;
// - `tile_blocks(job, seat, first, end)`: the OWN_BLOCKS of the member `seat`, summed over that part of the inner axis;
// - `block_corner(seat, block)`: the row and the column in the tile at which each of them starts;
// - `loaded_column(seat)`: the first of the only four columns that the member loads.

alias Block = array<vec4<T>, 4>;
// Indexed only by constants while it is summed, so that every driver keeps it in registers.
alias Blocks = array<Block, OWN_BLOCKS>;

// Inner positions that are summed apart from the total, since a serial sum's error grows with its length.
const RUN = 64u;

// The number in the whole launch of the tile that an invocation works on, where a workgroup has one tile.
// Barriers depend on the result, so `local` must not reach it, even in a branch that is never taken.
fn tile_index(group: Workgroup, local: u32) -> u32 {
    return params.first_group + group.id.x;
}

fn turned(b: Block) -> Block {
    return Block(
        vec4(b[0].x, b[1].x, b[2].x, b[3].x),
        vec4(b[0].y, b[1].y, b[2].y, b[3].y),
        vec4(b[0].z, b[1].z, b[2].z, b[3].z),
        vec4(b[0].w, b[1].w, b[2].w, b[3].w),
    );
}

fn turned_if(wanted: bool, b: Block) -> Block {
    if wanted {
        return turned(b);
    }
    return b;
}

// False if any of four floats is NaN or infinite, and also if their sum overflows.
fn is_finite_sum(four: vec4<T>) -> bool {
    let sum = (four.x + four.y) + (four.z + four.w);
    return !(is_nan_float(sum) | is_inf_float(sum));
}

fn block_sum(a: Block, b: Block) -> Block {
    return Block(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]);
}

// Here and elsewhere, `% OWN_BLOCKS` only keeps the index valid in a branch that is never taken.
fn blocks_sum(a: Blocks, b: Blocks) -> Blocks {
    var sums = a;
    sums[0] = block_sum(a[0], b[0]);
    if OWN_BLOCKS >= 4u {
        sums[1u % OWN_BLOCKS] = block_sum(a[1u % OWN_BLOCKS], b[1u % OWN_BLOCKS]);
        sums[2u % OWN_BLOCKS] = block_sum(a[2u % OWN_BLOCKS], b[2u % OWN_BLOCKS]);
        sums[3u % OWN_BLOCKS] = block_sum(a[3u % OWN_BLOCKS], b[3u % OWN_BLOCKS]);
    }
    if OWN_BLOCKS == 8u {
        sums[4u % OWN_BLOCKS] = block_sum(a[4u % OWN_BLOCKS], b[4u % OWN_BLOCKS]);
        sums[5u % OWN_BLOCKS] = block_sum(a[5u % OWN_BLOCKS], b[5u % OWN_BLOCKS]);
        sums[6u % OWN_BLOCKS] = block_sum(a[6u % OWN_BLOCKS], b[6u % OWN_BLOCKS]);
        sums[7u % OWN_BLOCKS] = block_sum(a[7u % OWN_BLOCKS], b[7u % OWN_BLOCKS]);
    }
    return sums;
}

fn plus_row_product(sum: vec4<T>, row: vec4<T>, right: Block) -> vec4<T> {
    return sum + row.x * right[0] + row.y * right[1] + row.z * right[2] + row.w * right[3];
}

// All three are held as rows.
fn plus_block_product(sum: Block, left: Block, right: Block) -> Block {
    return Block(
        plus_row_product(sum[0], left[0], right),
        plus_row_product(sum[1], left[1], right),
        plus_row_product(sum[2], left[2], right),
        plus_row_product(sum[3], left[3], right),
    );
}

// Four lines at four inner positions, as rows of the operand.
fn left_block(job: Job, line: u32, inner: u32) -> Block {
    let down = u32(LEFT_INNER);
    let along = 1u - down;
    return turned_if(!LEFT_INNER, Block(
        left_four(job, line, inner),
        left_four(job, line + down, inner + along),
        left_four(job, line + 2u * down, inner + 2u * along),
        left_four(job, line + 3u * down, inner + 3u * along),
    ));
}

fn right_block(job: Job, line: u32, inner: u32) -> Block {
    let across = u32(RIGHT_INNER);
    let along = 1u - across;
    return turned_if(RIGHT_INNER, Block(
        right_four(job, line, inner),
        right_four(job, line + across, inner + along),
        right_four(job, line + 2u * across, inner + 2u * along),
        right_four(job, line + 3u * across, inner + 3u * along),
    ));
}

// An operand's lines, for `load4_*`.
struct Lines {
    count: u32,
    len: u32,
    line_step: u32,
    inner_step: u32,
}

struct Four {
    at: u32,
    step: u32,
    count: u32,
}

// Where the vector at a line and an inner position lies, and how much of it is inside the operand.
fn four_at(lines: Lines, start: u32, line: u32, inner: u32, along_inner: bool) -> Four {
    let at = start + line * lines.line_step + inner * lines.inner_step;
    if along_inner {
        return Four(at, lines.inner_step, select(0u, remaining(lines.len, inner), line < lines.count));
    }
    return Four(at, lines.line_step, select(0u, remaining(lines.count, line), inner < lines.len));
}
