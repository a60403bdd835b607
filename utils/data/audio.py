"""Clips and their transcripts: finding them, checking each, and reading one as a model wants it."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .options import DataError, ReadOptions
from .report import LeftOut
from .sources import unpack
from .tables import Table, read_table
from .text_files import open_text
from .values import read_numbers

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
_PATH_NAMES = ("file_name", "path", "audio", "audio_filepath", "audio_path", "file", "filename")
_TEXT_NAMES = ("text", "transcription", "transcript", "sentence")
_STRETCH_NAMES = (("offset", "start", "begin"), ("end", "stop"), ("duration",))
_UNITS = [
    f"{time}{unit}"
    for time in ("", " time", "time")
    for unit in ("", " s", " (s)", " sec", " seconds", " ms", " (ms)")
]
_FOLDERS = {
    "train": ("train",),
    "eval": ("validation", "valid", "dev", "test"),
    "predict": ("test",),
}


def list_clips(
    source: str, split: str, options: ReadOptions, path_column: str | None, text_column: str | None
) -> Table:
    """With the columns file_name, as it is written, path, text, and start and end in seconds."""
    place, notes = _place_of(source, split, options)
    files = [place] if place.suffix.lower() in SUFFIXES else []
    if place.is_dir():
        files = sorted(file for file in place.rglob("[!.]*") if file.suffix.lower() in SUFFIXES)
        metadata = sorted(file for file in place.iterdir() if file.stem.lower() == "metadata")
        for name in _FOLDERS[split]:  # Common Voice has a table for each split, such as train.tsv.
            metadata = metadata or sorted(filter(Path.is_file, place.glob(f"{name}.*")))
        if len(metadata) > 1 or not (metadata or (split == "predict" and files)):
            raise DataError(f"{place} needs one metadata.csv, with the columns file_name and text.")
        place = metadata[0] if metadata else place
    if place.is_dir() or place in files:
        if split != "predict":
            raise DataError(f"{source} has no transcript. Give a folder with a metadata.csv.")
        if others := sorted(set(filter(Path.is_file, place.rglob("[!.]*"))) - set(files)):
            notes.append(
                LeftOut(f"left out {len(others)} files of other kinds, such as {others[0].name}")
            )
        names = [str(file.relative_to(place)) if place.is_dir() else file.name for file in files]
        columns: dict[str, Any] = {
            "file_name": names,
            "path": [str(file.absolute()) for file in files],
            "text": "",
        }
        columns |= {"start": 0.0, "end": math.inf}
        index = pd.MultiIndex.from_product([[source], range(1, len(files) + 1)])
        return Table(source, pd.DataFrame(columns, index), options, notes)

    if not path_column and (sign := _sign_after_a_clip(place, options)):
        table = read_table(str(place), replace(options, header=False, delimiter=sign))
        path_column, text_column = "0", text_column or _transcripts_without_header(table)
    else:
        table = read_table(str(place), options, [path_column or "file_name", text_column or "text"])
    table.notes += notes
    path_column = _column(table, path_column, _PATH_NAMES, "--audio_column")
    is_labelled = split != "predict" or table.find(*filter(None, [text_column, *_TEXT_NAMES]))
    text_column = _column(table, text_column, _TEXT_NAMES, "--text_column") if is_labelled else None
    names, texts = table.text(path_column), table.text(text_column) if text_column else ""
    paths = [_located(name, Path(file).parent) for (file, _), name in names.items()]
    stretches = _stretches(table, path_column, text_column)
    table.frame = pd.DataFrame(
        {"file_name": names, "path": paths, "text": texts, **stretches}, names.index
    )
    table.frame["text"] = [" ".join(text.split()) for text in table.frame["text"]]
    if unlisted := sorted({str(file.absolute()) for file in files} - set(paths)):
        table.note(
            LeftOut(f"left out {len(unlisted)} clips that it does not list, such as {unlisted[0]}")
        )
    if split != "predict":
        table.drop(table.frame["text"] == "", "without a transcript")
    return table


def _place_of(source: str, split: str, options: ReadOptions) -> tuple[Path, list[str]]:
    """A folder may hold one for each split, as Hugging Face lays them out."""
    place = Path(source).expanduser()
    if not place.exists():
        raise DataError(f"There is no folder or table of clips at {source} (from {Path.cwd()}).")
    if place.suffix.lower() == ".zip":
        place = unpack(place, options)
    while place.is_dir() and not any(place.glob("[mM]etadata.*")):
        inside = [each for each in place.iterdir() if not each.name.startswith((".", "__"))]
        if own := next((place / n for n in _FOLDERS[split] if (place / n).is_dir()), None):
            others = sorted(f"{each.name}/" for each in inside if each.is_dir() and each != own)
            return own, [f"read {own.name}/{' and not ' * bool(others)}{', '.join(others)}"]
        if (
            len(inside) != 1
            or not inside[0].is_dir()
            or inside[0].name in sum(_FOLDERS.values(), ())
        ):
            break
        place = inside[0]
    return place, []


def _sign_after_a_clip(path: Path, options: ReadOptions) -> str | None:
    """The delimiter of a list that has no header and begins with a clip's name, as LJSpeech's."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt") or options.header:
        return None
    with open_text(path, options.encoding) as file:
        found = re.match(r"([^|\t,;]{1,200})([|\t,;])", file.readline(1000))
    return found[2] if found and Path(_located(found[1], path.parent)).is_file() else None


def _transcripts_without_header(table: Table) -> str:
    """The last of the long columns. LJSpeech's has the numbers spelt out."""
    lengths = {column: table.text(column).str.len().mean() for column in table.frame.columns[1:]}
    return [column for column in lengths if lengths[column] >= 0.8 * max(lengths.values())][-1]


def _column(table: Table, given: str | None, usual: tuple[str, ...], flag: str) -> str:
    return (
        table.column(given, flag) if given else table.find(*usual) or table.column(usual[0], flag)
    )


def _located(name: str, folder: Path) -> str:
    """A name may lack its usual folder or its suffix. A list from Windows has backslashes."""
    paths = (
        folder / inner / Path(spelling + suffix).expanduser()
        for suffix in ("", *SUFFIXES)
        for inner in ("", "clips", "wavs", "wav", "audio")
        for spelling in (name, name.replace("\\", "/"))
    )
    return str(next(filter(Path.is_file, paths), folder / Path(name).expanduser()).absolute())


def _stretches(table: Table, path_column: str, text_column: str | None) -> dict[str, Any]:
    """Where in its recording each row's sound starts and ends."""
    start, end, duration = (
        table.find(*(f"{name}{unit}" for name in names for unit in _UNITS))
        for names in _STRETCH_NAMES
    )
    if table.options.legacy_reading or not (start or end):  # A duration alone is the whole clip's.
        table.note_unused([path_column, text_column])
        _refuse_unknown_stretches(table, path_column, text_column)
        return {"start": 0.0, "end": math.inf}
    table.note_unused([path_column, text_column, start, end or duration])
    starts = np.nan_to_num(_seconds(table, start)) if start else np.zeros(len(table.frame))
    ends = np.full(len(starts), np.nan)
    if end or duration:
        ends = _seconds(table, end) if end else starts + _seconds(table, str(duration))
    return {"start": starts, "end": np.where(ends >= 0, ends, math.inf)}


def _seconds(table: Table, column: str) -> np.ndarray:
    text = table.text(column)
    if not text.str.contains(":").any():
        return np.asarray(read_numbers(table, column, required=True)) / (
            1000 if column.lower().rstrip(")").endswith("ms") else 1
        )
    clocks = text.str.replace(",", ".").str.replace(r"^(\d+:[\d.]+)$", r"0:\1", regex=True)
    seconds = pd.to_timedelta(clocks, errors="coerce").dt.total_seconds()
    if (is_unread := seconds.isna() & (text != "")).any():
        raise table.error(column, is_unread, "is neither seconds nor a time such as 0:01:02.5.")
    return seconds.to_numpy()


def _refuse_unknown_stretches(table: Table, path_column: str, text_column: str | None) -> None:
    """Rows that share a recording, and differ in their texts and in fractional numbers."""
    if not text_column or table.options.legacy_reading:
        return
    paths = table.text(path_column).to_numpy()
    if table.text(text_column).groupby(paths).nunique().max() == 1:
        return
    for column in table.frame.columns.difference([path_column, text_column]):
        cells = table.text(column)
        is_time = (
            cells.str.fullmatch(r"[\d:.,]+").all() and cells.str.contains(r"[.:,]|\d{4}").any()
        )
        if is_time and cells.groupby(paths).nunique().max() > 1:
            raise DataError(
                f'{table.source}: one recording has several transcripts, and "{column}" may say '
                "where each lies. Call such columns start and end, in seconds, or take it out."
            )


def read_clip(
    path: str, longest_seconds: float, start: float = 0, end: float = math.inf
) -> tuple[np.ndarray, int]:
    """Its channels' mean, and its rate. The error says what is wrong with it."""
    import soundfile

    if not Path(path).is_file():
        raise DataError("is missing")
    if not Path(path).stat().st_size:
        raise DataError("is empty")
    try:
        with soundfile.SoundFile(path) as file:
            rate, promised, log = file.samplerate, file.frames, file.extra_info
            if abs(end - start - promised / rate) < 0.03:  # It has been cut out already.
                start, end = 0, math.inf
            # A manifest's times are rounded, so an end may lie a little past the recording's.
            if (
                not 0 <= start < min(end, promised / rate or 1)
                or promised / rate + 0.1 < end < math.inf
            ):
                raise DataError(
                    f"has {promised / rate:g} seconds, and no stretch from {start:g} to {end:g}"
                )
            first = file.seek(round(start * rate)) if start else 0
            wanted = round(min(end - start, longest_seconds + 1) * rate)
            promised = min(promised - first, wanted)
            samples = file.read(wanted, "float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise DataError(f"is damaged, or no WAV, FLAC, OGG or MP3 ({error})") from None
    if len(samples) > longest_seconds * rate:
        raise DataError(f"is longer than the model's {longest_seconds:g} seconds")
    if _breaks_off(len(samples), promised, log):
        raise DataError("is damaged: it breaks off early")
    if not len(samples):
        raise DataError("is empty")
    if not np.isfinite(samples).all():
        raise DataError("is damaged: it has samples that are no numbers")
    return samples.mean(1), rate


def _breaks_off(frames: int, promised: int, log: str) -> bool:
    """libsndfile reads what there is, and mentions the rest only in its log."""
    sizes = re.findall(r"data : (\d+) \(should be (\d+)\)", log)
    # A WAV that was written to a pipe claims the largest size, and an MP3's may be an estimate.
    is_cut = any(int(real) < int(claimed) < 2**31 - 2**16 for claimed, real in sizes)
    return is_cut or "lacks an end-of-stream" in log or frames < 0.95 * promised


class Clips:
    """Each is read when it is asked for."""

    def __init__(self, rows: pd.DataFrame, rate: int, seconds: float, fingerprint: str) -> None:
        self.rows, self.rate, self.seconds, self.fingerprint = rows, rate, seconds, fingerprint

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        from scipy.signal import resample_poly

        row = self.rows.iloc[index]
        try:
            sound, rate = read_clip(row["path"], self.seconds, row["start"], row["end"])
        except DataError as error:
            raise DataError(f"{row['path']} has changed since the run began: it {error}.") from None
        shared = math.gcd(rate, self.rate)
        sound = resample_poly(sound, self.rate // shared, rate // shared)
        return {"file_name": row["file_name"], "sound": sound, "text": row["text"]}
