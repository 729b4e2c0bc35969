"""The config, tokenizer, chat template and stop tokens that a `Session` saves and exports with."""

from headrace.checkpoint.formats.manifest import Manifest
from headrace.checkpoint.formats.small_files import gather_small_files
from headrace.checkpoint.read.source import VOCABULARIES, stop_tokens_in
from headrace.data.chat.finding import find_template
from headrace.data.encoding import Encoder
from headrace.data.forms.kinds import Chat
from headrace.data.read.files import Place
from headrace.train.setup import Setup


def _template_of(checkpoint: Manifest | None) -> str | None:
    file = checkpoint.folder / "chat_template.jinja" if checkpoint else None
    return find_template(str(file)) if file and file.is_file() else None


def _template_stop_tokens(setup: Setup, template: str | None) -> tuple[int, ...]:
    """Those that end an answer in the template. Settings that it does not read are refused, as in a run."""
    options = setup.options
    assert options.template_date is not None
    vocab_size = setup.model.spec.vocab_size
    encoder = Encoder(setup.source.tokenizer, vocab_size, options.template_date, template, options.chat_template_kwargs)
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    return encoder.chats([Chat(Place("The Session's chat template"), messages)])[0].stop_tokens


def session_files(setup: Setup, checkpoint: Manifest | None) -> dict[str, bytes]:
    """A checkpoint's tokenizer files and stop tokens are kept. The options' template is laid over them."""
    options = setup.options
    stop_tokens = setup.adapter.folder.stop_tokens if setup.adapter else []
    if checkpoint:
        stop_tokens += stop_tokens_in(checkpoint.folder)
    template = find_template(options.chat_template)
    defaults = options.chat_template_kwargs
    if setup.source.tokenizer_files.keys() & VOCABULARIES and (template or defaults):
        stop_tokens += _template_stop_tokens(setup, template or _template_of(checkpoint))
    return gather_small_files(
        setup.source, options.dtype, stop_tokens, template, defaults, checkpoint.folder if checkpoint else None
    )
