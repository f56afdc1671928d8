@group(0) @binding(0) var<uniform> p: array<vec4<u32>, 6>;
@group(0) @binding(1) var<storage, read_write> b0: array<u32>;
@group(0) @binding(2) var<storage, read_write> b1: array<u32>;
@group(0) @binding(3) var<storage, read_write> b2: array<u32>;
@group(0) @binding(4) var<storage, read> b3: array<u32>;
fn hide(x: f32, zero: u32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ zero); }
@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>) {
let zero = group.y;
_ = &p;
_ = &b0;
_ = &b1;
_ = &b2;
_ = &b3;
let v0 = ((group.x + p[0].x) * 256u) + thread;
let v1 = p[4].w;
let v2 = v0 < v1;
if v2 {
let v3 = p[0].w;
let v4 = p[1].z;
let v5 = p[2].y;
let v6 = p[3].x;
let v7 = p[3].w;
let v8 = min(v0, (v1 - 1u));
let v9 = v8 * 4u;
let v10 = p[4].y;
let v11 = !(p[5].y == 0u);
let v12 = select(v8, v9, v11);
let v13 = v3 + v12;
let v14 = v4 + v12;
let v15 = v5 + v12;
let v16 = b1[(v6 + v12)];
let v17 = bitcast<f32>(v16);
let v18 = p[5].x;
let v19 = v18 - 1u;
let v20 = select((v8 + v10), (v9 + 1u), v11);
let v21 = min(v20, v19);
let v22 = b1[(v6 + v21)];
let v23 = bitcast<f32>(v22);
let v24 = select((v8 + (v10 * 2u)), (v9 + 2u), v11);
let v25 = min(v24, v19);
let v26 = b1[(v6 + v25)];
let v27 = bitcast<f32>(v26);
let v28 = select((v8 + (v10 * 3u)), (v9 + 3u), v11);
let v29 = min(v28, v19);
let v30 = b1[(v6 + v29)];
let v31 = bitcast<f32>(v30);
let v32 = b3[(v7 + v12)];
let v33 = bitcast<f32>(v32);
let v34 = b3[(v7 + v21)];
let v35 = bitcast<f32>(v34);
let v36 = b3[(v7 + v25)];
let v37 = bitcast<f32>(v36);
let v38 = b3[(v7 + v29)];
let v39 = bitcast<f32>(v38);
if v2 {
let v40 = bitcast<f32>(p[4].x);
let v41 = hide((v17 - v33), zero);
let v42 = bitcast<u32>(v41);
let v43 = bitcast<u32>(fma(v40, v41, v17));
let v44 = hide((v23 - v35), zero);
let v45 = bitcast<u32>(v44);
let v46 = bitcast<u32>(fma(v40, v44, v23));
let v47 = hide((v27 - v37), zero);
let v48 = bitcast<u32>(v47);
let v49 = bitcast<u32>(fma(v40, v47, v27));
let v50 = hide((v31 - v39), zero);
let v51 = bitcast<u32>(v50);
let v52 = bitcast<u32>(fma(v40, v50, v31));
if true {
b0[v13] = v43;
}
let v53 = v20 < v18;
if v53 {
b0[(v3 + v20)] = v46;
}
let v54 = v24 < v18;
if v54 {
b0[(v3 + v24)] = v49;
}
let v55 = v28 < v18;
if v55 {
b0[(v3 + v28)] = v52;
}
if true {
b1[v14] = v43;
}
if v53 {
b1[(v4 + v20)] = v46;
}
if v54 {
b1[(v4 + v24)] = v49;
}
if v55 {
b1[(v4 + v28)] = v52;
}
if true {
b2[v15] = v42;
}
if v53 {
b2[(v5 + v20)] = v45;
}
if v54 {
b2[(v5 + v24)] = v48;
}
if v55 {
b2[(v5 + v28)] = v51;
}
}
}
}
