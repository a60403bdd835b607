"""Speech, with a tiny random Whisper and generated tones."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

from harness import difference, on_ranks, series, weights
from tasks.speech import Speech, normalized
from toy import build, call, fit
from utils.data.audio import Clips, list_clips, read_clip
from utils.data.options import DataError, ReadOptions

soundfile, jiwer = pytest.importorskip("soundfile"), pytest.importorskip("jiwer")
WORDS = {300: "Low.", 900: "mid tone", 2000: "007"}


def make_whisper(folder="whisper"):
    """It hears 1 second."""
    vocabulary = {token: n for n, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], pad_token="<|endoftext|>")
    names = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "notimestamps"]
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{n}|>" for n in names]})
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in ["endoftext", *names]}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids["endoftext"])
    tokens |= {"decoder_start_token_id": ids["startoftranscript"], "begin_suppress_tokens": [5]}
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    sizes |= {"d_model": 16, "max_source_positions": 50, "max_target_positions": 20}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=len(tokenizer), init_std=0.2, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": ids[name] for name in ("en", "zh", "de")},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        max_length=20,
        **tokens,
    )
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=1)):
        part.save_pretrained(folder)
    return str(Path(folder).resolve())


def tone(pitch, rate=16_000, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


def write_metadata(folder, rows):
    with Path(folder, "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file_name", "text"), *rows])


def write_clips(folder="clips", count=7):
    Path(folder).mkdir(parents=True)
    rows = [(f"{n}.wav", list(WORDS.items())[n % 3]) for n in range(count)]
    for number, (name, (pitch, _)) in enumerate(rows):
        soundfile.write(Path(folder, name), tone(pitch, seconds=0.3 + number / 20), 16_000)
    write_metadata(folder, [(name, text) for name, (_, text) in rows])
    return folder


def settings_for(**changes):
    data = dict(train_data=write_clips(), eval_data=write_clips("held", 3), language="German")
    steps = dict(global_batch_size=3, optimizer="sgd", learning_rate=0.05, max_grad_norm=0)
    steps |= dict(scheduler="constant", warmup=0, sampler="sequential")
    return {"pretrained_model": make_whisper(), **data, **steps, **changes}


def hugging_face_batch(model, processor, folder, rows):
    with Path(folder, "metadata.csv").open() as file:
        chosen = list(csv.DictReader(file))[rows]
    sounds = [soundfile.read(Path(folder, row["file_name"]))[0] for row in chosen]
    features = processor(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    prompt = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    texts = [f"{prompt} {row['text']}<|endoftext|>" for row in chosen]
    tokens = processor.tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:].clone()
    labels[:, :3] = -100
    return dict(input_features=features, decoder_input_ids=tokens.input_ids[:, :-1], labels=labels)


def plain_loop():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("whisper").train()
    processor = transformers.WhisperProcessor.from_pretrained("whisper")
    model.model.encoder.embed_positions.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for start in (0, 3, 6):
        optimizer.zero_grad()
        model(
            **hugging_face_batch(model, processor, "clips", slice(start, start + 3))
        ).loss.backward()
        optimizer.step()
    loss = model.eval()(**hugging_face_batch(model, processor, "held", slice(3))).loss
    return model.state_dict(), loss.item()


def through_the_pipeline(export):
    recognise = transformers.pipeline("automatic-speech-recognition", export, device="cpu")
    sounds = [soundfile.read(f"held/{n}.wav", dtype="float32")[0] for n in range(3)]
    options = {"num_beams": 1, "max_new_tokens": 6}
    return [recognise(sound, generate_kwargs=options)["text"].strip() for sound in sounds]


def predictions(folder):
    with Path(folder, "predictions.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.gpu
def test_a_run_across_backends_equals_a_plain_loop_and_its_export_transcribes_alike():
    settings = settings_for(max_new_tokens=6)
    for step, backend in enumerate(["ddp", "zero3"], 1):
        fit(backend, 2, "run", Speech, stop_at_step=step, **settings).ok()
    fit("fsdp", 2, "run", Speech, **settings).ok()
    expected, loss = on_ranks(1, plain_loop).ok().results[0]
    assert difference("run", expected) < 1e-5
    assert series("run", "eval/loss") == pytest.approx([loss], abs=1e-5)

    again = dict(pretrained_model="run/export", train_data="clips", max_steps=1, eval_fraction=0)
    assert "minutes, in de" in fit("cpu", 1, "again", Speech, **again).ok().output
    shutil.rmtree("whisper")
    options = dict(output_dir="run", predict_data="held", eval_batch_size=1)
    on_ranks(2, call, "predict", "zero3", Speech, **options).ok()
    found = [row["prediction"] for row in predictions("run")]
    assert found == on_ranks(1, through_the_pipeline, "run/export").ok().results[0] and all(found)


@pytest.mark.slow
@pytest.mark.parametrize("merge_lora", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_lora_takes_the_same_step_and_its_export_loads_in_a_pipeline(merge_lora):
    settings = settings_for(lora_rank=2, merge_lora=merge_lora, max_new_tokens=6, learning_rate=0.5)
    fit("cpu", 1, "one", Speech, **settings).ok()
    fit("fsdp", 2, "run", Speech, **settings).ok()
    assert difference("one", "run") < 1e-5 and all("lora_" in name for name in weights("run"))
    assert {"encoder" in name for name in weights("run")} == {True, False}
    on_ranks(1, call, "predict", "cpu", Speech, output_dir="run", predict_data="held").ok()
    found = [row["prediction"] for row in predictions("run")]
    assert found == on_ranks(1, through_the_pipeline, "run/export").ok().results[0]


@pytest.mark.slow
def test_it_learns_to_transcribe_and_the_error_rates_are_jiwers():
    settings = settings_for(optimizer="adamw", learning_rate=0.01, max_steps=90, eval_every=0)
    fit("cpu", 1, "run", Speech, micro_batch_size=3, save_every=0, **settings).ok()
    assert series("run", "eval/wer") == [0] == series("run", "eval/unfinished_share")
    write_metadata("held", [("0.wav", "low"), ("1.wav", "mud tone"), ("2.wav", "007 too")])
    scores = on_ranks(1, call, "evaluate", "cpu", Speech, output_dir="run").ok().results[0]
    assert (scores["eval/wer"], scores["eval/cer"]) == pytest.approx((2 / 5, 5 / 18))
    Path("held/metadata.csv").unlink()
    on_ranks(1, call, "predict", "cpu", Speech, output_dir="run", predict_data="held").ok()
    found = {row["file_name"]: row["prediction"] for row in predictions("run")}
    assert found == {f"{n}.wav": text for n, text in enumerate(WORDS.values())}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.FLAC", 44_100, 2), ("a.ogg", 22_050, 6), ("a.mp3", 48_000, 2)],
)
def test_any_format_rate_and_channel_count_sounds_the_same(name, rate, channels):
    Path("data/sub").mkdir(parents=True)
    soundfile.write(f"data/sub/{name}", np.tile(tone(440, rate)[:, None], channels), rate)
    Path("data/list.jsonl").write_text(json.dumps({"path": f"sub\\{name}", "sentence": "NA"}))
    table = list_clips("data/list.jsonl", "train", ReadOptions(), None, None)
    clip = Clips(table.frame, 16_000, 1, "")[0]
    assert clip["text"] == "NA"
    np.testing.assert_allclose(clip["sound"][500:7500], tone(440)[500:7500], atol=0.04)


@pytest.mark.slow
def test_each_bad_clip_is_named_and_left_out_only_if_asked(capsys):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 14_000)
    settings = settings_for(eval_data=None, eval_fraction=0.3, max_steps=1, output_dir="run")
    for suffix in ("wav", "flac", "ogg", "mp3"):
        soundfile.write(path := Path(f"clips/cut.{suffix}"), noise, 16_000)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    soundfile.write("clips/long.wav", tone(300, seconds=1.01), 16_000)
    soundfile.write("clips/none.wav", noise[:0], 16_000)
    soundfile.write("clips/nan.wav", noise * np.nan, 16_000, "FLOAT")
    Path("clips/zero.wav").touch()
    Path("clips/text.wav").write_text("no sound")
    faults = {f"cut.{suffix}": "is damaged" for suffix in ("wav", "flac", "ogg", "mp3")}
    faults |= {"long.wav": "is longer", "none.wav": "is empty", "nan.wav": "is damaged"}
    faults |= {"zero.wav": "is empty", "text.wav": "is damaged", "gone.wav": "is missing"}
    rows = [*((name, "a") for name in faults), ("0.wav", "a" * 16)]
    write_metadata("clips", [*rows, *((f"{n}.wav", "fine") for n in (1, 2, 3)), ("4.wav", "")])
    with pytest.raises(DataError, match="--skip_bad_clips") as refusal:
        build("cpu", Speech, **settings).fit()
    build("cpu", Speech, skip_bad_clips=True, quiet=True, **settings).fit()
    output = capsys.readouterr().out
    for line, (name, fault) in enumerate([*faults.items(), ("0.wav", "has a transcript")], 2):
        assert all(f"{name} (line {line}) {fault}" in text for text in (str(refusal.value), output))
    assert "1 rows without a transcript" in output and "2 clips that it does not list" in output
    scores = build("cpu", Speech, output_dir="run").evaluate()
    assert scores["eval/loss"] == pytest.approx(series("run", "eval/loss")[0])


def test_an_archive_with_a_folder_for_each_split_and_an_unknown_language():
    write_clips("all/data/train"), write_clips("all/data/test", 2)
    shutil.make_archive("clips", "zip", "all")
    for split, count in (("train", 7), ("eval", 2)):
        assert len(list_clips("clips.zip", split, ReadOptions(), None, None).frame) == count
    shutil.rmtree("all/data/test")
    with pytest.raises(DataError, match="metadata.csv"):
        list_clips("all", "eval", ReadOptions(), None, None)
    settings = dict(pretrained_model=make_whisper(), train_data="clips.zip", language="klingon")
    fit("cpu", 1, "run", Speech, **settings).refused("no --language klingon. It has: de, en, zh")


@pytest.mark.quick
def test_texts_that_sound_alike_are_scored_alike():
    assert normalized("Well-known:\u00a0it’s\ncafe\u0301!") == "well known its café"


@pytest.mark.quick
def test_words_above_numbers_are_transcripts_and_no_row_of_units():
    Path("list.csv").write_text("file_name,text\na.wav,one\nb.wav,2\nc.wav,3\n")
    table = list_clips("list.csv", "train", ReadOptions(), None, None)
    assert table.frame["text"].tolist() == ["one", "2", "3"]


def write_clip(name, *pitches):
    Path(name).parent.mkdir(exist_ok=True)
    soundfile.write(name, np.concatenate([tone(each, seconds=0.25) for each in pitches]), 16_000)


@pytest.mark.parametrize(
    "stretch", [{"offset": 0.25, "duration": 0.25}, {"start": "0:00.25", "end": "0:00.5"}]
)
def test_a_row_gets_its_own_stretch_of_a_recording_also_once_it_is_held_out(stretch):
    write_clip("talk.wav", 300, 900, 2000, 300, 300)
    rows = [{"audio_filepath": "talk.wav", "text": word, **stretch} for word in "abcd"]
    Path("clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = dict(pretrained_model=make_whisper("whisper"), eval_fraction=0.5, max_steps=1)
    trainer = build("cpu", Speech, train_data="clips.jsonl", output_dir="run", **settings)
    trainer.fit()
    trainer.evaluate()
    for dataset in (trainer.train_fetcher.dataset, trainer.eval_sets[""]):
        assert dataset[0]["sound"] == pytest.approx(tone(900, seconds=0.25), abs=1e-3)


def test_the_layouts_of_common_voice_and_ljspeech():
    write_clip("clips/a.mp3", 300)
    Path("train.tsv").write_text("client_id\tpath\tsentence\tup_votes\np\ta.mp3\tOne.\t2\n")
    table = list_clips(".", "train", ReadOptions(), None, None)
    assert table.frame["path"].tolist() == [str(Path("clips/a.mp3").absolute())]
    assert "columns that are not used: client_id, up_votes" in table.notes

    for number in (1, 2):
        write_clip(f"wavs/LJ-{number}.wav", 300)
    Path("metadata.csv").write_text('LJ-1|"No. 1|"Number one\nLJ-2|Dr. 2"|Doctor two"\n')
    table = list_clips(".", "train", ReadOptions(), None, None)
    assert table.frame["text"].tolist() == ['"Number one', 'Doctor two"']
    assert all(Path(path).is_file() for path in table.frame["path"])
    Path("list.txt").write_text("wavs/LJ-1.wav|Hello there|0\nwavs/LJ-2.wav|And again|1\n")
    table = list_clips("list.txt", "train", ReadOptions(), None, None)
    assert table.frame["text"].tolist() == ["Hello there", "And again"]
    assert len(read_clip("wavs/LJ-1.wav", 1, start=7, end=7.25)[0]) == 4000
