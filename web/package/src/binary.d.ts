/** The WebAssembly module, gzipped and in base64. The build writes it. */
declare const binary: string;
export default binary;
