// Reads dropped files, and sends files to the route in nodes/upload.py. A file is a [relativePath, File] pair.
import { api } from "../../scripts/api.js";

const CONNECTION_ERROR = "The upload was cut off, or is over 16 GB. Copy the files into ComfyUI's input folder.";

export const pairWithNames = (fileList) => [...fileList].map((file) => [file.name, file]);

async function collectEntryFiles(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...callbacks) => entry.file(...callbacks))]];
  const reader = entry.createReader(), files = [];
  for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length; )
    for (const child of batch) files.push(...(await collectEntryFiles(child)));
  return files;
}

// Includes the files of dropped directories, recursively.
export async function collectDroppedFiles({ items, files }) {
  const entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  return entries.length ? (await Promise.all(entries.map(collectEntryFiles))).flat() : pairWithNames(files);
}

// Resolves to the upload's name in the input directory. Unlike fetch, XMLHttpRequest reports upload progress.
export function postFiles(files, signal, onProgress) {
  signal.throwIfAborted();
  const form = new FormData(), request = new XMLHttpRequest();
  for (const [path, file] of files) form.append("file", file, encodeURIComponent(path));
  signal.addEventListener("abort", () => request.abort());
  request.upload.onprogress = ({ loaded, total }) => onProgress(Math.floor((100 * loaded) / total));
  request.open("POST", api.apiURL("/splatent/upload"));
  request.responseType = "json";
  request.send(form);
  return new Promise((resolve, reject) => {
    request.onloadend = () => {
      const { name, error = CONNECTION_ERROR } = request.response ?? {};
      name ? resolve(name) : reject(new Error(error));
    };
  });
}
