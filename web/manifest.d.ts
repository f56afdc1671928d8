// An export's manifest.json, which docs/web.md explains, and what `load` takes.

export type DType = "bool" | "uint8" | "int8" | "int16" | "int32" | "int64" | "float16" | "bfloat16" | "float32" | "complex64";
export type Values = Uint8Array | Int8Array | Int16Array | Uint16Array | Int32Array | BigInt64Array | Float32Array;

export interface Port {
  dtype: DType;
  shape: number[];
  name?: string;
}

export interface Plan {
  inputs: number[];
  outputs: number[];
  steps: { kernel: number; groups: number; parameters: number[]; buffers: number[]; work?: number }[];
}

export interface Tensor extends Port {
  name: string;
  buffer: number;
  state: boolean;
  zeros: boolean;
}

/** One function at one shape. */
export interface Variant {
  name: string;
  inputs: Port[];
  outputs: Port[];
  needs: number[];
  programs: { first?: Plan; next: Plan };
}

export interface Manifest {
  format: number;
  functions: Variant[];
  tensors: Tensor[];
  buffers: number[];
  kernels: number;
  faults: string[];
}

/** A file, or where to get it. In Node, text may be a path. */
export type Source = ArrayBufferLike | ArrayBufferView | Blob | Response | URL | string;

/** In bytes of tensors. */
export interface Progress {
  loaded: number;
  total: number;
}

export interface Options {
  /** The export's folder. */
  url?: string | URL;
  /** A file from `save`, to carry on from. */
  weights?: Source;
  /** Called as the weights arrive, with their bytes. */
  onProgress?: (progress: Progress) => void;
  /** The npm package's device. */
  device?: GPUDevice;
}

export type Outputs = Values[] & Record<string, Values>;
