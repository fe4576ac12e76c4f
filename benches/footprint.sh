#!/usr/bin/env bash
# What the README's example costs to build with wgtensor, burn and candle: crates, a clean build's time and the program's size.
# Usage: benches/footprint.sh dev|release [wgtensor | wgtensor-fast | burn | candle]...
# `wgtensor-fast` has the README's profile line, which changes only `dev`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
profile=${1:?name a profile: dev or release}
shift
[ $# -gt 0 ] || set -- wgtensor wgtensor-fast burn candle
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Cargo builds a path dependency incrementally, but not one from git or a registry, so that is turned off.
export CARGO_INCREMENTAL=0 CARGO_TARGET_DIR="$scratch/target" RUSTC_WRAPPER=""

write_wgtensor() {
    cp "$root/Cargo.lock" .
    echo "wgtensor = { path = \"$root\" }" >>Cargo.toml
    awk '/^```rust/ { inside = 1; next } inside && /^```/ { exit } inside' "$root/README.md" >src/main.rs
}

write_wgtensor-fast() {
    write_wgtensor
    awk '/^\[profile\.dev/ { inside = 1 } inside && /^```/ { exit } inside' "$root/README.md" >>Cargo.toml
}

# burn gets its default features and `wgpu`, without the features for training.
write_burn() {
    cp "$root/benches/peers/rivals/Cargo.lock" .
    echo 'burn = { version = "*", default-features = false, features = ["std", "wgpu", "fusion", "autotune"] }' >>Cargo.toml
    cat >src/main.rs <<'RUST'
use burn::tensor::{Device, Distribution, Tensor, activation::softmax};

fn main() {
    let device = Device::wgpu(Default::default());
    let x: Tensor<2> = Tensor::random([128, 384], Distribution::Normal(0.0, 1.0), &device);
    let w: Tensor<2> = Tensor::random([384, 10], Distribution::Normal(0.0, 1.0), &device);
    println!("{}", softmax(x.matmul(w), 1).argmax(1));
}
RUST
}

write_candle() {
    cp "$root/benches/peers/rivals/Cargo.lock" .
    printf '%s = "*"\n' candle-core candle-nn >>Cargo.toml
    cat >src/main.rs <<'RUST'
use candle_core::{Device, Tensor};

fn main() -> candle_core::Result<()> {
    let x = Tensor::randn(0_f32, 1.0, (128, 384), &Device::Cpu)?;
    let w = Tensor::randn(0_f32, 1.0, (384, 10), &Device::Cpu)?;
    println!("{}", candle_nn::ops::softmax(&x.matmul(&w)?, 1)?.argmax(1)?);
    Ok(())
}
RUST
}

echo "| Library | Crates | Clean \`$profile\` build | Its CPU time | Program, stripped |"
echo '|---|---|---|---|---|'
for library; do
    cargo new -q --vcs none --name app "$scratch/$library"
    cd "$scratch/$library"
    "write_$library"
    cargo fetch -q --target host-tuple
    crates=$(cargo tree --edges normal,build --prefix none | awk '$1 != "app" { print $1, $2 }' | sort -u | wc -l)
    TIMEFORMAT='%0R %0U %0S'
    read -r wall user system < <({ time cargo build -q --offline --profile "$profile" 2>&3; } 3>&2 2>&1)
    strip -o app "$CARGO_TARGET_DIR/${profile/dev/debug}/app"
    size=$(awk -v bytes="$(wc -c <app)" 'BEGIN { printf "%.1f", bytes / 1e6 }')
    echo "| $library | $crates | $wall s | $((user + system)) s | $size MB |"
    rm -rf "$CARGO_TARGET_DIR"
done
