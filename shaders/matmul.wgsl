// Batched matrix products, with an epilogue of bias, activation and residual.
//
// `matmul_tiles` computes the result a tile at a time, in one of the ways that `blocks.wgsl` lists. `matmul_dots` gives
// a team one element: that wastes nothing when a side is thin. The inner axis may be cut into parts, whose results
// `product_sum.wgsl` then sums.
// The prelude gives the inputs `a` and `b`, those of the epilogue, and the output `out`.

struct Params {
    first_group: u32,
    batches: u32,
    // Inner positions in a part.
    part_len: u32,
    parts: u32,
    @align(16) a: Lines,
    @align(16) b: Lines,
    // The steps of `out` along rows, columns and parts, and where the bias starts.
    out_steps: vec4<u32>,
    // The steps along rows and columns of the bias, and of the residual.
    epilogue_steps: vec4<u32>,
    // Over the batch of `a`, `b`, `out` and `residual`.
    walks: array<Walk, 1>,
}

struct Job {
    starts: vec4<u32>,
    row: u32,
    column: u32,
    part: u32,
}

// How many rectangles of `size` cover a matrix of the result, down and across.
fn cover(size: vec2<u32>) -> vec2<u32> {
    return (vec2(params.a.count, params.b.count) + size - 1u) / size;
}

fn job_count(size: vec2<u32>) -> u32 {
    return params.parts * params.batches * cover(size).x * cover(size).y;
}

// The work of the `index`-th of the rectangles that cover every part of every batch's result.
fn job_at(index: u32, size: vec2<u32>) -> Job {
    let counts = cover(size);
    let matrix = index / counts.y / counts.x;
    let corner = vec2(index / counts.y % counts.x, index % counts.y) * size;
    return Job(locate(0u, matrix % params.batches), corner.x, corner.y, matrix / params.batches);
}

fn part_end(job: Job) -> u32 {
    return min((job.part + 1u) * params.part_len, params.a.len);
}

fn emit(job: Job, row: u32, column: u32, sum: T) {
    if (row >= params.a.count) | (column >= params.b.count) {
        return;
    }
    let steps = params.epilogue_steps;
    let value = with_epilogue(sum, params.out_steps.w + row * steps.x + column * steps.y, job.starts.w + row * steps.z + column * steps.w);
    store_out(job.starts.z + row * params.out_steps.x + column * params.out_steps.y + job.part * params.out_steps.z, value);
}

fn emit_four(job: Job, row: u32, column: u32, sums: vec4<T>) {
    emit(job, row, column, sums.x);
    emit(job, row, column + 1u, sums.y);
    emit(job, row, column + 2u, sums.z);
    emit(job, row, column + 3u, sums.w);
}

fn left_four(job: Job, line: u32, inner: u32) -> vec4<T> {
    let four = four_at(params.a, job.starts.x, job.row + line, inner, LEFT_INNER);
    return load4_a(four.at, four.step, four.count);
}

fn right_four(job: Job, line: u32, inner: u32) -> vec4<T> {
    let four = four_at(params.b, job.starts.y, job.column + line, inner, RIGHT_INNER);
    return load4_b(four.at, four.step, four.count);
}

@compute @workgroup_size(GROUP)
fn matmul_tiles(group: Workgroup, who: Invocation) {
    let local = local_index(group, who);
    let seat = local % MEMBERS;
    let job = job_at(tile_index(group, local), vec2(TILE));
    let blocks = tile_blocks(job, seat, job.part * params.part_len, part_end(job));
    // The last workgroup may have tiles to spare.
    if job.part >= params.parts {
        return;
    }
    for (var index = 0u; index < OWN_BLOCKS; index++) {
        let corner = vec2(job.row, job.column) + block_corner(seat, index);
        let block = blocks[index];
        for (var k = 0u; k < min(4u, remaining(params.a.count, corner.x)); k++) {
            emit_four(job, corner.x + k, corner.y, block[k]);
        }
    }
}

// For `matmul_dots`, the prelude also gives `plus`, `times`, and `products` as one of the next two, with its WIDTH.
alias Partial = T;

fn combine(a: T, b: T, how: u32) -> T {
    return plus(a, b);
}

fn one_product(job: Job, inner: u32) -> T {
    let a = load_a(job.starts.x + job.row * params.a.line_step + inner * params.a.inner_step);
    return times(a, load_b(job.starts.y + job.column * params.b.line_step + inner * params.b.inner_step));
}

fn four_products(job: Job, inner: u32) -> T {
    let products = left_four(job, 0u, inner) * right_four(job, 0u, inner);
    return (products.x + products.y) + (products.z + products.w);
}

@compute @workgroup_size(GROUP)
fn matmul_dots(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let me = member(group, local, job_count(vec2(1u)));
    let job = job_at(me.team, vec2(1u));
    let end = part_end(job);
    var sum = T();
    for (var inner = job.part * params.part_len + me.rank * WIDTH; inner < end; inner += TEAM * WIDTH) {
        sum = plus(sum, products(job, inner));
    }
    sum = team_combine(me, TEAM, sum, 0u);
    if me.is_real & (me.rank == 0u) {
        emit(job, job.row, job.column, sum);
    }
}
