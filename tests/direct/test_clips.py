"""A video's timing and audio, from loading to the stabilised file."""

from dataclasses import replace

import av
import pytest
import torch
from support.audio import measure_tone_start, write_video_with_tone
from support.helpers import write_video

from splatent_core.cameras import Cameras
from splatent_core.demo import create_demo_cameras
from splatent_core.direct.clip import render_video
from splatent_core.direct.framing import Framing
from splatent_core.direct.stabilise import stabilise_source_cameras
from splatent_core.direct.timeline import Timing, extract_audio
from splatent_core.errors import SplatentError
from splatent_core.media.audio import MAX_AUDIO_SECONDS, read_audio, trim_audio
from splatent_core.media.video import Clip
from splatent_core.ops.rotations import convert_rotvecs_to_matrices
from splatent_core.refine.renderer import Renderer
from splatent_core.views import Audio, Timeline

BLANK_FRAMES = torch.zeros(20, 16, 16, 3, dtype=torch.uint8)


def create_video_scene(scene, frame_count, frame_rate=30, audio=None):
    """Its camera orbits at a constant rate. Only the first 60 frames are registered."""
    seconds = torch.arange(60, dtype=torch.float64) / frame_rate
    timeline = Timeline(create_demo_cameras(300, 160)[range(60)], seconds, frame_count, audio)
    return replace(scene, views=replace(scene.views, timeline=timeline))


def find_tone_start(audio):
    return int((audio.waveform[0].abs() > 0.1).byte().argmax()) / audio.sample_rate


@pytest.mark.parametrize(
    ("name", "options", "channel_count"),
    [
        ("a.mp4", {}, 1),
        ("a.mov", {"audio_delay": 0.4, "layout": "5.1"}, 2),
        ("a.mkv", {"codec": "pcm_s16le", "layout": "stereo"}, 2),
    ],
)
@pytest.mark.parametrize("start", [0, 0.5])
def test_audio_is_aligned_with_the_clip(tmp_path, name, options, channel_count, start):
    write_video_with_tone(tmp_path / name, BLANK_FRAMES, 10, 1.2, **options)
    audio = read_audio(Clip(tmp_path / name, name, start), 3)
    assert audio.waveform.shape == (channel_count, 3 * audio.sample_rate)
    assert find_tone_start(audio) == pytest.approx(1.2 - start, abs=0.002)


def test_a_silent_or_long_video_has_no_audio(tmp_path):
    write_video(tmp_path / "silent.mp4", BLANK_FRAMES.numpy())
    write_video_with_tone(tmp_path / "a.mp4", BLANK_FRAMES, 10, 1)
    assert read_audio(Clip(tmp_path / "silent.mp4", ""), 2) is None
    assert read_audio(Clip(tmp_path / "a.mp4", ""), MAX_AUDIO_SECONDS + 1) is None


@pytest.mark.parametrize(("first_timestamp", "start_time"), [(0, 0), (0.25, 0), (0.25, 0.5), (-0.25, 0)])
def test_extracted_audio_starts_at_the_first_output_frame(first_timestamp, start_time):
    registered = list(range(5, 30))
    seconds = first_timestamp + torch.tensor(registered).double() / 10
    waveform = (torch.arange(4000) >= 1500).float()[None]
    timeline = Timeline(create_demo_cameras()[registered], seconds, 30, Audio(waveform, 1000))
    audio = extract_audio(timeline, start_time, 3)
    assert audio.waveform.shape == (1, 3000) and find_tone_start(audio) == 1.5 - first_timestamp - start_time


def test_cut_audio_is_never_empty_or_padded_to_a_huge_duration():
    audio = Audio(torch.ones(2, 100), 100)
    assert [trim_audio(audio, start, 1e9).waveform.shape for start in (0, 5)] == [(2, 100), (2, 1)]


def test_wan_cameras_are_resampled_to_16_fps_at_the_same_speed(scene):
    scene = create_video_scene(scene, 60)
    source, _ = stabilise_source_cameras(scene, 0, False)
    cameras, fps = stabilise_source_cameras(scene, 0, False, Framing(video_model="Wan 480p"))
    assert (len(cameras), fps) == (29, 16) and torch.allclose(cameras.centres[::8], source.centres[::15])
    cameras, fps = stabilise_source_cameras(scene, 0, False, timing=Timing(60, start_time=1, max_frames=21))
    assert (len(cameras), fps) == (21, 60) and torch.allclose(cameras.centres[::2], source.centres[30:41])


def test_the_lens_zooms_less_when_nearby_photos_cover_the_borders(scene):
    scene = create_video_scene(scene, 60)
    cameras = scene.views.timeline.cameras
    shake = convert_rotvecs_to_matrices(0.03 * torch.randn(60, 3, generator=torch.Generator().manual_seed(0)).double())
    shaky = Cameras.from_poses(shake @ cameras.rotations, cameras.centres, cameras.K[0], cameras.size)
    timeline = replace(scene.views.timeline, cameras=shaky)

    def compute_zoom(view_cameras):
        views = replace(scene.views, cameras=view_cameras, timeline=timeline)
        return stabilise_source_cameras(replace(scene, views=views))[0].K[0, 0, 0] / cameras.K[0, 0, 0]

    assert compute_zoom(shaky[range(0, 60, 2)]) < 1.05 and compute_zoom(shaky[[0] * 30]) > 1.15


def test_timing_outside_the_video_or_the_frame_limit_is_rejected(scene):
    with pytest.raises(SplatentError, match="`start_time` is 2 s, but the video ends at 2.0 s"):
        stabilise_source_cameras(create_video_scene(scene, 60), timing=Timing(start_time=2))
    with pytest.raises(SplatentError, match="This 400 s video gives 12,000 frames.*Trim it"):
        stabilise_source_cameras(create_video_scene(scene, 12_000))
    assert len(stabilise_source_cameras(create_video_scene(scene, 12_000), timing=Timing(max_frames=9))[0]) == 9


def test_a_one_fps_video_with_audio_keeps_its_rate(scene):
    audio = Audio(torch.zeros(1, 60), 1)
    assert [stabilise_source_cameras(create_video_scene(scene, 60, 1, value))[1] for value in (None, audio)] == [24, 1]


@pytest.mark.parametrize(("channel_count", "sample_rate"), [(1, 48_000), (2, 12_345), (6, 44_100)])
def test_rendered_video_has_every_frame_and_audio_of_the_same_length(splatter, tmp_path, channel_count, sample_rate):
    times, fps = torch.arange(sample_rate) / sample_rate, 30_000 / 1001
    waveform = ((6000 * times).sin() * (times > 0.1)).expand(channel_count, -1)
    cameras = splatter.scene.views.cameras[range(6)].resize_to([(49, 33)] * 6)
    render_video(Renderer(splatter), cameras, tmp_path / "a.mp4", fps, Audio(waveform, sample_rate))
    with av.open(tmp_path / "a.mp4") as container:
        video, audio = container.streams
        assert (video.frames, float(video.average_rate)) == (6, fps)
        assert (video.codec_context.width, video.codec_context.height) == (48, 32)
        assert audio.codec_context.channels == channel_count
        assert audio.duration * audio.time_base == pytest.approx(6 / fps, abs=0.002)
    assert measure_tone_start(tmp_path / "a.mp4") == pytest.approx(0.1, abs=0.002)
