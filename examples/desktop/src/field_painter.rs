//! Draws a tensor's buffer, with no copy in between.

use wgpu::util::{BufferInitDescriptor, DeviceExt};

use crate::gpu::Gpu;
use crate::simulation::{HEIGHT, WIDTH};

pub struct FieldPainter {
    pipeline: wgpu::RenderPipeline,
    /// A tensor's buffer may be longer than its elements, so the shader is told their shape.
    size: wgpu::Buffer,
}

impl FieldPainter {
    pub fn new(gpu: &Gpu) -> Self {
        let contents = bytemuck::bytes_of(&[WIDTH as u32, HEIGHT as u32]);
        let size = BufferInitDescriptor { label: None, contents, usage: wgpu::BufferUsages::UNIFORM };
        Self {
            pipeline: gpu.pipeline(wgpu::include_wgsl!("field.wgsl"), &[]),
            size: gpu.device.create_buffer_init(&size),
        }
    }

    pub fn draw(&self, gpu: &Gpu, pass: &mut wgpu::RenderPass, field: &wgpu::Buffer) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(
            0,
            &gpu.bind(&self.pipeline, &[field.as_entire_binding(), self.size.as_entire_binding()]),
            &[],
        );
        pass.draw(0..3, 0..1);
    }
}
