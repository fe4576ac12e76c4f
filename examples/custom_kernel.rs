//! Conway's Game of Life as a WGSL kernel, on the best device. Then checked mode finds the race in a broken copy.
//!
//! ```sh
//! cargo run --release --example custom_kernel
//! WGTENSOR_DEVICE=cpu cargo run --release --example custom_kernel
//! ```

use wgtensor::{DType, Device, Kernel, Result, Tensor};

const LIFE: &str = "
@group(0) @binding(0) var<uniform> size: vec2u;
@group(0) @binding(1) var<storage, read> cells: array<u32>;
@group(0) @binding(2) var<storage, read_write> next: array<u32>;

fn cell(at: vec2u) -> u32 {
    return cells[at.y % size.y * size.x + at.x % size.x];
}

@compute @workgroup_size(8, 8)
fn live(@builtin(global_invocation_id) id: vec3u) {
    if any(id.xy >= size) { return; }
    var around = 0u;
    for (var k = 0u; k < 9u; k++) {
        around += cell(id.xy + size + vec2(k % 3u, k / 3u) - 1u);
    }
    next[id.y * size.x + id.x] = u32(around == 3u || (around == 4u && cell(id.xy) == 1u));
}";

const WIDTH: u32 = 70;
const HEIGHT: u32 = 20;
const GENERATIONS: usize = 100;

fn play(source: &str, device: &Device) -> Result<Tensor> {
    let kernel = Kernel::from_wgsl(source, "live")?;
    let mut cells = Tensor::rand([HEIGHT as usize, WIDTH as usize], 1, device)?.lt(0.3)?.cast(DType::U32)?;
    for _ in 0..GENERATIONS {
        let launch = kernel.launch(device).uniform("size", &[WIDTH, HEIGHT]).input("cells", &cells);
        let grid = [WIDTH.div_ceil(8), HEIGHT.div_ceil(8), 1];
        cells = launch.output("next", cells.shape(), DType::U32).run(grid)?.remove(0);
    }
    Ok(cells)
}

fn main() -> Result<()> {
    let device = Device::auto()?;
    let cells = play(LIFE, &device)?;
    for row in cells.to_vec::<u32>()?.chunks(WIDTH as usize) {
        println!("{}", row.iter().map(|&alive| if alive == 1 { '#' } else { '.' }).collect::<String>());
    }
    let alive = cells.sum(..)?.to_scalar::<u32>()?;
    println!("{alive} cells live after {GENERATIONS} generations on {device}\n");

    // Reading the new generation while it is being written is a race, which a GPU would not report.
    let in_place = LIFE.replace("return cells[", "return next[");
    match play(&in_place, &Device::builder().checked(true).open("cpu")?) {
        Err(fault) => println!("Checked mode, on a copy that reads `next` in place of `cells`:\n{fault}"),
        Ok(_) => println!("Checked mode found no fault"),
    }
    Ok(())
}
