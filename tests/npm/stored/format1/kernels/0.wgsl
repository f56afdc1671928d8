@group(0) @binding(0) var<uniform> p: array<vec4<u32>, 7>;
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
let v1 = p[6].x;
let v2 = v0 < v1;
if v2 {
let v3 = p[0].w;
let v4 = p[1].z;
let v5 = p[2].y;
let v6 = p[3].x;
let v7 = p[3].w;
let v8 = p[4].w;
let v9 = min(v0, (v1 - 1u));
let v10 = v9 * 4u;
let v11 = p[5].z;
let v12 = !(p[6].z == 0u);
let v13 = select(v9, v10, v12);
let v14 = v3 + v13;
let v15 = v4 + v13;
let v16 = v5 + v13;
let v17 = b1[(v6 + v13)];
let v18 = bitcast<f32>(v17);
let v19 = p[6].y;
let v20 = v19 - 1u;
let v21 = select((v9 + v11), (v10 + 1u), v12);
let v22 = min(v21, v20);
let v23 = b1[(v6 + v22)];
let v24 = bitcast<f32>(v23);
let v25 = select((v9 + (v11 * 2u)), (v10 + 2u), v12);
let v26 = min(v25, v20);
let v27 = b1[(v6 + v26)];
let v28 = bitcast<f32>(v27);
let v29 = select((v9 + (v11 * 3u)), (v10 + 3u), v12);
let v30 = min(v29, v20);
let v31 = b1[(v6 + v30)];
let v32 = bitcast<f32>(v31);
let v33 = b3[(v7 + v13)];
let v34 = bitcast<f32>(v33);
let v35 = b3[(v7 + v22)];
let v36 = bitcast<f32>(v35);
let v37 = b3[(v7 + v26)];
let v38 = bitcast<f32>(v37);
let v39 = b3[(v7 + v30)];
let v40 = bitcast<f32>(v39);
let v41 = b2[(v8 + v13)];
let v42 = bitcast<f32>(v41);
let v43 = b2[(v8 + v22)];
let v44 = bitcast<f32>(v43);
let v45 = b2[(v8 + v26)];
let v46 = bitcast<f32>(v45);
let v47 = b2[(v8 + v30)];
let v48 = bitcast<f32>(v47);
if v2 {
let v49 = bitcast<f32>(p[4].x);
let v50 = bitcast<f32>(p[5].x);
let v51 = bitcast<f32>(p[5].y);
let v52 = fma(v50, hide((v18 - v34), zero), hide((v49 * v42), zero));
let v53 = bitcast<u32>(v52);
let v54 = bitcast<u32>(fma(v51, v52, v18));
let v55 = fma(v50, hide((v24 - v36), zero), hide((v49 * v44), zero));
let v56 = bitcast<u32>(v55);
let v57 = bitcast<u32>(fma(v51, v55, v24));
let v58 = fma(v50, hide((v28 - v38), zero), hide((v49 * v46), zero));
let v59 = bitcast<u32>(v58);
let v60 = bitcast<u32>(fma(v51, v58, v28));
let v61 = fma(v50, hide((v32 - v40), zero), hide((v49 * v48), zero));
let v62 = bitcast<u32>(v61);
let v63 = bitcast<u32>(fma(v51, v61, v32));
if true {
b0[v14] = v54;
}
let v64 = v21 < v19;
if v64 {
b0[(v3 + v21)] = v57;
}
let v65 = v25 < v19;
if v65 {
b0[(v3 + v25)] = v60;
}
let v66 = v29 < v19;
if v66 {
b0[(v3 + v29)] = v63;
}
if true {
b1[v15] = v54;
}
if v64 {
b1[(v4 + v21)] = v57;
}
if v65 {
b1[(v4 + v25)] = v60;
}
if v66 {
b1[(v4 + v29)] = v63;
}
if true {
b2[v16] = v53;
}
if v64 {
b2[(v5 + v21)] = v56;
}
if v65 {
b2[(v5 + v25)] = v59;
}
if v66 {
b2[(v5 + v29)] = v62;
}
}
}
}
