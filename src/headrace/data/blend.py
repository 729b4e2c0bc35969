"""All entries of --data or --eval-data: records, which load.py tokenises and packs, and .bin corpora, read in place."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from headrace.base.sharing import Sharing
from headrace.config import Options
from headrace.config.checks import check_lists
from headrace.data.cache.folder import Cache, OnProgress, cache_root
from headrace.data.images.reader import ImageReader
from headrace.data.load import Data, GetTokenizer
from headrace.data.packing.joined import JoinedRows, Part
from headrace.data.packing.mapped import MappedCorpus, MappedRows
from headrace.data.packing.mixture import Mixture, mixture_of_data, mixture_of_eval_data
from headrace.data.packing.sequences import Rows
from headrace.data.read.megatron import Shard
from headrace.data.read.notes import Notes, Skipped
from headrace.data.read.sources import MEGATRON, DataSource, find_sources, short_names
from headrace.errors import UserError

_PROBES = 1024  # stretches of the .bin files that a start reads, in all
_LEAST_PROBES = 4  # in each file


def open_data(
    options: Options,
    vocab_size: int,
    tokenizer: GetTokenizer,
    progress: OnProgress | None = None,
    training: bool = True,
    sharing: Sharing | None = None,
    images: ImageReader | None = None,
) -> tuple["Blend", "Blend | None"]:
    """--data and --eval-data. A wrong name or a damaged index in either is refused before anything is tokenised."""
    check_lists(options)
    trained = mixture_of_data(options)
    held = mixture_of_eval_data(options)
    blend = partial(
        Blend, options=options, vocab_size=vocab_size, tokenizer=tokenizer, progress=progress, images=images
    )
    other = blend(held, evaluating=True, sharing=sharing) if held.names else None
    evaluating = not (training or options.eval_split)  # A split is that of the files which training read.
    return blend(trained, split=options.eval_split, evaluating=evaluating, sharing=sharing), other


class Blend:
    """The entries of `mixture`, of which the fraction `split` is held out.

    All records are packed together, so that they fill each other's rows, unless each entry has a share.
    """

    def __init__(
        self,
        mixture: Mixture,
        options: Options,
        vocab_size: int,
        tokenizer: GetTokenizer,
        progress: OnProgress | None = None,
        split: float | None = None,
        evaluating: bool = False,
        sharing: Sharing | None = None,
        images: ImageReader | None = None,
    ) -> None:
        self._mixture = mixture
        self._options = options
        self._split = split
        self._per_row = None if evaluating else options.examples_per_row  # Evaluation fills its rows anyway.
        self._passed_over = Notes()
        self._sources = find_sources(mixture.names, self._passed_over, evaluating)
        self._leaks = self._find_leaks() if split else []
        files: dict[int, list[DataSource]] = defaultdict(list)  # by entry
        for source in self._sources:
            files[source.number].append(source)
        mapped = [entry for entry in range(len(mixture.names)) if self._is_mapped(entry, files[entry])]
        others = tuple(sorted(set(range(len(mixture.names))).difference(mapped)))

        probes = max(_PROBES // max(sum(len(files[entry]) for entry in mapped), 1), _LEAST_PROBES)
        self._corpora = {
            entry: MappedCorpus(mixture.names[entry], [Shard(file.path, vocab_size, probes) for file in files[entry]])
            for entry in mapped
        }
        self._records: dict[tuple[int, ...], Data] = {}
        for entries in [(entry,) for entry in others] if mixture.shares else [others]:
            own = [replace(file, number=number) for number, entry in enumerate(entries) for file in files[entry]]
            if own:
                found = own, self._passed_over
                part = mixture.part(entries)
                self._records[entries] = Data(
                    part, options, vocab_size, tokenizer, progress, split, found, sharing, images
                )

    @property
    def records(self) -> list[Data]:
        return list(self._records.values())

    @property
    def corpora(self) -> list[MappedCorpus]:
        return list(self._corpora.values())

    @property
    def cache(self) -> Cache:
        """A folder of the data cache. With .bin files alone it is never made."""
        return self.records[0].cache if self._records else Cache(cache_root(self._options.data_cache) / "unused")

    @property
    def skipped(self) -> list[Skipped]:
        """Every record that --skip-invalid leaves out."""
        return [record for data in self.records for record in data.skipped]

    def pack(self, shaped: Options, held: bool = False, dense: bool = False) -> Rows:
        """The sequences of the length in `shaped`. `dense` ones are for evaluation: full, with each example once."""
        parts = [Part(data.pack(shaped, held, dense), entries) for entries, data in self._records.items()]
        for entry, corpus in self._corpora.items():
            stream = corpus.stream(self._split, self._options.seed, held)
            parts.append(Part(MappedRows(corpus, stream, shaped.sequence_length), (entry,)))
        rows = parts[0].rows
        if self._corpora or self._mixture.shares:
            parts.sort(key=lambda part: part.entries)
            shares = () if dense else self._mixture.shares
            rows = JoinedRows(parts, short_names(self._mixture.names), shares, self._passed_over.sentences())
        rows.report.warnings.extend(self._leaks if held else [])
        return rows

    def pack_eval(self, other: "Blend | None", shaped: Options) -> Rows | None:
        """The evaluation sequences: those of `other` if there is one, or else those that are held out, if any."""
        if other is None:
            return self.pack(shaped, held=True, dense=True) if self._split else None
        rows = other.pack(shaped, dense=True)
        trained = {os.path.realpath(source.path) for source in self._sources}
        both = [source.name for source in other._sources if os.path.realpath(source.path) in trained]
        if both:
            rows.report.warnings.append(
                f"{both[0]} is also in --data, so its loss is that of data which was trained on."
            )
        return rows

    def _find_leaks(self) -> list[str]:
        """Refuses a file that is given twice. A run that has a checkpoint rests on its data, and gets a warning."""
        counts = Counter(os.path.realpath(source.path) for source in self._sources)
        twice = [source.name for source in self._sources if counts[os.path.realpath(source.path)] > 1]
        if not twice:
            return []
        leak = (
            f"{twice[0]} is in --data more than once, so --eval-split would hold out examples that are trained on. "
            "Name it once with a weight in --data-weights or a share in --data-shares, or give --eval-data."
        )
        if not (self._options.resume and any(Path(self._options.output_dir).glob("checkpoint-*"))):
            raise UserError(leak)
        return [leak]

    def _is_mapped(self, entry: int, files: list[DataSource]) -> bool:
        """True if the entry is a corpus of .bin files. It refuses what cannot apply to the entry."""
        mixture = self._mixture
        options = self._options
        name = mixture.names[entry]
        if mixture.shares and not files:
            raise UserError(f"{name} has a share, and its files belong to another entry of --data. Name them once.")
        records = [file.name for file in files if file.kind != MEGATRON]
        if len(records) == len(files):
            return False
        if records:
            raise UserError(
                f"{name} holds .bin files and also {records[0]}, which may be the same text. "
                "Choose with a pattern that ends in '*.bin', or give the two kinds as entries of their own."
            )
        unfit = {
            f"--objective {options.objective} needs records. Give those instead": options.objective != "sft",
            "--data-weights repeats records. Mix it with --data-shares": _sets(mixture.weights, entry, 1),
            "--data-samples draws records. Give it `all`, or a --token-budget": _sets(mixture.samples, entry, "all"),
            "it has no fields to name. Give it `auto`": _sets(mixture.fields, entry, "auto"),
            "--examples-per-row would leave its rows unfilled. Leave that out": self._per_row,
        }
        for reason, applies in unfit.items():
            if applies:
                raise UserError(f"{name} is a corpus in .bin files, and {reason}.")
        return True


def _sets(values: Sequence[object], entry: int, default: object) -> bool:
    """True if a list with a value for each entry asks anything of this one."""
    return bool(values) and values[entry] != default
