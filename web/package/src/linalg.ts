// Linear algebra on float32 matrices, or batches of them. A matrix that does not suit rejects the next read.
import { derived, isTracked, no_grad } from "./autograd.js";
import type { Formula } from "./autograd.js";
import { core } from "./device.js";
import { arange, eye, zeros } from "./factories.js";
import { operator } from "./operator.js";
import { where } from "./pointwise.js";
import { broadcast, check, countOf, equal } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Tensor } from "./tensor.js";

declare module "./signature_types.js" {
  // Each can be taken apart by position or by name.
  interface Types {
    QR: [Tensor, Tensor] & { Q: Tensor; R: Tensor };
    SVD: [Tensor, Tensor, Tensor] & { U: Tensor; S: Tensor; Vh: Tensor };
    Eigensystem: [Tensor, Tensor] & { eigenvalues: Tensor; eigenvectors: Tensor };
    SignedLog: [Tensor, Tensor] & { sign: Tensor; logabsdet: Tensor };
  }
}

const EPSILON = 2 ** -23;

const batchOf = (x: Tensor): Shape => x.shape.slice(0, -2);
const named = <Parts extends Record<string, Tensor>>(parts: Parts) => Object.assign(Object.values(parts), parts) as never;
const diagonalOf = (x: Tensor): Tensor => x.diagonal(0, -2, -1);
const identityLike = (x: Tensor): Tensor => eye(x.size(-1)).expand(x.shape);
const refused = (what: string): Formula => () => {
  throw new Error(`There is no gradient for ${what} in JavaScript. Call detach() on it.`);
};

function matrices(x: Tensor): Tensor {
  if (x.dtype !== "float32") throw new TypeError(`Linear algebra takes float32, not ${x.dtype}.`);
  check(x.ndim >= 2, () => `Linear algebra needs matrices, not the shape [${x.shape}].`);
  return x;
}

function square(x: Tensor): Tensor {
  check(matrices(x).size(-1) === x.size(-2), () => `The matrices must be square, not of the shape [${x.shape}].`);
  return x;
}

/** The kernels are fastest on contiguous columns. */
function emptyMatrices(batch: Shape, rows: number, columns: number): Tensor {
  const transposed = Tensor.empty([...batch, columns, rows], "float32");
  return transposed.laidOut([...batch, rows, columns], [...transposed.strides.slice(0, -2), 1, rows]);
}

/** For a kernel to overwrite. */
function workingCopy(x: Tensor): Tensor {
  const out = emptyMatrices(batchOf(x), x.size(-2), x.size(-1));
  core().call("copy", out, x);
  return out;
}

/** Calls a kernel, which takes one axis for the batch. The tensors must be of this file's making. */
function run(kernel: string, batch: Shape, ...operands: (Tensor | boolean | null)[]): void {
  const stacked = (x: Tensor, inner = x.shape.slice(batch.length)) =>
    x.laidOut([countOf(batch), ...inner], [countOf(inner), ...x.strides.slice(batch.length)]);
  if (operands.every((x) => !(x instanceof Tensor) || x.numel() > 0)) core().call(kernel, ...operands.map((x) => (x instanceof Tensor ? stacked(x) : x)));
}

/** LAPACK's `info` is 0 for each matrix that suited. */
const freshInfo = (batch: Shape): Tensor => zeros(batch, { dtype: "int32" });
const demand = (assertion: string, info: Tensor): void => core().call(assertion, info.eq(0).all());

function factored(A: Tensor): { factors: Tensor; pivots: Tensor; info: Tensor } {
  const factors = workingCopy(A), pivots = Tensor.empty(A.shape.slice(0, -1), "int32"), info = freshInfo(batchOf(A));
  run("lu_factor", batchOf(A), factors, pivots, info);
  return { factors, pivots, info };
}

type Solver = (A: Tensor, B: Tensor) => Tensor;

/** `A` and `B` have the same batch, here and in `solvedByTriangle`. */
function solved(A: Tensor, B: Tensor): Tensor {
  const { factors, pivots, info } = factored(A), X = workingCopy(B);
  demand("assert_invertible", info);
  run("lu_solve", batchOf(A), X, factors, pivots, false);
  return derived(X, [A, [A, X], (g, a: Tensor, x: Tensor) => solved(a.mT, g).matmul(x.mT).neg()], [B, [A], (g, a: Tensor) => solved(a.mT, g)]);
}

function solvedByTriangle(A: Tensor, B: Tensor, isUpper: boolean, isUnit = false): Tensor {
  const X = workingCopy(B), ofSides = (g: Tensor, a: Tensor) => solvedByTriangle(a.mT, g, !isUpper, isUnit);
  run("solve_triangular", batchOf(A), X, workingCopy(A), isUpper, isUnit);
  return derived(X, [B, [A], ofSides], [A, [A, X], (g, a: Tensor, x: Tensor) => {
    const full = ofSides(g, a).matmul(x.mT).neg();
    return isUpper ? full.triu(Number(isUnit)) : full.tril(-Number(isUnit));
  }]);
}

/** X of A X = B, or if not `left` of X A = B, for which `solver` is given the transposes. */
function broadcastSolution(A: Tensor, B: Tensor, left: boolean, solver: Solver): Tensor {
  check(square(A).size(-1) === matrices(B).size(left ? -2 : -1), () => `The shapes [${A.shape}] and [${B.shape}] make no system of equations.`);
  const batch = broadcast(batchOf(A), batchOf(B)), [a, b] = [A, B].map((x) => x.expand([...batch, -1, -1]));
  return left ? solver(a, b) : solver(a.mT, b.mT).mT;
}

export const solve = operator("solve", "(A: Tensor, B: Tensor, *, left: boolean = true) => Tensor")(({ A, B, left }) => {
  if (B.ndim !== 1 && !equal(B.shape, A.shape.slice(0, -1))) return broadcastSolution(A, B, left, solved);
  check(left, () => "With left: false, B must be matrices.");
  return broadcastSolution(A, B.unsqueeze(-1), true, solved).squeeze(-1);
});

export const solve_triangular = operator("solve_triangular", `(input: Tensor, B: Tensor, *, upper: boolean, left: boolean = true,
    unitriangular: boolean = false) => Tensor`)(({ input: A, B, upper, left, unitriangular }) =>
  broadcastSolution(A, B, left, (a, b) => solvedByTriangle(a, b, upper === left, unitriangular)));

const inverse = (A: Tensor): Tensor => solved(A, identityLike(A));
export const inv = operator("inv", "(A: Tensor) => Tensor")(({ A }) => inverse(square(A)));

/** The determinant is the product of both. */
function signAndDiagonal(A: Tensor): [Tensor, Tensor] {
  const { factors, pivots } = factored(square(A)), exchanges = pivots.ne(arange(1, A.size(-1) + 1)).sum(-1);
  return [where(exchanges.remainder(2).eq(0), 1, -1).float(), diagonalOf(factors)];
}

export const det = operator("det", "(A: Tensor) => Tensor")(({ A }) => {
  const [sign, diagonal] = signAndDiagonal(A), value = diagonal.prod(-1).mul(sign);
  return derived(value, [A, [A, value], (g, a: Tensor, d: Tensor) => inverse(a).mT.mul(g.mul(d).unsqueeze(-1).unsqueeze(-1))]);
});

export const slogdet = operator("slogdet", "(A: Tensor) => SignedLog")(({ A }) => {
  const [sign, diagonal] = signAndDiagonal(A), logs = diagonal.abs().log().sum(-1);
  const logabsdet = derived(logs, [A, [A], (g, a: Tensor) => inverse(a).mT.mul(g.unsqueeze(-1).unsqueeze(-1))]);
  return named({ sign: diagonal.sign().prod(-1).mul(sign), logabsdet });
});

export const cholesky = operator("cholesky", "(input: Tensor, *, upper: boolean = false) => Tensor")(({ input: A, upper }) => {
  const factor = workingCopy(upper ? square(A).mT : square(A)), info = freshInfo(batchOf(A));
  run("cholesky", batchOf(A), factor, info);
  demand("assert_definite", info);
  const L = factor.tril();
  derived(L, [A, [L], (g, l: Tensor) => {
    const half = l.mT.matmul(g).tril(), symmetric = half.add(half.tril(-1).mT).mul(0.5);
    return solvedByTriangle(l.mT, solvedByTriangle(l.mT, symmetric, true).mT, true);
  }]);
  return upper ? L.mT : L;
});

export const qr = operator("qr", "(A: Tensor, mode: 'reduced' | 'complete' | 'r' = 'reduced') => QR")(({ A, mode }) => {
  const batch = batchOf(matrices(A)), rows = A.size(-2), side = Math.min(rows, A.size(-1)), kept = mode === "complete" ? rows : side;
  const factors = workingCopy(A), scales = Tensor.empty([...batch, side], "float32");
  run("qr_factor", batch, factors, scales);
  let Q = zeros([0]);
  if (mode !== "r") {
    Q = workingCopy(eye(rows, kept).expand([...batch, -1, -1]));
    if (side > 0) core().call("copy", Q.narrow(-1, 0, side), factors.narrow(-1, 0, side));
    run("expand_reflectors", batch, Q, scales);
  }
  const R = factors.narrow(-2, 0, kept).triu();
  return named({ Q: derived(Q, [A, [], refused("Q of qr")]), R: derived(R, [A, [], refused("R of qr")]) });
});

/** Without vectors, it records nothing for backward. */
function eigensystem(A: Tensor, UPLO: "L" | "U", wantsVectors: boolean): [Tensor, Tensor] {
  const V = workingCopy(UPLO === "U" ? square(A).mT : square(A)), values = Tensor.empty(A.shape.slice(0, -1), "float32"), info = freshInfo(batchOf(A));
  run("eigh", batchOf(A), values, wantsVectors ? V : null, info, V);
  demand("assert_converged", info);
  if (!wantsVectors) return [values, V];
  derived(values, [A, [V], (g, v: Tensor) => v.mul(g.unsqueeze(-2)).matmul(v.mT)]);
  derived(V, [A, [values, V], (g, l: Tensor, v: Tensor) => {
    const turns = v.mT.matmul(g), gaps = l.unsqueeze(-2).sub(l.unsqueeze(-1));
    return v.matmul(where(identityLike(v).bool(), 0, turns.sub(turns.mT).mul(0.5).div(gaps))).matmul(v.mT);
  }]);
  return [values, V];
}

/** The signs of the eigenvectors may differ from PyTorch's, as they do between its own devices. */
export const eigh = operator("eigh", "(input: Tensor, UPLO: 'L' | 'U' = 'L') => Eigensystem")(({ input: A, UPLO }) => {
  const [eigenvalues, eigenvectors] = eigensystem(A, UPLO, true);
  return named({ eigenvalues, eigenvectors });
});
export const eigvalsh = operator("eigvalsh", "(input: Tensor, UPLO: 'L' | 'U' = 'L') => Tensor")(({ input: A, UPLO }) => eigensystem(A, UPLO, isTracked(A))[0]);

/** With no `vectors`, it finds only the values, and records nothing for backward. */
function singular(A: Tensor, vectors?: "reduced" | "full"): [Tensor, Tensor, Tensor] {
  const batch = batchOf(matrices(A)), [rows, columns] = A.shape.slice(-2), side = Math.min(rows, columns), info = freshInfo(batch);
  const room = (height: number, width: number) =>
    !vectors ? zeros([0]) : side > 0 ? emptyMatrices(batch, height, width) : workingCopy(eye(height, width).expand([...batch, -1, -1]));
  const U = room(rows, vectors === "full" ? rows : side), Vh = room(vectors === "full" ? columns : side, columns), S = Tensor.empty([...batch, side], "float32");
  run("svd", batch, vectors ? U : null, S, vectors ? Vh : null, info, workingCopy(A));
  demand("assert_converged", info);
  if (!vectors) return [U, S, Vh];
  derived(S, [A, [U, Vh], (g, u: Tensor, vh: Tensor) => u.narrow(-1, 0, side).mul(g.unsqueeze(-2)).matmul(vh.narrow(-2, 0, side))]);
  return [derived(U, [A, [], refused("U of svd")]), S, derived(Vh, [A, [], refused("Vh of svd")])];
}

/** The signs of the singular vectors may differ from PyTorch's, as they do between its own devices. */
export const svd = operator("svd", "(A: Tensor, full_matrices: boolean = true) => SVD")(({ A, full_matrices }) => {
  const [U, S, Vh] = singular(A, full_matrices ? "full" : "reduced");
  return named({ U, S, Vh });
});
export const svdvals = operator("svdvals", "(A: Tensor) => Tensor")(({ A }) => singular(A, isTracked(A) ? "reduced" : undefined)[1]);

export const pinv = operator("pinv", "(input: Tensor, *, atol: number = null, rtol: number = null) => Tensor")(({ input: A, atol, rtol }) => {
  const P = no_grad(() => {
    const [U, S, Vh] = singular(A, "reduced"), share = rtol ?? (atol ? 0 : EPSILON * Math.max(A.size(-1), A.size(-2)));
    const isKept = S.gt(S.slice(-1, 0, 1).mul(share).clamp(atol ?? 0));
    return Vh.mT.mul(where(isKept, S.reciprocal(), 0).unsqueeze(-2)).matmul(U.mT);
  });
  return derived(P, [A, [A, P], (g, a: Tensor, p: Tensor) => {
    const left = g.mT.matmul(p).matmul(p.mT), right = p.mT.matmul(p).matmul(g.mT);
    return left.sub(a.matmul(p.matmul(left))).add(right.sub(right.matmul(p).matmul(a))).sub(p.mT.matmul(g).matmul(p.mT));
  }]);
});
