"""The interactive chat of `pyllm run`."""

import contextlib
import re
import sys

from pyllm.cli.replies import Replier
from pyllm.cli.terminal import note
from pyllm.errors import ContextFullError, Error

_HELP = """\
/clear        start a new conversation
/system TEXT  start a new conversation with this system message, or with none
/undo         forget the last message and its reply
/exit         leave, as Ctrl-D does
Ctrl-C stops a reply. End a line with \\ to continue it."""

# A message may start with a path, such as /etc/hosts.
_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)


class Chat:
    def __init__(self, replier: Replier, opening: list[dict[str, str]]) -> None:
        self._replier = replier
        self._opening = opening
        self._turns: list[dict[str, str]] = []

    def run(self) -> None:
        # A bad option or template should end the command now, and not fail every message.
        trial = self._replier.sampling | {"max_tokens": 0}
        self._replier.model.chat([*self._opening, {"role": "user", "content": "."}], **self._replier.template, **trial)
        _enable_editing()
        note("Type a message, /help for commands, or Ctrl-D to leave.")
        while True:
            try:
                line = _read_message()
                if command := _COMMAND.fullmatch(line.strip()):
                    if command[1] in ("exit", "quit", "bye"):
                        return
                    self._obey(command[1], command[2])
                elif line.strip():
                    self._send(line)
            except KeyboardInterrupt:
                note("")
            except EOFError:
                note("")
                return

    def _obey(self, command: str, text: str | None) -> None:
        match command, text:
            case "system", _:
                self._opening, self._turns = [{"role": "system", "content": text}] if text else [], []
                note("Started a new conversation.")
            case "clear", None:
                self._turns = []
                note("Started a new conversation.")
            case "undo", None:
                note("Forgot the last message and its reply." if self._turns else "There is nothing to undo.")
                del self._turns[-2:]
            case "help" | "?", None:
                print(_HELP, file=sys.stderr)
            case _:
                note(f"error: /{command}{' with text' if text else ''} is not a command; /help lists them")

    def _send(self, text: str) -> None:
        message = {"role": "user", "content": text}
        try:
            self._replier.answer([*self._opening, *self._turns, message])
        except ContextFullError as error:
            note(f"error: {error}; the message was not added, and /undo or /clear makes room")
            return
        except Error as error:
            note(f"error: {error}")
            return
        except KeyboardInterrupt:
            # What was shown stays in the conversation, so that the next message can refer to it.
            if not self._replier.text:
                raise
        self._turns += [message, {"role": "assistant", "content": self._replier.text}]
        note("")


def _enable_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline  # Importing it gives `input` editing and history.

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines stay one message.


def _read_message() -> str:
    lines = [_read_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], _read_line(". ")
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would write it among the replies.
    return input()
