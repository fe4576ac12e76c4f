// What follows a product: `activation(sum + bias) + residual`, rounded once.
// The library defines `activation`, by translating the WGSL function that the shader would call.

// The result is dense. A product that is cut into parts writes them one after another, as F32 with nothing added.
struct Result {
    void* out;
    const void *bias, *residual;
    Type out_type, bias_type, residual_type;
    unsigned rows, columns, bias_start, bias_step, residual_row_step, residual_column_step;
    // Matrices in one part, and inner positions in one part.
    unsigned batches, part_len;
};

// Stores `count` adjacent results of a row, at most four and none outside the matrix.
INLINE void finish(const Result& result, unsigned matrix, unsigned residual_start, unsigned row, unsigned column,
                   unsigned count, float (&sums)[4]) {
    count = row < result.rows ? min(count, remaining(result.columns, column)) : 0;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        if (k >= count) break;
        if (result.bias_type != ABSENT) {
            sums[k] += load_any(result.bias, result.bias_type, result.bias_start + (column + k) * result.bias_step);
        }
        sums[k] = activation(sums[k]);
        if (result.residual_type != ABSENT) {
            const unsigned at = residual_start + row * result.residual_row_step + (column + k) * result.residual_column_step;
            sums[k] += load_any(result.residual, result.residual_type, at);
        }
    }
    store_any(result.out, result.out_type, (matrix * result.rows + row) * result.columns + column, count, sums);
}

// The same for a product of a matrix and vectors, whose lines are the result's columns unless `lines_are_rows`.
INLINE void finish_one(const Result& result, unsigned matrix, unsigned residual_start, bool lines_are_rows,
                       unsigned line, unsigned vector, float sum) {
    float sums[4] = {sum};
    finish(result, matrix, residual_start, lines_are_rows ? line : vector, lines_are_rows ? vector : line, 1, sums);
}
