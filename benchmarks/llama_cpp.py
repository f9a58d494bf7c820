"""Runs a peer's server, llama.cpp's or that of its fork ik_llama.cpp, for as long as a benchmark needs it."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.launch import Launched, NotStarted, free_port, running

CONTEXT_FOR_EACH_CLIENT = 1280
# The fork needs --jinja to use the file's chat template, and would drop a long prompt's tokens in silence.
# A slot keeps its last prompt either way. Copies of older ones would only cost time and memory, since no
# workload repeats a document.
COMMON_FLAGS = "--host 127.0.0.1 --jinja --no-context-shift --cache-ram 0"


class Peer(NamedTuple):
    name: str
    own_flag: str
    """A flag that only this peer's `--help` has, which tells the two llama-server programs apart."""
    settings: dict[str, str]
    drafts_in_batches: bool

    def flags(self, setting: str, clients: int) -> str | None:
        """Returns the peer's flags for a setting, or None if it has none for so many clients."""
        flags = self.settings.get(setting)
        if clients > 1 and not self.drafts_in_batches and "--spec-type" in (flags or ""):
            return None
        return flags


_NGRAM_MOD = (
    "--spec-type ngram-mod --spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 8"
)
LLAMA_CPP = Peer(
    "llama.cpp",
    "--no-repack",
    {
        "plain": "",
        "kv-unified": "--kv-unified",
        "no-flash": "--kv-unified --flash-attn off",
        "ngram-mod": _NGRAM_MOD,
        "kv-unified-ngram-mod": f"--kv-unified {_NGRAM_MOD}",
        "ngram-simple": "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 6",
    },
    drafts_in_batches=True,
)
_IK_NGRAM_MOD = "--spec-type ngram-mod:ngram_size_n=3,n_min=1,n_max=8"
IK_LLAMA_CPP = Peer(
    "ik_llama.cpp",
    "--run-time-repack",
    {
        "ik-plain": "",
        "ik-rtr": "-rtr",
        "ik-rtr-no-flash": "-rtr --no-flash-attn",
        "ik-ngram-mod": _IK_NGRAM_MOD,
        "ik-rtr-ngram-mod": f"-rtr {_IK_NGRAM_MOD}",
        "ik-rtr-suffix": "-rtr --spec-type suffix:suffix_min_match_len=2,n_min=1,n_max=8",
    },
    drafts_in_batches=False,
)
PEERS = (LLAMA_CPP, IK_LLAMA_CPP)
SETTINGS = [setting for peer in PEERS for setting in peer.settings]


@cache
def identify(binary: Path) -> Peer:
    usage = subprocess.run([binary.absolute(), "--help"], capture_output=True, text=True, errors="replace")
    found = [peer for peer in PEERS if peer.own_flag in usage.stdout + usage.stderr]
    if len(found) != 1:
        raise SystemExit(f"{binary} is not the llama-server of a recent llama.cpp or ik_llama.cpp.")
    return found[0]


@contextmanager
def launch_peer(
    binary: Path, gguf: Path, setting: str, clients: int, threads: int, context: int = CONTEXT_FOR_EACH_CLIENT
) -> Iterator[Launched]:
    peer, port = identify(binary), free_port()
    if (own_flags := peer.flags(setting, clients)) is None:
        raise SystemExit(f"{peer.name} has no setting {setting} for {clients} clients.")
    flags = f"--port {port} -t {threads} -tb {threads} -np {clients} -c {clients * context}"
    # The fork writes llama.log into its working directory.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [binary.absolute(), "-m", gguf.absolute(), *f"{flags} {COMMON_FLAGS} {own_flags}".split()]
        process = psutil.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            with running(Launched(f"http://127.0.0.1:{port}", process)) as server:
                yield server
        except NotStarted:
            log.seek(0)
            raise NotStarted(f"{peer.name} did not start:\n{''.join(log.readlines()[-5:])}") from None


def instruction_sets(binary: Path, gguf: Path) -> str:
    """Returns the instruction sets that a peer was built for, and exits if it has no vector ones."""
    command = [
        binary.absolute(),
        "-m",
        gguf.absolute(),
        "--host",
        "127.0.0.1",
        "--port",
        str(free_port()),
        "--verbose",
    ]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with (
        tempfile.TemporaryDirectory() as folder,
        psutil.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, **output) as process,
    ):
        info = next((line for line in process.stdout if "system_info" in line), "")
        process.kill()
    found = re.findall(r"\b([A-Z][A-Z0-9_]+) = 1\b", info)
    if not {"AVX2", "NEON"} & set(found):
        raise SystemExit(f"{binary} is not compiled for this machine: build it with -DGGML_NATIVE=ON.")
    return " ".join(found)
