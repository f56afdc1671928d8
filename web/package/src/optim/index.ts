export { Adam, AdamW, RMSprop, SGD } from "./algorithms.js";
export * as lr_scheduler from "./lr_scheduler.js";
export { Optimizer } from "./optimizer.js";
export type { Group, OptimizerState } from "./optimizer.js";
