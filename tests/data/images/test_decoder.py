"""Decoding ahead of the step."""

import threading

import numpy as np

from headrace.data import decode_ahead
from headrace.data.images import decoder
from tests.data.images.seeing import as_url, picture, saved
from tests.data.tiny import chat


def test_images_are_decoded_once_on_threads_and_only_so_far_ahead(see, monkeypatch):
    rows = see([chat("?", "No.", image=as_url(saved(picture(seed)))) for seed in range(12)])
    images = rows.images_in(np.arange(len(rows)))
    expected = [image.pixels() for image in images]
    threads = []
    decode = decoder.decode
    monkeypatch.setattr(decoder, "decode", lambda x: threads.append(threading.current_thread()) or decode(x))
    monkeypatch.setattr(decoder, "_MOST_FEATURES", 3 * images[0].features)
    decode_ahead(images)
    for taken, (image, pixels) in enumerate(zip(images, expected, strict=True), start=1):
        decode_ahead([image])  # It is expected already, so those after it stay expected.
        np.testing.assert_equal(image.pixels(), pixels)
        assert len(threads) <= taken + 3
    assert len(threads) == 12 and threading.main_thread() not in threads
