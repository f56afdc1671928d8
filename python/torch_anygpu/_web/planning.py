"""Gives a recording's memory its WebGPU buffers. The manifest's format is in docs/web.md."""

from typing import Any

from torch import Tensor

from .recording import FAULTS, Call, Recording

# A buffer that is free may serve a temporary this many times smaller or larger.
_MOST_WASTE = 4
# A kind, and then what tells it from others of that kind.
Identity = tuple[str | int | bytes, ...]


def identities(recording: Recording, call: Call) -> dict[int, Identity]:
    """What each memory is to the call, in terms that are the same in any equal call."""
    found: dict[int, Identity] = {FAULTS: ("kept", FAULTS)}
    for number, port in enumerate(call.inputs):
        found.setdefault(port.memory, ("input", number, recording.memory[port.memory].size))
    for index in [*(i for step in call.steps for i in step.bound), *(port.memory for port in call.outputs)]:
        memory = recording.memory[index]
        if index in found:
            continue
        if memory.contents is None:
            found[index] = ("temporary", len(found), memory.size)
        elif memory.is_constant:
            found[index] = ("constant", memory.contents.numpy().tobytes())
        else:
            found[index] = ("kept", index)
    return found


def essence(recording: Recording, call: Call) -> list[Any]:
    """Equal for two calls if one can stand for the other."""
    names = identities(recording, call)
    steps = [(s.kernel, s.groups, s.parameters, [names[i] for i in s.bound]) for s in call.steps]
    return [*steps, *((names[port.memory], port.dtype, port.shape) for port in call.outputs)]


def state_of(recording: Recording, call: Call) -> set[int]:
    """The memory that the call updates for later calls."""
    written = {i for step in call.steps for i in step.written if recording.memory[i].contents is not None}
    return written - {FAULTS, *(port.memory for port in call.inputs)}


class Plan:
    """Buffers for one or more calls, which share what they keep."""

    def __init__(self, recording: Recording, kernels: dict[str, int]) -> None:
        self._recording, self._kernels = recording, kernels
        self.sizes = [recording.memory[FAULTS].size]
        self.lasting: dict[int, int] = {}  # the memory behind each buffer that has contents of its own
        self._fixed: dict[Identity, int] = {("kept", FAULTS): 0}
        self._temporaries: list[int] = []

    def program(self, call: Call) -> dict[str, Any]:
        names = identities(self._recording, call)
        last_use = {index: number for number, step in enumerate(call.steps) for index in step.bound}
        last_use |= {port.memory: len(call.steps) for port in call.outputs}
        buffers = {i: self._fixed_buffer(i, name) for i, name in names.items() if name[0] != "temporary"}
        free = list(self._temporaries)

        def buffer_of(index: int) -> int:
            if index not in buffers:
                buffers[index] = self._temporary(self._recording.memory[index].size, free)
            return buffers[index]

        steps = []
        for number, step in enumerate(call.steps):
            steps.append(
                {
                    "kernel": self._kernels.setdefault(step.kernel, len(self._kernels)),
                    "groups": step.groups,
                    "work": step.work,
                    "parameters": step.parameters,
                    "buffers": [buffer_of(index) for index in step.bound],
                }
            )
            free += [buffers[i] for i in step.bound if last_use[i] == number and names[i][0] == "temporary"]
        return {
            "inputs": [buffers[port.memory] for port in call.inputs],
            "outputs": [buffer_of(port.memory) for port in call.outputs],
            "steps": steps,
        }

    def contents(self, buffer: int) -> Tensor:
        contents = self._recording.memory[self.lasting[buffer]].contents
        assert contents is not None
        return contents

    def _fixed_buffer(self, index: int, name: Identity) -> int:
        if name not in self._fixed:
            self._fixed[name] = len(self.sizes)
            if name[0] != "input":
                self.lasting[len(self.sizes)] = index
            self.sizes.append(self._recording.memory[index].size)
        return self._fixed[name]

    def _temporary(self, size: int, free: list[int]) -> int:
        near = [
            b for b in free if size <= _MOST_WASTE * self.sizes[b] and self.sizes[b] <= _MOST_WASTE * size
        ]
        if not near:
            self._temporaries.append(len(self.sizes))
            self.sizes.append(size)
            return self._temporaries[-1]
        buffer = min(near, key=lambda b: (self.sizes[b] < size, abs(self.sizes[b] - size)))
        free.remove(buffer)
        self.sizes[buffer] = max(self.sizes[buffer], size)
        return buffer
