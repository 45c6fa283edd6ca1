import signal

import pytest

import pyllm


@pytest.fixture
def chat(cli, path, monkeypatch):
    """Types lines, and returns the result and the conversations that reached the model, as (role, content)."""
    sent, original = [], pyllm.Model.chat

    def record(model, messages, **options):
        if options.get("stream"):
            sent.append([(message["role"], message["content"]) for message in messages])
        return original(model, messages, **options)

    monkeypatch.setattr(pyllm.Model, "chat", record)

    def run(lines, *flags):
        typed = "".join(f"{line}\n" for line in lines).encode()
        return cli("run", path, "--temp", 0, "-n", 4, "-t", 1, *flags, stdin=typed, terminal=["stdin"]), sent

    return run


def test_the_conversation_grows_and_only_replies_reach_stdout(chat, model):
    first = model.chat([{"role": "user", "content": "one"}], temperature=0, max_tokens=4).text
    result, sent = chat(["one", "", "two\\", "lines"])
    assert sent == [[("user", "one")], [("user", "one"), ("assistant", first), ("user", "two\nlines")]]
    assert result.out.startswith(first)
    assert result.status == 0


def test_commands(chat):
    lines = ["a", "/undo", "b", "/clear", "c", "/system New.", "/typo", "/help", "/etc/hosts is?", "/exit", "unread"]
    result, sent = chat(lines, "--system", "Old.")
    assert sent[:3] == [[("system", "Old."), ("user", text)] for text in "abc"]
    assert sent[3:] == [[("system", "New."), ("user", "/etc/hosts is?")]]
    assert "/typo is not a command" in result.err
    assert "forget the last message" in result.err


def test_the_chat_survives_a_full_context(chat):
    result, sent = chat(["x" * 100, "short"], "-c", 64)
    assert "n_ctx=64; the message was not added" in result.err
    assert sent[1] == [("user", "short")]
    assert result.out


def test_a_bad_option_ends_the_chat_before_it_starts(chat):
    assert "top_p" in chat(["one"], "--top-p", 2)[0].error


def test_on_a_terminal(spawn, path, terminal):
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal.theirs)
    endless = "--ignore-eos", "-c", 1 << 20, "--rope-scale", 2048, "--temp", 9, "--top-k", 0, "--seed", 1
    process = spawn("run", path, *endless, "-t", 1, "-v", **streams)
    terminal.expect(b"Ctrl-D to leave")
    terminal.expect(b"> ")
    terminal.type(b"/hep\x1b[Dl\r")  # The left arrow.
    terminal.expect(b"forget the last message")
    terminal.expect(b"> ")
    terminal.type(b"\x1b[A\r")  # The up arrow.
    terminal.expect(b"forget the last message")
    terminal.expect(b"> ")
    terminal.type(b"Hello\r")
    terminal.expect(b"prompt tokens:")
    terminal.expect(b"\n")
    terminal.expect(b"a")

    process.send_signal(signal.SIGINT)
    terminal.expect(b"\r\n\r\n")
    terminal.expect(b"> ")
    terminal.type(b"/undo\r")
    terminal.expect(b"Forgot the last message")  # So the part of the reply was kept.
    terminal.expect(b"> ")
    terminal.type(b"\x04")
    assert process.wait() == 0
