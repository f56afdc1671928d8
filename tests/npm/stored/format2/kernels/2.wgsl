@group(0) @binding(0) var<uniform> p: array<vec4<u32>, 3>;
@group(0) @binding(1) var<storage, read_write> b0: array<u32>;
@group(0) @binding(2) var<storage, read> b1: array<u32>;
fn hide(x: f32, zero: u32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ zero); }
@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>) {
let zero = group.y;
_ = &p;
_ = &b0;
_ = &b1;
let v0 = ((group.x + p[0].x) * 256u) + thread;
let v1 = p[2].y;
let v2 = v0 < v1;
if v2 {
let v3 = p[0].w;
let v4 = p[1].z;
let v5 = min(v0, (v1 - 1u));
let v6 = v5 * 4u;
let v7 = p[1].w;
let v8 = !(p[2].w == 0u);
let v9 = select(v5, v6, v8);
let v10 = v3 + v9;
let v11 = b1[(v4 + v9)];
let v12 = p[2].z;
let v13 = v12 - 1u;
let v14 = select((v5 + v7), (v6 + 1u), v8);
let v15 = b1[(v4 + min(v14, v13))];
let v16 = select((v5 + (v7 * 2u)), (v6 + 2u), v8);
let v17 = b1[(v4 + min(v16, v13))];
let v18 = select((v5 + (v7 * 3u)), (v6 + 3u), v8);
let v19 = b1[(v4 + min(v18, v13))];
if v2 {
if true {
b0[v10] = v11;
}
if (v14 < v12) {
b0[(v3 + v14)] = v15;
}
if (v16 < v12) {
b0[(v3 + v16)] = v17;
}
if (v18 < v12) {
b0[(v3 + v18)] = v19;
}
}
}
}
