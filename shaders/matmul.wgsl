// Batched matrix products, with an epilogue of bias, activation and residual.
//
// `matmul_tiles` gives a workgroup one tile of the result. `matmul_dots` gives a team one element: that wastes
// nothing when a side is thin. A long inner axis is cut into parts, whose results are summed by later launches.
// The prelude gives the inputs `a` and `b`, those of the epilogue, and the output `out`.

struct Params {
    first_group: u32,
    batches: u32,
    // Inner positions in a part.
    part_len: u32,
    parts: u32,
    out_row_step: u32,
    @align(16) a: Lines,
    @align(16) b: Lines,
    // Where the bias starts and its step; the residual's steps along rows and columns.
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

// The work of the `index`-th of the rectangles of `size` that cover every part of every batch's result.
fn job_at(index: u32, size: u32) -> Job {
    let columns = (params.b.count + size - 1u) / size;
    let rows = (params.a.count + size - 1u) / size;
    let matrix = index / columns / rows;
    return Job(locate(0u, matrix % params.batches), index / columns % rows * size, index % columns * size, matrix / params.batches);
}

fn part_end(job: Job) -> u32 {
    return min((job.part + 1u) * params.part_len, params.a.len);
}

fn emit(job: Job, row: u32, column: u32, sum: T) {
    if (row >= params.a.count) | (column >= params.b.count) {
        return;
    }
    let steps = params.epilogue_steps;
    let value = with_epilogue(sum, steps.x + column * steps.y, job.starts.w + row * steps.z + column * steps.w);
    let earlier_rows = job.part * params.batches * params.a.count + row;
    store_out(job.starts.z + earlier_rows * params.out_row_step + column, value);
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
fn matmul_tiles(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let job = job_at(params.first_group + group.x, TILE);
    let block = tile_product(job, local, job.part * params.part_len, part_end(job));
    let column = job.column + local % SIDE * 4u;
    for (var k = 0u; k < 4u; k++) {
        let row = job.row + local / SIDE * 4u + k;
        let sums = block[k];
        emit(job, row, column, sums.x);
        emit(job, row, column + 1u, sums.y);
        emit(job, row, column + 2u, sums.z);
        emit(job, row, column + 3u, sums.w);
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
    let me = member(group, local, params.parts * params.batches * params.a.count * params.b.count);
    let job = job_at(me.team, 1u);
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
