// An image as a query. It is kept as bytes, which a history entry holds through a reload.

// This is more than any model looks at.
const PIXELS = 1024 * 1024;
const SMALL_BYTES = 1 << 20;
const SERVER_LIMIT_BYTES = 10 << 20;

export async function queryImage(file) {
  const blob = file.size > SMALL_BYTES ? await shrunk(file) : file;
  if (blob.size > SERVER_LIMIT_BYTES) {
    throw new Error(`${file.name} is over 10 MiB, and this browser cannot read it. Save it as a JPEG or a PNG.`);
  }
  return { bytes: await blob.arrayBuffer(), type: blob.type, key: Math.random() };
}

/** Return a small JPEG of an image, or the file itself if only the server may be able to read it. */
async function shrunk(file) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) return file;
  const scale = Math.min(1, Math.sqrt(PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  // The server too puts what is transparent on white.
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.95 });
}
