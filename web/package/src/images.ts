// Tensors to and from a canvas's pixels. Images are [channels, height, width], as torchvision has them.
import { no_grad } from "./autograd.js";
import { isFloating } from "./dtypes.js";
import { fromBytes, full } from "./factories.js";
import { declared, operator } from "./operator.js";
import { local } from "./scope.js";
import { check } from "./shapes.js";
import { defineType } from "./signature.js";
import { bytesOf } from "./transfers.js";

declare module "./signature_types.js" {
  interface Types {
    ImageData: ImageData;
    /** An `ImageData`, or in Node anything with its three fields. */
    Pixels: { data: ArrayBufferView; width: number; height: number };
  }
}
defineType("Pixels", (x) => x instanceof Object && "data" in x && "width" in x && "height" in x);

const CHANNELS = 4, OPAQUE = 255;

/** A tensor of uint8, with red, green and blue, and for "RGBA" also alpha. */
export const from_image_data = operator("from_image_data", "(image: Pixels, mode: 'RGB' | 'RGBA' = 'RGB') => Tensor")(({ image, mode }) => {
  const { data, width, height } = image;
  check((data instanceof Uint8ClampedArray || data instanceof Uint8Array) && data.length === CHANNELS * width * height, () =>
    `An image of ${width} x ${height} needs ${CHANNELS * width * height} bytes of RGBA in a Uint8ClampedArray.`);
  const pixels = fromBytes(new Uint8Array(data.buffer, data.byteOffset, data.length), [height, width, CHANNELS], "uint8");
  return pixels.permute(2, 0, 1).narrow(0, 0, mode.length).contiguous();
});

/** From grey, RGB or RGBA, as uint8 or as floats from 0 to 1. Where there is no `ImageData`, as in Node, it gives the three fields. */
export const to_image_data = declared("to_image_data", "(image: Tensor) => Promise<ImageData>")(async ({ image }) => {
  const [channels, height, width] = image.ndim === 2 ? [1, ...image.shape] : image.shape;
  check([2, 3].includes(image.ndim) && [1, 3, 4].includes(channels) && image.numel() > 0, () =>
    `An image is [height, width], or [channels, height, width] with 1, 3 or 4 channels, not [${image.shape}].`);
  if (image.dtype !== "uint8" && !isFloating(image.dtype)) throw new TypeError(`An image is uint8, or floats from 0 to 1, not ${image.dtype}.`);
  const [bytes] = no_grad(() => local(() => {
    const levels = image.dtype === "uint8" ? image : image.float().mul(OPAQUE).add(0.5).clamp(0, OPAQUE).nan_to_num().to("uint8");
    const pixels = full([height, width, CHANNELS], OPAQUE, { dtype: "uint8" });
    pixels.permute(2, 0, 1).narrow(0, 0, Math.max(channels, 3)).copy_(levels);
    return [bytesOf(pixels)];
  }));
  const data = new Uint8ClampedArray(await bytes);
  return globalThis.ImageData ? new ImageData(data, width, height) : ({ data, width, height } as ImageData);
});
