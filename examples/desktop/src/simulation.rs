//! The Gray-Scott reaction-diffusion model: one WGSL kernel for a time step, and tensor ops around it. Nothing here
//! depends on the window.

use wgtensor::{DType, Device, Kernel, Resize, Result, Tensor};

pub const WIDTH: usize = 480;
pub const HEIGHT: usize = 300;
const STEPS_PER_FRAME: usize = 12;
/// The workgroup size that `step.wgsl` declares.
const WORKGROUP_SIZE: [usize; 2] = [32, 4];

pub struct Simulation {
    step: Kernel,
    /// `[2, HEIGHT, WIDTH]`: how much there is of each chemical.
    state: Tensor,
}

impl Simulation {
    /// A dish full of the first chemical, with drops of the second.
    pub fn new(seed: u64, device: &Device) -> Result<Self> {
        let drops = Tensor::rand([1, 1, HEIGHT / 10, WIDTH / 10], seed, device)?.lt(0.04)?.cast(DType::F32)?;
        let drops = drops.resize([HEIGHT, WIDTH], Resize::nearest())?.reshape([HEIGHT, WIDTH])?;
        let state = Tensor::stack(&[drops.mul(-0.5)?.add(1)?, drops.mul(0.5)?], 0)?;
        Ok(Self { step: Kernel::from_wgsl(include_str!("step.wgsl"), "step")?, state })
    }

    pub fn device(&self) -> &Device {
        self.state.device()
    }

    pub fn move_to(&mut self, device: &Device) -> Result<()> {
        self.state = self.state.to_device(device)?;
        Ok(())
    }

    pub fn advance(&mut self) -> Result<()> {
        let groups = [WIDTH.div_ceil(WORKGROUP_SIZE[0]) as u32, HEIGHT.div_ceil(WORKGROUP_SIZE[1]) as u32, 1];
        for _ in 0..STEPS_PER_FRAME {
            let launch = self.step.launch(self.device()).uniform("size", &[WIDTH as u32, HEIGHT as u32]);
            let launch = launch.input("before", &self.state).output("after", self.state.shape(), DType::F32);
            self.state = launch.run(groups)?.remove(0);
        }
        Ok(())
    }

    /// The second chemical's concentration, scaled to lie from 0 to 1, with shape `[HEIGHT, WIDTH]`.
    pub fn picture(&self) -> Result<Tensor> {
        self.state.narrow(0, 1, 1)?.squeeze(0)?.mul(2.6)?.clamp(0, 1)
    }
}
