import { Node, no_grad } from "./autograd.js";
import { ones } from "./factories.js";
import { scope } from "./scope.js";
import { check, equal, range } from "./shapes.js";
import type { Shape } from "./shapes.js";
import type { Tensor } from "./tensor.js";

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
  leaf.grad = isOwn ? grad : scope(() => grad.clone());
}

function nodesBehind(root: Node): Node[] {
  const found = new Set([root]);
  for (const node of found) for (const { target } of node.edges) if (target instanceof Node) found.add(target);
  return [...found].sort((a, b) => b.number - a.number);
}

/** Adds to the `grad` of every leaf that `root` stems from. */
export function backward(root: Tensor, options: { gradient?: Tensor; retain_graph?: boolean } = {}): void {
  const { gradient, retain_graph } = options;
  void root.storage;
  if (!root.requires_grad) throw new Error("This tensor does not require a gradient, and nothing that it stems from does.");
  check(gradient ? equal(gradient.shape, root.shape) : root.numel() === 1, () =>
    `backward needs a { gradient } of the shape [${root.shape}].`);
  no_grad(() =>
    scope(() => {
      const waiting = new Map<Node | Tensor, Tensor>();
      waiting.set(root.node ?? root, (gradient ?? ones(root.shape)).to(root.dtype));
      for (const node of root.node ? nodesBehind(root.node) : []) {
        const upstream = waiting.get(node)!;
        for (const edge of node.edges) {
          const earlier = waiting.get(edge.target);
          const total = scope(() => {
            const own = summedTo(edge.gradient(upstream), edge.shape).to(edge.dtype);
            return earlier ? earlier.add(own) : own;
          });
          waiting.set(edge.target, total);
          earlier?.dispose();
          if (!retain_graph) for (const storage of edge.forget()) storage.release();
        }
        upstream.dispose();
      }
      // Last, so that an error leaves every gradient as it was.
      for (const [target, grad] of waiting) if (!(target instanceof Node)) accumulate(target, grad);
    }),
  );
}
