"""The Markdown file. Its last line is a comment that holds all of it as JSON, from which a later run continues."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .host import Failure

if TYPE_CHECKING:
    from .parts import Part, Step

STATE = "<!-- scripts/figures continues from this: "


def row(*cells: object) -> str:
    return "| " + " | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in cells) + " |"


def table_head(first: str, *numbers: str) -> str:
    return f"{row(first, *numbers)}\n|---|{'--:|' * len(numbers)}"


def spaced(text: str) -> str:
    """A terminal needs no empty line around a table, and Markdown does."""
    text = re.sub(r"(?<=.)\n(?=\|.*\n\|[-:|]+$)", "\n\n", text.strip(), flags=re.MULTILINE)
    return re.sub(r"^(\|.*)\n(?=[^|\n])", r"\1\n\n", text, flags=re.MULTILINE)


@dataclass
class Report:
    machine: str
    commit: str
    scale: float
    software: list[str] = field(default_factory=list)
    # By part and label: `commands` with their `text`, or a `failure`.
    steps: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> Report:
        _, mark, state = path.read_text(errors="replace").rpartition(STATE)
        if not mark:
            raise Failure(f"{path} is no report of this script's. Name another file with --out")
        try:
            return Report(**json.JSONDecoder().raw_decode(state)[0])
        except (ValueError, TypeError) as error:
            raise Failure(f"the last line of {path} is damaged ({error}). Name another file with --out") from error

    def is_like(self, other: Report) -> bool:
        return (self.machine, self.commit, self.scale) == (other.machine, other.commit, other.scale)

    def outcome(self, part: Part, step: Step) -> dict[str, Any]:
        return self.steps.get(part.name, {}).get(step.label, {})

    def record(self, part: Part, step: Step, **outcome: Any) -> None:
        self.steps.setdefault(part.name, {})[step.label] = outcome

    def section(self, part: Part) -> list[str]:
        outcomes = [(step, self.outcome(part, step)) for step in part.steps]
        done = [outcome for _, outcome in outcomes if "text" in outcome]
        blocks = [f"## {part.title}", f"The part `{part.name}`."]
        if done:
            blocks.append("\n".join(["```sh", *(line for outcome in done for line in outcome["commands"]), "```"]))
            blocks.append(spaced("\n".join([part.head, *(outcome["text"] for outcome in done)])))
        for step, outcome in outcomes:
            if "text" not in outcome:
                reason = outcome.get("failure", "The run has not come this far.")
                blocks.append(f"**Not measured:** {step.label or part.name}\n\n```text\n{reason}\n```")
        return blocks

    def save(self, path: Path, parts: list[Part]) -> None:
        blocks = [
            "# Figures",
            f"- Machine: {self.machine}\n- Commit: {self.commit}\n- Software: {', '.join(sorted(self.software))}",
        ]
        if self.scale != 1:
            blocks.append(
                f"**The searches had `--scale {self.scale:g}`,** which multiplies their seeds, runs and times, so "
                "these figures do not compare with those of a full run. The commands are shown as they ran."
            )
        blocks += [block for part in parts if part.name in self.steps for block in self.section(part)]
        blocks.append(STATE + json.dumps(asdict(self)).replace(">", r"\u003e") + " -->\n")
        draft = path.with_name(f"{path.name}.draft")  # An interruption must not leave half a file.
        draft.write_text("\n\n".join(blocks))
        draft.replace(path)
