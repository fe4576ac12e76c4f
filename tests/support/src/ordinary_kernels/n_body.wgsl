// One time step of bodies that all attract one another.

struct Body {
    position: vec3f,
    mass: f32,
    velocity: vec3f,
}

struct Params {
    dt: f32,
    softening: f32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> bodies: array<Body>;
@group(0) @binding(2) var<storage, read_write> moved: array<Body>;

fn pull(on: Body, by: Body) -> vec3f {
    let offset = by.position - on.position;
    let inverse = inverseSqrt(dot(offset, offset) + params.softening);
    return offset * (by.mass * inverse * inverse * inverse);
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let count = arrayLength(&bodies);
    if (id.x >= count) { return; }
    var body = bodies[id.x];
    var acceleration = vec3f(0.0);
    for (var other = 0u; other < count; other++) {
        acceleration += pull(body, bodies[other]);
    }
    body.velocity += acceleration * params.dt;
    body.position += body.velocity * params.dt;
    moved[id.x] = body;
}
