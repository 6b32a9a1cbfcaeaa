// Starts ComfyUI's splat viewers at a captured camera. Their default, (10, 10, 10), is often outside the scene.
// It edits the job's events, as a newer frontend does not call `onExecuted` for a job in a background tab.
import { app } from "../../scripts/app.js";
import { api } from "../../scripts/api.js";

const SPLAT_FILE_PATTERN = /\.(ply|spz|splat|ksplat)$/i;
let job = {};

// Returns a splat viewer's camera if it is the default one. ComfyUI 0.30 sends the file and the camera in `result`.
function findDefaultCamera(output) {
  const [fileName, camera] = output?.result ?? [output?.["3d"]?.[0]?.filename, output?.camera_info?.[0]];
  const isDefault = [..."xyz"].every((axis) => Math.abs(camera?.position?.[axis] - 10) < 1e-3);
  return SPLAT_FILE_PATTERN.test(fileName) && isDefault ? camera : undefined;
}

// A viewer takes the job's latest `first_shot`. A cached node sends it last, so a viewer's event may be repeated.
function replaceDefaultCamera({ detail }) {
  if (job.promptId != detail.prompt_id) job = { promptId: detail.prompt_id, pendingEvents: [] };
  const camera = findDefaultCamera(detail.output);
  if (camera && job.initialCamera) Object.assign(camera, job.initialCamera);
  else if (camera) job.pendingEvents.push(detail);
  if (!detail.output?.first_shot) return;
  job.initialCamera = detail.output.first_shot[0];
  for (const pending of job.pendingEvents.splice(0)) api.dispatchCustomEvent("executed", pending);
}

app.registerExtension({
  name: "Splatent.Viewer",
  setup: () => api.addEventListener("executed", replaceDefaultCamera, { capture: true }), // Before ComfyUI's listener.
});
