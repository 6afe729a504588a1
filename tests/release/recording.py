"""Run cases with whichever cocoshard is on the path, and write down all that they give.

python -m release.recording ROOT OUTPUT RELEASED CASE...
"""

import dataclasses
import hashlib
import inspect
import json
import logging
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import cocoshard
from release.cases import CASES
from support.sources import without

# These parts of a manifest or a result depend on files' times and inodes, or only serve as caches.
UNCOMPARED = {"fingerprint", "key", "source_keys", "file_key", "kept_size", "problems_file"}
MANIFEST = "generation formats max_shard_size splitting keep origin sources shards next_ids summary"
# Release 1.1 always replaced. Were the checkout to stop there, no later step could be compared.
USUAL = {"workers": 1, "on_overlap": "replace"}


def plain(value):
    """A value as JSON can hold it, with a digest in place of bytes."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, bytes):
        return f"{len(value)} bytes, {hashlib.sha256(value).hexdigest()[:16]}"
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [plain(item) for item in value]
    return repr(value)


def stable(value):
    """A JSON value without the keys that differ from run to run."""
    if isinstance(value, dict):
        return {key: stable(item) for key, item in value.items() if key not in UNCOMPARED}
    return [stable(item) for item in value] if isinstance(value, list) else value


def content(path):
    """A file's text, which can show where it differs, or else its digest."""
    data = path.read_bytes()
    try:
        return data.decode()
    except UnicodeDecodeError:
        return plain(data)


def table_of(path):
    if path.suffix == ".arrow":
        table = pa.ipc.open_stream(path.read_bytes()).read_all()
    else:
        table = pq.ParquetFile(path).read()
    schema = table.schema.to_string(truncate_metadata=False)
    return {"schema": schema, "rows": plain(table.to_pylist())}


def shards_of(dataset):
    return sorted([*Path(dataset).glob("data/*.parquet"), *Path(dataset).glob("*/data-*.arrow")])


def run_quietly(name, /, *arguments, **options):
    """Call a public function with those of `USUAL` that it takes, unless `options` differ."""
    function = getattr(cocoshard, name)
    taken = inspect.signature(function).parameters
    usual = {key: value for key, value in USUAL.items() if key in taken}
    return function(*arguments, quiet=True, **(usual | options))


class Recorder:
    """Makes one case's calls in the current folder, and collects what they give in `seen`."""

    def __init__(self, released):
        # The release's folder of this case, or None if this is the release.
        self.released = released
        self.seen = {}

    def see(self, label, value):
        count = sum(key.partition(" #")[0] == label for key in self.seen)
        self.seen[f"{label} #{count + 1}" if count else label] = value

    def attempt(self, label, function):
        """Record a call's result or its error. Return the result, or None after an error."""
        try:
            result = function()
        except Exception as error:
            kind = "CocoshardError" if isinstance(error, cocoshard.CocoshardError) else "a crash"
            self.see(label, {"error": f"{kind}: {type(error).__name__}: {error}"})
            return None
        self.see(label, stable(plain(result)))
        return result

    def call(self, name, /, *arguments, **options):
        """Call a public function, and record what it gives."""
        words = [a if isinstance(a, str | list) else type(a).__name__ for a in arguments]
        words += [f"{key}={value}" for key, value in options.items()]
        label = f"{name}({', '.join(map(str, words))})"
        return self.attempt(label, lambda: run_quietly(name, *arguments, **options))

    def dataset(self, name):
        """Record a dataset: its rows, features, card, problems, tables, index and manifest."""
        folder = Path(name)
        manifests = sorted(folder.glob(".cocoshard/manifests/*.json"))
        if not manifests:
            self.see(f"the dataset {name}", None)
            return
        manifest = json.loads(manifests[-1].read_bytes())
        found = {"shards": [table_of(path) for path in shards_of(folder)]}
        found["files"] = {
            path.relative_to(folder).as_posix(): content(path)
            for path in sorted([*folder.glob("*.*"), *folder.glob("[!.]*/*.json")])
            if path.is_file()
        }
        for kind, attachment in manifest["attachments"].items():
            path = folder / attachment["path"]
            if kind == "rows":
                found["index"] = stable(table_of(path)["rows"])
            elif kind == "problems":
                problems = map(json.loads, path.read_bytes().splitlines())
                found[kind] = [without(problem, "shard") for problem in problems]
            else:
                found[kind] = content(path)
        found["manifest"] = stable({key: manifest.get(key) for key in MANIFEST.split()})
        self.see(f"the dataset {name}", found)

    def export(self, dataset, **options):
        """Export to a new folder, and record every file."""
        dest = Path(f"export-{len(list(Path().glob('export-*'))) + 1}")
        if result := self.call("export", dataset, dest.name, **options):
            files = sorted(path for path in dest.rglob("[!.]*") if path.is_file())
            self.see(dest.name, {p.relative_to(dest).as_posix(): content(p) for p in files})
        return result and dest.name

    def releases_copy(self, dataset):
        """Where the dataset is kept as the release had it at this point of the case."""
        name = f"kept-{len(list(Path().glob('kept-*'))) + 1}"
        if self.released:
            Path(name).mkdir()
            return self.released / name
        return shutil.copytree(dataset, name)

    def take_over(self, dataset, source=None):
        """Go on with the dataset that the release wrote, in place of the checkout's own.

        That dataset knows the release's copy of `source`, so both sides touch their own.
        """
        if source:
            for path in Path(source).rglob("*"):
                path.touch()
        kept = self.releases_copy(dataset)
        shutil.rmtree(dataset, ignore_errors=True)
        shutil.copytree(kept, dataset)

    def repeat(self, name, dataset, source, /, **options):
        """Repeat a `build` or an `add` on the release's dataset, and then with touched files.

        The source must stay as it is for the rest of the case.
        """
        kept, untouched = self.releases_copy(dataset), (self.released or Path()) / source
        touched = Path("touched", untouched.name)
        touched.parent.mkdir()
        if untouched.is_dir():
            shutil.copytree(untouched, touched, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(untouched, touched)
        for how, path in (("again", untouched), ("with touched files", touched)):
            shutil.copytree(kept, "again")
            arguments = (path, "again") if name == "build" else ("again", path)

            def repeated(arguments=arguments):
                before = shards_of("again")
                result = run_quietly(name, *arguments, **options)
                return {
                    "changes": result.changes,
                    "shards_written": result.shards_written,
                    "has the same shards": shards_of("again") == before,
                    "problems": result.problems,
                    "verifies": cocoshard.verify("again", workers=1, quiet=True).ok,
                }

            self.attempt(f"{name} {how}, on the release's {dataset}", repeated)
            shutil.rmtree("again")
        for folder in Path("touched").glob("**/"):
            folder.chmod(0o755)
        shutil.rmtree("touched")


def record(name, output, released):
    """Run a case in a folder that takes the case's name only once it is complete."""
    output.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=".partial-", dir=output))
    recorder = Recorder(None if output == released else released / name)
    os.chdir(folder)
    try:
        CASES[name](recorder)
    except Exception:
        if not recorder.released:
            raise
        recorder.see("the case stopped", traceback.format_exc(limit=-1))
    text = json.dumps(recorder.seen).replace(str(folder), "<case>")
    Path("seen.json").write_text(text.replace(str(released / name), "<case>"))
    os.chdir(output)
    try:
        folder.rename(name)
    except OSError:  # Another run was quicker.
        shutil.rmtree(folder, ignore_errors=True)


def main(root, output, released, *names):
    assert Path(cocoshard.__file__).is_relative_to(root), f"{cocoshard.__file__} was imported"
    warnings.simplefilter("ignore")
    logging.disable()
    for name in names:
        with redirect_stdout(sys.stderr):
            record(name, Path(output), Path(released))
        print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
