import { operator } from "./operator.js";
import { check, countOf, range } from "./shapes.js";
import type { Tensor } from "./tensor.js";

/** A tensor with a label for each axis. The axes of an ellipsis are labelled with numbers, from its end. */
interface Term {
  x: Tensor;
  labels: string[];
}

const ellipsis = (count: number): string[] => range(count).map((i) => `${count - i}`);
const tokens = (subscripts: string): string[] => subscripts.match(/\.\.\.|./g) ?? [];
const sizeOf = ({ x, labels }: Term, label: string): number => x.shape[labels.indexOf(label)];
const ordered = ({ x, labels }: Term, order: string[]): Tensor => x.permute(order.map((label) => labels.indexOf(label)));

function labelled(x: Tensor, subscripts: string): Term {
  const listed = tokens(subscripts), spare = x.ndim - listed.filter((token) => token !== "...").length;
  check(listed.includes("...") ? spare >= 0 : spare === 0, () => `The subscripts "${subscripts}" do not suit the shape [${x.shape}].`);
  return withoutRepeats({ x, labels: listed.flatMap((token) => (token === "..." ? ellipsis(spare) : token)) });
}

/** A label that occurs twice names a diagonal. */
function withoutRepeats({ x, labels }: Term): Term {
  const label = labels.find((one, axis) => labels.indexOf(one) !== axis);
  if (label === undefined) return { x, labels };
  const first = labels.indexOf(label), last = labels.lastIndexOf(label);
  check(x.shape[first] === x.shape[last], () => `The subscript ${label} has two sizes in the shape [${x.shape}].`);
  return withoutRepeats({ x: x.diagonal(0, first, last), labels: [...labels.toSpliced(last, 1).toSpliced(first, 1), label] });
}

function summedBut(term: Term, needed: string[]): Term {
  const axes = range(term.labels.length).filter((axis) => !needed.includes(term.labels[axis]));
  if (axes.length === 0) return term;
  return { x: term.x.sum(axes), labels: term.labels.filter((label) => needed.includes(label)) };
}

/** One batched product, which sums the shared labels that are not needed later. */
function contracted(first: Term, second: Term, needed: string[]): Term {
  const left = summedBut(first, [...needed, ...second.labels]), right = summedBut(second, [...needed, ...first.labels]);
  const shared = left.labels.filter((label) => right.labels.includes(label));
  const [rows, columns] = [left, right].map(({ labels }) => labels.filter((label) => !shared.includes(label)));
  const batch = shared.filter((label) => needed.includes(label)), inner = shared.filter((label) => !needed.includes(label));
  const grouped = (term: Term, ...groups: string[][]) =>
    ordered(term, groups.flat()).reshape(groups.map((group) => countOf(group.map((label) => sizeOf(term, label)))));
  const a = grouped(left, batch, rows, inner), b = grouped(right, batch, inner, columns), labels = [...batch, ...rows, ...columns];
  const shape = labels.map((label) => sizeOf(columns.includes(label) ? right : left, label));
  return { x: (inner.length > 0 ? a.bmm(b) : a.mul(b)).reshape(shape), labels };
}

function broadcastTogether(terms: Term[]): Term[] {
  const sizes = new Map<string, number>();
  for (const term of terms) {
    for (const label of term.labels) {
      const size = sizeOf(term, label), known = sizes.get(label) ?? 1;
      check(size === known || size === 1 || known === 1, () =>
        `The shapes ${terms.map(({ x }) => `[${x.shape}]`).join(" and ")} do not suit the equation.`);
      sizes.set(label, size === 1 ? known : size);
    }
  }
  return terms.map(({ x, labels }) => ({ x: x.expand(labels.map((label) => sizes.get(label)!)), labels }));
}

/** The operands are multiplied from left to right. */
export const einsum = operator("einsum", "(equation: string, ...operands: Tensor[]) => Tensor")(({ equation, operands }) => {
  const [inputs, output, ...surplus] = equation.replace(/\s/g, "").split("->"), subscripts = inputs.split(",");
  const isValid = [...subscripts, output ?? ""].every((one) => /^[a-z]*(\.\.\.)?[a-z]*$/i.test(one)) && surplus.length === 0;
  check(isValid && subscripts.length === operands.length, () => `"${equation}" is no equation for ${operands.length} operands.`);
  const terms = broadcastTogether(operands.map((x, i) => labelled(x, subscripts[i]))), all = new Set(terms.flatMap(({ labels }) => labels));
  const once = [...inputs].filter((letter) => all.has(letter) && inputs.indexOf(letter) === inputs.lastIndexOf(letter)).sort();
  const spare = ellipsis([...all].filter(Number).length);
  const wanted = (output === undefined ? ["...", ...once] : tokens(output)).flatMap((token) => (token === "..." ? spare : token));
  check(wanted.every((label, i) => all.has(label) && wanted.indexOf(label) === i), () =>
    `Each subscript after the arrow of "${equation}" must occur there once, and also before it.`);
  const product = terms.reduce((left, right, i) => contracted(left, right, [...wanted, ...terms.slice(i + 1).flatMap(({ labels }) => labels)]));
  return ordered(summedBut(product, wanted), wanted);
});
