"""Images in packed sequences and in the cache."""

import os
from pathlib import Path

import numpy as np
import pytest

from headrace.base.images import PlacedImage
from headrace.base.sharing import Sharing
from headrace.data import IGNORE, Example
from headrace.data.images import reader as reading
from headrace.data.packing.best_fit import as_documents
from headrace.data.packing.forests import pack_forests
from headrace.data.tokenize import workers
from headrace.errors import StepDataError, UserError
from tests.data.images.seeing import as_url, picture, qwen_like, saved, shown
from tests.data.tiny import chat

MODEL = qwen_like()
TOKEN = MODEL[1].vision.image_token
A, B = (saved(picture(seed, (32, 32)), "BMP") for seed in (0, 1))


def everything(rows):
    return rows.take(np.arange(len(rows)))


def test_a_row_s_end_cuts_no_image(see):
    record = chat("?", "No.", "<image>", "Yes.", image=as_url(A))
    (whole,) = see([record], MODEL).documents_in(0)
    first, *_, last = whole.images[0].places.tolist()
    for seq_len, length, images in [
        (first, first, 0),
        (first + 1, first, 0),
        (last, first, 0),
        (last + 1, last + 1, 1),
    ]:
        (document,) = see([record], MODEL, seq_len=seq_len).documents_in(0)
        assert (len(document), len(document.images)) == (length, images)
        assert np.count_nonzero(document.input_ids == TOKEN) == 16 * images


@pytest.mark.parametrize(
    "sharing", [Sharing(), Sharing(4, 1), Sharing(whole_images=True), Sharing(4, 1, whole_images=True)]
)
def test_each_example_of_a_forest_has_its_own_images_at_its_places(sharing):
    rng = np.random.default_rng(0)
    pictures = [saved(picture(seed, size)) for seed, size in enumerate([(24, 24), (24, 24), (16, 24)])]
    examples = []
    for _ in range(60):
        count = rng.integers(0, 4)
        ids = np.array([*[7] * 9, *[TOKEN] * count, *rng.integers(1, 3, 3)], np.int32)
        labels = np.where(np.arange(len(ids)) >= len(ids) - rng.integers(1, 4), ids, IGNORE).astype(np.int32)
        examples.append(MODEL[1].example(ids, labels, [pictures[x] for x in rng.integers(0, 3, count)]))
    rows = pack_forests(as_documents(examples, 96), 96, 0, sharing, rng.integers(0, 20, 60))
    batch = everything(rows)
    seen = np.full(batch.tokens.shape, "", object)  # the image at each place
    for sequence, images in enumerate(batch.images):
        for image, places in images:
            assert set(seen[sequence, places]) <= {"", image.digest}
            assert not sharing.whole_images or (np.diff(places) == 1).all()
            seen[sequence, places] = image.digest
    shared_features = 0
    for index, sequence, places in rows.placed(np.arange(len(rows))):
        example = examples[rows.origins[index]]
        expected = np.full(len(example), "", object)
        for image, own in example.images:
            expected[own] = image.digest
            shared_features += np.count_nonzero(own < rows.shared[index])
        assert batch.tokens[sequence, places].tolist() == example.input_ids.tolist()
        assert seen[sequence, places].tolist() == expected.tolist()
    assert shared_features


def test_examples_that_differ_only_in_pixels_share_what_comes_before_the_image():
    ids = np.array([*[7] * 9, TOKEN, 8, 9], np.int32)
    labels = np.where(ids == 9, 9, IGNORE).astype(np.int32)
    first, second = (MODEL[1].example(ids, labels, [content]) for content in (A, B))
    unseen = Example(first.input_ids, first.labels)
    again = Example(first.input_ids, first.labels, tuple(PlacedImage(*x) for x in first.images))
    for other, lookahead, shared in [(second, 0, 9), (second, 1, 8), (unseen, 0, 9), (again, 0, 25)]:
        rows = pack_forests(as_documents([first, other], 64), 64, 0, Sharing(lookahead=lookahead), np.zeros(2, int))
        assert rows.shared.tolist() == [0, shared]


def test_a_batch_of_several_sources_keeps_each_image_with_its_sequence(see):
    see([chat("?", "No.", image=as_url(A))] * 3, MODEL)
    Path("text.jsonl").write_text('{"text": "Plain."}\n')
    rows = see(("text.jsonl", "set/data.jsonl"), MODEL, seq_len=48, data_shares=(1, 3))
    indices = np.array([2, 0, -1, 1])
    batch = rows.take(indices)
    assert [len(images) for images in batch.images] == [1, 0, 0, 1] and len(rows.images_in(indices)) == 2
    assert (batch.tokens[3, batch.images[3][0].places] == TOKEN).all() and rows.largest_image == 16


def test_the_cache_and_the_digest_follow_an_image_s_content(see, monkeypatch):
    file = Path("set/a.bmp")
    records = [chat("?", "No.", image="a.bmp"), chat("Hi", "Ho")]
    with pytest.raises(UserError, match="No such file"):
        see(records, MODEL)
    assert not see(records, MODEL, skip_invalid=True).largest_image
    file.write_bytes(A)
    before = see(records, MODEL, skip_invalid=True)
    assert before.largest_image == 16
    with monkeypatch.context() as patch:
        patch.setattr(reading, "decode", None)
        assert see(records, qwen_like(), skip_invalid=True).digest == before.digest
    assert see(records, qwen_like(most=4), skip_invalid=True).largest_image == 4

    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_bytes(B)
    os.utime(file, ns=times)
    after = see(records, MODEL, skip_invalid=True)
    assert after.digest != before.digest and "user:[b:16]? assistant:No." in shown(after, MODEL[0], b=B)
    with pytest.raises(StepDataError, match=r"The image set/a\.bmp has changed since the run read it"):
        before.images_in(np.arange(len(before)))[0].pixels()
    file.write_bytes(A)
    assert see(records, MODEL, skip_invalid=True).digest == before.digest


def test_text_has_the_same_sequences_whether_or_not_the_model_takes_images(see):
    records = [chat("An <image>, or <|image_pad|>?", "No.", image_id=3), chat("Hi", "Ho", images=[], image="none")]
    records += [{"text": "Plain <image>.", "image": None}, {"input_ids": [5, TOKEN, 6]}]
    seeing, blind = (see(records, (MODEL[0], reader), Sharing()) for reader in (qwen_like()[1], None))
    assert (seeing.digest, seeing.summary) == (blind.digest, blind.summary)


def test_workers_store_the_images_as_one_process_does(see, monkeypatch):
    named = {f"p{seed}": saved(picture(seed)) for seed in range(30)}
    records = [chat(f"{name}?", "No.", image=as_url(content)) for name, content in named.items()]
    monkeypatch.setattr(workers, "_count_workers", lambda: 2)
    monkeypatch.setattr(workers, "_BATCHES_ALONE", 1)
    expected = sorted(f"user:[{name}:4]{name}? assistant:No." for name in named)
    assert shown(see(records, MODEL), MODEL[0], **named) == expected
