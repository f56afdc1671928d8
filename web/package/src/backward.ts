import { Node, no_grad, nodeOf } from "./autograd.js";
import { ones } from "./factories.js";
import { operator } from "./operator.js";
import { local } from "./scope.js";
import { check, equal, range } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { listOf } from "./signature.js";
import { Tensor } from "./tensor.js";

/** Where a gradient arrives: at a leaf, or at the node that made a tensor. */
type Target = Node | Tensor;

const targetOf = (x: Tensor): Target => nodeOf(x) ?? x;

/** Undoes a broadcast. */
function summedTo(grad: Tensor, shape: Shape): Tensor {
  if (equal(grad.shape, shape)) return grad;
  const extra = grad.ndim - shape.length;
  const axes = range(grad.ndim).filter((axis) => axis < extra || (shape[axis - extra] === 1 && grad.shape[axis] !== 1));
  return (axes.length > 0 ? grad.sum(axes, true) : grad).reshape(shape);
}

function accumulate(leaf: Tensor, grad: Tensor): void {
  if (leaf.is_disposed) return;
  if (leaf.grad) return void leaf.grad.add_(grad);
  const isOwn = grad.storage.holders === 1 && grad.is_contiguous();
  leaf.grad = isOwn ? grad : grad.clone();
}

/** The latest first. */
function nodesBehind(roots: Target[]): Node[] {
  const found = new Set(roots.filter((root) => root instanceof Node));
  for (const node of found) for (const { target } of node.edges) if (target instanceof Node) found.add(target);
  return [...found].sort((a, b) => b.number - a.number);
}

function leadingTo(wanted: Set<Target>, nodes: Node[]): Set<Target> {
  const leading = new Set(wanted);
  for (const node of nodes.toReversed()) if (node.edges.some((edge) => leading.has(edge.target))) leading.add(node);
  return leading;
}

function checkLearns(x: Tensor): void {
  void x.storage;
  if (!x.requires_grad) throw new Error(`${x} does not require a gradient, and nothing that it stems from does.`);
}

/** The gradients of `inputs`, or else of all leaves. It must run in a scope. */
function propagate(roots: Tensor[], seeds: readonly (Tensor | null)[], inputs: Tensor[] | null, retains: boolean): Map<Target, Tensor> {
  [...roots, ...(inputs ?? [])].forEach(checkLearns);
  check(seeds.length <= roots.length, () => `There are ${seeds.length} gradients for ${roots.length} tensors.`);
  const nodes = nodesBehind(roots.map(targetOf)), wanted = new Set(inputs?.map(targetOf)), leading = inputs && leadingTo(wanted, nodes);
  const arrived = new Map<Target, Tensor>();
  const arrive = (target: Target, gradient: () => Tensor) => {
    const earlier = arrived.get(target);
    arrived.set(target, local(() => (earlier ? earlier.add(gradient()) : gradient())));
    earlier?.dispose();
  };
  no_grad(() => {
    for (const [i, root] of roots.entries()) {
      const seed = seeds[i];
      check(seed ? equal(seed.shape, root.shape) : root.numel() === 1, () => `backward needs a { gradient } of the shape [${root.shape}].`);
      arrive(targetOf(root), () => (seed ?? ones(root.shape)).to(root.dtype));
    }
    for (const node of nodes) {
      const upstream = arrived.get(node);
      if (!upstream) continue;
      for (const edge of node.edges) {
        if (leading && !leading.has(edge.target)) continue;
        arrive(edge.target, () => summedTo(edge.gradient(upstream), edge.shape).to(edge.dtype));
        if (!retains) for (const storage of edge.forget()) storage.release();
      }
      if (!wanted.has(node)) upstream.dispose();
    }
  });
  return arrived;
}

function fillGradients(roots: Tensor[], seeds: readonly (Tensor | null)[], inputs: Tensor[] | null, retains: boolean): void {
  // Nothing is added before all is known, so that an error leaves every gradient as it was.
  const arrived = propagate(roots, seeds, inputs, retains);
  for (const x of new Set(inputs ?? [...arrived.keys()].filter((target) => target instanceof Tensor))) {
    const gradient = arrived.get(targetOf(x));
    if (gradient) no_grad(() => accumulate(x, gradient));
  }
}

/** Adds to the `grad` of every leaf that the tensor stems from, or only to that of `inputs`. */
export const backward = operator("backward", `(input: Tensor, gradient: Tensor = null, retain_graph: boolean = null,
  create_graph = false, inputs: Tensors = null) => void`)(({ input, gradient, retain_graph, inputs }) =>
  fillGradients([input], [gradient], inputs && listOf(inputs), retain_graph ?? false));

/** Returns the gradient of each of `inputs`, and changes no `grad`. With `allow_unused`, that of an unused input is null. */
export const grad = operator("grad", `(outputs: Tensors, inputs: Tensors, grad_outputs: Tensor | Indices = null,
  retain_graph: boolean = null, create_graph = false, only_inputs = true, allow_unused: boolean = null, is_grads_batched = false,
  materialize_grads: boolean = false) => Tensor[]`)(({ outputs, inputs, grad_outputs, retain_graph, allow_unused, materialize_grads }) => {
  const wanted = listOf(inputs), arrived = propagate(listOf(outputs), [grad_outputs].flat(), wanted, retain_graph ?? false);
  return wanted.map((x, i) => {
    const gradient = arrived.get(targetOf(x));
    check(gradient || (allow_unused ?? materialize_grads), () =>
      `The outputs do not stem from input ${i}. To allow that, give { allow_unused: true }.`);
    return (gradient?.laidOut() ?? (materialize_grads ? x.new_zeros(x.shape) : null)) as Tensor;
  });
});

/** @internal */
export function clearGradients(parameters: Tensor[], setsToNull: boolean): void {
  for (const parameter of parameters) setsToNull ? (parameter.grad = null) : parameter.grad?.zero_();
}
