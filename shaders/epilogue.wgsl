// What follows a product before it is stored. The prelude gives the inputs `bias` and `residual` if any,
// `activation` and ACTIVATES_LAST.

fn no_activation(value: T) -> T {
    return value;
}

fn with_epilogue(sum: T, bias_at: u32, residual_at: u32) -> T {
    var value = sum;
    if HAS_BIAS {
        value += load_bias(bias_at);
    }
    if !ACTIVATES_LAST {
        value = activation(value);
    }
    if HAS_RESIDUAL {
        value += load_residual(residual_at);
    }
    if ACTIVATES_LAST {
        value = activation(value);
    }
    return value;
}
