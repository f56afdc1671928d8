// Complex numbers, for Fourier transforms. They are no dtype of Tensor, so an operator that does not know them refuses them.
import { stack } from "./arranging.js";
import { derived, no_grad } from "./autograd.js";
import { operator } from "./operator.js";
import { hypot, where } from "./pointwise.js";
import { Wrapper } from "./scope.js";
import { broadcast, check } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { defineType } from "./signature.js";
import type { Operand, Tensor } from "./tensor.js";

declare module "./signature_types.js" {
  interface Types {
    ComplexTensor: ComplexTensor;
  }
}
defineType("ComplexTensor", (x) => x instanceof ComplexTensor);

/** A tensor of complex64. For more than these methods, work on `view_as_real(x)`. */
export class ComplexTensor extends Wrapper {
  readonly dtype = "complex64";

  get shape(): Shape {
    return this.wrapped.shape.slice(0, -1);
  }

  get ndim(): number {
    return this.wrapped.ndim - 1;
  }

  get real(): Tensor {
    return this.wrapped.select(-1, 0);
  }

  get imag(): Tensor {
    return this.wrapped.select(-1, 1);
  }

  abs(...none: []): Tensor {
    return abs(this, ...none);
  }

  angle(...none: []): Tensor {
    return angle(this, ...none);
  }

  conj(...none: []): ComplexTensor {
    return conj(this, ...none);
  }

  add(other: ComplexTensor | Operand, ...none: []): ComplexTensor {
    return add(this, other, ...none);
  }

  mul(other: ComplexTensor | Operand, ...none: []): ComplexTensor {
    return mul(this, other, ...none);
  }

  toString(): string {
    return `ComplexTensor(complex64 [${this.shape.join(", ")}])`;
  }

  [Symbol.toPrimitive](hint: string): string {
    return hint === "string" ? this.toString() : this.wrapped[Symbol.toPrimitive](hint);
  }
}

function float32(x: Tensor): Tensor {
  if (x.dtype !== "float32") throw new TypeError(`Complex numbers are made of float32, not ${x.dtype}.`);
  return x;
}

function joined(real: Tensor, imag: Tensor): ComplexTensor {
  const shape = broadcast(real.shape, imag.shape);
  return new ComplexTensor(stack([real, imag].map((part) => float32(part).expand(shape)), -1));
}

export const complex = operator("complex", "(real: Tensor, imag: Tensor) => ComplexTensor")(({ real, imag }) => joined(real, imag));
export const polar = operator("polar", "(abs: Tensor, angle: Tensor) => ComplexTensor")(({ abs, angle }) =>
  joined(float32(abs).mul(float32(angle).cos()), abs.mul(angle.sin())));

/** The same memory, with the real and the imaginary part along a new last dimension. */
export const view_as_real = operator("view_as_real", "(input: ComplexTensor) => Tensor")(({ input }) => input.wrapped.view(input.wrapped.shape));
export const view_as_complex = operator("view_as_complex", "(input: Tensor) => ComplexTensor")(({ input }) => {
  check(input.shape.at(-1) === 2, () => `view_as_complex needs a last dimension of 2, not the shape [${input.shape}].`);
  return new ComplexTensor(float32(input).view(input.shape));
});

/** A real function of complex numbers. `slope` is given their directions and lengths, and counts as 0 at the origin. */
function realFunction(input: ComplexTensor, value: () => Tensor, slope: (unit: Tensor, length: Tensor) => Tensor): Tensor {
  return derived(no_grad(value), [input.wrapped, [input.wrapped], (g, pairs: Tensor) => {
    const length = hypot(pairs.select(-1, 0), pairs.select(-1, 1)).unsqueeze(-1);
    return where(length.eq(0), 0, slope(pairs.div(length), length).mul(g.unsqueeze(-1)));
  }]);
}

const abs = operator("abs", "(input: ComplexTensor) => Tensor")(({ input }) => realFunction(input, () => hypot(input.real, input.imag), (unit) => unit));
const angle = operator("angle", "(input: ComplexTensor) => Tensor")(({ input }) =>
  realFunction(input, () => input.imag.atan2(input.real), (unit, length) => stack([unit.select(-1, 1).neg(), unit.select(-1, 0)], -1).div(length)));
const conj = operator("conj", "(input: ComplexTensor) => ComplexTensor")(({ input }) => joined(input.real, input.imag.neg()));

const WITH_OTHER = "(input: ComplexTensor, other: ComplexTensor | Operand) => ComplexTensor";
const add = operator("add", WITH_OTHER)(({ input: { real, imag }, other }) =>
  other instanceof ComplexTensor ? joined(real.add(other.real), imag.add(other.imag)) : joined(real.add(other), imag));
const mul = operator("mul", WITH_OTHER)(({ input: { real, imag }, other }) =>
  other instanceof ComplexTensor
    ? joined(real.mul(other.real).sub(imag.mul(other.imag)), real.mul(other.imag).add(imag.mul(other.real)))
    : joined(real.mul(other), imag.mul(other)));
