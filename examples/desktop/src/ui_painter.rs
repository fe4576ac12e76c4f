//! Draws egui's output. The egui-wgpu crate does the same, but its release depends on another version of wgpu.

use std::collections::HashMap;

use egui::epaint::{ImageDelta, Primitive, Vertex};
use egui::{ClippedPrimitive, ImageData, Rect, TextureId, TexturesDelta, pos2, vec2};
use wgpu::util::{BufferInitDescriptor, DeviceExt};

use crate::gpu::Gpu;

pub struct UiPainter {
    pipeline: wgpu::RenderPipeline,
    sampler: wgpu::Sampler,
    textures: HashMap<TextureId, wgpu::Texture>,
}

impl UiPainter {
    pub fn new(gpu: &Gpu) -> Self {
        let vertices = wgpu::VertexBufferLayout {
            array_stride: size_of::<Vertex>() as u64,
            step_mode: wgpu::VertexStepMode::Vertex,
            attributes: &wgpu::vertex_attr_array![0 => Float32x2, 1 => Float32x2, 2 => Unorm8x4],
        };
        let linear = wgpu::FilterMode::Linear;
        Self {
            pipeline: gpu.pipeline(wgpu::include_wgsl!("ui.wgsl"), &[Some(vertices)]),
            sampler: gpu.device.create_sampler(&wgpu::SamplerDescriptor {
                mag_filter: linear,
                min_filter: linear,
                ..Default::default()
            }),
            textures: HashMap::new(),
        }
    }

    pub fn update(&mut self, gpu: &Gpu, changes: &mut TexturesDelta) {
        for (&id, deltas) in &changes.set {
            deltas.iter().for_each(|delta| self.write(gpu, id, delta));
        }
        self.textures.retain(|id, _| !changes.free.contains(id));
        changes.clear();
    }

    fn write(&mut self, gpu: &Gpu, id: TextureId, delta: &ImageDelta) {
        let ImageData::Color(image) = &delta.image;
        let size =
            wgpu::Extent3d { width: image.width() as u32, height: image.height() as u32, depth_or_array_layers: 1 };
        if delta.pos.is_none() {
            let texture = gpu.device.create_texture(&wgpu::TextureDescriptor {
                label: None,
                size,
                mip_level_count: 1,
                sample_count: 1,
                dimension: wgpu::TextureDimension::D2,
                format: wgpu::TextureFormat::Rgba8Unorm,
                usage: wgpu::TextureUsages::TEXTURE_BINDING | wgpu::TextureUsages::COPY_DST,
                view_formats: &[],
                texture_binding_view_dimension: None,
            });
            self.textures.insert(id, texture);
        }
        let [x, y] = delta.pos.unwrap_or_default().map(|at| at as u32);
        let target =
            wgpu::TexelCopyTextureInfo { origin: wgpu::Origin3d { x, y, z: 0 }, ..self.textures[&id].as_image_copy() };
        let layout = wgpu::TexelCopyBufferLayout { bytes_per_row: Some(4 * size.width), ..Default::default() };
        gpu.queue.write_texture(target, image.as_raw(), layout, size);
    }

    pub fn draw(
        &self,
        gpu: &Gpu,
        pass: &mut wgpu::RenderPass,
        primitives: Vec<ClippedPrimitive>,
        pixels_per_point: f32,
    ) {
        let [width, height] = gpu.size().map(|pixels| pixels as f32);
        let window = Rect::from_min_size(pos2(0.0, 0.0), vec2(width, height));
        let buffer = |contents: &[u8], usage| {
            gpu.device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage })
        };
        pass.set_pipeline(&self.pipeline);
        for ClippedPrimitive { clip_rect, primitive } in primitives {
            let clip = (clip_rect * pixels_per_point).intersect(window);
            let Primitive::Mesh(mut mesh) = primitive else { continue };
            let Some(texture) = self.textures.get(&mesh.texture_id).filter(|_| clip.is_positive() && !mesh.is_empty())
            else {
                continue;
            };
            for Vertex { pos, .. } in &mut mesh.vertices {
                let pixel = *pos * pixels_per_point;
                *pos = pos2(2.0 * pixel.x / width - 1.0, 1.0 - 2.0 * pixel.y / height);
            }
            let view = texture.create_view(&Default::default());
            let resources = [wgpu::BindingResource::TextureView(&view), wgpu::BindingResource::Sampler(&self.sampler)];
            pass.set_bind_group(0, &gpu.bind(&self.pipeline, &resources), &[]);
            pass.set_scissor_rect(clip.min.x as u32, clip.min.y as u32, clip.width() as u32, clip.height() as u32);
            pass.set_vertex_buffer(
                0,
                buffer(bytemuck::cast_slice(&mesh.vertices), wgpu::BufferUsages::VERTEX).slice(..),
            );
            let indices = buffer(bytemuck::cast_slice(&mesh.indices), wgpu::BufferUsages::INDEX);
            pass.set_index_buffer(indices.slice(..), wgpu::IndexFormat::Uint32);
            pass.draw_indexed(0..mesh.indices.len() as u32, 0, 0..1);
        }
    }
}
