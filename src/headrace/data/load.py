"""From data files to packed sequences: read, tokenise, split, fit, pack. The tokens and the packing are cached."""

import datetime
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.base.sharing import Sharing
from headrace.config import Options
from headrace.data.cache.archive import Archive, ArchiveWriter
from headrace.data.cache.folder import Cache, OnProgress, cache_root
from headrace.data.cache.keys import data_key, key, template_key, tokenizer_key
from headrace.data.chat.template import find_template
from headrace.data.images.reader import ImageReader
from headrace.data.images.stored import FileList, ImageWriter
from headrace.data.packing.fitting import Fit
from headrace.data.packing.mixture import Mixture, describe_shares
from headrace.data.packing.pairs import PairFit, pair_sizes
from headrace.data.packing.sequences import DataReport, Measures, PackedSequences
from headrace.data.read.notes import Notes, Skipped, counted, describe_skipped
from headrace.data.read.sources import DataSource, find_sources, short_names
from headrace.data.schemas.kinds import Record, Text, TokenIds, images_of, sides_of
from headrace.data.schemas.records import read_records
from headrace.data.tokenize.corpus import Corpus, StoredBatch, write_corpus
from headrace.data.tokenize.documents import SPAN
from headrace.data.tokenize.encoder import Encoder
from headrace.data.tokenize.workers import tokenize_records
from headrace.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_LISTED = 10_000
_WITH_IMAGES = "+images"  # in the name of a corpus
GetTokenizer = Callable[[], "PreTrainedTokenizerBase"]  # It is called only if a record holds text.


class Data:
    """The examples of `mixture`, of which the fraction `split` is held out. Making one only checks and names them."""

    def __init__(
        self,
        mixture: Mixture,
        options: Options,
        vocab_size: int,
        tokenizer: GetTokenizer,
        progress: OnProgress | None = None,
        split: float | None = None,
        found: tuple[list[DataSource], Notes] | None = None,
        sharing: Sharing | None = None,
        images: ImageReader | None = None,
    ) -> None:
        """`found` has the entries' files and the notes on those passed over, if the caller has looked for them."""
        self._files = mixture.names
        self._options = options
        self._vocab_size = vocab_size
        self._split = split
        self._sharing = sharing
        self._images = images  # None if the model takes none.
        self._mixture = mixture
        self._readings = mixture.readings(options)
        self._get_tokenizer = tokenizer
        self._passed_over = found[1] if found else Notes()
        self._sources = found[0] if found else find_sources(mixture.names, self._passed_over)
        self._stamps = [source.stamp() for source in self._sources]
        self._template = find_template(options.chat_template)
        self._date = options.template_date or datetime.date.today()
        folder = cache_root(options.data_cache) / data_key(self._sources, self._readings, vocab_size, bool(images))
        self.cache = Cache(folder, progress)
        self._corpus: Corpus | None = None
        self.context: int | None = None  # The model's context length. --skip-invalid drops answers beyond it.

    @property
    def corpus(self) -> Corpus:
        # Python 3.11's cached_property would make every other thread's data wait for this.
        self._corpus = self._corpus or self._load_corpus()
        return self._corpus

    def _load_corpus(self) -> Corpus:
        corpus = Corpus(self.cache.fetch(self._find_tokens, self._write_tokens), self._images)
        sharing = self._sharing
        if corpus.prefers and sharing:
            name = f"{key(corpus.checksum, repr(sharing))}.rows"

            def write(writer: ArchiveWriter, _: OnProgress) -> str:
                writer.append("pair_sizes", pair_sizes(corpus, sharing))
                writer.finish({})
                return name

            corpus.pair_sizes = self.cache.fetch(lambda: name, write).array("pair_sizes", np.int64)
        return corpus

    @property
    def sampled(self) -> np.ndarray:
        """A mask of the examples that are used at all."""
        return self._mixture.sample(self.corpus, ~self._beyond_context, self._options.seed)

    @property
    def _length_limit(self) -> int | None:
        """The length limit of --skip-invalid. Pairs ignore --seq-len here, since theirs may exceed the context."""
        if not self._options.skip_invalid or self.context is None:
            return None
        return self.context if self.corpus.prefers else max(self.context, self._options.seq_len or 0)

    @property
    def _beyond_context(self) -> np.ndarray:
        """A mask of all examples of the records that --skip-invalid leaves out for their length."""
        corpus = self.corpus
        if self._length_limit is None:
            return np.zeros(len(corpus.entries), dtype=bool)
        too_long = corpus.answered & (corpus.entries["length"] > self._length_limit)
        return np.isin(corpus.records, corpus.records[too_long])

    @property
    def skipped(self) -> list[Skipped]:
        """Every record that --skip-invalid leaves out."""
        firsts = np.flatnonzero(self._beyond_context & (self.corpus.entries["part"] == 0))
        cause = f"the record has more tokens than the model's context of {self.context or 0:,}"
        return self.corpus.skipped + [{"place": str(self.corpus.place(first)), "cause": cause} for first in firsts]

    def fit(self, seq_len: int, held: bool = False, weighted: bool = True) -> Fit:
        chosen = self.sampled
        seed = self._options.seed
        corpus = self.corpus
        if self._split:
            corpus, chosen = self._mixture.split(corpus, chosen, self._split, seed, held)
        copies = self._mixture.copies(corpus, chosen, seed) if weighted and not held else chosen
        fit = (PairFit if corpus.prefers else Fit)(corpus, copies, seq_len)
        if not fit.documents:
            part = "what --eval-split holds out of " if held else ""
            reasons = " ".join(self.notes + fit.notes + fit.warnings)
            raise UserError(f"There is no target in {part}{', '.join(self._files)}. {reasons}")
        return fit

    @property
    def notes(self) -> list[str]:
        return self._passed_over.sentences() + self.corpus.notes + describe_skipped(self.skipped)

    def shared_tokens(self, seq_len: int, most_per_row: int | None) -> int:
        """The tokens that sharing saves in training sequences of that shape."""
        if self._sharing is None or not self.corpus.answered.any():
            return 0
        return int(self._packing(seq_len, most_per_row, held=False, dense=False).array("shared", np.int64).sum())

    def _packing(self, seq_len: int, most_per_row: int | None, held: bool, dense: bool) -> Archive:
        seed = self._options.seed
        most = None if dense else most_per_row
        mixing = self._mixture.samples, () if dense else self._mixture.weights
        split = self._split, held, self._mixture.is_part
        limits = seq_len, most, self._length_limit, repr(self._sharing), self._image_settings
        name = f"{key(self.corpus.checksum, seed, split, mixing, limits)}.rows"

        def write(writer: ArchiveWriter, _: OnProgress) -> str:
            fit = self.fit(seq_len, held, weighted=not dense)
            rows = fit.pack(seed, most, self._sharing)
            forms = ", ".join(f"{counted(count, 'example')} ({form})" for form, count in fit.forms.items())
            writer.append("spans", rows.documents.spans)
            writer.append("documents_per_row", rows.documents_per_sequence)
            writer.append("shared", rows.shared)
            if rows.pairs is not None:
                writer.append("pairs", rows.pairs)
            names = ", ".join(f"`{name}`" for name in self.corpus.unread)
            unread = f". Not read: {names}" if names else ""
            facts: dict[str, Any] = {"measures": rows.measures._replace(summary=f"{forms}: {rows.summary}{unread}")}
            facts["largest_tree"] = rows.largest_tree
            facts["conversions"] = fit.conversions
            facts["truncations"] = {"warnings": fit.truncations, "examples": self._too_long(fit, seq_len)}
            writer.finish(facts | {"notes": fit.notes, "warnings": fit.warnings, "stop_tokens": fit.stop_tokens})
            return name

        return self.cache.fetch(lambda: name, write)

    def pack(self, shaped: Options, held: bool = False, dense: bool = False) -> PackedSequences:
        """Packs sequences of the length in `shaped`. `dense` ones are for evaluation: full, with each example once."""
        seq_len = shaped.sequence_length
        archive = self._packing(seq_len, shaped.examples_per_row, held, dense)
        documents = self.corpus.documents(archive.array("spans", SPAN))
        facts = archive.facts
        measured = Measures(*facts["measures"])
        per_row = archive.array("documents_per_row", np.int64)
        rows = PackedSequences(documents, per_row, seq_len, archive.array("shared", np.int64), self._sharing, measured)
        rows.largest_tree = facts["largest_tree"]
        rows.stop_tokens = facts["stop_tokens"]
        if self.corpus.prefers:
            rows.rejected = self.corpus.rejected[self.corpus.examples_of(documents)]
            rows.pairs = archive.array("pairs", np.int64)
        if dense or self._mixture.samples or self._mixture.weights:
            rows.source_names = short_names(self._files)
            rows.sources = self.corpus.sources[self.corpus.examples_of(documents)] if self._files[1:] else None
        notes = self.notes + facts["notes"]
        rows.report = DataReport(
            notes=notes,
            conversions=facts["conversions"],
            warnings=self.cache.take_warnings() + notes + facts["warnings"],
            truncations=facts["truncations"],
            skipped=self.skipped,
            shares=[] if dense else describe_shares(rows),
        )
        return rows

    def _too_long(self, fit: Fit, seq_len: int) -> list[dict[str, Any]]:
        lengths = self.corpus.needed_lengths
        examples = np.flatnonzero(fit.chosen & self.corpus.answered & (lengths > seq_len))[:_MOST_LISTED].tolist()
        return [{"place": str(self.corpus.place(example)), "tokens": int(lengths[example])} for example in examples]

    @property
    def _image_settings(self) -> str | None:
        return self._images.decoder.settings_key if self._images and self.corpus.images else None

    @cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._get_tokenizer()

    @cached_property
    def _encoder(self) -> Encoder:
        settings = self._options.chat_template_kwargs
        return Encoder(self._tokenizer, self._vocab_size, self._date, self._template, settings)

    def _tokens_name(self, holds: str, files: FileList | None) -> str:
        """The corpus's file name. Ids depend on no tokenizer, and plain text only on the template's turn format."""
        keys = [] if holds == "ids" else [tokenizer_key(self._tokenizer)]
        if holds == "text":
            keys.append(key(self._encoder.text_facts))
        if holds == "chats":
            keys.append(template_key(self._template or self._tokenizer.chat_template, self._date))
        if files and self._images:
            holds += _WITH_IMAGES
            keys.append(key(self._images.facts, files.state))
        return f"{holds}-{key(keys)}.tokens"

    def _find_tokens(self) -> str | None:
        """The corpus's file name, if any earlier build tells what these files hold."""
        earlier = next(self.cache.folder.glob("*-*.tokens"), None)
        holds, has_images, _ = earlier.name.partition("-")[0].partition(_WITH_IMAGES) if earlier else ("", "", "")
        files = FileList.load(self.cache) if has_images else None
        return self._tokens_name(holds, files) if holds and (files or not has_images) else None

    def _list_skipped(self, notes: Notes, with_examples: set[str]) -> list[Skipped]:
        """The skipped records, in file order. It raises if a file has several and yields no example."""
        order = {source.name: index for index, source in enumerate(self._sources)}
        refused = sorted(notes.refused, key=lambda item: (order.get(item[0].file, 0), item[0].line or 0))
        counts = Counter(place.file for place, _ in refused)
        for place, cause in refused:
            if counts[place.file] > 1 and place.file not in with_examples:
                raise place.fault(
                    f"{cause}. --skip-invalid would leave nothing of this file. Run without it to see the remedy."
                )
        return [{"place": str(place), "cause": cause} for place, cause in refused]

    def _write_tokens(self, writer: ArchiveWriter, progress: OnProgress) -> str:
        seen: set[type] = set()
        notes = Notes(self._options.skip_invalid)
        tokenising = Notes()  # Apart, so that the account does not depend on how far workers lag behind reading.

        files = FileList()

        def records() -> Iterator[Record]:
            for source in self._sources:
                reading = self._readings[source.number]
                for record in read_records(source, reading, self._vocab_size, notes, bool(self._images)):
                    files.note(image for side in sides_of(record) for image in images_of(side))
                    seen.update(map(type, sides_of(record)))
                    yield record

        def chunks() -> Generator[StoredBatch, None, None]:
            batches = tokenize_records(records(), lambda: self._encoder, self._images, notes.skip_invalid)
            with closing(batches):
                for chunk, left_out in batches:
                    tokenising.merge(left_out)
                    yield chunk

        with closing(chunks()) as stored, closing(ImageWriter(self.cache.folder)) as images:
            kinds = write_corpus(writer, stored, images, progress)
        notes.merge(tokenising)
        skipped = self._list_skipped(notes, {dict(kind.origin)["file"] for kind in kinds})
        writer.finish({"kinds": kinds, "notes": notes.sentences(), "unread": sorted(notes.unread), "skipped": skipped})
        for source, stamp in zip(self._sources, self._stamps, strict=True):
            if source.stamp() != stamp:
                raise UserError(f"{source.name} changed while it was read. Start again once it is complete.")
        if files.has_images:
            files.save(self.cache)
        holds = "chats" if seen - {TokenIds, Text} else "text" if "_encoder" in vars(self) else "ids"
        return self._tokens_name(holds, files if files.has_images else None)
