// The vec4 variant of `elementwise.wgsl`, with which it is linked. An invocation evaluates a chain over F32 tensors at
// four adjacent positions, and stores one vec4.
//
// It loads every input first, as one vector where the layout allows. `evaluate` is then given the operands' bits in
// place of their positions, and the `load_in*` functions below only reinterpret those bits.
//
// The prelude gives all that `elementwise.wgsl` needs, and the inputs `source0` to `source6`, if any.

fn load_in0(bits: u32) -> T { return bitcast<T>(bits); }
fn load_in1(bits: u32) -> T { return bitcast<T>(bits); }
fn load_in2(bits: u32) -> T { return bitcast<T>(bits); }
fn load_in3(bits: u32) -> T { return bitcast<T>(bits); }
fn load_in4(bits: u32) -> T { return bitcast<T>(bits); }
fn load_in5(bits: u32) -> T { return bitcast<T>(bits); }
fn load_in6(bits: u32) -> T { return bitcast<T>(bits); }

@compute @workgroup_size(GROUP)
fn each_vec4(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = 4u * column_of(id);
    if column >= params.count {
        return;
    }
    let at = positions(id.y, column);
    let a = bitcast<vec4<u32>>(load4_source0(at.low.y, params.strides[0].y, 4u));
    let b = bitcast<vec4<u32>>(load4_source1(at.low.z, params.strides[0].z, 4u));
    let c = bitcast<vec4<u32>>(load4_source2(at.low.w, params.strides[0].w, 4u));
    let d = bitcast<vec4<u32>>(load4_source3(at.high.x, params.strides[1].x, 4u));
    let e = bitcast<vec4<u32>>(load4_source4(at.high.y, params.strides[1].y, 4u));
    let f = bitcast<vec4<u32>>(load4_source5(at.high.z, params.strides[1].z, 4u));
    let g = bitcast<vec4<u32>>(load4_source6(at.high.w, params.strides[1].w, 4u));
    store4_out(at.low.x, vec4(
        evaluate(Positions(vec4(0u, a.x, b.x, c.x), vec4(d.x, e.x, f.x, g.x))),
        evaluate(Positions(vec4(0u, a.y, b.y, c.y), vec4(d.y, e.y, f.y, g.y))),
        evaluate(Positions(vec4(0u, a.z, b.z, c.z), vec4(d.z, e.z, f.z, g.z))),
        evaluate(Positions(vec4(0u, a.w, b.w, c.w), vec4(d.w, e.w, f.w, g.w))),
    ));
}
