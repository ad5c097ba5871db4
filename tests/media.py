"""Small sounds, volumes and videos, written by the libraries that users write them with."""

import av
import nibabel
import numpy as np
import pytest
import soundfile

AFFINE = np.array([[0, 2, 0, -10], [-1.5, 0, 0, 7], [0, 0, 3, 4], [0, 0, 0, 1]])


def tone(seconds, rate=16_000, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def save_sound(path, wave, rate=16_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate, "FLOAT" if path.suffix == ".wav" else None)
    return path


def save_volume(path, voxels):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), path)
    return path


def save_video(path, count, height=24, width=32, seed=0, rotation=0):
    """Returns the frames, which the file holds without loss, ten a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), dtype=np.uint8)
    with av.open(path, "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as file:
        stream = file.add_stream("libx264rgb", 10, {"crf": "0"}, width=width, height=height, pix_fmt="rgb24")
        if rotation and not hasattr(stream, "set_display_rotation"):
            pytest.skip("this PyAV cannot write a rotated video")
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
            file.mux(stream.encode(frame))
    return frames
