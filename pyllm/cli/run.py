"""`pyllm run`."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pyllm.cli import inputs
from pyllm.cli.adapters import Adapters
from pyllm.cli.chat import Chat
from pyllm.cli.drafts import Drafts
from pyllm.cli.messages import read_messages
from pyllm.cli.options import Loading, Source
from pyllm.cli.replies import Replier
from pyllm.cli.sampling import Sampling
from pyllm.cli.template import Template
from pyllm.cli.terminal import note
from pyllm.errors import ArgumentError, UnsupportedError


def run(
    *,
    source: Source,
    prompt: Annotated[str | None, Argument(metavar="PROMPT", help="It follows any piped text or file.")] = None,
    flagged_prompt: Annotated[str | None, Option("--prompt", "-p", help="The prompt, as an option.")] = None,
    file: Annotated[Path | None, Option("--file", "-f", help="Read the prompt from a file.")] = None,
    messages: Annotated[Path | None, Option(metavar="FILE", help="A conversation to continue, as JSON.")] = None,
    raw: Annotated[bool, Option("--raw", "-no-cnv", help="Continue the text, without the chat template.")] = False,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show the prompt's tokens and timings.")] = False,
    template: Template,
    sampling: Sampling,
    adapters: Adapters,
    drafts: Drafts,
    loading: Loading,
) -> None:
    """Answer a prompt or, without one, chat."""
    if source.flagged and prompt is None:  # With -m, the first argument is the prompt.
        prompt, source = source.positional, dataclasses.replace(source, positional=None)
    name = source.name
    if prompt is not None and flagged_prompt is not None:
        raise ArgumentError("give the prompt either as an argument or with -p")
    if raw and (template.is_given or messages):
        raise ArgumentError(
            "--raw uses no chat template, so it cannot take --system, --messages, --chat-template or --template-arg"
        )
    template_options, options = template.read(), sampling.read()
    earlier = read_messages(messages) if messages else []
    awaits_reply = bool(earlier) and earlier[-1]["role"] not in ("system", "assistant")
    text = _gather(flagged_prompt if prompt is None else prompt, file, is_optional=awaits_reply)
    opening = [*template.opening, *earlier]
    if raw and text is None:
        raise ArgumentError("--raw needs a prompt to continue")

    started = time.perf_counter()
    with loading.load(source) as model, contextlib.ExitStack() as stack:
        if not model._generates:
            raise UnsupportedError(f"this {model.architecture} model does not generate text; use `pyllm embed`")
        # Models with an encoder take instructions as they are, and have no template.
        raw |= model._has_encoder and not (template.is_given or messages)
        options["lora"] = adapters.load(model) or None
        options |= drafts.load(loading, stack)
        if verbose:
            note(f"loaded {name} in {time.perf_counter() - started:.2f} s, with a context of {model.n_ctx} tokens")
        replier = Replier(model, options, template_options, verbose)
        if text is None:
            Chat(replier, opening).run()
        elif raw:
            replier.complete(text)
        else:
            replier.answer([*opening, {"role": "user", "content": text}] if text else opening)


def _gather(prompt: str | None, file: Path | None, *, is_optional: bool) -> str | None:
    """The whole prompt, or None if a person is there to type one."""
    if prompt is None and file is None and not is_optional and inputs.is_interactive():
        return None
    from_file = inputs.read_file(file) if file else ""
    if (text := "\n\n".join(filter(None, [inputs.read_piped(), from_file, prompt]))) or is_optional:
        return text
    raise ArgumentError("the prompt is empty; give one as an argument or through a pipe, or chat from a terminal")
