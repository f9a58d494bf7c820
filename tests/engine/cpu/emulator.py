"""The kernels, built for Arm and run under qemu-user, in place of a library that cffi has opened."""

import os
import shlex
import struct
import subprocess
import threading
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from formwork.engine.cpu import compiler

# The stack is that of a thread on macOS.
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-s", "512k")
CROSS_GCC = "aarch64-linux-gnu-gcc"
PROGRAMS = (QEMU[0], CROSS_GCC, "clang")
MARGIN = 4 << 30


class Target(NamedTuple):
    compiler: str
    cpu_flag: str
    emulated_cpu: str
    """qemu refuses the instructions that this one lacks."""


def cross_compile(target, sources, flags):
    """The path of a library that is built as on an Arm machine, with its CPU named."""
    with patch.dict(os.environ, CC=target.compiler), patch.object(compiler, "NATIVE", target.cpu_flag):
        return compiler.load_compiled([*sources, compiler.KERNELS / "team.c"], flags, str)


class EmulatedLibrary:
    """Has the functions and constants of `native`, and gets each from the Arm library at `path`."""

    def __init__(self, target, path, ffi, native, folder):
        self._ffi, self._lock = ffi, threading.Lock()
        entries = {name: getattr(native, name) for name in dir(native)}
        program = _build_program(ffi, entries, path, folder)
        self._process = _start([*QEMU, "-cpu", target.emulated_cpu, program])
        for index, (name, entry) in enumerate(entries.items()):
            if isinstance(entry, int):
                setattr(self, name, self._call(index, ffi.typeof("long"), ()))
            else:
                kind = ffi.typeof(entry)
                setattr(self, name, partial(self._call, index, kind.result, kind.args))

    def close(self):
        self._process.communicate()

    def _call(self, index, result_type, types, *arguments):
        ffi = self._ffi
        arguments = [
            ffi.new(ffi.getctype(kind.item, "[]"), value)
            if kind.kind == "pointer" and isinstance(value, list)
            else value
            for kind, value in zip(types, arguments, strict=True)
        ]
        result = ffi.NULL if result_type.kind == "void" else ffi.new(ffi.getctype(result_type, "*"))
        cells = [ffi.new(ffi.getctype(kind, "*"), each) for kind, each in zip(types, arguments, strict=True)]
        values = ffi.new("void *[]", [result, *cells])
        with self._lock:
            self._process.stdin.write(struct.pack("qQ", index, int(ffi.cast("uintptr_t", values))))
            if not self._process.stdout.read(1):
                raise RuntimeError(f"The emulated kernels ended with status {self._process.wait()}.")
        return result[0] if result else None


def _build_program(ffi, entries, library, folder):
    cases = []
    for index, (name, entry) in enumerate(entries.items()):
        statement = f"*(long *)values[0] = {name}"
        if not isinstance(entry, int):
            kind = ffi.typeof(entry)
            result, *arguments = (
                f"*({ffi.getctype(each, '*')})values[{place}]"
                for place, each in enumerate([kind.result, *kind.args])
            )
            call = f"{name}({', '.join(arguments)})"
            statement = call if kind.result.kind == "void" else f"{result} = {call}"
        cases.append(f"case {index}: {statement}; break;")
    dispatch = ["void dispatch(long entry, void **values) { switch (entry) {", *cases, "}}"]
    source, program = folder / "dispatch.c", folder / "emulator"
    source.write_text("\n".join(["#include <stddef.h>", "#include <stdint.h>", *ffi._cdefsources, *dispatch]))
    files = [source, Path(__file__).with_suffix(".c"), library]
    subprocess.run([CROSS_GCC, "-O1", f"-I{compiler.KERNELS}", *files, "-o", program], check=True)
    return program


def _start(command):
    """An address of ours must fault in qemu, so it is started until chance puts its memory elsewhere."""
    with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        for _ in range(20):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            process = subprocess.Popen([*command, str(memory.fileno())], pass_fds=[memory.fileno()], **pipes)
            if not process.stdout.read(1):
                raise RuntimeError(f"{shlex.join(map(str, command))} did not start.")
            ours, theirs = _mappings("self"), _mappings(process.pid)
            if all(a > d + MARGIN or c > b + MARGIN for a, b in ours for c, d in theirs):
                return process
            process.communicate()
    raise RuntimeError("qemu's addresses are always this process's. Is address randomization off?")


def _mappings(process):
    """Address ranges, but for the stack and the kernel's own, which no kernel is given."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return [
        [int(address, 16) for address in line.split()[0].split("-")]
        for line in lines
        if line.endswith("[heap]") or not line.endswith("]")
    ]
