// The epilogue of a product, which every product kernel stores its sums through.
//
// It computes `activation(sum + bias) + residual`, or `activation(sum + bias + residual)` if `activates_last` is set, in
// F32, and rounds once. The host defines `activation` by translating the WGSL function that the shader would call.

// The epilogue of one sum, which already has its bias. Without `activates`, it leaves out the activation.
INLINE float finish(float sum, float residual, bool activates, bool activates_last) {
    const float before = activates_last ? sum + residual : sum, after = activates ? activation(before) : before;
    return activates_last ? after : after + residual;
}

// Where a GEMV's dense result goes, and its epilogue. With split-K, `out` is F32 memory that gets one partial result
// after another, and there is no epilogue: the op `ProductSum` then adds them up and applies it.
struct ProductOutput {
    void* out;
    const void *bias, *residual;
    Type out_type, bias_type, residual_type;
    unsigned activates_last;
    unsigned rows, columns, bias_start, bias_stride, residual_row_stride, residual_column_stride;
    // The number of matrices in the batch, and the length of one split of the inner axis.
    unsigned batches, split_len;
};

// Applies the epilogue to up to `count` (at most four) adjacent sums of a row, and stores those that are inside the matrix.
// `matrix` counts through the batch, and then through the splits.
INLINE void store_sums(const ProductOutput& output, unsigned matrix, unsigned residual_start, unsigned row, unsigned column,
                       unsigned count, float (&sums)[4]) {
    count = row < output.rows ? min(count, remaining(output.columns, column)) : 0;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        if (k >= count) break;
        if (output.bias_type != ABSENT) {
            sums[k] += load_any(output.bias, output.bias_type, output.bias_start + (column + k) * output.bias_stride);
        }
        // Adding -0 changes no value, not even the sign of a zero.
        float residual = -0.0f;
        if (output.residual_type != ABSENT) {
            const unsigned at = residual_start + row * output.residual_row_stride + (column + k) * output.residual_column_stride;
            residual = load_any(output.residual, output.residual_type, at);
        }
        sums[k] = finish(sums[k], residual, true, output.activates_last);
    }
    store_any(output.out, output.out_type, (matrix * output.rows + row) * output.columns + column, count, sums);
}

// `store_sums` for one sum of a GEMV. The matrix's lines are the result's columns, or its rows if `lines_are_rows`.
INLINE void store_gemv_sum(const ProductOutput& output, unsigned matrix, unsigned residual_start, bool lines_are_rows,
                           unsigned line, unsigned vector, float sum) {
    float sums[4] = {sum};
    store_sums(output, matrix, residual_start, lines_are_rows ? line : vector, lines_are_rows ? vector : line, 1, sums);
}
