// The ops of Bool, with false below true. `&` and `|` do not branch, as `&&` and `||` would.

fn abs_bool(x: bool) -> bool {
    return x;
}

fn is_nan_bool(x: bool) -> bool {
    return false;
}

fn is_inf_bool(x: bool) -> bool {
    return false;
}

fn not_bool(x: bool) -> bool {
    return !x;
}

fn and_bool(a: bool, b: bool) -> bool {
    return a & b;
}

fn or_bool(a: bool, b: bool) -> bool {
    return a | b;
}

fn xor_bool(a: bool, b: bool) -> bool {
    return a != b;
}

fn add_bool(a: bool, b: bool) -> bool {
    return a | b;
}

fn mul_bool(a: bool, b: bool) -> bool {
    return a & b;
}

fn minimum_bool(a: bool, b: bool) -> bool {
    return a & b;
}

fn maximum_bool(a: bool, b: bool) -> bool {
    return a | b;
}

fn clamp_bool(x: bool, low: bool, high: bool) -> bool {
    return (x | low) & high;
}

fn eq_bool(a: bool, b: bool) -> bool {
    return a == b;
}

fn ne_bool(a: bool, b: bool) -> bool {
    return a != b;
}

fn lt_bool(a: bool, b: bool) -> bool {
    return !a & b;
}

fn le_bool(a: bool, b: bool) -> bool {
    return !a | b;
}

fn gt_bool(a: bool, b: bool) -> bool {
    return a & !b;
}

fn ge_bool(a: bool, b: bool) -> bool {
    return a | !b;
}
