"""The V3 node classes and their registration. This is the only package that imports ComfyUI."""

from threading import Thread

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from .cameras import CameraDome, CameraPath, PickCameras, PlotCameras
from .clips import RenderVideo, SourceCameras
from .direct import CameraMove
from .directories import remove_abandoned_files
from .edit import AddViews, EncodeScene, RepaintScene
from .evaluate import Evaluate
from .fit import EncodeLatents, FitGaussians
from .grid import GridRefine, LoadRefiner
from .handoff import SaveCameras
from .load import EstimateCameras, LoadViews, ViewsFromDepth
from .masks import EraseObject, MaskViews
from .native3d import CamerasFromViewer, CamerasToViewer
from .noise import SceneNoise
from .photos import LoadPhotos, NearestPhoto
from .render import Decode, ReferenceRefine, SplatCamera
from .splats import BakeSplat, SceneFromSplat, SceneToSplat
from .storage import LoadScene, SaveScene
from .subject import CropScene, SetSubject
from .upload import UPLOAD_ROUTE, handle_upload
from .video_models import SceneTracks, WanCamera


class SplatentExtension(ComfyExtension):
    async def on_load(self) -> None:
        for node in await self.get_node_list():
            node.HAS_INTERMEDIATE_OUTPUT = True  # ComfyUI then resends a cached node's `ui`, which holds its text.
        PromptServer.instance.routes.post(UPLOAD_ROUTE)(handle_upload)
        Thread(target=remove_abandoned_files, daemon=True).start()  # Scanning the output directory is slow.

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            LoadViews,
            EncodeLatents,
            FitGaussians,
            CameraPath,
            CameraDome,
            SplatCamera,
            ReferenceRefine,
            LoadRefiner,
            GridRefine,
            Decode,
            Evaluate,
            EstimateCameras,
            ViewsFromDepth,
            PickCameras,
            PlotCameras,
            RepaintScene,
            AddViews,
            SceneNoise,
            SceneToSplat,
            CamerasFromViewer,
            CamerasToViewer,
            SaveScene,
            LoadScene,
            CameraMove,
            SourceCameras,
            SetSubject,
            SceneFromSplat,
            WanCamera,
            SceneTracks,
            SaveCameras,
            EncodeScene,
            MaskViews,
            EraseObject,
            BakeSplat,
            CropScene,
            LoadPhotos,
            NearestPhoto,
            RenderVideo,
        ]
