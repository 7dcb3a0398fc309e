"""Ways to compute attention, and the choice between them.

A kernel is a module, or any object, with `obstacle`, `drawback` and `run`.
"""

from typing import Any

from transformer import report, sharding
from transformer.errors import UserError, suggest
from transformer.ops.kernels import blockwise, cudnn, splash
from transformer.ops.kernels.request import Equation, Request

__all__ = ["KERNELS", "Request", "check_name", "choose", "run"]

KERNELS: dict[str, Any] = {"cudnn": cudnn, "splash": splash, "blockwise": blockwise}
"""In order of preference. `xla`, the plain equation, is what remains when none applies."""


def check_name(name: str) -> None:
    """Refuses a kernel that does not exist."""
    names = ["auto", "xla", *KERNELS]
    if name not in names:
        raise UserError(f"model.kernel cannot be {name!r}. {suggest(name, names)}")


def choose(name: str, request: Request) -> tuple[str, str]:
    """The kernel to use, and the reason. Forcing one that cannot apply is an error."""
    check_name(name)
    if name != "auto":
        if name != "xla" and (obstacle := KERNELS[name].obstacle(request)):
            raise UserError(f"The {name} attention kernel cannot be used here: {obstacle}.")
        return name, "forced"
    passed: list[str] = []
    for candidate, kernel in KERNELS.items():
        objection = kernel.obstacle(request) or kernel.drawback(request)
        if not objection:
            return candidate, "; ".join(passed) or "it is the fastest that applies"
        passed.append(f"not {candidate}, as {objection}")
    return "xla", "; ".join(passed)


def run(name: str, request: Request, equation: Equation) -> Any:
    """Computes the request with the kernel that `choose` gives."""
    name, reason = choose(name, request)
    if name != "xla" or sharding.platform() != "cpu":
        report.once(f"Attention kernel: {name} ({reason}).")
    return equation(request) if name == "xla" else KERNELS[name].run(request, equation)
