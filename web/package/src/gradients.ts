// The namespace `autograd`.
export { grad } from "./backward.js";
