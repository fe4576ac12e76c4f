// The epilogue of a matmul or a convolution: activation(sum + bias) + residual or, with ACTIVATES_LAST, activation(sum
// + bias + residual). The invocation that stores an element applies it.
//
// The prelude gives T, ACTIVATES_LAST, `activation`, and the inputs `bias` and `residual` if any.

fn no_activation(value: T) -> T {
    return value;
}

fn finish_sum(sum: T, bias: T, residual: T) -> T {
    var value = sum;
    if HAS_BIAS {
        value += bias;
    }
    if !ACTIVATES_LAST {
        value = activation(value);
    }
    if HAS_RESIDUAL {
        value += residual;
    }
    if ACTIVATES_LAST {
        value = activation(value);
    }
    return value;
}

fn with_epilogue(sum: T, bias_at: u32, residual_at: u32) -> T {
    return finish_sum(sum, load_bias(bias_at), load_residual(residual_at));
}
