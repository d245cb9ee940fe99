"""Images in records, and the one budget for them and their text."""

import base64
import functools
import io
import json
from dataclasses import replace
from unittest.mock import Mock
from urllib.parse import quote

import jax
import numpy as np
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxrl import RunError, UserError
from jaxrl.collate.rows import NEWLINE, TEXT
from jaxrl.data.images.files import BadImage, ImageFiles
from jaxrl.data.images.placeholders import with_images_restored
from jaxrl.data.records.record import Dropped, Record
from jaxrl.runs.redaction import Redactor
from jaxrl.training.config import resume_settings
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job, open_splits
from tests import tiny, tiny_vision
from tests.tiny import assistant, user
from tests.tiny_vision import IMAGE, asking_about, data_url, noise, pair

PHOTO = noise(40, 28)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @functools.cache
    def folder(family, **sizes):
        return tiny_vision.write_description(tmp_path_factory.mktemp(family), family, **sizes)

    def job(*overrides, family="idefics3", **sizes):
        settings = {"model": {"name": folder(family, **sizes)}, "objective": {"name": "dpo"}, "mesh": {"fsdp": 1}}
        return Job(load_config(settings, overrides), jax.devices())

    return job


def read(job, *rows):
    return job.read("train", train_data=rows or None)["train"]


def text_of(job, ids):
    return job.pretrained.tokenizer.decode(ids.tolist()).replace("<image>" * 4, "#")


def as_bytes(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_an_image_becomes_its_grid_of_tiles_and_an_overview(job):
    (example,) = read(job := job("data.processor_kwargs.size.longest_edge=32"), pair([noise(40, 16)])).examples
    edge = "<fake_token_around_image>"
    block = f"{edge}<row_1_col_1>#{edge}<row_1_col_2>#\n\n{edge}<global-img>#{edge}"
    assert text_of(job, example.prompt) == f"<s><turn>user\n{block}what?</s><turn>assistant\n"


@pytest.mark.parametrize("family", ["idefics3", "llava", "llava_next"])
def test_every_way_of_giving_an_image_gives_the_same_example(job, family, tmp_path):
    job, path = job(family=family), tmp_path / "photo.png"
    PHOTO.save(path)
    (expected,) = read(job, pair([PHOTO])).examples
    question = {"type": "text", "text": "what?"}
    expanded = job.pretrained.tokenizer.decode(job.images.image_tokens(expected.images[0]).ids.tolist())
    rows = [
        *(pair([image]) for image in (str(path), path, as_bytes(PHOTO), {"bytes": None, "path": str(path)})),
        pair(None) | {"image": {"bytes": as_bytes(PHOTO, "BMP"), "path": "gone.bmp"}},
        pair([PHOTO], [{"type": "image", "text": None}, question]),
        pair([], [{"type": "image", "image": PHOTO}, question]),
        pair([PHOTO], "<image>\nwhat?"),
        pair(np.array([str(path)], object)) | {"image": float("nan")},
        pair([PHOTO], f"{expanded}what?"),
        pair([PHOTO], "<image>" * 576 + "what?"),
    ]
    for example in read(job, *rows).examples:
        assert example.prompt.tolist() == expected.prompt.tolist()
        assert job.images.files.decode(example.images[0]).tobytes() == PHOTO.tobytes()


def test_openais_parts_give_the_same_example_as_the_image_itself(job, tmp_path):
    job, path, url = job(), tmp_path / "a 100% café.png", data_url(PHOTO)
    PHOTO.save(path)
    (expected,) = read(job, pair([PHOTO])).examples
    contents = as_bytes(PHOTO)
    urls = [
        *(url, str(path), path.as_uri(), f"file://localhost{quote(str(path))}", f"file://{path}"),
        f"data:image/jpeg;base64,{base64.encodebytes(contents).decode()}",
        f"DATA:;BASE64,{base64.urlsafe_b64encode(contents).decode().rstrip('=')}",
        f"data:image/png,{quote(contents)}",
    ]
    parts = [
        *({"type": "image_url", "image_url": {"url": each}} for each in urls),
        {"type": "image_url", "image_url": url, "text": None},
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"type": "image", "url": url},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
    ]
    rows = [pair([url]), *(pair([], [part, {"type": "input_text", "text": "what?"}]) for part in parts)]
    dataset = read(job, *rows)
    assert len(dataset.examples) == len(rows)
    for example in dataset.examples:
        assert example.prompt.tolist() == expected.prompt.tolist()
        assert job.images.files.decode(example.images[0]).tobytes() == PHOTO.tobytes()
    (warning,) = dataset.report.warnings()
    assert "'detail'" in warning


@pytest.mark.parametrize("is_a_pair", [False, True])
def test_a_prompt_that_is_kept_for_rewards_holds_no_base64(job, is_a_pair):
    job, url = job("objective={name: grpo, rewards: exact_match}"), data_url(PHOTO)
    turns = [user([{"type": "image_url", "image_url": url}, *asking_about(url)])]
    pairs = {"chosen": [*turns, assistant("a")], "rejected": [*turns, assistant("b")]}
    (example,) = read(job, (pairs if is_a_pair else {"prompt": turns}) | {"answer": "a"}).examples
    assert len(example.images) == 2
    assert "base64" not in json.dumps([example.record.fields, example.record.content("prompt")])
    restored = Record(with_images_restored(example.record, example.images, job.images), 0, "")
    assert restored.content("prompt")[0]["parts"][1]["image"].tobytes() == PHOTO.tobytes()


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/" + "a" * 9999}}, "nothing is fetched"),
        ({"type": "image_url", "image_url": "file://host/a.png"}, "another machine"),
        ({"type": "image_url", "image_url": "data:image/png;base64," + "A!" * 9999}, "not valid base64"),
        ({"type": "image_url", "image_url": "data:image/png;base64" + "A" * 9999}, "has no comma"),
        ({"type": "image_url", "image_url": data_url(PHOTO)[:2022]}, "the image is damaged"),
        ({"type": "image_url", "image_url": data_url(PHOTO)[22:] * 2}, "If it is base64"),
        ({"type": "image_url", "image_url": "data:video/mp4;base64," + "A" * 9999}, "holds video"),
        ({"type": "image_url", "image_url": {"uri": "A" * 9999}}, "expected an image's path"),
        ({"type": "image_url", "image_url": {"url": None}}, r"0 image\(s\), but the text has 1"),
        ({"type": "input_image", "file_id": "file-1"}, "has a file_id"),
        ({"type": "file", "file": {"file_data": "A" * 9999}}, 'needs "type"'),
        ({"type": "video", "video": "a.mp4"}, "reads no video. Remove the 'video' part"),
        ({"video": "a.mp4"}, "reads no video"),
        ({"type": "video_url", "video_url": {"url": "a.mp4"}}, "reads no video. Remove the 'video_url' part"),
        ({"type": "audio"}, "reads no audio"),
        ({"type": "input_audio", "input_audio": {"data": "A" * 9999}}, "reads no audio. Remove the 'input_audio'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_that_cannot_be_read_is_refused_briefly_with_its_file_and_line(job, tmp_path, part, message):
    path = tiny.write_lines(tmp_path / "train.jsonl", [pair([]), pair([], [part])])
    with pytest.raises(UserError, match=f"train.jsonl line 2.*{message}") as refusal:
        read(job(f"data.train={path}"))
    assert len(str(refusal.value)) < 500


def test_a_tools_result_is_read_as_parts_only_if_it_holds_media(job):
    def result(*parts):
        return Record({"x": [{"role": "tool", "content": list(parts)}]}, 0, "row 0").content("x")[0]

    assert result(*asking_about("a.png"))["parts"][0] == {"type": "image", "image": "a.png"}
    assert json.loads(result(hit := {"type": "video", "title": "Cats"})["content"]) == [hit]
    with pytest.raises(UserError, match="reads no audio"):
        result({"type": "input_audio", "input_audio": {"data": "AAAA"}})


@pytest.mark.parametrize(("name", "value"), [("video", "a.mp4"), ("Videos", ["a.mp4"]), ("audio", {"bytes": "AA"})])
def test_a_field_of_video_or_audio_is_refused_unless_the_model_reads_text_alone(job, configure, tmp_path, name, value):
    rows = [pair([]) | {name: each} for each in (None, [], "", "[]", value)]
    setting = f"data.train={tiny.write_lines(tmp_path / 'clips.jsonl', rows)}"
    with pytest.raises(UserError, match=f"clips.jsonl line 5, field '{name}': jaxrl reads no video or audio"):
        read(job(setting))
    assert read(job(setting, f"data.columns={{{name}: null}}")).report.kept == 5
    splits = open_splits((stored := job(setting)).config, "train")
    report = splits.read(replace(stored.objective.preparation(), refuses_video=False))["train"].report
    assert (report.kept, report.unused_fields) == (5, [name])
    assert name in str(list(read(Job(configure(setting), jax.devices())).report.warnings()))


def test_image_root_holds_for_all_sources_but_one_with_its_own(job, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for width, folder in enumerate(["data", "photos", "own"], 20):
        (tmp_path / folder).mkdir()
        noise(width, 8).save(tmp_path / folder / "a.png")
    bucket.put("photos/a.png", as_bytes(noise(23, 8)))
    for name in "ab":
        tiny.write_lines(tmp_path / "data" / f"{name}.jsonl", [pair(["a.png"]), pair([f"{tmp_path}/data/a.png"])])

    def widths(*overrides, **given):
        sources = "data.train=[data/a.jsonl, {path: data/b.jsonl, image_root: own}]", "data.eval.x=data/a.jsonl"
        datasets = job(*sources, *overrides).read("train", "eval", **given)
        return [example.images[0].width for dataset in datasets.values() for example in dataset.examples]

    assert widths() == [20, 20, 22, 20, 20, 20]
    assert widths("data.image_root=photos") == [21, 20, 22, 20, 21, 20]
    assert widths("data.image_root=gs://bucket/photos", train_data=[pair(["a.png"])]) == [23, 23, 20]
    for root in ("gone", "gs://bucket/gone"):
        with pytest.raises(UserError, match=r"image_root: .*gone is not a folder"):
            widths(f"data.image_root={root}")


def test_moving_the_images_changes_nothing_that_a_resumed_run_compares_and_no_card_names_them(job, tmp_path):
    (tmp_path / "old").mkdir()
    PHOTO.save(tmp_path / "old" / "a.png")
    path = tiny.write_lines(tmp_path / "train.jsonl", [pair([], asking_about("a.png")) | {"answer": "a"}])

    def identity(root):
        own = job(
            f"data.train={path}", f"data.image_root={tmp_path / root}", "objective={name: grpo, rewards: exact_match}"
        )
        dataset = read(own)
        return resume_settings(own.config), dataset.digest, dataset.source_digest

    before = identity("old")
    (tmp_path / "old").rename(tmp_path / "new")
    assert identity("new") == before
    noise(40, 28, seed=1).save(tmp_path / "new" / "a.png")
    assert identity("new")[2] != before[2]
    assert "secret" not in str(Redactor({"data": {"image_root": "secret"}}).settings)


def test_a_record_that_was_skipped_for_its_image_is_read_again_at_the_next_start(job, tmp_path):
    path = tiny.write_lines(tmp_path / "train.jsonl", [pair([]), pair([], asking_about("a.png"))])
    settings = f"data.train={path}", "data.skip_bad_rows=true"
    assert len(read(job(*settings)).examples) == 1
    PHOTO.save(tmp_path / "a.png")
    assert len(read(job(*settings)).examples) == 2


def test_two_expanded_images_side_by_side_are_told_apart(job):
    examples = read(job(family="llava"), pair([PHOTO] * 2), pair([PHOTO] * 2, "<image>" * 32 + "what?")).examples
    assert examples[0].prompt.tolist() == examples[1].prompt.tolist()


def test_files_are_read_as_a_viewer_shows_them():
    upright = Image.new("RGB", (6, 4), "white")
    upright.paste("black", (0, 0, 2, 2))
    exif = Image.Exif()
    exif[0x0112] = 6
    see_through = Image.new("RGBA", (6, 4), (255, 0, 0, 0))
    see_through.paste("black", (0, 0, 2, 2))
    deep = Image.fromarray(np.uint16(np.asarray(upright.convert("L"))) * 200)
    files = ImageFiles(100)

    def shown(contents):
        return np.asarray(files.decode(files.check(contents, None)))

    for contents in [
        *(as_bytes(upright.convert(mode)) for mode in ("L", "1", "P", "LA")),
        as_bytes(upright.convert("CMYK"), "TIFF"),
        as_bytes(upright.rotate(90, expand=True), exif=exif),
        as_bytes(see_through),
        see_through,
    ]:
        np.testing.assert_array_equal(shown(contents), upright)
    assert shown(as_bytes(deep)).max() == round(255 * 200 / 257)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (pair(["gone.png"]), "field 'images': cannot read .*gone.png.*data file's folder"),
        (pair(["train.jsonl"]), "not an image that we read"),
        (pair(["half.png"]), "half.png is damaged"),
        (pair(["large.png"]), "200 x 100 pixels, but data.max_image_pixels is 5000"),
        (pair(["https://example.invalid/a.png"]), "nothing is fetched"),
        (pair([7]), "expected an image's path"),
        (pair(["good.png"], "<image> and <image>"), r"1 image\(s\), but the text has 2 placeholder"),
        (pair(["good.png"] * 2, "<image>"), r"2 image\(s\), but the text has 1 placeholder"),
        (pair([], "<image>"), r"0 image\(s\), but the text has 1 placeholder"),
        (pair(["good.png"], chosen="<image>"), "field 'chosen': it holds an image"),
        (pair(["good.png"]) | {"image": "good.png"}, "Keep one of them"),
    ],
)
def test_a_bad_image_is_reported_with_its_file_and_line(job, tmp_path, row, message):
    PHOTO.save(tmp_path / "good.png")
    noise(200, 100).save(tmp_path / "large.png")
    (tmp_path / "half.png").write_bytes(as_bytes(PHOTO)[:900])
    path = tiny.write_lines(tmp_path / "train.jsonl", [pair(["good.png"]), row])
    with pytest.raises(UserError, match=f"train.jsonl line 2.*{message}"):
        read(job(f"data.train={path}", "data.max_image_pixels=5000"))


def test_a_file_that_changes_during_the_run_stops_it(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    picture = (files := ImageFiles(5000)).check(tmp_path / "a.png", None)
    noise(40, 28, seed=1).save(tmp_path / "a.png")
    with pytest.raises(RunError, match="has changed"):
        files.decode(picture)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("do_image_spliting=false", "Did you mean 'do_image_splitting'"),
        ("max_image_size.longest_edge=24", "takes 16 x 16"),
    ],
)
def test_a_processor_setting_that_cannot_work_is_refused(job, setting, message):
    with pytest.raises(UserError, match=message):
        read(job(f"data.processor_kwargs.{setting}"), pair([PHOTO]))


def test_a_model_without_vision_refuses_images_and_their_settings(configure):
    with pytest.raises(UserError, match="field 'images': this model reads text only"):
        read(Job(configure(), jax.devices()), pair([PHOTO]))
    for setting in ("data.image_length_mode=text_only", "model.freeze_vision=true", "data.train.image_root=a"):
        with pytest.raises(UserError, match=setting.partition("=")[0]):
            Job(configure(setting), jax.devices())


@pytest.mark.parametrize(
    ("limit", "tiles", "question"),
    [(100, 10, "0123456789"), (90, 5, "0123456789"), (41, 1, "0123456789"), (35, 1, "56789")],
)
def test_tiles_give_way_first_and_then_the_oldest_text(job, limit, tiles, question):
    dataset = read(job := job(f"data.max_length={limit}"), pair([PHOTO], "0123456789"))
    (example,) = dataset.examples
    assert example.tiles == tiles
    assert text_of(job, example.prompt).endswith(f"#<fake_token_around_image>{question}</s><turn>assistant\n")
    assert [text_of(job, answer) for answer in example.answers] == ["yes</s>", "no!</s>"]
    assert ("fewer tiles" in str(list(dataset.report.warnings()))) == (tiles < 10)


def test_an_image_in_a_later_turn_of_a_conversation_is_seen_but_not_scored(job):
    turns = [user("<image>a"), assistant("b"), user("<image>c"), assistant("d")]
    (example,) = read(job := job("objective.name=sft"), {"messages": turns, "images": [PHOTO, noise(9, 60)]}).examples
    assert [picture.height for picture in example.images] == [28, 60]
    assert text_of(job, example.answers[0][example.trained]) == "b</s>d</s>"


def test_a_conversation_opens_as_a_prompt_does_and_loses_its_last_turns_before_its_question(job):
    turns = [user("<image>colour?"), assistant("red"), user("<image>and now?"), assistant("blue")]
    dataset = read(job := job("objective.name=sft", "data.max_length=48"), {"messages": turns, "images": [PHOTO] * 2})
    (example,) = dataset.examples
    assert text_of(job, example.prompt).startswith("<s><turn>user\n")
    assert text_of(job, np.append(example.prompt, example.answers[0])).endswith("colour?</s><turn>assistant\nred</s>")
    assert (len(example.images), "lost its last turns" in str(list(dataset.report.warnings()))) == (1, True)


def test_a_template_for_plain_strings_gets_placeholders_and_a_missing_end_token_is_reported(job, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}|{% endfor %}")
    dataset = read(job := job(f"model.chat_template_path={tmp_path}/t.jinja", family="llava"), pair([PHOTO]))
    assert [text_of(job, ids) for ids in (dataset.examples[0].prompt, dataset.examples[0].answers[0])] == [
        "<s>####what?|",
        "yes|",
    ]
    assert "no end token is scored" in str(list(dataset.report.warnings()))


def test_data_with_no_image_at_all_is_reported(job, caplog):
    read(job(), pair([]) | {"photo": "a.png"})
    assert "has no images" in caplog.text


def test_the_export_has_the_processor_settings_of_the_run(job, tmp_path):
    job("data.processor_kwargs.do_image_splitting=false").pretrained.save_description(epath.Path(tmp_path), "float32")
    assert read(job(f"model.name={tmp_path}"), pair([PHOTO])).examples[0].tiles == 1


def test_llava_next_at_its_real_size_is_refused_with_the_numbers_or_limited_by_its_text(job):
    def next_job(*overrides):
        return job("data.max_prompt_length=512", *overrides, family="llava_next", tile=336, patch=14)

    row = pair([noise(459, 320)])
    with pytest.raises(UserError, match=r"row 0: .* takes 577 tokens .* is 512.\nRaise data.max_prompt_length to 601"):
        read(next_job(), row)
    assert read(next_job("data.if_images_too_long=drop"), row, pair([])).report.kept == 1

    dataset = read(roomy := next_job("data.image_length_mode=text_only"), row)
    # As transformers' processor counts: the overview, and 24 lines of 34 patches and a newline.
    assert (dataset.examples[0].prompt == IMAGE).sum() == 576 + 24 * 35
    assert (dataset.examples[0].cuts, list(dataset.report.warnings())) == ((), [])
    assert roomy.objective.setup.max_length == 1024 + 576 + 48 * 49 - 1


@pytest.mark.parametrize("family", ["idefics3", "llava_next"])
@pytest.mark.parametrize("mode", ["total", "text_only"])
def test_no_limit_breaks_a_block_or_parts_it_from_its_features(job, family, mode):
    objective = job(f"data.image_length_mode={mode}", "data.if_images_too_long=drop", family=family).objective
    reader, encoder = objective.setup.images, objective.format.encoder

    @given(
        sizes=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90)), max_size=3),
        texts=st.lists(st.text("ab c\n", max_size=30), min_size=4, max_size=4),
        answer=st.text("xyz", min_size=1, max_size=20),
        limit=st.integers(24, 200),
        prompt_limit=st.none() | st.integers(20, 23) | st.integers(20, 199),
    )
    @settings(max_examples=60, deadline=None, derandomize=True)
    def check(sizes, texts, answer, limit, prompt_limit):
        prompt_limit = prompt_limit and min(prompt_limit, limit - 1)
        limits = {"max_length": limit, "max_prompt_length": prompt_limit}
        encoder.fitter.config = reader.config.model_copy(update=limits)
        question = "<image>".join(texts[: len(sizes) + 1]) + "?"
        record = Record(pair([noise(*size) for size in sizes], question, answer), 0, "row 0")
        try:
            example = encoder.finish(objective.encode(record))
        except Dropped:
            return
        uncounted = sum(picture.tokens - 1 for picture in example.images) if mode == "text_only" else 0
        assert objective.format.positions(example) - uncounted <= limit
        assert len(example.prompt) - uncounted <= (prompt_limit or limit)
        assert [(picture.width, picture.height) for picture in example.images] == sizes
        text = encoder.tokenizer.decode(example.prompt.tolist())
        assert text.endswith("?</s><turn>assistant\n")
        if mode == "total" and sizes:
            assert encoder.tokenizer.decode(example.answers[0].tolist()) == f"{answer}</s>"
        for picture in example.images:
            _, block, text = text.partition(encoder.tokenizer.decode(reader.image_tokens(picture).ids.tolist()))
            assert block
        assert "<image>" not in text

        (sources,), (filled,), (pixels,), *_ = reader.image_inputs([[example]], example.prompt[None], example.tiles + 1)
        assert ((sources != TEXT) == (example.prompt == IMAGE)).all()
        used = sources[(sources != TEXT) & (sources != NEWLINE)]
        assert len(set(used)) == len(used)
        assert used.max(initial=-1) < filled * reader.spec.tokens_per_tile
        assert pixels.any((1, 2, 3)).tolist() == [True] * filled + [False]

    check()


def test_an_image_that_no_data_file_names_is_looked_for_in_the_working_directory():
    with pytest.raises(BadImage, match=r"cannot read 'gone\.png'.* starts at the working directory\.$"):
        ImageFiles(100).check("gone.png", None)


def test_a_held_image_is_opened_once(monkeypatch):
    monkeypatch.setattr(Image, "open", opened := Mock(wraps=Image.open))
    assert ImageFiles(5000).hold(contents := as_bytes(PHOTO)).contents == contents
    assert opened.call_count == 1
